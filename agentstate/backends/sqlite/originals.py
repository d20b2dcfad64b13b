"""The rows that repairs have replaced. The first repair makes their table."""

import sqlite3
from collections.abc import Collection

from agentstate.backends.base import key_digest

_TABLE = "CREATE TABLE IF NOT EXISTS damaged (digest BLOB, repair INTEGER, position INTEGER, checksum, data)"


def keep(db: sqlite3.Connection, id: str, repair: int, key: int, slots: range) -> None:
    """Copy a session's rows. Its description has no position."""
    db.execute(_TABLE)
    mark = key_digest(id), repair
    db.execute(
        "INSERT INTO damaged SELECT ?, ?, NULL, checksum, meta FROM sessions WHERE key = ?", (*mark, key)
    )
    db.execute(
        "INSERT INTO damaged SELECT ?1, ?2, slot - ?3, checksum, data FROM entries WHERE slot >= ?3 AND slot < ?4",
        (*mark, slots.start, slots.stop),
    )


def discard(ids: Collection[str], db: sqlite3.Connection) -> None:
    """Remove the copies of some sessions."""
    if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'damaged'").fetchone():
        db.executemany("DELETE FROM damaged WHERE digest = ?", [(key_digest(id),) for id in ids])
