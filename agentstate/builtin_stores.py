"""The stores that users open, and `connect`, which picks one by its location."""

import importlib.util
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import unquote

from agentstate.backends.postgres import libpq
from agentstate.backends.postgres import settings as postgres_settings
from agentstate.errors import InvalidValue, Unsupported, WrongType, install_hint
from agentstate.log import checks
from agentstate.log.blocking import BlockingLog
from agentstate.log.builtin import BackendLog
from agentstate.log.cipher import EncryptionKey
from agentstate.log.migration import SessionMigrator
from agentstate.log.redactor import Redactor
from agentstate.records.base import brief
from agentstate.stores import CheckedStore, SessionStore

# Backends and search are imported where they are first needed, so that a program starts quickly.
if TYPE_CHECKING:
    from agentstate.search.index import SearchIndex

_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_DISK_OPTIONS = {"fsync", "timeout", "journal_mode", "vacuum"}


class MemorySessionStore(CheckedStore):
    """Sessions in this process's memory, with the same checks and behaviour as on disk. For tests.

    Args:
        migrator: Brings old sessions to the program's version.
        redactor: Takes secrets out of whatever is written.
        encryption_key: Encrypts what is stored: a key from `generate_key`, or a list with the newest first.
    """

    def __init__(
        self,
        *,
        migrator: SessionMigrator | None = None,
        redactor: Redactor | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        from agentstate.backends.memory import MemoryBackend

        self._database = "memory", None
        super().__init__(BackendLog(MemoryBackend(), migrator, redactor, encryption_key))


class JsonlSessionStore(CheckedStore):
    """A folder with one JSON Lines file for each session.

    Args:
        path: The folder. By default, `default_dir()`.
        fsync: With False, a write survives the death of the process, but not that of the machine.
        timeout: Seconds that a call waits for another writer before it raises `StoreBusy`.
        migrator: Brings old sessions to the program's version.
        redactor: Takes secrets out of whatever is written.
        encryption_key: Encrypts what is stored: a key from `generate_key`, or a list with the newest first.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        fsync: bool = True,
        timeout: float = 30.0,
        migrator: SessionMigrator | None = None,
        redactor: Redactor | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        checks.seconds(timeout, "timeout")
        from agentstate.backends.jsonl.backend import JsonlBackend

        self.path: Path = self.default_dir() if path is None else _path_of(path)
        self._database = "jsonl", self.path.name
        self._location = str(self.path)
        super().__init__(
            BackendLog(
                JsonlBackend(self.path, fsync=fsync, timeout=timeout, encrypted=encryption_key is not None),
                migrator,
                redactor,
                encryption_key,
            )
        )

    @staticmethod
    def default_dir() -> Path:
        """`agentstate/sessions` in the platform's folder for user data."""
        import platformdirs

        return platformdirs.user_data_path("agentstate", appauthor=False) / "sessions"


class SqliteSessionStore(CheckedStore):
    """One SQLite file for all sessions. Concurrent appends share a commit.

    Args:
        path: The file.
        fsync: With False, a write survives the death of the process, but not that of the machine.
        timeout: Seconds that a call waits for another writer before it raises `StoreBusy`.
        journal_mode: "delete" is for file systems without the shared memory that WAL needs.
        vacuum: With False, `delete` and `redact` do not rewrite the file, so fragments of what they remove may
            stay in it until the next `prune`.
        migrator: Brings old sessions to the program's version.
        redactor: Takes secrets out of whatever is written.
        encryption_key: Encrypts what is stored: a key from `generate_key`, or a list with the newest first.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        fsync: bool = True,
        timeout: float = 30.0,
        journal_mode: Literal["wal", "delete"] = "wal",
        vacuum: bool = True,
        migrator: SessionMigrator | None = None,
        redactor: Redactor | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        if journal_mode not in ("wal", "delete"):
            raise InvalidValue(f"journal_mode is 'wal' or 'delete', not {brief(journal_mode)}")
        checks.seconds(timeout, "timeout")
        self.path: Path = _path_of(path)
        self._database = "sqlite", self.path.name
        self._location = str(self.path) if self.path.suffix.lower() in _SQLITE_SUFFIXES else None
        from agentstate.backends.sqlite.backend import SqliteBackend

        backend = SqliteBackend(
            self.path,
            fsync=fsync,
            timeout=timeout,
            journal_mode=journal_mode,
            vacuum=vacuum,
            encrypted=encryption_key is not None,
        )
        super().__init__(BackendLog(backend, migrator, redactor, encryption_key))


class PostgresSessionStore(CheckedStore):
    """Sessions on a PostgreSQL server, for workers on many machines.

    Args:
        url: `postgresql://...`, or a libpq string (`host=db dbname=app`). Either may give the next four arguments.
        schema: The schema of the tables, by default "agentstate".
        prefix: What the tables' names start with.
        pool_size: The most connections, by default 10. A store that has had a run holds one more.
        lease: Seconds of silence, by default 15, after which a worker's run can be resumed by another.
        fsync: With False, the last writes may be lost if the server crashes.
        timeout: Seconds that a call waits for another writer, or for the server to come back.
        migrator: Brings old sessions to the program's version.
        redactor: Takes secrets out of whatever is written.
        encryption_key: Encrypts what is stored: a key from `generate_key`, or a list with the newest first.

    Raises:
        Unsupported: The extra `postgres` is not installed.
    """

    def __init__(
        self,
        url: str,
        *,
        schema: str | None = None,
        prefix: str | None = None,
        pool_size: int | None = None,
        lease: float | None = None,
        fsync: bool = True,
        timeout: float = 30.0,
        migrator: SessionMigrator | None = None,
        redactor: Redactor | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        checks.seconds(timeout, "timeout")
        given = {"schema": schema, "prefix": prefix, "pool_size": pool_size, "lease": lease}
        settings = postgres_settings.parse(url, timeout=timeout, fsync=fsync, **given)
        if importlib.util.find_spec("asyncpg") is None:
            raise Unsupported(f"PostgreSQL {install_hint('postgres')}")
        from agentstate.backends.postgres.backend import PostgresBackend

        self._database = "postgresql", settings.schema
        has_secret = settings.password or "password" in unquote(url).lower()
        self._location = None if has_secret or schema is not None or prefix is not None else url
        self._postgres = PostgresBackend(settings, encrypted=encryption_key is not None)
        super().__init__(BackendLog(self._postgres, migrator, redactor, encryption_key))

    def _default_index(self) -> "SearchIndex":
        from agentstate.search.postgres_index import PostgresIndex

        if isinstance(self._log, BackendLog) and self._log.is_encrypted:
            return super()._default_index()  # The tables hold a hash of each word, whose frequency tells it.
        return PostgresIndex(self._postgres.link)


class BlockingSessionStore(CheckedStore):
    """Makes a synchronous store async, by running each call on a worker thread.

    If the store has no `append` that takes `expected_sequence` or `idempotency_key`, using them raises
    `Unsupported`. If it has a method `capabilities`, they are forwarded.

    Args:
        store: Has `save`, `load`, `list` and `delete`. Pass a function that makes it if it is tied to the
            thread that made it, as a `sqlite3` connection is.
        thread_safe: Calls for different sessions may run at once. By default, the store's attribute of this
            name, or False.
        exclusive: Nothing else writes to the store, which lets the adapter check sequences itself.
        pass_options: The store's `load` and `list` honour all their options, so sessions need not be loaded
            whole and filtered here. By default, the store's attribute of this name, or False.
        redactor: Takes secrets out of whatever is written.
    """

    def __init__(
        self,
        store: object,
        *,
        thread_safe: bool | None = None,
        exclusive: bool = False,
        pass_options: bool | None = None,
        redactor: Redactor | None = None,
    ) -> None:
        super().__init__(BlockingLog(store, thread_safe, exclusive, pass_options, redactor))


def connect(location: str | os.PathLike[str] | None = None, **options: Any) -> SessionStore:
    """The store at a location, without any I/O.

    Args:
        location: A folder (JSONL), a `.db`, `.sqlite` or `.sqlite3` file, `postgresql://...`, a libpq
            string or `memory://`. By default, `JsonlSessionStore.default_dir()`.
        options: The arguments of the store's class.

    Raises:
        InvalidValue: The location is none of those, or the class has no such option.
    """
    kind: Callable[..., SessionStore] = JsonlSessionStore
    if location == "memory://":
        # Options about disks mean nothing here, and a test should be able to change the location alone.
        kind, options = MemorySessionStore, {name: options[name] for name in options.keys() - _DISK_OPTIONS}
    elif postgres_settings.is_url(location):
        kind = PostgresSessionStore
    elif location is not None and _path_of(location).suffix.lower() in _SQLITE_SUFFIXES:
        kind = SqliteSessionStore
    if unknown := options.keys() - inspect.signature(kind).parameters.keys():
        raise WrongType(f"{kind.__name__} has no option {min(unknown)!r}")
    return kind(**options) if location in (None, "memory://") else kind(location, **options)


def _path_of(path: str | os.PathLike[str]) -> Path:
    """The path that a location names. A URL is refused."""
    text = checks.path_text(path, "a store's location is a path or a URL")
    if url := re.match(r"([A-Za-z][A-Za-z0-9+.-]+)://|:memory:$", text):
        # The rest of a URL may hold a password, so the error leaves it out.
        raise InvalidValue(
            f"there is no store for {url[0]!r} locations; use a folder, a .db file, postgresql:// or memory://"
        )
    if libpq.holds_password(text) and not os.path.lexists(checks.absolute(text)):
        raise InvalidValue(
            "this location looks like a database login, so no file is named after it; give `connect` "
            "postgresql://user:password@host/database or a libpq string, as text. If it is a path, create it first"
        )
    return checks.absolute(text)
