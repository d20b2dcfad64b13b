"""An agent with a scripted model that runs in a process of its own, and can kill that process at any step."""

import asyncio
import itertools
import os
import signal
from pathlib import Path

from agentstate import Message, RunPaused, ToolCall, connect
from tests.context.validators import check_all
from tests.forks import PROCESSES

PAUSED, BUSY = 3, 4  # Exit codes.
ANSWER = "Refunded and mailed."
TURNS = [
    ("Checking both.", [ToolCall("c0", "reserve", {"order": 7}), ToolCall("c1", "note", {"order": 7})]),
    ("Refunding now.", [ToolCall("c0", "refund", {"order": 7}), ToolCall("c1", "mail", {"order": 7})]),
    (ANSWER, []),
]
EFFECTS = ["mail", "note", "refund", "reserve"]


def start(target, *args, **options):
    process = PROCESSES.Process(target=target, args=args, kwargs=options, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(60)
    return process.exitcode


def record(path, line):
    with open(path, "a") as file:
        file.write(line + "\n")


def recorded(path):
    return Path(path).read_text().splitlines() if os.path.exists(path) else []


class Agent:
    """A step is the instant before or after a write to the store, or before or after a tool's effect."""

    def __init__(self, location, id, world, die_at=None, if_unknown="pause"):
        self.store = connect(location)
        self.session = self.store.session(id)
        self.world, self.die_at, self.if_unknown = world, die_at, if_unknown
        self.steps = itertools.count()
        self.append, self.store.append = self.store.append, self.stepped_append

    def step(self):
        if next(self.steps) == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    async def stepped_append(self, *args):
        self.step()
        meta = await self.append(*args)
        self.step()
        return meta

    def tool(self, name):
        def act(order, idempotency_key):
            self.step()
            line = f"{name} {idempotency_key}"
            if self.if_unknown != "retry" or line not in recorded(
                self.world
            ):  # Only then is the key honoured.
                record(self.world, line)
            self.step()
            return f"{name} done"

        async def act_async(order, idempotency_key):
            await asyncio.sleep(0)
            return act(order, idempotency_key)

        return act if name in ("reserve", "refund") else act_async

    async def ask_model(self, context, on_text):
        """Goes on from the text that it is shown to have said already."""
        check_all(context)
        text, calls = TURNS[sum(bool(message.tool_calls) for message in context)]
        cut = context[-2].text if context[-2:][0].stop_reason == "interrupted" else ""
        assert text.startswith(cut)
        rest = text.removeprefix(cut)
        await on_text(rest[:6])
        await asyncio.sleep(0.06)
        await on_text(rest[6:])
        return Message.assistant(rest, *calls)

    async def turn(self):
        paused = await self.session.paused()
        async with self.session.resume() if paused else self.session.run("Refund order 7") as run:
            while not run.answered:
                async with asyncio.TaskGroup() as group:
                    for call in await run.open_calls():
                        options = {"needs_approval": call.name == "refund", "if_unknown": self.if_unknown}
                        group.create_task(run.call_tool(call, self.tool(call.name), **options))
                await run.add(await self.ask_model(await run.context(), run.stream_text))

    async def decide(self):
        """Be the person: approve what needs it, and look in the world for what is unknown."""
        for call in await self.store.pending():
            if call.session_id != self.session.id:
                continue
            if call.status == "needs_approval":
                await self.session.approve(call)
            elif f"{call.tool_name} {call.idempotency_key}" in recorded(self.world):
                await self.session.settle(call, f"{call.tool_name} done")
            else:
                await self.session.settle(call, retry=True)

    async def finish(self):
        while await self.session.paused() or not await self.session.messages():
            try:
                await self.turn()
            except RunPaused:
                await self.decide()


def run_to_end(*args, **options):
    asyncio.run(Agent(*args, **options).finish())


def run_one_turn(*args, **options):
    try:
        asyncio.run(Agent(*args, **options).turn())
    except RunPaused:
        raise SystemExit(PAUSED) from None
