"""Text that does not stand as it is read: behind JSON's escapes, or in base64."""

import base64
import codecs
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeAlias

Span: TypeAlias = tuple[int, int]

JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\w.+-]+', re.DOTALL)
_ESCAPE = re.compile(
    r"""\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\["'\\/bfnrt]"""
)
_LETTERS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))
_BASE64 = re.compile(r"(data:[^,\s]{0,100};base64,)?([A-Za-z0-9+/_\r\n-]{4,}+)={0,2}\s*")
_MOST_LAYERS = 32  # Each doubles a quote's backslashes, so no real text has more.


def _unescaped(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        escape = found[0]
        return _LETTERS.get(escape[1], escape[1]) if len(escape) == 2 else json.loads(f'"{escape}"')

    return _ESCAPE.sub(character, text) if "\\" in text else text


def _offsets(text: str) -> list[int]:
    """Where in `text` each character of its unescaped form starts, and then its length."""
    offsets: list[int] = []
    done = 0
    for found in _ESCAPE.finditer(text):
        offsets += range(done, found.start() + 1)
        done = found.end()
    return [*offsets, *range(done, len(text) + 1)]


def spans_in(text: str, find: Callable[[str], list[Span]], layers: int = _MOST_LAYERS) -> list[Span]:
    """What `find` finds in a text and under each layer of its escapes, as places in the text itself."""
    spans = find(text)
    if layers and len(inner := _unescaped(text)) < len(text) and (deep := spans_in(inner, find, layers - 1)):
        offsets = _offsets(text)
        spans += [(offsets[start], offsets[end]) for start, end in deep]
    return spans


def replaced(text: str, spans: list[Span], mark: str) -> str:
    """The text with `mark` in place of some spans. JSON stays JSON, and so does JSON in its strings."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            start, before = joined.pop()
            end = max(end, before)
        joined.append((start, end))
    # A span that touches no value, but only punctuation, goes at the cost of the syntax.
    edits = [*_json_edits(text, joined, mark)] if _is_json(text) else []
    pieces, done = [], 0
    for (start, end), new in edits or [(span, mark) for span in joined]:
        pieces += [text[done:start], new]
        done = end
    return "".join([*pieces, text[done:]])


def _is_json(text: str) -> bool:
    if text.lstrip()[:1] in ("{", "[", '"'):
        with suppress(ValueError, RecursionError):
            json.loads(text, strict=False)
            return True
    return False


def _json_edits(text: str, spans: list[Span], mark: str) -> Iterator[tuple[Span, str]]:
    starts, ends = zip(*spans, strict=True)
    for token in JSON_TOKEN.finditer(text):
        is_string = token[0][0] == '"'
        first, last = token.start() + is_string, token.end() - is_string
        if first == last or not (inside := spans[bisect_right(ends, first) : bisect_left(starts, last)]):
            continue
        new = mark
        if is_string:
            offsets = _offsets(body := text[first:last])
            inside = [
                (
                    bisect_right(offsets, max(start - first, 0)) - 1,
                    bisect_left(offsets, min(end, last) - first),
                )
                for start, end in inside
            ]
            new = replaced(_unescaped(body), inside, mark)
        yield token.span(), json.dumps(new, ensure_ascii=token[0].isascii())


def from_base64(text: str) -> bytes:
    """The bytes of base64 in either alphabet, or of a data URL. Empty for any other text."""
    if found := _BASE64.fullmatch(text):
        with suppress(ValueError):
            return base64.b64decode(found[2] + "==", altchars=b"-_")
    return b""


def edit_base64(text: str, edit: Callable[[bytes], bytes]) -> str:
    """Base64 or a data URL, with its bytes edited. Any other text comes back as it is."""
    if not (old := from_base64(text)) or (new := edit(old)) == old:
        return text
    head, comma, body = text.rpartition(",")
    return head + comma + base64.b64encode(new, b"-_" if "-" in body or "_" in body else None).decode()


def edit_text_file(data: bytes, edit: Callable[[str], str]) -> bytes:
    """A text file with its text edited. Any other file comes back as it is, since an edit would break it."""
    marks = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    if data[:2] not in marks and (b"\0" in data or data.startswith(b"%PDF-")):
        return data
    for encoding in (marks.get(data[:2], "utf-8"), "cp1252"):
        with suppress(UnicodeError):
            return edit(data.decode(encoding)).encode(encoding)
    return data
