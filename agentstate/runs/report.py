"""A session's status in words, with the commands that move it. Pages, `show` and `pending` all tell it from here."""

import os
import shlex
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from agentstate.log.base import SessionLog
from agentstate.records.base import counted
from agentstate.records.pause import PendingToolCall, RunStatus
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
_DECISIONS = {
    "needs_approval": ["approve", "reject"],
    "needs_answer": ["answer --result TEXT"],
    "unknown": ["settle --result TEXT", "settle --retry"],
}


class Wait(NamedTuple):
    """A call that waits for a person, and the commands that decide it."""

    call: PendingToolCall
    commands: list[str]


@dataclass
class Report:
    """What is going on in a session.

    Attributes:
        status: As `Session.status` gives it. `since` and `reason` are as in `RunSummary`.
        summary: What that means for this run, in a sentence. Empty if it is idle.
        waits: The calls that wait for a person, its subagents' included.
        command: What to run for the run as a whole, if anything.
        open_calls: Each of its own calls that may still get a result.
    """

    status: RunStatus = "idle"
    since: datetime | None = None
    reason: str | None = None
    summary: str = ""
    waits: list[Wait] = field(default_factory=list)
    command: str = ""
    open_calls: dict[Call, PendingToolCall] = field(default_factory=dict)


async def of(log: SessionLog, id: str) -> Report:
    """The report on a session, which agrees with `store.runs` and `store.pending`."""
    standing = await status.of(log, id)
    ledger = None if standing.status == "idle" else standing.ledger or await Ledger.glance(log, id)
    if ledger is None or (journal := ledger.journal) is None:
        return Report()
    report = Report(standing.status, standing.since, standing.reason)
    report.open_calls = await status.open_calls(ledger)
    report.waits = await _waits(log, id, report.open_calls)
    report.summary, verb = _summary(report, ledger, journal)
    report.command = verb and _command(log, verb, id)
    return report


def decisions(log: SessionLog, call: PendingToolCall) -> list[str]:
    """The commands that decide a waiting call. They name its key, which can never mean another call."""
    names = call.session_id or "", call.idempotency_key or ""
    return [_command(log, verb, *names) for verb in _DECISIONS[call.status]]


async def _waits(log: SessionLog, id: str, calls: dict[Call, PendingToolCall]) -> list[Wait]:
    found = []
    for call, pending in calls.items():
        if pending.waits_for_person:
            found.append(Wait(pending, decisions(log, pending)))
        if call.has_child:
            child = await Ledger.glance(log, call.child_id(id))
            found += await _waits(log, child.id, await status.open_calls(child))
    return found


def _summary(report: Report, ledger: Ledger, journal: Journal) -> tuple[str, str]:
    """A sentence, and the verb of the command that it leads to."""
    if report.status == "waiting":
        return f"The run is waiting for {'a decision' if report.waits else 'a subagent'}.", ""
    if report.status == "failed":
        return f"A worker gave up: {report.reason or 'no reason was given'}. To try again:", "retry"
    if report.status == "live":
        if journal.cancel:
            return "The run was cancelled, and stops when its running tools end.", ""
        tools = dict.fromkeys(
            each.tool_name for each in report.open_calls.values() if each.status == "running"
        )
        return f"A process is running {', '.join(tools) or 'it'}. To stop it:", "cancel"
    causes = [
        report.reason and f"It stopped early: {report.reason}.",
        journal.cancel and "It was cancelled.",
        journal.decided and "A decision has been made.",
        journal.inbox and f"It has {counted(len(journal.inbox), 'unread message')}.",
    ]
    if journal.mark.framework:
        then, verb = f"The run goes on when your program resumes it through {journal.mark.framework}.", ""
    elif ledger.journal and ledger.is_imported():
        then, verb = "The run was imported, so workers leave it alone. To hand it to one:", "retry"
    else:
        then, verb = "The run goes on when a worker or your program's next turn takes it up.", ""
    return " ".join([*(each for each in causes if isinstance(each, str) and each), then]), verb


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
