"""Whether a process grows as it appends, durably, to many sessions in turn."""

import asyncio
from collections.abc import Iterator

from agentstate import Message, SessionStore
from benchmarks.entrants import Entrant
from benchmarks.measuring import expect, peak_megabytes
from benchmarks.results import Memory
from benchmarks.workloads import Sizes, texts

_STEPS = 10


async def over_appends(entrant: Entrant, sizes: Sizes) -> Memory:
    """Run this in a new process. The first fifth of the appends fills the caches, and is not in the rise."""
    (text,) = texts(1, sizes.message_bytes)
    total, peaks = sizes.memory_appends, []

    async def write(store: SessionStore, numbers: Iterator[int]) -> None:
        for number in numbers:
            # A new text each time, so that a store that kept them would grow.
            await store.append(f"s{number % sizes.sessions}", [Message.user(f"{number} {text}"[: len(text)])])

    async with entrant.store("memory") as store:
        for step in range(_STEPS):
            numbers = iter(range(total * step // _STEPS, total * (step + 1) // _STEPS))
            await asyncio.gather(*(write(store, numbers) for _ in range(sizes.writers)))
            peaks.append(peak_megabytes())
        stored = await store.list()
    expect(sum(meta.entry_count for meta in stored) == total, f"all {total:,} appends")
    return Memory(entrant.name, total, len(stored), peaks, peaks[-1] - peaks[1])
