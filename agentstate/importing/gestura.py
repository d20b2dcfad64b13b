"""Gestura's session files and paused executions."""

from agentstate.formats import gestura
from agentstate.formats._fields import Json
from agentstate.importing.found import Found, Reading, digest_of, first_object, read_each, with_system_prompt
from agentstate.importing.paused import as_paused_run
from agentstate.records.entries import Message, SessionEntry, State
from agentstate.records.pause import PausedExecutionState
from agentstate.runs.journal import INTERRUPTED

_FORMAT = "gestura"


def read(text: str) -> Reading | None:
    """The session in a session file, or the paused run in a state."""
    first = first_object(text, "original_input", "last_active")
    if "original_input" in first and first.keys() & {"partial_content", "paused_at"}:
        return read_each(text, _state)
    if "last_active" in first and first.keys() & {"title", "state"} and "messages" not in first:
        return read_each(text, _session)
    return None


def _state(raw: Json) -> Reading:
    return Reading([Found(_FORMAT, _paused([], gestura.decode_paused(raw)), digest_of(raw))], [])


def _session(raw: Json) -> Reading:
    meta, entries = gestura.decode_session(raw)
    for entry in entries:
        if isinstance(entry, State) and entry.key == gestura.PAUSED_KEY:
            # The run takes the state's place, which would still say "paused" after a resume.
            rest = [each for each in entries if each is not entry]
            entries = _paused(rest, entry.decode(PausedExecutionState))
            break
    return Reading([Found(_FORMAT, entries, digest_of(raw), meta)], [])


def _paused(entries: list[SessionEntry], state: PausedExecutionState) -> list[SessionEntry]:
    """A session's entries, with what only the state has. A session may hold the prompt and the cut text."""
    said = [entry for entry in entries if isinstance(entry, Message)]
    log = list(entries) if said else [*entries, *state.history]
    text, thinking = state.partial_content, state.partial_thinking or ""
    turn = [(message.role, message.text) for message in said[-2:]]
    if turn == [("user", state.original_input), ("assistant", text)]:
        said[-1].stop_reason, text, thinking = INTERRUPTED, "", ""
    elif turn[-1:] != [("user", state.original_input)]:
        log.append(Message.user(state.original_input, timestamp=state.paused_at))
    return as_paused_run(
        with_system_prompt(log, state.system_prompt, state.paused_at),
        completed=state.completed_tool_calls,
        partial_text=text,
        partial_thinking=thinking,
        model=state.model_snapshot,
        workspace_dir=state.workspace_dir,
        source=state.source,
        paused_at=state.paused_at,
    )
