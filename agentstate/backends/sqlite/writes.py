"""Writes as SQL, each inside a transaction that the caller opened."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from agentstate.backends.base import Append, Replace, Row, after_append, after_replace, key_digest, outcome
from agentstate.backends.columns import blob, checksum_of, micros, type_and_track
from agentstate.backends.sqlite import originals
from agentstate.backends.sqlite.changes import LATEST
from agentstate.backends.sqlite.rows import SESSION, SLOTS, description, find
from agentstate.errors import AgentStateError, CorruptSession
from agentstate.records.codec import META
from agentstate.records.meta import SessionMeta

_RAISE_FLAG = "REPLACE INTO open_runs VALUES (?)"
_LOWER_FLAG = "DELETE FROM open_runs WHERE session = ?"
_FIND_TO_APPEND = f"SELECT id, key, checksum, meta, change, {LATEST} FROM sessions WHERE id IN "
_UPDATE = "UPDATE sessions SET updated_at = ?1, checksum = ?2, meta = ?3 WHERE key = ?4"
_UPDATE_AND_COUNT = _UPDATE.replace(" WHERE", ", change = ?5 WHERE")
_HAS_SEEN = "SELECT 1 FROM idempotency_keys WHERE session = ? AND digest = ?"
_MOST_APPENDS = 64  # Each size of batch is a statement of its own in the connection's cache.


class Writes:
    """`location` names the database in errors."""

    def __init__(self, location: str) -> None:
        self._location = location

    def append_all(
        self, writes: Sequence[Append], db: sqlite3.Connection
    ) -> list[SessionMeta | AgentStateError]:
        """Add rows to any sessions, in the order given."""
        outcomes = []
        for start in range(0, len(writes), _MOST_APPENDS):
            some = writes[start : start + _MOST_APPENDS]
            batch = _Appends(db, self._location, some)
            outcomes += [outcome(batch.add, write) for write in some]
            batch.finish()
        return outcomes

    def replace(self, write: Replace, db: sqlite3.Connection) -> SessionMeta:
        """Replace a session's rows."""
        key, current = find(db, self._location, write.meta.id)
        meta = after_replace(current, 0 if current else _floor(db, write.meta.id), write, 0)
        key, meta.entry_count = put(db, key, meta, write.rows)
        db.execute(_UPDATE, _columns(key, meta))
        if write.keys is not None:
            db.execute("DELETE FROM idempotency_keys WHERE session = ?", (key,))
            db.executemany("INSERT INTO idempotency_keys VALUES (?, ?)", ((key, each) for each in write.keys))
        return meta

    def delete(self, id: str, expected_sequence: int | None, db: sqlite3.Connection) -> bool:
        """Remove a session. A damaged one can be deleted too."""
        row = db.execute(SESSION, (blob(id),)).fetchone()
        if row is None:
            return False
        try:
            sequence = description(self._location, id, *row).sequence
        except CorruptSession:
            sequence = micros(datetime.now(UTC))  # The sequence is lost, but it was surely below this.
        if expected_sequence not in (None, sequence):
            return False
        db.execute(f"REPLACE INTO deleted VALUES (?, ?, {LATEST} + 1)", (key_digest(id), sequence))
        _delete_entries(db, row[0])
        originals.discard([id], db)
        db.execute("DELETE FROM idempotency_keys WHERE session = ?", row[:1])
        db.execute("DELETE FROM sessions WHERE key = ?", row[:1])
        return True


class _Appends:
    """Appends that share their statements: one finds the sessions, one describes them, one adds the rows."""

    def __init__(self, db: sqlite3.Connection, location: str, writes: Sequence[Append]) -> None:
        self._db = db
        self._location = location
        ids = [blob(write.id) for write in writes]
        found = db.execute(f"{_FIND_TO_APPEND}(?{',?' * (len(ids) - 1)})", ids).fetchall()
        self._stored = {row[0]: row for row in found}
        self._written: dict[str, tuple[int, SessionMeta]] = {}
        self._undescribed: dict[int, SessionMeta] = {}
        self._rows: list[tuple[int, int, Sequence[Row]]] = []
        # Whether this is one more append to the session that changed last, which keeps its number.
        self._continues = len(writes) == len(found) == 1 and found[0][4] == found[0][5]

    def add(self, write: Append) -> SessionMeta:
        db, id = self._db, write.id
        key, current = self._written.get(id) or self._find(id)
        if current and write.key and db.execute(_HAS_SEEN, (key, write.key)).fetchone():
            return current
        meta = after_append(current, 0 if current else _floor(db, id), write)
        if key is None or write.edit:
            key = _describe_anew(db, key, meta)
            self._undescribed.pop(key, None)
        else:
            self._undescribed[key] = meta
        self._written[id] = key, meta
        self._rows.append((key, meta.entry_count - len(write.rows), write.rows))
        if write.key:
            db.execute("INSERT INTO idempotency_keys VALUES (?, ?)", (key, write.key))
        return meta

    def _find(self, id: str) -> tuple[int, SessionMeta] | tuple[None, None]:
        row = self._stored.get(blob(id))
        return (row[1], description(self._location, id, row[1], row[2], row[3])) if row else (None, None)

    def finish(self) -> None:
        columns = [_columns(key, meta) for key, meta in self._undescribed.items()]
        if self._continues:
            self._db.executemany(_UPDATE, columns)
        elif columns:
            (latest,) = self._db.execute(f"SELECT {LATEST}").fetchone()
            self._db.executemany(_UPDATE_AND_COUNT, [(*row, n) for n, row in enumerate(columns, latest + 1)])
        _insert(self._db, self._rows)


def put(db: sqlite3.Connection, key: int | None, meta: SessionMeta, rows: Iterable[Row]) -> tuple[int, int]:
    """Give a session this description and these rows, whatever state it is in. Returns its key and their count."""
    key = _describe_anew(db, key, meta)
    _delete_entries(db, key)
    return key, _insert(db, [(key, 0, rows)])


def _floor(db: sqlite3.Connection, id: str) -> int:
    row = db.execute("SELECT sequence FROM deleted WHERE digest = ?", (key_digest(id),)).fetchone()
    return int(row[0]) if row else 0


def _columns(key: int | None, meta: SessionMeta) -> tuple[Any, ...]:
    data = META.encode_checked(meta)
    return micros(meta.updated_at), checksum_of(data), data, key


def _describe_anew(db: sqlite3.Connection, key: int | None, meta: SessionMeta) -> int:
    cursor = db.execute(
        "REPLACE INTO sessions (updated_at, checksum, meta, key, id, owner, parent_id, change) "
        f"VALUES (?,?,?,?,?,?,?, {LATEST} + 1)",
        (*_columns(key, meta), blob(meta.id), blob(meta.owner), blob(meta.parent_id)),
    )
    return cursor.lastrowid or 0


def _insert(db: sqlite3.Connection, batches: Iterable[tuple[int, int, Iterable[Row]]]) -> int:
    """Each batch is a session's key, a position, and the rows that start there."""
    flags = {}

    def values() -> Iterator[tuple[object, ...]]:
        for key, position, rows in batches:
            for slot, row in enumerate(rows, key * SLOTS + position):
                if row.flag is not None:
                    flags[key] = row.flag
                yield slot, *type_and_track(row.track), checksum_of(row.data, slot), row.data

    count = db.executemany("INSERT INTO entries VALUES (?,?,?,?,?)", values()).rowcount
    for key, raised in flags.items():
        db.execute(_RAISE_FLAG if raised else _LOWER_FLAG, (key,))
    return count


def _delete_entries(db: sqlite3.Connection, key: int) -> None:
    db.execute("DELETE FROM entries WHERE slot >= ? AND slot < ?", (key * SLOTS, (key + 1) * SLOTS))
    db.execute(_LOWER_FLAG, (key,))
