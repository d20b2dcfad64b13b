"""A wrapper that puts a tool's intent and outcome on disk."""

import contextlib
import copy
import inspect
import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, Literal

from agents import FunctionTool, ToolOutputFileContent, ToolOutputImage, ToolOutputText
from agents.tool_context import ToolContext

from agentstate import InvalidValue
from agentstate.integrations.openai_agents._effects import ToolEffect
from agentstate.integrations.openai_agents._session import AgentStateSession

_UNKNOWN = (
    "This call was not run. An earlier one with the same arguments was interrupted, and whether it took "
    "effect is unknown. Do not repeat it; tell the user that somebody has to check."
)
_key: ContextVar[str] = ContextVar("agentstate_idempotency_key")


def idempotency_key() -> str:
    """Inside a recorded tool: a key for this effect, which is the same on a retry."""
    if (key := _key.get(None)) is None:
        raise InvalidValue("idempotency_key() works only inside a tool that is wrapped in recorded()")
    return key


def recorded(
    tool: FunctionTool,
    session: AgentStateSession | Callable[[ToolContext[Any]], AgentStateSession],
    *,
    if_unknown: Literal["report", "retry"] = "report",
) -> FunctionTool:
    """A copy of a tool that does not run again for a call whose output the history never got.

    `session` is the one given to the runner, or a function that finds it from the call's context.
    `if_unknown` is for a use that was cut off: "report" that to the model, or "retry" under the same key.
    """
    if not isinstance(tool, FunctionTool):
        raise InvalidValue(f"tool must be a FunctionTool, as @function_tool makes it, not {tool!r:.100}")
    if if_unknown not in ("report", "retry"):
        raise InvalidValue(f'if_unknown must be "report" or "retry", not {if_unknown!r:.100}')

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        owner = session(context) if callable(session) else session
        new = ToolEffect(tool.qualified_name, _canonical(arguments), context.tool_call_id, owner._step)

        def begin(effects: list[ToolEffect]) -> ToolEffect | None:
            if (earlier := _earlier(effects, new)) is None:
                effects.append(new)
                return new
            if not earlier.finished and if_unknown == "report":
                return None
            earlier.call_id, earlier.step = new.call_id, new.step
            return earlier

        if (effect := await owner._change_effects(begin, starts=True)) is None:
            return _UNKNOWN
        if effect.finished:
            return effect.output
        token = _key.set(effect.key)
        try:
            output = await tool.on_invoke_tool(context, arguments)
        finally:
            _key.reset(token)

        def finish(effects: list[ToolEffect]) -> None:
            for each in effects:
                if each.key == effect.key:
                    each.finished, each.output = True, _storable(output)

        await owner._change_effects(finish)
        return output

    wrapped = copy.copy(tool)
    wrapped.on_invoke_tool = invoke
    if callable(tool.needs_approval):
        wrapped.needs_approval = _failing_closed(tool, tool.needs_approval)
    return wrapped


def _failing_closed(tool: FunctionTool, policy: Callable[..., Any]) -> Callable[..., Awaitable[bool]]:
    """The SDK asks for approval if validation changes what a policy would see, but only of its own invokers."""

    async def needs_approval(context: object, arguments: dict[str, Any], call_id: str) -> bool:
        prepare = getattr(tool.on_invoke_tool, "prepare_arguments", None)
        if prepare and (prepared := prepare(json.dumps(arguments), tool.name)) and not prepared.unchanged:
            return True
        answer = policy(context, arguments, call_id)
        return bool(await answer if inspect.isawaitable(answer) else answer)

    return needs_approval


def _earlier(effects: list[ToolEffect], new: ToolEffect) -> ToolEffect | None:
    """The effect that a call repeats. Two equal calls in one reply of the model are two effects."""
    same = [each for each in effects if (each.tool, each.arguments) == (new.tool, new.arguments)]
    earlier = [each for each in same if each.step != new.step]
    return min(earlier, key=lambda each: each.call_id != new.call_id, default=None)


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments or "{}"), sort_keys=True, ensure_ascii=False)
    except (ValueError, RecursionError):
        return arguments


def _storable(output: object) -> object:
    """A JSON value that the SDK shows the model as it would `output`."""
    kinds = (ToolOutputText, ToolOutputImage, ToolOutputFileContent)
    parts: Any = output if isinstance(output, list | tuple) else [output]
    if parts and all(isinstance(part, kinds) for part in parts):
        return [part.model_dump(mode="json", exclude_none=True) for part in parts]
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if (plain := json.loads(json.dumps(output, allow_nan=False))) == output:
            return plain
    return str(output)
