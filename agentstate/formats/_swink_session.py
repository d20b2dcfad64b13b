"""Reads the lines of a Swink session file: its header, its batches and its damage."""

import json
import re
from typing import NamedTuple

from agentstate.errors import FormatError
from agentstate.formats import _swink_entries as records
from agentstate.formats._reading import Json, UnsupportedVersion, field, own_object
from agentstate.formats._rust_values import read_time
from agentstate.formats._swink_messages import number
from agentstate.records.entries import Label, Message, SessionEntry, State
from agentstate.records.meta import SessionMeta

_UNDECODED = re.compile("[\udc80-\udcff]")


class SessionFile(NamedTuple):
    """A session file's content, and a note, with its line, on each record that was left out."""

    meta: SessionMeta
    entries: list[SessionEntry]
    skipped: list[str]


def read(text: str) -> SessionFile:
    """What Swink would load."""
    stripped = (line.strip(" \t\r\ufeff\x1a") for line in text.split("\n"))
    lines = [(at, line) for at, line in enumerate(stripped, 1) if line]
    if not lines:
        raise FormatError("the Swink session is empty: it has no header")
    if lines[0][1].startswith("["):
        raise FormatError("this is a JSON list, and a Swink session has one record a line: try `jq -c .[]`")
    try:
        meta = _read_meta(_parse(lines[0][1]), "header")
    except FormatError as error:
        raise FormatError(f"line {lines[0][0]}: {error}") from error
    kept: list[tuple[int, SessionEntry]] = []
    batch, notes, latest = kept, dict[int, str](), meta.created_at

    def discard() -> None:
        if batch is not kept:
            notes.update({at: "its batch was never committed" for at, _ in batch})

    for at, line in lines[1:]:
        try:
            raw = _parse(line)
            if raw.get("_append") is True:
                discard()
                batch = []
            elif raw.get("_meta") is True:
                meta = _read_meta(field(raw, "data", "record", dict), "data")
                if batch is not kept:
                    kept += batch
                batch = kept
            else:
                batch.append((at, records.read(raw, latest)))
                latest = batch[-1][1].timestamp
        except FormatError as error:
            notes[at] = str(error)
    discard()
    if meta.version != 1:
        raise UnsupportedVersion(f"unsupported version {meta.version} of a Swink session: only 1 is known")
    states = [at for at, entry in kept if isinstance(entry, State) and entry.key == "default"]
    notes.update(dict.fromkeys(states[1:], "only the first state of a file counts"))
    entries = [entry for at, entry in kept if at not in notes]
    _aim_labels(entries)
    return SessionFile(meta, entries, [f"line {at}: skipped: {notes[at]}" for at in sorted(notes)])


def _parse(line: str) -> Json:
    if _UNDECODED.search(line):
        raise FormatError("the line is not valid UTF-8")
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise FormatError("the line is cut short, or is not valid JSON") from error
    return own_object(value, "record")


def _read_meta(raw: Json, path: str) -> SessionMeta:
    if "message_count" in raw and "title" not in raw:
        raise FormatError("this is Swink's earliest header, with no title, which Swink no longer reads")
    counts = {key: number(raw, key, path) for key in ("version", "sequence") if key in raw}
    return SessionMeta(
        field(raw, "id", path, str),
        field(raw, "title", path, str),
        read_time(raw, "created_at", path),
        read_time(raw, "updated_at", path),
        counts.get("version", 1),
        counts.get("sequence", 0),
    )


def _aim_labels(entries: list[SessionEntry]) -> None:
    """Swink's labels count messages, and ours name positions."""
    said = [at for at, entry in enumerate(entries) if isinstance(entry, Message) and entry.role != "system"]
    for at, entry in enumerate(entries):
        index = records.label_index(entry) if isinstance(entry, Label) else None
        if isinstance(entry, Label) and index is not None and index < len(said) and said[index] < at:
            entry.target = said[index]
