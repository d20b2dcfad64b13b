"""`agentstate tail`."""

from collections.abc import Callable
from typing import Annotated

import typer

from agentstate import LoadOptions, Message, Session, SessionEntry, StreamChunk
from agentstate.cli import output
from agentstate.cli.messages import print_entry
from agentstate.cli.options import SessionArgument, StoreOption, existing_session


async def tail(
    prefix: SessionArgument,
    last: Annotated[
        int, typer.Option("--last", "-n", min=0, metavar="N", help="Start with the last N entries.")
    ] = 10,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until Ctrl-C.")] = False,
    location: StoreOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each entry.")] = False,
) -> None:
    """Print the end of a session's log, with every kind of entry."""
    show = output.as_json if as_json else print_entry
    async with existing_session(location, prefix) as session:
        count = (await session.meta()).entry_count
        entries = await session.entries(LoadOptions(before_position=count, last_n_entries=last))
        for entry in entries if as_json else _without_finished_streams(entries):
            show(entry)
        if follow:
            await output.until_closed(_follow(session, count - 1, show))


async def _follow(session: Session, after: int, show: Callable[[SessionEntry], None]) -> None:
    async for entry in session.follow(after):
        show(entry)


def _without_finished_streams(entries: list[SessionEntry]) -> list[SessionEntry]:
    replies = (
        at for at, each in enumerate(entries) if isinstance(each, Message) and each.role == "assistant"
    )
    last_reply = max(replies, default=-1)
    return [each for at, each in enumerate(entries) if at > last_reply or not isinstance(each, StreamChunk)]
