"""`agentstate show`: one session's status, its messages, and what people decided."""

import json
import sys
from datetime import datetime
from typing import Annotated, Any

import msgspec
import typer

from agentstate import Message, Session, ToolStep
from agentstate.cli import output
from agentstate.cli.options import JsonOption, SessionArgument, StoreOption, existing_session
from agentstate.context.langgraph import DROPPED, load_conversation
from agentstate.log import views
from agentstate.runs import report as reports
from agentstate.runs.journal import Call
from agentstate.runs.ledger import Ledger

_SCREENFUL = 5  # Messages.


class _Decision(msgspec.Struct):
    """What a person decided on a call. If they `edited` its arguments, `arguments` are theirs."""

    position: int
    timestamp: datetime
    decision: str
    by: str | None
    tool_call_id: str
    tool_name: str
    arguments: dict[str, Any]
    edited: bool


async def show(
    prefix: SessionArgument,
    last: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the last N messages.")] = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
    context: Annotated[
        bool, typer.Option("--context", help="What the model is sent: the history as last compacted.")
    ] = False,
    full: Annotated[bool, typer.Option("--full", help="Shorten nothing on a terminal.")] = False,
) -> None:
    """Print a session's status, its messages, and those that wait in its inbox."""
    async with existing_session(location, prefix) as session:
        meta = await session.meta()
        messages = await (session.context() if context else session.messages(last))
        journal = (await Ledger.open(session._log, session.id)).journal
        report = await reports.of(session._log, session.id)
        thread = await load_conversation(session._log, meta)
        messages = _without_stand_ins(messages, report) if context else messages
        messages = messages if last is None else messages[max(len(messages) - last, 0) :]
        places = (each.position for each in messages if each.position is not None)
        start = 0 if last is None else min(places, default=meta.entry_count)
        decisions = [] if context else await _decisions(session, messages, start)
    subgraphs, dropped = thread.subgraphs, thread.dropped
    # One that entered the history between the two reads is missed, and never shown twice.
    unread = [each.message for each in journal.inbox] if journal else []
    if as_json:
        shown = {"meta": meta, "messages": messages, "status": report.status, "unread": unread}
        aside = {"subgraphs": subgraphs, "dropped": sorted(dropped)} if subgraphs or dropped else {}
        calls = {"pending": report.pending, "open_calls": [*report.open_calls.values()]}
        output.as_json(shown | aside | calls | {"decisions": decisions})
        return
    shorten = sys.stdout.isatty() and not full
    output.line((meta.id, "bold"), f"  {meta.title}" if meta.title else "")
    owner = f", owner {meta.owner}" if meta.owner else ""
    reason = f" ({report.reason})" if report.reason else ""
    output.line((f"updated {output.when(meta.updated_at)}{owner}, {report.status}{reason}", "dim"))
    _print_report(report, meta.id, shorten)
    for message in messages:
        at = -1 if message.position is None else message.position
        while decisions and decisions[0].position < at:
            _print_decision(decisions.pop(0), shorten)
        mark = DROPPED if at in dropped else ""
        output.print_message(
            message, subgraph=subgraphs.get(at, ""), mark=mark, place="added", shorten=shorten
        )
    for made in decisions:
        _print_decision(made, shorten)
    if context and report.standing:
        rows = [
            [f"  call {each.call.id}: {each.call.name} ({words})"] for each, words in report.standing.items()
        ]
        output.lines([[], [("[open] ", "dim"), ("calls without a result yet", "bold yellow")], *rows])
    for message in unread:
        output.print_message(message, shorten=shorten)
    if report.summary and sys.stdout.isatty() and len(messages) > _SCREENFUL:  # The top has scrolled away.
        output.line()
        _print_report(report, meta.id, shorten)


def _print_report(report: reports.Report, id: str, shorten: bool) -> None:
    rows: list[list[output.Span]] = [[(report.summary, "yellow")]] if report.summary else []
    rows += [["  ", (report.command, "bold")]] if report.command else []
    for call, words, commands in report.calls:
        where = "" if call.session_id == id else f" in the subagent {call.session_id}"
        until = f" until {output.when(call.expires_at)}" if call.expires_at else ""
        what = f"{words}{where}{until}: {call.tool_name}"
        rows += output.call_lines(what, json.dumps(call.arguments, ensure_ascii=False), "  ", shorten)
        rows += [["    ", (command, "bold")] for command in commands]
    if rows:
        output.lines(rows)


def _print_decision(made: _Decision, shorten: bool) -> None:
    by = f" by {made.by}" if made.by else ""
    what = f"{made.decision}{by}{' with other arguments' * made.edited}: {made.tool_name}"
    call = output.call_lines(what, json.dumps(made.arguments, ensure_ascii=False), "  ", shorten)
    output.lines([[], [(f"[{made.position}] ", "dim"), ("decision", "bold blue")], *call])


async def _decisions(session: Session, messages: list[Message], start: int) -> list[_Decision]:
    """The decisions from `start` on, about the calls of these messages and those of frameworks."""
    calls = {
        (message.position, index): Call(part, message.position, index, 0, "", message.timestamp)
        for message in messages
        for index, part in enumerate(message.tool_calls)
        if message.position is not None
    }
    loaded = await views.load_live(session._log, session.id, [ToolStep], start=start)
    found = []
    for step in views.readable(loaded, ToolStep):
        place = step.message, step.index
        if step.event == "announced" and step.call:
            calls[place] = Call(step.call, *place, 0, "", step.timestamp)
        if (call := calls.get(place)) is None:
            continue
        call.apply(step)
        if verb := reports.decision(call, step):
            edit = step.call if step.event == "edited" else None
            about = call.call.id, call.call.name, (edit or call.approved).arguments
            found.append(
                _Decision(views.position_of(step), step.timestamp, verb, step.by, *about, bool(edit))
            )
    return found


def _without_stand_ins(context: list[Message], report: reports.Report) -> list[Message]:
    """A view closes each open call as interrupted, but the run gives it a real result before the model is asked."""
    places = {call.message for call in report.standing if not call.announcement}
    ids = {call.call.id for call in report.standing if call.announcement}
    ids |= {call.id for message in context if message.position in places for call in message.tool_calls}
    return [
        message
        for message in context
        if message.position is not None or not any(each.call_id in ids for each in message.tool_results)
    ]
