"""What the store benchmark times. Each workload checks what it wrote or read, outside the timing."""

import asyncio
import gc
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.contenders import Contender

_LAST = 50
_WORDS = "the agent asked for a flight to Lisbon and was offered two seats on Tuesday morning"


class WrongResult(Exception):
    """A store gave back something other than what was put in."""


@dataclass(frozen=True)
class Sizes:
    """How much work a round is."""

    message_bytes: int = 1024
    appends: int = 500
    messages: int = 10_000
    writers: int = 64
    appends_per_writer: int = 20


@dataclass(frozen=True)
class Workload:
    """`measure` runs one round and returns seconds per `unit`. `fill` runs once, before all rounds."""

    title: str
    unit: str
    measure: Callable[[Contender, int], Awaitable[float]]
    fill: Callable[[Contender], Awaitable[None]] | None = None


def workloads(sizes: Sizes) -> dict[str, Workload]:
    """The workloads, by the names that `--only` takes."""
    history = _texts(sizes.messages, sizes.message_bytes)
    singly = partial(_fill, history, 1)
    load = partial(_read, history, None, 3)
    one_writer = [_texts(sizes.appends, sizes.message_bytes)]
    many = [_texts(sizes.appends_per_writer, sizes.message_bytes, seed) for seed in range(sizes.writers)]
    count = f"{sizes.messages:,}"
    return {
        "append": Workload("durable append, one writer", "append", partial(_write, one_writer)),
        "concurrent": Workload(f"durable append, {sizes.writers} writers", "append", partial(_write, many)),
        "load": Workload(f"load {count}, appended one by one", "load", load, singly),
        "load-batch": Workload(
            f"load {count}, appended at once", "load", load, partial(_fill, history, len(history))
        ),
        "last": Workload(f"last {_LAST} of {count}", "load", partial(_read, history, _LAST, 200), singly),
    }


def _texts(count: int, size: int, seed: int = 0) -> list[str]:
    """Texts of `size` bytes, numbered so that a lost or misplaced one shows."""
    pick, words = random.Random(seed).choices, _WORDS.split()
    return [f"{seed}.{index} {' '.join(pick(words, k=size // 2))}"[:size] for index in range(count)]


def _check(store: Contender, loaded: Sequence[Any], expected: list[str]) -> None:
    if [store.text(message) for message in loaded] != expected:
        raise WrongResult(f"{type(store).__name__} did not give back the {len(expected)} expected messages")


async def _fill(texts: list[str], batch: int, store: Contender) -> None:
    for start in range(0, len(texts), batch):
        await store.append("history", [store.message(text) for text in texts[start : start + batch]])


async def _read(texts: list[str], last: int | None, repeats: int, store: Contender, _round: int) -> float:
    await store.load("history", 1)  # Opening the store is not part of a load.
    gc.collect()
    seconds = 0.0
    for _ in range(repeats):
        start = time.perf_counter()
        loaded = await store.load("history", last)
        seconds += time.perf_counter() - start
        _check(store, loaded, texts[-last:] if last else texts)
        del loaded  # Or the next load would pay for freeing this one.
    return seconds / repeats


async def _write(writers: list[list[str]], store: Contender, round_number: int) -> float:
    """Each list of texts is one task's, appended one by one to a session of its own."""
    sessions = {f"round{round_number}-writer{index}": texts for index, texts in enumerate(writers)}
    messages = {id: [store.message(text) for text in texts] for id, texts in sessions.items()}

    async def write(id: str) -> None:
        for message in messages[id]:
            await store.append(id, [message])

    # Creating a session is not part of an append.
    await asyncio.gather(*(store.append(id, [store.message("first")]) for id in sessions))
    gc.collect()
    start = time.perf_counter()
    await asyncio.gather(*map(write, sessions))
    seconds = time.perf_counter() - start
    for id, texts in sessions.items():
        _check(store, await store.load(id), ["first", *texts])
    return seconds / sum(map(len, writers))
