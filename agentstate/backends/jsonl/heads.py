"""Finding the latest frame on a track, in a log with many tracks. Everything here blocks.

Such a log lists its heads seldom, so the walk back to them is long. It is cut short by what the last read found, or
in a new process by an index file. Both are caches, which count only if the walk meets the very seal that they name.
"""

import contextlib
import os
import struct
from typing import NamedTuple

from xxhash import xxh3_64_digest

from agentstate._io import disk
from agentstate.backends.jsonl.frames import Cursor, Damage, Placed
from agentstate.backends.jsonl.logfile import LogFile

_MOST_REMEMBERED = 256
_MANY_STEPS = 16
_INDEXED_FROM = 64
_LEAST_BETWEEN_INDEXES = 32
_NAMED_TYPES = frozenset({"state", "custom"})  # Their tracks cannot be told from the index's hashes.
_WORD = 8
# The checksum of what follows the header, a seal's offset, and its line's hash.
_HEADER = struct.Struct("<8sQ8s")


def update_index(path: str, cursor: Cursor, added: int) -> None:
    """After a commit of `added` entries, under the session's lock. The index has hashes of tracks, then offsets."""
    heads = cursor.heads
    # The interval grows with the index, so that an append's share of the work is bounded.
    if len(heads) < _INDEXED_FROM or cursor.count % max(_LEAST_BETWEEN_INDEXES, len(heads) // 256) >= added:
        return
    body = b"".join(map(xxh3_64_digest, map(str.encode, heads))) + struct.pack(
        f"<{len(heads)}Q", *heads.values()
    )
    line = cursor.last_line
    header = _HEADER.pack(xxh3_64_digest(body), cursor.size - len(line), xxh3_64_digest(line))
    with contextlib.suppress(OSError):  # Without the index, reads are only slower.
        fd = disk.open_file(path, os.O_WRONLY | os.O_CREAT)
        try:
            os.ftruncate(fd, disk.write_at(fd, header + body, 0))
        finally:
            os.close(fd)


class _Known(NamedTuple):
    """The heads as of a frame: those in `by_type`, and for other tracks those in an index's body."""

    frame: Placed | None
    by_type: dict[str, dict[str, int]]
    indexed: bytes = b""

    def head(self, track: str) -> int:
        """The offset of the latest seal on a track, or 0."""
        if offset := self.by_type.get(track.partition(":")[0], {}).get(track):
            return offset
        half, digest = len(self.indexed) // 2, xxh3_64_digest(track.encode())
        at = self.indexed.find(digest, 0, half)
        while at > 0 and at % _WORD:
            at = self.indexed.find(digest, at + 1, half)
        return 0 if at < 0 else int.from_bytes(self.indexed[half + at : half + at + _WORD], "little")


def _read_index(path: str, log: LogFile) -> _Known | None:
    if os.access(path, os.F_OK):  # This is cheaper than an open that fails.
        with contextlib.suppress(OSError, Damage, struct.error), open(path, "rb") as file:
            checksum, offset, mark = _HEADER.unpack(file.read(_HEADER.size))
            if offset < log.size and xxh3_64_digest(body := file.read()) == checksum:
                frame = log.seal_at(offset)
                return _Known(frame, {}, body) if xxh3_64_digest(frame.line) == mark else None
    return None


class Heads:
    """What one store knows of its logs' tracks."""

    def __init__(self) -> None:
        self._known: dict[str, _Known] = {}

    def of(self, log: LogFile, last: Placed, tracks: frozenset[str], index: str = "") -> dict[str, int]:
        """The offset of the latest seal on each wanted track, as of the frame `last`."""
        known = self._known.pop(log.path, None)  # Out while in use, so that no other thread sees it change.
        if not _NAMED_TYPES.isdisjoint(tracks):
            known = None if known and known.indexed else known
        elif known is None and index:
            known = _read_index(index, log)
        heads, steps, is_partial = log.heads(last, known.frame if known else None)
        known = known._replace(frame=last) if known and is_partial else _Known(last, {})
        for track, offset in heads.items():
            known.by_type.setdefault(track.partition(":")[0], {})[track] = offset
        wanted: dict[str, int] = {}
        for track in tracks:
            wanted[track] = known.head(track)
            wanted.update(known.by_type.get(track, ()))
        # Only a commit's line has a sequence and a time, which tell this log from one that replaces it.
        if last.seal.seq and (is_partial or steps + len(heads) > _MANY_STEPS):
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._known[log.path] = known
        return wanted
