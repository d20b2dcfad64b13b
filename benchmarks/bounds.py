"""Peak memory on a huge session, and the longest stall of the event loop on a long one.

Each step runs in a new process. Memory is its peak resident size, the interpreter included. A stall is the
longest gap between the ticks of a timer that is set for each millisecond.
"""

import argparse
import shutil
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, cast

from agentstate import Message, SessionStore, Text, ToolCall, Usage, connect
from agentstate.exporting import export_file
from benchmarks.measuring import BACKENDS, Stalls, apart, peak_megabytes, scratch

_CALLS: dict[str, Callable[[SessionStore], Awaitable[object]]] = {
    "load": lambda store: store.load("s"),
    "messages": lambda store: store.session("s").messages(),
    "context": lambda store: store.session("s").context(),
    "usage": lambda store: store.session("s").usage(),
    "fork": lambda store: store.session("s").fork(),
}


async def _fill_huge(location: Path, count: int, size: int) -> None:
    batch = max((8 << 20) // size, 1)
    async with connect(location, fsync=False) as store:
        for start in range(0, count, batch):
            await store.append("s", [Message.user("x" * size)] * min(batch, count - start))


def _message(index: int) -> Message:
    """Turns of four messages: a question, a tool call, its result and an answer."""
    text, call = f"{index} " + "word " * 40, f"call_{index // 4}"
    if index % 4 == 1:
        return Message.assistant(Text(text), ToolCall(call, "find", {"order": index}), usage=Usage(100, 20))
    if index % 4 == 2:
        return Message.tool(call, text)
    return Message.assistant(text, usage=Usage(100, 20)) if index % 4 else Message.user(text)


async def _fill_long(location: Path, count: int) -> None:
    async with connect(location, fsync=False) as store:
        for start in range(0, count, 100):
            await store.append("s", map(_message, range(start, min(start + 100, count))))


async def _peak(step: str, location: Path, target: Path, count: int) -> str:
    started = time.perf_counter()
    async with connect(location) as store, connect(target) as other:
        if step.startswith("export"):
            file = location.with_name("export")
            (await export_file(store.session("s"), file, cast(Any, step.split()[-1]))).unlink()
        elif step == "iterate":
            seen = 0
            async for _ in store.session("s").iterate():
                seen += 1
            assert seen == count
        elif step == "verify":
            await store.verify()
        else:
            await store.copy(other)
            assert (await other.session("s").meta()).entry_count == count
    return f"{peak_megabytes():.0f} MB in {time.perf_counter() - started:.1f} s"


async def _stall(call: str, location: Path) -> str:
    async with connect(location) as store:
        await store.session("s").meta()
        stalls, started = Stalls(), time.perf_counter()
        with stalls:
            _kept = await _CALLS[call](store)  # Freeing the result is not part of the call.
        return f"{stalls.longest * 1000:.0f} ms of {time.perf_counter() - started:.2f} s"


def _memory(folder: Path, megabytes: int, size: int) -> None:
    count = -(-megabytes * 1_000_000 // size)
    print(f"Peak memory, {count:,} entries of {size:,} bytes (target: under 200 MB)")
    for (backend, name), other in zip(BACKENDS.items(), reversed(BACKENDS), strict=True):
        place = folder / backend
        place.mkdir()
        apart(_fill_huge, place / name, count, size)
        for step in ("iterate", "export as agentstate", "export as html", f"copy to {other}", "verify"):
            print(
                f"  {backend} {step}: {apart(_peak, step, place / name, place / BACKENDS[other], count)}",
                flush=True,
            )
        shutil.rmtree(place)


def _stalls(folder: Path, count: int) -> None:
    print(f"Longest stall, {count:,} entries (target: 50 ms)")
    for backend, name in BACKENDS.items():
        apart(_fill_long, folder / name, count)
        for call in _CALLS:
            print(f"  {backend} {call}: {apart(_stall, call, folder / name)}", flush=True)


def main(argv: list[str]) -> None:
    """Print each figure beside its target."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks bounds", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="of the huge session; 0 leaves it out")
    parser.add_argument("--entry-bytes", type=int, default=10_000, help="of each entry of the huge session")
    parser.add_argument("--entries", type=int, default=100_000, help="of the long session; 0 leaves it out")
    parser.add_argument("--folder", help="where to make the stores, which are removed afterwards")
    arguments = parser.parse_args(argv)
    with scratch(arguments.folder) as folder:
        if arguments.megabytes:
            _memory(folder, arguments.megabytes, arguments.entry_bytes)
        if arguments.entries:
            _stalls(folder, arguments.entries)
