"""Reading sessions and lists of them."""

import builtins

import asyncpg

from agentstate.backends.base import Changes, Listing, Selection, Sink
from agentstate.backends.columns import blob, micros, unblob
from agentstate.backends.postgres import rows
from agentstate.backends.postgres.schema import Connection
from agentstate.backends.postgres.settings import Settings
from agentstate.errors import AgentStateError, CorruptSession, SessionNotFound, StorageError
from agentstate.records.meta import ListOptions, SessionMeta

_PAGE_BYTES = 2 * 1024 * 1024
_LISTED_AT_ONCE = 2000


class Reading:
    """One read. It remembers how far it got, so that after a lost connection it goes on without a repeat."""

    def __init__(self, settings: Settings, id: str, selection: Selection, sink: Sink) -> None:
        self._settings, self._id, self._selection, self._sink = settings, id, selection, sink
        self._statement = settings.sql("SELECT * FROM @read($1, $2, $3, $4, $5, $6)")
        self._first: asyncpg.Record | None = None
        self._next = 0

    async def run(self, connection: Connection) -> SessionMeta:
        """Most reads are one page, and so one statement. A longer one takes a snapshot for the rest."""
        selection = self._selection
        while True:
            first = self._first or await self._page(
                connection, selection.start, selection.stop, selection.last
            )
            if first["log"] is None:
                raise SessionNotFound(self._id)
            meta = rows.meta_of(first, self._id, self._settings.location)
            if first["next"] >= first["high"]:
                self._feed(first)
                return meta
            async with connection.transaction(isolation="repeatable_read", readonly=True):
                if await self._rest(connection, first):
                    return meta

    async def _rest(self, connection: Connection, first: asyncpg.Record) -> bool:
        """False if the log was replaced after its first page, which nobody has seen yet."""
        while self._first is None or self._next < first["high"]:
            page = await self._page(connection, self._next or first["next"], first["high"], None)
            if page["log"] != first["log"]:
                if self._first is None:
                    return False
                raise StorageError(
                    f"session {self._id!r} was replaced while the connection was down; read it again"
                )
            if self._first is None:
                self._first = first
                self._feed(first)
            self._feed(page)
        return True

    async def _page(
        self, connection: Connection, start: int, stop: int | None, last: int | None
    ) -> asyncpg.Record:
        tracks = self._selection.tracks
        wanted = None if tracks is None else list(tracks)
        (page,) = await connection.fetch(
            self._statement, blob(self._id), start, stop, last, wanted, _PAGE_BYTES
        )
        return page

    def _feed(self, page: asyncpg.Record) -> None:
        location, payloads = self._settings.location, page["payloads"] or []
        if page["missing"] is not None:
            raise CorruptSession(self._id, location, f"position {page['missing']}", "the entry is missing")
        if (found := [*map(rows.checksum, payloads)]) != (page["checksums"] or []):
            position = next(
                at for at, a, b in zip(page["positions"], found, page["checksums"], strict=True) if a != b
            )
            raise CorruptSession(
                self._id, location, f"position {position}", "the entry does not match its checksum"
            )
        self._sink(page["positions"] or [], payloads)
        self._next = page["next"]


async def list_sessions(settings: Settings, options: ListOptions, connection: Connection) -> Listing:
    """A page of sessions. Only the metadata filter is applied outside SQL."""
    wanted = None if options.limit is None else options.offset + options.limit
    if wanted is not None and wanted <= _LISTED_AT_ONCE and not options.metadata:
        metas, errors = await _list(settings, options, wanted, wanted, connection)
    else:
        async with connection.transaction(isolation="repeatable_read", readonly=True):
            metas, errors = await _list(settings, options, wanted, _LISTED_AT_ONCE, connection)
    return metas[options.offset : wanted], errors


async def _list(
    settings: Settings, options: ListOptions, wanted: int | None, step: int, connection: Connection
) -> Listing:
    tests: dict[str, tuple[object, ...] | None] = {
        "owner = {}": None if options.owner is None else (rows.digest(options.owner),),
        "parent = {}": None if options.parent_id is None else (rows.digest(options.parent_id),),
        "updated_at > {}": (micros(options.updated_after),) if options.updated_after else None,
        "updated_at < {}": (micros(options.updated_before),) if options.updated_before else None,
    }
    after = (micros(options.after.updated_at), blob(options.after.id)) if options.after else None
    metas: builtins.list[SessionMeta] = []
    errors: builtins.list[AgentStateError] = []
    while wanted is None or len(metas) < wanted:
        given = {
            test: values
            for test, values in (tests | {"(updated_at, id) < ({}, {})": after}).items()
            if values
        }
        values = [value for each in given.values() for value in each]
        where = " AND ".join(given).format(*(f"${n + 1}" for n in range(len(values)))) or "true"
        statement = f"""SELECT id, sequence, entry_count, updated_at, checksum, meta FROM @sessions
            WHERE {where} ORDER BY updated_at DESC, id DESC LIMIT {step}"""
        found = await connection.fetch(settings.sql(statement), *values)
        for row in found:
            try:
                if options.matches(meta := rows.meta_of(row, unblob(row["id"]), settings.location)):
                    metas.append(meta)
            except CorruptSession as error:
                errors.append(error)
        if len(found) < step:
            break
        after = found[-1]["updated_at"], found[-1]["id"]
    return metas, errors


async def flagged(settings: Settings, owner: str | None, connection: Connection) -> list[str]:
    """The ids of the sessions with an open run."""
    statement = "SELECT id FROM @sessions WHERE open_run AND ($1::bytea IS NULL OR owner = $1)"
    return [unblob(row["id"]) for row in await connection.fetch(settings.sql(statement), rows.digest(owner))]


async def changes(settings: Settings, cursor: str | None, connection: Connection) -> Changes:
    """The cursor is a snapshot, and what has changed is what it did not see. No counter is shared."""
    unseen = "changed >= pg_snapshot_xmin($1::text::pg_snapshot) AND NOT pg_visible_in_snapshot(changed, $1::text::pg_snapshot)"
    statement = f"""SELECT pg_current_snapshot()::text,
        pg_snapshot_xmax(pg_current_snapshot()) >= pg_snapshot_xmax($1::text::pg_snapshot),
        ARRAY(SELECT id FROM @sessions WHERE {unseen}), ARRAY(SELECT digest FROM @deleted WHERE {unseen})"""
    ((snapshot, follows, written, deleted),) = await connection.fetch(settings.sql(statement), cursor)
    return Changes(snapshot, [*map(unblob, written)], deleted) if follows else Changes(snapshot, None)
