"""What a reader makes of a file, and what readers share to make it."""

import hashlib
import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from agentstate.errors import FormatError
from agentstate.formats._fields import Json
from agentstate.importing.documents import parse_documents
from agentstate.records.entries import Message, SessionEntry
from agentstate.records.meta import SessionMeta

# The metadata in which an imported session says where it is from.
FILE, FORMAT, TITLE = "imported_from", "imported_format", "imported_title"
DIGEST, KEY, COUNT = "imported_digest", "imported_key", "imported_entries"

_TITLE_LENGTH = 60
_START = re.compile(r"[\s\ufeff]*(\[\s*)?(?=\{)")


class Found(NamedTuple):
    """One session of a source. `digest` is of its content, so it is the same however the file was saved.

    `meta` gives the title, times, owner, metadata and parent. With `keep_id`, its id is used as it is.
    `key` is the program's own id for the conversation, which stays the same as that grows, and `parent_key` is
    that of the conversation which started it.
    """

    format: str
    entries: list[SessionEntry]
    digest: str
    meta: SessionMeta | None = None
    keep_id: bool = False
    key: str | None = None
    parent_key: str | None = None


class Reading(NamedTuple):
    """The sessions of a file, and a note, with its line, on each thing that was left out."""

    sessions: list[Found]
    skipped: list[str]


def digest_of(value: Any) -> str:
    """A digest of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def as_title(text: str) -> str:
    """The start of a text, on one line."""
    title = " ".join(text.split(maxsplit=_TITLE_LENGTH))
    return title if len(title) <= _TITLE_LENGTH else title[: _TITLE_LENGTH - 1] + "…"


def first_object(text: str, *keys: str) -> Json:
    """The object that a text or its list starts with. It is empty unless one of `keys` occurs in the text."""
    start = _START.match(text)
    if start is None or not any(f'"{key}"' in text for key in keys):
        return {}
    try:
        first: Json = json.JSONDecoder().raw_decode(text, start.end())[0]
    except (ValueError, RecursionError):
        return {}  # The general reader names the fault.
    return {} if first.keys() & {"role", "type"} else first


def read_each(text: str, read: Callable[[Json], Reading]) -> Reading:
    """The readings of the one object in a text, of each in its list, or of each of its lines."""
    documents, skipped = parse_documents(text)
    items: list[tuple[Any, str]] = []
    for value, line in documents:
        if isinstance(value, list):
            items += [(each, f"line {line}, item {number}: ") for number, each in enumerate(value, 1)]
        else:
            items.append((value, f"line {line}: "))
    whole = Reading([], [])
    for value, place in items:
        try:
            if not isinstance(value, dict):
                raise FormatError("an object was expected")
            reading = read(value)
        except FormatError as error:
            if len(items) == 1:
                raise
            raise FormatError(f"{place}{error}") from error
        whole.sessions.extend(reading.sessions)
        whole.skipped.extend(place + note for note in reading.skipped)
    whole.skipped.extend(skipped)
    return whole


def with_system_prompt(entries: list[SessionEntry], prompt: str | None, at: datetime) -> list[SessionEntry]:
    """A log with the prompt after the system messages that it starts with, unless it is one of them."""
    head = 0
    for entry in entries:
        if not isinstance(entry, Message) or entry.role != "system":
            break
        if entry.text == prompt:
            return entries
        head += 1
    if not prompt:
        return entries
    moved = [entry._moved(lambda position: position + (position >= head)) for entry in entries]
    moved.insert(head, Message.system(prompt, timestamp=entries[0].timestamp if entries else at))
    return moved
