"""A turn through each framework, on its own store and on ours. A scripted model calls a tool, and then answers.

A framework is one generator in `FRAMEWORKS`: it stores the history, yields a function that runs a turn and returns
the answer, and cleans up. The answer is the number of messages that the model got, and the tool's result.
"""

import logging
import os
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from agentstate import SessionStore, SyncSessionStore
from benchmarks.comparison import Rival, beside
from benchmarks.entrants import Entrant
from benchmarks.measuring import disk_bytes, expect
from benchmarks.results import Race
from benchmarks.workloads import Sizes, texts

Turns = AsyncGenerator[Callable[[], Awaitable[str]], None]


class Setup(NamedTuple):
    """With no `store`, the framework's own is at `path`. With `journal`, ours also records the tool calls."""

    store: SessionStore | None
    journal: bool
    path: Path
    id: str
    history: list[tuple[str, str]]  # Roles and texts.
    read: Callable[[], Awaitable[str]]  # The tool.


async def _openai_agents(setup: Setup) -> Turns:
    from agents import Agent, Model, ModelResponse, RunConfig, Runner, SQLiteSession, Usage, function_tool
    from agents.testing import assistant_message, function_call

    from agentstate.integrations.openai_agents import AgentStateSession, recorded

    class Scripted(Model):  # The SDK's own copies each request, which would hide the store's share.
        async def get_response(
            self, system_instructions: Any, input: Any, *_: Any, **__: Any
        ) -> ModelResponse:
            if output := input[-1].get("output"):
                item = assistant_message(f"{len(input)} {output}", item_id=uuid.uuid4().hex)
            else:
                item = function_call("read", {}, call_id=uuid.uuid4().hex)
            return ModelResponse([item], Usage(), None)

        def stream_response(self, *_: Any, **__: Any) -> Any:
            raise NotImplementedError

    agent = Agent("bench", model=Scripted(), tools=[function_tool(setup.read)])
    session: Any = (
        AgentStateSession(setup.store, setup.id) if setup.store else SQLiteSession(setup.id, setup.path)
    )
    agent = recorded(agent, session) if setup.journal else agent

    async def turn() -> str:
        result = await Runner.run(agent, "Go", session=session, run_config=RunConfig(tracing_disabled=True))
        return str(result.final_output)

    with nullcontext() if setup.store else closing(session):
        await session.add_items([{"role": role, "content": text} for role, text in setup.history])
        yield turn


async def _langgraph(setup: Setup) -> Turns:
    os.environ["LANGSMITH_TRACING"] = "false"
    from langchain_core.messages import AIMessage
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    from agentstate.integrations.langgraph import AgentStateMiddleware, AgentStateSaver

    middleware = AgentStateMiddleware(setup.store) if setup.store and setup.journal else None

    async def scripted(state: MessagesState) -> dict[str, Any]:
        messages = await middleware.ahistory(state["messages"]) if middleware else state["messages"]
        if messages[-1].type == "tool":
            return {"messages": [AIMessage(f"{len(messages)} {messages[-1].content}")]}
        return {
            "messages": [AIMessage("", tool_calls=[{"name": "read", "args": {}, "id": uuid.uuid4().hex}])]
        }

    async def turn() -> str:
        return str((await graph.ainvoke({"messages": ["Go"]}, config))["messages"][-1].content)

    tools = ToolNode([setup.read], awrap_tool_call=middleware.awrap_tool_call if middleware else None)
    builder = StateGraph(MessagesState).add_node("model", scripted).add_node("tools", tools)
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge(
        "tools", "model"
    )
    config = {"configurable": {"thread_id": setup.id}}
    own = partial(AsyncSqliteSaver.from_conn_string, str(setup.path))
    async with nullcontext(AgentStateSaver(setup.store)) if setup.store else own() as saver:
        graph: Any = builder.compile(checkpointer=saver)
        await graph.aupdate_state(config, {"messages": setup.history}, as_node="model")
        yield turn


async def _pydantic_ai(setup: Setup) -> Turns:
    from pydantic_ai import Agent, ModelRequest, ModelResponse, TextPart, ToolCallPart, UsageLimits
    from pydantic_ai.conversation import Conversation
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai_harness.conversation_store import SqliteConversationStore

    from agentstate.integrations.pydantic_ai import AgentStateCapability, AgentStateConversations

    async def scripted(messages: list[Any], _: object) -> ModelResponse:
        if (last := messages[-1].parts[-1]).part_kind == "tool-return":
            return ModelResponse([TextPart(f"{len(messages)} {last.content}")])
        return ModelResponse([ToolCallPart("read", {})])

    async def turn() -> str:
        conversation = await store.load(setup.id)
        result = await agent.run(
            "Go", conversation=conversation, usage_limits=UsageLimits(request_limit=None)
        )
        if not setup.journal:  # The capability saves by itself.
            await store.save(result.conversation)
        return result.output

    store: Any = (
        AgentStateConversations(setup.store) if setup.store else SqliteConversationStore(database=setup.path)
    )
    capabilities = [AgentStateCapability(store)] if setup.journal else []
    agent = Agent(FunctionModel(scripted), tools=[setup.read], capabilities=capabilities)
    messages: list[Any] = [
        ModelRequest.user_text_prompt(text) if role == "user" else ModelResponse([TextPart(text)])
        for role, text in setup.history
    ]
    await store.save(Conversation(messages=messages, conversation_id=setup.id))
    yield turn


async def _adk(setup: Setup) -> Turns:
    from google.adk.agents import LlmAgent
    from google.adk.apps import App
    from google.adk.events import Event
    from google.adk.models import BaseLlm
    from google.adk.models.llm_response import LlmResponse
    from google.adk.runners import Runner
    from google.adk.sessions.sqlite_session_service import SqliteSessionService
    from google.genai.types import Content, Part

    from agentstate.integrations.adk import AgentStatePlugin, AgentStateSessionService

    class Scripted(BaseLlm):
        async def generate_content_async(self, llm_request: Any, stream: bool = False) -> Any:
            part = Part.from_function_call(name="read", args={})
            if answer := llm_request.contents[-1].parts[0].function_response:
                part = Part(text=f"{len(llm_request.contents)} {answer.response['result']}")
            yield LlmResponse(content=Content(role="model", parts=[part]))

    def said(role: str, text: str) -> Content:
        return Content(role="user" if role == "user" else "model", parts=[Part(text=text)])

    async def turn() -> str:
        run: Any = runner.run_async(user_id="u", session_id=setup.id, new_message=said("user", "Go"))
        return str([event async for event in run][-1].content.parts[0].text)

    # It warns that the scripted model reports no usage.
    logging.getLogger("google_adk").setLevel(logging.ERROR)
    service = AgentStateSessionService(setup.store) if setup.store else SqliteSessionService(str(setup.path))
    plugins: Any = [AgentStatePlugin(setup.store)] if setup.store and setup.journal else []
    agent = LlmAgent(name="assistant", model=Scripted(model="scripted"), tools=[setup.read])
    runner = Runner(app=App(name="bench", root_agent=agent, plugins=plugins), session_service=service)
    session = await service.create_session(app_name="bench", user_id="u", session_id=setup.id)
    for role, text in setup.history:
        await service.append_event(session, Event(author=role, content=said(role, text)))
    yield turn


async def _strands(setup: Setup) -> Turns:
    from strands import Agent, tool
    from strands.agent.conversation_manager import NullConversationManager
    from strands.models.model import Model
    from strands.session import SnapshotSessionManager
    from strands.storage import LocalFileStorage

    from agentstate.integrations.strands import AgentStateSessionManager

    class Scripted(Model):
        def get_config(self, *_: Any, **__: Any) -> Any:
            return {}

        update_config = structured_output = get_config

        async def stream(self, messages: Any, *_: Any, **__: Any) -> AsyncGenerator[Any, None]:
            result = messages[-1]["content"][0].get("toolResult")
            yield {"messageStart": {"role": "assistant"}}
            if result:
                yield {
                    "contentBlockDelta": {
                        "delta": {"text": f"{len(messages)} {result['content'][0]['text']}"}
                    }
                }
            else:
                yield {
                    "contentBlockStart": {
                        "start": {"toolUse": {"toolUseId": uuid.uuid4().hex, "name": "read"}}
                    }
                }
            yield {"contentBlockStop": {}}
            yield {"messageStop": {"stopReason": "end_turn" if result else "tool_use"}}

    class Synced(LocalFileStorage):  # Strands' own leaves a write to the page cache.
        async def write(self, key: str, data: bytes) -> None:
            await super().write(key, data)
            for path in (setup.path / key, (setup.path / key).parent):
                os.fsync(descriptor := os.open(path, os.O_RDONLY))
                os.close(descriptor)

    async def turn(history: Any = None) -> str:
        manager: Any = (
            AgentStateSessionManager(setup.store, setup.id)
            if setup.store
            else SnapshotSessionManager(setup.id, storage=Synced(str(setup.path)), save_latest_on="message")
        )
        quiet: Any = {"conversation_manager": NullConversationManager(), "callback_handler": None}
        agent = Agent(Scripted(), history, [tool(setup.read)], session_manager=manager, **quiet)
        return str(await agent.invoke_async("Go")).strip()

    first = [[{"role": role, "content": [{"text": text}]} for role, text in setup.history]]
    with SyncSessionStore(setup.store) if setup.store else nullcontext():  # An agent is made in sync code.
        yield lambda: turn(first.pop() if first else None)


class Framework(NamedTuple):
    """`scale` multiplies the history's length. `journals` says whether ours runs without the journal, and with it."""

    turns: Callable[[Setup], Turns]
    scale: int = 1
    journals: tuple[bool, ...] = (False, True)


FRAMEWORKS = {
    "OpenAI Agents SDK": Framework(_openai_agents),
    "LangGraph": Framework(_langgraph),
    "Pydantic AI": Framework(_pydantic_ai),
    "Google ADK": Framework(_adk, 2),
    "Strands": Framework(_strands, 2, (True,)),
}


async def races(
    stores: list[Entrant], folder: Path, sizes: Sizes, rounds: int, notes: list[str]
) -> list[Race]:
    """A round is a new store, one untimed turn, and a quarter of `steps` timed ones."""
    found = []
    for name, framework in FRAMEWORKS.items():
        try:
            found.append(await _race(name, framework, stores, folder, sizes, rounds))
        except ImportError as error:
            notes.append(f"{name} skipped: cannot import {error.name}; it is in the `bench` extra.")
    return found


async def _race(
    name: str, framework: Framework, stores: list[Entrant], folder: Path, sizes: Sizes, rounds: int
) -> Race:
    result, *said = texts(1 + sizes.step_messages // 2 * 2 * framework.scale, sizes.message_bytes)
    history = [("assistant" if number % 2 else "user", text) for number, text in enumerate(said)]
    count, disks = 1 + max(sizes.steps // 4, 1), {}

    async def read() -> str:
        """Read the file."""
        return result

    async def timed(who: str, entrant: Entrant | None, journal: bool, _round: int) -> list[float]:
        id, calls = uuid.uuid4().hex, []
        (place := (entrant.root if entrant else folder) / id).mkdir()
        async with (
            entrant.store(id) if entrant else nullcontext() as store,
            aclosing(framework.turns(Setup(store, journal, place / "own.db", id, history, read))) as turns,
        ):
            turn = await anext(turns)
            for number in range(count):
                start = time.perf_counter()
                answer = await turn()
                calls.append(time.perf_counter() - start)
                expected = f"{len(history) + 4 * number + 3} {result}"
                expect(answer.strip() == expected.strip(), "the whole history to the model")
        disks[who] = disk_bytes(place) / (sizes.message_bytes * (len(history) + 2 * count))
        return calls[1:]

    entrants = {
        each.name + (" with the journal" if journal else ""): (each, journal)
        for journal in framework.journals
        for each in stores
    }
    ours: dict[str, Rival] = {who: partial(timed, who, *each) for who, each in entrants.items()}
    title = f"a turn through {name} at {len(history):,} messages, over its own store"
    race = await beside(
        "frameworks", title, {"Its own": partial(timed, "Its own", None, False)}, ours, rounds
    )
    for who, figures in race.figures.items():
        figures.disk = disks[who] or None  # A server's files are not here.
    return race
