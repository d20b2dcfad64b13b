"""Each model call counts once. The models are scripted."""

import json
import signal
from datetime import UTC, datetime, timedelta

import pytest

import agentstate
from agentstate import InvalidValue, Message, SummarizingCompactor, Usage, formats
from agentstate.importing import import_file
from tests.forks import PROCESSES

pytestmark = pytest.mark.anyio
NOON = datetime(2024, 1, 1, 12, tzinfo=UTC)


@pytest.fixture
def memory():
    return agentstate.connect("memory://")


def reply(cost, text="ok", **fields):
    return Message.assistant(text, usage=Usage(10, 5), cost=cost, **fields)


async def cost(store, **filters):
    return (await store.usage(**filters)).cost


async def test_forks_and_restores_add_only_their_own_calls(store):
    a = store.session("a")
    await a.update(owner="ann")
    await a.checkpoint("c", Message.user("hi"), reply(1, "a secret"))
    b = await a.fork_from("c", id="b")
    await b.append(reply(2))
    c = await b.fork(id="c")
    await c.update(owner="bob")
    await c.append(reply(4))
    await store.session("d").restore_snapshot(await a.snapshot())
    history = await a.messages()
    await a.rewind(0)
    await a.append(*history)
    assert [await cost(store, owner=who) for who in (None, "ann", "bob")] == [7, 3, 4]
    assert [(await each.usage()).cost for each in (a, c)] == [1, 7]
    await store.delete("d")
    await store.redact("secret", ["a"])
    assert await cost(store) == 7
    await store.delete("b")
    assert [await cost(store, owner=who) for who in (None, "ann", "bob")] == [7, 1, 6]


async def test_subagents_times_and_bad_filters(memory):
    await memory.update("a", owner="ann", metadata={"plan": "pro"})
    await memory.update("b", parent_id="a")
    await memory.update("c", parent_id="b")
    await memory.append("a", [reply(1, "one", timestamp=NOON), reply(2, "two", timestamp=NOON)])
    await memory.append("c", [reply(4, timestamp=NOON + timedelta(1))])
    await memory.append("other", [reply(8)])
    assert await cost(memory, owner="ann") == await cost(memory, metadata={"plan": "pro"}) == 7
    assert await cost(memory, since=NOON, until=NOON + timedelta(1)) == 3
    assert await cost(memory, owner="") == 0
    for bad in ({"since": datetime(2024, 1, 1)}, {"owner": 1}, {"since": NOON, "until": NOON - timedelta(1)}):
        with pytest.raises(InvalidValue):
            await memory.usage(**bad)


async def test_a_grown_conversation_imported_twice(memory, tmp_path):
    turns = []
    for text in "ab":
        usage = {"input_tokens": 10, "output_tokens": 5}
        answer = {"type": "message", "role": "assistant", "content": "ok", "model": "m", "usage": usage}
        turns += [{"role": "user", "content": text}, answer]
        (tmp_path / "chat.json").write_text(json.dumps(turns))
        result = await import_file(memory, tmp_path / "chat.json")
    await memory.session(result.sessions[0].id).fork()
    assert (len(await memory.list()), (await memory.usage()).requests) == (3, 2)


async def test_a_response_in_pieces(memory):
    session = memory.session("s")
    for output in (1, 7):
        usage = {"input_tokens": 10, "output_tokens": output}
        message = {
            "id": "m1",
            "type": "message",
            "role": "assistant",
            "content": "x",
            "model": "m",
            "usage": usage,
        }
        await session.append(*formats.claude_code.decode([{"type": "assistant", "message": message}]))
    await session.fork(1)
    assert (await memory.usage()).total_tokens == (await session.usage()).total_tokens == 17
    state = await session.export_state(agentstate.ResumableExportOptions.full())
    (entry,) = state.usage_snapshot_entries.values()
    assert state.usage["total_tokens"] == entry["usage"]["total_tokens"] == 17


KILLED = """
import os, sys, time, agentstate
from agentstate.sync import SyncSessionStore
session = SyncSessionStore(agentstate.connect(sys.argv[1])).session("s")
with session.turn("hi") as run:
    run.stream_text("", usage=agentstate.Usage(10, 1), cost=0.5)
    run.stream_text("Hel", usage=agentstate.Usage(10, 2), cost=1)
    while not session.usage().cost == 1:
        time.sleep(0.02)
    os.kill(os.getpid(), 9)
"""


async def test_streamed_usage_survives_a_kill_and_gives_way_to_the_whole_reply(tmp_path):
    path = str(tmp_path / "s.db")
    assert PROCESSES.python("-c", KILLED, path).returncode == -signal.SIGKILL
    async with agentstate.connect(path) as store:
        async with store.session("s").turn() as run:
            await run.stream_text("lo", usage=Usage(10, 3), cost=1.5)
            await run.add(agentstate.Label("so far"))
            await run.session.fork()
            assert await cost(store) == 2.5
            await run.add(reply(2))
        totals = await store.usage()
        assert (totals.cost, totals.requests, totals.output_tokens) == (3, 2, 7)


async def test_streamed_usage_stands_for_a_retried_request_and_a_bare_reply(memory):
    async with memory.session("s").turn("hi") as run:
        for _ in range(2):
            await run.context()
            await run.stream_text("a", cost=1)
        with pytest.raises(InvalidValue):
            await run.stream_text("a", usage={"input_tokens": 1})
        await run.add(Message.assistant("a"))
    assert await cost(memory) == 2


@pytest.mark.parametrize("fails", [False, True])
async def test_every_call_of_a_summariser_counts(memory, fails):
    prompts = []

    async def summarizer(prompt):
        prompts.append(prompt)
        return [reply(1, "" if fails and len(prompts) == 2 else "The user talks.")]

    session = memory.session("s")
    await session.append(*(Message(role, "word " * 60) for role in ["user", "assistant"] * 20))
    result = await session.compact(SummarizingCompactor(1500, summarizer=summarizer, summarizer_budget=800))
    await session.fork()
    assert bool(result.summarizer_error) == fails
    assert await cost(memory) == (await session.usage()).cost == len(prompts) > 1


async def test_stats_has_the_same_filters(tmp_path):
    path = str(tmp_path / "s.db")
    async with agentstate.connect(path) as store:
        await store.update("a", metadata={"tier": 2})
        await store.append("a", [reply(1), reply(2, timestamp=NOON)])
        await store.append("b", [reply(4)])
        await store.session("a").fork()
    command = ["stats", "--store", path, "--json", "--metadata", "tier=2", "--since", "1d"]
    stats = json.loads(PROCESSES.python("-m", "agentstate.cli", *command, check=True).stdout)
    assert (stats["sessions"], stats["usage"]["cost"]) == (2, 1)
