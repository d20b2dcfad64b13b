"""Swink's session files, interrupts and checkpoints."""

import re
from datetime import datetime

import msgspec

from agentstate.errors import FormatError
from agentstate.formats import _swink_entries as records
from agentstate.formats import _swink_messages as messages
from agentstate.formats import _swink_session
from agentstate.formats._reading import Json, field, objects, optional, own_object, refusal
from agentstate.formats._rust_values import write_time
from agentstate.formats._swink_session import SessionFile
from agentstate.records.checkpoints import SessionSnapshot
from agentstate.records.entries import Message, SessionEntry, State, UsageTotals
from agentstate.records.meta import SessionMeta
from agentstate.records.pause import InterruptState, ModelSnapshot, PendingToolCall

__all__ = [
    "SessionFile",
    "decode_checkpoint",
    "decode_interrupt",
    "decode_loop_checkpoint",
    "decode_session",
    "encode_entry",
    "encode_header",
]

_NOT_IN_ID = re.compile(r"[/\\:\x00-\x1f\x7f]|\.\.")


def decode_session(text: str) -> SessionFile:
    """The text of a session file. What Swink would skip or discard is named in `skipped`."""
    if not isinstance(text, str):
        raise refusal("text", "a string", text)
    return _swink_session.read(text)


def encode_header(meta: SessionMeta) -> Json:
    """The first line of a session file. Characters that Swink refuses in an id become `_`."""
    return {
        "id": _NOT_IN_ID.sub("_", meta.id),
        "title": meta.title,
        "created_at": write_time(meta.created_at),
        "updated_at": write_time(meta.updated_at),
        "version": 1,
        "sequence": meta.sequence,
    }


def encode_entry(entry: SessionEntry, *, message_index: int | None = None) -> list[Json]:
    """The lines for one entry of a live branch. A system message becomes a custom entry.

    Swink reads only the first state in a file, so pass only the latest `State` of the default key. Its
    labels count message records: `message_index` is that of a label's target, by default its position.
    """
    if not isinstance(entry, SessionEntry):
        raise refusal("entry", "a SessionEntry", entry)
    return records.write(entry, message_index)


def decode_interrupt(data: object) -> InterruptState:
    """A parsed interrupt file. Swink does not record whether a call had started, so each is `unknown`."""
    raw, path = own_object(data, "interrupt"), "interrupt"
    calls = objects(field(raw, "pending_tool_calls", path, list), f"{path}.pending_tool_calls")
    return InterruptState(
        interrupted_at=messages.read_time(raw, path, "interrupted_at"),
        pending_tool_calls=[
            PendingToolCall(
                field(call, "tool_call_id", at, str),
                field(call, "tool_name", at, str),
                optional(call, "arguments", at, dict) or {},
                "unknown",
            )
            for call, at in calls
        ],
        context_snapshot=_messages(field(raw, "context_snapshot", path, list), f"{path}.context_snapshot"),
        system_prompt=field(raw, "system_prompt", path, str),
        model=ModelSnapshot(*records.read_model(raw, "model", path)),
    )


def decode_checkpoint(data: object) -> SessionSnapshot:
    """A parsed checkpoint file."""
    raw, path = own_object(data, "checkpoint"), "checkpoint"
    snapshot = _snapshot(raw, path)
    usage, cost = messages.read_bill(raw, path)
    snapshot.id, snapshot.turn_count = field(raw, "id", path, str), messages.number(raw, "turn_count", path)
    snapshot.usage = UsageTotals(**msgspec.structs.asdict(usage), cost=cost)
    return snapshot


def decode_loop_checkpoint(data: object) -> tuple[SessionSnapshot, list[SessionEntry]]:
    """A parsed loop checkpoint, and what was queued for the loop: the steering, then the follow-ups."""
    raw, path = own_object(data, "checkpoint"), "checkpoint"
    snapshot = _snapshot(raw, path)
    queues = (_ordered(raw, queue, path, snapshot.created_at) for queue in ("pending_steering_", "pending_"))
    return snapshot, [entry for queue in queues for entry in queue]


def _messages(items: list[object], path: str) -> list[Message]:
    return [messages.read(*each) for each in objects(items, path)]


def _snapshot(raw: Json, path: str) -> SessionSnapshot:
    field(raw, "messages", path, list)
    created = messages.read_time(raw, path, "created_at")
    state = [] if raw.get("state") is None else [State(raw["state"], timestamp=created)]
    return SessionSnapshot(
        created_at=created,
        system_prompt=field(raw, "system_prompt", path, str),
        provider=field(raw, "provider", path, str),
        model=field(raw, "model_id", path, str),
        metadata=optional(raw, "metadata", path, dict),
        entries=[*_ordered(raw, "", path, created), *state],
    )


def _ordered(raw: Json, prefix: str, path: str, undated: datetime) -> list[SessionEntry]:
    """Messages and custom messages in their stated order. Any that it leaves out come last, and are not lost."""

    def listed(name: str) -> tuple[list[object], str]:
        return optional(raw, prefix + name, path, list) or [], f"{path}.{prefix}{name}"

    left: dict[tuple[str, int], SessionEntry] = {}
    for index, message in enumerate(_messages(*listed("messages"))):
        left["Llm", index] = message
    for index, (item, at) in enumerate(objects(*listed("custom_messages"))):
        left["Custom", index] = records.read_custom_message(item, at, undated)
    ordered = []
    for item, at in objects(*listed("message_order")):
        key = field(item, "kind", at, str), messages.number(item, "index", at)
        if key[0] not in ("Llm", "Custom"):
            raise FormatError(f"{at}.kind must be 'Llm' or 'Custom'")
        if key in left:
            ordered.append(left.pop(key))
    return [*ordered, *left.values()]
