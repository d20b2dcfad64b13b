"""`agentstate copy`."""

from typing import Annotated

import typer

from agentstate import connect
from agentstate.cli import output
from agentstate.cli.options import JsonOption, StoreOption, existing_store, resolve_id
from agentstate.cli.progress import progress_bar
from agentstate.records.base import counted


async def copy(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="The store to copy to. It is made if need be.")
    ],
    location: StoreOption = None,
    sessions: Annotated[
        list[str] | None,
        typer.Option("--session", metavar="SESSION", help="Only this session; may be repeated."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace sessions that are different or newer in the target.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Copy sessions to another store, or bring a backup up to date."""
    async with existing_store(location) as source, connect(target) as destination:
        ids = [await resolve_id(source, each) for each in sessions] if sessions else None
        with progress_bar("Copying") as advance:
            result = await source.copy(
                destination, ids, overwrite=overwrite, on_progress=advance, on_error=lambda _: None
            )
    if as_json:
        errors = [str(error) for error in result.errors]
        output.as_json({"copied": result.copied, "unchanged": result.unchanged, "errors": errors})
    else:
        output.line(f"Copied {counted(len(result.copied), 'session')}; {len(result.unchanged)} up to date.")
    output.fail_with(result.errors)
