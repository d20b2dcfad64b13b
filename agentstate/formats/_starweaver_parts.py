"""Starweaver's prompt content, response parts and tool returns."""

import base64
from copy import deepcopy
from typing import Any

from agentstate.formats._arguments import dump, parse
from agentstate.formats._content import media_type, split_url, without_none
from agentstate.formats._reading import Json, field, objects, optional, refusal
from agentstate.formats._residue import Residue
from agentstate.records.parts import (
    File,
    Image,
    Media,
    Part,
    RedactedThinking,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    UnknownPart,
)

RESIDUE = Residue("starweaver")
_INVALID = "starweaver_invalid_tool_arguments"
_ANY_BYTES = "application/octet-stream"


def unknown(raw: Json) -> UnknownPart:
    """Something that has no type here, to be written back as it is."""
    return UnknownPart(raw, RESIDUE.format)


def _own(part: Part) -> Any:
    return deepcopy(part.data) if isinstance(part, UnknownPart) and part.format == RESIDUE.format else None


def _media(raw: Json, path: str, **source: Any) -> Image | File:
    kind = field(raw, "media_type", path, str)
    return (Image if kind.startswith("image/") else File)(**source | {"media_type": kind})


def read_content(items: list[Any], path: str) -> list[Part]:
    """The content of a user's prompt."""
    return [_read_item(raw, at) for raw, at in objects(items, path)]


def _read_item(raw: Json, path: str) -> Part:
    part: Part
    match kind := field(raw, "kind", path, str):
        case "text":
            part = Text(field(raw, "text", path, str))
        case "image_url":
            part = Image(url=field(raw, "url", path, str))
        case "file_url":
            part = _media(raw, path, url=field(raw, "url", path, str))
        case "data_url":
            part = _media(raw, path, **split_url(field(raw, "data_url", path, str)))
        case "binary":
            values = field(raw, "data", path, list)
            if not all(type(value) is int and 0 <= value < 256 for value in values):
                raise refusal(f"{path}.data", "a list of byte values", values)
            part = _media(raw, path, data=base64.b64encode(bytes(values)).decode())
        case _:
            return unknown(raw)
    if (_write_item(part) or {}).get("kind") != kind:
        RESIDUE.note(part, kind=kind)
    return RESIDUE.keep(part, _write_item(part) or {}, raw)


def write_content(parts: list[Part]) -> list[Json]:
    """The inverse of `read_content`, without the parts that a prompt cannot carry."""
    return [RESIDUE.restore(part, item) for part in parts if (item := _write_item(part)) is not None]


def _write_item(part: Part) -> Json | None:
    if isinstance(part, Text):
        return {"kind": "text", "text": part.text}
    if not isinstance(part, Media):
        own: Json | None = _own(part)
        return own
    hint, kind = RESIDUE.of(part).get("kind"), media_type(part) or _ANY_BYTES
    if part.data is not None and hint == "binary":
        return {"kind": "binary", "data": list(base64.b64decode(part.data)), "media_type": kind}
    if part.data is not None or (part.url is not None and hint == "data_url"):
        return {"kind": "data_url", "data_url": _url(part), "media_type": kind}
    if part.url is None:
        return None
    if isinstance(part, Image) and hint != "file_url":
        return {"kind": "image_url", "url": part.url}
    return {"kind": "file_url", "url": part.url, "media_type": kind}


def _url(part: Media) -> str | None:
    return part.url if part.data is None else f"data:{media_type(part) or _ANY_BYTES};base64,{part.data}"


def read_reply(items: list[Any], path: str, provider: str | None) -> list[Part]:
    """The parts of a response that came from `provider`."""
    return [_read_reply_part(raw, at, provider) for raw, at in objects(items, path)]


def _read_reply_part(raw: Json, path: str, provider: str | None) -> Part:
    part: Part
    match kind := field(raw, "kind", path, str):
        case "text" | "provider_text":
            part = Text(field(raw, "text", path, str))
        case "thinking" | "provider_thinking":
            source = optional(raw, "provider", path, dict) or {}
            named = optional(source, "provider_name", f"{path}.provider", str)
            part = Thinking(
                field(raw, "text", path, str), optional(raw, "signature", path, str), named or provider
            )
            RESIDUE.note(part, unnamed=not named)
        case "tool_call":
            part = read_call(raw, path)
        case "provider_tool_call":
            part = RESIDUE.note(read_call(field(raw, "call", path, dict), f"{path}.call"), nested=True)
        case "file":
            part = _media(raw, path, url=field(raw, "url", path, str))
        case _:
            return unknown(raw)
    return RESIDUE.keep(part, _write_reply_part(part) or {"kind": kind}, raw)


def write_reply(parts: list[Part]) -> list[Json]:
    """The inverse of `read_reply`, without the parts that a response cannot carry."""
    return [RESIDUE.restore(part, item) for part in parts if (item := _write_reply_part(part)) is not None]


def _write_reply_part(part: Part) -> Json | None:
    match part:
        case Text():
            return {"kind": "text", "text": part.text}
        case Thinking():
            plain = without_none(kind="thinking", text=part.text, signature=part.signature)
            if part.provider is None or RESIDUE.of(part).get("unnamed"):
                return plain
            return plain | {"kind": "provider_thinking", "provider": {"provider_name": part.provider}}
        case RedactedThinking():
            return {
                "kind": "provider_opaque",
                "item_type": "redacted_thinking",
                "payload": {"type": "redacted_thinking", "data": part.data},
                "provider": without_none(provider_name=part.provider),
            }
        case ToolCall():
            call = {"id": part.id, "name": part.name, "arguments": _write_arguments(part)}
            nested = RESIDUE.of(part).get("nested")
            return {"kind": "provider_tool_call", "call": call} if nested else {"kind": "tool_call", **call}
        case Image() | File() if (url := _url(part)) is not None:
            return {"kind": "file", "url": url, "media_type": media_type(part) or _ANY_BYTES}
    own: Json | None = _own(part)
    return own


def read_call(raw: Json, path: str) -> ToolCall:
    """The call in an object with an `id`, a `name` and `arguments`, which may be any JSON."""
    given = raw.get("arguments")
    call = ToolCall(field(raw, "id", path, str), field(raw, "name", path, str), *_read_arguments(given))
    return RESIDUE.note(call, arguments=not isinstance(given, dict) and [given])


def _read_arguments(given: Any) -> tuple[Json, str | None]:
    if isinstance(given, dict):
        invalid = given.get("kind") == _INVALID and isinstance(given.get("raw"), str)
        return ({}, given["raw"]) if invalid else (given, None)
    if isinstance(given, str):
        return (parsed, None) if isinstance(parsed := parse(given), dict) else ({}, given)
    return {}, None if given is None else dump(given)


def _write_arguments(call: ToolCall) -> Any:
    for given in RESIDUE.of(call).get("arguments", []):
        # Compared as text, because True == 1 in Python.
        if dump(_read_arguments(given)) == dump((call.arguments, call.invalid_arguments)):
            return deepcopy(given)
    if call.invalid_arguments is not None and not call.arguments:
        return {"kind": _INVALID, "raw": call.invalid_arguments, "error": "not a JSON object"}
    return deepcopy(call.arguments)


def read_return(raw: Json, path: str) -> ToolResult:
    """A tool return without its `kind`. Content that is not a string becomes JSON text."""
    content = field(raw, "content", path, object)
    result = ToolResult(
        field(raw, "tool_call_id", path, str),
        content if isinstance(content, str) else dump(content),
        raw.get("is_error") is True,
        field(raw, "name", path, str),
    )
    RESIDUE.note(result, json=not isinstance(content, str))
    return RESIDUE.keep(result, write_return(result), raw)


def write_return(result: ToolResult, name: str = "") -> Json:
    """The inverse of `read_return`. `name` is the call's, for a result that has none."""
    content: Any = result.text
    if RESIDUE.of(result).get("json") and dump(value := parse(content)) == content:
        content = value
    written = {"tool_call_id": result.call_id, "name": result.name or name, "content": content}
    return RESIDUE.restore(result, written | {"is_error": result.is_error})
