"""`agentstate search`."""

import enum
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, cast

import typer

from agentstate import AgentStateError, Message, SessionHit, SessionSearchOptions, TantivyIndex, WhooshIndex
from agentstate.cli import output
from agentstate.cli.options import JsonOption, OwnerOption, StoreOption, existing_store, moment, resolve_id
from agentstate.cli.progress import progress_bar


class Engine(enum.StrEnum):
    """The engines that can be named."""

    whoosh = "whoosh"
    tantivy = "tantivy"


async def search(
    query: Annotated[list[str], typer.Argument(help='Words, a question, or a "quoted phrase".')],
    session: Annotated[list[str] | None, typer.Option(help="Only this session; may be repeated.")] = None,
    owner: OwnerOption = None,
    role: Annotated[
        list[str] | None, typer.Option(help="Only messages with this role; may be repeated.")
    ] = None,
    types: Annotated[
        list[str] | None, typer.Option("--type", help="Only this entry type; may be repeated.")
    ] = None,
    since: Annotated[
        datetime | None, typer.Option(parser=moment, metavar="TIME", help="From this time, or age.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(parser=moment, metavar="TIME", help="Up to this time, or age.")
    ] = None,
    all_terms: Annotated[bool, typer.Option("--all-terms", help="Every word must be in the entry.")] = False,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The best N hits.")] = 10,
    engine: Annotated[Engine | None, typer.Option(help="Default: the store's own.")] = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find what was said in any session."""
    errors: list[AgentStateError] = []
    async with existing_store(location) as store:
        if engine:
            store.use_index(TantivyIndex() if engine is Engine.tantivy else WhooshIndex())
        options = SessionSearchOptions(
            session_ids=[await resolve_id(store, prefix) for prefix in session] if session else None,
            owner=owner,
            roles=cast(Any, role or None),
            entry_types=types or None,
            start_time=since,
            end_time=until,
            all_terms=all_terms,
            max_results=limit,
        )
        with progress_bar("Indexing") as advance:
            hits = await store.search(" ".join(query), options, on_progress=advance, on_error=errors.append)
    if as_json:
        output.as_json([{name: value for name, value in vars(hit).items() if name[0] != "_"} for hit in hits])
    elif hits:
        output.lines([row for hit in hits for row in (_heading(hit), ["  ", *_highlighted(hit)])])
    else:
        output.line("Nothing was found.", stderr=True)
    output.fail_with(errors)


def _heading(hit: SessionHit) -> list[output.Span]:
    place = "title"
    if entry := hit.entry:
        speaker = entry.role if isinstance(entry, Message) else entry.entry_type
        place = f"[{hit.position}] {speaker}  {output.when(entry.timestamp)}"
    return [
        (hit.session_id, "bold"),
        f"  {hit.session_title}" if hit.session_title else "",
        (f"  {place}", "dim"),
    ]


def _highlighted(hit: SessionHit) -> Iterator[output.Span]:
    def piece(start: int, end: int | None) -> str:
        return re.sub(r"[ \t\r\n]+", " ", hit.snippet[start:end])

    done = 0
    for start, end in hit.matches:
        yield piece(done, start)
        yield piece(start, end), "bold yellow"
        done = end
    yield piece(done, None)
