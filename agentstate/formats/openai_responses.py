"""The `input` and `output` items of OpenAI's Responses API. Each item is one message."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

from agentstate.context.valid import Repair
from agentstate.errors import FormatError
from agentstate.formats._content import encode_each, speaker
from agentstate.formats._reading import (
    Json,
    field,
    objects,
    openai_usage,
    optional,
    read_items,
    read_role,
    stamp,
)
from agentstate.formats._responses_items import BLOCKS, RESIDUE, read_part, write_part
from agentstate.formats._responses_request import ResponsesRequest
from agentstate.records.entries import Message
from agentstate.records.parts import Part, Text, as_parts, join_text

__all__ = ["decode", "encode", "to_request"]


def decode(data: object) -> list[Message]:
    """Messages from an item, a list of them, a request or a response, as dicts or SDK objects.

    Raises `FormatError`, with the path of the value at fault, for anything else.
    """
    messages = []
    for raw, path in read_items(data, "input", "instructions"):
        is_response = "output" in raw and not raw.keys() & {"type", "role"}
        messages += _read_response(raw, path) if is_response else [_read_item(raw, path)]
    return messages


def encode(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Responses items: exactly what `decode` was given, or a translation of messages from elsewhere."""
    return encode_each(messages, _write_items)


def to_request(
    messages: Iterable[Message], *, on_repair: Callable[[Repair], object] | None = None
) -> dict[str, Any]:
    """The keyword arguments `input` for `responses.create`, valid whatever the history.

    `on_repair` is called with each change that this took. The messages themselves are not changed.
    """
    return ResponsesRequest(BLOCKS, encode, on_repair).build(messages)


def _read_response(raw: Json, path: str) -> list[Message]:
    output = objects(field(raw, "output", path, list), f"{path}.output")
    # A response with no output still took tokens. The message that records them encodes to no item.
    messages = [_read_item(item, at) for item, at in output] or [Message("assistant", [])]
    details = optional(raw, "incomplete_details", path, dict) or {}
    reason = optional(details, "reason", f"{path}.incomplete_details", str) or optional(
        raw, "status", path, str
    )
    return stamp(messages, raw, path, "openai", reason, openai_usage("input_tokens", "output_tokens"))


def _read_item(raw: Json, path: str) -> Message:
    kind = optional(raw, "type", path, str)
    if kind == "message" or (kind is None and "role" in raw):
        return _read_message(raw, path)
    if kind is None and "id" not in raw:  # An id alone refers to an item that the server holds.
        raise FormatError(f"{path} has no type, role or id")
    part = read_part(raw, kind, path)
    return Message("tool" if (kind or "").endswith(("_output", "_response")) else "assistant", [part])


def _read_message(raw: Json, path: str) -> Message:
    role = read_role(raw, path)
    message = Message(role, BLOCKS.read(raw, "content", path, role))
    RESIDUE.note(message, list=role == "assistant" and isinstance(message.content, list))
    return RESIDUE.keep(message, _write_message(message, message.content), raw)


def _write_message(message: Message, content: str | list[Part]) -> Json:
    role = speaker(message)
    if RESIDUE.of(message).get("list"):
        return {"role": role, "content": BLOCKS.write(as_parts(content), role)}
    if role == "assistant" and isinstance(content, list):
        # Output blocks belong to an item with a server's id. Without one, an assistant's text is a string.
        content = join_text(part for part in content if isinstance(part, Text))
    return {"role": role, "content": BLOCKS.write(content, role)}


def _write_items(message: Message) -> list[Json]:
    if isinstance(message.content, str) or not message.content:
        if message.content == [] and message.role == "assistant" and not RESIDUE.of(message):
            return []
        return [RESIDUE.restore(message, _write_message(message, message.content))]
    items: list[Json] = []
    restored = False
    pairs = [(part, write_part(part)) for part in message.content]
    for is_content, run in groupby(pairs, lambda pair: pair[1] is None):
        if not is_content:
            items += [item for _, item in run if item is not None]
        elif (written := _write_message(message, [part for part, _ in run]))["content"]:
            # The residue holds the item's id, which only one item may have.
            items.append(written if restored else RESIDUE.restore(message, written))
            restored = True
    return items
