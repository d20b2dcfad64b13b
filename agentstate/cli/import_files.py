"""`agentstate import`."""

from typing import Annotated

import typer

from agentstate import connect
from agentstate.cli import output
from agentstate.cli.options import JsonOption, StoreOption
from agentstate.cli.progress import progress_bar
from agentstate.importing import ImportResult, import_paths
from agentstate.records.base import counted


async def import_files(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="JSON, JSON Lines or SQLite files, or folders.")
    ],
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store transcripts as sessions.

    The format is detected. Sources are only read, and importing again adds nothing.
    """
    async with connect(location) as store:
        with progress_bar("Importing") as advance:
            results = await import_paths(store, paths, on_progress=advance)
    for result in results:
        _print(result, problems_only=as_json)
    if as_json:
        output.as_json(results)
    elif len(results) > 1 or any(len(result.sessions) != 1 or result.skipped for result in results):
        output.line(_totals(results))
    if any(result.error for result in results):
        raise typer.Exit(1)


def _print(result: ImportResult, *, problems_only: bool) -> None:
    for session in [] if problems_only else result.sessions:
        verdict = ("imported as ", "green") if session.created else ("already stored as ", "dim")
        details = f" ({session.format}, {counted(session.message_count, 'message')})"
        output.line(f"{result.file}: ", verdict, (session.id, "bold"), details)
    for note in result.skipped:
        output.warning(f"{result.file}: {note}")
    if result.error:
        output.error(f"{result.file}: {result.error}")


def _totals(results: list[ImportResult]) -> str:
    created = [session.created for result in results for session in result.sessions]
    skipped = sum(len(result.skipped) for result in results)
    failed = sum(bool(result.error) for result in results)
    return (
        f"{counted(sum(created), 'session')} imported, {created.count(False)} already stored, "
        f"{skipped} skipped, {counted(failed, 'file')} failed"
    )
