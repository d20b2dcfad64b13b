"""The plugin that records an ADK agent's tool calls in the journal."""

import asyncio
import contextlib
import contextvars
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
from google.adk.agents.invocation_context import InvocationContext
from google.adk.errors import StaleSessionError
from google.adk.events import Event, EventActions
from google.adk.plugins import BasePlugin
from google.adk.sessions import Session
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from agentstate._io.tasks import spawn
from agentstate.context.turns import INTERRUPTED
from agentstate.errors import AgentStateError, InvalidValue, NotPaused, RunPaused, SessionBusy
from agentstate.integrations import checked_store
from agentstate.integrations.adk._events import (
    CONFIRMATION,
    Json,
    answered_calls,
    as_json,
    lasting,
    open_confirmations,
    scope_of,
    to_confirm,
)
from agentstate.integrations.adk._sessions import store_id
from agentstate.records.json_text import dumps
from agentstate.records.parts import ToolCall
from agentstate.runs.calls import IfUnknown, Policy
from agentstate.runs.journal import digest
from agentstate.runs.tool_journal import JournalCall, ToolJournal
from agentstate.stores import SessionStore

_RUNNING = contextvars.ContextVar["tuple[_Turn, JournalCall] | None"]("agentstate.adk.running", default=None)
_CLOSING_SECONDS, _WATCH_SECONDS = 1, 0.2


def idempotency_key() -> str:
    """Inside a tool: a key that is unique to this call, and the same on a retry.

    Raises:
        InvalidValue: It was called outside a tool of an app that has an `AgentStatePlugin`.
    """
    if (running := _RUNNING.get()) is None:
        raise InvalidValue("idempotency_key() works only inside a tool of an app with an AgentStatePlugin")
    return running[1].key


@dataclass
class _Turn:
    """An invocation that holds its session, or that of an `AgentTool`, whose session is thrown away.

    Attributes:
        caller: The key of the `AgentTool`'s call. Its agent's calls go in the same journal, with this as their scope.
        made: How often that agent has made each call. Their ids are new on a retry, so they are known by this.
        opener: The task that took the session, until the run has begun.
        told: The keys of the calls that a new message has told of.
    """

    journal: ToolJournal
    invocation: InvocationContext
    caller: str | None = None
    made: Counter[str] = field(default_factory=Counter)
    stack: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    started: dict[int, JournalCall] = field(default_factory=dict)
    opener: asyncio.Task[Any] | None = field(default_factory=asyncio.current_task)
    told: set[str] = field(default_factory=set)


class AgentStatePlugin(BasePlugin):
    """Records tool calls, so that none runs twice and confirmations can be decided from outside.

    ADK wraps what a plugin raises, such as `SessionBusy`, in a `RuntimeError` whose `__cause__` it is.

    Args:
        store: That of the app's `AgentStateSessionService`.
        if_unknown: As for `Run.call_tool`.
    """

    def __init__(self, store: SessionStore, *, if_unknown: IfUnknown = "pause") -> None:
        super().__init__("agentstate")
        Policy.of(False, None, if_unknown)
        self._store, self._if_unknown = checked_store(store), if_unknown
        self._turns: dict[str, _Turn] = {}

    async def resume_input(self, session: Session) -> Json:
        """The arguments with which `runner.run_async` goes on in a `session`, after a kill or a decision.

        Raises:
            RunPaused: A call still waits for a person.
            NotPaused: There is nothing to go on with.
        """
        if not session.events or await self._store.session(_id(session)).status() == "idle":
            raise NotPaused(f"session {_id(session)!r} has nothing to go on with")
        calls = {each.call.id: each for each in await self._journal(session).calls()}
        await self._require_decided(session, [*calls.values()], ("needs_approval",))
        parts = []
        for asked, call in open_confirmations(session).items():
            if call.id in calls:
                response = {"confirmed": calls[call.id].status != "skipped"}
                answer = types.FunctionResponse(id=asked, name=CONFIRMATION, response=response)
                parts.append(types.Part(function_response=answer))
        invocation: str | None = session.events[-1].invocation_id
        latest = {each.id for each in session.events if each.invocation_id == invocation}
        if calls and not parts and latest.isdisjoint(each.scope for each in calls.values()):
            invocation, parts = None, [types.Part(text="[There is news of earlier calls.]")]
        return {
            "user_id": session.user_id,
            "session_id": session.id,
            "invocation_id": invocation,
            "new_message": types.Content(role="user", parts=parts) if parts else None,
        }

    def _journal(self, session: Session) -> ToolJournal:
        return ToolJournal(self._store.session(_id(session)), "ADK")

    async def _require_decided(
        self, session: Session, calls: list[JournalCall], also: tuple[str, ...] = ()
    ) -> None:
        waits = (*also, "unknown") if self._if_unknown == "pause" else also
        if any(each.status in waits for each in calls):
            pending = await self._store.pending()
            raise RunPaused(_id(session), [each for each in pending if each.session_id == _id(session)])

    async def _hold(self, invocation: InvocationContext) -> _Turn:
        id = _id(invocation.session)
        if (turn := self._turns.get(id)) is None or turn.invocation is not invocation:
            if invocation._parent_invocation_id and (running := _RUNNING.get()):
                turn = _Turn(running[0].journal, invocation, running[1].key)
            else:
                turn = _Turn(self._journal(invocation.session), invocation)
                await _enter(turn)
            self._turns[id] = turn
            spawn(partial(self._end_if_cancelled, turn))
        return turn

    async def _end_if_cancelled(self, turn: _Turn) -> None:
        """ADK calls no hook when its task is cancelled, as by a timeout or a client that has gone."""
        while self._turns.get(_id(turn.invocation.session)) is turn:
            is_over = turn.invocation.is_aborted or (turn.opener and turn.opener.done())
            await anyio.sleep(_WATCH_SECONDS)  # Also the time that ADK gets to end the turn in its own way.
            if is_over:
                with contextlib.suppress(AgentStateError):
                    await self._end(turn.invocation, asyncio.CancelledError())

    async def on_user_message_callback(
        self, *, invocation_context: InvocationContext, user_message: types.Content
    ) -> types.Content | None:
        """Add to a new `user_message` how the open calls of the `invocation_context` stand, which ADK would hide."""
        turn, parts = await self._hold(invocation_context), user_message.parts or []
        if turn.caller or any(part.function_response for part in parts):
            return None
        session, calls, lines, state = invocation_context.session, await turn.journal.calls(), [], Json()
        over = _over(calls, session)
        for each in calls:
            if each.key not in over or each.status == "unknown":
                if each.status == "unknown" and self._if_unknown == "report":
                    await turn.journal.finish(each, INTERRUPTED, is_error=True)
                without_result = INTERRUPTED if each.status == "unknown" else "Not run."
                outcome = each.result.text if each.result else without_result
                lines.append(f"{each.call.name}({dumps(each.call.arguments).decode()}): {outcome}")
                state |= each.data["actions"].get("state_delta", {}) if each.data else {}
                turn.told.add(each.key)
        if state:
            actions = EventActions(state_delta=state)
            event = Event(author="user", invocation_id=invocation_context.invocation_id, actions=actions)
            await invocation_context.session_service.append_event(session, event)
        note = types.Part(text="\n".join(["[The calls of the last turn, which was cut short:]", *lines]))
        return user_message.model_copy(update={"parts": [*parts, note]}) if lines else None

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """Take the session of the `invocation_context`. Pausing later would cancel a call's siblings."""
        turn = await self._hold(invocation_context)
        turn.opener = None
        if not turn.caller:
            calls = [each for each in await turn.journal.calls() if each.key not in turn.told]
            await self._require_decided(invocation_context.session, calls)

    async def on_event_callback(self, *, invocation_context: InvocationContext, event: Event) -> None:
        """Record the confirmations that an `event` of the `invocation_context` asks for."""
        session = invocation_context.session
        # Nobody can confirm an AgentTool's call.
        if event.partial or invocation_context._parent_invocation_id:
            return
        for call in filter(None, map(to_confirm, event.get_function_calls())):
            await self._journal(session).request([call], scope_of(session, call.id))

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """Let go of the session of the `invocation_context`."""
        await self._end(invocation_context, None)

    async def on_run_error_callback(self, *, invocation_context: InvocationContext, error: Exception) -> None:
        """Leave the session of the `invocation_context` paused by the `error`."""
        await self._end(invocation_context, error)

    async def _end(self, invocation: InvocationContext, error: BaseException | None) -> None:
        turn = self._turns.get(id := _id(invocation.session))
        if turn is None or turn.invocation is not invocation:
            return
        del self._turns[id]
        try:
            for started in turn.started.values():
                await turn.journal.release(started)
            if not turn.caller and (keys := _over(await turn.journal.calls(), invocation.session, turn.told)):
                await turn.journal.collect(keys)
        finally:
            cause = error and (error.__cause__ if isinstance(error.__cause__, RunPaused) else error)
            if isinstance(cause, StaleSessionError):  # Another process has had the turn.
                cause = None
            await turn.stack.__aexit__(type(cause) if cause else None, cause, None)

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: Json, tool_context: ToolContext
    ) -> Json | None:
        """Record the intent to call a `tool` with `tool_args`, or give its stored result and `tool_context`."""
        session, confirmation = tool_context.session, tool_context.tool_confirmation
        turn = self._turns.get(_id(session))
        if turn is None or (
            confirmation is None and await tool.check_require_confirmation(tool_args, tool_context)
        ):
            return None  # ADK is about to ask, with a response that is no outcome.
        call = ToolCall(tool_context.function_call_id or "", tool.name, as_json(tool_args))
        scope = turn.caller or scope_of(session, call.id)
        if turn.caller:
            turn.made[name := digest(call.name, call.arguments)[:8]] += 1
            call.id = f"{name}-{turn.made[name]}"
        if confirmation and not confirmation.confirmed:
            [found] = await turn.journal.request([call], scope)
            found = await turn.journal.finish(found, "This tool call is rejected.", is_error=True)
        else:
            found = await turn.journal.start(
                call, scope, if_unknown=self._if_unknown, approved=bool(confirmation)
            )
        if found.result:
            return _replayed(found, tool_context)
        if found.edited:
            tool_args.clear()
            tool_args.update(found.call.arguments)
        turn.started[id(tool_context)] = found
        _RUNNING.set((turn, found))
        return None

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: Json, tool_context: ToolContext, result: Any
    ) -> Json | None:
        """Record the `result` of a `tool` for `tool_args`, and what it did to its `tool_context`."""
        turn, actions = self._turns.get(_id(tool_context.session)), tool_context.actions
        if turn is None or (started := turn.started.pop(id(tool_context), None)) is None:
            return None
        _RUNNING.set(None)
        if actions.requested_tool_confirmations or actions.requested_auth_configs:  # It will run again.
            await turn.journal.release(started, had_effect=False)
            return None
        kept = actions.model_copy(update={"state_delta": lasting(actions.state_delta)})
        data = {"response": as_json(result), "actions": kept.model_dump(mode="json", exclude_defaults=True)}
        ended = await turn.journal.finish(started, data["response"], data=data)
        return _replayed(ended, tool_context) if ended.edited else None

    async def on_tool_error_callback(
        self, *, tool: BaseTool, tool_args: Json, tool_context: ToolContext, error: BaseException
    ) -> None:
        """Record the `error` of a `tool` for `tool_args` and `tool_context`. If it was cancelled, nobody knows."""
        turn = self._turns.get(_id(tool_context.session))
        if turn and (started := turn.started.pop(id(tool_context), None)):
            if isinstance(error, Exception):
                await turn.journal.finish(started, f"{type(error).__name__}: {error}", is_error=True)
            else:
                await turn.journal.release(started)


async def _enter(turn: _Turn) -> None:
    """Take the session. A caller who broke out of the last turn's events has left it for the event loop to close."""
    deadline = anyio.current_time() + _CLOSING_SECONDS
    while True:
        try:
            return await turn.stack.enter_async_context(turn.journal.turn())
        except SessionBusy:
            if anyio.current_time() > deadline:
                raise
            await anyio.sleep(0.02)


def _id(session: Session) -> str:
    return store_id(session.app_name, session.user_id, session.id)


def _over(calls: list[JournalCall], session: Session, told: Collection[str] = ()) -> list[str]:
    """The keys of the calls that have been answered or `told` of, and of those that their agents made."""
    answered, keys = answered_calls(session) if calls else set(), list[str]()
    for each in calls:
        if each.key in told or (each.scope, each.call.id) in answered or each.scope in keys:
            keys.append(each.key)
    return keys


def _replayed(call: JournalCall, context: ToolContext) -> Json:
    assert call.result
    if call.data:
        actions = EventActions.model_validate(call.data["actions"])
        context.state.update(actions.state_delta)
        for name in actions.model_fields_set - {"state_delta"}:
            setattr(context.actions, name, getattr(actions, name))
    if not call.data or call.edited:  # Then the text has what the model must be told.
        return {"error" if call.result.is_error else "result": call.result.text}
    response = call.data["response"]
    return response if isinstance(response, dict) else {"result": response}
