"""Another program's SQLite file, read from a copy: even a read-only connection writes to the side files."""

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from agentstate.errors import FormatError, InvalidValue

_SIGNATURE = b"SQLite format 3\0"
_PARTS = ("", "-wal", "-journal")
_ATTEMPTS = 5

Tables = dict[str, set[str]]


def is_database(path: Path) -> bool:
    """Whether this is an SQLite file. A pipe is not read, since that would use it up."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_SIGNATURE)) == _SIGNATURE
    return False


@contextlib.contextmanager
def snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection to a private copy, which has the commits that are still in the WAL."""
    try:
        with tempfile.TemporaryDirectory(prefix="agentstate-") as folder:
            copy = os.path.join(folder, "copy")
            _copy_at_rest(os.path.realpath(path), copy)
            with contextlib.closing(sqlite3.connect(copy)) as db:
                db.execute("PRAGMA trusted_schema = OFF")
                yield db
    except OSError as error:
        raise InvalidValue(f"it cannot be copied for reading: {error.strerror or error}") from error
    except sqlite3.Error as error:
        raise FormatError(f"it is an SQLite database that cannot be read: {error}") from error


def _copy_at_rest(source: str, copy: str) -> None:
    for _ in range(_ATTEMPTS):
        before = _state(source)
        for part in _PARTS:
            Path(copy + part).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(source + part, copy + part)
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


def tables(db: sqlite3.Connection) -> Tables:
    """The columns of each ordinary table."""
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
    return {
        name: {column for (column,) in db.execute("SELECT name FROM pragma_table_info(?)", [name])}
        for (name,) in db.execute(query).fetchall()
    }


def quoted(name: str) -> str:
    """A table's name, for a query."""
    return '"' + name.replace('"', '""') + '"'


def moment(value: object) -> datetime | None:
    """A stored time, which is in UTC unless it says otherwise. None if it is no time."""
    try:
        time = datetime.fromisoformat(str(value))
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
