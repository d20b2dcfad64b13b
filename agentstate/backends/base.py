"""What a backend does, and the rules for a write, which all backends apply under their own lock."""

import builtins
import hashlib
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import msgspec

from agentstate.errors import (
    AgentStateError,
    EncryptionError,
    SequenceConflict,
    StorageError,
    Unsupported,
    VersionError,
    missing_key,
)
from agentstate.records.base import now_utc
from agentstate.records.damage import Fault
from agentstate.records.meta import ListOptions, SessionMeta

T = TypeVar("T")

FORMAT_VERSION = 1
ENCRYPTED_FORMAT = 101
"""Format 1, encrypted. 0.1.0 refuses it as newer."""

KEYRING_HEADER = bytes(16)

Sink: TypeAlias = Callable[[Sequence[int], Sequence[bytes]], None]
"""Takes positions and their payloads, in order, a piece of about `CHUNK_BYTES` at a time. It may raise."""
CHUNK_BYTES = 256 * 1024

Listing: TypeAlias = tuple[list[SessionMeta], list[AgentStateError]]
"""A page of sessions, and an error for each session that could not be read."""


Holds: TypeAlias = Callable[[str | None, bytes], bool]
"""Whether some stored bytes hold a secret. They are of the session named, or with None, of the whole storage."""


class Changes(NamedTuple):
    """What a change feed returns. It may name more than has changed, and never less.

    Attributes:
        cursor: What to ask with next time.
        ids: The sessions written or deleted since the cursor that was given, or None if any may have been.
        deleted: Deleted sessions whose ids are no longer known, each as the 16-byte BLAKE2b digest of its id.
    """

    cursor: object
    ids: Collection[str] | None
    deleted: Collection[bytes] = ()


class Row(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """An encoded entry, and the track by which it can be found. A `flag` raises or lowers its session's."""

    track: str
    data: bytes
    flag: bool | None = None


class Append(msgspec.Struct):
    """Rows to add, or an `edit` of the metadata. `key` comes from `key_digest`."""

    id: str
    rows: Sequence[Row]
    version: int
    expected_sequence: int | None = None
    key: bytes | None = None
    edit: Callable[[SessionMeta], SessionMeta] | None = None


class Replace(msgspec.Struct):
    """A whole session. The idempotency keys that it has seen stay, unless `keys` takes their place.

    `copy_over` makes it a copy, which expects that sequence and keeps `meta` as it is.
    """

    meta: SessionMeta
    rows: Iterable[Row]
    copy_over: int | None = None
    keys: Sequence[bytes] | None = None


class Selection(msgspec.Struct):
    """The `last` rows, or all, of those on some tracks at positions from `start` up to `stop`.

    `on_keys` is given the session's idempotency keys, as of the same moment as the rows.
    """

    tracks: frozenset[str] | None = None
    start: int = 0
    stop: int | None = None
    last: int | None = None
    on_keys: Callable[[Iterable[bytes]], object] | None = None

    def span(self, count: int) -> range:
        """The positions to look at, in a log of `count` entries."""
        stop = count if self.stop is None else min(self.stop, count)
        if self.last is None or (self.tracks is not None and self.last):
            return range(self.start, stop)
        return range(max(self.start, stop - self.last), stop)


Read: TypeAlias = tuple[str, Selection, Sink]
"""The arguments of `Backend.read`."""


class Outdated(VersionError):
    """An append found the session at another version than the writer's."""

    def __init__(self, meta: SessionMeta) -> None:
        super().__init__(f"session {meta.id!r} has version {meta.version}")
        self.meta = meta


class Leases(ABC):
    """Tells whether the holder of a run is alive. A token is alive from `hold` until `release` or its death.

    What keeps two holders from both writing is the sequence check on the log. But a holder that is wrongly
    taken for dead has its running tool reported as of unknown outcome, so in doubt, say that it is alive.

    Attributes:
        scope: Set it to a name for the place where the leases are kept. It is stored with each token, and a store whose
            leases have another scope counts the holder as alive.
    """

    scope: str

    @abstractmethod
    async def hold(self, token: str) -> None:
        """Take the lease `token`, 32 hex digits, and keep it renewed for as long as this process lives."""

    @abstractmethod
    async def release(self, token: str) -> None:
        """Give up the lease `token`. This never fails, whether or not `hold` got to its end."""

    @abstractmethod
    async def is_alive(self, token: str) -> bool:
        """Whether any process holds the lease `token`."""


@dataclass
class Scan:
    """What a pass over a session found.

    `meta` is the latest metadata that survives, or as much as is known of it. `count` is the number of
    positions, and `sequence` is at least the highest that the session ever had. The positions in `lost`
    cannot be read; those in `spoiled` belong to a batch that has some of them. `stamp` changes with any write.
    """

    stamp: object
    meta: SessionMeta | None = None
    count: int = 0
    sequence: int = 0
    faults: list[Fault] = field(default_factory=list)
    lost: list[tuple[int, int]] = field(default_factory=list)
    spoiled: list[tuple[int, int]] = field(default_factory=list)
    end_unknown: bool = False
    description_lost: bool = False
    torn_bytes: int = 0


class Recovery(ABC):
    """A backend's way around its own checks."""

    @abstractmethod
    async def sessions(self) -> tuple[list[str], list[Fault]]:
        """The ids of all sessions, readable or not, and a fault for whatever has no id that can be told."""

    async def check(self) -> list[Fault]:
        """Damage to the storage as a whole."""
        return []

    @abstractmethod
    async def scan(self, id: str, sink: Sink) -> Scan:
        """Feed every row whose checksum holds to `sink`, in bounded memory, or raise `SessionNotFound`."""

    @abstractmethod
    async def restore(self, stamp: object, meta: SessionMeta, rows: Sequence[Row]) -> str | None:
        """Keep the original bytes, put this log in their place as it is given, and say where they are kept.

        Idempotency keys stay. `delete` and `erase` remove the original. If the session no longer has the
        `stamp`, this does nothing and returns None.
        """


class Keyring(ABC):
    """The wrapped keys of an encrypted store's sessions, under names of 16 bytes. One name is `KEYRING_HEADER`."""

    @abstractmethod
    async def get(self, names: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those names that have one. This creates nothing."""

    @abstractmethod
    async def put(
        self, header: bytes | None, values: Mapping[bytes, bytes], *, overwrite: bool = False
    ) -> dict[bytes, bytes]:
        """Store values, if the header has this value meanwhile. Returns what the header and the names have then."""

    @abstractmethod
    async def names(self) -> list[bytes]:
        """All of them."""

    async def scrub(self) -> None:  # noqa: B027 (memory keeps no leftovers)
        """Leave nothing of the values that were overwritten."""


def sequence_past_any() -> int:
    """A bound on a sequence that is lost: no session is written to more than once a microsecond."""
    return int(now_utc().timestamp() * 1_000_000)


class Backend(ABC):
    """Storage for logs. Calls may come from any thread and event loop, and after a fork.

    A write that is cancelled either does not happen, or has ended by the time the cancellation goes on.
    """

    location: str
    leases: Leases
    keyring: Keyring
    index_folder: str | None = None
    recovery: Recovery | None = None

    @abstractmethod
    async def append(self, write: Append) -> SessionMeta:
        """Apply `after_append`, unless the session has seen the write's key."""

    @abstractmethod
    async def replace(self, write: Replace) -> SessionMeta:
        """Apply `after_replace`."""

    @abstractmethod
    async def read(self, id: str, selection: Selection, sink: Sink) -> SessionMeta:
        """Feed the selected rows to `sink`, all as of one moment, or raise `SessionNotFound`."""

    async def meta(self, id: str) -> SessionMeta:
        """A session's metadata as it is stored, without any row."""
        return await self.read(id, Selection(last=0), lambda positions, payloads: None)

    async def read_many(self, reads: Sequence[Read]) -> builtins.list[SessionMeta | AgentStateError]:
        """The outcome of each of some small reads. A backend may save round trips here."""
        outcomes: builtins.list[SessionMeta | AgentStateError] = []
        for read in reads:
            try:
                outcomes.append(await self.read(*read))
            except AgentStateError as error:
                outcomes.append(error)
        return outcomes

    @abstractmethod
    async def list(self, options: ListOptions) -> Listing:
        """A page of sessions, newest first."""

    @abstractmethod
    async def changes(self, cursor: Any) -> Changes:
        """What has changed since the call that gave `cursor`, which is None at first."""

    async def recent(self, cursor: Any) -> Changes:
        """`changes`, for a reader that asks many times a second. It may report some writes late."""
        return await self.changes(cursor)

    async def flagged(self, owner: str | None) -> builtins.list[str] | None:
        """The ids of the sessions whose flag is raised, or None if the backend keeps no index of them."""
        return None

    @abstractmethod
    async def delete(self, id: str, expected_sequence: int | None = None) -> bool:
        """Remove a session, unless it is past a given sequence. Only a digest of its id and its sequence stay."""

    async def erase(self, ids: Collection[str], *, shrink: bool) -> None:  # noqa: B027 (memory keeps no leftovers)
        """Leave nothing of what some sessions held before they were deleted or replaced. See `Capabilities.scrub`."""

    def as_encrypted(self) -> "Backend":
        """Another backend for this location, which expects an encrypted store there."""
        raise Unsupported(f"{self.location} cannot be opened twice")

    async def owe_erasure(self, id: str) -> None:  # noqa: B027 (memory keeps no leftovers)
        """Have `leftovers` name a session until its next `erase`, even if this process dies first."""

    async def leftovers(self, ids: Collection[str], holds: Holds) -> dict[str, bool]:
        """The sessions that need an `erase`, each with whether its log must be replaced first.

        One is owed, or a secret is in what no read returns: a set-aside tail, repair's originals, earlier
        metadata. If it is in free space, the next `erase` clears that, whatever its ids.
        """
        return {}

    @abstractmethod
    async def close(self) -> None:
        """Let go of what is held. The backend stays usable."""


def key_digest(text: str) -> bytes:
    """16 bytes that stand for an id or an idempotency key."""
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).digest()


def after_append(current: SessionMeta | None, floor: int, write: Append) -> SessionMeta:
    """The metadata that an append leads to.

    `floor` is the last sequence of a deleted session with this id, or 0. Counting on from it means that no
    sequence is ever valid for two different logs.
    """
    sequence = current.sequence if current else 0
    if write.expected_sequence not in (None, sequence):
        raise SequenceConflict(write.id, write.expected_sequence or 0, sequence)
    now = now_utc()
    if current is None:
        current = SessionMeta(write.id, "", now, now, write.version, floor, generation=floor + 1)
    elif current.version != write.version:
        raise Outdated(current)
    return msgspec.structs.replace(
        write.edit(current) if write.edit else current,
        sequence=current.sequence + 1,
        updated_at=now,
        entry_count=current.entry_count + len(write.rows),
    )


def after_replace(current: SessionMeta | None, floor: int, write: Replace, count: int) -> SessionMeta:
    """The metadata that replacing the log with `count` rows leads to."""
    meta = write.meta
    sequence = current.sequence if current else 0
    if write.copy_over is not None:
        if write.copy_over != sequence:
            raise SequenceConflict(meta.id, write.copy_over, sequence)
        least = max(sequence, floor, meta.generation - 1) + 1
        if meta.sequence < least:  # No sequence may be valid for two logs, so this one cannot be kept.
            meta = msgspec.structs.replace(meta, sequence=least, generation=least)
        return msgspec.structs.replace(meta, entry_count=count)
    if meta.sequence != sequence and (current or floor):
        raise SequenceConflict(meta.id, meta.sequence, sequence)
    sequence = max(meta.sequence, floor) + 1
    updated_at = now_utc() if current else meta.updated_at
    return msgspec.structs.replace(
        meta, sequence=sequence, generation=sequence, updated_at=updated_at, entry_count=count
    )


def outcome(step: Callable[..., T], *args: Any) -> T | AgentStateError:
    """What a step returns, or the error that it raises."""
    try:
        return step(*args)
    except AgentStateError as error:
        return error


def feed(sink: Sink, rows: Iterable[tuple[int, bytes]]) -> None:
    """Hand positions and payloads to a sink in chunks."""
    positions: list[int] = []
    payloads: list[bytes] = []
    size = 0
    for position, payload in rows:
        positions.append(position)
        payloads.append(payload)
        size += len(payload)
        if size >= CHUNK_BYTES:
            sink(positions, payloads)
            positions, payloads, size = [], [], 0
    sink(positions, payloads)


def not_a_store(path: str, what: str, *, has_threads: bool = False) -> StorageError:
    """The error for another program's files, where a store was expected."""
    threads = " --threads (in Python: AgentStateSaver(new_store).copy_from(old_saver))" if has_threads else ""
    return StorageError(
        f"{path} {what}, so it was left as it is; "
        f"to bring its sessions in, run: agentstate import {shlex.quote(path)} --store NEW_STORE{threads}"
    )


def format_of(encrypted: bool) -> int:
    """The number that marks a store."""
    return ENCRYPTED_FORMAT if encrypted else FORMAT_VERSION


def require_format(location: str, found: object, expected: int) -> None:
    """Refuse storage that is newer, or is encrypted where it should be plain, or the reverse."""
    if found == expected:
        return
    if found == ENCRYPTED_FORMAT:
        raise missing_key(location)
    if found == FORMAT_VERSION:
        raise EncryptionError(
            f"{location} is not encrypted, so open it without a key. To encrypt its sessions, copy them to "
            "a new store that has the key: store.copy(connect(NEW_STORE, encryption_key=key))"
        )
    raise VersionError(
        f"{location} has format {found}, and this release reads format {FORMAT_VERSION}: upgrade agentstate"
    )
