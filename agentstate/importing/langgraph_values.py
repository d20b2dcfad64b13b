"""LangGraph's stored values as plain JSON. No class that a value names is imported or called."""

import base64
import json
import math
from typing import Any, NamedTuple

from agentstate.errors import FormatError, Unsupported, install_hint
from agentstate.records.base import brief

_DELTA_SNAPSHOT = 7
_OBJECTS = range(6)  # The extension codes whose data starts with a module, a class and its arguments.


class Stored(NamedTuple):
    """An object as it was stored: where its class is, and its fields or arguments."""

    module: str
    name: str
    fields: Any


def load(kind: str, data: bytes) -> Any:
    """A value, with a `Stored` for each object in it. Raises `FormatError` for pickles and ciphertext."""
    try:
        if kind == "null":
            return None
        if kind in ("bytes", "bytearray"):
            return data
        if kind == "json":
            return json.loads(data, object_hook=_constructor)
        if kind == "msgpack":
            return _unpack(data)
    except (ValueError, TypeError) as error:
        raise FormatError(f"a value is damaged: {error}") from error
    raise FormatError(f"a value is stored as {brief(kind)}, which is never loaded")


def _unpack(data: bytes) -> Any:
    try:
        import ormsgpack
    except ImportError as error:
        raise Unsupported(f"Reading LangGraph's files {install_hint('langgraph')}") from error
    # Unpacking an object's data inside the hook would nest native calls without a limit.
    return _opened(ormsgpack.unpackb(data, ext_hook=_Extension, option=ormsgpack.OPT_NON_STR_KEYS))


class _Extension(NamedTuple):
    code: int
    data: bytes


def _opened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _opened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_opened(item) for item in value]
    if not isinstance(value, _Extension):
        return value
    inner = _unpack(value.data)
    if value.code == _DELTA_SNAPSHOT:
        return inner
    if value.code in _OBJECTS:
        module, name, fields, *_ = inner
        return Stored(str(module), str(name), fields)
    return Stored("", "", inner)


def _constructor(value: dict[str, Any]) -> Any:
    match value:
        case {"lc": 1 | 2, "type": "constructor", "id": [*module, name]}:
            return Stored(".".join(map(str, module)), str(name), value.get("kwargs", value.get("args")))
    return value


def plain(value: Any) -> Any:
    """A JSON value: an object is its fields, and bytes are base64."""
    if isinstance(value, Stored):
        return plain(value.fields)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def is_message(value: Any) -> bool:
    """Whether this is one of LangChain's messages, or of a subclass."""
    return (
        isinstance(value, Stored)
        and isinstance(value.fields, dict)
        and value.fields.keys() >= {"type", "content"}
    )


def merged(messages: list[dict[str, Any]], update: Any) -> list[dict[str, Any]]:
    """Messages, as `messages_to_dict` gives them, after a write. The rules are those of `add_messages`."""
    match update:
        case Stored(name="Overwrite", fields={"value": value}) | {"__overwrite__": value}:
            return merged([], value)
    by_id = {each["data"].get("id") or object(): each for each in messages}
    for message in map(_message, update if isinstance(update, list) else [update]):
        id = message["data"].get("id")
        if not isinstance(id, str | None):
            raise FormatError(f"a message has the id {brief(id)}")
        if message["type"] != "remove":
            by_id[id or object()] = message
        elif id == "__remove_all__":
            by_id.clear()
        else:
            by_id.pop(id, None)
    return [*by_id.values()]


def _message(value: Any) -> dict[str, Any]:
    if is_message(value):
        return {"type": plain(value.fields["type"]), "data": plain(value)}
    from langchain_core.messages import convert_to_messages, message_to_dict

    try:  # A node may write a string, a role with a text, or a dict.
        return dict(message_to_dict(convert_to_messages([plain(value)])[0]))
    except (ValueError, TypeError, LookupError, AttributeError, NotImplementedError) as error:
        raise FormatError(f"{brief(plain(value))} is not a message") from error
