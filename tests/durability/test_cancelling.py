"""Each call is cancelled at each point where it waits, on each durable backend."""

import asyncio
import itertools
import time
from pathlib import Path

import anyio
import pytest

from agentstate import Message, SessionMeta, connect

pytestmark = pytest.mark.anyio

OLD, NEW = ("", ["old"]), [Message.user("new")] * 70
CALLS = {
    "append": (lambda store: store.append("s", NEW), ("", ["old"] + ["new"] * 70)),
    "save": (lambda store: store.save("s", SessionMeta("s", sequence=1), NEW), ("", ["new"] * 70)),
    "update": (lambda store: store.update("s", title="new"), ("new", ["old"])),
    "delete": (lambda store: store.delete("s"), None),
    "load": (lambda store: store.load("s"), OLD),
    "list": (lambda store: store.list(), OLD),
    "close": (lambda store: store.close(), OLD),
}


class Interrupted:
    """Awaits a coroutine, and calls `cancel` as it suspends for the nth time."""

    def __init__(self, coroutine, nth, delay):
        self.coroutine, self.left, self.delay = coroutine, nth, delay

    def __await__(self):
        return self

    def __next__(self):
        return self._suspend(self.coroutine.send(None))

    def throw(self, *error):
        return self._suspend(self.coroutine.throw(*error))

    def _suspend(self, future):
        self.left -= 1
        if not self.left:
            if self.delay:
                time.sleep(self.delay)
            self.cancel()
        return future


async def by_asyncio(call):
    async def run():
        await call

    task = asyncio.ensure_future(run())
    call.cancel = task.cancel
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return task.cancelled()


async def by_anyio(call):
    with anyio.CancelScope() as scope:
        call.cancel = scope.cancel
        await call
    return scope.cancelled_caught


async def contents(store):
    for meta in await store.list():
        return meta.title, [entry.content for entry in (await store.load("s")).entries]
    return None


@pytest.mark.parametrize("cancel", [by_asyncio, by_anyio])
@pytest.mark.parametrize("name", CALLS)
async def test_a_cancelled_call_is_whole_or_absent_and_holds_nothing(location, name, cancel):
    run, done = CALLS[name]
    # With the delay, the thread has begun its work by the time of the cancellation.
    for delay in (0, 0.001):
        for nth in itertools.count(1):
            place = Path(location).with_stem(f"{nth}-{delay > 0}")
            async with connect(place, timeout=2) as other, connect(place, timeout=2) as store:
                await (store if name == "close" else other).append("s", [Message.user("old")])
                call = Interrupted(run(store), nth, delay)
                cancelled = await cancel(call)
                found = await contents(other)
                assert found == done or (cancelled and found == OLD)
                for each in (other, store):
                    await each.append("s", [Message.user("next")])
                title, texts = found or ("", [])
                assert await contents(store) == (title, [*texts, "next", "next"])
            if call.left > 0:
                assert nth > 1 or name == "close"
                break
