"""PostgreSQL: speed beside the OpenAI Agents SDK's SQLAlchemySession, and cost as the store grows."""

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import asyncpg

import agentstate
from agentstate import Message, RunPaused, SessionMeta, SessionStore, ToolCall
from benchmarks.contenders import AgentState, Contender, OpenAIAgents
from benchmarks.workloads import Sizes, WrongResult, workloads

_POOL = 10
_WAITING = 20
_LONG_SESSIONS = 100


class SqlAlchemy(OpenAIAgents):
    """`SQLAlchemySession` on asyncpg, with one engine for all sessions and a pool as large as ours."""

    def __init__(self, url: str, schema: str) -> None:
        from agents.extensions.memory import SQLAlchemySession
        from sqlalchemy.ext.asyncio import create_async_engine

        self._engine = create_async_engine(
            url.replace("postgresql://", "postgresql+asyncpg://"),
            pool_size=_POOL,
            max_overflow=0,
            connect_args={"server_settings": {"search_path": schema}},
        )
        self._open: Any = lambda id: SQLAlchemySession(id, engine=self._engine, create_tables=id == "first")
        self._sessions = {}

    async def close(self) -> None:
        await self._engine.dispose()


def main(argv: Sequence[str]) -> None:
    """Run the suite and print its figures."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks postgres", description=__doc__)
    parser.add_argument("url", help="postgresql://...; the suite makes schemas of its own, and drops them")
    parser.add_argument("--only", choices=["peer", "scale"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--messages", type=int, default=10_000, help="in the session that is loaded")
    parser.add_argument(
        "--sessions", type=int, default=100_000, help="in the large store, with 10 entries for each"
    )
    options = parser.parse_args(argv)
    if options.only != "scale":
        asyncio.run(_beside_peer(options.url, Sizes(appends=200, messages=options.messages), options.rounds))
    if options.only != "peer":
        asyncio.run(_scale(options.url, options.sessions, options.rounds))


@contextlib.asynccontextmanager
async def _new_schema(url: str) -> AsyncIterator[str]:
    name = f"bench_{uuid.uuid4().hex}"
    await _execute(url, f"CREATE SCHEMA {name}")
    try:
        yield name
    finally:
        await _execute(url, f"DROP SCHEMA {name} CASCADE")


async def _execute(url: str, statement: str) -> None:
    connection = await asyncpg.connect(url)
    try:
        await connection.execute(statement)
    finally:
        await connection.close()


async def _beside_peer(url: str, sizes: Sizes, rounds: int) -> None:
    async with contextlib.AsyncExitStack() as stack:
        ours, theirs = [await stack.enter_async_context(_new_schema(url)) for _ in range(2)]
        stores: list[Contender] = [SqlAlchemy(url, theirs), AgentState(url, schema=ours, pool_size=_POOL)]
        chosen = [work for name, work in workloads(sizes).items() if name != "load"]
        for store in stores:
            stack.push_async_callback(store.close)
            await store.append("first", [store.message("makes the tables")])
            await next(work.fill for work in chosen if work.fill)(store)
        print(f"{'':36}{'SQLAlchemySession':>18}{'agentstate':>13}{'speed':>8}")
        for index, workload in enumerate(chosen):
            seconds: dict[Contender, list[float]] = {store: [] for store in stores}
            for number in range(rounds):
                for store in stores[:: -1 if number % 2 else 1]:
                    seconds[store].append(await workload.measure(store, index * rounds + number))
            peer, own = map(statistics.median, seconds.values())
            print(f"{workload.title:36}{peer * 1000:15.3f} ms{own * 1000:10.3f} ms{peer / own:7.2f}x")


async def _fill(store: SessionStore, sessions: int) -> None:
    """Ten entries a session on average. Both sizes have as many long sessions, and as many calls waiting."""
    message = Message.user("the agent asked for a flight and was offered two seats on Tuesday " * 15)
    numbers = iter(range(sessions))

    async def work() -> None:
        for number in numbers:
            await store.save(
                str(number), SessionMeta(""), [message] * (60 if number < _LONG_SESSIONS else 10)
            )

    await asyncio.gather(*(work() for _ in range(_POOL)))
    for number in range(_WAITING):
        with contextlib.suppress(RunPaused):
            async with store.session(f"waiting{number}").run("Refund it") as run:
                await run.add(Message.assistant(ToolCall("c", "refund")))
                await run.call_tool((await run.open_calls())[0], print, needs_approval=True)


async def _scale(url: str, sessions: int, rounds: int) -> None:
    pick = random.Random(0).randrange

    async def expect(count: int, found: Awaitable[Sequence[object]]) -> None:
        if len(await found) != count:
            raise WrongResult(f"a call did not give {count} results")

    calls: dict[str, Callable[[SessionStore, int], Awaitable[object]]] = {
        "append": lambda store, size: store.append(str(pick(size)), [Message.user("x" * 1024)]),
        "last 50": lambda store, size: expect(50, store.session(str(pick(_LONG_SESSIONS))).messages(50)),
        "page of 50": lambda store, size: expect(50, store.list(limit=50)),
        f"{_WAITING} pending approvals": lambda store, size: expect(_WAITING, store.pending()),
    }
    async with contextlib.AsyncExitStack() as stack:
        stores: dict[int, SessionStore] = {}
        for size in (sessions // 10, sessions):
            schema = await stack.enter_async_context(_new_schema(url))
            async with agentstate.connect(url, schema=schema, fsync=False) as filling:
                await _fill(filling, size)
            stores[size] = await stack.enter_async_context(agentstate.connect(url, schema=schema))
        print(f"\n{'Sessions':36}{sessions // 10:18,}{sessions:13,}{'cost':>8}")
        for title, call in calls.items():
            seconds: dict[int, list[float]] = {size: [] for size in stores}
            for _, (size, store) in itertools.product(range(20 * rounds), stores.items()):
                start = time.perf_counter()
                await call(store, size)
                seconds[size].append(time.perf_counter() - start)
            small, large = map(statistics.median, seconds.values())
            print(f"{title:36}{small * 1000:15.3f} ms{large * 1000:10.3f} ms{large / small:7.2f}x")
