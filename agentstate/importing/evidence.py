"""Checks that a file's text is in its messages. The providers' formats keep any key that they do not know, so another
program's file would pass for one of theirs, with its text out of sight."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from agentstate.formats._fields import Json, mappings
from agentstate.formats.registry import Unrecognised
from agentstate.records.base import brief, counted
from agentstate.records.chat_extras import with_extras_as_parts
from agentstate.records.entries import Message
from agentstate.records.parts import Text, Thinking, UnknownPart

_SAID = {"text", "content", "message", "msg", "body", "value", "parts", "prompt", "instruction", "question"}
_REPLIES = {"output", "response", "responses", "completion", "answer", "reply", "choices", "chosen", "result"}
_BESIDE = {"system_prompt", "systemPrompt", "ideal", "target"}
_CALLS = {"toolCalls": "tool_calls", "toolCallId": "tool_call_id", "functionCall": "function_call"}
_OF_AN_EVENT = {"type", "event", "kind", "level"}
_SHOWN_KEYS = 8


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string under one of the keys that programs keep a person's or a model's words under, with its key."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _texts(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each, key)
    elif isinstance(value, str) and value.strip() and (key in _SAID or key in _REPLIES):
        yield key, value


def check_messages(messages: Sequence[Message], items: Any) -> None:
    """Refuse messages that would be blank although the file has text for them, or would lack their calls."""
    for item in mappings(items):
        if calls := [key for key, own in _CALLS.items() if item.get(key) and own not in item]:
            raise Unrecognised(f"a message would lack its tool calls, as they are under {calls[0]!r}")
    blank = [each for each in map(with_extras_as_parts, messages) if _is_blank(each)]
    for message in blank:
        unknown = [each for each in message.parts if isinstance(each, UnknownPart)]
        kept = [each.data for each in unknown if _is_foreign(each)] if unknown else [message.extra]
        kept += [each.extra for each in message.parts if isinstance(each, Thinking)]
        for key, text in _texts(kept):
            raise Unrecognised(f"a message would be blank, as its text is under {key!r}: {brief(text)}")
    if len(blank) == len(messages) and not any(each.parts and each.role == "user" for each in blank):
        raise Unrecognised("none of its messages has any content")


def _is_foreign(part: UnknownPart) -> bool:
    """A provider's own blocks, such as a hosted tool's, have no bare text and no capitals, and its items have ids."""
    block = part.data if isinstance(part.data, dict) else {}
    is_unnamed = part.format == "openai_responses" and not any(key.endswith("id") for key in block)
    kind = str(block.get("type", ""))
    return is_unnamed or isinstance(block.get("text"), str) or kind != kind.lower()


def _is_blank(message: Message) -> bool:
    return not message.text.strip() and all(
        isinstance(part, Text | UnknownPart) or (isinstance(part, Thinking) and not part.text)
        for part in message.parts
    )


def check_record(history: Any, rest: Json) -> list[str]:
    """Notes on replies that a record has beside its `history`. A bare string is one only in a request."""
    unread = [key for key in rest if key in _SAID | _REPLIES | _BESIDE and any(_texts(rest[key], "text"))]
    if isinstance(history, str) and rest and "model" not in rest:
        raise Unrecognised("its `input` is a string, but it is no request, as it names no model")
    return [f"the text under {key!r} is kept in `imported_request`, and not as a message" for key in unread]


def check_records(values: Sequence[Any], held: int, lengths: Sequence[int]) -> None:
    """Refuse the events of one log, of which some are `held` to be conversations, of these `lengths`."""
    if 2 * held < len(values):
        raise Unrecognised(f"only {held:,} of its {len(values):,} records hold messages")
    are_events = all(isinstance(each, dict) and each.keys() & _OF_AN_EVENT for each in values)
    if are_events and len(lengths) > 1 and max(lengths) == 1:
        raise Unrecognised("its records are events with one message each, not conversations")


def what_is_seen(values: Sequence[Any]) -> str:
    """A file's values in a few words, by which people can tell whose it is."""
    items = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    keys = Counter(key for each in items if isinstance(each, dict) for key in each)
    if not keys:
        return f"{counted(len(items), 'value')}, and no object"
    shown = ", ".join(brief(key) for key, _ in keys.most_common(_SHOWN_KEYS))
    return f"{counted(len(items), 'record')} with the keys {shown}{', …' if len(keys) > _SHOWN_KEYS else ''}"
