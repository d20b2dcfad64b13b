"""What reads and writes both know of the rows."""

import sqlite3

from xxhash import xxh3_64_intdigest

from agentstate.backends.columns import blob, checksum_of
from agentstate.errors import CorruptSession
from agentstate.records.codec import META
from agentstate.records.meta import SessionMeta

SLOTS = 2**32
"""An entry's slot is its session's key times this, plus its position."""

CHECKSUM_MASK = 2**48 - 1
"""An entry's checksum is short enough for SQL to add many up."""

SESSION = "SELECT key, checksum, meta FROM sessions WHERE id = ?"


def entry_checksum(data: bytes, slot: int) -> int:
    """Of the entry as a line. It is seeded with the slot, so it also fails for a row that is out of place."""
    return xxh3_64_intdigest(data + b"\n", slot) & CHECKSUM_MASK


def description(location: str, id: str, key: int, checksum: int, data: bytes) -> SessionMeta:
    """What a session's row holds, if it is intact."""
    if type(data) is not bytes or checksum_of(data) != checksum:
        place = f"row {key} of the table sessions"
        raise CorruptSession(id, location, place, "its description does not match its checksum")
    return META.decode(data)


def find(db: sqlite3.Connection, location: str, id: str) -> tuple[int, SessionMeta] | tuple[None, None]:
    """A session's key and description."""
    row = db.execute(SESSION, (blob(id),)).fetchone()
    return (row[0], description(location, id, *row)) if row else (None, None)
