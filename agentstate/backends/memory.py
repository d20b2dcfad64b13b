"""Logs in this process's memory."""

import threading
from bisect import bisect_left
from dataclasses import dataclass, field

import anyio.lowlevel

from agentstate.backends import forking
from agentstate.backends.base import (
    Append,
    Backend,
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
from agentstate.backends.holders import MemoryHolders
from agentstate.errors import SessionNotFound
from agentstate.records.codec import META
from agentstate.records.meta import ListOptions, SessionMeta, keep_last
from agentstate.records.tracks import is_wanted

_ROWS_BETWEEN_YIELDS = 1000


@dataclass
class _Log:
    encoded_meta: bytes = b""  # Bytes, so that no caller ever holds the stored object.
    payloads: list[bytes] = field(default_factory=list)
    tracks: dict[str, list[int]] = field(default_factory=dict)
    keys: set[bytes] = field(default_factory=set)

    @property
    def meta(self) -> SessionMeta:
        return META.decode(self.encoded_meta)

    def write(self, meta: SessionMeta, rows: "list[Row]") -> SessionMeta:
        self.encoded_meta = META.encode_checked(meta)
        for track, data, _ in rows:
            self.tracks.setdefault(track, []).append(len(self.payloads))
            self.payloads.append(data)
        return self.meta

    def select(self, selection: Selection) -> "list[int]":
        span = selection.span(len(self.payloads))
        if selection.tracks is None:
            return list(span)
        found: list[int] = []
        for track, positions in self.tracks.items():
            if is_wanted(track, selection.tracks):
                start, stop = bisect_left(positions, span.start), bisect_left(positions, span.stop)
                found += positions[
                    start if selection.last is None else max(start, stop - selection.last) : stop
                ]
        return keep_last(sorted(found), selection.last)


class MemoryBackend(Backend):
    """Each call is one short critical section, after a yield to the event loop."""

    location = "memory://"

    def __init__(self) -> None:
        self._logs: dict[str, _Log] = {}
        self._floors: dict[bytes, int] = {}
        self.holders = MemoryHolders()
        self.reset_after_fork()
        forking.reset_after_fork(self)

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()

    async def append(self, write: Append) -> SessionMeta:
        await anyio.lowlevel.checkpoint()
        with self._lock:
            log = self._logs.get(write.id)
            if log and write.key in log.keys:
                return log.meta
            meta = after_append(log.meta if log else None, self._floor(write.id), write)
            log = self._logs.setdefault(write.id, log or _Log())
            if write.key:
                log.keys.add(write.key)
            return log.write(meta, [*write.rows])

    async def replace(self, write: Replace) -> SessionMeta:
        await anyio.lowlevel.checkpoint()
        id, rows = write.meta.id, [*write.rows]
        with self._lock:
            old = self._logs.get(id)
            meta = after_replace(old.meta if old else None, self._floor(id), write, len(rows))
            log = self._logs[id] = _Log(keys=old.keys if old else set())
            return log.write(meta, rows)

    def _floor(self, id: str) -> int:
        return self._floors.get(key_digest(id), 0)

    async def read(self, id: str, selection: Selection, sink: Sink) -> SessionMeta:
        await anyio.lowlevel.checkpoint()
        with self._lock:
            if (log := self._logs.get(id)) is None:
                raise SessionNotFound(id)
            meta, positions = log.meta, log.select(selection)
        for start in range(0, len(positions), _ROWS_BETWEEN_YIELDS):
            feed(sink, ((at, log.payloads[at]) for at in positions[start : start + _ROWS_BETWEEN_YIELDS]))
            await anyio.lowlevel.checkpoint()
        return meta

    async def list(self, options: ListOptions) -> Listing:
        await anyio.lowlevel.checkpoint()
        with self._lock:
            return options.page([log.meta for log in self._logs.values()]), []

    async def delete(self, id: str) -> bool:
        await anyio.lowlevel.checkpoint()
        with self._lock:
            if log := self._logs.pop(id, None):
                self._floors[key_digest(id)] = log.meta.sequence
            return log is not None

    async def close(self) -> None:
        """The sessions stay, as they do on disk."""
