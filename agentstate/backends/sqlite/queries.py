"""Reads as SQL, each inside a transaction that the caller opened."""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from agentstate.backends.base import CHUNK_BYTES, Listing, Selection, Sink, feed
from agentstate.backends.columns import blob, checksum_of, micros, unblob
from agentstate.backends.sqlite.rows import SLOTS, description, find
from agentstate.errors import AgentStateError, CorruptSession, SessionNotFound
from agentstate.records.meta import ListOptions, SessionMeta, keep_last
from agentstate.records.tracks import COMMON_TRACK, is_wanted

_ENTRY = "checksum, CAST(data AS BLOB), coalesce(track, type) FROM entries"
_MOST_FETCHED = 256
_Chunk = tuple[Sequence[int], Sequence[bytes]]


class Queries:
    """`location` names the database in errors."""

    def __init__(self, location: str) -> None:
        self._location = location

    def flagged(self, owner: str | None, db: sqlite3.Connection) -> "list[str]":
        """The ids of the sessions with an open run."""
        rows = db.execute(
            "SELECT id FROM open_runs CROSS JOIN sessions ON key = session WHERE :owner IS NULL OR owner = :owner",
            {"owner": blob(owner)},
        )
        return [unblob(id) for (id,) in rows]

    def read(self, id: str, selection: Selection, sink: Sink, db: sqlite3.Connection) -> SessionMeta:
        """Feed the selected rows to a sink."""
        key, meta = find(db, self._location, id)
        if key is None or meta is None:
            raise SessionNotFound(id)
        if selection.on_keys:
            digests = db.execute("SELECT digest FROM idempotency_keys WHERE session = ?", (key,))
            selection.on_keys(digest for (digest,) in digests)
        base, tracks, last = key * SLOTS, selection.tracks, selection.last
        span = selection.span(meta.entry_count)
        if not span:
            return meta
        if tracks is not None and COMMON_TRACK not in tracks:
            rows = self._by_index(db, range(base + span.start, base + span.stop), tracks, last)
            chunk = self._checked(
                db, id, base, [row[0] - base for row in rows], [row[1:] for row in rows], None
            )
            feed(sink, zip(*chunk, strict=True))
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
        cursor = db.execute(f"SELECT {_ENTRY} WHERE slot BETWEEN ? AND ? ORDER BY slot {order}", ends)
        with contextlib.closing(cursor):  # One that is left half read would hold on to its snapshot.
            while span:
                rows, size = [], 0
                for row in itertools.islice(cursor, count):
                    rows.append(row)
                    if (size := size + len(row[1])) >= CHUNK_BYTES:
                        count = len(rows)
                        break
                positions, span = span[:count], span[count:]
                yield self._checked(db, id, base, positions, rows, tracks)
                count = min(4 * count, _MOST_FETCHED)

    def _checked(
        self,
        db: sqlite3.Connection,
        id: str,
        base: int,
        positions: Sequence[int],
        rows: "list[Any]",
        tracks: frozenset[str] | None,
    ) -> _Chunk:
        # A checksum is seeded with its slot, so it also fails for a row that is out of place.
        checksums, payloads, found_tracks = zip(*rows, strict=True) if rows else ((), (), ())
        if len(rows) != len(positions) or checksums != tuple(
            map(checksum_of, payloads, map(base.__add__, positions))
        ):
            for position, row in itertools.zip_longest(positions, rows):
                if row is None or checksum_of(row[1], base + position) != row[0]:
                    stored = db.execute("SELECT 1 FROM entries WHERE slot = ?", (base + position,)).fetchone()
                    problem = "the entry does not match its checksum" if stored else "the entry is missing"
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
                f"SELECT slot, {_ENTRY} WHERE {column} = ? AND slot >= ? AND slot < ? ORDER BY slot DESC LIMIT ?",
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
        select = f"SELECT updated_at, id, key, checksum, meta FROM sessions WHERE {' AND '.join(given) or 1}"
        rows = db.execute(
            f"{select} AND hot = 0 UNION ALL {select} AND hot = 1 ORDER BY updated_at DESC, id DESC",
            [value for values in given.values() for value in values] * 2,
        )
        errors: list[AgentStateError] = []

        def readable() -> Iterator[SessionMeta]:
            for _, id, *row in rows:
                try:
                    yield description(self._location, unblob(id), *row)
                except CorruptSession as error:
                    errors.append(error)

        found = itertools.islice(filter(options.matches, readable()), options.offset, None)
        return [*itertools.islice(found, options.limit)], errors
