"""`agentstate list`."""

from typing import Annotated

import typer

from agentstate import AgentStateError, SessionMeta
from agentstate.cli import output
from agentstate.cli.options import JsonOption, OwnerOption, StoreOption, existing_store


async def list_sessions(
    owner: OwnerOption = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the newest N.")] = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List sessions, most recently written first."""
    errors: list[AgentStateError] = []
    async with existing_store(location) as store:
        metas = await store.list(owner=owner, limit=limit, on_error=errors.append)
    if as_json:
        output.as_json(metas)
    elif metas:
        print_sessions(metas)
    elif not errors:
        output.line("No sessions." if owner is None else f"No sessions of the owner {owner!r}.", stderr=True)
    output.fail_with(errors)


def print_sessions(metas: list[SessionMeta]) -> None:
    """A table of sessions."""
    output.table(["ID", "UPDATED", "ENTRIES", "OWNER", "TITLE"], [_row(meta) for meta in metas])


def _row(meta: SessionMeta) -> list[str]:
    return [meta.id, output.when(meta.updated_at), str(meta.entry_count), meta.owner or "-", meta.title]
