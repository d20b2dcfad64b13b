"""The time from `stream_text` to the end of the synced write that holds the piece."""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import agentstate
from agentstate import SessionMeta, StreamChunk
from benchmarks.measuring import BACKENDS, scratch


def main(argv: Sequence[str]) -> None:
    """Run the suite and print its figures."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks streaming", description=__doc__)
    parser.add_argument("--pieces", type=int, default=500)
    parser.add_argument("--dir", default=".", help="a folder on the disk to measure; default: this one")
    options = parser.parse_args(argv)
    with scratch(options.dir) as folder:
        for backend, name in BACKENDS.items():
            waits, writes = asyncio.run(_stream(folder / name, options.pieces))
            print(
                f"{backend:7}{len(waits)} pieces in {writes} writes: median {statistics.median(waits) * 1000:.0f} ms,"
                f" longest {max(waits) * 1000:.0f} ms"
            )


async def _stream(place: Path, pieces: int) -> tuple[list[float], int]:
    """A piece is one character. They come about 5 ms apart, with a stall after every hundredth."""
    given: list[float] = []
    landed: list[float] = []
    store: Any = agentstate.connect(place)
    append, pace = store.append, random.Random(0)

    async def timed_append(id: str, entries: Sequence[object], *args: object) -> SessionMeta:
        meta: SessionMeta = await append(id, entries, *args)
        characters = sum(len(entry.text) for entry in entries if isinstance(entry, StreamChunk))
        landed.extend([time.perf_counter()] * characters)
        return meta

    store.append = timed_append
    async with store, store.session("s").run("Go") as run:
        for number in range(1, pieces + 1):
            given.append(time.perf_counter())
            await run.stream_text("x")
            await asyncio.sleep(pace.uniform(0, 0.01) if number % 100 else 0.3)
    return [end - start for start, end in zip(given, landed, strict=True)], len(set(landed))
