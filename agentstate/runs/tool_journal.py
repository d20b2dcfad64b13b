"""The run journal, for a loop that someone else owns.

Such a loop keeps its own history, so a call is announced by a step and its result is kept in one. The rules are those
of `Run`: the same `Policy` chooses each step, and the same decisions apply. A framework may offer no hook around a
whole turn, so each started call has a lease of its own.
"""

import contextlib
import contextvars
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace

from agentstate import _tracing
from agentstate._io.tasks import uninterrupted
from agentstate.backends.base import key_digest
from agentstate.backends.leases import Lease
from agentstate.errors import (
    InvalidValue,
    RunCancelled,
    RunPaused,
    RunSuperseded,
    SequenceConflict,
    SessionBusy,
    SessionPaused,
)
from agentstate.log import checks, views, watch
from agentstate.records.base import brief, now_utc
from agentstate.records.entries import Rewind, SessionEntry
from agentstate.records.meta import LoadOptions, SessionMeta
from agentstate.records.parts import ToolCall, ToolResult
from agentstate.records.pause import CallStatus
from agentstate.records.runs import RunMark, ToolStep
from agentstate.runs import decisions, inbox
from agentstate.runs.calls import IfUnknown, Policy, late_record, outcome_of
from agentstate.runs.journal import WAITING, Call, Journal, digest
from agentstate.runs.ledger import Ledger
from agentstate.runs.run import Opening, Run
from agentstate.runs.tools import as_content, unwrapped

if TYPE_CHECKING:
    from agentstate.session import Session

WORKED_ON = contextvars.ContextVar[str | None]("agentstate.worked_on", default=None)
"""The session whose run a worker holds for the running code."""

_LEASE_CHECK = 0.5


@dataclass
class JournalCall:
    """A call, as a `ToolJournal` knows it.

    Attributes:
        call: The call as it is to run: with the new arguments, if an approval edited them.
        scope: What the call was announced under.
        key: Its idempotency key.
        status: As for `PendingToolCall`, or "finished", or "skipped" if it was rejected or cancelled.
        edited: Whether an approval edited the arguments. The model has to be told.
        result: The outcome as text for the model, which tells of an edit. None while there is none.
        data: What was given to `finish`. None if the outcome came from elsewhere.
        value: What a person gave to `answer` or `settle`, if that was a JSON value.
        context: What was given to `start` or `request`.
    """

    call: ToolCall
    scope: str
    key: str
    status: CallStatus | Literal["finished", "skipped"]
    edited: bool = False
    result: ToolResult | None = None
    data: Any = None
    value: Any = None
    context: Any = None
    _lease: Lease | None = field(default=None, repr=False, compare=False)


def _public(call: Call, *, is_running: bool = False) -> JournalCall:
    about, outcome = call.announcement.data if call.announcement else {}, call.ending and call.ending.data
    ended: Any = call.ending and call.ending.event
    found = JournalCall(call.approved, about.get("scope", ""), call.key, ended or call.status())
    found.status = "running" if is_running else found.status
    found.edited, found.result, found.context = (
        call.approved is not call.call,
        call.result,
        about.get("context"),
    )
    found.data, found.value = (outcome or {}).get("data"), (outcome or {}).get("value")
    return deepcopy(found)


class ToolJournal:
    """Records the tool calls of a framework's loop, so that none runs twice and people can decide on them.

    `pending`, `runs`, `approve`, `reject`, `answer`, `settle`, `cancel` and `prune` then work as for any run. One
    object may serve any number of tasks and threads. Each call raises `SessionPaused` or `SessionBusy` if a run
    of agentstate's own is open in the session.

    Args:
        session: Where the calls are recorded. The framework may keep its history there too.
        framework: The framework's name. Workers leave its runs alone, unless they are asked not to.
    """

    def __init__(self, session: "Session", framework: str) -> None:
        checks.session_id(framework, "framework")
        if not hasattr(session, "_log"):
            raise InvalidValue(f"session must be a Session, not {brief(session)}")
        self._session, self._framework = session, framework
        self._holder: str | None = None  # The lease of the turn that this object holds.
        self._past: tuple[SessionMeta, int, dict[str | None, list[Call]]] = SessionMeta(session.id), 0, {}

    async def start(
        self,
        call: ToolCall,
        scope: str,
        *,
        if_unknown: IfUnknown = "pause",
        needs_approval: bool = False,
        approved: bool = False,
        context: Any = None,
        key: str | None = None,
    ) -> JournalCall:
        """Record the intent to run a call. If it is running elsewhere, wait for its outcome.

        If the returned call has a `result`, use that. Otherwise run the tool, and then call `finish` or `release`.

        Args:
            call: The model's call.
            scope: Tells the model's reply from its others, since ids are reused. It must be the same on a resume.
            if_unknown: As for `Run.call_tool`.
            needs_approval: Likewise.
            approved: The framework has an approval of its own for these arguments. A decision in the store wins.
            context: A JSON value to keep with the call.
            key: The idempotency key for a call that is new here, in place of a generated one.

        Raises:
            RunPaused: The call waits for an approval or an answer, or to be settled.
            RunCancelled: The run was cancelled.
            RunSuperseded: The `turn` that this is called in has lost its session.
        """
        policy, log = Policy.of(needs_approval, None, if_unknown), self._session._log
        lease = Lease((await log.capabilities()).leases)
        changes: watch.Subscription | None = None
        try:
            await lease.hold()
            ledger = await self._open()
            while True:
                running = await ledger.running()
                self._require_held(ledger)
                journal, found, entries = await self._find(ledger, call, scope, context, key)
                had_result, was_unknown = found.result is not None, found.status() == "unknown"
                if found.result:
                    break
                if journal.cancel:
                    raise RunCancelled(ledger.id, journal.cancel.reason)
                if found.key in running:
                    if changes:
                        await changes.wait(_LEASE_CHECK)
                    changes = changes or await watch.subscribe(log, ledger.id)
                    await ledger.catch_up()
                    continue
                if approved and not found.started and found.status() != "approved":
                    entries += _applied(found, *_approval(found, call))
                for step in policy.next_entries(found):
                    assert isinstance(step, ToolStep)
                    if step.event == "started":
                        step.holder, step.data = lease.name, {"if_unknown": if_unknown}
                    entries += _applied(found, step)
                is_mine = found.holder == lease.name
                if not (is_mine or found.result):
                    entries += _waiting(journal, entries)
                if entries and not await ledger.try_write(entries):
                    continue
                if is_mine:
                    _tracing.mark_call(
                        ledger.id, call.name, call.id, "retried" if was_unknown else "executed"
                    )
                    started = _public(found, is_running=True)
                    started._lease = lease
                    return started
                if found.result:
                    break
                _tracing.mark_call(ledger.id, call.name, call.id, outcome_of(found, had_result))
                raise RunPaused(ledger.id, [found.as_pending(ledger.id, live=False)])
        except BaseException:
            await uninterrupted(lambda: self._take_back(lease))
            raise
        finally:
            if changes:
                changes.close()
        await uninterrupted(lease.release)
        _tracing.mark_call(ledger.id, call.name, call.id, outcome_of(found, had_result))
        return _public(found)

    async def _take_back(self, lease: Lease) -> None:
        """A write that failed or was cancelled may have stored a start, whose tool will not be called."""
        with contextlib.suppress(Exception):
            ledger = await Ledger.open(self._session._log, self._session.id)
            await ledger.write(
                lambda: [c.step("retry", key=c.key) for c in _open(ledger) if c.holder == lease.name]
            )
        await lease.release()

    async def finish(
        self, started: JournalCall, result: object, *, is_error: bool = False, data: Any = None
    ) -> JournalCall:
        """Record the outcome of a call, even if the caller is cancelled, and return the call with it.

        Args:
            started: What `start` returned. For a call that only `request` returned, this records a refusal or
                an answer that reached the framework in its own way.
            result: What the model is told, as a tool of a `Run` would return it.
            is_error: The result is a failure.
            data: A JSON value from which the framework's own form of the outcome can be made again.
        """
        value, failed = unwrapped(result)
        content, ended = as_content(value), list[JournalCall]()

        def decide(ledger: Ledger, call: Call | None) -> Sequence[SessionEntry]:
            if call and call.result and not started._lease:  # Another decision was first.
                ended[:] = [_public(call)]
                return []
            if call is None or call.result:
                late = ToolResult(started.call.id, content, is_error or failed)
                ended[:] = [JournalCall(started.call, started.scope, started.key, "finished", result=late)]
                return [late_record(started.call, started.key, late)] if started._lease else []
            event: Any = "finished" if call.started or call.deferral else "skipped"
            steps = call.answer(event, content, is_error=is_error or failed, data={"data": data})
            _applied(copy := deepcopy(call), *steps)
            ended[:] = [_public(copy)]
            return steps

        await self._end(started, decide)
        return ended[0] if ended else started

    async def release(self, started: JournalCall, *, had_effect: bool = True) -> None:
        """End a call's execution with no outcome, even if the caller is cancelled.

        Args:
            started: What `start` returned.
            had_effect: The tool may have had its effect, so the outcome is unknown. With False, it may start again.
        """

        def decide(ledger: Ledger, call: Call | None) -> Sequence[SessionEntry]:
            if call is None or not started._lease or call.holder != started._lease.name:
                return []
            return [call.step("released") if had_effect else call.step("retry", key=call.key)]

        await self._end(started, decide)

    async def _end(
        self, started: JournalCall, decide: Callable[[Ledger, Call | None], Sequence[SessionEntry]]
    ) -> None:
        if not isinstance(started, JournalCall):
            raise InvalidValue(f"started must be what start() returned, not {brief(started)}")

        async def write() -> None:
            try:
                ledger = await Ledger.open(self._session._log, self._session.id)
                # An outcome brings no deleted session back.
                await ledger.write(
                    lambda: (
                        decide(ledger, ledger.journal.find(started.key) if ledger.journal else None)
                        if ledger.meta.sequence
                        else []
                    )
                )
            finally:
                if started._lease:
                    await started._lease.release()
            await decisions.finish_cancel(ledger)

        await uninterrupted(write)

    async def request(
        self,
        calls: Iterable[ToolCall],
        scope: str,
        *,
        needs: Literal["approval", "answer"] = "approval",
        editable: bool = True,
        again: bool = False,
        context: Any = None,
    ) -> list[JournalCall]:
        """Record that the framework waits for a decision on some calls, and return them. Twice adds nothing.

        Args:
            calls: The model's calls.
            scope: As for `start`.
            needs: What they wait for.
            editable: Whether an approval may edit the arguments.
            again: This is a new question, which an earlier approval of the call does not answer.
            context: A JSON value to keep with each call.
        """
        if needs not in ("approval", "answer"):
            raise InvalidValue(f"needs is 'approval' or 'answer', not {brief(needs)}")
        if not isinstance(calls, Iterable):
            raise InvalidValue(f"calls must be a list of ToolCall, not {brief(calls)}")
        wanted, unasked = [*calls], ("not_started", "approved") if again else ("not_started",)
        while True:
            ledger, journal, batch, found = await self._open(), None, [], []
            for call in wanted:
                journal, each, entries = await self._find(ledger, call, scope, context, None, journal)
                batch += entries
                if needs == "answer" and not (each.result or each.deferral):
                    batch += _applied(each, each.step("deferred", key=each.key))
                elif needs == "approval" and not each.result and each.status() in unasked:
                    step = each.step("requested", digest=each.digest, key=each.key)
                    step.call = each.approved if each.approved is not each.call else None
                    step.data = None if editable else {"editable": False}
                    batch += _applied(each, step)
                found.append(_public(each))
            if not (batch and journal) or await ledger.try_write(batch + _waiting(journal, batch)):
                return found

    async def calls(self) -> list[JournalCall]:
        """The calls that are open, or whose outcome the framework has yet to `collect`, oldest first."""
        ledger = await Ledger.open(self._session._log, self._session.id)
        running = await ledger.running()
        journal = ledger.journal
        return [
            _public(each, is_running=each.key in running) for each in (journal.outstanding if journal else [])
        ]

    async def collect(
        self, keys: Collection[str], *entries: SessionEntry, expected_sequence: int | None = None
    ) -> SessionMeta:
        """Record that the framework's own history has got past some calls, and return the session's metadata.

        The run ends with its last call. An outcome is still given to a late `start`. A call that waits
        for an approval or an answer is dropped, and one of unknown outcome stays.

        Args:
            keys: The calls' idempotency keys.
            entries: The framework's own entries, stored first in the same commit. The run outlives a `Rewind`.
            expected_sequence: Write only if the session is at this sequence.

        Raises:
            SequenceConflict: `expected_sequence` is stale.
            RunSuperseded: The `turn` that this is called in has lost its session.
        """
        checks.check_session_ids(keys if keys is not None else "")
        ledger = await Ledger.open(self._session._log, self._session.id)
        while True:
            is_held = await ledger.is_live()
            self._require_held(ledger)
            if expected_sequence not in (None, ledger.meta.sequence):
                raise SequenceConflict(ledger.id, expected_sequence or 0, ledger.meta.sequence)
            batch = [*entries]
            if (journal := ledger.journal) and journal.mark.framework:
                if any(isinstance(each, Rewind) for each in entries):
                    batch.append(journal.note("reopened"))
                done = [
                    c for c in journal.outstanding if c.key in keys and (c.result or c.status() != "unknown")
                ]
                batch += [call.step("collected") for call in done]
                if len(done) == len(journal.outstanding) and not is_held:
                    batch.append(journal.next_mark("finished"))
            if not batch or await ledger.try_write(batch):
                return ledger.meta

    @contextlib.asynccontextmanager
    async def turn(self, *, force: bool = False) -> AsyncIterator[None]:
        """Hold the session for a whole turn, in `async with`, where the framework has a hook around one.

        The session is then live, and after a kill or an error ready, also while no call is open.

        Args:
            force: Take it from a live holder.

        Raises:
            SessionBusy: Another turn or call is live.
        """
        if WORKED_ON.get() == self._session.id:
            yield
            return
        await self._open()
        opening = Opening("framework", setting={"framework": self._framework}, force=force)
        async with Run(self._session, opening) as run:
            self._holder = mine = run._holder.lease.name
            try:
                yield
            finally:
                self._holder = None if self._holder == mine else self._holder

    def _require_held(self, ledger: Ledger) -> None:
        if self._holder and not (ledger.journal and ledger.journal.mark.holder == self._holder):
            raise RunSuperseded(f"session {ledger.id!r} was deleted, or its run was taken over or abandoned")

    async def _closed_calls(self, collected: Collection[str] = ()) -> list[JournalCall]:
        """The started calls whose runs ended before they were collected, and the `collected` ones with those keys.

        A cancel, an abandon or a fork leaves such calls. One that was settled as having had no effect is left out.
        """
        closed = await self._closed(await Ledger.open(self._session._log, self._session.id))
        return [
            _public(call)
            for call in closed.values()
            if call.started and not call.may_retry and (call.key in collected or not call.is_collected)
        ]

    async def _reopen(self, key: str, *, with_result: bool) -> None:
        """Copy a closed call into the open run, with its result or else as unknown. It can be repeated."""
        while old := (await self._closed(ledger := await self._open())).get(key):
            journal = ledger.journal or Journal(
                inbox.opening(ledger.meta.entry_count, framework=self._framework)
            )
            entries: list[SessionEntry] = [] if ledger.journal else [journal.mark]
            steps = [old.announcement, old.request, old.approval, old.step("started", key=key)]
            entries += [
                replace(
                    step,
                    message=journal.mark.start,
                    index=len(journal.calls),
                    timestamp=now_utc(),
                    position=None,
                )
                for step in [*steps, old.ending if with_result else None]
                if step
            ]
            if await ledger.try_write(entries):
                return

    async def _closed(self, ledger: Ledger) -> dict[str, Call]:
        """The latest call with each key, unless the open run has yet to collect it."""
        earlier = [call for calls in (await self._earlier(ledger)).values() for call in calls]
        earlier.sort(key=lambda call: views.position_of(call.announcement) if call.announcement else 0)
        current = [*ledger.journal.calls.values()] if ledger.journal else []
        outstanding = {call.key for call in current if not call.is_collected}
        return {call.key: call for call in earlier + current if call.key not in outstanding}

    async def _open(self) -> Ledger:
        ledger = await Ledger.open(self._session._log, self._session.id)
        await decisions.finish_cancel(ledger)
        while (journal := ledger.journal) and not journal.mark.framework:
            is_live = await ledger.is_live()
            if is_live or journal.open_calls or journal.inbox:
                raise (SessionBusy if is_live else SessionPaused)(
                    f"session {ledger.id!r} has an open run of agentstate's own; finish or cancel it "
                    f"before {self._framework} uses the session"
                )
            # 0.1.0's integrations took a run as a lock, and a kill left it open.
            if journal is ledger.journal:
                await ledger.try_write([journal.next_mark("abandoned")])
        return ledger

    async def _find(
        self,
        ledger: Ledger,
        call: ToolCall,
        scope: str,
        context: Any,
        key: str | None,
        journal: Journal | None = None,
    ) -> tuple[Journal, Call, list[SessionEntry]]:
        """A private copy of the run, the call in it or in an earlier run, and the entries that announce a new one."""
        if not isinstance(call, ToolCall):
            raise InvalidValue(f"call must be a ToolCall, not {brief(call)}")
        checks.text(scope, "scope")
        checks.of_type(key, str, "key")
        entries: list[SessionEntry] = []
        if (journal := journal or deepcopy(ledger.journal)) is None:
            journal = Journal(inbox.opening(ledger.meta.entry_count, framework=self._framework))
            entries.append(journal.mark)
        name, wanted = key_digest(repr((scope, call.id))).hex(), digest(call.name, call.arguments)

        def fits(each: Call) -> bool:
            """Other arguments make another call, unless they are the framework's edit of one that has not run."""
            same = wanted in (each.digest, digest(each.call.name, each.approved.arguments))
            same |= each.is_redacted or not (each.started or each.result)
            is_dropped = each.is_collected and not each.result
            return bool(each.announcement and each.announcement.digest == name and same and not is_dropped)

        if found := next(filter(fits, reversed(journal.calls.values())), None):
            return journal, found, entries
        earlier = next(filter(fits, reversed((await self._earlier(ledger)).get(name, []))), None)
        if earlier and earlier.result:
            return journal, earlier, entries if journal.calls else []
        step = ToolStep("announced", journal.mark.start, len(journal.calls), name, call=call)
        step.key = earlier.key if earlier and earlier.started else key or uuid.uuid4().hex
        step.data = {"scope": scope} | ({} if context is None else {"context": context})
        found = journal.announce(step)
        entries.append(step)
        if earlier and earlier.started:  # Its run was ended by a fork or a repair.
            entries += _applied(found, found.step("started", key=found.key))
        return journal, found, entries

    async def _earlier(self, ledger: Ledger) -> dict[str | None, list[Call]]:
        """The calls of the runs that have ended, by name. Each step is read once."""
        seen, start, calls = self._past
        stop = ledger.journal.mark.start if ledger.journal else ledger.meta.entry_count
        try:
            views.check_same_log(seen, ledger.meta)
        except SequenceConflict:
            start, calls = 0, {}
        if start < stop:
            options = LoadOptions(
                entry_types=[RunMark, ToolStep], after_position=start - 1, before_position=stop
            )
            journals: dict[str, Journal] = {}
            for entry in (await views.load_or_empty(ledger.log, ledger.id, options)).entries:
                if isinstance(entry, RunMark):
                    journal = journals.setdefault(entry.run_id, Journal(entry))
                elif journals and journal.mark.framework:
                    journal.apply(entry)
            for call in (call for each in journals.values() for call in each.calls.values()):
                calls.setdefault(call.announcement.digest if call.announcement else None, []).append(call)
            self._past = ledger.meta, stop, calls
        return calls


def _open(ledger: Ledger) -> list[Call]:
    return ledger.journal.open_calls if ledger.journal else []


def _applied(call: Call, *steps: SessionEntry) -> list[SessionEntry]:
    """Take steps into a call before they are stored, so that the next can be chosen for the same batch."""
    for step in steps:
        assert isinstance(step, ToolStep)
        call.apply(step)
    return [*steps]


def _approval(found: Call, given: ToolCall) -> list[ToolStep]:
    request = [] if found.request else [found.step("requested", digest=found.digest, key=found.key)]
    if digest(given.name, given.arguments) == found.digest:
        return [*request, found.step("approved", digest=found.digest)]
    return [*request, found.step("edited", digest=found.digest, call=given)]


def _waiting(journal: Journal, batch: Sequence[SessionEntry]) -> list[SessionEntry]:
    """The mark that tells readers of the events that the run waits, unless a holder will, or it has been told."""
    is_told = not batch and journal.mark.event == "paused"
    return [] if journal.mark.holder or is_told else [journal.next_mark("paused", WAITING)]
