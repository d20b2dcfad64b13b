"""Erasing and exporting all of one person's data."""

import signal

import anyio
import pytest

from agentstate import (
    Message,
    RunCancelled,
    RunSuperseded,
    StorageError,
    ToolCall,
    connect,
)
from agentstate.exporting import export_folder
from tests.forks import PROCESSES
from tests.maintenance.test_erasure import SECRET, files_holding
from tests.maintenance.test_prune import ids

pytestmark = pytest.mark.anyio

ANNS = "ann child fork given grandchild loop paused"
CALL = ToolCall("c", "work")


async def fill(store):
    for id, owner, parent in [
        ("bob", "bob", None),
        ("ann", "ann", "loop"),
        ("loop", None, "ann"),
        ("child", None, "ann"),
        ("grandchild", "robot", "child"),
        ("paused", "ann", "bob"),
    ]:
        await store.update(id, owner=owner, parent_id=parent)
        await store.append(id, [Message.user("harmless" if id == "bob" else SECRET)])
    await (await store.session("ann").fork(id="fork")).update(owner=None)
    await (await store.session("fork").fork(id="given")).update(owner="bob")
    async with store.session("paused").run("Pay") as run:
        await run.add(Message.assistant(CALL))


async def test_the_dry_run_the_export_and_the_erasure_cover_the_same(store, tmp_path):
    await fill(store)
    before = await store.list()
    assert ids(await store.erase(owner="ann", dry_run=True)) == ANNS
    assert await store.list() == before
    files = await export_folder(store, tmp_path / "out", owner="ann")
    assert " ".join(sorted(file.stem.partition("~")[0] for file in files)) == ANNS
    assert ids(await store.erase(owner="ann")) == ANNS
    assert (ids(await store.list()), await store.runs(), await store.erase(owner="ann")) == ("bob", [], [])


@pytest.mark.parametrize("deletes", [2, 7])
async def test_a_second_call_finishes_one_that_was_killed(location, tmp_path, deletes):
    code = """if True:
        import asyncio, os, sys, agentstate
        store, left = agentstate.connect(sys.argv[1]), int(sys.argv[2])
        delete = store._log.backend.delete
        async def dying(id):
            global left
            await delete(id)
            if not (left := left - 1):
                os.kill(os.getpid(), 9)
        store._log.backend.delete = dying
        asyncio.run(store.erase(owner="ann"))
    """
    async with connect(location, fsync=False) as store:
        await fill(store)
        assert await store.search(SECRET)
        killed = PROCESSES.python("-c", code, location, deletes)
        assert killed.returncode == -signal.SIGKILL
        assert len(await store.erase(owner="ann")) == 7 - deletes
        assert (ids(await store.list()), files_holding(tmp_path, SECRET)) == ("bob", [])


async def test_sessions_that_are_made_meanwhile_are_caught(store):
    await fill(store)
    delete = store._log.backend.delete

    async def racing(id):
        if id == "child":
            await store.update("late", parent_id="child")
            await store.update("new", owner="ann")
        return await delete(id)

    store._log.backend.delete = racing
    assert {"late", "new"} < {meta.id for meta in await store.erase(owner="ann")}
    assert ids(await store.list()) == "bob"


@pytest.mark.parametrize("late", ["result", "chunk", "reply", "child", "child's turn"])
async def test_a_live_run_stops_and_brings_nothing_back(store, late):
    async def erase():
        assert await store.erase(owner="ann")
        return SECRET

    async def delegate():
        child = await run.child(CALL) if late == "child's turn" else None
        await erase()
        async with (child or await run.child(CALL)).turn(SECRET):
            pass

    await store.update("s", owner="ann")
    with pytest.raises((RunSuperseded, RunCancelled)):
        async with store.session("s").turn(SECRET) as run:
            if late in ("chunk", "reply"):
                await (
                    run.stream_text(await erase())
                    if late == "chunk"
                    else run.add(Message.assistant(await erase()))
                )
            else:
                await run.add(Message.assistant(CALL))
                await run.call_tool(CALL, erase if late == "result" else delegate)
    assert await store.list() == []


async def test_a_worker_does_not_try_again(store):
    async def loop(run):
        calls.append(await store.erase(owner="ann"))
        erased.set()
        raise RuntimeError(SECRET)

    async def slow_delete(id):
        await anyio.sleep(0.15)  # Time for the worker to see the cancel, and to cancel the loop.
        return await delete(id)

    calls, erased, delete = [], anyio.Event(), store._log.backend.delete
    store._log.backend.delete = slow_delete
    await store.update("s", owner="ann")
    await store.session("s").send(SECRET)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: store.work(loop, backoff=0))
        with anyio.fail_after(20):
            await erased.wait()
        await anyio.sleep(0.15)
        tasks.cancel_scope.cancel()
    assert (len(calls), await store.list()) == (1, [])


async def test_damaged_sessions_and_originals_go_and_an_unknown_owner_is_an_error(tmp_path):
    def damage(id, old, new):
        [file] = tmp_path.glob(f"{id}*.jsonl")
        file.write_bytes(file.read_bytes().replace(old, new))

    async with connect(tmp_path, fsync=False) as store:
        await fill(store)
        await store.update("nobody", title="lost")
        damage("ann", SECRET.encode(), SECRET.encode() + b"!")
        assert (await store.repair("ann"))[0].original
        for id in ("child", "bob"):
            [file] = tmp_path.glob(f"{id}*.jsonl")
            file.write_bytes(file.read_bytes()[:-12] + b"X" * 10 + b"}\n")
        damage("nobody", b"lost", b"LOST")
    async with connect(tmp_path) as store:
        await store.list(on_error=(unreadable := []).append)
        assert len(unreadable) == 3
        with pytest.raises(StorageError, match="'nobody' is damaged"):
            await store.erase(owner="ann")
        assert files_holding(tmp_path, SECRET) == []
        assert {report.session_id for report in (await store.verify()).damaged} == {"bob", "nobody"}


async def chain(store):
    for id, parent in [("a", None), ("b", "a"), ("c", "b"), ("d", "c")]:
        await store.update(id, parent_id=parent, owner=None if parent else "ann")
    await store.session("a").fork(id="fork")
    await store.update("fork", owner=None)


@pytest.mark.parametrize("needed", ["a", "d"])
async def test_pruning_follows_subagents_to_any_depth(store, needed):
    await chain(store)
    await store.session(needed).send("Go on")
    assert ids((await store.prune(keep=0, dry_run=True)).spared) == "a b c d"
    assert (await store.prune(owner="ann")).deleted == []
    await store.session(needed).cancel()
    assert ids((await store.prune(owner="ann", dry_run=True)).deleted) == "a b c d"
    assert [meta.id for meta in (await store.prune(owner="ann")).deleted] == ["d", "c", "b", "a"]
    assert ids(await store.list()) == "fork"


async def test_deleting_a_parent_leaves_no_subagent_for_workers(store):
    await chain(store)
    for id in ("b", "d", "fork"):
        await store.session(id).send("Go on")
    await store.delete("a")
    assert [run.session_id for run in await store.runs()] == ["fork"]


@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
async def test_a_running_graph_does_not_bring_its_thread_back(durability):
    graphs = pytest.importorskip("langgraph.graph")
    from agentstate.integrations.langgraph import AgentStateSaver

    async def first(state):
        if state["messages"][-1].content == SECRET:
            await anyio.sleep(0.02)
            assert await store.erase(owner="ann")
        return {"messages": [("ai", "One")]}

    store, config = connect("memory://"), {"configurable": {"thread_id": "t"}}
    builder = graphs.StateGraph(graphs.MessagesState).add_sequence(
        [first, ("second", lambda state: {"messages": [("ai", "Two")]})]
    )
    graph = builder.set_entry_point("first").compile(AgentStateSaver(store))
    await store.update("t", owner="ann")
    with pytest.raises(RunSuperseded):
        await graph.ainvoke({"messages": [SECRET]}, config, durability=durability)
    assert await store.list() == []
    await graph.ainvoke({"messages": ["Anew"]}, config, durability=durability)
    assert [each.text for each in await store.session("t").messages()] == ["Anew", "One", "Two"]


async def test_an_openai_agents_session_refuses_a_late_reply():
    pytest.importorskip("agents")
    from agentstate.integrations.openai_agents import AgentStateSession

    store = connect("memory://")
    session = AgentStateSession(store, "s")
    await store.update("s", owner="ann")
    await session.add_items([{"role": "user", "content": SECRET}])
    await store.erase(owner="ann")
    with pytest.raises(RunSuperseded):
        await session.add_items([{"role": "assistant", "content": SECRET}])
    assert await store.list() == []
    await session.add_items([{"role": "user", "content": "Anew"}])
    assert len(await session.get_items()) == 1
