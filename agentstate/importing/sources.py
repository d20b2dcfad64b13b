"""From a file to what it holds, whichever program wrote it."""

from pathlib import Path

from agentstate.errors import FormatError, InvalidValue
from agentstate.importing import claude_code, databases, langgraph, openai_agents, swink
from agentstate.importing.documents import parse
from agentstate.importing.found import Reading
from agentstate.importing.readers import READERS
from agentstate.importing.text import read_text
from agentstate.importing.transcripts import find_transcripts
from agentstate.records.codec import encode_entry


def read_source(path: Path) -> Reading:
    """The sessions of a file. Raises `InvalidValue` unless every one of them can be stored."""
    try:
        reading = _read_database(path) if databases.is_database(path) else _read_text(path)
    except RecursionError as error:
        raise FormatError("its values are nested too deeply") from error
    for number, found in enumerate(reading.sessions, 1):
        try:
            for position, entry in enumerate(found.entries, 1):
                encode_entry(entry, f"entry {position}")
        except InvalidValue as error:
            raise FormatError(f"conversation {number}: {error}") from error
    return reading


def _read_text(path: Path) -> Reading:
    try:
        text = read_text(path)
    except FormatError:
        if (reading := swink.read_torn(path)) is None:
            raise
        return reading
    for read in READERS:
        if (reading := read(path, text)) is not None:
            return reading
    if (reading := claude_code.read(text)) is not None:
        return reading
    documents, cut = parse(text)
    if documents and all(openai_agents.is_run_state(document.value) for document in documents):
        return Reading([openai_agents.read_run_state(document.value) for document in documents], cut)
    sessions, skipped = find_transcripts(documents)
    return Reading(sessions, skipped + cut)


def _read_database(path: Path) -> Reading:
    with databases.snapshot(path) as db:
        tables = databases.tables(db)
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
