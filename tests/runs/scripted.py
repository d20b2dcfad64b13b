"""A scripted model, tools that count their effects, and ways to disturb a store."""

import contextlib

import pytest

from agentstate import Message, StorageError, ToolCall
from tests.context.validators import check_all

REFUND = ToolCall("c1", "refund", {"order": 7})


class Crash(Exception):
    pass


class Tool:
    def __init__(self):
        self.orders, self.keys = [], []

    def __call__(self, order, idempotency_key):
        self.orders.append(order)
        self.keys.append(idempotency_key)
        return f"did {order}"


def interrupted(**arguments):
    raise KeyboardInterrupt


def calls(*orders, id=None):
    return Message.assistant(*(ToolCall(id or f"c{n}", "refund", {"order": n}) for n in orders))


async def ask(run, reply=None):
    await run.add(reply or Message.assistant(REFUND))
    return await run.open_calls()


@contextlib.asynccontextmanager
async def crashing(run):
    with pytest.raises(Crash):
        async with run:
            yield run
            raise Crash


async def leave_unknown(session, tool=interrupted):
    with pytest.raises(KeyboardInterrupt):
        async with session.run("Refund") as run:
            [call] = await ask(run)
            key = run.idempotency_key(call)
            await run.call_tool(call, tool)
    return key


async def finish(session, tool, **policy):
    """Resume, run the open calls and answer. Returns the results that the model saw."""
    async with session.resume() as run:
        for call in await run.open_calls():
            await run.call_tool(call, tool, **policy)
        context = await run.context()
        check_all(context)
        await run.add(Message.assistant("Done."))
    return results(context)


def results(messages):
    """The text of each result in a view, in the order of the calls."""
    by_id = {result.call_id: result.text for message in messages for result in message.tool_results}
    return [by_id[call.id] for message in messages for call in message.tool_calls]


async def texts(session):
    return [message.text for message in await session.messages()]


def fail_next_append(store, *, stored=False):
    """The next append raises, either before it writes or after."""

    async def append(*args, **kwargs):
        del store.append
        if stored:
            await store.append(*args, **kwargs)
        raise StorageError("the disk failed")

    store.append = append
