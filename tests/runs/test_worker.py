import asyncio
import os
import signal
import threading
import time

import anyio
import pytest

from agentstate import (
    BlockingSessionStore,
    InvalidValue,
    Message,
    RunCancelled,
    RunMark,
    RunPaused,
    SyncSessionStore,
    connect,
)
from tests.forks import PROCESSES
from tests.log.outside_stores import MinimalAsyncStore, PlainSqliteStore
from tests.runs.scripted import Crash, ask, calls, texts
from tests.runs.service import Agent, Gate, until, working

pytestmark = [pytest.mark.anyio, pytest.mark.spread("store_location")]


async def test_sessions_are_taken_up_oldest_first(store):
    agent = Agent()
    for id in "cab":
        await store.session(id).send(id)
    await store.session("c").send("c again")
    assert [(run.session_id, run.status) for run in await store.runs()] == [(id, "ready") for id in "cab"]
    async with working(store, agent, concurrency=1):
        await until(store.session("b"), "idle")
    assert agent.contexts == [["c", "c again"], ["a"], ["b"]]


@pytest.mark.parametrize("make", [MinimalAsyncStore, lambda: BlockingSessionStore(PlainSqliteStore)])
async def test_a_store_with_no_capabilities(make):
    session, agent = (store := make()).session("s"), Agent()
    async with working(store, agent):
        await asyncio.sleep(0.1)
        await session.send("!refund")
        await until(session, "waiting")
        await session.approve("c0")
        await until(session, "idle")
    assert agent.refunds == [100]


def test_trio(tmp_path):
    async def main(store):
        async with anyio.create_task_group() as group:
            group.start_soon(store.work, Agent())
            await store.session("s").send("!look")
            async for event in store.session("s").events():
                if event.kind == "finished":
                    group.cancel_scope.cancel()
        return await texts(store.session("s"))

    with SyncSessionStore(connect(tmp_path / "agents.db")) as store:
        assert anyio.run(main, BlockingSessionStore(store), backend="trio")[-1] == "re: seen"


async def test_a_durable_sleep_holds_no_worker(store):
    async with working(store, agent := Agent(), concurrency=1):
        await store.session("sleeper").send("!sleep")
        await store.session("other").send("Hi")
        await until(store.session("sleeper"), "idle")
    assert [context[0] for context in agent.contexts] == ["!sleep", "Hi", "!sleep"]


@pytest.mark.parametrize("revive", [lambda session: session.send("Again"), lambda session: session.retry()])
async def test_errors_are_retried_with_backoff_until_the_session_has_failed(store, revive, caplog):
    session, agent, times = store.session("s"), Agent(), []

    async def thinking(run):
        if run.session.id == "s" and len(times) < 4:
            times.append(time.time())
            raise Crash("overloaded")

    agent.thinking = thinking
    async with working(store, agent, concurrency=1, max_attempts=3, backoff=0.1):
        await session.send("Hi")
        await store.session("other").send("Hi")
        await until(session, "failed")
        [run] = await store.runs()
        assert (run.session_id, run.reason, len(times)) == ("s", "Crash, at attempt 3", 3)
        assert times[1] - times[0] >= 0.1 and times[2] - times[1] >= 0.2
        await revive(session)
        await until(session, "idle")
    assert "overloaded" in caplog.text and (await texts(session))[-1].startswith("re: ")


@pytest.mark.parametrize(
    "fault", ["returns", "leaves a call open", "is cancelled", "pauses for nothing", "apologises"]
)
async def test_a_loop_that_gets_nowhere_fails(store, fault):
    async def loop(run):
        if fault == "is cancelled":
            raise asyncio.CancelledError
        if fault == "pauses for nothing":
            raise RunPaused("another", [])
        if fault == "apologises":
            await run.add(Message.assistant("Sorry."))
            raise Crash
        if fault == "leaves a call open" and not await run.open_calls():
            await run.add(calls(1))

    async with working(store, loop, max_attempts=2, backoff=0):
        await store.session("s").send("Hi")
        await until(store.session("s"), "failed")


async def test_a_worker_keeps_to_its_sessions(store):
    details = {
        "mine": {"owner": "ann", "metadata": {"queue": "a"}},
        "owner": {"owner": "bob", "metadata": {"queue": "a"}},
        "queue": {"owner": "ann", "metadata": {"queue": "b"}},
        "subagent": {"owner": "ann", "metadata": {"queue": "a"}, "parent_id": "mine"},
        "imported": {"owner": "ann", "metadata": {"queue": "a"}},
    }
    for id, fields in reversed(details.items()):
        session = store.session(id)
        await session.update(**fields)
        await (
            session.append(RunMark("started", "r", 0), Message.user(id))
            if id == "imported"
            else session.send(id)
        )
    for include, last, left in ((), "mine", 4), (["subagents", "imported"], "subagent", 2):
        async with working(
            store, Agent(), concurrency=1, owner="ann", metadata={"queue": "a"}, include=include
        ):
            await until(store.session(last), "idle")
        assert len(await store.runs(status="ready")) == left
    assert [run.session_id for run in await store.runs(owner="bob")] == ["owner"]


async def test_shutdown_lets_a_tool_end_and_starts_no_other(store):
    session, agent = store.session("s"), Agent(slow=(gate := Gate()))
    async with working(store, agent):
        await session.send("!slow look")
        await gate.wait()
        asyncio.get_running_loop().call_later(0.1, gate.opened.set)
    assert ((await texts(session))[2:], await session.status()) == (["receipt 42"], "ready")
    async with working(store, agent, max_attempts=1):
        await until(session, "idle")


async def test_shutdown_waits_only_so_long(store):
    session, agent = store.session("s"), Agent(slow=(gate := Gate()))
    async with working(store, agent, shutdown_timeout=0.05):
        await session.send("!slow")
        await gate.wait()
    await until(session, "ready")
    assert [call.status for call in await store.pending()] == ["unknown"]


@pytest.mark.parametrize("wrong", [{"concurrency": 0}, {"include": "subagents"}, {"backoff": -1}])
async def test_wrong_settings_are_refused(wrong):
    with pytest.raises(InvalidValue, match=next(iter(wrong))):
        await connect("memory://").work(Agent(), **wrong)


def work_until_killed(location):
    async def thinking(run):
        await run.stream_text("Hm")
        await asyncio.sleep(0.1 if run.session.id == "poison" else 0.3)
        if run.session.id == "poison":
            os.kill(os.getpid(), signal.SIGKILL)

    agent = Agent()
    agent.thinking = thinking
    asyncio.run(connect(location).work(agent, max_attempts=4))


async def test_a_session_that_kills_its_worker_fails_alone(location):
    async with connect(location) as store:
        for id in ("poison", "a", "b"):
            await store.session(id).send("Hi")
        worker, deaths = None, -1
        try:
            with anyio.fail_after(60):
                while [(run.session_id, run.status) for run in await store.runs()] != [("poison", "failed")]:
                    if worker is None or not worker.is_alive():
                        (worker := PROCESSES.Process(target=work_until_killed, args=[location])).start()
                        deaths += 1
                    await asyncio.sleep(0.05)
        finally:
            worker.kill()
        assert deaths == 4


def test_the_sync_worker(any_location):
    stop, in_model, cancelled = threading.Event(), threading.Event(), threading.Event()

    def loop(run):
        while not run.answered:
            for call in run.open_calls():
                with run.child(call).turn("Ask") as inner:
                    inner.add(Message.assistant("Asked."))
                run.defer(call)
            last = run.context()[-1]
            if last.text == "Think":
                in_model.set()
                stop.wait(20)
                with pytest.raises(RunCancelled):
                    run.context()
                cancelled.set()
                return
            run.add(Message.assistant(f"{run.session.id}: {last.text}") if last.tool_results else calls(1))

    with SyncSessionStore(connect(any_location)) as store:
        (worker := threading.Thread(target=store.work, args=[loop], kwargs={"stop": stop})).start()
        session = store.session("s")
        events = session.events()
        try:
            session.send("Go")
            next(event for event in events if event.kind == "waiting")
            session.answer("c1", "blue")
            next(event for event in events if event.kind == "finished")
            assert (session.status(), session.messages()[-1].text) == ("idle", "s: blue")
            session.send("Think")
            assert in_model.wait(20) and session.cancel()
            next(event for event in events if event.kind == "cancelled")
        finally:
            stop.set()
            worker.join()
        assert cancelled.wait(20) and store.runs() == []


async def test_a_pause_in_a_task_group_is_no_error(store, caplog):
    async def loop(run):
        async with asyncio.TaskGroup() as group:
            for call in await ask(run, calls(1, 2)):
                group.create_task(run.defer(call))

    async with working(store, loop):
        await store.session("s").send("Go")
        await until(store.session("s"), "waiting")
    assert caplog.text == ""
