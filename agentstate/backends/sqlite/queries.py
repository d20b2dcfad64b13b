"""The operations as SQL, each inside a transaction that the caller opened.

An entry's row id, its slot, is its session's key times 2**32 plus its position. So a session's entries lie
together in order, and need no index to be found.
"""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from agentstate.backends.base import (
    CHUNK_BYTES,
    Append,
    Listing,
    Replace,
    Row,
    Selection,
    Sink,
    after_append,
    after_replace,
    feed,
    key_digest,
)
from agentstate.backends.columns import blob, checksum_of, micros, type_and_track, unblob
from agentstate.backends.sqlite import changes, originals
from agentstate.errors import AgentStateError, CorruptSession, SessionNotFound
from agentstate.records.codec import META
from agentstate.records.meta import ListOptions, SessionMeta, keep_last
from agentstate.records.tracks import COMMON_TRACK, is_wanted

_SLOTS = 2**32
_ENTRY = "SELECT slot, checksum, CAST(data AS BLOB), coalesce(track, type) FROM entries"
_RAISE_FLAG = "REPLACE INTO open_runs VALUES (?)"
_LOWER_FLAG = "DELETE FROM open_runs WHERE session = ?"
_FIND_TO_APPEND = f"SELECT key, checksum, meta, change, {changes.LATEST} FROM sessions WHERE id = ?"
_UPDATE = "UPDATE sessions SET updated_at = ?1, checksum = ?2, meta = ?3 WHERE key = ?4"
_UPDATE_AND_COUNT = _UPDATE.replace(" WHERE", ", change = ?5 WHERE")
_MOST_FETCHED = 256
_Chunk = tuple[Sequence[int], Sequence[bytes]]


class Queries:
    """`location` names the database in errors."""

    def __init__(self, location: str) -> None:
        self._location = location

    def _find(self, db: sqlite3.Connection, id: str) -> tuple[int, SessionMeta] | tuple[None, None]:
        row = db.execute("SELECT key, checksum, meta FROM sessions WHERE id = ?", (blob(id),)).fetchone()
        return (row[0], self._meta(id, *row)) if row else (None, None)

    def _meta(self, id: str, key: int, checksum: int, data: bytes) -> SessionMeta:
        if type(data) is not bytes or checksum_of(data) != checksum:
            place = f"row {key} of the table sessions"
            raise CorruptSession(id, self._location, place, "its description does not match its checksum")
        return META.decode(data)

    def _floor(self, db: sqlite3.Connection, id: str) -> int:
        row = db.execute("SELECT sequence FROM deleted WHERE digest = ?", (key_digest(id),)).fetchone()
        return int(row[0]) if row else 0

    def _describe(
        self, db: sqlite3.Connection, key: int | None, meta: SessionMeta, *, anew: bool, change: int = 0
    ) -> int:
        data = META.encode_checked(meta)
        row = (micros(meta.updated_at), checksum_of(data), data, key)
        if key is not None and not anew:
            db.execute(*((_UPDATE_AND_COUNT, (*row, change)) if change else (_UPDATE, row)))
            return key
        cursor = db.execute(
            "REPLACE INTO sessions (updated_at, checksum, meta, key, id, owner, parent_id, change) "
            f"VALUES (?,?,?,?,?,?,?, {changes.LATEST} + 1)",
            (*row, blob(meta.id), blob(meta.owner), blob(meta.parent_id)),
        )
        return cursor.lastrowid or 0

    def _insert(self, db: sqlite3.Connection, key: int, position: int, rows: Iterable[Row]) -> int:
        base, flags = key * _SLOTS, []

        def values() -> Iterator[tuple[object, ...]]:
            for at, row in enumerate(rows, position):
                if row.flag is not None:
                    flags.append(row.flag)
                yield base + at, *type_and_track(row.track), checksum_of(row.data, at), row.data

        count = db.executemany("INSERT INTO entries VALUES (?,?,?,?,?)", values()).rowcount
        if flags:
            db.execute(_RAISE_FLAG if flags[-1] else _LOWER_FLAG, (key,))
        return count

    def flagged(self, owner: str | None, db: sqlite3.Connection) -> "list[str]":
        """The ids of the sessions with an open run."""
        rows = db.execute(
            "SELECT id FROM open_runs CROSS JOIN sessions ON key = session WHERE :owner IS NULL OR owner = :owner",
            {"owner": blob(owner)},
        )
        return [unblob(id) for (id,) in rows]

    def append(self, write: Append, db: sqlite3.Connection) -> SessionMeta:
        """Add rows."""
        key, current, change = None, None, 0
        if row := db.execute(_FIND_TO_APPEND, (blob(write.id),)).fetchone():
            key, checksum, data, own, latest = row
            current, change = self._meta(write.id, key, checksum, data), 0 if own == latest else latest + 1
        seen = "SELECT 1 FROM idempotency_keys WHERE session = ? AND digest = ?"
        if current and write.key and db.execute(seen, (key, write.key)).fetchone():
            return current
        meta = after_append(current, 0 if current else self._floor(db, write.id), write)
        key = self._describe(db, key, meta, anew=write.edit is not None, change=change)
        self._insert(db, key, meta.entry_count - len(write.rows), write.rows)
        if write.key:
            db.execute("INSERT INTO idempotency_keys VALUES (?, ?)", (key, write.key))
        return meta

    def replace(self, write: Replace, db: sqlite3.Connection) -> SessionMeta:
        """Replace a session's rows."""
        key, current = self._find(db, write.meta.id)
        meta = after_replace(current, 0 if current else self._floor(db, write.meta.id), write, 0)
        key = self._describe(db, key, meta, anew=True)
        self._delete_entries(db, key)
        meta.entry_count = self._insert(db, key, 0, write.rows)
        self._describe(db, key, meta, anew=False)
        if write.keys is not None:
            db.execute("DELETE FROM idempotency_keys WHERE session = ?", (key,))
            db.executemany("INSERT INTO idempotency_keys VALUES (?, ?)", ((key, each) for each in write.keys))
        return meta

    def put(self, db: sqlite3.Connection, key: int, meta: SessionMeta, rows: Iterable[Row]) -> None:
        """Give a session this description and these rows, whatever state it is in."""
        self._describe(db, key, meta, anew=True)
        self._delete_entries(db, key)
        self._insert(db, key, 0, rows)

    def _delete_entries(self, db: sqlite3.Connection, key: int) -> None:
        db.execute("DELETE FROM entries WHERE slot >= ? AND slot < ?", (key * _SLOTS, (key + 1) * _SLOTS))
        db.execute(_LOWER_FLAG, (key,))

    def delete(self, id: str, expected_sequence: int | None, db: sqlite3.Connection) -> bool:
        """Remove a session. A damaged one can be deleted too."""
        row = db.execute("SELECT key, checksum, meta FROM sessions WHERE id = ?", (blob(id),)).fetchone()
        if row is None:
            return False
        try:
            sequence = self._meta(id, *row).sequence
        except CorruptSession:
            sequence = micros(datetime.now(UTC))  # The sequence is lost, but it was surely below this.
        if expected_sequence not in (None, sequence):
            return False
        db.execute(f"REPLACE INTO deleted VALUES (?, ?, {changes.LATEST} + 1)", (key_digest(id), sequence))
        self._delete_entries(db, row[0])
        originals.discard([id], db)
        db.execute("DELETE FROM idempotency_keys WHERE session = ?", row[:1])
        db.execute("DELETE FROM sessions WHERE key = ?", row[:1])
        return True

    def read(self, id: str, selection: Selection, sink: Sink, db: sqlite3.Connection) -> SessionMeta:
        """Feed the selected rows to a sink."""
        key, meta = self._find(db, id)
        if key is None or meta is None:
            raise SessionNotFound(id)
        if selection.on_keys:
            digests = db.execute("SELECT digest FROM idempotency_keys WHERE session = ?", (key,))
            selection.on_keys(digest for (digest,) in digests)
        base, tracks, last = key * _SLOTS, selection.tracks, selection.last
        span = selection.span(meta.entry_count)
        if not span:
            return meta
        if tracks is not None and COMMON_TRACK not in tracks:
            rows = self._by_index(db, range(base + span.start, base + span.stop), tracks, last)
            feed(
                sink, zip(*self._checked(id, base, [row[0] - base for row in rows], rows, None), strict=True)
            )
        elif tracks is None or last is None:
            for chunk in self._scan(db, id, base, span, tracks):
                sink(*chunk)
        else:
            chunks = self._scan(db, id, base, span[::-1], tracks, min(last, _MOST_FETCHED))
            newest_first = itertools.chain.from_iterable(itertools.starmap(zip, chunks))
            feed(sink, [*itertools.islice(newest_first, last)][::-1])
        return meta

    def _scan(
        self,
        db: sqlite3.Connection,
        id: str,
        base: int,
        span: range,
        tracks: frozenset[str] | None,
        count: int = 1,
    ) -> Iterator[_Chunk]:
        """Every row of the span is looked at, so that a missing one is noticed. `count` rows come first."""
        order = "DESC" if span.step < 0 else "ASC"
        ends = sorted((base + span[0], base + span[-1]))
        cursor = db.execute(f"{_ENTRY} WHERE slot BETWEEN ? AND ? ORDER BY slot {order}", ends)
        with contextlib.closing(cursor):  # One that is left half read would hold on to its snapshot.
            while span:
                rows, size = [], 0
                for row in itertools.islice(cursor, count):
                    rows.append(row)
                    if (size := size + len(row[2])) >= CHUNK_BYTES:
                        count = len(rows)
                        break
                positions, span = span[:count], span[count:]
                yield self._checked(id, base, positions, rows, tracks)
                count = min(4 * count, _MOST_FETCHED)

    def _checked(
        self, id: str, base: int, positions: Sequence[int], rows: "list[Any]", tracks: frozenset[str] | None
    ) -> _Chunk:
        # A checksum is seeded with its position, so it also fails for a row that is out of place.
        _, checksums, payloads, found_tracks = zip(*rows, strict=True) if rows else ((), (), (), ())
        if len(rows) != len(positions) or checksums != tuple(map(checksum_of, payloads, positions)):
            for position, row in itertools.zip_longest(positions, rows):
                if row is None or row[0] != base + position:
                    raise CorruptSession(id, self._location, f"position {position}", "the entry is missing")
                if checksum_of(row[2], position) != row[1]:
                    problem = "the entry does not match its checksum"
                    raise CorruptSession(id, self._location, f"position {position}", problem)
        if tracks is None or not any(found_tracks):
            return positions, payloads
        wanted = [track is None or is_wanted(track, tracks) for track in found_tracks]
        return [*itertools.compress(positions, wanted)], [*itertools.compress(payloads, wanted)]

    def _by_index(
        self, db: sqlite3.Connection, slots: range, tracks: frozenset[str], last: int | None
    ) -> "list[Any]":
        found: dict[int, Any] = {}
        for track in tracks:
            column = "track" if ":" in track else "type"
            rows = db.execute(
                f"{_ENTRY} WHERE {column} = ? AND slot >= ? AND slot < ? ORDER BY slot DESC LIMIT ?",
                (track, slots.start, slots.stop, -1 if last is None else last),
            )
            found.update((row[0], row) for row in rows)
        return keep_last([found[slot] for slot in sorted(found)], last)

    def list(self, options: ListOptions, db: sqlite3.Connection) -> Listing:
        """A page of sessions. Only the metadata filter is applied outside SQL."""
        after = options.after
        tests: dict[str, Any] = {
            "owner = ?": None if options.owner is None else (blob(options.owner),),
            "parent_id = ?": None if options.parent_id is None else (blob(options.parent_id),),
            "updated_at > ?": options.updated_after and (micros(options.updated_after),),
            "updated_at < ?": options.updated_before and (micros(options.updated_before),),
            "(updated_at, id) < (?, ?)": after and (micros(after.updated_at), blob(after.id)),
        }
        given = {test: values for test, values in tests.items() if values}
        rows = db.execute(
            f"SELECT id, key, checksum, meta FROM sessions WHERE {' AND '.join(given) or 1} "
            "ORDER BY updated_at DESC, id DESC",
            [value for values in given.values() for value in values],
        )
        errors: list[AgentStateError] = []

        def readable() -> Iterator[SessionMeta]:
            for id, *row in rows:
                try:
                    yield self._meta(unblob(id), *row)
                except CorruptSession as error:
                    errors.append(error)

        found = itertools.islice(filter(options.matches, readable()), options.offset, None)
        return [*itertools.islice(found, options.limit)], errors
