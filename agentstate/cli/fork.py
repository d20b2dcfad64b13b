"""`agentstate fork`."""

from typing import Annotated

import typer

from agentstate import InvalidValue, SequenceConflict
from agentstate.cli import output
from agentstate.cli.options import JsonOption, SessionArgument, StoreOption, existing_session


async def fork(
    prefix: SessionArgument,
    at: Annotated[
        int | None, typer.Option(min=0, metavar="POSITION", help="Take the entries before this.")
    ] = None,
    id: Annotated[str | None, typer.Option(help="The new session's id. Default: a new one.")] = None,
    title: Annotated[str | None, typer.Option(help="Its title. Default: the parent's.")] = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start a new session as a copy of another, and print its id."""
    async with existing_session(location, prefix) as session:
        try:
            meta = await (await session.fork(at, id=id, title=title)).meta()
        except SequenceConflict as error:
            raise InvalidValue(f"there is already a session {id!r}") from error
    output.result(meta, meta.id, as_json)
