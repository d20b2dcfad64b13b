"""Pydantic AI's messages and conversations, as the JSON values of its type adapters."""

import contextlib
from collections.abc import Iterable, Mapping
from copy import deepcopy
from datetime import UTC, datetime
from typing import Any

from agentstate.formats._content import encode_each, without_none
from agentstate.formats._pydantic_ai_parts import RESIDUE, read_parts, write_parts
from agentstate.formats._reading import Json, count, field, objects, optional, read_items, refusal
from agentstate.records.entries import Message, Role, SessionEntry, State, Usage

__all__ = ["decode", "decode_conversation", "encode", "encode_conversation"]

_CONVERSATION = "agentstate.pydantic_ai.conversation"


def decode(data: object) -> list[Message]:
    """One `Message` for each request and response of a list or a conversation, or for a single one.

    Raises `FormatError`, with the path of the value at fault, for anything else.
    """
    return [_read_message(raw, path) for raw, path in read_items(data, "messages")]


def encode(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Pydantic AI messages: exactly what `decode` was given, or a translation of messages from elsewhere."""
    return encode_each(messages, lambda message: [RESIDUE.restore(message, _write_message(message))])


def decode_conversation(data: object) -> list[SessionEntry]:
    """A conversation's messages, then one `State` with its id, usage, deferred requests and other fields."""
    if not isinstance(data, Mapping) or not isinstance(data.get("messages"), list):
        raise refusal("data", "an object with a list of messages", data)
    ((fields, _),) = read_items({key: value for key, value in data.items() if key != "messages"}, "messages")
    return [*decode(data), State(fields, _CONVERSATION)]


def encode_conversation(entries: Iterable[SessionEntry]) -> dict[str, Any]:
    """The inverse of `decode_conversation`."""
    entries = list(entries)
    states = [each.data for each in entries if isinstance(each, State) and each.key == _CONVERSATION]
    messages = encode(each for each in entries if isinstance(each, Message))
    return {"messages": messages, **(deepcopy(states[-1]) if states else {})}


def _read_message(raw: Json, path: str) -> Message:
    kind = field(raw, "kind", path, str)
    if kind not in ("request", "response"):
        raise refusal(f"{path}.kind", '"request" or "response"', kind)
    blocks = objects(field(raw, "parts", path, list), f"{path}.parts")
    role = (
        "assistant"
        if kind == "response"
        else _role([field(each, "part_kind", at, str) for each, at in blocks])
    )
    message = Message(role, [part for block, at in blocks for part in read_parts(block, at, role)])
    if role == "user" and 0 < len(message.tool_results) == len(message.parts):
        message.role = "tool"
    # A time that cannot be read stays in the residue.
    with contextlib.suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(optional(raw, "timestamp", path, str) or "")
        message.timestamp = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    if kind == "response":
        message.model, message.provider, message.stop_reason = (
            optional(raw, key, path, str) for key in ("model_name", "provider_name", "finish_reason")
        )
        if (usage := optional(raw, "usage", path, dict)) is not None:
            message.usage = _read_usage(usage, f"{path}.usage")
    return RESIDUE.keep(message, _write_message(message), raw)


def _role(part_kinds: list[str]) -> Role:
    return "system" if set(part_kinds) == {"system-prompt"} else "user"


def _read_usage(raw: Json, path: str) -> Usage:
    keys = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
    taken, output, cached, written = (count(raw, key, path) for key in keys)
    return Usage(max(0, taken - cached - written), output, cached, written)


def _write_message(message: Message) -> Json:
    written: Json = {
        "parts": write_parts(message),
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
