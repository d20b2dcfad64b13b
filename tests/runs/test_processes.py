"""Runs and the signals, races and decisions of other processes. The model is scripted."""

import asyncio
import os
import signal
import time

import pytest

from agentstate import Message, NotPaused, RunSuperseded, SessionBusy, SyncSessionStore, ToolCall, connect
from tests.runs.agent import BUSY, PAUSED, PROCESSES, exit_code, record, recorded, run_one_turn, start


@pytest.fixture
def location(any_location):
    return any_location


@pytest.fixture
def session(location):
    with SyncSessionStore(connect(location)) as store:
        yield store.session("s")


def eventually(check):
    deadline = time.monotonic() + 30
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stream_and_stall(location):
    async def main():
        async with connect(location).session("s").run("Tell a story") as run:
            await run.stream_thinking("A short one.")
            for word in ("Once ", "upon ", "a time"):
                await run.stream_text(word)
            await asyncio.sleep(60)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    asyncio.run(main())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_stalled_stream_survives_a_signal_and_its_holder_is_replaced(location, session, number):
    process = start(stream_and_stall, location)
    eventually(lambda: any(getattr(entry, "text", "").endswith("time") for entry in session.entries()))
    assert session.paused() is None
    for attempt in (session.resume(), session.run("Another")):
        with pytest.raises(SessionBusy), attempt:
            pass
    os.kill(process.pid, number)
    assert exit_code(process) != 0
    eventually(session.paused)
    paused = session.paused()
    assert (paused.partial_content, paused.partial_thinking) == ("Once upon a time", "A short one.")
    with session.resume() as run:
        assert [message.role for message in run.context()] == ["user", "assistant", "user"]
        run.add(Message.assistant(", the end."))
    assert [message.text for message in session.messages()] == [
        "Tell a story",
        "Once upon a time",
        ", the end.",
    ]


def resume_and_refund(location, world, barrier):
    barrier.wait()
    try:
        with SyncSessionStore(connect(location)).session("s").resume() as run:
            for call in run.open_calls():
                run.call_tool(call, lambda order: record(world, "refund"), needs_approval=True)
    except (SessionBusy, NotPaused):
        raise SystemExit(BUSY) from None


def test_of_racing_resumes_after_an_approval_from_elsewhere_one_wins(location, session, tmp_path):
    world, barrier = tmp_path / "world", PROCESSES.Barrier(6)
    assert exit_code(start(run_one_turn, location, "s", tmp_path / "earlier")) == PAUSED
    session.approve("c0")
    racers = [start(resume_and_refund, location, world, barrier) for _ in range(6)]
    assert sorted(map(exit_code, racers)) == [0] + [BUSY] * 5
    assert recorded(world) == ["refund"]


def freeze_before_a_tool(location, world):
    with pytest.raises(RunSuperseded), SyncSessionStore(connect(location)).session("s").run("Pay") as run:
        run.add(Message.assistant(ToolCall("c", "pay")))
        (call,) = run.open_calls()
        record(world, "ready")
        os.kill(os.getpid(), signal.SIGSTOP)
        run.call_tool(call, lambda: record(world, "paid by the frozen one"))


def test_a_frozen_holder_that_was_replaced_starts_no_tool_when_it_wakes(location, session, tmp_path):
    world = tmp_path / "world"
    process = start(freeze_before_a_tool, location, world)
    try:
        eventually(lambda: recorded(world))
        with session.resume(force=True) as run:
            run.call_tool(run.open_calls()[0], lambda: record(world, "paid"))
        log = session.entries()
        eventually(
            lambda: os.kill(process.pid, signal.SIGCONT) or process.join(0.2) or not process.is_alive()
        )
    finally:
        process.kill()
    assert (process.exitcode, recorded(world), session.entries()) == (0, ["ready", "paid"], log)
