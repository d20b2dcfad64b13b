"""`agentstate verify`."""

from typing import Annotated

import msgspec
import typer

from agentstate import DamageReport
from agentstate.cli import output
from agentstate.cli.options import JsonOption, StoreOption, existing_store
from agentstate.cli.progress import progress_bar
from agentstate.records.base import counted


async def verify(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[SESSION]...", help="Whole ids. Default: all.")
    ] = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every checksum. The exit status is 1 if anything is damaged."""
    async with existing_store(location) as store:
        with progress_bar("Verifying") as advance:
            result = await store.verify(ids or None, on_progress=advance)
    if as_json:
        output.as_json({"ok": result.ok, **msgspec.to_builtins(result)})
    else:
        for fault in result.faults:
            output.line(("damaged: ", "bold red"), f"{fault.place}: {fault.problem}")
        for report in result.damaged:
            show_report(report, "is damaged")
        for report in result.torn:
            size = counted(report.torn_bytes, "byte")
            output.line(f"{report.session_id} ends with an unfinished write of {size}, which is no damage")
        verdict = "no damage" if result.ok else f"{len(result.damaged) + len(result.faults):,} damaged"
        advice = " `agentstate repair` saves what is intact." if result.damaged else ""
        output.line(f"Checked {counted(result.checked, 'session')}: {verdict}.{advice}")
    if not result.ok:
        raise typer.Exit(1)


def show_report(report: DamageReport, verdict: str) -> None:
    """Print a session's damaged places, and what they cost."""
    notes = [f"{fault.place}: {fault.problem}" for fault in report.faults]
    if report.lost:
        spans = (str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in report.lost)
        notes.append(f"lost positions: {', '.join(spans)}{', and maybe more' if report.end_unknown else ''}")
    if report.description_lost:
        notes.append("lost the latest description: check the title, owner and metadata")
    if report.abandoned_run:
        notes.append(f"ended the run {report.abandoned_run}: check what its tools did")
    if report.original:
        notes.append(f"the original is in {report.original}")
    output.lines([[(report.session_id, "bold"), f" {verdict}"], *([f"  {note}"] for note in notes)])
