"""What a call costs on a long session, over its cost on a short one, each time in a freshly opened store."""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import agentstate
from agentstate import Message, Session, SummarizingCompactor, ToolCall

CALLS: dict[str, Callable[[Session], Awaitable[object]]] = {
    "paused state": lambda session: session.paused(),
    "compacted context": lambda session: session.context(),
}
_BACKENDS = {"JSONL": "sessions", "SQLite": "agents.db"}
_BATCH = 1000


def main(argv: Sequence[str]) -> None:
    """Run the suite and print its table."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks growth", description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[1000, 100_000], metavar=("SHORT", "LONG"))
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--dir", default=".", help="a folder on the disk to measure; default: this one")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory(prefix="agentstate-bench-", dir=options.dir) as folder:
        for backend, name in _BACKENDS.items():
            places = [Path(folder, str(size), name) for size in options.sizes]
            for place, size in zip(places, options.sizes, strict=True):
                asyncio.run(_fill(place, size))
            for title, call in CALLS.items():
                short, long = asyncio.run(_measure(places, call, options.rounds))
                print(f"{backend:7}{title:20}{short * 1000:8.3f} ms{long * 1000:8.3f} ms{long / short:7.2f}x")


async def _fill(place: Path, size: int) -> None:
    compactor = SummarizingCompactor(normal_budget=30_000)
    text = "the agent asked for a flight and was offered two seats on Tuesday " * 15
    async with agentstate.connect(place) as store:
        session = store.session("s")
        for start in range(0, size, _BATCH):
            numbers = range(start, min(start + _BATCH, size))
            await session.append(*(Message("assistant" if n % 2 else "user", text) for n in numbers))
            await session.compact(compactor)
        async with session.run("Book it") as run:  # Left with a call open, so paused.
            await run.add(Message.assistant(ToolCall("c1", "book")))


async def _measure(
    places: list[Path], call: Callable[[Session], Awaitable[object]], rounds: int
) -> list[float]:
    seconds: dict[Path, list[float]] = {place: [] for place in places}
    for number in range(rounds):
        for place in places[:: -1 if number % 2 else 1]:
            async with agentstate.connect(place) as store:
                start = time.perf_counter()
                await call(store.session("s"))
                seconds[place].append(time.perf_counter() - start)
    return [statistics.median(each) for each in seconds.values()]
