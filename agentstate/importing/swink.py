"""Swink's sessions, with the interrupts beside them, and its checkpoints."""

import os
from pathlib import Path

from msgspec.structs import replace

from agentstate.checkpoints.interrupts import by_reference
from agentstate.errors import FormatError, InvalidValue
from agentstate.formats import swink
from agentstate.formats._fields import Json
from agentstate.importing.documents import parse_documents
from agentstate.importing.found import Found, Reading, digest_of, first_object, read_each, with_system_prompt
from agentstate.importing.paused import as_paused_run, unanswered
from agentstate.importing.text import read_bytes, read_text
from agentstate.records.checkpoints import Interrupt
from agentstate.records.entries import Custom, Message, SessionEntry
from agentstate.records.meta import SessionMeta
from agentstate.records.parts import Part, ToolCall
from agentstate.records.pause import InterruptState, ModelSnapshot

_FORMAT = "swink"
_INTERRUPT = ".interrupt.json"
_MESSAGES = ("messages", "custom_messages", "message_order", "system_prompt", "state")


def read(path: Path, text: str) -> Reading | None:
    """The session in a session file, an interrupt or a checkpoint."""
    first = first_object(text, "updated_at", "interrupted_at", "model_id")
    if _is_header(first):
        return _session(path, text)
    if {"interrupted_at", "context_snapshot"} <= first.keys():
        session = path.with_name(path.name.removesuffix(_INTERRUPT) + ".jsonl")
        if path.name.endswith(_INTERRUPT) and os.path.isfile(session):
            return Reading([], [f"line 1: this interrupt is imported with its session, {session.name}"])
        return read_each(text, _interrupt)
    if {"messages", "model_id"} <= first.keys() and first.keys() & {"turn_count", "pending_messages"}:
        return read_each(text, _checkpoint)
    return None


def read_torn(path: Path) -> Reading | None:
    """A session file that is not valid UTF-8, as a write cut inside a character leaves it. Those lines go."""
    text = read_bytes(path).decode("utf-8-sig", "surrogateescape")
    return _session(path, text) if _is_header(first_object(text, "updated_at")) else None


def _is_header(raw: Json) -> bool:
    return (
        {"created_at", "updated_at"} <= raw.keys()
        and bool(raw.keys() & {"title", "sequence", "message_count"})
        and not any(isinstance(value, list | dict) for value in raw.values())
    )


def _session(path: Path, text: str) -> Reading:
    meta, entries, skipped = swink.decode_session(text)
    content: list[object] = [meta.id, *(each for entry in entries for each in swink.encode_entry(entry))]
    if os.path.isfile(beside := path.with_name(path.stem + _INTERRUPT)):
        try:
            values = [document.value for document in parse_documents(read_text(beside))[0]]
            if len(values) != 1:
                raise FormatError("it must hold one JSON object")
            entries = _interrupted(entries, swink.decode_interrupt(values[0]))
            content += values
        except InvalidValue as error:
            skipped.append(f"{beside.name}: skipped: {error}")
    if path.suffix == ".jsonl":
        meta.id = path.stem  # As in Swink, the file's name overrides the header.
    return Reading([Found(_FORMAT, entries, digest_of(content), meta, keep_id=True)], skipped)


def _interrupt(raw: Json) -> Reading:
    return Reading([Found(_FORMAT, _interrupted([], swink.decode_interrupt(raw)), digest_of(raw))], [])


def _interrupted(entries: list[SessionEntry], state: InterruptState) -> list[SessionEntry]:
    """A log with the interrupt saved in it and, unless the session has gone on since, as a paused run."""
    at, said = state.interrupted_at, [entry for entry in entries if isinstance(entry, Message)]
    if not said or said[-1].timestamp <= at:
        entries = [*entries, *_unsaved(said, state.context_snapshot)]
        made = {call.id for each in entries if isinstance(each, Message) for call in each.tool_calls}
        calls: list[Part] = [
            ToolCall(call.tool_call_id, call.tool_name, call.arguments)
            for call in state.pending_tool_calls
            if call.tool_call_id not in made
        ]
        if calls:
            entries.append(Message("assistant", calls, stop_reason="tool_use", timestamp=at))
        entries = with_system_prompt(entries, state.system_prompt, at)
        entries = as_paused_run(entries, unknown=unanswered(entries), model=state.model, paused_at=at)
    history = [replace(each, position=n) for n, each in enumerate(entries) if isinstance(each, Message)]
    context = by_reference(state.context_snapshot, history)
    return [*entries, Interrupt(replace(state, context_snapshot=[]), context, timestamp=at)]


def _unsaved(saved: list[Message], snapshot: list[Message]) -> list[Message]:
    """The end of an interrupt's context, which the session file had yet to get."""
    if not saved:
        return snapshot
    last = saved[-1].timestamp
    latest = [(message.role, message.content) for message in saved if message.timestamp == last]
    return [
        message
        for message in snapshot
        if message.timestamp > last
        or (message.timestamp == last and (message.role, message.content) not in latest)
    ]


def _checkpoint(raw: Json) -> Reading:
    is_loop = "pending_messages" in raw
    snapshot, queued = swink.decode_loop_checkpoint(raw) if is_loop else (swink.decode_checkpoint(raw), [])
    at = snapshot.created_at
    rest = {key: value for key, value in raw.items() if key not in _MESSAGES and "pending_" not in key}
    entries = with_system_prompt(snapshot.entries, snapshot.system_prompt, at)
    entries = [*entries, Custom("swink.checkpoint", rest, timestamp=at)]
    if is_loop:
        model = ModelSnapshot(snapshot.provider or "", snapshot.model or "")
        # The run must start before these calls, and not at a queued prompt.
        if waiting := unanswered(entries):
            entries = [*as_paused_run(entries, unknown=waiting, model=model, paused_at=at), *queued]
        else:
            entries = as_paused_run([*entries, *queued], model=model, paused_at=at)
    meta = SessionMeta(snapshot.id, created_at=at, updated_at=at, metadata=snapshot.metadata or {})
    return Reading([Found(_FORMAT, entries, digest_of(raw), meta)], [])
