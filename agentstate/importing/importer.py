"""From a file to sessions."""

import os
import re
from collections import Counter
from pathlib import Path

import anyio.to_thread
import msgspec

from agentstate.errors import SequenceConflict
from agentstate.importing.documents import parse
from agentstate.importing.text import read_text
from agentstate.importing.transcripts import Transcript, find_transcripts
from agentstate.records.entries import Message
from agentstate.records.meta import SessionMeta
from agentstate.stores.base import SessionStore

_TITLE_LENGTH = 60
_NAME_LENGTH = 40
_DIGEST_LENGTH = 16


class ImportedSession(msgspec.Struct, frozen=True):
    """A conversation of a file. `created` is false if an earlier import had stored it."""

    id: str
    format: str
    messages: int
    created: bool


class ImportResult(msgspec.Struct, frozen=True):
    """The sessions of a file, and a note, with its line, on each thing that was left out."""

    sessions: list[ImportedSession]
    skipped: list[str]


async def import_file(store: SessionStore, path: str | os.PathLike[str]) -> ImportResult:
    """Store each conversation of a JSON or JSON Lines file as a session. The format is detected.

    A session's id comes from the file's name and the conversation's content, so importing again adds
    nothing. A file that cannot be read or decoded raises `InvalidValue` before anything is written.
    """
    source = Path(path)
    transcripts, skipped = await anyio.to_thread.run_sync(_read, source)
    name = re.sub(r"[^\w-]+", "_", source.stem.lower()).strip("_-")[:_NAME_LENGTH] or "import"
    seen = Counter[str]()
    sessions = []
    for transcript in transcripts:
        id = f"{name}-{transcript.digest[:_DIGEST_LENGTH]}"
        seen[id] += 1  # A file may hold the same conversation more than once.
        sessions.append(await _save(store, id if seen[id] == 1 else f"{id}-{seen[id]}", transcript, source))
    return ImportResult(sessions, skipped)


def _read(path: Path) -> tuple[list[Transcript], list[str]]:
    documents, skipped = parse(read_text(path))
    return find_transcripts(documents), skipped


async def _save(store: SessionStore, id: str, transcript: Transcript, source: Path) -> ImportedSession:
    messages = [entry for entry in transcript.entries if isinstance(entry, Message)]
    metadata = {"imported_from": source.name, "imported_format": transcript.format}
    try:
        # At sequence 0 this creates the session whole or finds it there, also when two imports race.
        await store.save(id, SessionMeta(id, _title(messages), metadata=metadata), transcript.entries)
    except SequenceConflict:
        return ImportedSession(id, transcript.format, len(messages), created=False)
    return ImportedSession(id, transcript.format, len(messages), created=True)


def _title(messages: list[Message]) -> str:
    """The start of the first thing that the user said."""
    said = next((message.text for message in messages if message.role == "user" and message.text), "")
    title = " ".join(said.split(maxsplit=_TITLE_LENGTH))
    return title if len(title) <= _TITLE_LENGTH else title[: _TITLE_LENGTH - 1] + "…"
