"""Gestura's `PausedExecutionState`."""

from datetime import datetime
from typing import Any, get_args

from agentstate.formats import _gestura_values as values
from agentstate.formats._reading import Json, field, objects, optional, refusal
from agentstate.formats._residue import Residue, difference, patched
from agentstate.formats._rust_values import read_time, unsigned, write_time
from agentstate.records.entries import Message
from agentstate.records.pause import ModelSnapshot, PausedExecutionState, RequestSource, ToolCallRecord

RESIDUE = Residue("gestura")

_OUTCOMES: dict[str, Any] = {"Success": "success", "Error": "error", "Skipped": "skipped"}


def read(raw: Json, path: str) -> PausedExecutionState:
    """The state in checked JSON values."""
    original_input = field(raw, "original_input", path, str)
    paused_at = read_time(raw, "paused_at", path)
    if (source := field(raw, "source", path, str)) not in get_args(RequestSource):
        raise refusal(f"{path}.source", f"one of {', '.join(get_args(RequestSource))}", source)
    history = objects(field(raw, "history", path, list), f"{path}.history")
    calls = objects(optional(raw, "completed_tool_calls", path, list) or [], f"{path}.completed_tool_calls")
    state = PausedExecutionState(
        original_input=original_input,
        system_prompt=optional(raw, "system_prompt", path, str),
        history=[_read_message(item, place, paused_at) for item, place in history],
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
    state.extra = _extra(write(state), raw)
    return state


def write(state: PausedExecutionState) -> Json:
    """The inverse of `read`."""
    model = state.model_snapshot
    written = values.present(
        original_input=state.original_input,
        system_prompt=state.system_prompt,
        history=[item for message in state.history for item in _write_messages(message)],
        partial_content=state.partial_content,
        partial_thinking=state.partial_thinking,
        completed_tool_calls=[_write_call(call) for call in state.completed_tool_calls],
        iteration=unsigned(state.iteration, "state.iteration", 32),
        source=state.source,
        session_id=state.session_id,
        workspace_dir=state.workspace_dir,
        model_snapshot=model and values.present(provider=model.provider, model=model.model),
        paused_at=write_time(state.paused_at),
    )
    patched(written, (state.extra or {}).get(RESIDUE.format, {}))
    if model is None and written.get("model_snapshot"):
        del written["model_snapshot"]  # Only the unknown keys of a model that has since been removed.
    return written


def _extra(written: Json, raw: Json) -> Json | None:
    residue = difference(written, raw)
    return {RESIDUE.format: residue} if residue else None


def _read_message(raw: Json, path: str, timestamp: datetime) -> Message:
    message = values.read_message(raw, path, timestamp)
    return RESIDUE.keep(message, _write_messages(message)[0], raw)


def _write_messages(message: Message) -> list[Json]:
    written = [
        {key: item.get(key) for key in ("role", "content", "tool_call_id", "thinking")}
        for item in values.write_messages(message)
    ]
    RESIDUE.restore(message, written[0])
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
    call.extra = _extra(_write_call(call), raw)
    return call


def _write_call(call: ToolCallRecord) -> Json:
    written = values.present(
        id=call.id,
        name=call.name,
        arguments=call.arguments,
        result=values.present(**{call.outcome.capitalize(): call.result}),
        duration_ms=unsigned(call.duration_ms, f"duration_ms of the call {call.id!r}"),
    )
    return patched(written, (call.extra or {}).get(RESIDUE.format, {}))
