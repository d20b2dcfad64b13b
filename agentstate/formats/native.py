"""agentstate's own export: JSON Lines, with a header for each session and then its entries as they are stored."""

import re
from collections.abc import Iterator

import msgspec

from agentstate.errors import FormatError, VersionError
from agentstate.records.codec import META, decode_entries, encode_entry
from agentstate.records.entries import SessionEntry
from agentstate.records.meta import LoadedSession, SessionMeta

VERSION = 1

_START = re.compile(r'[\s\ufeff]*\{\s*"agentstate"\s*:\s*(\d{1,9})\s*,\s*"session"\s*:')
_PADDING = " \t\r\ufeff\x1a"


def header_line(meta: SessionMeta) -> str:
    """Its `entry_count` says how many lines follow."""
    return f'{{"agentstate":{VERSION},"session":{META.encode_checked(meta).decode()}}}\n'


def entry_line(entry: SessionEntry) -> str:
    """One entry."""
    return encode_entry(entry, "entry").decode() + "\n"


def is_export(text: str) -> bool:
    """Whether a text starts as an export does."""
    return _START.match(text) is not None


def decode(text: str) -> Iterator[LoadedSession]:
    """The sessions of an export. One that is not whole is an error, since its last entries may be a tool's."""
    stripped = (line.strip(_PADDING) for line in text.split("\n"))
    lines = ((number, line) for number, line in enumerate(stripped, 1) if line)
    for first, line in lines:
        meta = _header(first, line)
        entries: list[SessionEntry] = []
        while len(entries) < meta.entry_count:
            number, line = next(lines, (0, ""))
            if not line or is_export(line):
                counts = f"{len(entries)} of its {meta.entry_count} entries"
                raise FormatError(f"the session that starts on line {first} is cut short: it has {counts}")
            entries.append(_entry(number, line))
        yield LoadedSession(meta, entries)


def _header(number: int, line: str) -> SessionMeta:
    start = _START.match(line)
    if start and int(start[1]) > VERSION:
        raise VersionError(f"line {number}: this is an export of version {start[1]}; upgrade agentstate")
    if not start or not line.endswith("}"):
        raise FormatError(
            f"line {number}: expected a session's header, on one line; was the export cut or reformatted?"
        )
    try:
        return META.decode(line[start.end() : -1].encode())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"line {number}: the session's header cannot be read: {error}") from error


def _entry(number: int, line: str) -> SessionEntry:
    try:
        (entry,) = decode_entries([0], [line.encode()])
        encode_entry(entry, "the entry")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"line {number}: the line is cut short, or is no entry: {error}") from error
    return msgspec.structs.replace(entry, position=None)
