"""LangChain's messages, as `messages_to_dict` or `dumpd` gives them."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from agentstate.errors import FormatError
from agentstate.formats._content import Blocks, Residue, encode_each, speaker, split_url, without_none
from agentstate.formats._fields import (
    ROLES,
    Json,
    counts,
    each_of,
    field,
    first_count,
    inclusive_usage,
    optional,
    read_items,
    role_name,
    usage_in,
)
from agentstate.records.base import brief
from agentstate.records.entries import Message, Role, Usage
from agentstate.records.parts import File, Image, Part, Text, Thinking, ToolCall, ToolResult, as_parts

__all__ = ["decode", "encode"]

_RESIDUE = Residue("langchain")
_ROLES: dict[str, Role] = {
    "human": "user",
    "ai": "assistant",
    "system": "system",
    "tool": "tool",
    "function": "tool",
    "chat": "user",
}
_TYPES = {"user": "human", "assistant": "ai", "system": "system"}
_MEDIA_KEYS = {"base64": "data", "url": "url", "file_id": "file_id", "mime_type": "media_type"}


def decode(data: object) -> list[Message]:
    """As `anthropic.decode`, for LangChain's messages.

    `data` is a dict from `messages_to_dict` or `dumpd`, a list of them, or a state with them under
    "messages".
    """
    return [_read_message(raw, path) for raw, path in read_items(data, "messages")]


def encode(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """As `anthropic.encode`, but writes `messages` as LangChain's dicts, for `messages_from_dict`."""
    return encode_each(messages, _write_messages)


def claims(item: Mapping[str, Any]) -> bool:
    """Whether an item is a message of this format."""
    match item:
        case {"lc": _, "kwargs": _} | {"type": str(), "data": {"content": _}}:
            return "role" not in item
    return False


def _read_message(raw: Json, path: str) -> Message:
    dumpd = "lc" in raw
    name = str((field(raw, "id", path, list) or [""])[-1]) if dumpd else field(raw, "type", path, str)
    kind = name.removesuffix("Chunk").removesuffix("Message").lower()
    if kind not in _ROLES:
        raise FormatError(f"{path} is not a kind of message that a conversation holds: {brief(name)}")
    key = "kwargs" if dumpd else "data"
    data, path = field(raw, key, path, dict), f"{path}.{key}"
    role = ROLES.get(role_name(field(data, "role", path, str)), "user") if kind == "chat" else _ROLES[kind]
    content = _read_content(data, path)
    message = Message(role, content)
    if kind == "tool":
        call_id, tool = field(data, "tool_call_id", path, str), optional(data, "name", path, str)
        message.content = [ToolResult(call_id, content, data.get("status") == "error", tool)]
    elif kind == "ai":
        if calls := _read_calls(data, path):
            message.content = [*as_parts(content), *calls]
        _read_response(message, data, path)
    _RESIDUE.note(message, dumpd=dumpd, blocks=isinstance(content, list))
    return _RESIDUE.keep(message, _write_items(message)[0], raw)


def _read_content(data: Json, path: str) -> str | list[Part]:
    content = field(data, "content", path, str, list)
    if isinstance(content, str):
        return content
    parts: list[Part] = []
    for index, block in enumerate(content):
        if isinstance(block, str):
            parts.append(_RESIDUE.note(Text(block), bare=True))
        elif isinstance(block, dict) and (part := _read_block(block, f"{path}.content[{index}]")):
            parts.append(_RESIDUE.keep(part, _write_block(part, "") or {}, block))
        else:
            parts.append(_RESIDUE.unknown(block))
    return parts


def _read_block(raw: Json, path: str) -> Part | None:
    """LangChain checks no block, so one of an unexpected shape is unknown, not an error."""
    match raw:
        case {"type": "text", "text": str(text)}:
            return Text(text)
        case {"type": "reasoning", "reasoning": str(text)}:
            return Thinking(text)
        case {"type": "thinking", "thinking": str(text), "signature": str(signature)}:
            return Thinking(text, signature, "anthropic")
        case {"type": "image_url", "image_url": {"url": str(url)}} if url:
            return _RESIDUE.note(Image(**split_url(url)), image_url=True)
        case {"type": "image" | "file" | "audio" | "video" as kind}:
            found = {name: raw[key] for key, name in _MEDIA_KEYS.items() if isinstance(raw.get(key), str)}
            if found.keys() - {"media_type"}:
                return Image(**found) if kind == "image" else File(**found)
    return None


def _write_block(part: Part, place: str) -> Json | None:
    match part:
        case Text():
            return {"type": "text", "text": part.text}
        case Thinking(provider="anthropic", signature=str()):
            return {"type": "thinking", "thinking": part.text, "signature": part.signature}
        case Thinking():
            return {"type": "reasoning", "reasoning": part.text}
        case Image() if _RESIDUE.of(part).get("image_url"):
            url = part.url if part.data is None else f"data:{part.media_type};base64,{part.data}"
            return {"type": "image_url", "image_url": {"url": url}}
        case Image() | File():
            source = without_none(**{key: getattr(part, name) for key, name in _MEDIA_KEYS.items()})
            return {"type": "image" if isinstance(part, Image) else "file", **source}
    return None


_BLOCKS = Blocks(_RESIDUE, _read_block, _write_block, lambda part, place: True)


def _read_calls(data: Json, path: str) -> list[Part]:
    calls: list[Part] = []
    for key in ("tool_calls", "invalid_tool_calls"):
        for raw, at in each_of(data, key, path):
            call = ToolCall(optional(raw, "id", at, str) or "", optional(raw, "name", at, str) or "")
            if key == "tool_calls":
                call.arguments = field(raw, "args", at, dict)
            else:
                call.invalid_arguments = optional(raw, "args", at, str) or ""
            calls.append(_RESIDUE.keep(call, _write_call(call), raw))
    return calls


def _write_call(call: ToolCall) -> Json:
    if call.invalid_arguments is None:
        return {"name": call.name, "args": deepcopy(call.arguments), "id": call.id, "type": "tool_call"}
    return {"name": call.name, "args": call.invalid_arguments, "id": call.id, "type": "invalid_tool_call"}


def _read_response(message: Message, data: Json, path: str) -> None:
    about = optional(data, "response_metadata", path, dict) or {}

    def first(*keys: str) -> str | None:
        return next((about[key] for key in keys if isinstance(about.get(key), str)), None)

    message.model, message.provider = first("model_name", "model"), first("model_provider")
    message.stop_reason = first("finish_reason", "stop_reason")
    message.usage = usage_in(data, "usage_metadata", _read_usage)


def _read_usage(usage: Json, path: str) -> Usage | None:
    details = optional(usage, "input_token_details", path, dict) or {}
    cached, written = counts(details, path, "cache_read", "cache_creation")
    # OpenAI's counts may be named for a service tier, and Anthropic's writes for how long they last.
    cached = cached or first_count(details, *(key for key in details if key.endswith("_cache_read")))
    written = written or sum(
        first_count(details, key)
        for key in details
        if key.startswith("ephemeral_") or key.endswith("_cache_creation")
    )
    taken, output = counts(usage, path, "input_tokens", "output_tokens")
    return inclusive_usage(taken, output, cached, written) if usage else None


def _write_content(parts: list[Part], as_blocks: bool) -> str | list[Any]:
    blocks: list[Any] = []
    for part in parts:
        if isinstance(part, Text) and _RESIDUE.of(part).get("bare"):
            blocks.append(part.text)
        else:
            blocks += _BLOCKS.write_parts([part], "")
    texts = [part.text for part in parts if isinstance(part, Text)]
    return "".join(texts) if not as_blocks and len(blocks) == len(texts) <= 1 else blocks


def _write_items(message: Message) -> list[Json]:
    """An item for each tool result, and one for the rest."""
    hints = _RESIDUE.of(message)
    as_blocks = hints.get("blocks", False)
    items = []
    for result in message.tool_results:
        data = {"content": _write_content(result.parts, as_blocks), "tool_call_id": result.call_id}
        items.append(
            ("tool", data | without_none(name=result.name, status="error" if result.is_error else None))
        )
    if not items or len(items) < len(message.parts):
        data = {"content": _write_content(message.parts, as_blocks)}
        calls: dict[str, Any] = {}
        for call in message.tool_calls:
            key = "tool_calls" if call.invalid_arguments is None else "invalid_tool_calls"
            calls.setdefault(key, []).append(_RESIDUE.restore(call, _write_call(call)))
        items.insert(0 if calls else len(items), (_TYPES[speaker(message)], data | calls))
    return [{"kwargs": data} if hints.get("dumpd") else {"type": kind, "data": data} for kind, data in items]


def _write_messages(message: Message) -> list[Json]:
    first, *rest = _write_items(message)
    return [_RESIDUE.restore(message, first), *rest]
