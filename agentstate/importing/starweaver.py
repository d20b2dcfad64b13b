"""Starweaver's states, bare or in their envelope, and its session archives."""

from msgspec.structs import replace

from agentstate.checkpoints import resumable
from agentstate.formats import starweaver
from agentstate.formats._fields import Json, each_of, optional
from agentstate.importing.found import Found, Reading, digest_of, first_object, read_each
from agentstate.importing.paused import as_paused_run, unanswered
from agentstate.records.checkpoints import NEVER_WRITTEN, ResumableState
from agentstate.records.entries import Custom, Message, SessionEntry
from agentstate.records.meta import SessionMeta

_FORMAT = "starweaver"
_FOREIGN = {"messages", "input", "message", "content"}
_LEDGER = "usage_snapshot_entries"


def read(text: str) -> Reading | None:
    """The session in a state or an archive, then one for each of its subagents."""
    first = first_object(text, "agent_id", "schema", starweaver.ARCHIVE_FORMAT)
    is_named = str(first.get("schema", first.get("format"))).startswith("starweaver.")
    # A bare state has no marker, and many logs have an `agent_id`, so most of its keys must be a state's.
    known = first.keys() & ResumableState.__struct_fields__
    is_bare = "agent_id" in first and 2 * len(known) > len(first) and not first.keys() & _FOREIGN
    return read_each(text, _sessions) if is_named or is_bare else None


def _sessions(raw: Json) -> Reading:
    is_archive = raw.get("format") == starweaver.ARCHIVE_FORMAT
    archive = (
        starweaver.decode_archive(raw) if is_archive else starweaver.Archive(starweaver.decode_state(raw))
    )
    state, digest = archive.state, digest_of(raw)
    meta = SessionMeta(state.session_id or f"starweaver-{digest[:16]}")
    meta.created_at = state.started_at or meta.created_at
    counted = [name for name in ("usage", _LEDGER) if getattr(state, name)]
    values = starweaver.encode_state(replace(state, message_history=[], subagent_history={}))
    entries: list[SessionEntry] = [*state.message_history, resumable.restored(values, counted)]
    sessions = [Found(_FORMAT, _with_last_run(entries, archive), digest, meta, keep_id=True)]
    for agent, messages in state.subagent_history.items():
        fields = resumable.restored({"agent_id": agent}, [_LEDGER] if _LEDGER in counted else [])
        child = SessionMeta(agent, agent, parent_id=meta.id)
        sessions.append(Found(_FORMAT, [*messages, fields], digest_of([digest, agent]), child))
    legacy = [name for name in NEVER_WRITTEN if getattr(state, name)]
    return Reading(sessions, [f"skipped {name}, which Starweaver no longer saves" for name in legacy])


def _with_last_run(entries: list[SessionEntry], archive: starweaver.Archive) -> list[SessionEntry]:
    """Adds an archive's own fields, and pauses the last turn if it has calls without a result."""
    run = optional(archive.fields, "last_run_state", "archive", dict) or {}
    if archive.fields:
        # The run's history is a second copy.
        brief_run = {key: value for key, value in run.items() if key != "message_history"}
        entries = [*entries, Custom("starweaver.archive", archive.fields | {"last_run_state": brief_run})]
    if not (waiting := unanswered(entries)):
        return entries
    statuses = {call.tool_call_id: call.status for call in archive.waiting_calls}
    # The results that the run had, but had yet to put in its history.
    returns = each_of(run, "pending_tool_returns", "archive.last_run_state")
    for result in [*archive.state.pending_tool_returns, *(starweaver.read_return(*each) for each in returns)]:
        if result.call_id in waiting and result.call_id not in statuses:
            waiting.remove(result.call_id)
            entries = [*entries, Message("tool", [result])]
    # Only a call that was held for approval is known not to have run.
    held = {id for id in waiting if statuses.get(id) == "needs_approval"}
    return as_paused_run(entries, held, waiting - held, paused_at=archive.state.message_history[-1].timestamp)
