"""A run's results as tables for the terminal, and as JSON, Markdown and charts in a folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import rich.box
import rich.console
import rich.table

from benchmarks.charts import Bar, bar_chart
from benchmarks.peers import BASELINE
from benchmarks.results import Race, Results, Verdict
from benchmarks.workloads import NAMES


class _Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


def show(results: Results) -> None:
    """Print the tables, with the targets last."""
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    for title, headings, rows in _tables(results):
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
        for heading in headings:
            table.add_column(heading, overflow="fold")
        for row in rows:
            table.add_row(*row)
        console.print(title, style="bold")
        console.print(table)
    console.print("\n".join(_notes(results)))


def write(results: Results, backends: dict[str, str], folder: Path) -> None:
    """Write results.json, results.md, and the charts that the run has figures for."""
    (folder / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    parts = [_markdown(table) for table in _tables(results)]
    parts.append("\n".join(f"- {note}" for note in _notes(results)))
    (folder / "results.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    for name, title, groups in _charts(results, backends):
        if groups := {heading: bars for heading, bars in groups.items() if bars}:
            (folder / name).write_text(bar_chart(title, groups), encoding="utf-8")
        else:
            (folder / name).unlink(missing_ok=True)  # An earlier run's chart would pass for this one's.


def _markdown(table: _Table) -> str:
    rows = [table.headings, ["---"] * len(table.headings), *table.rows]
    return f"### {table.title}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _notes(results: Results) -> list[str]:
    machine = ", ".join(f"{name} {value}" for name, value in results.machine.items())
    rounds, size = results.options["rounds"], results.options["message_bytes"]
    run = f"Rounds: {rounds}; {size:,}-byte messages; {results.seconds:.0f} s in all"
    return [*results.notes, f"{run}. {machine}."]


def _cell(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else _cell(seconds * 1000, "{:.3f} ms" if seconds < 0.01 else "{:,.1f} ms")


def _title(race: Race) -> str:
    return race.title[0].upper() + race.title[1:] + (" (capped)" if race.capped else "")


def _outcome(verdict: Verdict) -> str:
    if verdict.met is None:
        return "not measured"
    return ("met" if verdict.met else "MISSED") + ("" if verdict.full_size else ", not at the target's size")


def _tables(results: Results) -> Iterator[_Table]:
    headings = [
        "Store",
        "Median",
        "Spread",
        "Speed",
        "Median call",
        "99th percentile",
        "Memory",
        "Stall",
        "Disk",
    ]
    for race in results.races:
        rows = [
            [
                name,
                _ms(each.median),
                f"±{each.spread:.0%}",
                _cell(each.speed, "{:.2f}x"),
                _ms(each.call_median),
                _ms(each.call_p99),
                _cell(each.peak_megabytes, "+{:.0f} MB"),
                _cell(each.longest_stall and each.longest_stall * 1000, "{:.0f} ms"),
                _cell(each.disk, "{:.2f}x"),
            ]
            for name, each in race.figures.items()
        ]
        shown = [
            column for column in range(len(headings)) if any(row[column] != _cell(None, "") for row in rows)
        ]
        yield _Table(
            _title(race), [headings[at] for at in shown], [[row[at] for at in shown] for row in rows]
        )
    if results.growth:
        rows = [
            [each.title, each.store, _ms(each.small), _ms(each.large), f"{each.ratio:.2f}x"]
            for each in results.growth
        ]
        yield _Table("Cost as a store grows", ["Call", "Store", "Small", "Large", "Cost"], rows)
    if results.memory:
        rows = [
            [
                each.store,
                f"{each.appends:,}",
                f"{each.sessions:,}",
                *(f"{mb:.1f} MB" for mb in (each.peaks[1], each.peaks[-1])),
            ]
            for each in results.memory
        ]
        yield _Table(
            "Peak memory while appending",
            ["Store", "Appends", "Sessions", "After a fifth", "At the end"],
            rows,
        )
    if results.gauges:
        rows = [
            [each.title, each.store, f"{each.value:.1f}{each.unit}", each.detail] for each in results.gauges
        ]
        yield _Table("Stalls and streaming", ["Measure", "Store", "Value", "Detail"], rows)
    if results.targets:
        rows = [
            [
                each.target,
                each.store,
                each.bound,
                each.measured or "-",
                _outcome(each),
                each.faster_peer or "",
            ]
            for each in results.targets
        ]
        headings = ["Target", "Store", "Bound", "Measured", "Result", "Over faster peers"]
        width = len(headings) - (not any(each.faster_peer for each in results.targets))
        yield _Table(
            f"Targets, with speed over {BASELINE} unless they name another",
            headings[:width],
            [row[:width] for row in rows],
        )


def _charts(results: Results, backends: dict[str, str]) -> Iterator[tuple[str, str, dict[str, list[Bar]]]]:
    def speeds(race: Race) -> list[Bar]:
        return [Bar(name, each.speed, each.role) for name, each in race.figures.items() if each.speed]

    def disks(race: Race) -> list[Bar]:
        return [Bar(name, each.disk, each.role) for name, each in race.figures.items() if each.disk]

    speed = f"Speed over {BASELINE}: longer is better"
    yield (
        "speed.svg",
        speed,
        {_title(race): speeds(race) for race in results.races if not race.capped and race.workload in NAMES},
    )
    yield "speed-capped.svg", speed, {_title(race): speeds(race) for race in results.races if race.capped}
    title = "Disk over plain JSON: shorter is better"
    yield "disk.svg", title, {_title(race): disks(race) for race in results.races}
    costs: dict[str, list[Bar]] = {}
    for each in results.growth:
        # A first page on JSONL could dwarf the rest.
        if each.workload != "tenfold" and (each.workload, backends[each.store]) != ("page", "JSONL"):
            costs.setdefault(each.store, []).append(Bar(each.workload, each.ratio))
    yield "growth.svg", "Cost in a large store over a small one: shorter is better", costs
