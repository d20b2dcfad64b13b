"""A session's status in words, with the commands that move it. Pages, `show` and `pending` all tell it from here."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from agentstate.log.base import SessionLog
from agentstate.records.base import counted, now_utc
from agentstate.records.pause import PendingToolCall, RunStatus
from agentstate.records.runs import ToolStep
from agentstate.runs import status
from agentstate.runs.journal import Call, Journal
from agentstate.runs.ledger import Ledger

STATUS_WORDS = {
    "not_started": "no result",
    "running": "running",
    "needs_approval": "needs approval",
    "approved": "approved, not run yet",
    "needs_answer": "needs an answer",
    "delegated": "waits for its subagent",
    "expired": "approval expired",
    "unknown": "outcome unknown",
}
PLACEHOLDER = "<type the result here>"
"""Stands for a result in a printed command, which refuses it."""

_DECISIONS = {
    "needs_approval": ["approve", "reject"],
    "needs_answer": [f"answer --result '{PLACEHOLDER}'"],
    "unknown": [f"settle --result '{PLACEHOLDER}'", "settle --retry"],
}
_WAITED_FOR = {
    "needs_approval": "a decision on {}",
    "needs_answer": "an answer to {}",
    "unknown": "the outcome of {} to be settled",
}


class Wait(NamedTuple):
    """A call that waits for a person, with the commands that decide it, or that a person has let run."""

    call: PendingToolCall
    words: str
    commands: list[str]


@dataclass
class Report:
    """What is going on in a session.

    Attributes:
        status: As `Session.status` gives it. `since` and `reason` are as in `RunSummary`.
        at: When this was found out.
        summary: What that means for this run, in a few sentences. Empty if it is idle.
        calls: Those that wait for a person or are approved, its subagents' included.
        command: What to run for the run as a whole, if anything.
        open_calls: Each of its own calls that may still get a result.
        standing: In words, each of its own calls without a result, also those that are about to be skipped.
    """

    status: RunStatus = "idle"
    since: datetime | None = None
    reason: str | None = None
    at: datetime = field(default_factory=now_utc)
    summary: str = ""
    calls: list[Wait] = field(default_factory=list)
    command: str = ""
    open_calls: dict[Call, PendingToolCall] = field(default_factory=dict)
    standing: dict[Call, str] = field(default_factory=dict)

    @property
    def pending(self) -> list[PendingToolCall]:
        """What `store.pending` lists for it and its subagents."""
        return [each.call for each in self.calls if each.call.waits_for_person]

    @property
    def statuses(self) -> list[str]:
        """Its status, and "waiting" too if a call waits for a person, as one does after a kill inside a tool."""
        return [self.status, "waiting"] if self.pending and self.status != "waiting" else [self.status]


async def of(log: SessionLog, id: str) -> Report:
    """The report on a session, which agrees with `store.runs` and `store.pending`."""
    standing = await status.of(log, id)
    ledger = None if standing.status == "idle" else standing.ledger or await Ledger.glance(log, id)
    if ledger is None or (journal := ledger.journal) is None:
        return Report()
    report = Report(standing.status, standing.since, standing.reason)
    report.open_calls = await status.open_calls(ledger)
    report.calls = await _waits(log, id, report.open_calls)
    for call in journal.open_calls:
        if pending := report.open_calls.get(call):
            report.standing[call] = _words(call, pending)
        elif not call.result:
            cut_short = "running" if report.status == "live" else STATUS_WORDS["unknown"]
            report.standing[call] = "to be skipped" if call.can_be_skipped else cut_short
    report.summary, verb = _summary(report, ledger, journal)
    report.command = verb and _command(log, verb, id)
    return report


def decisions(log: SessionLog, call: PendingToolCall) -> list[str]:
    """The commands that decide a waiting call. They name its key, which can never mean another call."""
    names = call.session_id or "", call.idempotency_key or ""
    return [_command(log, verb, *names) for verb in _DECISIONS.get(call.status, ())]


def decision(call: Call, step: ToolStep) -> str:
    """What a person decided by this step, if the log shows that one did."""
    match step.event:
        case "approved" | "edited":
            return "approved"
        case "retry" if not step.key:
            return "retry allowed"
        case "skipped" if step.by:
            return "rejected"
        case "finished" if step.by:
            return "answered" if call.deferral else "settled"
    return ""


def _words(call: Call, pending: PendingToolCall) -> str:
    if pending.status == "approved" and call.started:
        return "to be run again"
    if pending.status == "approved" and call.approved is not call.call:
        return "approved as edited, not run yet"
    return "not started" if pending.status == "not_started" else STATUS_WORDS[pending.status]


async def _waits(log: SessionLog, id: str, calls: dict[Call, PendingToolCall]) -> list[Wait]:
    found = []
    for call, pending in calls.items():
        if pending.waits_for_person or pending.status == "approved":
            found.append(Wait(pending, _words(call, pending), decisions(log, pending)))
        if call.has_child:
            child = await Ledger.glance(log, call.child_id(id))
            found += await _waits(log, child.id, await status.open_calls(child))
    return found


def _summary(report: Report, ledger: Ledger, journal: Journal) -> tuple[str, str]:
    """Some sentences, and the verb of the command that the last one leads to."""
    needs = [
        form.format(tools)
        for kind, form in _WAITED_FOR.items()
        if (tools := _tools(call.tool_name for call in report.pending if call.status == kind))
    ]
    waits = f"The run is waiting for {' and for '.join(needs)}." if needs else ""
    unread = f"It has {counted(len(journal.inbox), 'unread message')}." if journal.inbox else ""
    if report.status == "waiting":
        return _joined(waits or "The run is waiting for a subagent.", unread), ""
    if report.status == "failed":
        why = f"A worker gave up: {report.reason or 'no reason was given'}."
        where = "An error's message is not stored; the worker logged it." if journal.errors else ""
        return _joined(why, where, waits, unread, "To try again:"), "retry"
    if report.status == "live" and journal.cancel:
        return _joined("The run was cancelled, and stops when its running tools end.", unread), ""
    if report.status == "live":
        tools = _tools(call.call.name for call, words in report.standing.items() if words == "running")
        running = f"A process is running {f'a call of {tools}' if tools else 'it'}."
        return _joined(running, waits, unread, "To stop it:"), "cancel"
    stopped = f"It stopped early: {report.reason}." if report.reason else ""
    if journal.cancel:
        return _joined(stopped, unread, "It was cancelled, and has yet to be closed. To close it:"), "cancel"
    then, verb = _next(report, ledger, journal)
    # While a process held the run, its tools' own results count as decisions too.
    decided = "A decision has been made." if journal.decided and not journal.mark.holder else ""
    return _joined(stopped, decided, unread, waits, then), verb


def _next(report: Report, ledger: Ledger, journal: Journal) -> tuple[str, str]:
    """Who takes up a ready run."""
    if journal.mark.framework:
        who = f"your program resumes it through {journal.mark.framework}"
    elif ledger.is_imported():
        return "The run was imported, so workers leave it alone. To hand it to one:", "retry"
    elif ledger.meta.parent_id and ledger.meta.parent_position is None:
        who = "its parent's run, or a worker that includes subagents, takes it up"
    else:
        who = "a worker or your program's next turn takes it up"
    if not report.pending:
        return f"The run goes on when {who}.", ""
    is_unknown = any(call.status == "unknown" for call in report.pending)
    unless = ", unless the program's if_unknown retries or reports the call" if is_unknown else ""
    return f"It cannot finish until then{unless}.", ""


def _tools(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in dict.fromkeys(names))


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _command(log: SessionLog, verb: str, *names: str) -> str:
    location: str | None = getattr(log, "_location", None)
    store = ["--store", location] if location else []
    is_like_option = any(name.startswith("-") for name in names)
    words = [*store, "--", *names] if is_like_option else [*names, *store]
    return f"agentstate {verb} {' '.join(map(_quoted, words))}"


def _quoted(word: str) -> str:
    """A word for a shell. Control characters are shown as escapes, so they are written as ones that it reads."""
    if word.isprintable():
        return shlex.quote(word)
    try:
        data = os.fsencode(word)
    except UnicodeEncodeError:
        data = word.encode(errors="backslashreplace")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\x{b:02x}" for b in data) + "'"
