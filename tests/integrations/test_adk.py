"""ADK's services, beside ADK's own where it has one."""

import random
import runpy
import uuid
from pathlib import Path

import anyio
import pytest
from google.adk.agents import LlmAgent
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.cli.service_registry import get_service_registry
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.tools import AgentTool, FunctionTool
from google.genai import types

from agentstate import MemorySessionStore, Message, NotPaused, ToolCall, connect
from agentstate.formats import anthropic
from agentstate.integrations.adk import AgentStateMemoryService, AgentStateSessionService, register_services
from tests.integrations.drivers.adk import SESSION, Scripted, runner_on, turn

pytestmark = [pytest.mark.anyio, pytest.mark.spread("store_location")]
ANN = {"app_name": "shop", "user_id": "ann", "session_id": "s"}


def said(text, **delta):
    content = types.Content(role="user", parts=[types.Part(text=text)]) if text else None
    return Event(author="user", invocation_id="i", content=content, actions=EventActions(state_delta=delta))


async def prompts(store):
    return [each.text for each in await store.session(SESSION).messages() if each.role == "user"]


async def test_events_and_each_scope_of_state_read_as_in_adks_own_service(store):
    ours, theirs, rng = AgentStateSessionService(store), InMemorySessionService(), random.Random(1)
    places = [ANN, ANN | {"session_id": "t"}, ANN | {"user_id": "b/ob"}, ANN | {"app_name": "bank"}]
    for place in places:
        for service in (ours, theirs):
            await service.create_session(**place, state={"own": 0})
    for number in range(20):
        key = rng.choice(["own", "app:rate", "user:name", "temp:draft"])
        event, place = said(rng.choice(["", f"line {number}"]), **{key: number}), rng.choice(places)
        for service in (ours, theirs):
            await service.append_event(await service.get_session(**place), event.model_copy(deep=True))
        asked = rng.choice(places) | {"config": GetSessionConfig(num_recent_events=rng.choice([None, 2]))}
        got, expected = await ours.get_session(**asked), await theirs.get_session(**asked)
        assert (got.state, got.events) == (expected.state, expected.events)
    listed = await ours.list_sessions(app_name="shop")
    assert {(each.user_id, each.id) for each in listed.sessions} == {
        ("ann", "s"),
        ("ann", "t"),
        ("b/ob", "s"),
    }


async def test_a_taken_stale_or_deleted_session_is_refused(store):
    service = AgentStateSessionService(store)
    first = await service.create_session(**ANN)
    with pytest.raises(AlreadyExistsError):
        await service.create_session(**ANN)
    second = await service.get_session(**ANN)
    await service.append_event(first, said("one"))
    with pytest.raises(StaleSessionError):
        await service.append_event(second, said("two"))
    assert [each.text for each in await store.session(SESSION).messages()] == ["one"]
    await service.delete_session(**ANN)
    with pytest.raises(SessionNotFoundError):
        await service.append_event(first, said("three"))


async def test_adks_rewind_hides_a_turn_from_the_model(store):
    seen = []

    def reply(history):
        seen.append([each.text for each in history if each.role == "user"])
        return Message.assistant("Noted.")

    runner, plugin = runner_on(store, reply, [])
    await turn(runner, plugin, "one")
    events = await turn(runner, plugin, "two")
    await runner.rewind_async(
        user_id="ann", session_id="s", rewind_before_invocation_id=events[0].invocation_id
    )
    [*_, third] = await turn(runner, plugin, "three")
    assert seen[-1] == await prompts(store) == ["one", "three"]

    # ADK needs the rewound events to go back into a turn that was itself rewound.
    await turn(runner, plugin, "four")
    await runner.rewind_async(user_id="ann", session_id="s", rewind_before_invocation_id=third.invocation_id)
    await runner.rewind_async(
        user_id="ann", session_id="s", rewind_before_invocation_id=events[0].invocation_id
    )
    await turn(runner, plugin, "five")
    assert seen[-1] == await prompts(store) == ["one", "five"]
    assert await store.session(SESSION).status() == "idle"
    kept = (await runner.session_service.get_session(**ANN)).events
    said = [each.content.parts[0].text for each in kept if each.author == "user" and each.content]
    assert said == ["one", "two", "three", "four", "five"]

    async with MemorySessionStore() as other:
        await AgentStateSessionService(other).copy_from(runner.session_service, "shop")
        assert await prompts(other) == ["one", "five"]
        assert (await AgentStateSessionService(other).get_session(**ANN)).events == kept


async def test_adks_compaction_stands_for_the_turns_that_it_covers(store):
    seen = []

    def reply(history):
        seen.append([each.text for each in history])
        return Message.assistant("Noted.")

    summarizer = LlmEventSummarizer(llm=Scripted(reply=lambda _: Message.assistant("They counted to two.")))
    config = EventsCompactionConfig(compaction_interval=2, overlap_size=0, summarizer=summarizer)
    for prompt in ("one", "two", "three"):  # Each in a new runner, as after a restart.
        await turn(*runner_on(store, reply, [], events_compaction_config=config), prompt)
    summary, prompt = seen[-1]
    assert "They counted to two." in summary
    assert prompt == "three"
    assert await prompts(store) == ["one", "two", "three"]


def calling(name, *arguments):
    """A model that makes some calls for each prompt, and then says that it is done."""
    calls = [ToolCall(uuid.uuid4().hex, name, each) for each in arguments]
    return lambda history: Message.assistant(*(["Done"] if history[-1].tool_results else calls))


def refund(amount: int):
    return f"Refunded {amount}."


async def test_a_confirmed_call_has_its_real_result_in_any_providers_request(store):
    parts = runner_on(
        store, calling("refund", {"amount": 7}), [FunctionTool(refund, require_confirmation=True)]
    )
    await turn(*parts, "Go")
    async with MemorySessionStore() as other:
        await AgentStateSessionService(other).copy_from(parts[0].session_service, "shop")
        assert [each.tool_name for each in await other.pending()] == ["refund"]
    await store.session(SESSION).approve(*await store.pending())
    await turn(*parts, None)
    _, call, result, *_ = anthropic.to_request(await store.session(SESSION).context())["messages"]
    assert [each["name"] for each in call["content"]] == ["refund"]
    assert [each["content"] for each in result["content"]] == ["Refunded 7."]
    with pytest.raises(NotPaused):
        await turn(*parts, None)


async def test_a_rewind_drops_the_confirmation_that_it_passes(store):
    runner, plugin = runner_on(
        store, calling("refund", {"amount": 7}), [FunctionTool(refund, require_confirmation=True)]
    )
    [first, *_] = await turn(runner, plugin, "Go")
    await runner.rewind_async(user_id="ann", session_id="s", rewind_before_invocation_id=first.invocation_id)
    assert await store.pending() == await store.runs() == []


async def test_the_calls_of_an_agent_tool_are_recorded_in_its_callers_session(store):
    done, reached = [], anyio.Event()

    async def pay(amount: int):
        if amount == 2 and not reached.is_set():
            while len(await store.pending()) > 2 or not done:
                await anyio.sleep(0.01)
            reached.set()
            await anyio.sleep_forever()
        done.append(amount)

    def parts():
        clerk = LlmAgent(
            name="payer", model=Scripted(reply=calling("pay", {"amount": 1}, {"amount": 2})), tools=[pay]
        )
        return runner_on(store, calling("payer", {"request": "Pay"}), [AgentTool(clerk)])

    async with anyio.create_task_group() as group:
        group.start_soon(turn, *parts(), "Go")
        await reached.wait()
        group.cancel_scope.cancel()
    with anyio.fail_after(20):  # The session is let go, though ADK calls no hook.
        while await store.session(SESSION).status() == "live":
            await anyio.sleep(0.02)
    waiting = await store.pending()
    assert {(each.session_id, each.tool_name) for each in waiting} == {(SESSION, "payer"), (SESSION, "pay")}
    for each in waiting:
        await store.session(SESSION).settle(each, retry=True)
    await turn(*parts(), None)
    assert (done, await store.runs(), [each.id for each in await store.list()]) == ([1, 2], [], [SESSION])


async def test_a_caller_may_break_out_of_the_events_and_go_on_at_once(store):
    runner, plugin = runner_on(store, calling("refund", {"amount": 7}), [refund])

    async def ask():
        async for event in runner.run_async(user_id="ann", session_id="s", new_message=said("Go").content):
            if event.is_final_response():
                break

    await ask()
    await turn(runner, plugin, "Again")
    assert await prompts(store) == ["Go", "Again"]


async def test_sessions_are_copied_in_once_remembered_and_erased(store):
    old, service, memory = (
        InMemorySessionService(),
        AgentStateSessionService(store),
        AgentStateMemoryService(store),
    )
    await old.append_event(await old.create_session(**ANN), said("I am vegan", **{"user:diet": "vegan"}))
    assert [await service.copy_from(old, "shop") for _ in range(2)] == [1, 0]
    session, expected = await service.get_session(**ANN), await old.get_session(**ANN)
    assert (session.state, session.events) == (expected.state, expected.events)

    async def recalled(app, user):
        found = await memory.search_memory(app_name=app, user_id=user, query="vegan")
        return [each.content.parts[0].text for each in found.memories]

    for _ in range(2):
        await memory.add_session_to_memory(session)
    assert await recalled("shop", "ann") == ["I am vegan"]
    assert await recalled("shop", "bob") == await recalled("bank", "ann") == []
    await store.erase(owner="ann")
    assert await service.get_session(**ANN) is None
    assert await recalled("shop", "ann") == []
    assert await service.get_user_state(app_name="shop", user_id="ann") == {}


async def test_adks_registry_opens_a_store_by_uri(tmp_path):
    register_services()
    service = get_service_registry().create_session_service(f"agentstate:{tmp_path}/agents.db")
    await service.create_session(**ANN)
    await service._store.close()
    async with connect(tmp_path / "agents.db") as store:
        assert [(each.id, each.owner) for each in await store.list()] == [(SESSION, "ann")]


def test_the_example_runs(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "adk_agent.py", run_name="__main__")
    assert capsys.readouterr().out == "Approving refund {'order': 7}\nOrder 7 is refunded.\n"
