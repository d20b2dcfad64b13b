"""A process that runs the code of 0.1.0 shares a store with this code."""

import os
import subprocess
import sys

import anyio
import pytest

from agentstate import Message, RunPaused, SessionBusy, connect
from tests.runs.scripted import Tool, calls
from tests.spread import LONG
from tests.test_docs import ROOT

pytestmark = pytest.mark.anyio

OLD = """
import asyncio, contextlib, os, sys
import agentstate
from agentstate import AgentStateError, Message, RunPaused, ToolCall

assert os.path.samefile(os.path.dirname(agentstate.__path__[0]), ".")
store = agentstate.connect(sys.argv[1])


def refund(order):
    print("refunded", order, flush=True)
    input()
    return "receipt"


async def start(session, needs_approval=False):
    async with session.run("Refund") as run:
        await run.add(Message.assistant(ToolCall("c1", "refund", {"order": 1})))
        await run.call_tool((await run.open_calls())[0], refund, needs_approval=needs_approval)
        await run.add(Message.assistant("Done."))


async def pause(session):
    with contextlib.suppress(RunPaused):
        await start(session, True)


async def resume(session):
    async with session.resume() as run:
        for call in await run.open_calls():
            await run.call_tool(call, lambda order: print("refunded", order, end=" "))
        await run.add(Message.assistant("Done."))


async def abandon(session):
    await session.abandon()


async def read(session):
    print(len(await session.messages()), end=" ")


async def main():
    async with store:
        while line := await asyncio.to_thread(sys.stdin.readline):
            action, id = line.split()
            try:
                await globals()[action](store.session(id))
                print("ok", flush=True)
            except AgentStateError as error:
                print(type(error).__name__, flush=True)


asyncio.run(main())
"""


@pytest.fixture
def old(released, any_location):
    """Gives the old process a line, and returns the one that it answers with."""
    command, env = [sys.executable, "-c", OLD, any_location], os.environ | {"PYTHONPATH": str(released)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=released, env=env, text=True, **pipes) as process:

        async def ask(line):
            print(line, file=process.stdin, flush=True)
            with anyio.fail_after(60):
                return (
                    await anyio.to_thread.run_sync(process.stdout.readline, abandon_on_cancel=True)
                ).strip()

        yield ask
        process.kill()


async def texts(session):
    return [each.text for each in await session.messages()]


async def test_old_and_new_code_share_a_store(old, any_location):
    """One test, since starting the old process takes longer than all the rest."""
    assert await old("read none") == "0 ok"
    async with connect(any_location) as store:
        await old_code_refuses_what_is_new(old, store)
        await its_live_run_loses_nothing(old, store.session("live"))
        await its_paused_runs_go_on(old, store)


async def old_code_refuses_what_is_new(old, store):
    for id in ("edited", "sent", "approved"):
        assert await old(f"pause {id}") == "ok"
    await store.session("edited").approve("c1", arguments={"order": 2})
    for id in ("sent", "approved"):
        await store.session(id).approve("c1")
    await store.session("sent").send("No! Do not refund it")
    await store.session("idle").send("Hello")
    with pytest.raises(RunPaused):
        async with store.session("deferred").turn("Refund") as run:
            await run.add(calls(1))
            await run.defer((await run.open_calls())[0])
    for id in ("edited", "sent", "idle", "deferred"):
        before = await store.load(id)
        for action in ("resume", "start", "abandon"):
            assert await old(f"{action} {id}") == "VersionError", (action, id)
        assert await old(f"read {id}") == f"{len(await texts(store.session(id)))} ok"
        assert await store.load(id) == before
    assert await old("resume approved") == "refunded 1 ok"
    for id in ("edited", "sent", "idle", "deferred"):
        await store.session(id).cancel()
        assert await old(f"resume {id}") == "NotPaused"
        assert await old(f"pause {id}") == "ok"
        await store.delete(id)
    async with store.session("held").turn("Refund"):
        assert await old("resume held") == "SessionBusy"


async def its_live_run_loses_nothing(old, session):
    assert await old("start live") == "refunded 1"
    assert await session.status() == "live"
    for attempt in (lambda: session.send("Wait"), session.cancel, session.turn("Wait").__aenter__):
        with pytest.raises(SessionBusy):
            await attempt()
    assert await old("") == "ok"
    assert await texts(session) == ["Refund", "", "receipt", "Done."]


async def its_paused_runs_go_on(old, store):
    tool = Tool()

    async def loop(run):
        for call in await run.open_calls():
            await run.call_tool(call, tool, needs_approval=True)
        await run.context()
        await run.add(Message.assistant("Done."))

    turn, work, cancel = sessions = [store.session(id) for id in ("turn", "work", "cancel")]
    for session in sessions:
        assert await old(f"pause {session.id}") == "ok"
        assert await session.status() == "waiting"
    keys = [each.idempotency_key for each in await store.pending()]
    for session in sessions:
        await session.approve("c1")
    assert await cancel.cancel() and await cancel.status() == "idle"
    async with turn.turn("Thanks") as run:
        await loop(run)
    await work.send("Thanks")
    with anyio.fail_after(30):
        async with anyio.create_task_group() as group:
            group.start_soon(store.work, loop)
            while await work.status() != "idle":
                await anyio.sleep(0.01)
            group.cancel_scope.cancel()
    assert tool.keys == keys[:2]
    assert await texts(turn) == await texts(work) == ["Refund", "", "did 1", "Thanks", "Done."]
    assert await old("read work") == "5 ok"


@pytest.mark.skipif(not LONG, reason="starts a process for each page")
@pytest.mark.usefixtures("released")
def test_the_manual_and_examples_of_the_first_release_run_on_this_code(tmp_path):
    wanted = ["README.md", "docs", "examples", "tests/test_docs.py"]
    archive = subprocess.check_output(["git", "archive", "e2cb4d6", *wanted], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=tmp_path, check=True)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "check": True}
    subprocess.run([sys.executable, "-m", "pytest", "-k", "not documented"], **options)
    for name in (
        "claude_transcripts",
        "langgraph_approval",
        "openai_agents_approval",
        "pydantic_ai_approval",
    ):
        (folder := tmp_path / name).mkdir()
        for _ in range(2):  # The second run gives the approval.
            subprocess.run(
                [sys.executable, tmp_path / "examples" / f"{name}.py"], **options | {"cwd": folder}
            )
