"""The text by which an entry is found."""

import re
from collections.abc import Iterator

from agentstate.records.base import OWN_PREFIX
from agentstate.records.entries import (
    Compaction,
    Custom,
    Label,
    Message,
    ModelChange,
    SessionEntry,
    ThinkingLevelChange,
)
from agentstate.records.parts import File, Part, Text, Thinking, ToolCall, ToolResult, UnknownPart

SEARCHED: tuple[type[SessionEntry], ...] = (
    Message,
    Label,
    Compaction,
    Custom,
    ModelChange,
    ThinkingLevelChange,
)

_OPAQUE_KEY = re.compile("signature|encrypted", re.IGNORECASE)
_BASE64 = re.compile(
    r";base64,[A-Za-z0-9+/=]+"
    r"|(?<![A-Za-z0-9+/_-])[A-Za-z0-9_-]{100,}+(?![+/])={0,2}"  # The alphabet for URLs.
    r"|(?<![A-Za-z0-9+/])(?:[A-Za-z0-9+/]{64,}+={0,2}\r?\n?)++"
)
_PATH_LIKE = re.compile(r"(?:/[a-z]{2,}[A-Za-z0-9]*){3}/")


def text_of(entry: SessionEntry) -> str:
    """What was said or recorded, without base64 or signatures. Empty for an entry that is not searched."""
    text = "\n".join(filter(None, _texts(entry)))
    # Most text has no long word, and finding that out is far quicker than the pattern.
    may_hold_data = ";base64," in text or max(map(len, text.split(" "))) >= 64
    return _BASE64.sub(_without_data, text) if may_hold_data else text


def _without_data(found: re.Match[str]) -> str:
    run = found[0]
    is_text = (
        run[0] != ";" and len(run) < 300 and (run == run.lower() or _PATH_LIKE.search(run))
    )  # A hash, a path.
    return run if is_text else " … "


def _texts(entry: SessionEntry) -> Iterator[str | None]:
    match entry:
        case Message():
            for part in entry.parts:
                yield from _of_part(part)
        case Label():
            yield entry.text
        case Compaction():
            yield entry.summary
        case Custom() if not entry.name.startswith(OWN_PREFIX):
            yield entry.name
            yield " ".join(_of_data(entry.data))
        case ModelChange():
            names = entry.previous_provider, entry.previous_model, entry.provider, entry.model
            yield " ".join(filter(None, ("model change", *names)))
        case ThinkingLevelChange():
            yield " ".join(filter(None, ("thinking level change", entry.previous_level, entry.level)))


def _of_part(part: Part) -> Iterator[str | None]:
    match part:
        case Text() | Thinking():
            yield part.text
        case ToolCall():
            yield " ".join([part.name, *_of_data(part.invalid_arguments or part.arguments)])
        case ToolResult():
            yield part.name
            for inner in part.parts:
                yield from _of_part(inner)
        case File():
            yield part.filename
        case UnknownPart():
            yield " ".join(_of_data(part.data))


def _of_data(value: object) -> Iterator[str]:
    """Keys and values as they read, since JSON's escapes would run into the words after them."""
    if isinstance(value, dict):
        for key, item in value.items():
            if not _OPAQUE_KEY.search(str(key)):
                yield f"{key}:"
                yield from _of_data(item)
    elif isinstance(value, list):
        for item in value:
            yield from _of_data(item)
    elif value is not None:
        yield str(value)
