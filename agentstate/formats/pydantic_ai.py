"""Pydantic AI's messages and conversations, as the JSON values of its type adapters."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from agentstate.formats._content import (
    Residue,
    checked,
    dump,
    encode_each,
    encoding,
    media_type,
    parse,
    without_none,
)
from agentstate.formats._fields import (
    Json,
    counts,
    each_of,
    field,
    first_count,
    inclusive_usage,
    moment,
    optional,
    read_items,
    refusal,
    usage_in,
)
from agentstate.records.entries import Message, Role, SessionEntry, State, Usage
from agentstate.records.parts import File, Image, Part, Text, Thinking, ToolCall, ToolResult

__all__ = ["decode", "decode_conversation", "encode", "encode_conversation"]

_CONVERSATION = "agentstate.pydantic_ai.conversation"
_RESIDUE = Residue("pydantic_ai")
_TEXT_KINDS = {"assistant": "text", "system": "system-prompt", "user": "user-prompt", "tool": "user-prompt"}
_URL_KINDS = ("image-url", "document-url", "audio-url", "video-url")
# Pydantic writes bytes in base64's URL-safe alphabet.
_TO_STANDARD, _TO_URL_SAFE = str.maketrans("-_", "+/"), str.maketrans("+/", "-_")


def decode(data: object) -> list[Message]:
    """As `anthropic.decode`, for `data` that is a request, a response, a list or a conversation, as JSON."""
    return [_read_message(raw, path) for raw, path in read_items(data, "messages")]


def encode(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """As `anthropic.encode`, but writes `messages` as Pydantic AI's requests and responses."""
    return encode_each(messages, lambda message: [_RESIDUE.restore(message, _write_message(message))])


def decode_conversation(data: object) -> list[SessionEntry]:
    """As `decode`, for `data` that is a conversation. A last `State` has its id, usage and other fields."""
    if not isinstance(data, Mapping) or not isinstance(data.get("messages"), list):
        raise refusal("data", "an object with a list of messages", data)
    ((fields, _),) = read_items({key: value for key, value in data.items() if key != "messages"}, "messages")
    return [*decode(data), State(fields, _CONVERSATION)]


def encode_conversation(entries: Iterable[SessionEntry]) -> dict[str, Any]:
    """Encode as a conversation the messages in `entries`, and the latest state from `decode_conversation`.

    Raises `InvalidValue` if one is not a `SessionEntry`, or has a field that cannot be encoded.
    """
    entries = checked(entries, SessionEntry, "entries")
    states = [each.data for each in entries if isinstance(each, State) and each.key == _CONVERSATION]
    messages = encode(each for each in entries if isinstance(each, Message))
    with encoding("entries"):
        return {"messages": messages, **(deepcopy(states[-1]) if states else {})}


def claims(item: Mapping[str, Any]) -> bool:
    """Whether an item is a message of this format."""
    return item.get("kind") in ("request", "response") and "parts" in item and "role" not in item


def _read_message(raw: Json, path: str) -> Message:
    kind = field(raw, "kind", path, str)
    if kind not in ("request", "response"):
        raise refusal(f"{path}.kind", '"request" or "response"', kind)
    blocks = each_of(raw, "parts", path, required=True)
    role: Role = "assistant"
    if kind == "request":
        is_system = {field(each, "part_kind", at, str) for each, at in blocks} == {"system-prompt"}
        role = "system" if is_system else "user"
    message = Message(role, [part for block, at in blocks for part in _read_parts(block, at, role)])
    if role == "user" and 0 < len(message.tool_results) == len(message.parts):
        message.role = "tool"
    # A time that cannot be read stays in the residue.
    if isinstance(stated := raw.get("timestamp"), str):
        message.timestamp = moment(stated) or message.timestamp
    if kind == "response":
        message.model, message.provider, message.stop_reason = (
            optional(raw, key, path, str) for key in ("model_name", "provider_name", "finish_reason")
        )
        message.usage = usage_in(raw, "usage", _read_usage)
    return _RESIDUE.keep(message, _write_message(message), raw)


def _read_usage(raw: Json, path: str) -> Usage:
    """Early releases have other names for the counts, and the cache's among the provider's details."""
    keys = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
    taken, output, cached, written = counts(raw, path, *keys)
    details = raw["details"] if isinstance(raw.get("details"), dict) else {}
    return inclusive_usage(
        taken or first_count(raw, "request_tokens"),
        output or first_count(raw, "response_tokens"),
        cached or first_count(details, "cache_read_input_tokens", "cached_tokens"),
        written or first_count(details, "cache_creation_input_tokens", "cache_write_tokens"),
    )


def _write_message(message: Message) -> Json:
    written: Json = {
        "parts": _write_parts(message),
        "timestamp": message.timestamp.isoformat().replace("+00:00", "Z"),
    }
    if message.role != "assistant":
        return written | {"kind": "request"}
    if usage := message.usage:
        written["usage"] = {
            "input_tokens": usage.total_tokens - usage.output_tokens,
            "output_tokens": usage.output_tokens,
            "cache_read_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        }
    return written | without_none(kind="response", model_name=message.model, provider_name=message.provider)


# Parts. What has no type here is kept as an `UnknownPart`.


def _read_parts(raw: Json, path: str, role: str) -> list[Part]:
    """One part, or one for each item of a prompt. The first item then holds the prompt's other fields."""
    kind, content = field(raw, "part_kind", path, str), raw.get("content")
    if kind == "user-prompt" and isinstance(content, list) and content:
        items = [_RESIDUE.note(_read_item(item), item=True) for item in content]
        _RESIDUE.note(items[0], prompt={key: value for key, value in raw.items() if key != "content"})
        return items
    if (part := _read_part(raw, path)) is not None and (written := _write_part(part, role)) is not None:
        return [_RESIDUE.keep(part, written, raw)]
    return [_RESIDUE.unknown(raw)]


def _write_parts(message: Message) -> list[Json]:
    """The inverse of `_read_parts`, without the parts that this format cannot carry."""
    written: list[Json] = []
    items: list[Any] | None = None
    for part in message.parts:
        hints = _RESIDUE.of(part)
        if hints.get("item") or (isinstance(part, Image | File) and message.role != "assistant"):
            if (item := _write_item(part)) is None and not hints.get("item"):
                continue
            if items is None or "prompt" in hints:
                items = []
                written.append(
                    deepcopy(hints.get("prompt", {"part_kind": "user-prompt"})) | {"content": items}
                )
            items.append(item)
        elif (block := _write_part(part, message.role)) is not None:
            written.append(_RESIDUE.restore(part, block))
            items = None
    return written


def _read_part(raw: Json, path: str) -> Part | None:
    match raw["part_kind"]:
        case "text" | "system-prompt" | "user-prompt" if isinstance(raw.get("content"), str):
            return Text(raw["content"])
        case "thinking":
            signature, provider = (optional(raw, key, path, str) for key in ("signature", "provider_name"))
            return Thinking(field(raw, "content", path, str), signature, provider)
        case "tool-call":
            call = {
                "name": field(raw, "tool_name", path, str),
                "arguments": optional(raw, "args", path, str, dict),
            }
            return _RESIDUE.read_call(field(raw, "tool_call_id", path, str), call, path)
        case "tool-return" | "retry-prompt" if raw.get("tool_name") is not None:
            failed = raw["part_kind"] == "retry-prompt" or raw.get("outcome", "success") != "success"
            content, shape = _read_result(raw.get("content"))
            call_id, name = field(raw, "tool_call_id", path, str), field(raw, "tool_name", path, str)
            return _RESIDUE.note(ToolResult(call_id, content, failed, name), shape=shape)
    return None


def _write_part(part: Part, role: str) -> Json | None:
    match part:
        case Text():
            return {"content": part.text, "part_kind": _TEXT_KINDS[role]}
        case Thinking() if role == "assistant":
            return without_none(
                content=part.text, signature=part.signature, provider_name=part.provider, part_kind="thinking"
            )
        case ToolCall() if role == "assistant":
            args = _RESIDUE.write_call(part)["arguments"]
            return {"tool_name": part.name, "args": args, "tool_call_id": part.id, "part_kind": "tool-call"}
        case ToolResult() if role != "assistant":
            return {
                "tool_name": part.name or "",
                "content": _write_result(part),
                "tool_call_id": part.call_id,
                "outcome": "failed" if part.is_error else "success",
                "part_kind": "tool-return",
            }
    block: Json | None = _RESIDUE.write_unknown(part)
    return block


def _read_result(content: Any) -> tuple[str | list[Part], str | None]:
    if isinstance(content, str):
        return content, None
    parts = [_read_item(item) for item in (content if isinstance(content, list) else [content])]
    if any(isinstance(part, Image | File) for part in parts):
        return parts, None if isinstance(content, list) else "single"
    return dump(content), "json"


def _write_result(result: ToolResult) -> Any:
    shape = _RESIDUE.of(result).get("shape")
    if isinstance(result.content, str):
        value = parse(result.content) if shape == "json" else None
        return value if shape == "json" and dump(value) == result.content else result.content
    if result.content and shape is None and all(type(part) is Text for part in result.content):
        return result.text  # A list of strings would reach the model as JSON.
    items = [(part, _write_item(part)) for part in result.content]
    kept = [item for part, item in items if item is not None or _RESIDUE.owns(part)]
    return kept[0] if shape == "single" and len(kept) == 1 else kept


def _read_item(raw: Any) -> Part:
    if isinstance(raw, str):
        return Text(raw)
    if isinstance(raw, dict) and isinstance(kind := raw.get("media_type") or "", str):
        media = Image if kind.startswith("image/") or raw.get("kind") == "image-url" else File
        part: Part | None = None
        if raw.get("kind") == "binary" and isinstance(raw.get("data"), str):
            part = media(data=raw["data"].translate(_TO_STANDARD), media_type=kind or None)
        elif raw.get("kind") in _URL_KINDS and isinstance(raw.get("url"), str):
            part = media(url=raw["url"], media_type=kind or None)
        if part is not None:
            return _RESIDUE.keep(part, _write_item(part), raw)
    return _RESIDUE.unknown(raw)


def _write_item(part: Part) -> Any:
    match part:
        case Text():
            return part.text
        case Image() | File() if part.data is not None:
            kind = media_type(part) or "application/octet-stream"
            data = part.data.translate(_TO_URL_SAFE)
            return _RESIDUE.restore(part, {"data": data, "media_type": kind, "kind": "binary"})
        case Image() | File() if part.url is not None:
            kind = "image-url" if isinstance(part, Image) else "document-url"
            return _RESIDUE.restore(part, without_none(url=part.url, media_type=part.media_type, kind=kind))
    return _RESIDUE.write_unknown(part)
