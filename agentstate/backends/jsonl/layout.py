"""Where a session's files are, and whether a folder is a store at all."""

import contextlib
import functools
import itertools
import os
import re
import stat
from collections.abc import Iterator

from agentstate._io import disk
from agentstate.backends.base import (
    ENCRYPTED_FORMAT,
    FORMAT_VERSION,
    format_of,
    key_digest,
    not_a_store,
    require_format,
)
from agentstate.errors import EncryptionError

SUFFIX = ".jsonl"

_PLAIN = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,119}")
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)")  # Not file names on Windows.
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]+")
_HEAD_BYTES = 64 * 1024
_MOST_FILES = 200
_OURS = re.compile(rb'^\{"(?:seal|part)":"|\A[^\n]*"generation":', re.MULTILINE)
_THEIRS = re.compile(rb'"(?:role|parentUuid|leafUuid|part_kind|message_history|additional_kwargs)"\s*:')


def file_stem(id: str) -> str:
    """A file name without its suffix, safe on every system and different for each id."""
    if _PLAIN.fullmatch(id) and not _DEVICE.match(id):
        return id
    # The digest keeps ids apart even where the file system ignores case. No plain id has a `~`.
    return f"{_UNSAFE.sub('_', id)[:80].lstrip('-')}~{key_digest(id).hex()}"


def digest_of_name(stem: str) -> bytes:
    """The `key_digest` of the id that a file name stands for."""
    found = re.search(r"~([0-9a-f]{32})$", stem)
    return bytes.fromhex(found[1]) if found else key_digest(stem)


def is_log_name(name: str) -> bool:
    """Whether a file in a store's folder is taken for a log."""
    return name.endswith(SUFFIX) and not name.startswith(".")


def log_names(folder: str) -> list[str]:
    """The files in a store's folder that are taken for logs."""
    with disk.translating("list", folder), contextlib.suppress(FileNotFoundError):
        return [name for name in os.listdir(folder) if is_log_name(name)]
    return []


class Folder:
    """A store's folder. What is not a log, or bytes set aside from one, is in `.agentstate` inside it.

    `locks` there is a folder in a plain store and a file in an encrypted one. So only one of the two can be made,
    and 0.1.0, which has to make a lock file in that folder before any write, cannot write to an encrypted store.
    """

    def __init__(self, path: str, *, encrypted: bool = False) -> None:
        self.path = path
        self.encrypted, self.format = encrypted, format_of(encrypted)
        self.private = os.path.join(path, ".agentstate")
        self._marker = os.path.join(self.private, "locks")
        self.locks = os.path.join(self.private, "encrypted-locks") if encrypted else self._marker
        self.keyring = os.path.join(self.private, "keyring")
        self.files = functools.lru_cache(256)(functools.partial(Files, self))
        self._is_checked = self._is_store = False

    def check(self) -> None:
        """Refuse a store of another format, and a folder of other programs' transcripts that never was a store."""
        if self._is_store or self._has_marker():
            return
        if not self._is_checked and (file := _foreign_file(self.path)):
            name = os.path.relpath(file, self.path)
            raise not_a_store(self.path, f"is no store, but a folder with transcripts such as {name}")
        self._is_checked = True
        if self.encrypted and log_names(self.path) and not self._has_marker():
            raise EncryptionError(
                f"{self.path} has sessions but no keyring: either they are not encrypted, and need a copy to a "
                "new store that has the key, or the folder .agentstate was left behind"
            )

    def _has_marker(self) -> bool:
        try:
            is_plain = stat.S_ISDIR(os.stat(self._marker).st_mode)
        except (OSError, ValueError):
            return False
        require_format(self.path, FORMAT_VERSION if is_plain else ENCRYPTED_FORMAT, self.format)
        self._is_store = True
        return True

    def lease_prefix(self) -> str:
        """Where the lock files are that stand for the leases of live runs."""
        self.check()
        return os.path.join(self.private, "holders", "")

    def create(self) -> None:
        """Make the folders. That of the locks comes last, so whoever finds it knows that the others are durable."""
        disk.make_folder(self.path)
        disk.make_folder(self.private)
        if self.encrypted:
            with contextlib.suppress(FileExistsError):
                os.close(disk.open_file(self._marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
            self._has_marker()
            disk.make_folder(self.keyring)
        for name in ("deleted", "keys"):
            disk.make_folder(os.path.join(self.private, name))
        disk.make_folder(self.locks)
        self._has_marker()


class Files:
    """The paths for one session id."""

    def __init__(self, folder: Folder, id: str) -> None:
        self.id = id
        self.folder = folder
        self.digest = key_digest(id).hex()
        stem, stripe, private = file_stem(id), self.digest[:3], folder.private + os.sep
        self._base = f"{folder.path}{os.sep}{stem}"
        self.log = self._base + SUFFIX
        self.torn = f"{self._base}.torn"  # The unacknowledged tails that were cut off the log.
        self.temporary = f"{folder.path}{os.sep}.{stem}.tmp"  # The next log, while it is being written.
        self.erasing = f"{folder.path}{os.sep}.{stem}.erasing"  # Empty. It is there while an erasure is owed.
        self.keys = f"{private}keys{os.sep}{self.digest}"  # The index of idempotency keys.
        self.heads = f"{self.keys}.heads"  # The index of tracks, if there are many.
        # Sessions share 4,096 lock files, so that none ever has to be removed.
        self.lock = f"{folder.locks}{os.sep}{stripe}"
        # The last sequences of the deleted sessions that share this one's lock.
        self.deleted = f"{private}deleted{os.sep}{stripe}"

    def original(self, index: int) -> str:
        """The log as it was before a repair, counting from 0."""
        return f"{self._base}.damaged{index or ''}"

    def originals(self) -> list[str]:
        """Those that exist, newest first, so that an interrupted removal leaves no gap in the numbers."""
        return [*itertools.takewhile(os.path.lexists, map(self.original, itertools.count()))][::-1]

    def leftovers(self) -> list[str]:
        """The files other than the log that can hold what was written to the session."""
        return [self.temporary, self.torn, *self.originals(), self.erasing]

    def floor(self) -> int:
        """The last sequence that a deleted session with this id had, or 0."""
        try:
            with open(self.deleted, "rb") as file:
                found = re.findall(rb"%b (\d{1,19})\n" % self.digest.encode(), file.read())
        except FileNotFoundError:
            return 0
        return max(map(int, found), default=0)

    def record_floor(self, sequence: int, *, durable: bool) -> None:
        """Remember the sequence of a session that is about to be deleted."""
        disk.add_to_file(self.deleted, [f"{self.digest} {sequence}\n".encode()], durable=durable)


def _foreign_file(folder: str) -> str | None:
    """A transcript in a folder, or one level down, unless the folder has a log of its own."""
    found = None
    for path in _files(folder, _MOST_FILES):
        head = _head(path)
        if _OURS.search(head) and path.endswith(".jsonl"):
            return None
        found = found or (path if _is_foreign(head) else None)
    below = (path for inner in _entries(folder) if inner.is_dir() for path in _files(inner.path, 5))
    return found or next(
        (path for path in itertools.islice(below, _MOST_FILES) if _is_foreign(_head(path))), None
    )


def _is_foreign(head: bytes) -> bool:
    return bool(_THEIRS.search(head)) and not _OURS.search(head)


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from (entry for entry in entries if not entry.name.startswith("."))


def _files(folder: str, most: int) -> list[str]:
    paths = (entry.path for entry in _entries(folder) if entry.name.endswith((".jsonl", ".json")))
    return [*itertools.islice(filter(os.path.isfile, paths), most)]


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_HEAD_BYTES).replace(b"\0", b"")  # UTF-16 then reads as ASCII does.
    except OSError:
        return b""
