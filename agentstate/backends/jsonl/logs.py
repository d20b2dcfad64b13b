"""The operations on a folder of logs, as blocking steps. Writers take a lock; readers seldom need one."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

from agentstate.backends import disk
from agentstate.backends.base import (
    Append,
    Listing,
    Replace,
    Row,
    Selection,
    Sink,
    after_append,
    after_replace,
)
from agentstate.backends.jsonl import keys, select, tail
from agentstate.backends.jsonl.frames import SEALS, Cursor, Damage, Placed
from agentstate.backends.jsonl.layout import Files, Folder, is_log
from agentstate.backends.jsonl.reader import LogFile
from agentstate.backends.jsonl.resaved import ResavedLog, is_resaved
from agentstate.backends.locks import FileLock
from agentstate.errors import AgentStateError, CorruptSession, SessionNotFound, StorageError
from agentstate.records.codec import META
from agentstate.records.meta import ListOptions, SessionMeta

T = TypeVar("T")

_MOST_REMEMBERED = 1024


class Logs:
    """No file stays open between calls, so the number of sessions is not bound by the limit on open files."""

    def __init__(self, folder: Folder, *, durable: bool, timeout: float) -> None:
        self._folder = folder
        self._durable = durable
        self._timeout = timeout
        self._ends: dict[
            str, tuple[Cursor, SessionMeta]
        ] = {}  # Where this store last left a log, and its meta.

    def write(self, files: Files, step: Callable[[LogFile | None], T]) -> T:
        """Run a step on a session's log, or on None if there is none, with other writers locked out."""
        self._folder.check()
        try:
            lock = self._lock(files)
            try:
                return self._with_log(files.log, files.id, os.O_RDWR, step)
            finally:
                lock.close()
        except OSError as error:
            raise disk.failure("write to", files.log, error) from error

    def _lock(self, files: Files) -> FileLock:
        try:
            lock = FileLock(files.lock)
        except FileNotFoundError:
            self._folder.create()
            lock = FileLock(files.lock)
        try:
            lock.acquire(self._timeout, f"session {files.id!r}")
        except BaseException:
            lock.close()
            raise
        return lock

    def _with_log(self, path: str, id: str | None, flags: int, step: Callable[[LogFile | None], T]) -> T:
        try:
            log = LogFile(path, flags)
        except FileNotFoundError:
            log = None
        try:
            try:
                return step(log)
            except Damage:
                if log is None or not is_resaved(log):
                    raise
            log.close()
            log = resaved = ResavedLog(path, flags)
            if flags == os.O_RDWR:
                temporary = self._folder.files(id or "").temporary
                disk.replace_file(path, _then_close(resaved), temporary, durable=self._durable)
                log = LogFile(path, flags)
            return step(log)
        except Damage as damage:
            place = f"byte {damage.offset} of {os.path.basename(path)}"
            raise CorruptSession(id, self._folder.path, place, damage.problem) from damage
        finally:
            if log:
                log.close()

    def append(self, files: Files, write: Append, log: LogFile | None) -> SessionMeta:
        """Write a batch at the end, sync it, and then mark it as synced with its newline."""
        new_keys = [write.key] if write.key else []
        if log is None:
            return self._create(files, after_append(None, files.floor(), write), write.rows, new_keys)
        cursor, current = self._end(files, log)
        if write.key and keys.has_key(log, cursor, files, write.key):
            return current
        meta = after_append(current, 0, write)
        start = cursor.size
        try:
            if len(write.rows) == 1 and not write.edit:
                end = disk.write_at(log.fd, cursor.commit(meta, write.rows[0], new_keys), start)
            else:
                batch = cursor.batch(meta, write.rows, new_keys, describe=bool(write.edit))
                end = disk.write_pieces(log.fd, batch, start)
            if self._durable:
                disk.sync(log.fd)
        except BaseException:
            with contextlib.suppress(OSError):
                os.ftruncate(log.fd, start)
            raise
        with contextlib.suppress(OSError):  # The batch is safe. The next writer adds a missing newline.
            disk.write_at(log.fd, b"\n", end)
        return self._remember(files, cursor, meta)

    def _end(self, files: Files, log: LogFile) -> tuple[Cursor, SessionMeta]:
        """Where to write next, after mending whatever a crash left."""
        if known := self._ends.pop(files.log, None):
            cursor, meta = known
            if (
                cursor.size == log.size
                and log.read(log.size - len(cursor.last_line), log.size) == cursor.last_line
            ):
                return cursor, meta
        clean = tail.clean_end(log)
        last = clean or tail.committed_end(log)
        current = self._checked_meta(log, last)
        log.body(last)
        if not clean:
            tail.mend(log, last, files, durable=self._durable)
        return log.cursor(last), current

    def _remember(self, files: Files, cursor: Cursor, meta: SessionMeta) -> SessionMeta:
        if len(self._ends) >= _MOST_REMEMBERED:
            self._ends.clear()
        self._ends[files.log] = cursor, meta
        return _copy(meta)

    def replace(self, files: Files, write: Replace, log: LogFile | None) -> SessionMeta:
        """Write a new log beside the old one, and rename it into place."""
        if log is None:
            return self._create(
                files, after_replace(None, files.floor(), write, 0), write.rows, write.keys or []
            )
        cursor, current = self._end(files, log)
        meta = after_replace(current, 0, write, 0)
        seen = keys.all_keys(log, cursor) if write.keys is None else write.keys
        log.close()
        disk.remove(files.keys)
        return self._create(files, meta, write.rows, seen)

    def _create(
        self, files: Files, meta: SessionMeta, rows: Iterable[Row], seen: Sequence[bytes]
    ) -> SessionMeta:
        cursor = Cursor()
        batch = cursor.batch(msgspec.structs.replace(meta, entry_count=0), rows, seen, describe=True)
        disk.replace_file(files.log, batch, files.temporary, durable=self._durable)
        with contextlib.suppress(OSError):  # As in `append`.
            disk.add_to_file(files.log, [b"\n"], durable=False)
        return self._remember(files, cursor, msgspec.structs.replace(meta, entry_count=cursor.count))

    def delete(self, files: Files, expected_sequence: int | None, log: LogFile | None) -> bool:
        """Remove a session's files. A damaged session can be deleted too."""
        if log and expected_sequence is not None and self._end(files, log)[1].sequence != expected_sequence:
            return False
        self._ends.pop(files.log, None)
        if log:
            clean = tail.clean_end(log)
            files.record_floor(clean.seal.seq if clean else _highest_sequence(log), durable=self._durable)
            log.close()
        for path in (files.keys, files.keys + ".tmp", *files.leftovers(), files.log):
            disk.remove(path)
        if self._durable:
            disk.sync_folder(self._folder.path)
        return log is not None

    def erase(self, files: Files, log: LogFile | None) -> None:
        """Remove what was set aside from a session, and any unfinished write at the end of its log."""
        if log and not tail.clean_end(log):
            self._end(files, log)
        for path in files.leftovers():
            disk.remove(path)
        if self._durable:  # Even if there were none: an earlier call may have died after removing them.
            disk.sync_folder(self._folder.path)

    def read(self, files: Files, selection: Selection, sink: Sink) -> SessionMeta:
        """Read as of the last commit."""
        self._folder.check()

        def step(log: LogFile | None) -> SessionMeta:
            if log is None:
                raise SessionNotFound(files.id)
            last = tail.clean_end(log) or self.settled_end(log, files)
            meta = self._checked_meta(log, last)
            try:
                if selection.on_keys:
                    selection.on_keys(keys.all_keys(log, log.cursor(last)))
                select.read(log, last, selection, sink)
            except (ValueError, RecursionError) as error:
                if isinstance(error, AgentStateError):
                    raise
                raise Damage(0, f"a line that has the right checksum is no entry: {error}") from error
            return meta

        try:
            return self._with_log(files.log, files.id, os.O_RDONLY, step)
        except OSError as error:
            raise disk.failure("read", files.log, error) from error

    def settled_end(self, log: LogFile, files: Files | None) -> Placed:
        """The end of a log that a writer is at work on, or died on. A write that may yet fail is not shown."""
        lock = None
        if files and os.path.exists(files.lock):
            with contextlib.suppress(OSError):  # A store that we may not write to is read without the lock.
                lock = self._lock(files)
        try:
            log.refresh()
            return tail.clean_end(log) or tail.committed_end(log)
        finally:
            if lock:
                lock.close()

    def _checked_meta(self, log: LogFile, last: Placed) -> SessionMeta:
        meta = log.meta(last)
        expected = self._folder.files(meta.id).log
        if expected != log.path:
            raise StorageError(
                f"{log.path} holds session {meta.id!r}, so its name must be {os.path.basename(expected)}"
            )
        return meta

    def list(self, options: ListOptions) -> Listing:
        """Reads each file's description and last seal, and nothing between them."""
        self._folder.check()
        with disk.translating("list", self._folder.path):
            try:
                names = os.listdir(self._folder.path)
            except FileNotFoundError:
                names = []
        metas, errors = [], []
        for name in sorted(filter(is_log, names)):
            try:
                meta = self.describe(name)
            except AgentStateError as error:
                errors.append(error)
            else:
                metas += [meta] if meta else []
        return options.page(metas), errors

    def describe(self, name: str) -> SessionMeta | None:
        """The description in the log with a file name, or None if there is no such file."""
        self._folder.check()
        path = os.path.join(self._folder.path, name)
        with disk.translating("read", path):
            return self._with_log(path, None, os.O_RDONLY, self._describe)

    def _describe(self, log: LogFile | None) -> SessionMeta | None:
        if log is None:
            return None
        last = tail.clean_end(log)
        if last is None:
            id = log.first_id()
            last = self.settled_end(log, None if id is None else self._folder.files(id))
        return self._checked_meta(log, last)


def _then_close(log: ResavedLog) -> Iterator[bytes]:
    """The bytes as they were written. The file is closed by the end, since Windows replaces no open one."""
    yield from log.blocks()
    log.close()


def _copy(meta: SessionMeta) -> SessionMeta:
    """A description that the caller may change without changing the one that is remembered."""
    if meta.metadata or meta._newer:
        return META.decode(META.encode_checked(meta))
    return msgspec.structs.replace(meta, metadata={})


def _highest_sequence(log: LogFile) -> int:
    """An upper bound on the sequence of a log whose end cannot be trusted."""
    lines = (line for lines in log.lines(0, log.size) for line in lines if line.startswith(SEALS))
    found = (re.search(rb'"seq":(\d{1,18}),', line) for line in lines)
    return max((int(match[1]) for match in found if match), default=0) + 1
