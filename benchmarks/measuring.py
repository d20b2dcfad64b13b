"""What the suites share: scratch folders, fresh processes, and the gauges for time, memory, disk and stalls."""

import argparse
import asyncio
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

BACKENDS = {"JSONL": "sessions", "SQLite": "agents.db"}
_TICK = 0.001


class WrongResult(Exception):
    """A store gave back something other than what was put in."""


def expect(right: bool, what: str) -> None:
    """Stop the run, since the time of a wrong answer means nothing."""
    if not right:
        raise WrongResult(f"a store did not give back {what}")


def positive(text: str) -> int:
    """An option's value as a count."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


@contextmanager
def scratch(parent: str | Path | None = None) -> Iterator[Path]:
    """A new folder that is removed afterwards. The default place is often in memory, where a sync is free."""
    with tempfile.TemporaryDirectory(prefix="agentstate-bench-", dir=parent) as folder:
        yield Path(folder).absolute()


def in_turn(items: Sequence[T], round_number: int) -> list[T]:
    """Each goes first in its turn, so that drift in the machine's speed favours none."""
    first = round_number % len(items)
    return [*items[first:], *items[:first]]


def paired_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """The median of the ratios within each round. Two medians could come from a slow and a fast spell."""
    return statistics.median(one / other for one, other in zip(above, below, strict=True))


def p99(values: Sequence[float]) -> float:
    """The 99th percentile by rank, which is the largest of up to 100 values."""
    return sorted(values)[len(values) * 99 // 100]


def disk_bytes(folder: Path) -> int:
    """The size of all files below a folder."""
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def peak_megabytes() -> float:
    """The largest resident size that this process has had."""
    if sys.platform == "linux":  # There, getrusage would count the peak of the parent too.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def apart(function: Callable[..., Coroutine[Any, Any, T]], *arguments: object, start: str = "spawn") -> T:
    """Run a coroutine function in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(_run, function, *arguments).result()


def _run(function: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> T:
    return asyncio.run(function(*arguments))


class Stalls:
    """Within `with`, a timer ticks each millisecond. `longest` is the longest gap, in seconds."""

    longest = 0.0

    def __enter__(self) -> None:
        self._last = time.perf_counter()
        self._tick()

    def _tick(self) -> None:
        now = time.perf_counter()
        self.longest, self._last = max(self.longest, now - self._last), now
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self.longest = max(self.longest, time.perf_counter() - self._last)
