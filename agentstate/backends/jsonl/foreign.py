"""Telling a folder of other programs' transcripts from a store, so that nothing is written into it."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator

_HEAD_BYTES = 64 * 1024
_MOST_FILES = 200
_OURS = re.compile(rb'^\{"(?:seal|part)":"|\A[^\n]*"generation":', re.MULTILINE)
_THEIRS = re.compile(rb'"(?:role|parentUuid|leafUuid|part_kind|message_history|additional_kwargs)"\s*:')


def foreign_file(folder: str) -> str | None:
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
