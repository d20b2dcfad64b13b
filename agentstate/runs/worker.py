"""A worker: it takes up the sessions that are ready. Workers agree through the log and the leases alone."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from agentstate import _tracing
from agentstate._io.tasks import for_each, spawn, uninterrupted
from agentstate.context.turns import NO_TIME
from agentstate.errors import (
    AgentStateError,
    InvalidValue,
    NotPaused,
    RunCancelled,
    RunPaused,
    RunSuperseded,
    SessionBusy,
    StorageError,
)
from agentstate.log import checks, watch
from agentstate.log.base import SessionLog
from agentstate.log.checks import logger
from agentstate.records.base import brief, now_utc
from agentstate.records.meta import ListOptions
from agentstate.runs import decisions, status
from agentstate.runs.journal import Journal
from agentstate.runs.ledger import Ledger
from agentstate.runs.run import Opening, Run
from agentstate.runs.tool_journal import WORKED_ON
from agentstate.runs.tools import only

if TYPE_CHECKING:
    from agentstate.session import Session

KINDS = ("subagents", "frameworks", "imported")
_LONGEST_BACKOFF = 300
_RESCAN = 30.0  # For runs that the change feed did not report.
_AFTER_ERROR = timedelta(seconds=1)
_CLOSING = 1.0  # Seconds for runs to store their pause, once their tools have had their time.


@dataclass(frozen=True)
class Settings:
    """The arguments of `SessionStore.work`."""

    loop: Callable[[Run], Awaitable[object]]
    concurrency: int
    owner: str | None
    metadata: dict[str, Any] | None
    include: Collection[str]
    max_attempts: int
    backoff: float
    shutdown_timeout: float

    def __post_init__(self) -> None:
        if not callable(self.loop):
            raise InvalidValue(f"loop must be a function that takes a run, not {brief(self.loop)}")
        checks.number(self.concurrency or 0, "concurrency", least=1)
        checks.number(self.max_attempts or 0, "max_attempts", least=1)
        checks.seconds(self.backoff, "backoff")
        checks.seconds(self.shutdown_timeout, "shutdown_timeout")
        checks.list_arguments(owner=self.owner, metadata=self.metadata)
        if not isinstance(self.include, Collection) or not all(each in KINDS for each in self.include):
            raise InvalidValue(f"include is a list of some of {', '.join(KINDS)}, not {brief(self.include)}")


class _Ready(NamedTuple):
    """A session to take up. A suspect has been there at the death of two workers."""

    since: datetime
    is_suspect: bool


def _deaths(journal: Journal) -> int:
    return journal.deaths + (journal.mark.holder is not None)


class Worker:
    """One call of `work`."""

    def __init__(self, log: SessionLog, session: Callable[[str], "Session"], settings: Settings) -> None:
        self._log, self._session, self._settings = log, session, settings
        self._wanted = ListOptions(owner=settings.owner, metadata=settings.metadata)
        self._known: set[str] = set()  # Examined, and not idle.
        self._ready: dict[str, _Ready] = {}
        self._timers: dict[str, datetime] = {}
        self._jobs: dict[str, _Job] = {}

    async def work(self) -> None:
        """Until cancelled. A store that cannot be read at the start is an error, and later is waited for."""
        self._changes = await watch.subscribe(self._log, None)
        try:
            changed = {*await status.open_ids(self._log, self._settings.owner, None)}
            rescan_at = time.monotonic() + _RESCAN
            while True:
                await for_each(changed, self._examine_anew)
                self._start_jobs()
                now = now_utc()
                timeouts = [(at - now).total_seconds() for at in self._timers.values()]
                heard = await self._changes.wait(min([*timeouts, rescan_at - time.monotonic()]))
                now = now_utc()
                changed = {*(self._known if heard is None else heard)}
                changed.update(id for id, at in self._timers.items() if at <= now)
                if heard is None or time.monotonic() >= rescan_at:
                    rescan_at = time.monotonic() + _RESCAN
                    try:
                        changed |= {
                            *await status.open_ids(self._log, self._settings.owner, None)
                        } - self._known
                    except StorageError as error:
                        logger.warning("The worker cannot list the open runs: %s", error)
                        rescan_at = time.monotonic() + _AFTER_ERROR.total_seconds()
        finally:
            self._changes.close()
            await uninterrupted(self._shut_down)

    async def _examine_anew(self, id: str) -> None:
        self._ready.pop(id, None)
        self._timers.pop(id, None)
        try:
            if id not in self._jobs:  # It is examined when its job ends.
                await self._examine(id)
        except Exception as error:
            logger.warning("The worker cannot read session %r: %s", id, error)
            self._known.discard(id)  # So the next scan finds it again.
            if isinstance(error, StorageError):
                self._timers[id] = now_utc() + _AFTER_ERROR

    async def _examine(self, id: str) -> None:
        standing = await status.of(self._log, id, to_run=True)
        meta, ledger = standing.meta, standing.ledger
        (self._known.discard if standing.status == "idle" else self._known.add)(id)
        if meta.parent_id and meta.parent_position is None:
            if meta.parent_id in self._known and standing.status != "live":
                self._changes.notify([meta.parent_id])  # It may have been waiting for this one.
            if "subagents" not in self._settings.include:
                return
        if not self._wanted.matches(meta):
            return
        if standing.changes_at:
            self._timers[id] = standing.changes_at
        if ledger is None or (journal := ledger.journal) is None:
            return
        if journal.mark.framework and "frameworks" not in self._settings.include:
            return
        if journal.cancel:
            await decisions.finish_cancel(ledger)
            self._changes.notify([id])
        elif ledger.is_imported() and "imported" not in self._settings.include:
            return
        elif (failures := journal.errors + _deaths(journal)) >= self._settings.max_attempts:
            reason = f"{standing.reason}, at attempt {failures}"
            if await ledger.try_write([journal.next_mark("failed", reason)]):
                logger.error("Session %r has failed: %s", id, reason)
            self._changes.notify([id])
        elif (retry_at := self._retry_time(journal)) > now_utc():
            self._timers[id] = retry_at
        else:
            self._ready[id] = _Ready(standing.since, _deaths(journal) > 1)

    def _retry_time(self, journal: Journal) -> datetime:
        if not journal.errors or journal.mark.holder:
            return NO_TIME
        seconds = min(self._settings.backoff * 2 ** min(journal.errors - 1, 32), _LONGEST_BACKOFF)
        return journal.mark.timestamp + timedelta(seconds=seconds)

    def _start_jobs(self) -> None:
        """Suspects run one at a time, so that the session that kills workers takes no others with it for long."""
        if len(self._jobs) >= self._settings.concurrency:
            return
        for id, (_, is_suspect) in sorted(self._ready.items(), key=lambda item: item[1]):
            if len(self._jobs) >= self._settings.concurrency:
                break
            if not (is_suspect and any(job.is_suspect for job in self._jobs.values())):
                del self._ready[id]
                run = Run(self._session(id), Opening("work", claim=self._claim))
                self._jobs[id] = _Job(run, is_suspect)
                spawn(partial(self._serve, id))

    async def _claim(self, ledger: Ledger) -> None:
        """Raise unless the session is still this worker's to take, as of the sequence that the ledger has seen."""
        is_ready = (await status.of_ledger(ledger)).status == "ready"
        journal = ledger.open_run()
        is_spent = journal.errors + _deaths(journal) >= self._settings.max_attempts
        if not is_ready or is_spent or self._retry_time(journal) > now_utc():
            raise NotPaused(f"session {ledger.id!r} is no longer ready")

    async def _serve(self, id: str) -> None:
        job = self._jobs[id]
        try:
            await _tracing.polling(partial(job.serve, self._log, self._settings.loop), is_polling=False)
        except Exception as error:
            # These are in the log, or mean that another worker was first.
            if job.loop_failed or not any(
                only(error, each) for each in (RunPaused, RunCancelled, SessionBusy, NotPaused)
            ):
                logger.exception("The run of session %r ended in an error", id)
                if not job.loop_failed:  # Nothing in the log makes the next try wait.
                    await anyio.sleep(_AFTER_ERROR.total_seconds())
        finally:
            del self._jobs[id]
            job.has_ended.set()
            self._changes.notify([id])

    async def _shut_down(self) -> None:
        jobs = [*self._jobs.values()]
        for job in jobs:
            job.halt()
        for timeout in (self._settings.shutdown_timeout, _CLOSING):
            with anyio.move_on_after(timeout):
                for job in jobs:
                    await job.has_ended.wait()
            for job in jobs:
                job.scope.cancel()


class _Job:
    """The application's loop on one run, and a watch that stops it when the run is cancelled or taken over."""

    def __init__(self, run: Run, is_suspect: bool) -> None:
        self._run, self.is_suspect = run, is_suspect
        self.scope, self.has_ended = anyio.CancelScope(), anyio.Event()
        self.loop_failed = False
        self._is_halting = False
        self._changes: watch.Subscription | None = None

    def halt(self) -> None:
        """Start no further call, and pause once the running tools have ended."""
        self._is_halting = True
        if self._changes:
            self._run._calls.is_halting = True
            self._changes.notify(())

    async def serve(self, log: SessionLog, loop: Callable[[Run], Awaitable[object]]) -> None:
        changes = await watch.subscribe(log, self._run.session.id)
        with contextlib.closing(changes):
            if self._is_halting:
                return
            async with self._run as run:
                self._changes = changes
                run._calls.is_halting = self._is_halting
                watching = anyio.CancelScope()
                spawn(partial(_tracing.polling, partial(self._watch, changes, watching)))
                try:
                    with self.scope:
                        await self._call(loop)
                except Exception as error:
                    self.loop_failed = not any(
                        only(error, kind) for kind in (RunPaused, RunCancelled, RunSuperseded)
                    )
                    raise
                finally:
                    watching.cancel()
                if self.scope.cancelled_caught:
                    raise run._calls.cancellation() or run._calls.pause()

    async def _call(self, loop: Callable[[Run], Awaitable[object]]) -> None:
        """A loop that ends with no progress and no error would be called again at once, for ever."""
        run, before = self._run, self._run._journal.last
        WORKED_ON.set(run.session.id)
        try:
            await loop(run)
        except asyncio.CancelledError as error:
            if self.scope.cancel_called or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            raise InvalidValue("the loop awaited something that was cancelled") from error
        if run._journal.mark.framework:  # It writes through a `ToolJournal`.
            await run._holder.refresh()
            if not run._journal.outstanding:
                return
        if run._journal.last is before and not (run.answered or run._calls.is_blocked()):
            raise InvalidValue("the loop returned without adding a reply or a result")

    async def _framework_runs_a_tool(self) -> bool:
        with contextlib.suppress(AgentStateError):
            async with self._run._holder.unfenced() as ledger:
                return bool(await ledger.running())
        return False

    async def _watch(self, changes: watch.Subscription, scope: anyio.CancelScope) -> None:
        calls, timeout = self._run._calls, None
        with scope:
            while not (calls.is_halting or calls.cancellation()):
                await changes.wait(timeout)
                try:
                    await self._run._holder.refresh()
                    timeout = None
                except RunSuperseded:
                    break
                except AgentStateError:
                    timeout = _AFTER_ERROR.total_seconds()
            while calls.runs_a_tool() or await self._framework_runs_a_tool():
                await anyio.sleep(0.01)
            self.scope.cancel()
