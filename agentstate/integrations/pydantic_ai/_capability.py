"""The capability that saves a run as it goes and runs each tool call at most once."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import anyio
from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import (
    AbstractCapability,
    ValidatedToolArgs,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.conversation_store import ConversationConflict
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.tools import ToolDefinition

from agentstate import IfUnknown, InvalidValue
from agentstate.integrations.pydantic_ai import _effects
from agentstate.integrations.pydantic_ai._conversations import AgentStateConversations
from agentstate.integrations.pydantic_ai._saving import RunSaver

_UNKNOWN = (
    "This call was interrupted, and it is not known whether it took effect. Check before you repeat it."
)


@dataclass
class AgentStateCapability(AbstractCapability[Any]):
    """Saves before each model request and tool call, and at the end, and records each call's intent and outcome.

    `scope` is the conversation's, or a function from the run's context to it. `if_unknown` decides on a call
    that has an intent but no outcome: raise `ToolOutcomeUnknown`, run it again, or tell the model.
    """

    conversations: AgentStateConversations
    _: KW_ONLY
    scope: str | Callable[[RunContext[Any]], str | None] | None = None
    if_unknown: IfUnknown = "pause"
    _saver: RunSaver = field(init=False, repr=False, compare=False)
    _journal: _effects.Journal = field(init=False, repr=False, compare=False)
    _lock: anyio.Lock = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.conversations, AgentStateConversations):
            given = type(self.conversations).__name__
            raise InvalidValue(f"conversations must be an AgentStateConversations, not a {given}")
        if self.if_unknown not in ("pause", "retry", "report"):
            raise InvalidValue(f'if_unknown must be "pause", "retry" or "report", not {self.if_unknown!r}')

    @classmethod
    def get_serialization_name(cls) -> None:
        """A store cannot be named in an agent's spec."""

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return replace(self)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        id, scope = ctx.conversation_id or "", self.scope(ctx) if callable(self.scope) else self.scope
        self._saver = RunSaver(self.conversations, id, scope)
        self._journal = _effects.Journal(self.conversations.store, id)
        self._lock = anyio.Lock()
        await self._saver.start(ctx.messages)
        result = await handler()
        await self._saver.finish(result)
        return result

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        async with self._lock:
            await self._saver.flush(ctx)
        return request_context

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        times = (
            each.timestamp.isoformat() for each in reversed(ctx.messages) if isinstance(each, ModelResponse)
        )
        step = {"response": next(times, ""), "call": call.tool_call_id, "tool": call.tool_name}
        async with self._lock:
            await self._saver.flush(ctx)
            earlier = await self._claim(ctx.conversation_id or "", step)
        if earlier is not None:
            return _effects.replay(earlier)
        try:
            result = await handler(args)
        except Exception as error:
            if outcome := _effects.raised(error):
                await self._finish(step, outcome)
            raise
        await self._finish(step, _effects.returned(result))
        return result

    async def _claim(self, id: str, call: _effects.Step) -> _effects.Step | None:
        """Put the intent on disk, or return the outcome that stands in for the call."""
        while True:
            stored = await self._journal.refresh()
            if stored.revision != self._saver.revision:
                raise ConversationConflict(id)
            others = {
                call_id: step
                for (response, call_id), step in self._journal.latest.items()
                if response == call["response"] and step["writer"] != self._journal.writer
            }
            # One unknown call stops its siblings too, or two runs could each start one and then cancel it.
            for step in others.values():
                if step["status"] == "started" and self.if_unknown == "pause":
                    raise _effects.ToolOutcomeUnknown(id, step["call"], step["tool"])
            status = others[call["call"]]["status"] if call["call"] in others else "open"
            if status == "started" and self.if_unknown == "report":
                return {"status": "failed", "message": _UNKNOWN}
            if status not in ("open", "started"):
                return others[call["call"]]
            if await self._journal.write(call, {"status": "started"}, stored.meta.sequence):
                return None

    async def _finish(self, call: _effects.Step, outcome: _effects.Step) -> None:
        with anyio.CancelScope(shield=True):
            async with self._lock:
                await self._journal.finish(call, outcome)
