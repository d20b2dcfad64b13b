"""What is searched: the options, the labels by which an index filters, and the text of each entry."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import get_args

import msgspec

from agentstate.backends.base import key_digest
from agentstate.backends.columns import micros
from agentstate.errors import InvalidValue
from agentstate.log import checks
from agentstate.records.base import OWN_PREFIX, brief
from agentstate.records.entries import (
    Compaction,
    Custom,
    Label,
    Message,
    ModelChange,
    Role,
    SessionEntry,
    ThinkingLevelChange,
)
from agentstate.records.meta import SessionMeta
from agentstate.records.parts import File, Part, Text, Thinking, ToolCall, ToolResult, UnknownPart
from agentstate.records.tracks import track_of, wanted_tracks
from agentstate.search.escapes import readable
from agentstate.search.index import Filters


class SessionSearchOptions(msgspec.Struct, kw_only=True, frozen=True, repr_omit_defaults=True):
    """What to search. For a filter, None means all, and an empty list matches nothing.

    Attributes:
        session_ids: Only these sessions.
        owner: Only this owner's sessions.
        entry_types: Only these types, as in `LoadOptions`, with "title" besides.
        roles: Only messages with these roles.
        start_time: The earliest timestamp, inclusive. It needs a time zone.
        end_time: The latest, likewise.
        max_results: The most hits to return, counted after the filters.
        all_terms: Whether an entry must have every word of the query, rather than any.
    """

    session_ids: Collection[str] | None = None
    owner: str | None = None
    entry_types: Collection[str | type[SessionEntry]] | None = None
    roles: Collection[Role] | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None
    max_results: int = 50
    all_terms: bool = False


def session_key(id: str) -> str:
    """What stands for a session in an index."""
    return key_digest(id).hex()


def _label(kind: str, value: str) -> str:
    return kind + key_digest(value).hex()


def labels_of(meta: SessionMeta, entry: SessionEntry | None) -> tuple[str, ...]:
    """The labels of an entry, or of the session's title."""
    track = "title" if entry is None else track_of(entry)
    labels = {session_key(meta.id), _label("t", track), _label("t", track.partition(":")[0])}
    if meta.owner is not None:
        labels.add(_label("o", meta.owner))
    if isinstance(entry, Message):
        labels.add(f"r{entry.role}")
    return tuple(labels)


def passes(filters: Filters, meta: SessionMeta, entry: SessionEntry | None) -> bool:
    """Whether an entry, or the session's title, passes the filters as it stands in the store."""
    if filters == Filters():
        return True
    labels, time = labels_of(meta, entry), micros(entry.timestamp if entry else meta.created_at)
    return (
        not any(group.isdisjoint(labels) for group in filters.labels)
        and (filters.start is None or time >= filters.start)
        and (filters.end is None or time <= filters.end)
    )


def filters_of(options: SessionSearchOptions) -> Filters:
    """The options, checked, as an engine takes them."""
    checks.of_type(options, SessionSearchOptions, "options")
    checks.of_type(options.owner, str, "owner")
    checks.moment(options.start_time, "start_time")
    checks.moment(options.end_time, "end_time")
    if options.max_results is None:
        raise InvalidValue("max_results must be a number, not None")
    checks.number(options.max_results, "max_results")
    checks.flag(options.all_terms, "all_terms")
    groups = []
    if options.session_ids is not None:
        groups.append(frozenset(map(session_key, _strings(options.session_ids, "session_ids"))))
    if options.owner is not None:
        groups.append(frozenset([_label("o", options.owner)]))
    if (tracks := wanted_tracks(options.entry_types)) is not None:
        groups.append(frozenset(_label("t", track) for track in tracks))
    if options.roles is not None:
        if unknown := set(_strings(options.roles, "roles")) - set(get_args(Role)):
            raise InvalidValue(f"roles are {', '.join(get_args(Role))}; there is no {brief(min(unknown))}")
        groups.append(frozenset(f"r{role}" for role in options.roles))
    start, end = (None if each is None else micros(each) for each in (options.start_time, options.end_time))
    return Filters(tuple(groups), start, end)


def _strings(values: Collection[str], name: str) -> Collection[str]:
    if (
        isinstance(values, str)
        or not isinstance(values, Collection)
        or not all(isinstance(v, str) for v in values)
    ):
        raise InvalidValue(f"{name} must be a list of strings, not {brief(values)}")
    return values


SEARCHED = Message, Label, Compaction, Custom, ModelChange, ThinkingLevelChange

_OPAQUE_KEY = re.compile("signature|encrypted", re.IGNORECASE)
_OPAQUE_MEMBER = re.compile(r'(?:ignature|ncrypted|IGNATURE|NCRYPTED)[^"]{0,80}": ?"[^"]*+"')
_MOST_VALUES = 5_000
_BASE64 = re.compile(
    r";base64,[A-Za-z0-9+/=]+"
    r"|(?<![A-Za-z0-9+/_-])[A-Za-z0-9_-]{100,}+(?![+/])={0,2}"  # The alphabet for URLs.
    r"|(?<![A-Za-z0-9+/])(?:[A-Za-z0-9+/]{64,}+={0,2}\r?\n?)++"
)
_PATH_LIKE = re.compile(r"(?:/[a-z]{2,}[A-Za-z0-9]*){3}/")


def text_of(entry: SessionEntry) -> str:
    """What was said or recorded, as it reads, without signatures. Empty for an entry that is not searched."""
    return readable("\n".join(filter(None, _texts(entry))))


def without_base64(text: str) -> str:
    """The text with a mark in place of each run of encoded data."""
    # Most text has no long word, and finding that out is two to ten times quicker than the pattern.
    may_hold_data = ";base64," in text or max(map(len, text.split(" "))) >= 64
    return _BASE64.sub(_without_data, text) if may_hold_data else text


def _without_data(found: re.Match[str]) -> str:
    run = found[0]
    is_hash_or_path = run[0] != ";" and len(run) < 300 and (run == run.lower() or _PATH_LIKE.search(run))
    return run if is_hash_or_path else " … "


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
            yield _data_text(entry.data)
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
            yield f"{part.name} {_data_text(part.invalid_arguments or part.arguments)}".removesuffix(" ")
        case ToolResult():
            yield part.name
            for inner in part.parts:
                yield from _of_part(inner)
        case File():
            yield part.filename
        case UnknownPart():
            yield _data_text(part.data)


def _data_text(value: object) -> str:
    """Data with too many values to walk is read as JSON."""
    texts = list(itertools.islice(_of_data(value), _MOST_VALUES))
    if len(texts) < _MOST_VALUES:
        return " ".join(texts)
    try:
        text = msgspec.json.encode(value).decode()
    except (UnicodeError, TypeError):
        text = json.dumps(value, ensure_ascii=False, default=str)
    lower = text.lower()
    return _OPAQUE_MEMBER.sub('"', text) if "signature" in lower or "encrypted" in lower else text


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
