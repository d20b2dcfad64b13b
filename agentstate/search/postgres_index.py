"""The index of a PostgreSQL store, in tables beside the store's own, which all its workers share."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

import anyio.to_thread
import asyncpg
import msgspec
import xxhash

from agentstate.backends.columns import blob
from agentstate.backends.postgres.connection import Link
from agentstate.backends.postgres.schema import Connection, lock_number, meta_of
from agentstate.backends.postgres.settings import Settings
from agentstate.errors import CorruptSession
from agentstate.search import words
from agentstate.search.file_index import WhooshIndex
from agentstate.search.index import (
    TITLE,
    Batch,
    Candidate,
    Document,
    Filters,
    Found,
    IndexLost,
    Progress,
    SearchIndex,
    Turn,
    Update,
)
from agentstate.search.ranking import Bm25
from agentstate.search.searcher import session_id
from agentstate.search.words import Phrase, Query

_LAYOUT = 1
"""Raise this with any change to what the tables hold."""

_NAMES = ("search_format", "search_sessions", "search_documents", "search_totals")
# `terms` has a document's `length` words in order and then its extras. An array has none of tsvector's limits.
_TABLES = """
CREATE TABLE @search_format (version integer NOT NULL, identity text NOT NULL, reader text, bookmark text);
CREATE TABLE @search_sessions (key text COLLATE "C" PRIMARY KEY, progress bytea);
CREATE TABLE @search_documents (
    key text COLLATE "C",
    turn bigint,
    position bigint NOT NULL,
    time bigint NOT NULL,
    length integer NOT NULL,
    labels text[] COLLATE "C" NOT NULL,
    terms bigint[] NOT NULL,
    PRIMARY KEY (key, turn)
);
CREATE INDEX @@search_by_term ON @search_documents USING gin (terms, labels) WITH (gin_pending_list_limit = 512);
CREATE TABLE @search_totals (documents bigint NOT NULL, words bigint NOT NULL);
"""
# In order, so that no two workers deadlock. A session that is not indexed gets a row to lock.
_LOCK = """
INSERT INTO @search_sessions SELECT key FROM unnest($1::text[]) key ORDER BY key
ON CONFLICT (key) DO UPDATE SET progress = @@search_sessions.progress RETURNING key, progress
"""
_REMOVE = f"""
WITH whole AS (DELETE FROM @search_documents WHERE key = ANY ($1::text[]) RETURNING length),
    titles AS (DELETE FROM @search_documents WHERE key = ANY ($2::text[]) AND turn = {TITLE} RETURNING length)
SELECT count(*), coalesce(sum(length), 0) FROM (TABLE whole UNION ALL TABLE titles) gone
"""
# The totals are the sum of some rows. A writer folds those that nobody else holds into its own, so none waits.
_ADD = """
WITH added AS (
    INSERT INTO @search_documents SELECT key, turn, at, time, length, string_to_array(labels, ' '), terms::bigint[]
    FROM unnest($1::text[], $2::bigint[], $3::bigint[], $4::bigint[], $5::bigint[], $6::text[], $7::text[])
        AS given(key, turn, at, time, length, labels, terms)
    RETURNING length
), moved AS (
    UPDATE @search_sessions s SET progress = given.progress FROM unnest($8::text[], $9::bytea[]) given(key, progress)
    WHERE s.key = given.key AND s.key = ANY ($8)
), dropped AS (
    DELETE FROM @search_sessions WHERE key = ANY ($10::text[])
), folded AS (
    DELETE FROM @search_totals WHERE ctid = ANY (ARRAY(SELECT ctid FROM @search_totals FOR UPDATE SKIP LOCKED))
    RETURNING documents, words
)
INSERT INTO @search_totals SELECT coalesce(sum(documents), 0) - $11::bigint, coalesce(sum(words), 0) - $12::bigint
FROM (TABLE folded UNION ALL SELECT 1, length FROM added) parts
"""

decode_progress = msgspec.msgpack.Decoder(Progress).decode

T = TypeVar("T")
_Row = tuple[object, ...]
_Known = dict[str, Progress | None]

_REFUSED = asyncpg.InsufficientPrivilegeError, asyncpg.ReadOnlySQLTransactionError
_MISSING = asyncpg.UndefinedTableError, asyncpg.UndefinedColumnError


class _Unusable(Exception):
    """The tables are gone, or of another version."""


class _NotOurs(Exception):
    """This worker may not change the tables, or a newer release made them."""


def _version() -> int:
    return words.VERSION * 1000 + _LAYOUT


def number(term: str) -> int:
    """What stands for a term: quick to compare, and the same in a database of any encoding."""
    return xxhash.xxh3_64_intdigest(term.encode()) >> 1


def _rows(updates: Sequence[Update]) -> dict[str, list[_Row]]:
    """Each session's new documents as rows, made ready before any lock is taken."""

    def row(key: str, document: Document) -> _Row:
        position, turn, time, labels, (sequence, extras) = document
        terms = ",".join([str(number(term)) for term in sequence + extras])
        return key, turn, position, time, len(sequence), " ".join(labels), f"{{{terms}}}"

    return {each.key: [row(each.key, document) for document in each.documents] for each in updates}


class Tables:
    """Each method that writes needs a transaction."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._sql = settings, settings.sql

    async def count(self, connection: Connection) -> int:
        """How many of the tables there are."""
        count: int = await connection.fetchval(
            "SELECT count(*) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
            " WHERE nspname = $1 AND relname = ANY ($2::text[])",
            self._settings.schema,
            [self._settings.prefix + name for name in _NAMES],
        )
        return count

    async def drop_unusable(self, connection: Connection, *, spare_newer: bool) -> bool:
        """Drop the tables if they are incomplete or of another version. Returns whether there are none now."""
        await connection.execute("SELECT pg_advisory_xact_lock($1)", lock_number(self._settings, "search"))
        if (count := await self.count(connection)) == len(_NAMES):
            found = await connection.fetchval(self._sql("SELECT max(version) FROM @search_format")) or 0
            if found == _version() or (spare_newer and found > _version()):
                return False
        if count:
            await connection.execute(f"DROP TABLE IF EXISTS {', '.join(map(self._settings.name, _NAMES))}")
        return True

    async def make(self, connection: Connection) -> None:
        """Make the tables anew, unless another worker is first."""
        if await self.drop_unusable(connection, spare_newer=True):
            first = f"INSERT INTO @search_format VALUES ({_version()}, '{secrets.token_hex(16)}')"
            await connection.execute(self._sql(_TABLES + first))

    async def update(
        self, updates: Sequence[Update], rows: dict[str, list[_Row]], connection: Connection
    ) -> None:
        """Apply those that are due. Words that were read before an erasure do not come back."""
        known = await self._lock(connection, [each.key for each in updates])
        stored = await self._stored(connection, [each.after for each in updates])
        read = updates.generations if isinstance(updates, Batch) else {}
        due = [
            each
            for each in updates
            if known[each.key] == each.before
            and (
                not each.after or (each.after in stored and read.get(each.key) in (None, stored[each.after]))
            )
        ]
        await self._apply(connection, due, [row for each in due for row in rows[each.key]], known)

    async def erase(self, keys: Collection[str], connection: Connection) -> None:
        """Other workers start over only if a session is still there, since no write may tell them to index it."""
        known = await self._lock(connection, keys)
        gone = [Update(key, before, None, True, ()) for key, before in known.items() if before]
        await self._apply(connection, gone, [], known)
        if await self._stored(connection, known.values()):
            statement = "UPDATE @search_format SET identity = $1, reader = NULL, bookmark = NULL"
            await connection.execute(self._sql(statement), secrets.token_hex(16))

    async def _lock(self, connection: Connection, keys: Collection[str]) -> _Known:
        rows = await connection.fetch(self._sql(_LOCK), list(set(keys)))
        return {row["key"]: row["progress"] and decode_progress(row["progress"]) for row in rows}

    async def _stored(
        self, connection: Connection, sessions: Collection[Progress | None]
    ) -> dict[Progress, int]:
        """The generations of those that the store has."""
        by_id = {blob(session_id(each)): each for each in sessions if each}
        statement = self._sql("SELECT * FROM @sessions WHERE id = ANY ($1::bytea[])")
        found = {}
        for row in await connection.fetch(statement, list(by_id)):
            found[each := by_id[row["id"]]] = -1
            with contextlib.suppress(CorruptSession):
                found[each] = meta_of(row, session_id(each), self._settings.location).generation
        return found

    async def _apply(
        self, connection: Connection, updates: list[Update], rows: list[_Row], known: _Known
    ) -> None:
        emptied = {each.key for each in updates if each.reset or not each.after}
        retitled = [each.key for each in updates if each.key not in emptied]
        (removed,) = await connection.fetch(self._sql(_REMOVE), list(emptied), retitled)
        moved = {each.key: msgspec.msgpack.encode(each.after) for each in updates if each.after}
        now = known | {each.key: each.after for each in updates}
        await connection.execute(
            self._sql(_ADD),
            *([row[column] for row in rows] for column in range(7)),
            list(moved),
            list(moved.values()),
            [key for key, progress in now.items() if progress is None],
            *removed,
        )


async def _find(
    settings: Settings, query: Query, filters: Filters, limit: int, connection: Connection
) -> Found:
    """The server scores every match, and sends the best."""
    terms = [number(term) for term in query.terms]
    figures = """SELECT coalesce(sum(documents), 0)::bigint, coalesce(sum(words), 0)::bigint, ARRAY(
        SELECT (SELECT count(*) FROM @search_documents WHERE terms @> ARRAY[term])
        FROM unnest($1::bigint[]) WITH ORDINALITY given(term, n) ORDER BY n) FROM @search_totals"""
    ((documents, length, holding),) = await connection.fetch(settings.sql(figures), terms)
    found = Found([], documents, length / max(documents, 1), holding)
    tests, values = _tests(filters, 2)
    tests += [f"({' OR '.join(map(_has, ways))})" for ways in query.required]
    counts = ", ".join(
        f"cardinality(array_positions(terms, {term}::bigint)) AS c{at}" for at, term in enumerate(terms)
    )
    bm25 = Bm25(found)
    score = " + ".join(bm25.sql(weight, f"c{at}", "length") for at, weight in enumerate(bm25.weights))
    # OFFSET keeps the counts from being worked out again for each mention.
    statement = f"""SELECT * FROM (
            SELECT key, position, turn, length, {counts} FROM @search_documents
            WHERE terms && $1::bigint[] AND {" AND ".join(tests)} OFFSET 0
        ) matches ORDER BY {score} DESC, key, turn DESC LIMIT {min(limit, 2**62)}"""
    rows = await connection.fetch(settings.sql(statement), terms, *values)
    return found._replace(candidates=[Candidate(row[0], row[1], row[2], row[3], row[4:]) for row in rows])


async def _locate(
    settings: Settings, turns: Collection[Turn], filters: Filters, connection: Connection
) -> dict[Turn, int]:
    tests, values = _tests(filters, 3)
    statement = f"""SELECT key, turn, position FROM unnest($1::text[], $2::bigint[]) given(k, t),
        LATERAL (SELECT * FROM @search_documents WHERE key = k AND turn = t OFFSET 0) found
        WHERE {" AND ".join(tests)}"""
    keys, numbers = [key for key, _ in turns], [turn for _, turn in turns]
    rows = await connection.fetch(settings.sql(statement), keys, numbers, *values)
    return {(key, turn): position for key, turn, position in rows}


def _tests(filters: Filters, first: int) -> tuple[list[str], list[object]]:
    """Conditions, and the values of their parameters, which are numbered from `first`."""
    given: list[tuple[str, object]] = [("labels && ${}::text[]", list(group)) for group in filters.labels]
    bounds = ("time >= ${}", filters.start), ("time <= ${}", filters.end)
    given += [(test, value) for test, value in bounds if value is not None]
    tests = [test.format(at) for at, (test, _) in enumerate(given, first)]
    return ["true", *tests], [value for _, value in given]


def _has(phrase: Phrase) -> str:
    numbers = ",".join(str(number(term)) for term in phrase)
    test = f"terms @> '{{{numbers}}}'::bigint[]"
    if len(phrase) > 1:
        test += f" AND strpos(',' || array_to_string(terms[1:length], ',') || ',', ',{numbers},') > 0"
    return test


class PostgresIndex(SearchIndex):
    """The first search makes the tables. A worker that cannot use them keeps an index in its memory."""

    def __init__(self, link: Link) -> None:
        self._link, self._settings = link, link.settings
        self._tables = Tables(link.settings)
        self._memory: WhooshIndex | None = None

    async def identity(self) -> str:
        for _ in range(2):
            with contextlib.suppress(IndexLost):
                return await (self._memory.identity() if self._memory else self._run(self._identity, ""))
        return ""

    async def progress(self, keys: Collection[str] | None) -> dict[str, Progress]:
        async def read(connection: Connection) -> dict[str, Progress]:
            statement = (
                "SELECT key, progress FROM @search_sessions WHERE $1::text[] IS NULL OR key = ANY ($1)"
            )
            rows = await connection.fetch(self._settings.sql(statement), None if keys is None else list(keys))
            return {key: decode_progress(progress) for key, progress in rows}

        return await (self._memory.progress(keys) if self._memory else self._run(read, {}))

    async def update(self, updates: Sequence[Update]) -> None:
        if self._memory:
            await self._memory.update(updates)
        else:
            rows = await anyio.to_thread.run_sync(_rows, updates)
            await self._run(partial(self._tables.update, updates, rows), None)

    async def find(self, query: Query, filters: Filters, limit: int) -> Found:
        if self._memory:
            return await self._memory.find(query, filters, limit)
        nothing = Found([], 0, 0.0, [0] * len(query.terms))
        return await self._run(partial(_find, self._settings, query, filters, limit), nothing)

    async def locate(self, turns: Collection[Turn], filters: Filters) -> dict[Turn, int]:
        if self._memory:
            return await self._memory.locate(turns, filters)
        return await self._run(partial(_locate, self._settings, turns, filters), {})

    async def bookmark(self, reader: str) -> object:
        async def read(connection: Connection) -> object:
            statement = self._settings.sql("SELECT bookmark FROM @search_format WHERE reader = $1")
            return await connection.fetchval(statement, reader)

        return None if self._memory else await self._run(read, None)

    async def keep_bookmark(self, reader: str, cursor: object) -> None:
        async def write(connection: Connection) -> None:
            statement = """UPDATE @search_format SET reader = $1, bookmark = $2
                WHERE ctid = (SELECT ctid FROM @search_format FOR UPDATE SKIP LOCKED)"""
            with contextlib.suppress(*_REFUSED, *_MISSING):
                async with self._transaction(connection, durable=False):
                    await connection.execute(self._settings.sql(statement), reader, cursor)

        if not self._memory:
            await self._link.read_or(write, None)

    async def erase(self, keys: Collection[str]) -> None:
        async def work(connection: Connection) -> None:
            while True:
                with contextlib.suppress(_Unusable, _NotOurs, *_MISSING):
                    if await self._tables.count(connection):
                        await self._checked(partial(self._tables.erase, keys), connection)
                    return
                async with self._transaction(connection):
                    if await self._tables.drop_unusable(connection, spare_newer=False):
                        return

        if self._memory:
            await self._memory.erase(keys)
        await self._link.read_or(work, None)

    async def _epoch(self) -> object:
        """The tables need none: an update compares generations, under the lock that `erase` takes."""
        return await self._memory._epoch() if self._memory else ""

    async def _identity(self, connection: Connection) -> str:
        """With the table's own number, because a bookmark means nothing once a dump has been restored."""
        row = await connection.fetchrow(self._settings.sql("SELECT tableoid, * FROM @search_format"))
        if row is None or row["version"] < _version():
            raise _Unusable
        if row["version"] > _version():
            raise _NotOurs
        return f"{row['tableoid']} {row['identity']}"

    async def _run(self, work: Callable[[Connection], Awaitable[T]], without_store: T) -> T:
        """Run `work` on tables of this version. It goes by `Link.read`, which never makes the store."""

        async def guarded(connection: Connection) -> T:
            try:
                with contextlib.suppress(_Unusable, *_MISSING):
                    return await self._checked(work, connection)
                async with self._transaction(connection):
                    await self._tables.make(connection)
            except (_NotOurs, *_REFUSED):
                self._memory = self._memory or WhooshIndex()
            raise IndexLost("the search index's tables could not be used")

        return await self._link.read_or(guarded, without_store)

    async def _checked(self, work: Callable[[Connection], Awaitable[T]], connection: Connection) -> T:
        is_own_check = work == self._identity  # One statement, which saves a transaction's round trips.
        if is_own_check:
            return await work(connection)
        try:
            async with self._transaction(connection):
                await self._identity(connection)
                return await work(connection)
        except msgspec.DecodeError as error:  # Damaged tables are rebuilt as outdated ones are.
            async with self._transaction(connection):
                await connection.execute(self._settings.sql("UPDATE @search_format SET version = 0"))
            raise _Unusable from error

    @contextlib.asynccontextmanager
    async def _transaction(self, connection: Connection, *, durable: bool = True) -> AsyncIterator[None]:
        """The server ends it if this worker freezes. Plans must be good before the tables have statistics."""
        settings = self._settings
        idle, patience = max(settings.lease, 5) * 1000, max(min(settings.timeout, 1e6) * 1000, 1)
        start = f"""SET LOCAL idle_in_transaction_session_timeout = {idle:.0f}; SET LOCAL jit = off;
            SET LOCAL enable_seqscan = off; SELECT @begin_write({patience:.0f}, {durable and settings.fsync})"""
        async with connection.transaction(isolation="read_committed"):
            await connection.execute(settings.sql(start))
            yield
