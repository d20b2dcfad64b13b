"""`agentstate show`."""

from typing import Annotated

import typer

from agentstate.cli import output
from agentstate.cli.messages import print_message
from agentstate.cli.options import JsonOption, SessionArgument, StoreOption, existing_session


async def show(
    prefix: SessionArgument,
    last: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the last N messages.")] = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a session's messages."""
    async with existing_session(location, prefix) as session:
        meta, messages = await session.meta(), await session.messages(last)
    if as_json:
        output.as_json({"meta": meta, "messages": messages})
        return
    output.line((meta.id, "bold"), f"  {meta.title}" if meta.title else "")
    owner = f", owner {meta.owner}" if meta.owner else ""
    output.line((f"updated {output.when(meta.updated_at)}{owner}", "dim"))
    for message in messages:
        print_message(message)
