"""The SDK's own wrappers and settings over our session. The models and the compaction endpoint are scripted."""

import asyncio
import os
import signal
from types import SimpleNamespace

import pytest

from agentstate import InvalidValue, Message, Rewind, SessionPaused, State, connect
from tests.forks import FRAMEWORKS

pytest.importorskip("agents")
from agents import Agent, Runner, SQLiteSession, function_tool, set_tracing_disabled
from agents.extensions.memory import EncryptedSession
from agents.memory import OpenAIResponsesCompactionSession
from agents.testing import ScriptedModel, assistant_message, function_call

from agentstate.integrations.openai_agents import AgentStateSession, idempotency_key, recorded

set_tracing_disabled(True)
pytestmark = [pytest.mark.anyio, pytest.mark.spread("store_location")]
DONE = [assistant_message("Done.")]
SUMMARY = {"role": "user", "content": "A summary"}
HISTORY = [{"role": role, "content": f"{role} {n}"} for n in range(5) for role in ("user", "assistant")]


def compacting(session, meanwhile=None):
    async def compact(**request):
        if meanwhile:
            await meanwhile()
        return SimpleNamespace(output=[SUMMARY])

    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    return OpenAIResponsesCompactionSession(
        "s", session, client=client, compaction_mode="input", should_trigger_compaction=lambda _: True
    )


async def hello(session):
    await Runner.run(Agent("a", model=ScriptedModel([DONE])), "Hello", session=session)


async def test_items_of_no_known_shape_come_back(store):
    items = [
        {},
        {"a": 1},
        {"role": "narrator"},
        {"type": "function_call"},
        {"output": []},
        "text",
        [1],
        SUMMARY,
    ]
    session = AgentStateSession(store, "s")
    await session.add_items(items)
    assert (await session.get_items(), await session.get_items(3)) == (items, items[-3:])
    assert [await session.pop_item() for _ in items] == items[::-1]
    with pytest.raises(InvalidValue):
        await session.add_items([SUMMARY, {"a": object()}])
    assert await session.get_items() == []


@pytest.mark.parametrize("limit", [-1, 0, 4, None])
@pytest.mark.parametrize("wrap", ["plain", "compacting", "encrypted", "both"])
async def test_wrappers_and_settings_match_the_sdks_own_session(limit, wrap):
    found, settings = [], {"limit": limit}
    theirs = SQLiteSession("s", session_settings=settings)
    for session in (AgentStateSession(connect("memory://"), "s", session_settings=settings), theirs):
        session = compacting(session) if wrap in ("compacting", "both") else session
        session = EncryptedSession("s", session, "a test key") if wrap in ("encrypted", "both") else session
        await session.add_items(HISTORY)
        await hello(session)
        found.append([await session.get_items(), await session.get_items(99), await session.pop_item()])
    theirs.close()
    assert found[0] == found[1]


@pytest.mark.parametrize("settings", [{"limt": 2}, {"limit": "many"}, 2])
def test_wrong_settings_are_refused_at_once(settings):
    with pytest.raises(InvalidValue, match="session_settings"):
        AgentStateSession(connect("memory://"), "s", session_settings=settings)


async def test_approvals_and_recorded_tools_under_encryption(store):
    session, keys = AgentStateSession(store, "s"), []
    encrypted = EncryptedSession("s", session, "a test key")

    @function_tool(needs_approval=True)
    def refund() -> str:
        keys.append(idempotency_key())
        return "refunded"

    for turn in "ab":
        model = ScriptedModel([[function_call("refund", {}, call_id=turn)], DONE])
        agent = recorded(Agent("a", model=model, tools=[refund]), session)
        await session.pause((await Runner.run(agent, "Refund", session=encrypted)).to_state())
        with pytest.raises(SessionPaused):
            await hello(encrypted)
        await session.session.approve(turn)
        async with session.claim(agent) as state:
            await Runner.run(agent, state, session=encrypted)
        assert await session.session.status() == "idle"
    assert (len(set(keys)), len(await encrypted.get_items())) == (2, 8)


async def test_compaction_keeps_state_and_yields_to_another_writer(store):
    session = AgentStateSession(store, "s")
    await session.add_items(HISTORY)
    await session.session.append(State({"cart": 3}, "mine"))
    await hello(compacting(session, lambda: session.session.append(Message.user("Wait"))))
    assert len(await session.get_items()) == len(HISTORY) + 3
    await hello(compacting(session))
    assert (await session.get_items(), await session.session.load_state(key="mine")) == (
        [SUMMARY],
        {"cart": 3},
    )


async def test_a_limit_under_two_wrappers_sends_no_output_without_its_call():
    session = AgentStateSession(connect("memory://"), "s", session_settings={"limit": 1})
    wrapped, model = compacting(EncryptedSession("s", session, "a test key")), ScriptedModel([DONE])
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    await wrapped.add_items([call, {"type": "function_call_output", "call_id": "c", "output": "ok"}])
    await Runner.run(Agent("a", model=model), "Hello", session=wrapped)
    assert model.calls[0].input == [{"role": "user", "content": "Hello"}]


async def test_compaction_drops_the_encrypted_items_that_have_expired():
    session = AgentStateSession(connect("memory://"), "s")
    encrypted = EncryptedSession("s", compacting(session), "a test key")
    old = encrypted.cipher.encrypt_at_time(b"{}", 0).decode()
    await session.add_items([{"__enc__": 1, "v": 1, "kid": "hkdf-v1", "payload": old}] * 20)
    await hello(encrypted)
    assert (await encrypted.get_items(), len(await session.get_items())) == ([SUMMARY], 1)


async def compact_and_die(location):
    """Dies just after the first commit that takes items away, in an automatic and in a manual compaction."""
    store, rewound = connect(location), asyncio.Barrier(2)
    log, append = store.session("s")._log, store.session("s")._log.append

    async def dying(id, entries, *rest, **options):
        meta = await append(id, entries, *rest, **options)
        if any(isinstance(entry, Rewind) for entry in entries):
            await rewound.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        return meta

    log.append = dying
    automatic, manual = (compacting(AgentStateSession(store, id)) for id in ("automatic", "manual"))
    await asyncio.gather(hello(automatic), manual.run_compaction({"force": True}))


async def test_a_kill_during_compaction_leaves_a_history(tmp_path):
    async with connect(location := str(tmp_path / "agents.db")) as store:
        sessions = [AgentStateSession(store, id) for id in ("automatic", "manual")]
        for session in sessions:
            await session.add_items(HISTORY)
        code = f"import asyncio, sys, {__name__} as t; asyncio.run(t.compact_and_die(sys.argv[1]))"
        assert FRAMEWORKS.python("-c", code, location).returncode == -signal.SIGKILL
        assert [await session.get_items() for session in sessions] == [[SUMMARY], [SUMMARY]]
