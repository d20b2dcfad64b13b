"""Reading a session's entries and checking them, which is where a load spends its time."""

import contextlib
import io
import itertools
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from agentstate.backends.base import Sink, feed
from agentstate.backends.sqlite.rows import CHECKSUM_MASK, SLOTS, entry_checksum
from agentstate.errors import CorruptSession
from agentstate.records.meta import keep_last
from agentstate.records.tracks import COMMON_TRACK, is_wanted

_ROWS = "SELECT slot, checksum, CAST(data AS BLOB), coalesce(track, type) FROM entries"
_MOST_JOINED = 128
_LONGEST_JOINED = 16 * 1024
_JOINED = f"""
    SELECT CAST(group_concat(CASE WHEN length(data) <= {_LONGEST_JOINED} THEN data END, x'0a') AS BLOB),
        sum(checksum & {CHECKSUM_MASK}), group_concat(slot || ' ' || coalesce(track, type))
    FROM entries WHERE slot BETWEEN ? AND ?"""


class Entries:
    """The entries on some tracks of the session with `key`, inside a transaction that the caller opened."""

    def __init__(
        self, db: sqlite3.Connection, location: str, id: str, key: int, tracks: frozenset[str] | None
    ) -> None:
        self._db, self._location, self._id = db, location, id
        self._base, self._tracks = key * SLOTS, tracks
        self._met_long_entry = False  # In the last step of a scan. The next is likely to have one too.

    def read(self, span: range, last: int | None, sink: Sink) -> None:
        """Feed those at some positions, or the last of them, to a sink."""
        if self._tracks is not None and COMMON_TRACK not in self._tracks:
            feed(sink, self._by_index(span, self._tracks, last))
        elif self._tracks is None or last is None:
            self._scan(span, sink)
        else:
            feed(sink, self._latest(span, last))

    def _by_index(self, span: range, tracks: frozenset[str], last: int | None) -> list[tuple[int, bytes]]:
        found: dict[int, Any] = {}
        for track in tracks:
            column = "track" if ":" in track else "type"
            rows = self._db.execute(
                f"{_ROWS} WHERE {column} = ? AND slot BETWEEN ? AND ? ORDER BY slot DESC LIMIT ?",
                (track, *self._ends(span), -1 if last is None else last),
            )
            found.update((row[0] - self._base, row) for row in rows)
        return [(at, self._checked(at, found[at])) for at in keep_last(sorted(found), last)]

    def _latest(self, span: range, last: int) -> list[tuple[int, bytes]]:
        """Scan backwards in steps, until there are enough."""
        found: list[tuple[int, bytes]] = []
        step = 0
        while span and len(found) < last:
            step, count = max(last - len(found), min(2 * step, _MOST_JOINED // 2)), len(found)
            self._scan(span[-step:], lambda *chunk: found.extend(zip(*chunk, strict=True)))
            found[count:], span = reversed(found[count:]), span[:-step]
        return found[:last][::-1]

    def _scan(self, span: range, sink: Sink) -> None:
        """Every row of the span is looked at, so that a missing one is noticed."""
        while span:
            positions, span = span[:_MOST_JOINED], span[_MOST_JOINED:]
            if not self._met_long_entry and (chunk := self._joined(positions)):
                sink(*chunk)
            else:
                self._met_long_entry = False
                with contextlib.closing(self._db.cursor()) as cursor:  # Or it would hold on to its snapshot.
                    feed(sink, self._one_by_one(cursor, positions))

    def _joined(self, positions: range) -> tuple[Sequence[int], Sequence[bytes]] | None:
        """Some rows fetched as one, or None if one is long or damaged. Each fetch would give up the GIL."""
        first, last = self._ends(positions)
        data, checksums, others = self._db.execute(_JOINED, (first, last)).fetchone()
        lines = io.BytesIO(data).readlines()
        if len(lines) != len(positions) or checksums is None:
            return None
        lines[-1] += b"\n"
        if (sum(map(xxh3_64_intdigest, lines, range(first, last + 1))) - checksums) & CHECKSUM_MASK:
            return None
        if self._tracks is None or others is None:
            return positions, lines
        wanted = [True] * len(lines)
        try:
            for slot, track in map(str.split, others.split(",")):
                wanted[int(slot) - first] = is_wanted(track, self._tracks)
        except (ValueError, IndexError):
            return None
        return [*itertools.compress(positions, wanted)], [*itertools.compress(lines, wanted)]

    def _one_by_one(self, cursor: sqlite3.Cursor, positions: range) -> Iterator[tuple[int, bytes]]:
        cursor.execute(f"{_ROWS} WHERE slot BETWEEN ? AND ? ORDER BY slot", self._ends(positions))
        for position in positions:
            row = cursor.fetchone()
            data = self._checked(position, row)
            self._met_long_entry |= len(data) > _LONGEST_JOINED
            if row[3] is None or is_wanted(row[3], self._tracks):
                yield position, data

    def _ends(self, positions: range) -> tuple[int, int]:
        return self._base + positions[0], self._base + positions[-1]

    def _checked(self, position: int, row: Any) -> bytes:
        slot, checksum, data, _ = row or (None, None, b"", None)
        if slot != self._base + position:
            problem = "the entry is missing"
        elif data is None or entry_checksum(data, slot) != checksum:
            problem = "the entry does not match its checksum"
        else:
            return bytes(data)
        raise CorruptSession(self._id, self._location, f"position {position}", problem)
