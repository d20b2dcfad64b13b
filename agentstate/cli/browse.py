"""The commands that only read: `list`, `tail`, `search` and `stats`."""

import enum
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, cast

import msgspec
import typer

from agentstate import (
    AgentStateError,
    InvalidValue,
    LoadOptions,
    Message,
    Session,
    SessionEntry,
    StreamChunk,
)
from agentstate.cli import output
from agentstate.cli.options import (
    JsonOption,
    OwnerOption,
    SessionArgument,
    StoreOption,
    existing_session,
    existing_store,
    moment,
    resolve_id,
)
from agentstate.records.base import counted

if TYPE_CHECKING:
    from agentstate import SessionHit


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
        unreadable: list[AgentStateError] = []
        runs = await store.runs(owner=owner, on_error=unreadable.append)
    statuses: dict[str, str] = {meta.id: "idle" for meta in metas}
    statuses.update((run.session_id, run.status) for run in runs if run.session_id in statuses)
    for error in unreadable:
        if (id := getattr(error, "session_id", None)) in statuses:
            statuses[id] = "unreadable"
        if id in statuses or (id is None and str(error) not in map(str, errors)):
            errors.append(error)
    if as_json:
        output.as_json([msgspec.to_builtins(meta) | {"status": statuses[meta.id]} for meta in metas])
    elif metas:
        output.print_sessions(metas, statuses)
    elif not errors:
        output.line("No sessions." if owner is None else f"No sessions of the owner {owner!r}.", stderr=True)
    output.fail_with(errors)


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
    show = output.as_json if as_json else output.print_entry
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
    from agentstate import SessionSearchOptions, TantivyIndex, WhooshIndex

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
        with output.progress_bar("Indexing") as advance:
            hits = await store.search(" ".join(query), options, on_progress=advance, on_error=errors.append)
    if as_json:
        output.as_json([{name: value for name, value in vars(hit).items() if name[0] != "_"} for hit in hits])
    elif hits:
        output.lines([row for hit in hits for row in (_heading(hit), ["  ", *_highlighted(hit)])])
    else:
        output.line("Nothing was found.", stderr=True)
    output.fail_with(errors)


def _heading(hit: "SessionHit") -> list[output.Span]:
    place = "title"
    if entry := hit.entry:
        speaker = entry.role if isinstance(entry, Message) else entry.entry_type
        place = f"[{hit.position}] {speaker}  {output.when(entry.timestamp)}"
    return [
        (hit.session_id, "bold"),
        f"  {hit.session_title}" if hit.session_title else "",
        (f"  {place}", "dim"),
    ]


def _highlighted(hit: "SessionHit") -> Iterator[output.Span]:
    def piece(start: int, end: int | None) -> str:
        return re.sub(r"[ \t\r\n]+", " ", hit.snippet[start:end])

    done = 0
    for start, end in hit.matches:
        yield piece(done, start)
        yield piece(start, end), "bold yellow"
        done = end
    yield piece(done, None)


async def stats(
    prefix: Annotated[str | None, typer.Argument(metavar="[SESSION]", help="Default: all sessions.")] = None,
    owner: OwnerOption = None,
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only sessions with this; may be repeated.")
    ] = None,
    since: Annotated[
        datetime | None, typer.Option(parser=moment, metavar="TIME", help="From this time, or age.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(parser=moment, metavar="TIME", help="Before this time, or age.")
    ] = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count entries, messages, tool calls, tokens and cost."""
    from agentstate.log import usage

    errors: list[AgentStateError] = []
    groups = ("entries", "messages", "models", "tool_calls", "usage")
    counts = {group: Counter[str]() for group in groups}
    async with existing_store(location) as store:
        ids: list[str] = []
        if prefix is not None:
            if owner is not None or metadata:
                raise InvalidValue("give a session, or else --owner and --metadata, but not both")
            ids.append(await resolve_id(store, prefix))
            totals = await usage.of_session(store, ids[0], since, until)
        else:
            wanted = dict(map(_key_and_value, metadata or ()))
            totals = await usage.of_store(store, owner, wanted, since, until, errors.append, ids.extend)
        if totals.requests:
            counts["usage"].update(msgspec.to_builtins(totals))
        with output.progress_bar("Counting") as advance:
            for done, id in enumerate(ids, 1):
                try:
                    async for entry in store.session(id).iterate():
                        if (not since or entry.timestamp >= since) and (not until or entry.timestamp < until):
                            _count(entry, counts)
                except AgentStateError as error:
                    if str(error) not in map(str, errors):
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


def _key_and_value(pair: str) -> tuple[str, Any]:
    """The value is JSON if it can be read as such, and otherwise text."""
    key, equals, value = pair.partition("=")
    if not equals:
        raise InvalidValue(f"--metadata takes KEY=VALUE, not {pair!r}")
    try:
        return key, json.loads(value)
    except (ValueError, RecursionError):
        return key, value


def _count(entry: SessionEntry, counts: dict[str, Counter[str]]) -> None:
    counts["entries"][entry.entry_type] += 1
    if isinstance(entry, Message):
        counts["messages"][entry.role] += 1
        counts["models"].update([entry.model] if entry.model else [])
        counts["tool_calls"].update(call.name for call in entry.tool_calls)
