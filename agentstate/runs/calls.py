"""The calls of a live run: deciding whether each may start, and recording its intent and its outcome."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Literal, Self, TypeAlias, get_args

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from agentstate import _tracing
from agentstate._io.tasks import uninterrupted
from agentstate.context.turns import INTERRUPTED
from agentstate.errors import AgentStateError, InvalidValue, RunCancelled, RunPaused, RunSuperseded
from agentstate.log import views
from agentstate.log.checks import deadline
from agentstate.log.redactor import REDACTED
from agentstate.records import json_text
from agentstate.records.base import OWN_PREFIX, brief
from agentstate.records.entries import Custom, Message, SessionEntry
from agentstate.records.parts import ToolCall, ToolResult
from agentstate.records.pause import PendingToolCall
from agentstate.records.runs import ToolEvent, ToolStep
from agentstate.records.values import copied
from agentstate.runs import decisions, inbox
from agentstate.runs.journal import Call, Journal, digest
from agentstate.runs.ledger import Holder, Ledger
from agentstate.runs.tools import ENCLOSING, Attempt

IfUnknown: TypeAlias = Literal["pause", "retry", "report"]
Execute: TypeAlias = Callable[[Attempt], Awaitable[None]]

_SLOW_WRITE = 0.5


@dataclass(frozen=True)
class Policy:
    """What the caller of `call_tool` asks for."""

    needs_approval: bool
    expires_at: datetime | None
    if_unknown: IfUnknown

    @classmethod
    def of(cls, needs_approval: bool, approval_timeout: float | None, if_unknown: IfUnknown) -> Self:
        """From the arguments of `call_tool`."""
        if if_unknown not in get_args(IfUnknown):
            raise InvalidValue(f"if_unknown is 'pause', 'retry' or 'report', not {brief(if_unknown)}")
        return cls(needs_approval, deadline(approval_timeout, "approval_timeout"), if_unknown)

    def next_entries(self, call: Call) -> list[SessionEntry]:
        """What to record for a call that nobody is running. Nothing, if it is done or waits for a person."""
        status = call.status()
        if call.result or (call.waits and (status != "unknown" or self.if_unknown == "pause")):
            return []
        if call.deferral:
            return _timed_out(call)
        if call.approved.invalid_arguments is not None:
            return call.answer("skipped", "[Not run: the arguments are not a JSON object.]", is_error=True)
        if REDACTED in (call.approved.extra or ()):
            text = "[Not run: its arguments held a secret, which was not stored.]"
            return call.answer(
                "finished" if call.started else "skipped",
                INTERRUPTED if call.started else text,
                is_error=True,
            )
        if status == "expired":
            return call.answer("skipped", "[Not run: nobody approved it in time.]", is_error=True)
        if status == "unknown" and self.if_unknown == "report":
            return call.answer("finished", INTERRUPTED, is_error=True)
        if not call.started and status != "approved" and (self.needs_approval or call.request):
            return [call.step("requested", digest=call.digest, key=call.key, expires_at=self.expires_at)]
        return [call.step("started", digest=call.digest, key=call.key)]


def _timed_out(call: Call) -> list[SessionEntry]:
    return call.answer("finished", decisions.NO_ANSWER, is_error=False)


class Calls:
    """A call is known here by its key, which stays the same when the journal is read anew.

    Attributes:
        parent: For a subagent's run, the calls of the run whose tool it works for.
        children: By key, the calls of the subagent's run that a call is in.
        is_halting: The worker is shutting down, so no further call starts.
    """

    def __init__(self, holder: Holder, parent: "Calls | None") -> None:
        self._holder, self._id = holder, holder.ledger.id
        self.parent = parent
        self.children: dict[str, Calls] = {}
        self.is_halting = False
        self._handed_out: dict[int, tuple[ToolCall, str]] = {}
        self._active: dict[str, anyio.Event] = {}
        self._attempts: dict[str, Attempt] = {}  # Those whose outcome may not be on disk yet.
        self._not_called: dict[str, int] = {}  # Given up before the tool began, after so many real starts.
        # Those that paused the run, and their subagents'.
        self._blocked: dict[str, list[PendingToolCall]] = {}

    def open(self) -> list[ToolCall]:
        """Copies of the calls that have no result. Each is remembered, since two calls may be equal."""
        copies = [(copied(call.call), call.key) for call in self._holder.journal.open_calls]
        self._handed_out.update((id(copy), (copy, key)) for copy, key in copies)
        return [copy for copy, _ in copies]

    def key_of(self, given: ToolCall) -> str:
        """The key of the stored call that `given` is a copy of."""
        if not isinstance(given, ToolCall):
            raise InvalidValue(f"call must be a ToolCall from open_calls(), not {brief(given)}")
        journal, wanted = self._holder.journal, digest(given.name, given.arguments)
        calls: Iterable[Call] = journal.calls.values()
        if id(given) in self._handed_out:  # It is found from the end, however long the run is.
            calls = filter(None, [journal.find(self._handed_out[id(given)][1])])
        same = [call for call in calls if call.call.id == given.id and call.digest == wanted]
        if not same:
            raise InvalidValue(
                f"this run has no call {given.id!r} of {given.name!r} with these arguments; "
                "add the model's message first, and pass its calls unchanged"
            )
        waiting = [call for call in same if call.result is None]
        return min(waiting or same[-1:], key=lambda call: call.key in self._active).key

    def stored(self, key: str) -> Call:
        """The journal's call."""
        if call := self._holder.journal.find(key):
            return call
        raise InvalidValue("the session was rewritten during this run, and no longer has the call")

    def cancellation(self) -> RunCancelled | None:
        """The error to raise if this run, or one that it works for, is known to have been cancelled."""
        calls: Calls | None = self
        while calls and not calls._holder.journal.cancel:
            calls = calls.parent
        request = calls and calls._holder.journal.cancel
        return RunCancelled(self._id, request.reason) if request else None

    def halts(self) -> bool:
        """Whether the worker of this run, or of one that it works for, is shutting down."""
        return self.is_halting or bool(self.parent and self.parent.halts())

    def _enclosing(self) -> set[str]:
        """The keys of this run's calls whose tools the caller is inside."""
        return {
            each.call.key for each in ENCLOSING.get() if each.session_id == self._id
        } & self._active.keys()

    async def call(
        self, given: ToolCall, function: Callable[..., Any], policy: Policy, execute: Execute
    ) -> ToolResult:
        """The call's result, from running it if it has none and may start."""
        if not callable(function):
            raise InvalidValue(f"a tool must be callable, not {brief(function)}")
        key = self.key_of(given)
        if key in self._enclosing():
            raise InvalidValue(f"the tool of the call {given.id!r} cannot wait for that same call")
        async with self._alone(key):
            await self.record()
            if self.stored(key).waits:
                await self._holder.refresh()  # Someone may have decided since.
            await self._check_child(key)
            await self._attempt(key, function, policy, execute)
        attempt = self._attempts.get(key)
        if attempt and (error := attempt.child_error) and not attempt.entries and not attempt.pause:
            attempt.child_error = None
            await self._let_others_end()
            raise error
        return await self._outcome(key)

    async def traced_call(
        self,
        given: ToolCall,
        function: Callable[..., Any],
        policy: Policy,
        execute: Execute,
        run: _tracing.Operation | None,
        is_redacted: bool,
    ) -> ToolResult:
        """`call`, in a span. A redactor works only on what is stored, so with one the span gets no content."""
        call, attempts = self.stored(self.key_of(given)), list[Attempt]()
        was_unknown, had_result = call.status() == "unknown", call.result is not None
        about = _tracing.tool_attributes(self._id, given.name, given.id)

        async def noting(attempt: Attempt) -> None:
            attempts.append(attempt)
            span.metric = "gen_ai.execute_tool.duration"
            await execute(attempt)

        try:
            with _tracing.Operation(f"execute_tool {given.name}", None, about, within=run) as span:
                try:
                    result = await self.call(given, function, policy, noting)
                except RunPaused:
                    about[_tracing.OUTCOME] = outcome_of(self.stored(call.key), had_result)
                    raise
                call = self.stored(call.key)
                ran = "retried" if was_unknown else "executed"
                about[_tracing.OUTCOME] = ran if attempts else outcome_of(call, had_result)
                if attempts and result.is_error:
                    about["error.type"] = attempts[0].error_type or "tool_error"
                if _tracing.wants_content() and not is_redacted:
                    about["gen_ai.tool.call.arguments"] = json_text.dumps(call.approved.arguments).decode()
                    about["gen_ai.tool.call.result"] = result.text
                return result
        finally:
            _tracing.count_call(given.name, about[_tracing.OUTCOME])

    async def _check_child(self, key: str) -> None:
        """A subagent whose session is gone would start afresh, and repeat whatever it had done."""
        call = self.stored(key)
        if call.status() == "delegated" and not call.result:
            child = await views.load_meta(self._holder.ledger.log, call.child_id(self._id))
            await self.step(key, "orphaned", lambda _: not child.sequence)

    def child_failed(self, key: str, error: BaseException) -> None:
        """Have an error of a subagent's loop pause this run, as one of its own loop would."""
        if attempt := self._attempts.get(key):
            attempt.child_error = error

    async def defer(self, given: ToolCall, expires_at: datetime | None) -> ToolResult:
        """The call's result, if it has come from outside or the time is up."""
        key = self.key_of(given)
        is_own = key in self._enclosing()

        def decide(journal: Journal) -> list[SessionEntry]:
            call = self.stored(key)
            if call.result or self.cancellation() or (call in journal.to_skip and not is_own):
                return []
            if call.deferral:
                return _timed_out(call) if call.status() == "expired" else []
            return [call.step("deferred", key=key, expires_at=expires_at)]

        async with contextlib.nullcontext() if is_own else self._alone(key):
            await self._holder.refresh()
            await self._holder.write(decide)
        return await self._outcome(key)

    async def _outcome(self, key: str) -> ToolResult:
        """The call's result, or else the error that says why it has none."""
        if self.stored(key).result is None and not self.cancellation():
            await self.skip_interrupted()
        if result := (call := self.stored(key)).result:
            self._blocked.pop(key, None)
            return call.own_result(result)
        self._blocked.setdefault(key, [])
        await self._let_others_end()
        raise self.cancellation() or self.pause()

    async def _let_others_end(self) -> None:
        """Raising at once would make a task group cancel the other calls, and leave their outcomes unknown."""
        if not self._enclosing():
            await anyio.lowlevel.checkpoint()
            await self.wait()

    async def skip_interrupted(self) -> None:
        """End the calls that an unread message asks to skip."""
        why = "the user sent a new message"
        if calls := [call for call in self._holder.journal.to_skip if call.key not in self._active]:
            await decisions.cancel_children(self._holder.ledger, calls, why)
            keys = {call.key for call in calls} - self._active.keys()
            await self._holder.write(
                lambda journal: [
                    e for c in journal.to_skip if c.key in keys for e in decisions.skipping(c, why)
                ]
            )

    async def step(self, key: str, event: ToolEvent, when: Callable[[Call], object]) -> None:
        """Record a step of an open call, if a condition on it holds."""
        await self._holder.write(
            lambda _: (
                [call.step(event, key=key)] if not (call := self.stored(key)).result and when(call) else []
            )
        )

    async def _attempt(
        self, key: str, function: Callable[..., Any], policy: Policy, execute: Execute
    ) -> None:
        """Run the tool if it may start. Whatever cuts that short, record what is known of it."""
        self._not_called.pop(key, None)
        starts, attempt = self.stored(key).starts, None
        try:
            if await self._record_intent(key, policy):
                await anyio.lowlevel.checkpoint_if_cancelled()
                self._holder.check()
                attempt = self._attempts[key] = Attempt(self._id, self.stored(key), function)
                await execute(attempt)
                if attempt.has_failed:
                    await decisions.cancel_children(
                        self._holder.ledger, [self.stored(key)], "its tool failed"
                    )
                await self.record()
                if attempt.pause and attempt.pause.session_id != self._id:
                    self._blocked[key] = attempt.pause.pending
                if attempt.child_error or (attempt.pause and attempt.pause.session_id != self._id):
                    await self.step(key, "suspended", lambda call: not call.may_retry)
        except BaseException as error:
            if attempt is None or attempt.began is None:
                self._not_called[key] = starts
            if not isinstance(error, Exception | GeneratorExit):
                # The block may have been left already, as when `gather` is cancelled.
                with contextlib.suppress(AgentStateError):
                    await uninterrupted(self.record)
            raise

    async def _record_intent(self, key: str, policy: Policy) -> bool:
        """Write the call's next step, and return whether that is its start."""
        entries: list[SessionEntry] = []
        is_nested = bool(self._enclosing())  # A running tool may finish its work during a shutdown.

        def decide(journal: Journal) -> list[SessionEntry]:
            call = self.stored(key)
            stops = self.cancellation() or call in journal.to_skip or (self.halts() and not is_nested)
            entries[:] = [] if stops else policy.next_entries(call)
            return entries

        began = time.monotonic()
        await self._holder.write(decide)
        starts = bool(entries) and getattr(entries[0], "event", None) == "started"
        if starts and time.monotonic() - began > _SLOW_WRITE:
            await self._holder.refresh()  # The process may have been frozen, and replaced meanwhile.
        return starts

    @contextlib.asynccontextmanager
    async def _alone(self, key: str) -> AsyncIterator[None]:
        while other := self._active.get(key):
            await other.wait()
        done = self._active[key] = anyio.Event()
        try:
            yield
        finally:
            del self._active[key]
            done.set()

    async def record(self) -> None:
        """Write what is known here and not in the log, also after a write that failed or was cancelled."""
        try:
            await self._holder.write(self._unrecorded, late=True)
        except RunSuperseded:
            async with self._holder.unfenced() as ledger:
                for key, attempt in [*self._attempts.items()]:
                    if attempt.entries and not attempt.was_cancelled:
                        await ledger.write(partial(_late_result, ledger, self._holder.created_at, attempt))
                        del self._attempts[key]
            raise

    def _unrecorded(self, journal: Journal) -> list[SessionEntry]:
        still_open = {call.key: call for call in journal.open_calls}
        self._attempts = {key: attempt for key, attempt in self._attempts.items() if key in still_open}
        self._not_called = {
            key: starts
            for key, starts in self._not_called.items()
            if key in still_open and still_open[key].starts > starts
        }
        outcomes = [entry for attempt in self._attempts.values() for entry in attempt.entries]
        # A retry that names the key takes back the latest start.
        return [*outcomes, *(still_open[key].step("retry", key=key) for key in self._not_called)]

    async def wait(self) -> None:
        """Until no call is under way."""
        while self._active:
            await next(iter(self._active.values())).wait()

    def runs_a_tool(self) -> bool:
        """Whether stopping now would cut a tool short. One that is in its subagent's run counts as that run does."""
        inner = any(child.runs_a_tool() for child in self.children.values())
        return inner or not self._active.keys() <= self.children.keys()

    async def wait_for_threads(self) -> None:
        """Until no tool is on a worker thread, where a cancellation cannot stop it."""
        for attempt in [*self._attempts.values()]:
            if attempt.thread_done:
                await attempt.thread_done.wait()

    def pause(self) -> RunPaused:
        """The error that names the calls which wait for a person, here and in subagents."""
        calls = [
            call.as_pending(self._id, live=False) for call in self._holder.journal.open_calls if call.waits
        ]
        running = self._enclosing()
        own = [call for call in calls if call.status != "unknown" or call.idempotency_key not in running]
        return RunPaused(self._id, own + [call for below in self._blocked.values() for call in below])

    def is_blocked(self) -> bool:
        """Whether some call waits for a person or a subagent."""
        return any(call.waits or call.has_child for call in self._holder.journal.open_calls)

    def was_overtaken(self) -> bool:
        """Whether a call that paused the run has been decided on since."""
        calls = filter(None, map(self._holder.journal.find, self._blocked))
        return any(not call.waits and not call.has_child for call in calls)


def outcome_of(call: Call, had_result: bool) -> str:
    """For tracing, what became of a call whose tool was not run to its end this time."""
    if call.result is None:
        return "unknown" if call.status() == "unknown" else "paused"
    if call.ending and call.ending.event == "skipped":
        return "skipped"
    return "unknown" if not had_result and call.result.content == INTERRUPTED else "replayed"


def late_record(call: ToolCall, key: str, result: ToolResult) -> Custom:
    """The entry that keeps a result which has no place in the history any more."""
    late = {"tool": call.name, "key": key, "result": result.text, "is_error": result.is_error}
    return Custom(f"{OWN_PREFIX}late_result", late)


def _late_result(ledger: Ledger, created_at: datetime, attempt: Attempt) -> list[SessionEntry]:
    """The entries that keep the result of a tool which ended after its run was taken over, ended or rewound."""
    step, message = attempt.entries
    assert isinstance(step, ToolStep) and isinstance(message, Message)
    current = ledger.journal and ledger.journal.find(attempt.call.key)
    call = current or attempt.call
    is_stored = call.ending and call.ending.timestamp == step.timestamp
    if is_stored or not ledger.meta.sequence or ledger.meta.created_at != created_at:
        return []
    if current and current.result is None and current.starts == attempt.number:
        return [replace(step, message=current.message, index=current.index), message]
    [result] = message.tool_results
    if current is None and call.result is None:  # The model no longer sees the call.
        return [late_record(call.call, call.key, result)]
    return inbox.late_news(ledger, call.call, result)
