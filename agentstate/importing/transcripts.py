"""The conversations that JSON values hold, in any of the providers' formats."""

import hashlib
import json
import re
from typing import Any, NamedTuple

from agentstate.errors import FormatError, InvalidValue
from agentstate.formats.detect import decode_any
from agentstate.importing.documents import Document
from agentstate.records.codec import encode_entry
from agentstate.records.entries import Custom, SessionEntry

_REQUEST_ENTRY = "imported_request"
_HISTORY_KEYS = {"messages": "system", "input": "instructions"}  # Each with the key of its system prompt.


class Transcript(NamedTuple):
    """One conversation. `digest` is of its JSON values, so it is the same however the file was saved."""

    format: str
    entries: list[SessionEntry]
    digest: str


def find_transcripts(documents: list[Document]) -> list[Transcript]:
    """One conversation for each list or request, or else a single one with a message in each value."""
    values = [document.value for document in documents]
    if values in ([], [[]]):
        raise FormatError("it holds no messages")
    if len(values) == 1:
        (value,) = values
        if isinstance(value, list) and all(map(_is_conversation, value)):
            return [_decode(each, f"item {number}: ") for number, each in enumerate(value, 1)]
        return [_decode(value, "")]
    if all(map(_is_conversation, values)):
        return [_decode(value, f"line {line}: ") for value, line in documents]
    try:
        return [_decode(values, "")]
    except FormatError as error:
        raise FormatError(_with_line(str(error), documents)) from error


def _with_line(problem: str, documents: list[Document]) -> str:
    """A decoder's complaint, with the line in place of the list index that means nothing in a file."""
    index = re.search(r"\bdata\[(\d+)\]", problem)
    if index is None:
        return problem
    return f"line {documents[int(index[1])].line}: {problem.replace(index[0], 'message', 1)}"


def _history_key(value: Any) -> str | None:
    """Where a request keeps its conversation. None for anything but a request."""
    if not isinstance(value, dict) or value.keys() & {"role", "type"}:
        return None
    return next((key for key in _HISTORY_KEYS if key in value), None)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) or _history_key(value) is not None


def _decode(value: Any, place: str) -> Transcript:
    try:
        format, messages = decode_any(value)
    except FormatError as error:
        raise FormatError(f"{place}{error}") from error
    if not messages:
        raise FormatError(f"{place}it holds no messages")
    settings = _request_settings(value)
    try:  # Now, so that a file with an entry past a limit leaves nothing in the store.
        for number, entry in enumerate([*messages, *settings], 1):
            encode_entry(entry, f"message {number}" if number <= len(messages) else "the request")
    except InvalidValue as error:
        raise FormatError(f"{place}{error}") from error
    return Transcript(format, [*messages, *settings], _digest(value))


def _request_settings(value: Any) -> list[SessionEntry]:
    """What a request holds besides messages, such as the model and the tools."""
    key = _history_key(value)
    if key is None:
        return []
    settings = {name: item for name, item in value.items() if name not in (key, _HISTORY_KEYS[key])}
    return [Custom(_REQUEST_ENTRY, settings)] if settings else []


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
