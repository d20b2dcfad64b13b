"""Which of the files under a path may hold conversations, and why the others are skipped."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agentstate.importing import archives
from agentstate.importing.databases import is_database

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
