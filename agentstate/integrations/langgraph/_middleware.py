"""The middleware: the blocking and the async front of the tool journal and of the model's history."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt.tool_node import ToolCallRequest

from agentstate import IfUnknown, InvalidValue, SessionStore, SummarizingCompactor, ToolJournal
from agentstate.integrations import checked_store
from agentstate.integrations.langgraph import _history
from agentstate.integrations.langgraph._approvals import FRAMEWORK, blocking, delays
from agentstate.integrations.langgraph._saver import AgentStateSaver
from agentstate.integrations.langgraph._thread import config_of
from agentstate.integrations.langgraph._tools import CHECKPOINTER, DURABILITY, Execution, namespace_of
from agentstate.records.base import brief
from agentstate.runs.calls import Policy

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
else:
    try:
        from langchain.agents.middleware import AgentMiddleware
    except ImportError:  # A ToolNode needs only LangGraph.
        AgentMiddleware = object

_CACHED_JOURNALS = 128
_CACHED_VIEWS = 16
_SUBGRAPH_GRACE = 2

Tools = Collection[str] | Callable[[str, dict[str, Any]], bool]


class AgentStateMiddleware(AgentMiddleware):
    """Records each tool call, so that none runs twice, and gives the model a valid history.

    Put it in the `middleware` of `create_agent`, or give a `ToolNode` its `wrap_tool_call` and `awrap_tool_call`.
    A call that has to wait interrupts the graph. The graph needs a checkpointer, and the config a thread.

    Args:
        store: Where the calls are recorded, in the session with the thread's id. Use the saver's store.
        if_unknown: For a call that was cut off: "pause" until it is settled, "retry" it, or "report" to the model.
        compactor: Keeps what the model is given within a budget.
        needs_approval: The names of the tools that wait for `approve`, or a test of a call's name and arguments.
        needs_answer: Likewise, the tools whose own `interrupt()` waits for `answer`, not for `approve`.
        approved_value: What a tool's own `interrupt()` returns after `approve`.

    Raises:
        InvalidValue: An argument has the wrong type or value.
    """

    def __init__(
        self,
        store: SessionStore,
        *,
        if_unknown: IfUnknown = "pause",
        compactor: SummarizingCompactor | None = None,
        needs_approval: Tools = (),
        needs_answer: Tools = (),
        approved_value: Any = True,
    ) -> None:
        Policy.of(False, None, if_unknown)
        if not isinstance(compactor, SummarizingCompactor | None):
            raise InvalidValue(f"compactor must be a SummarizingCompactor, not {brief(compactor)}")
        self._store, self._if_unknown, self._compactor = checked_store(store), if_unknown, compactor
        self._needs_approval = _test(needs_approval, "needs_approval")
        self._needs_answer = _test(needs_answer, "needs_answer")
        self._approved_value = approved_value
        self._journal = functools.lru_cache(_CACHED_JOURNALS)(
            lambda id: ToolJournal(store.session(id), FRAMEWORK)
        )
        self._views = functools.lru_cache(_CACHED_VIEWS)(lambda id, namespace: list[_history.GrowingView]())
        self._under_way: dict[asyncio.Event, Any] = {}

    def _execution(self, request: ToolCallRequest) -> Execution:
        task, call = request.runtime.config["configurable"], request.tool_call
        saver = task.get(CHECKPOINTER)
        if task.get("thread_id") is None or not isinstance(saver, BaseCheckpointSaver):
            raise InvalidValue(
                "AgentStateMiddleware needs a graph with a checkpointer, and a config with a thread_id"
            )
        return Execution(
            request,
            self._journal(str(task["thread_id"])),
            saver.serde,
            self._if_unknown,
            self._needs_approval(call["name"], call["args"]),
            self._needs_answer(call["name"], call["args"]),
            self._approved_value,
            collects=not isinstance(saver, AgentStateSaver),  # Which does so at its next checkpoint.
        )

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        """Run a call at most once, and return its `ToolMessage` or `Command`.

        Args:
            request: The call.
            handler: Runs the tool.

        Raises:
            GraphInterrupt: The call waits for a person.
            InvalidValue: The graph has no checkpointer, or the config no thread.
        """
        execution, task = self._execution(request), request.runtime.config["configurable"]
        saver = task[CHECKPOINTER]
        holds = saver._holds if isinstance(saver, AgentStateSaver) else saver.get_tuple
        for config, waits in _checkpoints(task):
            while not holds(config) and (delay := next(waits, None)):
                time.sleep(delay)
        if (output := blocking(execution.begin)) is not None:
            return output
        try:
            with execution.running() as approved:
                output = handler(approved)
        except BaseException as error:
            if refusal := blocking(execution.fail, error):
                return refusal
            raise
        return blocking(execution.end, output)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        """See `wrap_tool_call`."""
        execution, task = self._execution(request), request.runtime.config["configurable"]
        self._under_way[ended := asyncio.Event()] = place = task["checkpoint_ns"], asyncio.get_running_loop()
        try:
            try:
                return await self._arun(execution, task, handler)
            finally:
                del self._under_way[ended]
                ended.set()
        except GraphInterrupt:  # A ToolNode would return at once, and leave its other calls to be cut off.
            for other in [each for each, where in self._under_way.copy().items() if where == place]:
                await other.wait()
            raise

    async def _arun(
        self,
        execution: Execution,
        task: Mapping[str, Any],
        handler: Callable[[ToolCallRequest], Awaitable[Any]],
    ) -> Any:
        saver = task[CHECKPOINTER]
        holds = saver._aholds if isinstance(saver, AgentStateSaver) else saver.aget_tuple
        for config, waits in _checkpoints(task):
            while not await holds(config) and (delay := next(waits, None)):
                await asyncio.sleep(delay)
        if (output := await execution.begin()) is not None:
            return output
        try:
            with execution.running() as approved:
                output = await handler(approved)
        except BaseException as error:
            if refusal := await execution.fail(error):
                return refusal
            raise
        return await execution.end(output)

    def history(self, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
        """What to give the model, in a node of your own: each call has a result, and the compactor is applied.

        Args:
            messages: The messages in the graph's state.

        Raises:
            BudgetTooSmall: The compactor cannot fit them into its budget.
            InvalidValue: The caller is not a node of a graph.
        """
        return blocking(self._history, messages, _task())

    async def ahistory(self, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
        """See `history`."""
        return await self._history(messages, _task())

    async def _history(self, messages: Sequence[BaseMessage], task: Mapping[str, Any]) -> list[BaseMessage]:
        id = None if task.get("thread_id") is None else str(task["thread_id"])
        serde: SerializerProtocol = getattr(task.get(CHECKPOINTER), "serde", None) or JsonPlusSerializer()
        journal, namespace = None if id is None else self._journal(id), namespace_of(task)
        valid = await _history.answered([*messages], journal, namespace, serde, self._if_unknown)
        if self._compactor is None:
            return valid
        idle = self._views(id, namespace)  # A view has one user at a time, and is dropped after an error.
        try:
            view = idle.pop()
        except IndexError:
            view = _history.GrowingView()

        async def check() -> None:
            if isinstance(saver := task.get(CHECKPOINTER), AgentStateSaver):
                await saver._aholds({"configurable": {"thread_id": id}})  # Raises if the thread was deleted.

        history = await _history.compacted(valid, self._compactor, view, self._store, id, namespace, check)
        idle[:] = [view]
        return history

    def wrap_model_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        """Call the model with the `history` of its messages, and return the response.

        Args:
            request: LangChain's `ModelRequest`.
            handler: Calls the model.
        """
        return handler(request.override(messages=self.history(request.messages)))

    async def awrap_model_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        """See `wrap_model_call`."""
        return await handler(request.override(messages=await self.ahistory(request.messages)))


def _test(tools: Tools, name: str) -> Callable[[str, dict[str, Any]], bool]:
    if callable(tools):
        return tools
    is_list = isinstance(tools, Collection) and not isinstance(tools, str)
    if not is_list or not all(isinstance(each, str) for each in tools):
        raise InvalidValue(f"{name} must be a list of tool names or a function, not {brief(tools)}")
    return lambda tool, arguments: tool in tools


def _task() -> Mapping[str, Any]:
    try:
        return get_config().get("configurable", {})
    except RuntimeError as error:
        raise InvalidValue("history() works only in a node of a running graph") from error


def _checkpoints(task: Mapping[str, Any]) -> Iterator[tuple[Any, Iterator[float]]]:
    """The checkpoints to wait for before a tool starts, the root graph's first, and the pauses between looks.

    By default LangGraph stores them in the background. If a kill lost one, the model would make its call anew.
    """
    if task.get(DURABILITY, "async") == "async":
        for namespace, id in task.get("checkpoint_map", {}).items():
            waits = delays(id)
            yield config_of(task["thread_id"], namespace, id), _briefly(waits) if namespace else waits
    elif isinstance(task[CHECKPOINTER], AgentStateSaver):  # One look, which raises if the thread was deleted.
        yield {"configurable": {"thread_id": task["thread_id"]}}, iter(())


def _briefly(waits: Iterator[float]) -> Iterator[float]:
    """A subgraph with `checkpointer=False` stores nothing, and its tasks cannot tell."""
    deadline = time.monotonic() + _SUBGRAPH_GRACE
    while time.monotonic() < deadline:
        yield next(waits)
