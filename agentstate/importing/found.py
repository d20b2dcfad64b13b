"""What a reader makes of a file."""

import hashlib
import json
from typing import Any, NamedTuple

from agentstate.records.entries import SessionEntry
from agentstate.records.meta import SessionMeta


class Found(NamedTuple):
    """One session of a source. `digest` is of its content, so it is the same however the file was saved.

    `meta` gives the title, times, owner, metadata and parent. With `keep_id`, its id is used as it is.
    """

    format: str
    entries: list[SessionEntry]
    digest: str
    meta: SessionMeta | None = None
    keep_id: bool = False


class Reading(NamedTuple):
    """The sessions of a file, and a note, with its line, on each thing that was left out."""

    sessions: list[Found]
    skipped: list[str]


def digest_of(value: Any) -> str:
    """A digest of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
