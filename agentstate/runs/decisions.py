"""What a person, in any process, can decide about a run."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from agentstate.context.turns import INTERRUPTED
from agentstate.errors import InvalidValue, NotPaused, SessionBusy, Unsupported
from agentstate.log import checks, views
from agentstate.records.base import brief
from agentstate.records.entries import Rewind, SessionEntry
from agentstate.records.meta import LoadOptions
from agentstate.records.parts import ToolCall, ToolResult
from agentstate.records.pause import CallStatus, PendingToolCall
from agentstate.records.runs import RunMark, ToolStep
from agentstate.records.values import check_storable
from agentstate.runs import inbox
from agentstate.runs.journal import Call, Journal, digest, following
from agentstate.runs.ledger import JOURNAL_TYPES, Ledger
from agentstate.runs.tools import as_content, unwrapped

NO_ANSWER = "[The time ran out with no answer.]"


async def approve(
    ledger: Ledger,
    which: str | PendingToolCall,
    arguments: dict[str, Any] | None,
    by: str | None,
    expires_in: float | None,
) -> None:
    """Let a call run once. Approving it again in the same form before it has started adds nothing."""
    expires_at = checks.deadline(expires_in, "expires_in")
    checks.of_type(arguments, dict, "arguments")
    check_storable(arguments, "arguments")
    while True:
        if arguments is not None:
            await ledger.require_current_holder()
        call = _find(ledger, which, ("needs_approval", "approved"), "approved")
        if (journal := ledger.open_run()).cancel or call in journal.to_skip:
            raise NotPaused(
                f"the call {call.call.id!r} will not be run: the user has stopped or interrupted it"
            )
        name = call.call.name
        seen = (
            which.arguments
            if isinstance(which, PendingToolCall)
            else ((call.request and call.request.call) or call.call).arguments
        )
        wanted = digest(name, seen if arguments is None else arguments)
        if call.status() == "approved":
            if wanted != digest(name, call.approved.arguments):
                raise NotPaused(f"the call {call.call.id!r} is approved already, with other arguments")
            return
        step = call.step("approved", digest=call.digest, by=by, expires_at=expires_at)
        if arguments is not None and wanted != digest(name, call.approved.arguments):
            if call.request and not (call.request.data or {}).get("editable", True):
                raise Unsupported(
                    f"{ledger.open_run().mark.framework} cannot run this call with other arguments"
                )
            step.event, step.call = "edited", ToolCall(call.call.id, name, arguments)
        if await ledger.try_write([step]):
            return


async def reject(ledger: Ledger, which: str | PendingToolCall, reason: str | None, by: str | None) -> None:
    """Answer a call that needs approval, or has it and has not started, without running it."""
    checks.of_type(reason, str, "reason")
    text = f"[Rejected, so it was not run{f': {reason}' if reason else '.'}]"

    def decide() -> Sequence[SessionEntry]:
        call = _find(
            ledger, which, ("needs_approval", "approved", "expired"), "rejected", lambda c: not c.started
        )
        return call.answer("skipped", text, is_error=True, by=by)

    await ledger.write(decide)


async def answer(
    ledger: Ledger, which: str | PendingToolCall, result: object, is_error: bool, by: str | None
) -> None:
    """Give a deferred call its result."""
    value, failed = unwrapped(result)
    content = as_content(value, strict=True)

    def decide() -> Sequence[SessionEntry]:
        call = _find(ledger, which, ("needs_answer",), "answered")
        return call.answer(
            "finished", content, is_error=is_error or failed, by=by, data=_as_data(call, value)
        )

    try:
        await ledger.write(decide)
    except NotPaused:
        key = which if isinstance(which, str) else which.idempotency_key
        if (call := await _given_up(ledger, key)) is None:
            raise
        late = ToolResult(call.call.id, content, is_error or failed)
        while not await ledger.try_write(inbox.late_news(ledger, call.call, late), f"\0late answer\0{key}"):
            pass


def _as_data(call: Call, value: object) -> dict[str, Any] | None:
    """A framework gets a person's result back as the JSON value that it was, not just as text."""
    with contextlib.suppress(InvalidValue):
        check_storable(value, "the result")
        return (
            {"value": value}
            if call.announcement and isinstance(value, str | int | float | dict | list)
            else None
        )
    return None


async def _given_up(ledger: Ledger, key: str | None) -> Call | None:
    """The call with a key, of any run, if its tool started something and the run did not wait for the answer."""
    loaded = await views.load_or_empty(ledger.log, ledger.id, LoadOptions(entry_types=JOURNAL_TYPES))
    journal, call = None, None
    for entry in loaded.entries:
        journal = following(journal, entry)
        if journal and isinstance(entry, ToolStep) and entry.event == "deferred" and entry.key == key:
            call = journal.find(entry.key or "")
    if call is None or call.result is None or not call.started or call.announcement:
        return None
    return call if call.own_result(call.result).text in (INTERRUPTED, NO_ANSWER) else None


async def settle(
    ledger: Ledger,
    which: str | PendingToolCall,
    result: object,
    *,
    is_error: bool,
    retry: bool,
    by: str | None,
) -> None:
    """Give a call of unknown outcome its result, or let it run again."""
    if retry == (result is not None):
        raise InvalidValue("settle takes either the call's result or retry=True")
    while True:
        if await ledger.is_live():
            raise SessionBusy(
                f"session {ledger.id!r} has a live run, whose call may yet end; settle once it has paused"
            )
        call = _find(ledger, which, ("unknown",), "settled")
        await cancel_children(ledger, [] if retry else [call], "its call was settled")
        outcome = call.answer(
            "finished", as_content(result), is_error=is_error, by=by, data=_as_data(call, result)
        )
        if await ledger.try_write([call.step("retry", by=by)] if retry else outcome):
            return


async def retry(ledger: Ledger) -> bool:
    """Make the open run ready, with no failure counted against it. False if there is none, or it is live."""
    while not await ledger.is_live() and ledger.journal:
        if await ledger.try_write([ledger.journal.next_mark("retried")]):
            return True
    return False


async def abandon(ledger: Ledger, reason: str | None, *, force: bool) -> bool:
    """End the open run at once. False if there is none."""
    checks.of_type(reason, str, "reason")
    while True:
        if not force:
            await ledger.require_idle()
        if (journal := ledger.journal) is None:
            return False
        await cancel_children(ledger, journal.calls.values(), reason)
        if await ledger.try_write(closing(ledger, journal, reason)):
            return True


async def cancel(ledger: Ledger, reason: str | None) -> bool:
    """Store the request to stop, and carry it out if the run has no holder that will. False if there is no run."""
    checks.of_type(reason, str, "reason")
    while True:
        await ledger.require_current_holder()
        if (journal := ledger.journal) is None:
            return False
        is_stored = journal.cancel and not journal.inbox
        if is_stored or await ledger.try_write([journal.note("cancelling", reason=reason)]):
            break
    await cancel_children(ledger, journal.calls.values(), reason)
    await finish_cancel(ledger)
    return True


async def finish_cancel(ledger: Ledger) -> RunMark | None:
    """Carry out a request to stop that no holder is left to see, and return that request."""
    while ledger.journal and ledger.journal.cancel and not await ledger.is_live():
        if (journal := ledger.journal) and (request := journal.cancel):
            await cancel_children(ledger, journal.calls.values(), request.reason)
            if await ledger.try_write(closing(ledger, journal, request.reason)):
                return request
    return None


async def cancel_children(ledger: Ledger, calls: Iterable[Call], reason: str | None) -> None:
    """Cancel the runs of some calls' subagents. Do it before those calls end, after which a kill would orphan them."""
    for id in [call.child_id(ledger.id) for call in calls if call.has_child]:
        await cancel(await Ledger.open(ledger.log, id), reason)


def closing(ledger: Ledger, journal: Journal, reason: str | None) -> list[SessionEntry]:
    """The entries that end a run unfinished, and keep what it streamed and was sent.

    A message that was sent after the request to stop is a new request, so it goes on to a new run.
    """
    why = "cancelled" if journal.cancel else "abandoned"
    entries: list[SessionEntry] = []
    for call in journal.open_calls:
        if not call.can_be_skipped:
            entries += call.answer("finished", INTERRUPTED, is_error=True)
        else:
            entries += skipping(call, f"the turn was {why}")
    entries += journal.interrupted.followed_by(journal.streaming).as_messages()
    end = views.position_of(journal.cancel) if journal.cancel else ledger.meta.entry_count
    entries += [each.message for each in journal.inbox if each.position < end]
    entries.append(journal.next_mark("abandoned", reason))
    return inbox.carried_past(ledger, entries, [each for each in journal.inbox if each.position > end])


async def rewind(ledger: Ledger, to: int) -> None:
    """Append a rewind, which ends the open run. Its unread messages go on to a new one."""
    while True:
        journal = ledger.journal
        if journal and journal.mark.framework:  # A rewind undoes nothing that the framework has done.
            if await ledger.try_write([Rewind(to), journal.note("reopened")]):
                break
            continue
        await cancel_children(ledger, journal.open_calls if journal else [], "its parent was rewound")
        try:
            if await ledger.try_write(
                inbox.carried_past(ledger, [Rewind(to)], journal.inbox if journal else [])
            ):
                break
        except Unsupported:  # A store that checks no sequence has no runs.
            ledger.meta = await ledger.log.append(ledger.id, [Rewind(to)])
            break


def skipping(call: Call, why: str) -> list[SessionEntry]:
    """The entries that end a call which has not started, or which waits for an answer or a subagent."""
    what = "No answer" if call.deferral else "Stopped before its end" if call.has_child else "Not run"
    return call.answer("skipped", f"[{what}: {why}.]", is_error=True)


def _find(
    ledger: Ledger,
    which: str | PendingToolCall,
    statuses: Sequence[CallStatus],
    verb: str,
    allowed: Callable[[Call], bool] = lambda call: True,
) -> Call:
    """The call so named, if it has one of the statuses."""
    if not isinstance(which, str | PendingToolCall):
        raise InvalidValue(f"a call is named by its id or its PendingToolCall, not by {brief(which)}")
    journal = ledger.open_run()
    named = [call for call in journal.calls.values() if _names(which, call)]
    call_id = which if isinstance(which, str) else which.tool_call_id
    if not named:
        raise NotPaused(f"the run of session {ledger.id!r} has no such call as {call_id!r}")
    still_open = [call for call in named if call in journal.open_calls]
    fitting = [call for call in still_open if call.status() in statuses and allowed(call)]
    # A decision that is sent twice must not fall on the next call with that id.
    twins = [
        call for call in named if fitting and call.message == fitting[0].message and not call.announcement
    ]
    if fitting and (len(twins) > 1 or len(still_open) > 1):
        raise InvalidValue(
            f"session {ledger.id!r} has several calls with the id {call_id!r}; "
            "name one by its PendingToolCall or its idempotency key"
        )
    if fitting:
        return fitting[0]
    state = f"has the status {still_open[-1].status()!r}" if still_open else "has its result"
    if still_open and still_open[-1].status() == "unknown" and journal.mark.holder:
        state = "is still running, or its outcome is unknown"
    raise NotPaused(f"the call {call_id!r} of session {ledger.id!r} cannot be {verb}: it {state}")


def _names(which: str | PendingToolCall, call: Call) -> bool:
    if isinstance(which, str):
        return which in (call.call.id, call.key)
    forms = call.digest, digest(call.call.name, call.approved.arguments)
    return which.idempotency_key == call.key and digest(which.tool_name, which.arguments) in forms
