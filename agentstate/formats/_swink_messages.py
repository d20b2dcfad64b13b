"""Swink's messages and their blocks."""

import mimetypes
from copy import deepcopy
from datetime import UTC, datetime

import msgspec

from agentstate.formats._arguments import dump, parse
from agentstate.formats._content import media_type
from agentstate.formats._reading import Json, field, objects, optional, refusal
from agentstate.formats._residue import Residue
from agentstate.formats._rust_values import unsigned
from agentstate.records.entries import Message, Usage
from agentstate.records.parts import Image, Part, Text, Thinking, ToolCall, ToolResult, UnknownPart

RESIDUE = Residue("swink")

_COUNTS = ("input", "output", "cache_read", "cache_write")
_STOP_REASONS = ("stop", "length", "tool_use", "aborted", "error", "transfer")
_SYNONYMS = {
    "max_tokens": "length",
    "max_output_tokens": "length",
    "interrupted": "aborted",
    "content_filter": "error",
}


def number(raw: Json, key: str, path: str) -> int:
    """A required unsigned integer."""
    return unsigned(field(raw, key, path, int), f"{path}.{key}")


def read_time(raw: Json, path: str, key: str = "timestamp") -> datetime:
    """A time in Unix seconds."""
    seconds = number(raw, key, path)
    try:
        return datetime.fromtimestamp(seconds, UTC)
    except (ValueError, OverflowError, OSError):
        raise refusal(f"{path}.{key}", "a time in Unix seconds", seconds) from None


def write_time(moment: datetime) -> int:
    """Whole seconds. Swink has no times before 1970."""
    return max(0, int(moment.timestamp()))


def read_bill(raw: Json, path: str) -> tuple[Usage, float]:
    """The `usage` and the total `cost` of a message or a checkpoint."""
    usage, cost = field(raw, "usage", path, dict), field(raw, "cost", path, dict).get("total")
    if not isinstance(cost, int | float) or not abs(cost) < 2**63:
        raise refusal(f"{path}.cost.total", "a number", cost)
    return Usage(*(number(usage, key, f"{path}.usage") for key in _COUNTS)), float(cost)


def read(raw: Json, path: str) -> Message:
    """The message in checked JSON values."""
    role = field(raw, "role", path, str)
    if role not in ("user", "assistant", "tool_result"):
        raise refusal(f"{path}.role", "user, assistant or tool_result", role)
    provider = field(raw, "provider", path, str) or None if role == "assistant" else None
    blocks = objects(field(raw, "content", path, list), f"{path}.content")
    parts = [_read_block(block, at, provider) for block, at in blocks]
    message = Message("user", parts, timestamp=read_time(raw, path))
    if role == "tool_result":
        if not isinstance(failed := raw.get("is_error"), bool):
            raise refusal(f"{path}.is_error", "true or false", failed)
        call_id = field(raw, "tool_call_id", path, str)
        message = Message.tool(call_id, parts, is_error=failed, timestamp=message.timestamp)
    elif role == "assistant":
        message.role, message.provider = "assistant", provider
        message.model = field(raw, "model_id", path, str) or None
        message.usage, message.cost = read_bill(raw, path)
        message.stop_reason = field(raw, "stop_reason", path, str)
        if message.stop_reason not in _STOP_REASONS:
            raise refusal(f"{path}.stop_reason", f"one of {', '.join(_STOP_REASONS)}", message.stop_reason)
    return RESIDUE.keep(message, write(message)[0], raw)


def write(message: Message) -> list[Json]:
    """A record for each tool result, then one for all else. Not for a system message."""
    stamp = write_time(message.timestamp)
    written: list[Json] = [
        {
            "role": "tool_result",
            "tool_call_id": result.call_id,
            "content": [_write_block(part) for part in result.parts],
            "is_error": result.is_error,
            "timestamp": stamp,
            "details": None,
        }
        for result in message.tool_results
    ]
    content = [_write_block(part) for part in message.parts if not isinstance(part, ToolResult)]
    if message.role == "assistant":
        written.insert(0, {"role": "assistant", "content": content, **_reply(message), "timestamp": stamp})
    elif content or not written:
        written.append({"role": "user", "content": content, "timestamp": stamp})
    RESIDUE.restore(message, written[0])
    return written


def _reply(message: Message) -> Json:
    usage, reason = message.usage or Usage(), message.stop_reason or ""
    counts = [usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens]
    counts = [max(0, count) for count in counts]
    if reason not in _STOP_REASONS:
        reason = _SYNONYMS.get(reason, "tool_use" if message.tool_calls else "stop")
    return {
        "provider": message.provider or "",
        "model_id": message.model or "",
        "usage": dict(zip(_COUNTS, counts, strict=True), total=sum(counts)),
        "cost": dict.fromkeys(_COUNTS, 0.0) | {"total": message.cost or 0.0},
        "stop_reason": reason,
        "error_message": None,
    }


def _read_block(raw: Json, path: str, provider: str | None) -> Part:
    part: Part
    match field(raw, "type", path, str):
        case "text":
            part = Text(field(raw, "text", path, str))
        case "thinking":
            signature = optional(raw, "signature", path, str)
            part = Thinking(field(raw, "thinking", path, str), signature, provider if signature else None)
        case "tool_call":
            part = _read_call(raw, path)
        case "image":
            part = _read_image(raw, path)
        case "extension":
            field(raw, "type_name", path, str)
            part = UnknownPart(raw, RESIDUE.format)
        case other:
            raise refusal(f"{path}.type", "text, thinking, tool_call, image or extension", other)
    return RESIDUE.keep(part, _write_block(part), raw)


def _read_call(raw: Json, path: str) -> ToolCall:
    call = ToolCall(field(raw, "id", path, str), field(raw, "name", path, str))
    arguments, partial = field(raw, "arguments", path, object), optional(raw, "partial_json", path, str)
    if not isinstance(arguments, dict):
        call.invalid_arguments = dump(arguments)
        return RESIDUE.note(call, parsed=True)
    call.arguments, call.invalid_arguments = arguments, None if arguments else partial
    return call


def _read_image(raw: Json, path: str) -> Part:
    source, at = field(raw, "source", path, dict), f"{path}.source"
    kind = field(source, "media_type", at, str)
    match field(source, "type", at, str):
        case "base64":
            return Image(data=field(source, "data", at, str), media_type=kind)
        case "url":
            return Image(url=field(source, "url", at, str), media_type=kind)
        case "file":  # A path on another machine, which no provider can fetch.
            return UnknownPart(raw, RESIDUE.format)
        case other:
            raise refusal(f"{at}.type", "base64, url or file", other)


def _write_block(part: Part) -> Json:
    block: Json
    match part:
        case Text():
            block = {"type": "text", "text": part.text}
        case Thinking():
            block = {"type": "thinking", "thinking": part.text, "signature": part.signature}
        case ToolCall():
            arguments, partial = deepcopy(part.arguments), part.invalid_arguments
            if partial is not None and RESIDUE.of(part).get("parsed"):
                arguments, partial = parse(partial), None
            block = {"type": "tool_call", "id": part.id, "name": part.name}
            block |= {"arguments": arguments, "partial_json": partial}
        case Image() if part.data is not None or part.url is not None:
            kind = media_type(part)
            if kind is None:  # Swink requires one.
                kind = mimetypes.types_map.get("." + (part.url or "").rpartition(".")[2], "image/png")
            if part.data is None:
                block = {"type": "image", "source": {"type": "url", "url": part.url, "media_type": kind}}
            else:
                block = {"type": "image", "source": {"type": "base64", "media_type": kind, "data": part.data}}
        case UnknownPart(format=RESIDUE.format) if isinstance(part.data, dict):
            block = deepcopy(part.data)
        case _:
            block = {"type": "extension", "type_name": "agentstate.part", "data": msgspec.to_builtins(part)}
    return RESIDUE.restore(part, block)
