"""The tables, and making them while any number of workers start."""

from typing import TYPE_CHECKING, TypeAlias

import asyncpg

from agentstate.backends.base import FORMAT_VERSION, key_digest, newer_format
from agentstate.backends.postgres.functions import READING, WRITING
from agentstate.backends.postgres.settings import Settings, quoted

if TYPE_CHECKING:
    Connection: TypeAlias = (
        asyncpg.Connection[asyncpg.Record] | asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
    )
else:
    Connection = asyncpg.Connection

WHOLE_TABLE_TIMEOUT = 24 * 3600
"""Seconds for a statement that goes through a whole table, for which a store's timeout is no measure."""

_TABLES = """
CREATE TABLE @format (version integer NOT NULL);
CREATE SEQUENCE @logs;
CREATE TABLE @sessions (
    id bytea PRIMARY KEY,
    log bigint NOT NULL,
    owner bytea,
    parent bytea,
    version bigint NOT NULL,
    sequence bigint NOT NULL,
    entry_count bigint NOT NULL,
    updated_at bigint NOT NULL,
    open_run boolean NOT NULL,
    changed xid8 NOT NULL,
    checksum bigint NOT NULL,
    meta bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX @@sessions_by_age ON @sessions (updated_at, id);
CREATE INDEX @@sessions_by_owner ON @sessions (owner, updated_at, id) WHERE owner IS NOT NULL;
CREATE INDEX @@sessions_by_parent ON @sessions (parent) WHERE parent IS NOT NULL;
CREATE INDEX @@sessions_with_open_run ON @sessions (owner) WHERE open_run;
CREATE INDEX @@sessions_by_change ON @sessions (changed);
CREATE TABLE @entries (
    log bigint,
    position bigint,
    checksum bigint NOT NULL,
    type text,
    track text,
    data bytea NOT NULL,
    PRIMARY KEY (log, position)
);
CREATE INDEX @@entries_by_type ON @entries (log, type, position) WHERE type IS NOT NULL;
CREATE INDEX @@entries_by_track ON @entries (log, md5(track), position) WHERE track IS NOT NULL;
CREATE TABLE @idempotency_keys (session bytea, digest bytea, PRIMARY KEY (session, digest));
CREATE TABLE @writes (token bytea PRIMARY KEY, sequence bigint NOT NULL, entry_count bigint NOT NULL);
CREATE TABLE @deleted (digest bytea PRIMARY KEY, sequence bigint NOT NULL, changed xid8 NOT NULL);
CREATE INDEX @@deleted_by_change ON @deleted (changed);
CREATE TABLE @damaged (digest bytea NOT NULL, repair bigint NOT NULL, position bigint, checksum bigint, data bytea);
CREATE INDEX @@damaged_by_session ON @damaged (digest);
CREATE TABLE @holders (token text PRIMARY KEY, renewed_at timestamptz NOT NULL, lease interval NOT NULL, pid integer);
"""


def lock_number(settings: Settings, name: str) -> int:
    """The advisory lock for a name within a store."""
    return int.from_bytes(key_digest(f"{settings.name('')} {name}")[:8], signed=True)


async def has_table(connection: Connection, settings: Settings, name: str) -> bool:
    """Asked of the catalogue itself, since a connection's cache of it can be behind."""
    return bool(
        await connection.fetchval(
            "SELECT count(*) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace "
            "WHERE nspname = $1 AND relname = $2",
            settings.schema,
            settings.prefix + name,
        )
    )


async def exists(connection: Connection, settings: Settings) -> bool:
    """Whether the store has been made. One that a newer release made is refused."""
    if not await has_table(connection, settings, "format"):
        return False
    version = await connection.fetchval(settings.sql("SELECT max(version) FROM @format"))
    if version != FORMAT_VERSION:
        raise newer_format(settings.location, version)
    return True


async def create(connection: Connection, settings: Settings) -> None:
    """Make the store, unless another worker is first."""
    async with connection.transaction(isolation="read_committed"):
        await connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
        # One lock for the schema, which stores with different prefixes share.
        await connection.execute(
            "SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", f"agentstate {settings.schema}"
        )
        if await exists(connection, settings):
            return
        # IF NOT EXISTS would need the right to create a schema even where there is one.
        if not await connection.fetchval(
            "SELECT count(*) FROM pg_namespace WHERE nspname = $1", settings.schema
        ):
            await connection.execute(f"CREATE SCHEMA {quoted(settings.schema)}")
        await connection.execute(
            settings.sql(f"{_TABLES} {WRITING} {READING} INSERT INTO @format VALUES ({FORMAT_VERSION})")
        )
