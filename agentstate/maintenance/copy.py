"""Copying sessions from one store to another.

To tell an old copy from a session that went its own way, a copy leaves two marks among the target's
idempotency keys: the state of the source that it was made from, and the state that it left the target in.
"""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import anyio.to_thread
import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128

from agentstate._io import disk
from agentstate.backends.base import Replace, Row, Selection, Sink, feed, key_digest
from agentstate.errors import (
    AgentStateError,
    InvalidValue,
    SequenceConflict,
    SessionNotFound,
    Unsupported,
    VersionError,
)
from agentstate.log import checks, views
from agentstate.log.base import Scrub, SessionLog
from agentstate.log.builtin import BackendLog
from agentstate.log.checks import OnError, OnProgress
from agentstate.log.cipher import KEY_BYTES, Key, seal, unseal
from agentstate.log.rows import PLAIN, RowCodec
from agentstate.records.entries import Rewind
from agentstate.records.meta import SessionMeta
from agentstate.records.runs import RunMark, copied_mark, open_mark
from agentstate.runs.ledger import Ledger

_IN_MEMORY = 1024 * 1024
_LENGTH = 8
_decode_rows = msgspec.msgpack.Decoder(list[Row]).decode


class Fingerprint:
    """A digest of a log's first `count` payloads, or of all of them."""

    def __init__(self, count: int | None = None) -> None:
        self._count = count
        self.hash = xxh3_128()

    def add(self, positions: Sequence[int], payloads: Sequence[bytes]) -> None:
        """A `Sink`."""
        for position, payload in zip(positions, payloads, strict=True):
            if self._count is None or position < self._count:
                self.hash.update(payload)
                self.hash.update(b"" if payload.endswith(b"\n") else b"\n")


class Spool:
    """Rows in a private file without a name, so that nothing of them outlives the process.

    The disk keeps a file's blocks even so. With `encrypt`, they are under a key that only this object has.
    """

    def __init__(self, prefix: int, source: RowCodec, target: RowCodec, *, encrypt: bool = False) -> None:
        self._key = Key(os.urandom(KEY_BYTES)) if encrypt else None
        self._source, self._target = source, target
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (closed by `close`)
        self.prefix = Fingerprint(prefix)
        self.open_mark: RunMark | None = None
        self.mark_times: set[datetime] = set()

    def add(self, positions: Sequence[int], payloads: Sequence[bytes]) -> None:
        """A `Sink`."""
        self.prefix.add(positions, payloads)
        entries = self._source.decode(positions, payloads)
        if marks := [each for each in entries if isinstance(each, RunMark | Rewind)]:
            self.open_mark = open_mark(marks)
            self.mark_times.update(each.timestamp for each in marks)
        self._write([*map(self._target.encode, entries, positions, payloads)])

    def mark_copied(self) -> bool:
        """Put the open run in doubt, and say whether there is one."""
        if self.open_mark:
            self._write([self._target.encode(copied_mark(self.open_mark), 0)])
        return self.open_mark is not None

    def _write(self, rows: list[Row]) -> None:
        data = msgspec.msgpack.encode(rows)
        data = seal(self._key, data, b"spool") if self._key else data
        with disk.translating("write to", "a temporary file (TMPDIR names its folder)"):
            self._file.write(len(data).to_bytes(_LENGTH))
            self._file.write(data)
            self._file.flush()

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(0)
        while length := self._file.read(_LENGTH):
            data = self._file.read(int.from_bytes(length))
            yield from _decode_rows(unseal([self._key], data, b"spool") if self._key else data)

    def close(self) -> None:
        """Give the space back."""
        with disk.translating("close", "a temporary file"):
            self._file.close()


class CopyResult(msgspec.Struct, frozen=True):
    """What `copy` did.

    Attributes:
        copied: The ids that were written.
        unchanged: Those that were up to date.
        errors: An error for each session that was left out.
    """

    copied: list[str]
    unchanged: list[str]
    errors: list[AgentStateError]


class _Held(NamedTuple):
    """A session's metadata and idempotency keys, as of the moment that its entries were read."""

    meta: SessionMeta
    keys: set[bytes]


class _Side(NamedTuple):
    """A store, and its rows if it offers them."""

    log: SessionLog
    rows: BackendLog | None
    is_encrypted: bool

    @property
    def codec(self) -> RowCodec:
        return self.rows.codec if self.rows else PLAIN

    @property
    def name(self) -> str:
        """Goes into the marks, so earlier copies are recognised only while it stays the same."""
        return type(self.log).__name__ + (f"({self.rows.backend.location!r})" if self.rows else "")

    def identity(self) -> object:
        """Equal for two stores that keep the same sessions, as far as that can be told."""
        if self.rows is None:
            return id(self.log)
        location = self.rows.backend.location
        try:
            found = os.stat(location)
        except OSError:
            return id(self.rows.codec) if location == "memory://" else location
        return found.st_dev, found.st_ino


async def copy(
    source_log: SessionLog,
    target_log: SessionLog,
    scrub: Scrub,
    ids: Collection[str] | None,
    overwrite: bool,
    on_progress: OnProgress | None,
    on_error: OnError | None,
) -> CopyResult:
    """See `SessionStore.copy`."""
    own, offered = await source_log.capabilities(), await target_log.capabilities()
    source = _Side(source_log, own.rows, own.is_encrypted)
    target = _Side(target_log, offered.rows, offered.is_encrypted)
    if source.identity() == target.identity():
        raise InvalidValue(f"{source.log!r} cannot be copied onto itself")
    if offered.redactor:
        raise Unsupported(
            "a copy is exact, so its target cannot have a redactor: call redact on the source, "
            "and open the target without one"
        )
    result = CopyResult([], [], [])
    wanted = (
        [meta.id for meta in await views.list_all(source.log, result.errors.append)] if ids is None else ids
    )
    checks.report(result.errors, on_error)
    todo = [*dict.fromkeys(wanted)]
    rewritten: list[str] = []
    try:
        for done, id in enumerate(todo, 1):
            try:
                written = await _copy_session(source, target, id, overwrite, rewritten)
            except AgentStateError as error:
                was_deleted_meanwhile = ids is None and isinstance(error, SessionNotFound)
                if not was_deleted_meanwhile:
                    result.errors.append(error)
                    checks.report([error], on_error)
            else:
                (result.copied if written else result.unchanged).append(id)
                todo += (
                    [] if ids is None else [each for each in await _subagents(source, id) if each not in todo]
                )
            if on_progress:
                on_progress(done, len(todo))
    finally:
        if rewritten:  # The rewrite may have been a redaction.
            await scrub(rewritten, False)
    return result


async def _subagents(source: _Side, id: str) -> list[str]:
    """Those that a session's open run cannot go on without."""
    with contextlib.suppress(AgentStateError):  # A backup takes what this release cannot read, too.
        if journal := (await Ledger.open(source.log, id)).journal:
            return [call.child_id(id) for call in journal.open_calls if call.has_child]
    return []


async def _copy_session(source: _Side, target: _Side, id: str, overwrite: bool, rewritten: list[str]) -> bool:
    if not overwrite and await _same_last_write(source, target, id):
        return False
    stored, old = Fingerprint(), None
    with contextlib.suppress(SessionNotFound):
        old = await _read(target, id, stored.add)
    prefix, encrypt = old.meta.entry_count if old else 0, source.is_encrypted or target.is_encrypted
    with contextlib.closing(Spool(prefix, source.codec, target.codec, encrypt=encrypt)) as spool:
        new = await _read(source, id, spool.add)
        if old is None:
            await _write(source, target, new, None, spool)
            return True
        extends = spool.prefix.hash.digest() == stored.hash.digest()
        same = extends and new.meta.entry_count == old.meta.entry_count
        same = same and _content(new.meta) == _content(old.meta)
        if same and (not target.rows or new.meta.sequence <= old.meta.sequence):
            return False
        if _is_behind(old, new, source, extends):
            new.keys.update(old.keys)
        elif not overwrite:
            raise InvalidValue(
                f"the target has a different or newer session {id!r}, which was kept; overwrite replaces it"
            )
        elif not extends:  # The target's run may have done what the source's has yet to do.
            await _require_no_unread(target, id, spool)
            if spool.mark_copied():
                new = new._replace(meta=replace(new.meta, entry_count=new.meta.entry_count + 1))
        if not extends:
            rewritten.append(id)
            # Readers must see that the log has not just grown.
            if new.meta.generation == old.meta.generation:
                new = new._replace(meta=replace(new.meta, generation=new.meta.sequence + 1))
        await _write(source, target, new, old.meta, spool)
        return True


async def _require_no_unread(target: _Side, id: str, spool: Spool) -> None:
    with contextlib.suppress(VersionError):  # A backup of sessions that it cannot run.
        journal = (await Ledger.open(target.log, id)).journal
        if journal and any(each.sent_at not in spool.mark_times for each in journal.inbox):
            raise InvalidValue(
                f"the target's session {id!r} has unread messages that the source lacks, and was kept; "
                "run, cancel or delete it first"
            )


async def _same_last_write(source: _Side, target: _Side, id: str) -> bool:
    """Whether both have the same write as their last, which spares reading the entries."""
    if not (source.rows and target.rows):
        return False
    try:
        there = await target.rows.backend.meta(id)
    except SessionNotFound:
        return False
    return there == await source.rows.backend.meta(id)


def _content(meta: SessionMeta) -> SessionMeta:
    """Metadata without what a store counts by itself."""
    return replace(meta, sequence=0, generation=0, entry_count=0, updated_at=meta.created_at)


def _mark(meta: SessionMeta, source: _Side | None = None) -> bytes:
    origin = "" if source is None else source.name
    return key_digest(f"\0copy\0{origin}\0{meta.created_at.timestamp()}\0{meta.updated_at.timestamp()}")


def _is_behind(old: _Held, new: _Held, source: _Side, extends: bool) -> bool:
    """Whether the target's session is an earlier state of the source's."""
    if old.meta.created_at != new.meta.created_at or old.meta.updated_at > new.meta.updated_at:
        return False
    if extends and _content(old.meta) == _content(new.meta):
        return True
    related = _mark(old.meta, source) in old.keys or _mark(old.meta) in new.keys
    return related and (extends or old.meta.generation != new.meta.generation)


async def _read(side: _Side, id: str, sink: Sink) -> _Held:
    keys: set[bytes] = set()
    if side.rows:
        return _Held(await side.rows.backend.read(id, Selection(on_keys=keys.update), sink), keys)
    meta, entries = await side.log.load(id)
    payloads = (PLAIN.encode(entry, at).data for at, entry in enumerate(entries))
    await anyio.to_thread.run_sync(feed, sink, enumerate(payloads))
    return _Held(replace(meta, entry_count=len(entries)), keys)


async def _write(source: _Side, target: _Side, new: _Held, old: SessionMeta | None, spool: Spool) -> None:
    meta = checks.saved_meta(new.meta.id, new.meta)
    if target.rows:
        if target.rows.migrator.version > 1:  # Without a migrator, a store is a backup for any version.
            target.rows.migrator._check(meta)
        keys = sorted({*new.keys, _mark(meta), _mark(meta, source)})
        saved = await target.rows.backend.replace(Replace(meta, spool, old.sequence if old else 0, keys))
        if old is None and saved.sequence > meta.sequence + 1:  # The target has deleted a later state of it.
            await target.rows.mark_copied(saved, spool.open_mark)
        return
    entries = await anyio.to_thread.run_sync(
        lambda: PLAIN.decode(range(meta.entry_count), [row.data for row in spool])
    )
    try:  # `save` adds one to the sequence.
        await target.log.save(
            meta.id, replace(meta, sequence=old.sequence if old else max(meta.sequence - 1, 0)), entries
        )
    except SequenceConflict as conflict:
        if old or conflict.actual:
            raise
        await target.log.save(meta.id, replace(meta, sequence=0), entries)  # The target once held this id.
