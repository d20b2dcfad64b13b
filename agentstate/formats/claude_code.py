"""The lines of a transcript of Claude Code or the Claude Agent SDK. Each line is one entry."""

import contextlib
from collections.abc import Iterable
from copy import deepcopy
from datetime import UTC, datetime
from typing import Any

from agentstate.errors import FormatError
from agentstate.formats import anthropic
from agentstate.formats._content import checked, encoding, speaker
from agentstate.formats._fields import Json, field, read_items, refusal, role_name
from agentstate.records.entries import Custom, Message, SessionEntry, response_id

__all__ = ["decode", "encode", "line_id"]

_FORMAT = "claude_code"
_OTHER = "agentstate.claude_code"


def decode(lines: object) -> list[SessionEntry]:
    """Decode a list of parsed `lines`: a `Message` for each in the conversation, and a `Custom` for the rest.

    Raises `FormatError` if a line is not a JSON object with a `type`.
    """
    if not isinstance(lines, list | tuple):
        raise refusal("data", "a list of transcript lines", lines)
    entries: list[SessionEntry] = []
    billed: dict[str, Message] = {}
    for line, path in read_items(lines, "lines"):
        field(line, "type", path, str)
        entries.append(message := decode_line(line))
        if isinstance(message, Message) and message.usage and (response := response_id(message)):
            # A response takes a line for each block, and each repeats the usage so far.
            if response in billed:
                billed[response].usage = None
            billed[response] = message
    return entries


def decode_line(line: Json) -> SessionEntry:
    """The entry for a checked line."""
    return _dated(_read_message(line) if line["type"] in ("user", "assistant") else None, line)


def as_data(line: Json) -> SessionEntry:
    """The entry that keeps a line and is no message."""
    return _dated(None, line)


def _dated(message: Message | None, line: Json) -> SessionEntry:
    entry = message or Custom(_OTHER, line)
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        if (moment := datetime.fromisoformat(line["timestamp"])).tzinfo:
            entry.timestamp = moment.astimezone(UTC)
    return entry


def encode(entries: Iterable[SessionEntry]) -> list[dict[str, Any]]:
    """Encode `entries` as exactly the lines that `decode` was given, leaving out those that it did not make.

    Raises `InvalidValue` if one is not a `SessionEntry`, or has a field that cannot be encoded.
    """
    listed = checked(entries, SessionEntry, "entries")
    with encoding("entries"):
        return [deepcopy(line) for entry in listed if (line := line_of(entry)) is not None]


def line_id(entry: SessionEntry) -> str | None:
    """Give the `uuid` of the line that `entry` was decoded from, or None if there is none."""
    uuid = (_kept(entry) or {}).get("uuid")
    return uuid if isinstance(uuid, str) and uuid else None


def line_of(entry: SessionEntry) -> Json | None:
    """The line that an entry was decoded from, if any. It shares values with the entry."""
    kept = _kept(entry)
    return kept | {"message": _said(entry, kept["message"])} if kept and isinstance(entry, Message) else kept


def _kept(entry: SessionEntry) -> Json | None:
    kept = entry.data if isinstance(entry, Custom) and entry.name == _OTHER else None
    if isinstance(entry, Message) and isinstance(entry.extra, dict):
        kept = entry.extra.get(_FORMAT)
    return kept if isinstance(kept, dict) else None


def _said(message: Message, rest: Json) -> Json:
    written = anthropic.encode([message])
    return rest | (written[0] if written else {"role": speaker(message), "content": []})


def _read_message(line: Json) -> Message | None:
    """None for a line that a message could not give back exactly."""
    raw = line.get("message")
    if not isinstance(raw, dict) or not raw.keys() >= {"role", "content"}:
        return None
    try:
        (message,) = anthropic.decode([raw])
    except FormatError:
        return None
    rest = {key: value for key, value in raw.items() if key not in ("role", "content")}
    message.extra = (message.extra or {}) | {_FORMAT: line | {"message": rest}}
    return message if _said(message, rest) == raw | {"role": role_name(raw["role"])} else None
