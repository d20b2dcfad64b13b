"""Looking for a secret in the bytes of a session that no read returns."""

import contextlib
import os
from collections.abc import Iterator

from agentstate._io import disk
from agentstate.backends.base import Holds
from agentstate.backends.jsonl.frames import Damage
from agentstate.backends.jsonl.layout import Files
from agentstate.backends.jsonl.logfile import LogFile


def owe_erasure(files: Files, durable: bool) -> None:
    """See `Backend.owe_erasure`."""
    with disk.translating("write", files.erasing):
        disk.add_to_file(files.erasing, [], durable=durable)


def find(sessions: list[Files], holds: Holds) -> dict[str, bool]:
    """See `Backend.leftovers`."""
    found = {}
    for files in sessions:
        with disk.translating("read", files.log):
            if os.path.lexists(files.erasing) or any(holds(files.id, each) for each in _set_aside(files)):
                found[files.id] = False
            if any(holds(files.id, each) for each in _earlier_metadata(files)):
                found[files.id] = True
    return found


def _set_aside(files: Files) -> Iterator[bytes]:
    for path in files.leftovers():
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            yield file.read()
    with (
        contextlib.suppress(FileNotFoundError, Damage),
        contextlib.closing(LogFile(files.log, os.O_RDONLY)) as log,
    ):
        if not log.clean_end():
            last = log.committed_end()
            yield log.read(last.stop if last else 0, log.size)


def _earlier_metadata(files: Files) -> list[bytes]:
    """An update adds a line, and leaves the earlier ones where they are."""
    with contextlib.suppress(FileNotFoundError), open(files.log, "rb") as file:
        return [line for line in file if line.startswith(b'{"id":')][:-1]
    return []
