"""Transcripts: the conversations that JSON values hold in a registered format, and Claude Code's files."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

from agentstate.errors import FormatError, InvalidValue
from agentstate.formats import claude_code, pydantic_ai
from agentstate.formats.registry import FORMATS, decode_any, is_message
from agentstate.importing.files import Document, parse_documents
from agentstate.importing.found import Found, Reading, as_paused_run, digest_of
from agentstate.records.base import brief
from agentstate.records.codec import encode_entry
from agentstate.records.entries import Custom, Message, SessionEntry
from agentstate.records.meta import SessionMeta

_HISTORY_KEYS = {  # Each with the keys that its system prompt may be under.
    "messages": ("system",),
    "input": ("instructions",),
    "contents": ("system_instruction", "systemInstruction", "config"),
}
_RESPONSE_KEYS = {"choices", "output"}
_MARKS = frozenset({"parentUuid", "leafUuid", "sessionId", "isSidechain"})
_MARK = re.compile("|".join(f'"{mark}"' for mark in sorted(_MARKS)))
_TITLES = ("customTitle", "aiTitle", "summary")


def find_transcripts(documents: list[Document]) -> Reading:
    """One conversation for each list, request or record, or else a single one with a message in each value."""
    values = [document.value for document in documents]
    if values in ([], [[]]):
        raise FormatError("it holds no messages")
    if len(values) == 1:
        (value,) = values
        if isinstance(value, list) and _are_conversations(value):
            return _each((each, f"item {number}") for number, each in enumerate(value, 1))
        return Reading([_decode(value)], [])
    if _are_conversations(values):
        return _each((value, f"line {line}") for value, line in documents)
    try:
        return Reading([_decode(values)], [])
    except FormatError as error:
        raise FormatError(_with_line(str(error), documents)) from error


def _each(values: Iterable[tuple[Any, str]]) -> Reading:
    """Conversations stand alone, so a bad one is skipped, unless there is no good one."""
    reading = Reading([], [])
    for value, place in values:
        try:
            reading.sessions.append(_decode(value))
        except FormatError as error:
            reading.skipped.append(f"{place}: {error}")
    if not reading.sessions:
        raise FormatError(reading.skipped[0])
    return reading


def _with_line(problem: str, documents: list[Document]) -> str:
    """A decoder's complaint, with the line in place of the list index that means nothing in a file."""
    index = re.search(r"\bdata\[(\d+)\]", problem)
    if index is None or int(index[1]) >= len(documents):
        return problem
    return f"line {documents[int(index[1])].line}: {problem.replace(index[0], 'message', 1)}"


def _history_keys(value: Any) -> list[str]:
    """Where a request or a record keeps a conversation."""
    if not isinstance(value, dict) or is_message(value):
        return []
    if "messages" in value:
        return ["messages"]
    lists = [
        key
        for key, item in value.items()
        if key not in _RESPONSE_KEYS and isinstance(item, list) and item and is_message(item[0])
    ]
    return ["input"] if "input" in lists or ("input" in value and not lists) else lists


def _are_conversations(values: list[Any]) -> bool:
    return not any(map(is_message, values)) and any(
        isinstance(value, list) or _history_keys(value) for value in values
    )


def _decode(value: Any) -> Found:
    keys = _history_keys(value)
    if len(keys) > 1:
        raise FormatError(f"it has messages under {' and '.join(map(brief, keys))}; keep one of them")
    history, rest = value, {}
    if keys:
        (key,) = keys
        name = key if key in _HISTORY_KEYS else "messages"
        system = next((each for each in _HISTORY_KEYS[name] if each in value), _HISTORY_KEYS[name][0])
        history = {name: value[key], system: value.get(system)}
        rest = {other: item for other, item in value.items() if other not in (key, system)}
    format, messages = decode_any(history)
    has_system = FORMATS[format].claims_block or format == "bedrock"
    if not messages:
        raise FormatError("it holds no messages")
    if keys and system in value and (system == "config" or (system == "system" and not has_system)):
        rest[system] = value[system]  # Only providers have a system prompt outside their messages.
    entries: list[SessionEntry] = [*messages]
    if rest:
        entries.append(Custom("imported_request", rest))
        try:
            encode_entry(entries[-1], "the record")
        except InvalidValue as error:
            raise FormatError(str(error)) from error
    if format == "pydantic_ai" and keys == ["messages"] and "conversation_id" in value:
        entries = _conversation(value)
    return Found(format, entries, digest_of(value))


def _conversation(value: dict[str, Any]) -> list[SessionEntry]:
    """A conversation of Pydantic AI, paused if it has calls that wait for approval."""
    entries = pydantic_ai.decode_conversation(value)
    match value:
        case {"deferred_tool_requests": {"approvals": [_, *_]} as requests}:
            approvals, external = (_call_ids(requests.get(key)) for key in ("approvals", "calls"))
            return as_paused_run(entries, needs_approval=approvals, unknown=external)
    return entries


def _call_ids(calls: object) -> list[str]:
    listed = calls if isinstance(calls, list) else []
    return [str(call.get("tool_call_id")) for call in listed if isinstance(call, dict)]


def read_claude_code(text: str) -> Reading | None:
    """One session with an entry for each line. As in Claude Code itself, a damaged line is passed over."""
    if not _MARK.search(text):
        return None
    try:
        documents, skipped = parse_documents(text)
    except FormatError:
        documents, skipped = _line_by_line(text)
    if len(documents) == 1 and isinstance(documents[0].value, list):  # As `jq --slurp` saves it.
        documents = [Document(value, documents[0].line) for value in documents[0].value]
    if not any(_is_line(value) for value, _ in documents):
        return None
    lines = []
    for value, number in documents:
        try:
            (entry,) = claude_code.decode([value])
        except FormatError as error:
            skipped.append(f"line {number}: {str(error).replace('data[0]', 'the line', 1)}")
        else:
            lines.append(value)
            if value["type"] in ("user", "assistant") and not isinstance(entry, Message):
                skipped.append(f"line {number}: its message cannot be read, so it is kept as a Custom entry")
    entries = claude_code.decode(lines)
    meta = SessionMeta("", _title(lines))
    if times := [entry.timestamp for entry in entries if isinstance(entry, Message)]:
        meta.created_at, meta.updated_at = min(times), max(times)
    return Reading([Found("claude_code", entries, digest_of(lines), meta)] if lines else [], skipped)


def _is_line(value: Any) -> bool:
    if not isinstance(value, dict) or "type" not in value or value.keys() & {"role", "data"}:
        return False
    return bool(value.keys() & _MARKS)


def _line_by_line(text: str) -> tuple[list[Document], list[str]]:
    documents, skipped = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip(" \t\ufeff\x1a"):
            with contextlib.suppress(ValueError, RecursionError):
                documents.append(Document(json.loads(line), number))
                continue
            skipped.append(f"line {number}: not valid JSON, and was skipped")
    return documents, skipped


def _title(lines: list[dict[str, Any]]) -> str:
    titles = (line.get(key) for key in _TITLES for line in reversed(lines))
    return next((title for title in titles if isinstance(title, str)), "")
