"""`agentstate import`."""

from typing import Annotated, Any

import typer

from agentstate import AgentStateError, SessionStore, connect
from agentstate.cli import output
from agentstate.cli.options import JsonOption, StoreOption
from agentstate.importing import import_file


async def import_files(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="JSON or JSON Lines files.")],
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store transcripts as sessions.

    The format is detected: OpenAI Chat, OpenAI Responses or Anthropic. Importing a file again adds nothing.
    """
    reports = []
    async with connect(location) as store:
        for file in files:
            reports.append(await _import(store, file))
            _print(reports[-1], problems_only=as_json)
    if as_json:
        output.as_json(reports)
    if any(report["error"] for report in reports):
        raise typer.Exit(1)


async def _import(store: SessionStore, file: str) -> dict[str, Any]:
    try:
        result = await import_file(store, file)
    except AgentStateError as error:
        return {"file": file, "sessions": [], "skipped": [], "error": str(error)}
    return {"file": file, "sessions": result.sessions, "skipped": result.skipped, "error": None}


def _print(report: dict[str, Any], *, problems_only: bool) -> None:
    file = report["file"]
    for session in [] if problems_only else report["sessions"]:
        verdict = ("imported as ", "green") if session.created else ("already stored as ", "dim")
        details = f" ({session.format}, {output.count(session.messages, 'message')})"
        output.line(f"{file}: ", verdict, (session.id, "bold"), details)
    for note in report["skipped"]:
        output.warning(f"{file}: {note}")
    if report["error"]:
        output.error(f"{file}: {report['error']}")
