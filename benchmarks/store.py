"""Appends and loads on JSONL and SQLite, beside the OpenAI Agents SDK's SQLiteSession."""

import argparse
import asyncio
import dataclasses
import os
import platform
import sqlite3
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.contenders import CONTENDERS, PEER, Contender, Skipped
from benchmarks.workloads import Sizes, Workload, workloads

Timings = dict[str, list[float]]  # A contender's name, to the seconds per operation in each round.


def main(argv: Sequence[str]) -> None:
    """Run the suite and print its table."""
    options = _parser().parse_args(argv)
    sizes = Sizes(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Sizes)})
    chosen = [work for name, work in workloads(sizes).items() if not options.only or name in options.only]
    with tempfile.TemporaryDirectory(prefix="agentstate-bench-", dir=options.dir) as folder:
        results = asyncio.run(_run(chosen, options.rounds, Path(folder)))
    Console(width=150).print(_table(results))
    print(
        f"Medians of {options.rounds} interleaved rounds, ± half their range; {sizes.message_bytes}-byte "
        f"messages; every write synced.\nPython {platform.python_version()}, SQLite "
        f"{sqlite3.sqlite_version}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores."
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks store", description=__doc__)
    names = list(workloads(Sizes(1, 1, 1, 1, 1)))
    parser.add_argument("--only", action="append", choices=names, help="one workload; may be repeated")
    parser.add_argument("--rounds", type=_positive, default=5, metavar="N", help="default: 5")
    for field in dataclasses.fields(Sizes):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(
            flag, type=_positive, default=field.default, metavar="N", help="default: %(default)s"
        )
    # Not the temporary folder: that is often in memory, where a sync costs nothing.
    parser.add_argument("--dir", default=".", help="a folder on the disk to measure; default: this one")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


@asynccontextmanager
async def _opened(name: str, parent: Path) -> AsyncIterator[Contender]:
    folder = parent / name
    folder.mkdir(parents=True, exist_ok=True)
    store = CONTENDERS[name](folder)
    try:
        yield store
    finally:
        await store.close()


async def _available(folder: Path) -> list[str]:
    names = []
    for name in CONTENDERS:
        try:
            async with _opened(name, folder):
                names.append(name)
        except Skipped as reason:
            print(f"{name} skipped: {reason}")
    return names


async def _run(chosen: list[Workload], rounds: int, root: Path) -> dict[Workload, Timings]:
    names = await _available(root / "probe")
    filled: dict[object, Path] = {}  # Workloads that read the same history share it.
    results = {}
    for index, workload in enumerate(chosen):
        print(f"[{index + 1}/{len(chosen)}] {workload.title}", file=sys.stderr)
        folder = root / str(index)
        if workload.fill and workload.fill not in filled:
            filled[workload.fill] = folder
            for name in names:
                async with _opened(name, folder) as store:
                    await workload.fill(store)
        results[workload] = await _measure(workload, names, rounds, filled.get(workload.fill, folder))
    return results


async def _measure(workload: Workload, names: list[str], rounds: int, folder: Path) -> Timings:
    """The contenders take turns at going first, so that drift in the machine's speed favours none."""
    timings: Timings = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            async with _opened(name, folder) as store:
                timings[name].append(await workload.measure(store, number))
    return timings


def _table(results: dict[Workload, Timings]) -> Table:
    ours = [name for name in CONTENDERS if name != PEER]
    table = Table("Work", box=box.MARKDOWN)
    for heading in [*CONTENDERS, *(f"{name} speed" for name in ours)]:
        table.add_column(heading, justify="right")
    for workload, timings in results.items():
        times = [_time(timings[name]) if name in timings else "skipped" for name in CONTENDERS]
        table.add_row(f"{workload.title} (per {workload.unit})", *times, *(_ratio(timings, n) for n in ours))
    return table


def _time(seconds: list[float]) -> str:
    median = statistics.median(seconds)
    return f"{median * 1000:.3f} ms ±{(max(seconds) - min(seconds)) / 2 / median:.0%}"


def _ratio(timings: Timings, name: str) -> str:
    if PEER not in timings:
        return "-"
    return f"{statistics.median(timings[PEER]) / statistics.median(timings[name]):.2f}x"
