"""Where runs stand, told from the log and the leases alone."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

from agentstate._io.tasks import for_each
from agentstate.backends import leases
from agentstate.context.turns import NO_TIME
from agentstate.errors import AgentStateError
from agentstate.log import checks, views
from agentstate.log.base import SessionLog
from agentstate.log.checks import OnError
from agentstate.records.base import now_utc
from agentstate.records.entries import Message
from agentstate.records.meta import SessionMeta
from agentstate.records.pause import PausedExecutionState, PendingToolCall, RunStatus, RunSummary
from agentstate.runs.journal import WAITING, Call, Journal
from agentstate.runs.ledger import Ledger, last_mark

_HEAD = 16  # How far into the log a system prompt is looked for, when the history does not reach back to it.
_LEASE_CHECK = timedelta(seconds=1)


@dataclass
class Standing:
    """A session's status. `changes_at` is when that may change with no write, by a timeout or a holder's death."""

    meta: SessionMeta
    status: RunStatus
    since: datetime = NO_TIME
    changes_at: datetime | None = None
    reason: str | None = None
    ledger: Ledger | None = None


async def of(log: SessionLog, id: str, *, to_run: bool = False) -> Standing:
    """Where a session stands. One that is idle or live costs one small read. `to_run` gives a full ledger."""
    meta, mark = await last_mark(log, id)
    if mark is None or not mark.is_open:
        return Standing(meta, "idle")
    if mark.holder and await leases.is_alive((await log.capabilities()).leases, mark.holder):
        return Standing(meta, "live", mark.timestamp, now_utc() + _LEASE_CHECK)
    return await of_ledger(await (Ledger.open if to_run else Ledger.glance)(log, id), dead=mark.holder)


async def of_ledger(ledger: Ledger, dead: str | None = None) -> Standing:
    """Where a ledger's session stands. `dead` is a holder that need not be checked again."""
    is_known = ledger.journal and ledger.journal.mark.holder == dead
    is_live = await (ledger.running() if is_known else ledger.is_live())
    if (journal := ledger.journal) is None:
        return Standing(ledger.meta, "idle")
    mark, now = journal.mark, now_utc()
    if is_live:
        return Standing(ledger.meta, "live", mark.timestamp, now + _LEASE_CHECK)
    if journal.has_failed and not journal.cancel:
        return Standing(ledger.meta, "failed", mark.timestamp, reason=mark.reason)
    since = journal.inbox[0].sent_at if journal.inbox else (journal.last or mark).timestamp
    reason = "its holder died" if mark.holder else mark.reason if journal.errors else None
    ready = Standing(ledger.meta, "ready", since, None, reason, ledger)
    # It goes on only when all is decided, and makes no note of having seen an unknown outcome.
    if mark.framework:
        blocked = [
            c for c in journal.open_calls if c.waits and (c.status() != "unknown" or c.pauses_if_unknown)
        ]
        if not blocked or journal.cancel:
            return ready
        return Standing(ledger.meta, "waiting", blocked[0].since, reason=_waited_for(journal))
    chose_to_wait = mark.event in ("paused", "copied") and mark.reason in (None, WAITING)
    if not chose_to_wait or journal.cancel or journal.decided or journal.to_skip:
        return ready
    # A timeout from before the pause does not count: the run saw it, and still could not go on.
    timeouts = [at for call in journal.open_calls if (at := call.expires_at) and at > mark.timestamp]
    if timeouts and min(timeouts) <= now:
        ready.since = min(timeouts)
        return ready
    waits = own = any(call.waits for call in journal.open_calls)
    for call in journal.open_calls:
        if call.has_child and not call.waits:
            child = await of(ledger.log, call.child_id(ledger.id))
            if child.status in ("waiting", "live"):
                waits = True
                timeouts += [child.changes_at] if child.changes_at else []
            elif not own or max(child.since, child.meta.updated_at) > mark.timestamp:
                return ready
    if not waits:
        return ready
    return Standing(ledger.meta, "waiting", mark.timestamp, min(timeouts, default=None), _waited_for(journal))


def _waited_for(journal: Journal) -> str:
    calls = (call for call in journal.open_calls if call.waits or call.has_child)
    return ", ".join(f"{call.call.name}: {call.status() if call.waits else 'delegated'}" for call in calls)


async def open_ids(log: SessionLog, owner: str | None, on_error: OnError | None) -> list[str]:
    """Ids that include those of all sessions with an open run."""
    checks.of_type(owner, str, "owner")
    open_runs = (await log.capabilities()).open_runs
    ids = await open_runs(owner) if open_runs else None
    return [meta.id for meta in await log.list(owner=owner, on_error=on_error)] if ids is None else [*ids]


async def runs(
    log: SessionLog, status: RunStatus | None, owner: str | None, on_error: OnError | None
) -> list[RunSummary]:
    """The sessions that are not idle, the longest in its status first."""
    found = []

    async def read(id: str) -> None:
        now = await of(log, id)
        if now.status != "idle" and status in (None, now.status):
            found.append(RunSummary(id, now.status, now.since, now.meta.owner, now.reason))

    await _read_open(log, owner, on_error, read)
    return sorted(found, key=lambda each: (each.since, each.session_id))


async def _read_open(
    log: SessionLog, owner: str | None, on_error: OnError | None, read: Callable[[str], Awaitable[None]]
) -> None:
    errors: list[AgentStateError] = []

    async def read_or_report(id: str) -> None:
        try:
            await read(id)
        except AgentStateError as error:
            errors.append(error)

    await for_each(await open_ids(log, owner, on_error), read_or_report)
    checks.report(errors, on_error)


async def open_calls(ledger: Ledger) -> dict[Call, PendingToolCall]:
    """The calls that may still get a result: not those that a cancellation or an interrupt is about to skip."""
    if not (ledger.journal and ledger.journal.open_calls):
        return {}
    live = await ledger.is_live()
    journal = ledger.journal
    calls = (
        [c for c in journal.open_calls if c not in journal.to_skip] if journal and not journal.cancel else []
    )
    running = await ledger.running()
    return {
        c: c.as_pending(ledger.id, live=c.key in running if c.announcement else live)
        for c in calls
        if not c.result
    }


async def pending(log: SessionLog, owner: str | None, on_error: OnError | None) -> list[PendingToolCall]:
    """The calls that wait for a person, in all sessions, the longest wait first."""
    found: list[PendingToolCall] = []

    async def read(id: str) -> None:
        found.extend((await open_calls(await Ledger.glance(log, id))).values())

    await _read_open(log, owner, on_error, read)
    return sorted((call for call in found if call.waits_for_person), key=lambda call: call.since or NO_TIME)


async def paused(log: SessionLog, id: str, history: int | None) -> PausedExecutionState | None:
    """The open run, unless it is live."""
    ledger = await Ledger.open(log, id)
    if await ledger.is_live() or (journal := ledger.journal) is None:
        return None
    stop = views.position_of(journal.prompt) if journal.prompt else journal.mark.start
    earlier = views.readable(await views.load_live(log, id, [Message], last=history, stop=stop), Message)
    system = _system_prompt(earlier)
    if system is None and len(earlier) == history:
        head = await views.load_live(log, id, [Message], stop=min(stop, _HEAD))
        system = _system_prompt(views.readable(head, Message))
    prompt = journal.prompt or next((each.message for each in journal.inbox), None)
    partial = journal.cut + journal.interrupted.followed_by(journal.streaming)
    return PausedExecutionState(
        original_input=prompt.text if prompt else "",
        system_prompt=system,
        history=earlier,
        partial_content=partial.text,
        partial_thinking=partial.thinking or None,
        completed_tool_calls=[call.as_record(call.result) for call in journal.calls.values() if call.result],
        iteration=journal.iteration,
        source=journal.mark.source,
        session_id=id,
        workspace_dir=journal.mark.workspace_dir,
        model_snapshot=journal.mark.model,
        paused_at=_paused_at(journal),
        pending_tool_calls=[call.as_pending(id, live=False) for call in journal.open_calls],
    )


def _paused_at(journal: Journal) -> datetime:
    """When the holder left, or else its last write."""
    return (journal.last if journal.last and journal.mark.holder else journal.mark).timestamp


def _system_prompt(messages: list[Message]) -> str | None:
    return next((message.text for message in reversed(messages) if message.role == "system"), None)
