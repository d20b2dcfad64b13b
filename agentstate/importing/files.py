"""Reads other programs' files without changing them: text, JSON values, SQLite databases and folders."""

import codecs
import contextlib
import json
import os
import re
import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from agentstate.errors import FormatError, InvalidValue
from agentstate.importing import archives
from agentstate.records.base import brief

MAX_FILE_BYTES = 1 << 30
_SIGNATURE = b"SQLite format 3\0"
_NOT_TEXT = {
    _SIGNATURE: "an SQLite database",
    b"\x1f\x8b": "a gzip archive",
    archives.SIGNATURE: "a zip archive",
}
# Files that were joined with `cat` keep each one's byte order mark; DOS tools end a file with Ctrl-Z.
_VALUE_START = re.compile(r"[^\s\ufeff\x1a]")
_PARTS = ("", "-wal", "-journal")
_ATTEMPTS = 5
Tables = dict[str, set[str]]
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".db", ".sqlite", ".sqlite3")
_SIDE_FILES = ("-wal", "-shm", "-journal", ".interrupt.json", ".meta.json", ".lock", ".tmp", ".bak", "~")
_NO_TRANSCRIPTS = ("sessions-index.json", "tool-results")
_HEAD_BYTES = 256
# What shows a folder to be Codex CLI's or Gemini CLI's, and which of its names hold conversations.
_PROGRAM_FOLDERS = {
    "sessions/????/??/??/rollout-*.jsonl": ("sessions", "archived_sessions"),
    "tmp/*/chats/session-????-??-??T*": ("tmp",),
    "chats/session-????-??-??T*": ("chats", "checkpoint-"),
}


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with no byte order mark and with LF line ends."""
    return decode_text(read_bytes(path))


def decode_text(data: bytes) -> str:
    """Like `read_text`, for a file's content."""
    for signature, kind in _NOT_TEXT.items():
        if data.startswith(signature):
            raise FormatError(f"it is {kind}, not JSON or JSON Lines")
    encoding = json.detect_encoding(data)
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        text = decoder.decode(data)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        name = encoding.removesuffix("-sig").upper()
        raise FormatError(f"line {line}: the text is not valid {name}; save the file as UTF-8") from error
    if decoder.getstate()[0]:
        text += "\ufffd"  # The file ends inside a character, so its last line must not pass for whole.
    # JSON has no raw line end inside a string, so this changes no value.
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path) -> bytes:
    """A file's content, or an `InvalidValue` that says why it cannot be read."""
    try:
        if path.is_dir():
            raise InvalidValue("it is a folder, which `import_paths` takes")
        _check_size(path.stat().st_size)
        data = bytearray()
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                data += chunk
                _check_size(len(data))  # A pipe reports no size beforehand.
    except OSError as error:
        raise InvalidValue(f"it cannot be read: {error.strerror or error}") from error
    return bytes(data)


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InvalidValue(f"it is larger than the limit of {MAX_FILE_BYTES >> 30} GiB; split it")


# JSON values: one for a JSON file, and one a line for JSON Lines.


class Document(NamedTuple):
    """A JSON value, and the line that it starts on."""

    value: Any
    line: int


def parse_documents(text: str) -> tuple[list[Document], list[str]]:
    """The values, and a note on each line that was skipped.

    The only line ever skipped is an unfinished last one of JSON Lines, which is what a writer leaves when
    it is killed. Any other fault raises `FormatError`, since it would leave a hole in a conversation.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    documents: list[Document] = []
    line, start, end = 1, 0, 0
    while following := _VALUE_START.search(text, end):
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if documents and _is_open_last_line(text, start):
                return documents, [f"line {line}: the last line is cut short, and was skipped"]
            raise FormatError(_syntax_problem(error)) from error
        except RecursionError as error:
            raise FormatError(f"line {line}: the JSON is nested too deeply") from error
        except ValueError as error:
            raise FormatError(f"in the JSON that starts on line {line}: {error}") from error
        documents.append(Document(value, line))
    return documents, []


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {brief(key)} twice, so one value would be lost")
    return value


def _is_open_last_line(text: str, start: int) -> bool:
    last = text[start:].rstrip()
    if re.search(r",\s*[}\]]$", last[-20:]):
        return False  # A trailing comma is a slip of the hand, not a cut.
    return last[0] in "{[" and "\n" not in last and not (text.endswith("\n") and last[-1] in "}]")


def _syntax_problem(error: json.JSONDecodeError) -> str:
    place = f"line {error.lineno}, column {error.colno}"
    if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
        return f"{place}: the file is cut short in the middle of its JSON"
    return f"{place}: not valid JSON: {_cause(error)}"


def _cause(error: json.JSONDecodeError) -> str:
    """The slips of hand-edited and pasted JSON by name, and the parser's words for the rest."""
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    if not found:
        return "the line is cut short"
    if found.startswith("```"):
        return "a Markdown code fence; remove it"
    if found.startswith(("//", "/*", "#")):
        return "a comment; remove it"
    if found[0] in "]}" and error.doc[: error.pos].rstrip().endswith(","):
        return f"a trailing comma before {found[0]!r}; remove it"
    return f"{error.msg.removesuffix(' at')}, found {found!r}"


# SQLite databases.


def is_database(path: Path) -> bool:
    """Whether this is an SQLite file."""
    return starts_with(path, _SIGNATURE)


def starts_with(path: Path, signature: bytes) -> bool:
    """Whether a file starts with these bytes. A pipe is not read, since that would use it up."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(signature)) == signature
    return False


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


# Folders.


class Candidate(NamedTuple):
    """A path, and why it is skipped or cannot be read, if so."""

    path: str
    skipped: str | None = None
    error: str | None = None


def candidates(path: str, store: Path | None) -> Iterator[Candidate]:
    """A file as it is, or all that is under a folder, in the order of the names."""
    if problem := path_problem(path):
        yield Candidate(path, error=problem)
    elif _is_store(path, store):
        yield Candidate(path, error="it is the store that is imported into; name another with --store")
    elif os.path.isdir(path):
        yield from [*_walk(path, store)] or [Candidate(path, error="the folder is empty")]
    else:
        yield Candidate(path)


def path_problem(path: str) -> str | None:
    """Why no file can have this path, if so."""
    try:
        return "a path cannot hold a NUL character" if b"\0" in os.fsencode(path) else None
    except UnicodeEncodeError:
        return "the path has a character that no file name can hold"


def _is_store(path: str, store: Path | None) -> bool:
    return store is not None and os.path.realpath(path) == os.path.realpath(store)


def _walk(folder: str, store: Path | None) -> Iterator[Candidate]:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        yield Candidate(folder, error=f"it cannot be read: {error.strerror}")
        return
    wanted = tuple(
        start for sign, starts in _PROGRAM_FOLDERS.items() if any(Path(folder).glob(sign)) for start in starts
    )
    # The rest is settings, caches and credentials, which are never opened.
    if others := [name for name in names if wanted and not name.startswith((".", *wanted))]:
        yield Candidate(folder, skipped=f"skipped, as the program's other files: {', '.join(others)}")
        names = [name for name in names if name.startswith(wanted)]
    for name in names:
        path = os.path.join(folder, name)
        if reason := _reason_to_skip(Path(path), store):
            yield Candidate(path, skipped=f"skipped, since {reason}")
        elif os.path.isdir(path):
            yield from _walk(path, store)
        else:
            yield Candidate(path)


def _reason_to_skip(path: Path, store: Path | None) -> str | None:
    name = path.name.lower()
    if name.startswith("."):
        return "it is hidden"
    if store and (_is_store(str(path), store) or _is_store(str(path).removesuffix("-index"), store)):
        return "it belongs to the store that is imported into"
    if name in _NO_TRANSCRIPTS:
        return "Claude Code keeps no conversation there"
    if os.path.isdir(path):
        return "it is a link to a folder" if os.path.islink(path) else None
    if name.endswith(_SIDE_FILES):
        return "it is a side file"
    if not os.path.isfile(path):
        return "it is not a regular file"
    if _is_empty(path):
        return "it is empty"
    if archives.is_companion(path):
        return "it is about an export's account, and holds no conversation"
    if name.endswith(_SUFFIXES) or is_database(path) or _may_be_json(path) or archives.is_export(path):
        return None
    return "it is neither JSON nor SQLite"


def _is_empty(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.stat().st_size < _HEAD_BYTES and not path.read_bytes().strip(b"\xef\xbb\xbf \t\r\n")
    return False


def _may_be_json(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return True  # The import says why it cannot be read.
    start = head.translate(None, b"\0\xef\xbb\xbf\xfe\xff \t\r\n")
    return start.startswith((b'{"', b"[{", b"[["))
