"""`agentstate pending`, and the commands that decide on what it lists."""

import json
from typing import Annotated, Any

import msgspec
import typer
from msgspec.structs import replace

from agentstate import AgentStateError, InvalidValue, NotPaused, PendingToolCall, Session, SessionStore
from agentstate.cli import output
from agentstate.cli.options import (
    JsonOption,
    OwnerOption,
    SessionArgument,
    StoreOption,
    YesOption,
    confirm,
    existing_session,
    existing_store,
    resolve_id,
)
from agentstate.runs import report

CallArgument = Annotated[
    str | None,
    typer.Argument(metavar="[CALL]", help="The call's id or key. Needless if only one is waiting."),
]
ByOption = Annotated[str | None, typer.Option(metavar="NAME", help="Who decided, for the record.")]


async def pending(
    owner: OwnerOption = None, location: StoreOption = None, as_json: JsonOption = False
) -> None:
    """List the tool calls that wait for a person."""
    errors: list[AgentStateError] = []
    async with existing_store(location) as store:
        calls = await store.pending(owner=owner, on_error=errors.append)
    if as_json:
        output.as_json(calls)
    elif calls:
        rows = [
            [
                call.session_id or "",
                call.tool_call_id,
                call.status,
                output.when(call.since) if call.since else "",
                report.decisions(store, call)[0],
                _shown(call),
            ]
            for call in calls
        ]
        output.table(["SESSION", "CALL", "STATUS", "SINCE", "COMMAND", "TOOL"], rows)
    elif not errors:
        output.line("Nothing is waiting.", stderr=True)
    output.fail_with(errors)


async def approve(
    prefix: SessionArgument,
    call: CallArgument = None,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="All the arguments, in place of the model's.")
    ] = None,
    by: ByOption = None,
    expires_in: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Lapse if not used by then.")
    ] = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Let a waiting tool call run once, when its run is resumed."""
    edited = None if arguments is None else _json_object(arguments)
    async with existing_store(location) as store:
        session, chosen = await _choose(store, prefix, call, "needs_approval")
        await session.approve(_as_named(chosen, call), arguments=edited, by=by, expires_in=expires_in)
    _report("Approved", chosen if edited is None else replace(chosen, arguments=edited), as_json)


def _json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise typer.BadParameter(f"--arguments must be a JSON object: {error}") from None


async def reject(
    prefix: SessionArgument,
    call: CallArgument = None,
    reason: Annotated[str | None, typer.Option(help="What the model is told.")] = None,
    by: ByOption = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Refuse a waiting tool call."""
    async with existing_store(location) as store:
        session, chosen = await _choose(store, prefix, call, "needs_approval")
        await session.reject(_as_named(chosen, call), reason, by=by)
    _report("Rejected", chosen, as_json, reason=reason)


async def answer(
    prefix: SessionArgument,
    result: Annotated[str, typer.Option(metavar="TEXT", help="What the model is given.")],
    call: CallArgument = None,
    is_error: Annotated[bool, typer.Option("--error", help="The result is a failure.")] = False,
    by: ByOption = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give a deferred tool call its result."""
    _refuse_placeholder(result)
    async with existing_store(location) as store:
        session, chosen = await _choose(store, prefix, call, "needs_answer")
        await session.answer(_as_named(chosen, call), result, is_error=is_error, by=by)
    _report("Answered", chosen, as_json, result=result, is_error=is_error or None)


async def settle(
    prefix: SessionArgument,
    call: CallArgument = None,
    result: Annotated[str | None, typer.Option(metavar="TEXT", help="What the call came to.")] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Let it run again instead.")] = False,
    by: ByOption = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say what became of a tool call whose outcome is unknown."""
    if retry == (result is not None):
        raise typer.BadParameter("give either --result or --retry")
    _refuse_placeholder(result)
    async with existing_store(location) as store:
        session, chosen = await _choose(store, prefix, call, "unknown")
        await session.settle(_as_named(chosen, call), result, retry=retry, by=by)
    _report("Settled", chosen, as_json, result=result, retry=retry or None)


def _refuse_placeholder(result: str | None) -> None:
    if result == report.PLACEHOLDER:
        raise typer.BadParameter(f"nothing was recorded: put the call's real result in place of {result}")


async def abandon(
    prefix: SessionArgument, yes: YesOption = False, location: StoreOption = None, as_json: JsonOption = False
) -> None:
    """End a session's paused run, keeping what it has done."""
    async with existing_session(location, prefix) as session:
        confirm(f"End the paused run of {session.id}?", yes)
        if not await session.abandon():
            raise NotPaused(f"session {session.id!r} has no paused run")
    output.result({"abandoned": session.id}, f"Abandoned the run of {session.id}.", as_json)


async def _choose(
    store: SessionStore, prefix: str, name: str | None, status: str
) -> tuple[Session, PendingToolCall]:
    session = store.session(await resolve_id(store, prefix))
    waiting = await store.pending(owner=(await session.meta()).owner, on_error=lambda _: None)
    calls = [
        call
        for call in waiting
        if (call.session_id, call.status) == (session.id, status)
        and name in (None, call.tool_call_id, call.idempotency_key)
    ]
    if len(calls) != 1:
        what = f"{'call' if name is None else f'call {name!r}'} with the status {status}"
        if not calls:
            raise NotPaused(f"session {session.id!r} has no {what}; see `agentstate pending`")
        keys = "; ".join(f"{call.idempotency_key} for {_shown(call)}" for call in calls)
        raise InvalidValue(f"session {session.id!r} has more than one {what}, so name one: {keys}")
    return session, calls[0]


def _as_named(chosen: PendingToolCall, name: str | None) -> str | PendingToolCall:
    """An id stays an id, so that the session refuses it if a call that is already decided has it too."""
    return name if name == chosen.tool_call_id else chosen


def _shown(call: PendingToolCall) -> str:
    return f"{call.tool_name} {json.dumps(call.arguments, ensure_ascii=False)}"


def _report(verb: str, call: PendingToolCall, as_json: bool, **given: object) -> None:
    """Confirm a decision, and echo what was recorded with it."""
    recorded = {name: value for name, value in given.items() if value is not None}
    output.result({verb.lower(): call, **recorded}, f"{verb} {_shown(call)} in {call.session_id}.", as_json)
    for name, value in () if as_json else recorded.items():
        output.line(f"  {name}: {json.dumps(value, ensure_ascii=False)}")
