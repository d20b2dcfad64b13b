"""JSON that keeps every Python string, which msgspec alone does not do for surrogates.

A character beyond U+FFFF is always written as UTF-8. So in what `dumps` writes, `\\ud83d\\ude00` means two
surrogate code points, and `loads` keeps them apart where other readers would join them.
"""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPE = re.compile(r"\\(?:\\|u(d[89a-f][0-9a-f]{2}))")


def dumps(value: object) -> bytes:
    """JSON values, or records, as one line of UTF-8."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
        return _SURROGATE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def loads(data: bytes) -> Any:
    """The inverse of `dumps`. Raises `ValueError` or `RecursionError` for anything else."""
    if b"\\ud" not in data:
        return msgspec.json.decode(data)
    return json.loads(
        _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else found[0], data.decode())
    )


def well_formed(text: str) -> str:
    """Text that can be sent or printed as UTF-8: split pairs are joined, lone surrogates become U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def fields(text: str, name: str = "", depth: int = 0) -> list[tuple[str, str]]:
    """JSON text for people: if a string in it has line breaks, each field's path and value, with strings unquoted.

    Any other text comes back whole, with no path.
    """
    if depth < 8 and (name or ("\\n" in text and text.startswith(("{", "[")))):
        with suppress(ValueError, RecursionError):
            if text.startswith('"'):
                return [(name, msgspec.json.decode(text, type=str))]
            if "\\n" in text:
                value = msgspec.json.decode(
                    well_formed(text), type=dict[str, msgspec.Raw] | list[msgspec.Raw]
                )
                return [
                    field
                    for key, raw in (value.items() if isinstance(value, dict) else enumerate(value))
                    for field in fields(
                        bytes(raw).decode(), f"{name}.{key}" if name else str(key) or '""', depth + 1
                    )
                ]
    return [(name, text)]
