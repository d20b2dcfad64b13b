"""`agentstate stats`."""

from collections import Counter
from typing import Annotated

import msgspec
import typer

from agentstate import AgentStateError, Message, SessionEntry, UsageTotals
from agentstate.cli import output
from agentstate.cli.options import JsonOption, OwnerOption, StoreOption, existing_store, resolve_id
from agentstate.cli.progress import progress_bar
from agentstate.records.base import counted


async def stats(
    prefix: Annotated[str | None, typer.Argument(metavar="[SESSION]", help="Default: all sessions.")] = None,
    owner: OwnerOption = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count entries, messages, tool calls, tokens and cost."""
    errors: list[AgentStateError] = []
    groups = ("entries", "messages", "models", "tool_calls", "usage")
    counts = {group: Counter[str]() for group in groups}
    async with existing_store(location) as store:
        ids = (
            [await resolve_id(store, prefix)]
            if prefix
            else [meta.id for meta in await store.list(owner=owner, on_error=errors.append)]
        )
        with progress_bar("Counting") as advance:
            for done, id in enumerate(ids, 1):
                try:
                    async for entry in store.session(id).iterate():
                        _count(entry, counts)
                except AgentStateError as error:
                    errors.append(error)
                advance(done, len(ids))
    if as_json:
        output.as_json({"sessions": len(ids), **{group: dict(tally) for group, tally in counts.items()}})
    else:
        output.line(counted(len(ids), "session"))
        for group, tally in counts.items():
            if rows := [[name, f"{round(number, 4):,}"] for name, number in tally.most_common() if number]:
                output.line()
                output.table([group.upper().replace("_", " "), ""], rows)
    output.fail_with(errors)


def _count(entry: SessionEntry, counts: dict[str, Counter[str]]) -> None:
    counts["entries"][entry.entry_type] += 1
    if isinstance(entry, Message):
        counts["messages"][entry.role] += 1
        counts["models"].update([entry.model] if entry.model else [])
        counts["tool_calls"].update(call.name for call in entry.tool_calls)
        if entry.usage or entry.cost is not None:
            counts["usage"].update(msgspec.to_builtins(UsageTotals.of([entry])))
