"""Finds the reader of a file. Each reader takes a file only on positive evidence, and otherwise gives None."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path

from agentstate.errors import FormatError, InvalidValue
from agentstate.formats import native
from agentstate.formats.registry import FORMATS, Unrecognised
from agentstate.importing import (
    archives,
    chatgpt,
    claude_ai,
    claude_code,
    codex,
    gemini_cli,
    gestura,
    langgraph,
    openai_agents,
    sharegpt,
    starweaver,
    swe_agent,
    swink,
    vercel,
)
from agentstate.importing.databases import is_database, snapshot, table_columns
from agentstate.importing.documents import Document, parse_documents
from agentstate.importing.evidence import what_is_seen
from agentstate.importing.found import Found, Reading, digest_of
from agentstate.importing.text import MAX_FILE_BYTES, decode_text, read_text, starts_with
from agentstate.importing.transcripts import find_transcripts
from agentstate.records.base import brief
from agentstate.records.codec import encode_entry

NATIVE = "agentstate"
_PROGRAMS: dict[str, Callable[[list[Document]], Reading | None]] = {  # By the name that an error gives.
    "SWE-agent": swe_agent.read,
    "ChatGPT": chatgpt.read,
    "Claude.ai": claude_ai.read,
    "ShareGPT": sharegpt.read,
    "Vercel AI SDK": vercel.read,
}
_IN_FOLDERS = {"Codex CLI": codex.read, "Gemini CLI": gemini_cli.read}  # These also need the file's path.


_OTHERS = ("Claude Code", "the OpenAI Agents SDK", "LangGraph", "Swink", "Starweaver", "Gestura", NATIVE)


def read_source(path: Path, in_memory: bool) -> Reading:
    """The sessions of a file. Raises `FormatError` unless every one of them can be stored."""
    try:
        reading = _read_database(path, in_memory) if is_database(path) else _read_text(path)
    except RecursionError as error:
        raise FormatError("its values are nested too deeply") from error
    for number, found in enumerate(reading.sessions, 1):
        try:
            for position, entry in enumerate(found.entries, 1):
                encode_entry(entry, f"entry {position}")
        except InvalidValue as error:
            raise FormatError(f"conversation {number}: {error}") from error
    return reading


def _read_archive(path: Path) -> Reading:
    documents, cut = [], []
    for name, data in archives.members(path, MAX_FILE_BYTES):
        try:
            values, notes = parse_documents(decode_text(data))
        except FormatError as error:
            raise FormatError(f"{brief(name)}: {error}") from error
        documents += values
        cut += [f"{brief(name)}: {note}" for note in notes]
    if (reading := chatgpt.read(documents) or claude_ai.read(documents)) is None:
        raise FormatError("it is a zip archive with no conversations of ChatGPT or Claude.ai; unzip it")
    return Reading(reading.sessions, reading.skipped + cut)


def _read_text(path: Path) -> Reading:
    if starts_with(path, archives.SIGNATURE):
        return _read_archive(path)
    try:
        text = read_text(path)
    except FormatError:
        if (reading := swink.read_torn(path)) is None:
            raise
        return reading
    # These see the text before it is parsed as strict JSON. Each gives None for one that is not its own.
    for read in (_read_native, partial(swink.read, path), starweaver.read, gestura.read, claude_code.read):
        if (reading := read(text)) is not None:
            return reading
    documents, cut = parse_documents(text)
    if documents and all(openai_agents.is_run_state(document.value) for document in documents):
        return Reading([openai_agents.read_run_state(document.value) for document in documents], cut)
    readings = chain(
        (read(documents, path) for read in _IN_FOLDERS.values()),
        (read(documents) for read in _PROGRAMS.values()),
    )
    try:
        sessions, skipped = next(filter(None, readings), None) or find_transcripts(documents)
    except Unrecognised as error:
        raise FormatError(
            f"{error}. It has {what_is_seen([each.value for each in documents])}. The formats are messages as "
            f"{', '.join(FORMATS)}, and the files of {', '.join([*_IN_FOLDERS, *_PROGRAMS, *_OTHERS])}"
        ) from error
    return Reading(sessions, skipped + cut)


def _read_database(path: Path, in_memory: bool) -> Reading:
    with snapshot(path, in_memory=in_memory) as db:
        tables = table_columns(db)
        readings = [*openai_agents.read_database(db, tables), *langgraph.read_database(db, tables)]
    if not readings:
        raise FormatError(
            "it is an SQLite database, but has the tables of neither the OpenAI Agents SDK nor LangGraph; "
            "for a store of agentstate, use `agentstate copy`"
        )
    return Reading(
        [found for reading in readings for found in reading.sessions],
        [note for reading in readings for note in reading.skipped],
    )


def _read_native(text: str) -> Reading | None:
    """Sessions keep their ids."""
    if not native.is_export(text):
        return None
    found = [
        Found(NATIVE, entries, digest_of(native.header_line(meta)), meta, keep_id=True)
        for meta, entries in native.decode(text)
    ]
    return Reading(found, [])
