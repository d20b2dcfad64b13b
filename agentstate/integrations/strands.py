"""A session manager for Strands Agents, which also records the tools."""

import contextlib
import contextvars
import math
import uuid
from collections import Counter
from collections.abc import AsyncGenerator
from copy import deepcopy
from dataclasses import replace as with_fields
from functools import partial
from typing import Any

from msgspec.structs import replace

from agentstate._io import portal
from agentstate.context.turns import INTERRUPTED
from agentstate.errors import InvalidValue, NotPaused, RunPaused, SequenceConflict, Unsupported
from agentstate.formats import bedrock
from agentstate.formats._content import as_json, with_bytes
from agentstate.integrations import checked_store, requires
from agentstate.log import views
from agentstate.records.base import OWN_PREFIX
from agentstate.records.entries import Message, State
from agentstate.records.parts import ToolCall, ToolResult, UnknownPart
from agentstate.records.runs import ToolStep
from agentstate.runs.calls import IfUnknown, Policy
from agentstate.runs.tool_journal import JournalCall, ToolJournal
from agentstate.stores import SessionStore

with requires("strands"):
    from strands import Agent, hooks
    from strands.interrupt import Interrupt, InterruptException
    from strands.middleware import ExecuteToolContext, ExecuteToolStage, ToolResultEvent
    from strands.session import SessionManager
    from strands.types import Snapshot

__all__ = ["AgentStateSessionManager", "idempotency_key"]

_STATE = f"{OWN_PREFIX}strands"
_FIELDS: Any = ["state", "conversation_manager_state", "interrupt_state", "model_state"]
_UNKNOWN = "agentstate_unknown_outcome"  # The name of the interrupt for a call that waits to be settled.
_KEY = contextvars.ContextVar[str | None]("agentstate.strands.key", default=None)


def idempotency_key() -> str:
    """The running tool call's key, which is the same on each retry.

    Raises:
        InvalidValue: No tool of an agent with an `AgentStateSessionManager` is running.
    """
    if (key := _KEY.get()) is None:
        raise InvalidValue("idempotency_key() is for the tools of an agent with an AgentStateSessionManager")
    return key


class AgentStateSessionManager(SessionManager):
    """Keeps one agent's messages, state and interrupts, and records its tool calls so that none runs twice.

    An invocation raises `SessionBusy` while another is live, and `SequenceConflict` if another has added messages
    since this agent was made.

    Args:
        store: Where the session is.
        session_id: The session's id. Also an attribute.
        if_unknown: As for `Run.call_tool`. With "pause", the agent stops with an interrupt.
    """

    def __init__(self, store: SessionStore, session_id: str, *, if_unknown: IfUnknown = "pause") -> None:
        Policy.of(False, None, if_unknown)
        self.session_id = session_id
        self._store, self._if_unknown = checked_store(store), if_unknown
        self._session = store.session(session_id)
        self._journal = ToolJournal(self._session, "Strands")
        self._agent: Any = None
        self._stored: dict[str, Any] = {}  # Each message as the log has it, by its tracking id, in order.
        self._saved: Any = None
        self._redacted: dict[str, Any] = {}
        self._attempts: Counter[str] = Counter()
        self._asked: set[str] = set()  # The interrupts that were known when the invocation began.
        self._repair: Any = (
            None  # The results that Strands made up for a cut turn, before the session was held.
        )
        self._is_direct = False  # The application is adding the messages of a call that it made itself.
        self._turn: contextlib.AsyncExitStack | None = None

    def register_hooks(self, registry: hooks.HookRegistry, **kwargs: Any) -> None:
        """Strands calls this with the agent's `registry`. `kwargs` are ignored."""
        registry.add_callback(hooks.AgentInitializedEvent, lambda event: self.initialize(event.agent))
        # Last, since Strands would not call `_end` if a later hook raised.
        registry.add_callback(hooks.BeforeInvocationEvent, self._begin, order=math.inf)
        registry.add_callback(hooks.MessageAddedEvent, self._on_message)
        registry.add_callback(hooks.AfterInvocationEvent, self._end)
        registry.add_callback(hooks.MultiAgentInitializedEvent, self._refuse)

    def _refuse(self, event: object = None) -> None:
        raise Unsupported(
            "an AgentStateSessionManager serves one Agent: give each its own, with its own session id"
        )

    def initialize(self, agent: Agent, **kwargs: Any) -> None:
        """Strands calls this to give a new `agent` what the session holds. `kwargs` are ignored."""
        if self._agent is not None:
            self._refuse()
        self._agent = agent
        agent.add_middleware(ExecuteToolStage, self._call_tool)
        portal.call(self._restore)

    def append_message(self, message: Any, agent: Agent, **kwargs: Any) -> None:
        """Store a `message` that was added to the `agent`. `kwargs` are ignored."""
        portal.call(partial(self._append, message))

    def sync_agent(self, agent: Agent, **kwargs: Any) -> None:
        """Store the `agent`'s state and window, if they have changed. `kwargs` are ignored."""
        portal.call(self._sync)

    def redact_latest_message(self, redact_message: Any, agent: Agent, **kwargs: Any) -> None:
        """Put `redact_message` in the `agent`'s window, and in the log once the turn ends. `kwargs` are ignored."""
        self._redacted[redact_message["tracking_id"]] = redact_message
        self.sync_agent(agent)

    def resume_input(self, approved: Any = True, rejected: Any = False) -> Any:
        """What to call the agent with, to go on after a kill or with the decisions in the store.

        Args:
            approved: The response that your interrupts take for yes.
            rejected: The one for no.

        Raises:
            RunPaused: A call still waits for its approval.
            NotPaused: There is nothing to go on with.
            InvalidValue: An interrupt belongs to no tool call, so only you can answer it.
        """
        if not (state := self._interrupts())["activated"]:
            if portal.call(self._session.status) == "idle":
                raise NotPaused(f"session {self.session_id!r} has nothing to go on with")
            return None
        calls = {each.call.id: each for each in portal.call(self._journal.calls)}
        if any(each.status == "needs_approval" for each in calls.values()):
            pending = portal.call(self._store.pending)
            raise RunPaused(self.session_id, [each for each in pending if each.session_id == self.session_id])
        responses = []
        for id, interrupt in state["interrupts"].items():
            if interrupt["response"] is None:
                if (call := self._call_of(id)) is None:
                    raise InvalidValue(
                        f"the interrupt {interrupt['name']!r} is no tool call's: answer it yourself"
                    )
                is_allowed = call.id in calls and calls[call.id].status != "skipped"
                responses.append({"interruptId": id, "response": approved if is_allowed else rejected})
        return [{"interruptResponse": each} for each in responses]

    def _interrupts(self) -> Any:
        return self._agent.take_snapshot(include=["interrupt_state"]).data["interrupt_state"]

    # The history

    async def _restore(self) -> None:
        entries = (await views.load_live(self._store, self.session_id, [Message, f"state:{_STATE}"])).entries
        window: list[Any] = []
        for entry in entries:
            if isinstance(entry, State):
                self._saved, window = entry.data, []
            elif isinstance(entry, Message) and entry.role != "system":
                for message in bedrock.encode([entry]):
                    self._stored[message.setdefault("tracking_id", f"at-{entry.position}")] = message
                    window.append(message)
        if self._saved:
            window = [*self._unpacked(self._saved["window"]), *window]
            self._redacted = {
                each["tracking_id"]: each for each in self._unpacked(self._saved.get("redacted", []))
            }
        if self._stored:
            self._agent.messages[:] = deepcopy(window)
        elif first := [*map(self._entry, self._agent.messages)]:
            await self._session.append(*first)
        if self._saved:
            data = deepcopy(self._saved["data"])
            waiting = [
                id for id, each in data["interrupt_state"]["interrupts"].items() if each["response"] is None
            ]
            if waiting and all(map(self._call_of, waiting)) and not await self._journal.calls():
                del data["interrupt_state"]  # Their run was cancelled or abandoned, or this is a fork.
            self._agent.load_snapshot(Snapshot("agent", self._saved["version"], data, {}))

    def _packed(self) -> list[Any]:
        """The window: each stretch of stored messages as its first and last id, and any other message itself."""
        following = dict(zip(self._stored, [*self._stored][1:], strict=False))
        pieces: list[Any] = []
        for message in self._agent.messages:
            if self._stored.get(id := message.get("tracking_id")) != message:
                pieces.append(as_json(message))
            elif pieces and isinstance(pieces[-1], list) and following.get(pieces[-1][1]) == id:
                pieces[-1][1] = id
            else:
                pieces.append([id, id])
        return pieces

    def _unpacked(self, pieces: list[Any]) -> list[Any]:
        ids, window = [*self._stored], []
        for piece in pieces:
            if isinstance(piece, dict):
                window.append(with_bytes(deepcopy(piece), ("bytes", "redactedContent")))
            elif self._stored.keys() >= {*piece}:
                window += [self._stored[id] for id in ids[ids.index(piece[0]) : ids.index(piece[1]) + 1]]
        return window

    def _state(self, added: str | None = None) -> list[State]:
        """The entry for the agent's state and window, unless they differ from the last only by a message `added`."""
        snapshot = self._agent.take_snapshot(include=_FIELDS)
        now = {"version": snapshot.schema_version, "data": as_json(snapshot.data), "window": self._packed()}
        now |= {"redacted": as_json([*self._redacted.values()])} if self._redacted else {}
        before, self._saved = self._saved, now
        if before and added and before["window"] and isinstance(last := before["window"][-1], list):
            before = before | {"window": [*before["window"][:-1], [last[0], added]]}
        return [] if before == now else [State(now, _STATE)]

    async def _sync(self) -> None:
        if entries := self._state():
            await self._journal.collect([], *entries)

    async def _on_message(self, event: Any) -> None:
        if not (self._turn or self._is_direct) and _results(event.message):
            self._repair = event.message
            return
        self._is_direct = not self._turn and event.message["role"] == "assistant"
        await self._append(event.message)

    async def _append(self, message: Any) -> None:
        """Store a message, the state, and that the calls which it answers are over, in one commit."""
        calls = await self._journal.calls() if _results(message) else []
        calls = [each for each in calls if each.scope.startswith(self._scope())]
        closed = await self._journal._closed_calls() if message is self._repair else []
        known = {each.call.id: each for each in closed + calls if each.scope.startswith(self._scope())}
        for result in _results(message):
            if call := known.get(result["toolUseId"]):
                result.update(await self._outcome(call, is_repair=message is self._repair))
        entry = self._entry(message)
        await self._journal.collect([each.key for each in calls], entry, *self._state(message["tracking_id"]))

    def _entry(self, message: Any) -> Message:
        """The entry for a message, which counts as stored from now on."""
        id = message.setdefault("tracking_id", uuid.uuid4().hex)
        self._stored[id] = deepcopy(message)
        [entry] = bedrock.decode(message)
        if usage := message.get("metadata", {}).get("usage"):
            entry.usage = bedrock.decode({"output": {"message": message}, "usage": usage})[0].usage
        return entry

    async def _outcome(self, call: JournalCall, *, is_repair: bool) -> Any:
        """What the store knows better than Strands: a person's decision, or how a call before a kill ended."""
        if call.status == "unknown":
            if self._if_unknown == "report":
                await self._journal.finish(call, INTERRUPTED, is_error=True)
            return _result(ToolResult(call.call.id, INTERRUPTED, is_error=True))
        return _result(call.result) if call.result and (is_repair or not call.data) else {}

    async def _scrub(self) -> None:
        """Take what a guardrail redacted out of the log."""
        meta, entries = await self._store.load(self.session_id)
        for id, message in self._redacted.items():
            [new] = bedrock.decode(message)
            results = {each.call_id: each for each in new.tool_results}
            for at, entry in enumerate(entries):
                if isinstance(entry, Message) and any(
                    each.get("tracking_id") == id for each in bedrock.encode([entry])
                ):
                    entries[at] = replace(new, timestamp=entry.timestamp)
                elif isinstance(entry, ToolStep) and entry.result and entry.result.call_id in results:
                    entries[at] = replace(entry, result=results[entry.result.call_id])
            self._stored[id] = deepcopy(message)
        await self._store.save(self.session_id, meta, entries)
        await self._store._scrub([self.session_id], False)
        self._redacted.clear()

    # An invocation

    async def _begin(self, event: object) -> None:
        self._attempts.clear()
        self._asked = {*self._interrupts()["interrupts"]}
        async with contextlib.AsyncExitStack() as turn:
            await turn.enter_async_context(self._journal.turn())
            said = [each for each in await self._session.messages(last=1) if each.role != "system"]
            last = next(iter(bedrock.encode(said)), {}).get("tracking_id")
            if last in (None, next(reversed(self._stored), None)):
                if self._repair:
                    await self._append(self._repair)
                self._turn, self._repair = turn.pop_all(), None
                return
        conflict = SequenceConflict(self.session_id, 0, 0)
        conflict.args = (
            f"session {self.session_id!r} has changed since this agent read it: make a new Agent",
        )
        raise conflict

    async def _end(self, event: Any) -> None:
        turn, self._turn = self._turn, None
        if turn is None:
            return
        failure = RuntimeError("the invocation failed")
        with contextlib.suppress(RuntimeError) if event.result is None else contextlib.nullcontext():
            async with turn:
                for interrupt in getattr(event.result, "interrupts", None) or ():
                    if interrupt.name != _UNKNOWN and (call := self._call_of(interrupt.id)):
                        await self._request(call, is_new=interrupt.id not in self._asked)
                await self._sync()
                if event.result is None:  # The run is left paused. Strands raises the real error.
                    raise failure
        if self._redacted:
            await self._scrub()

    async def _request(self, call: ToolCall, *, is_new: bool) -> None:
        tool = self._agent.tool_registry.registry.get(call.name)
        is_agent = tool and tool.tool_type == "agent"  # It goes on where it stopped, whatever its arguments.
        await self._journal.request([call], self._scope(), editable=not is_agent, again=is_new)

    def _reply(self) -> Any:
        return next(
            (each for each in reversed(self._agent.messages) if each["role"] == "assistant"), {"content": []}
        )

    def _scope(self) -> str:
        return str(self._reply().get("tracking_id"))

    def _call_of(self, interrupt_id: str) -> ToolCall | None:
        uses = (block["toolUse"] for block in self._reply()["content"] if "toolUse" in block)
        return next((_call(use) for use in uses if f":{use['toolUseId']}:" in interrupt_id), None)

    async def _call_tool(self, context: ExecuteToolContext, run: Any) -> AsyncGenerator[Any, None]:
        if not self._turn:  # The application is calling the tool itself.
            async for event in run(context):
                yield event
            return
        call = _call(context.tool_use)
        # A hook may ask for a retry, under the same id.
        attempt, self._attempts[call.id] = self._attempts[call.id], self._attempts[call.id] + 1
        interrupts = self._interrupts()["interrupts"]
        was_let_through = any(
            f":{call.id}:" in id and each["name"] != _UNKNOWN for id, each in interrupts.items()
        )
        try:
            started = await self._journal.start(
                call, self._scope() + "+" * attempt, if_unknown=self._if_unknown, approved=was_let_through
            )
        except RunPaused as pause:
            raise InterruptException(Interrupt(f"agentstate:{call.id}:", _UNKNOWN, str(pause))) from None
        if started.result:
            yield ToolResultEvent(_result(started.result))
            return
        if started.edited:
            context = with_fields(context, tool_use={**context.tool_use, "input": started.call.arguments})
        before, has_ended, is_interrupted = _KEY.get(), False, False
        _KEY.set(started.key)
        try:
            async for event in run(context):
                is_interrupted = "tool_interrupt_event" in event
                if isinstance(event, ToolResultEvent) and not has_ended:
                    [result] = bedrock.decode(
                        {"role": "user", "content": [{"toolResult": event.tool_result}]}
                    )[0].tool_results
                    parts = [part for part in result.parts if not isinstance(part, UnknownPart)]
                    if as_json(self._agent.state.get()) != self._saved["data"]["state"]:
                        await self._sync()
                    ended = await self._journal.finish(
                        started, parts or "", is_error=result.is_error, data=True
                    )
                    has_ended = True
                    event = (
                        ToolResultEvent(_result(ended.result)) if started.edited and ended.result else event
                    )
                yield event
        except InterruptException:
            is_interrupted = True
            raise
        finally:
            _KEY.set(before)
            if not has_ended:  # A tool that interrupts is run again from its start.
                await self._journal.release(started, had_effect=not is_interrupted)


def _results(message: Any) -> list[Any]:
    return [block["toolResult"] for block in message["content"] if "toolResult" in block]


def _call(use: Any) -> ToolCall:
    arguments = use.get("input")
    return ToolCall(use["toolUseId"], use["name"], arguments if isinstance(arguments, dict) else {})


def _result(result: ToolResult) -> Any:
    [message] = bedrock.encode([Message("tool", [result])])
    return {"status": "success"} | message["content"][0]["toolResult"]
