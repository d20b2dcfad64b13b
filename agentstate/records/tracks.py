"""Tracks: the names by which a backend finds entries of one type without understanding them.

An entry's track is its type, or `type:name` for a state's key or custom data's name. Names are
percent-encoded, so a track is plain ASCII.
"""

import functools
from collections.abc import Collection
from urllib.parse import quote

from agentstate.errors import InvalidValue
from agentstate.records.base import brief
from agentstate.records.entries import Message, SessionEntry

COMMON_TRACK = "message"
MAX_NAME_LENGTH = 512


def track_of(entry: SessionEntry) -> str:
    """The track that an entry is filed under."""
    if type(entry) is Message:
        return COMMON_TRACK
    return _track(entry.entry_type, entry._subtype())


def _track(entry_type: str, name: str | None) -> str:
    if name is None:
        return entry_type if entry_type == COMMON_TRACK else _ascii(entry_type)
    return f"{_ascii(entry_type)}:{_ascii(name)}"


@functools.lru_cache(256)
def _ascii(name: str) -> str:
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidValue(f"the name {brief(name)} is longer than the limit of {MAX_NAME_LENGTH} characters")
    return quote(name, safe="", errors="surrogatepass")


def wanted_tracks(entry_types: Collection[str | type[SessionEntry]] | None) -> frozenset[str] | None:
    """What `LoadOptions.entry_types` asks for. None means everything."""
    if entry_types is None:
        return None
    if isinstance(entry_types, str) or not isinstance(entry_types, Collection):
        raise InvalidValue(f"entry_types must be a list of names or entry classes, not {brief(entry_types)}")
    return frozenset(map(_wanted_track, entry_types))


def _wanted_track(wanted: object) -> str:
    if isinstance(wanted, str):
        entry_type, colon, name = wanted.partition(":")
        return _track(entry_type, name if colon else None)
    if isinstance(wanted, type) and issubclass(wanted, SessionEntry) and wanted.__struct_config__.tag:
        return str(wanted.__struct_config__.tag)
    raise InvalidValue(f"entry_types holds {brief(wanted)}, which is neither a name nor an entry class")


def is_wanted(track: str, wanted: frozenset[str] | None) -> bool:
    """Whether a track is asked for, by its own name or by its type's."""
    return wanted is None or track in wanted or track.partition(":")[0] in wanted
