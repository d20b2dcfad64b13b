"""`agentstate pending`, and the commands that decide on what it lists."""

import json
from typing import Annotated

import typer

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
                _shown(call),
            ]
            for call in calls
        ]
        output.table(["SESSION", "CALL", "STATUS", "SINCE", "TOOL"], rows)
    elif not errors:
        output.line("Nothing is waiting.", stderr=True)
    output.fail_with(errors)


async def approve(
    prefix: SessionArgument,
    call: CallArgument = None,
    by: ByOption = None,
    expires_in: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Lapse if not used by then.")
    ] = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Let a waiting tool call run once, when its run is resumed."""
    async with existing_store(location) as store:
        session, chosen = await _choose(store, prefix, call, "needs_approval")
        await session.approve(chosen, by=by, expires_in=expires_in)
    _report("Approved", chosen, as_json)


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
        await session.reject(chosen, reason, by=by)
    _report("Rejected", chosen, as_json)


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
    async with existing_store(location) as store:
        session, chosen = await _choose(store, prefix, call, "unknown")
        await session.settle(chosen, result, retry=retry, by=by)
    _report("Settled", chosen, as_json)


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


def _shown(call: PendingToolCall) -> str:
    return f"{call.tool_name} {json.dumps(call.arguments, ensure_ascii=False)}"


def _report(verb: str, call: PendingToolCall, as_json: bool) -> None:
    output.result({verb.lower(): call}, f"{verb} {_shown(call)} in {call.session_id}.", as_json)
