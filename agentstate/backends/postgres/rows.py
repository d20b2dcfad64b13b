"""Between records and the columns that hold them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import asyncpg
from msgspec.structs import replace

from agentstate.backends.base import Row, key_digest
from agentstate.backends.columns import blob, checksum_of, from_micros, micros, type_and_track
from agentstate.errors import CorruptSession
from agentstate.records.codec import META
from agentstate.records.meta import SessionMeta


def _description_checksum(data: bytes) -> int:
    """One that the server can work out too, so that an append can refuse a damaged session."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def digest(text: str | None) -> bytes | None:
    """An owner or a parent, short enough for an index."""
    return None if text is None else key_digest(text)


def entry_columns(rows: Sequence[Row]) -> tuple[list[Any], ...]:
    """The arrays of checksums, types, tracks and payloads."""
    names = [type_and_track(row.track) for row in rows]
    payloads = [row.data for row in rows]
    return [*map(checksum_of, payloads)], [name[0] for name in names], [name[1] for name in names], payloads


def last_flag(rows: Sequence[Row]) -> bool | None:
    """What some rows make of their session's flag."""
    return next((row.flag for row in reversed(rows) if row.flag is not None), None)


def session_columns(meta: SessionMeta, log: int, open_run: bool) -> tuple[object, ...]:
    """A row of `sessions`, without `changed`."""
    data = META.encode_checked(meta)
    counts = meta.version, meta.sequence, meta.entry_count, micros(meta.updated_at)
    return (
        blob(meta.id),
        log,
        digest(meta.owner),
        digest(meta.parent_id),
        *counts,
        open_run,
        _description_checksum(data),
        data,
    )


def meta_of(row: asyncpg.Record, id: str, location: str) -> SessionMeta:
    """The description in a row of `sessions`. An append changes only the columns beside it."""
    if _description_checksum(row["meta"]) != row["checksum"]:
        raise CorruptSession(
            id, location, "its row of the table sessions", "its description does not match its checksum"
        )
    return replace(
        META.decode(row["meta"]),
        sequence=row["sequence"],
        entry_count=row["entry_count"],
        updated_at=from_micros(row["updated_at"]),
    )


def stamp(row: asyncpg.Record) -> object:
    """What any write changes in a row of `sessions`."""
    return row["log"], row["sequence"]
