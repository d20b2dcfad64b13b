"""Values that JSON holds exactly, and the serializer's bytes for all others."""

import base64
import math
from typing import Any, TypeAlias

from langgraph.checkpoint.serde.base import SerializerProtocol

Json: TypeAlias = dict[str, Any]

MAX_DEPTH = 20  # Deeper values go to the serializer, so that a record stays within the store's limit.


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether the value comes back from JSON with the same types."""
    kind = type(value)
    if kind is str:
        return value.isascii() or _is_unicode(value)
    if kind is dict and depth < MAX_DEPTH:
        return all(
            type(key) is str and is_plain(key) and is_plain(item, depth + 1) for key, item in value.items()
        )
    if kind is list and depth < MAX_DEPTH:
        return all(is_plain(item, depth + 1) for item in value)
    if kind is int:
        return bool(abs(value) < 2**63)
    return value is None or kind is bool or (kind is float and math.isfinite(value))


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def copied(value: Any) -> Any:
    """A deep copy of a plain value, several times faster than `deepcopy`."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if type(value) is list else value


def to_blob(serde: SerializerProtocol, value: Any) -> list[str]:
    """The serializer's tag, and its bytes in base64."""
    tag, data = serde.dumps_typed(value)
    return [tag, base64.b64encode(data).decode()]


def from_blob(serde: SerializerProtocol, blob: list[str]) -> Any:
    """The inverse of `to_blob`."""
    return serde.loads_typed((blob[0], base64.b64decode(blob[1])))
