"""Reads another program's SQLite file from a copy, so that neither it nor its side files change."""

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from agentstate.errors import FormatError, InvalidValue
from agentstate.importing.text import SQLITE_SIGNATURE, starts_with

_PARTS = ("", "-wal", "-journal")
_ATTEMPTS = 5
Tables = dict[str, set[str]]


def is_database(path: Path) -> bool:
    """Whether this is an SQLite file."""
    return starts_with(path, SQLITE_SIGNATURE)


@contextlib.contextmanager
def snapshot(path: Path, *, in_memory: bool) -> Iterator[sqlite3.Connection]:
    """A connection to a private copy, WAL included. One that is `in_memory` puts no text in any file."""
    try:
        with (_copy_in_memory if in_memory else _copy_on_disk)(os.path.realpath(path)) as db:
            db.execute("PRAGMA trusted_schema = OFF")
            yield db
    except OSError as error:
        raise InvalidValue(f"it cannot be copied for reading: {error.strerror or error}") from error
    except sqlite3.Error as error:
        raise FormatError(f"it is an SQLite database that cannot be read: {error}") from error


@contextlib.contextmanager
def _copy_on_disk(source: str) -> Iterator[sqlite3.Connection]:
    """The files themselves are copied, since even a read-only connection writes to the side files."""
    with tempfile.TemporaryDirectory(prefix="agentstate-") as folder:
        copy = os.path.join(folder, "copy")

        def copy_files() -> None:
            for part in _PARTS:
                Path(copy + part).unlink(missing_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(source + part, copy + part)

        _at_rest(source, copy_files)
        with contextlib.closing(sqlite3.connect(copy)) as db:
            yield db


@contextlib.contextmanager
def _copy_in_memory(source: str) -> Iterator[sqlite3.Connection]:
    """Only an ordinary reader sees what is in a WAL. It writes to the `-shm` file, which holds no data."""
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute("PRAGMA temp_store = MEMORY")

        def copy_pages() -> None:
            has_log = any(size for part, (size, _) in _state(source).items() if part)
            uri = f"{Path(source).as_uri()}?{'mode=ro' if has_log else 'immutable=1'}"
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as original:
                # `backup` would wait for a lock for ever, where a query gives up.
                original.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
                original.backup(db)

        _at_rest(source, copy_pages)
        yield db


def _at_rest(source: str, copy: Callable[[], None]) -> None:
    for _ in range(_ATTEMPTS):
        before = _state(source)
        copy()
        if _state(source) == before:
            return
    raise InvalidValue("it kept changing while it was read; stop the program that writes to it")


def _state(source: str) -> dict[str, tuple[int, int]]:
    state = {}
    for part in _PARTS:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(source + part)
            state[part] = status.st_size, status.st_mtime_ns
    return state


def table_columns(db: sqlite3.Connection) -> Tables:
    """The columns of each ordinary table."""
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
    return {
        name: {column for (column,) in db.execute("SELECT name FROM pragma_table_info(?)", [name])}
        for (name,) in db.execute(query).fetchall()
    }
