"""Logs in this process's memory."""

import builtins
import itertools
import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import anyio.lowlevel

from agentstate._io import forking
from agentstate.backends.base import (
    KEYRING_HEADER,
    Append,
    Backend,
    Changes,
    Keyring,
    Listing,
    Read,
    Replace,
    Row,
    Selection,
    Sink,
    after_append,
    after_replace,
    feed,
    key_digest,
    outcome,
)
from agentstate.backends.leases import MemoryLeases
from agentstate.errors import AgentStateError, SessionNotFound
from agentstate.records.codec import META
from agentstate.records.meta import ListOptions, SessionMeta, keep_last
from agentstate.records.tracks import is_wanted

_ROWS_BETWEEN_YIELDS = 1000
_READS_BETWEEN_YIELDS = 100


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
        for row in rows:
            self.tracks.setdefault(row.track, []).append(len(self.payloads))
            self.payloads.append(row.data)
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


class _MemoryKeyring(Keyring):
    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        self.reset_after_fork()
        forking.reset_after_fork(self)

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()

    async def get(self, names: Sequence[bytes]) -> dict[bytes, bytes]:
        return {name: self._values[name] for name in names if name in self._values}

    async def put(
        self, header: bytes | None, values: Mapping[bytes, bytes], *, overwrite: bool = False
    ) -> dict[bytes, bytes]:
        with self._lock:
            if self._values.get(KEYRING_HEADER) == header:
                self._values.update(
                    each for each in values.items() if overwrite or each[0] not in self._values
                )
        return await self.get([KEYRING_HEADER, *values])

    async def names(self) -> list[bytes]:
        with self._lock:
            return [*self._values]


class MemoryBackend(Backend):
    """Each call is one short critical section, after a yield to the event loop."""

    location = "memory://"

    def __init__(self) -> None:
        self._logs: dict[str, _Log] = {}
        self._floors: dict[bytes, int] = {}
        self._changes: dict[str | bytes, int] = {}  # The change feed: written ids and deleted digests.
        self._change = 0
        self.leases = MemoryLeases()
        self.keyring = _MemoryKeyring()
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
            self._note_change(write.id)
            return log.write(meta, [*write.rows])

    async def replace(self, write: Replace) -> SessionMeta:
        await anyio.lowlevel.checkpoint()
        id, rows = write.meta.id, [*write.rows]
        with self._lock:
            old = self._logs.get(id)
            meta = after_replace(old.meta if old else None, self._floor(id), write, len(rows))
            kept = old.keys if old else set()
            log = self._logs[id] = _Log(keys=kept if write.keys is None else set(write.keys))
            self._note_change(id)
            return log.write(meta, rows)

    def _note_change(self, changed: str | bytes) -> None:
        self._change += 1
        self._changes.pop(changed, None)
        self._changes[changed] = self._change

    async def changes(self, cursor: int | None) -> Changes:
        await anyio.lowlevel.checkpoint()
        with self._lock:
            if cursor is None:
                return Changes(self._change, None)
            recent = [
                *itertools.takewhile(lambda each: self._changes[each] > cursor, reversed(self._changes))
            ]
            ids = [each for each in recent if isinstance(each, str)]
            return Changes(self._change, ids, [each for each in recent if isinstance(each, bytes)])

    def _floor(self, id: str) -> int:
        return self._floors.get(key_digest(id), 0)

    async def read(self, id: str, selection: Selection, sink: Sink) -> SessionMeta:
        await anyio.lowlevel.checkpoint()
        log, meta, positions = self._select(id, selection)
        for start in range(0, len(positions), _ROWS_BETWEEN_YIELDS):
            feed(sink, ((at, log.payloads[at]) for at in positions[start : start + _ROWS_BETWEEN_YIELDS]))
            await anyio.lowlevel.checkpoint()
        return meta

    def _select(self, id: str, selection: Selection) -> tuple[_Log, SessionMeta, builtins.list[int]]:
        with self._lock:
            if (log := self._logs.get(id)) is None:
                raise SessionNotFound(id)
            if selection.on_keys:
                selection.on_keys(log.keys)
            return log, log.meta, log.select(selection)

    async def read_many(self, reads: Sequence[Read]) -> builtins.list[SessionMeta | AgentStateError]:
        def read(id: str, selection: Selection, sink: Sink) -> SessionMeta:
            log, meta, positions = self._select(id, selection)
            sink(positions, [log.payloads[at] for at in positions])
            return meta

        outcomes = []
        for start in range(0, len(reads), _READS_BETWEEN_YIELDS):
            await anyio.lowlevel.checkpoint()
            outcomes += [outcome(read, *each) for each in reads[start : start + _READS_BETWEEN_YIELDS]]
        return outcomes

    async def list(self, options: ListOptions) -> Listing:
        await anyio.lowlevel.checkpoint()
        with self._lock:
            return options.page([log.meta for log in self._logs.values()]), []

    async def delete(self, id: str, expected_sequence: int | None = None) -> bool:
        await anyio.lowlevel.checkpoint()
        with self._lock:
            if id in self._logs and expected_sequence not in (None, self._logs[id].meta.sequence):
                return False
            if log := self._logs.pop(id, None):
                self._floors[key_digest(id)] = log.meta.sequence
                del self._changes[id]
                self._note_change(key_digest(id))
            return log is not None

    async def close(self) -> None:
        """The sessions stay, as they do on disk."""
