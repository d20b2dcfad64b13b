"""Gestura's paused executions and session files. `encode(decode(x)) == x`, unknown keys included."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, get_args

from agentstate.formats._content import Residue, difference, dump, encoding, patched
from agentstate.formats._fields import (
    ROLES,
    Json,
    each_of,
    field,
    optional,
    own_object,
    read_time,
    refusal,
    role_name,
    unsigned,
    write_time,
)
from agentstate.log.views import live_branch
from agentstate.records.entries import Custom, Message, SessionEntry, State, UsageTotals
from agentstate.records.json_text import well_formed
from agentstate.records.meta import LoadedSession, SessionMeta
from agentstate.records.parts import Media, Part, Text, Thinking, ToolCall, ToolResult, as_parts
from agentstate.records.pause import ModelSnapshot, PausedExecutionState, RequestSource, ToolCallRecord

__all__ = ["PAUSED_KEY", "decode_paused", "decode_session", "encode_paused", "encode_session"]

PAUSED_KEY = "gestura.paused"
"""The key of the state in which a decoded session has its `PausedExecutionState`."""

_REST_KEY = "gestura"
_TOOL_CALL = "gestura.tool_call"
_RESIDUE = Residue("gestura")
_OUTCOMES: dict[str, Any] = {"Success": "success", "Error": "error", "Skipped": "skipped"}


def decode_paused(data: object) -> PausedExecutionState:
    """Decode `data`, a paused execution as parsed JSON. Its messages have no times, so they get the pause's.

    Raises `FormatError`, with the path of the value at fault, if it is not in this format.
    """
    return _read_paused(own_object(data, "data"), "data")


@encoding("state")
def encode_paused(state: PausedExecutionState) -> Json:
    """Encode a paused `state` as JSON: no pending calls, and messages as text, since Gestura has no more.

    Raises `InvalidValue` if it is not a `PausedExecutionState`, or has a field that Gestura cannot hold.
    """
    if not isinstance(state, PausedExecutionState):
        raise refusal("state", "a PausedExecutionState", state)
    model = state.model_snapshot
    written = _present(
        original_input=state.original_input,
        system_prompt=state.system_prompt,
        history=[item for message in state.history for item in _write_past_messages(message)],
        partial_content=state.partial_content,
        partial_thinking=state.partial_thinking,
        completed_tool_calls=[_write_call(call) for call in state.completed_tool_calls],
        iteration=unsigned(state.iteration, "state.iteration", 32),
        source=state.source if state.source in get_args(RequestSource) else "Unknown",
        session_id=state.session_id,
        workspace_dir=state.workspace_dir,
        model_snapshot=model and _present(provider=model.provider, model=model.model),
        paused_at=write_time(state.paused_at),
    )
    _RESIDUE.restore(state, written)
    if model is None and written.get("model_snapshot"):
        del written["model_snapshot"]  # Only the unknown keys of a model that has since been removed.
    return written


def decode_session(data: object) -> LoadedSession:
    """Decode `data`, a session file as parsed JSON, into the `meta` and `entries` that `store.save` takes.

    Its pause, if it has one, becomes the state `PAUSED_KEY`. The errors are as in `decode_paused`.
    """
    raw = own_object(data, "data")
    meta = SessionMeta(
        _session_id(field(raw, "id", "data", str), "data.id"),
        field(raw, "title", "data", str),
        read_time(raw, "created_at", "data"),
        read_time(raw, "last_active", "data"),
    )
    optional(raw, "model", "data", str)
    state, path = optional(raw, "state", "data", dict) or {}, "data.state"
    entries: list[SessionEntry] = []
    for item, place in each_of(state, "messages", path):
        message = _read_message(item, place, read_time(item, "timestamp", place))
        entries.append(_RESIDUE.keep(message, _write_session_messages(message)[0], item))
    for item, place in each_of(state, "tool_calls", path):
        entries.append(Custom(_TOOL_CALL, item, timestamp=read_time(item, "timestamp", place)))
    if (paused := optional(state, "paused_execution", path, dict)) is not None:
        entries.append(State.of(_read_paused(paused, f"{path}.paused_execution"), PAUSED_KEY))
        entries[-1].timestamp = meta.updated_at
    tokens = unsigned(optional(state, "total_tokens", path, int) or 0, f"{path}.total_tokens")
    rest: Json = {"total_tokens": tokens}
    entries.append(State(rest, _REST_KEY, timestamp=meta.updated_at))
    session = LoadedSession(meta, entries)
    rest.update(difference(encode_session(session), raw | {"state": state}))
    if raw.get("state") is None:
        rest["no_state"] = {"instead": {"state": None} if "state" in raw else {}}
    return session


@encoding("session")
def encode_session(session: LoadedSession, paused: PausedExecutionState | None = None) -> Json:
    """Encode a `session` from `store.load` or `decode_session` as a JSON object, less what was rewound.

    `paused` is the pause to write: by default, the state `PAUSED_KEY`, if the session has it. Raises
    `InvalidValue` if an argument is of another type, or Gestura cannot hold the id or another field.
    """
    if not isinstance(session, LoadedSession):
        raise refusal("session", "a LoadedSession, as store.load returns", session)
    meta, (entries, _) = session.meta, live_branch(session.entries)
    messages = [entry for entry in entries if isinstance(entry, Message)]
    states = {entry.key: entry for entry in entries if isinstance(entry, State) and entry.data is not None}
    rest = states[_REST_KEY].decode(Json) if _REST_KEY in states else {}
    if paused is None and PAUSED_KEY in states:
        paused = states[PAUSED_KEY].decode(PausedExecutionState)
    written = _present(
        id=_session_id(meta.id, "session.meta.id"),
        title=meta.title,
        created_at=write_time(meta.created_at),
        last_active=write_time(meta.updated_at),
        model=next((message.model for message in reversed(messages) if message.model), None),
        state=_present(
            messages=[item for message in messages for item in _write_session_messages(message)],
            tool_calls=list(_tool_calls(entries)),
            total_tokens=rest.get("total_tokens", 0) + UsageTotals.of(messages).total_tokens,
            paused_execution=None if paused is None else encode_paused(paused),
        ),
    )
    state = patched(written, rest)["state"]
    if not state and rest.get("no_state"):
        del written["state"]
        written.update(rest["no_state"]["instead"])
    return written


def _session_id(id: str, path: str) -> str:
    if not 0 < len(id.encode(errors="replace")) <= 128 or any(bad in id for bad in ("/", "\\", "..")):
        raise refusal(path, "1 to 128 bytes without '/', '\\' or '..'", id)
    return id


def _write_session_messages(message: Message) -> list[Json]:
    stamp = {"timestamp": write_time(message.timestamp), "source": "text"}
    written = [item | stamp for item in _write_messages(message)]
    _RESIDUE.restore(message, written[0])
    return written


def _tool_calls(entries: list[SessionEntry]) -> Iterator[Json]:
    """Gestura's own records, and one for each call in the messages that has its result."""
    waiting: list[ToolCall] = []
    for entry in entries:
        if isinstance(entry, Custom) and entry.name == _TOOL_CALL:
            yield own_object(entry.data, _TOOL_CALL)
        elif isinstance(entry, Message):
            waiting += entry.tool_calls
            for result in entry.tool_results:
                if call := next((call for call in waiting if call.id == result.call_id), None):
                    waiting.remove(call)
                    yield _present(
                        id=call.id,
                        name=call.name,
                        arguments=_arguments_text(call),
                        result=result.text,
                        success=not result.is_error,
                        duration_ms=0,
                        timestamp=write_time(entry.timestamp),
                    )


# The paused execution.


def _read_paused(raw: Json, path: str) -> PausedExecutionState:
    """The state in checked JSON values."""
    original_input = field(raw, "original_input", path, str)
    paused_at = read_time(raw, "paused_at", path)
    if (source := field(raw, "source", path, str)) not in get_args(RequestSource):
        raise refusal(f"{path}.source", f"one of {', '.join(get_args(RequestSource))}", source)
    history = each_of(raw, "history", path, required=True)
    calls = each_of(raw, "completed_tool_calls", path)
    state = PausedExecutionState(
        original_input=original_input,
        system_prompt=optional(raw, "system_prompt", path, str),
        history=[_read_past_message(item, place, paused_at) for item, place in history],
        partial_content=field(raw, "partial_content", path, str),
        partial_thinking=optional(raw, "partial_thinking", path, str),
        completed_tool_calls=[_read_call(item, place) for item, place in calls],
        iteration=unsigned(field(raw, "iteration", path, int), f"{path}.iteration", 32),
        source=source,
        session_id=optional(raw, "session_id", path, str),
        workspace_dir=optional(raw, "workspace_dir", path, str),
        paused_at=paused_at,
    )
    if (model := optional(raw, "model_snapshot", path, dict)) is not None:
        names = (field(model, key, f"{path}.model_snapshot", str) for key in ("provider", "model"))
        state.model_snapshot = ModelSnapshot(next(names), next(names))
    return _RESIDUE.keep(state, encode_paused(state), raw)


def _read_past_message(raw: Json, path: str, timestamp: datetime) -> Message:
    message = _read_message(raw, path, timestamp)
    return _RESIDUE.keep(message, _write_past_messages(message)[0], raw)


def _write_past_messages(message: Message) -> list[Json]:
    written = [
        {key: item.get(key) for key in ("role", "content", "tool_call_id", "thinking")}
        for item in _write_messages(message)
    ]
    _RESIDUE.restore(message, written[0])
    return written


def _read_call(raw: Json, path: str) -> ToolCallRecord:
    result = field(raw, "result", path, dict)
    if len(result) != 1 or not result.keys() <= _OUTCOMES.keys():
        raise refusal(f"{path}.result", "an object with one key: Success, Error or Skipped", result)
    (outcome,) = result
    call = ToolCallRecord(
        field(raw, "id", path, str),
        field(raw, "name", path, str),
        field(raw, "arguments", path, str),
        field(result, outcome, f"{path}.result", str),
        _OUTCOMES[outcome],
        unsigned(field(raw, "duration_ms", path, int), f"{path}.duration_ms"),
    )
    return _RESIDUE.keep(call, _write_call(call), raw)


def _write_call(call: ToolCallRecord) -> Json:
    written = _present(
        id=call.id,
        name=call.name,
        arguments=call.arguments,
        result=_present(**{call.outcome.capitalize(): call.result}),
        duration_ms=unsigned(call.duration_ms, f"duration_ms of the call {call.id!r}"),
    )
    return _RESIDUE.restore(call, written)


# Messages, as both the paused execution and the session file have them.


def _present(**fields: object) -> Json:
    """The fields that are not None. Gestura's parser refuses lone surrogates, so text is mended."""
    return {key: well_formed(v) if isinstance(v, str) else v for key, v in fields.items() if v is not None}


def _arguments_text(call: ToolCall) -> str:
    return dump(call.arguments) if call.invalid_arguments is None else call.invalid_arguments


def _read_message(raw: Json, path: str, timestamp: datetime) -> Message:
    """The typed fields of a message. Gestura's roles are free text; one that we lack is read as `user`."""
    role, content = role_name(field(raw, "role", path, str)), field(raw, "content", path, str)
    call_id, thinking = optional(raw, "tool_call_id", path, str), optional(raw, "thinking", path, str)
    if role == "tool":
        return Message.tool(call_id or "", content, timestamp=timestamp)
    parts: str | list[Part] = [Thinking(thinking), *as_parts(content)] if thinking else content
    return Message(ROLES.get(role, "user"), parts, timestamp=timestamp)


def _write_messages(message: Message) -> list[Json]:
    """One message for each tool result, and one for all else. Absent fields are left out."""
    written = [
        _present(role="tool", content=_text(result.parts), tool_call_id=result.call_id or None)
        for result in message.tool_results
    ]
    rest: list[Part] = [part for part in message.parts if not isinstance(part, ToolResult)]
    if rest or not written:
        thinking = "\n".join(part.text for part in rest if isinstance(part, Thinking))
        written.append(_present(role=message.role, content=_text(rest), thinking=thinking or None))
    return written


def _text(parts: list[Part]) -> str:
    """Gestura's messages hold only text, so calls and media are named in it."""
    lines = []
    for part in parts:
        if isinstance(part, Text):
            lines.append(part.text)
        elif isinstance(part, ToolCall):
            lines.append(f"[Call {part.id}: {part.name} {_arguments_text(part)}]")
        elif isinstance(part, Media):
            lines.append(f"[{type(part).__name__} left out]")
    return "\n".join(lines)
