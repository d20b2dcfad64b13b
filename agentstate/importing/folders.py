"""The files to import from a folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agentstate.importing.databases import is_database

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".db", ".sqlite", ".sqlite3")
_SIDE_FILES = ("-wal", "-shm", "-journal", ".interrupt.json", ".meta.json", ".lock", ".tmp", ".bak", "~")
_HEAD_BYTES = 256


class Candidate(NamedTuple):
    """A path, and why it is skipped or cannot be read, if so."""

    path: str
    skipped: str | None = None
    error: str | None = None


def candidates(path: str, store: Path | None) -> Iterator[Candidate]:
    """A file as it is, or all that is under a folder, in the order of the names."""
    if _is_store(path, store):
        yield Candidate(path, error="it is the store that is imported into; name another with --store")
    elif os.path.isdir(path):
        yield from [*_walk(path, store)] or [Candidate(path, error="the folder is empty")]
    else:
        yield Candidate(path)


def _is_store(path: str, store: Path | None) -> bool:
    return store is not None and os.path.realpath(path) == os.path.realpath(store)


def _walk(folder: str, store: Path | None) -> Iterator[Candidate]:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        yield Candidate(folder, error=f"it cannot be read: {error.strerror}")
        return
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
    if os.path.isdir(path):
        return "it is a link to a folder" if os.path.islink(path) else None
    if name.endswith(_SIDE_FILES):
        return "it is a side file"
    if not os.path.isfile(path):
        return "it is not a regular file"
    if name.endswith(_SUFFIXES) or is_database(path) or _may_be_json(path):
        return None
    return "it is neither JSON nor SQLite"


def _may_be_json(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return True  # The import says why it cannot be read.
    start = head.translate(None, b"\0\xef\xbb\xbf\xfe\xff \t\r\n")
    return start.startswith((b'{"', b"[{", b"[["))
