"""The index of a PostgreSQL store, in tables beside the store's own, which all its workers share."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

import anyio.to_thread
import asyncpg

from agentstate.backends.postgres.link import Link, NoStore
from agentstate.backends.postgres.schema import Connection
from agentstate.search import postgres_queries, postgres_tables
from agentstate.search.index import Filters, Found, IndexLost, Progress, SearchIndex, Turn, Update
from agentstate.search.postgres_tables import Tables, decode_progress
from agentstate.search.query import Query
from agentstate.search.whoosh_index import WhooshIndex

T = TypeVar("T")

_REFUSED = asyncpg.InsufficientPrivilegeError, asyncpg.ReadOnlySQLTransactionError
_MISSING = asyncpg.UndefinedTableError, asyncpg.UndefinedColumnError


class _Unusable(Exception):
    """The tables are gone, or of another version."""


class _NotOurs(Exception):
    """This worker may not change the tables, or a newer release made them."""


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
            changes = await anyio.to_thread.run_sync(postgres_tables.changes, updates)
            await self._run(partial(self._tables.update, changes), None)

    async def find(self, query: Query, filters: Filters, limit: int) -> Found:
        if self._memory:
            return await self._memory.find(query, filters, limit)
        nothing = Found([], 0, 0.0, [0] * len(query.terms))
        return await self._run(partial(postgres_queries.find, self._settings, query, filters, limit), nothing)

    async def locate(self, turns: Collection[Turn], filters: Filters) -> dict[Turn, int]:
        if self._memory:
            return await self._memory.locate(turns, filters)
        return await self._run(partial(postgres_queries.locate, self._settings, turns, filters), {})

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
            with contextlib.suppress(NoStore):
                await self._link.read(write)

    async def erase(self, keys: Collection[str]) -> None:
        async def work(connection: Connection) -> None:
            while True:
                with contextlib.suppress(_Unusable, _NotOurs, *_MISSING):
                    if await self._tables.count(connection):
                        async with self._transaction(connection):
                            await self._identity(connection)
                            await self._tables.erase(keys, connection)
                    return
                async with self._transaction(connection):
                    if await self._tables.drop_unusable(connection, spare_newer=False):
                        return

        if self._memory:
            await self._memory.erase(keys)
        with contextlib.suppress(NoStore):
            await self._link.read(work)

    async def _identity(self, connection: Connection) -> str:
        """With the table's own number, because a bookmark means nothing once a dump has been restored."""
        row = await connection.fetchrow(self._settings.sql("SELECT tableoid, * FROM @search_format"))
        if row is None or row["version"] < postgres_tables.version():
            raise _Unusable
        if row["version"] > postgres_tables.version():
            raise _NotOurs
        return f"{row['tableoid']} {row['identity']}"

    async def _run(self, work: Callable[[Connection], Awaitable[T]], without_store: T) -> T:
        """Run `work` on tables of this version. It goes by `Link.read`, which never makes the store."""

        is_own_check = work == self._identity  # One statement, which needs no transaction.

        async def checked(connection: Connection) -> T:
            if is_own_check:
                return await work(connection)
            async with self._transaction(connection):
                await self._identity(connection)
                return await work(connection)

        async def guarded(connection: Connection) -> T:
            try:
                with contextlib.suppress(_Unusable, *_MISSING):
                    return await checked(connection)
                async with self._transaction(connection):
                    await self._tables.make(connection)
            except (_NotOurs, *_REFUSED):
                self._memory = self._memory or WhooshIndex()
            raise IndexLost("the search index's tables could not be used")

        try:
            return await self._link.read(guarded)
        except NoStore:
            return without_store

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
