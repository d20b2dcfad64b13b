"""`agentstate delete` and `agentstate prune`."""

from datetime import datetime
from functools import partial
from typing import Annotated

import typer

from agentstate import AgentStateError
from agentstate.cli import output
from agentstate.cli.list_sessions import print_sessions
from agentstate.cli.options import (
    JsonOption,
    OwnerOption,
    StoreOption,
    YesOption,
    confirm,
    existing_store,
    moment,
    resolve_id,
)
from agentstate.cli.progress import progress_bar
from agentstate.records.base import counted


async def delete(
    prefixes: Annotated[list[str], typer.Argument(metavar="SESSION...", help="Ids, or the starts of them.")],
    yes: YesOption = False,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete sessions for good."""
    async with existing_store(location) as store:
        ids = list(dict.fromkeys([await resolve_id(store, prefix) for prefix in prefixes]))
        confirm(f"Delete {', '.join(ids)} for good?", yes)
        deleted = [id for id in ids if await store.delete(id)]
    output.result({"deleted": deleted}, f"Deleted {counted(len(deleted), 'session')}.", as_json)


async def prune(
    older_than: Annotated[
        datetime | None,
        typer.Option(parser=moment, metavar="TIME", help="Last written before this time, or age."),
    ] = None,
    keep: Annotated[int | None, typer.Option(min=0, metavar="N", help="Not among the newest N.")] = None,
    owner: OwnerOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be deleted.")] = False,
    yes: YesOption = False,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete the sessions that meet every condition given. Paused and live runs are spared."""
    if older_than is None and keep is None and owner is None:
        raise typer.BadParameter("give --older-than, --keep or --owner")
    errors: list[AgentStateError] = []
    async with existing_store(location) as store:
        pruning = partial(store.prune, older_than=older_than, keep=keep, owner=owner)
        if not (dry_run or yes) and (due := (await pruning(dry_run=True, on_error=lambda _: None)).deleted):
            confirm(f"Delete {counted(len(due), 'session')} for good? (--dry-run lists them.)", yes)
            yes = True
        with progress_bar("Pruning") as advance:
            deleted, spared = await pruning(
                dry_run=dry_run or not yes, on_progress=advance, on_error=errors.append
            )
    if dry_run and deleted and not as_json:
        print_sessions(deleted)
    text = f"{'Would delete' if dry_run else 'Deleted'} {counted(len(deleted), 'session')}; {len(spared)} spared."
    ids = {"deleted": [meta.id for meta in deleted], "spared": [meta.id for meta in spared]}
    output.result({**ids, "dry_run": dry_run}, text, as_json)
    output.fail_with(errors)
