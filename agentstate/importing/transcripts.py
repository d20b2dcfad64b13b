"""Transcripts: the conversations that JSON values hold in a registered format."""

import re
from typing import Any

from agentstate.errors import FormatError, InvalidValue
from agentstate.formats import gemini, pydantic_ai
from agentstate.formats._fields import mappings
from agentstate.formats.registry import FORMATS, Unrecognised, decode_any, is_message
from agentstate.importing import evidence
from agentstate.importing.chats import by_chat
from agentstate.importing.documents import Document
from agentstate.importing.found import Found, Reading, digest_of
from agentstate.importing.paused import as_paused_run
from agentstate.records.base import brief
from agentstate.records.codec import encode_entry
from agentstate.records.entries import Custom, Message, SessionEntry

_HISTORY_KEYS = {  # Each with the keys that its system prompt may be under.
    "messages": ("system",),
    "input": ("instructions",),
    "contents": ("system_instruction", "systemInstruction", "config"),
}
_RESPONSE_KEYS = {"choices", "output"}


def find_transcripts(documents: list[Document]) -> Reading:
    """One conversation for each list, request or record, or else a single one with a message in each value."""
    values = [document.value for document in documents]
    if values in ([], [[]]):
        raise FormatError("it holds no messages")
    if len(chats := by_chat(values[0] if len(values) == 1 else values)) > 1:
        return _each([(rows, f"the chat {brief(id)}") for id, rows in chats.items()])
    if len(values) == 1:
        (value,) = values
        if isinstance(value, list) and _are_conversations(value):
            return _each([(each, f"item {number}") for number, each in enumerate(value, 1)])
        return _decode(value)
    if _are_conversations(values):
        return _each([(value, f"line {line}") for value, line in documents])
    try:
        return _decode(values)
    except FormatError as error:
        raise type(error)(_with_line(str(error), documents)) from error


def _each(values: list[tuple[Any, str]]) -> Reading:
    """Conversations stand alone, so a bad one is skipped, unless there is no good one."""
    whole, notes, failures = Reading([], []), dict[str, None](), []
    for value, place in values:
        try:
            reading = _decode(value)
        except FormatError as error:
            failures.append(type(error)(f"{place}: {error}"))
        else:
            whole.sessions.extend(reading.sessions)
            notes |= dict.fromkeys(reading.skipped)
    if not whole.sessions:
        raise failures[0]
    held = sum(isinstance(value, list) or bool(_history_keys(value)) for value, _ in values)
    lengths = [sum(isinstance(each, Message) for each in found.entries) for found in whole.sessions]
    evidence.check_records([value for value, _ in values], held, lengths)
    return Reading(whole.sessions, [*map(str, failures), *notes])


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


def _decode(value: Any) -> Reading:
    keys = _history_keys(value)
    if len(keys) > 1:
        raise Unrecognised(f"it has messages under {' and '.join(map(brief, keys))}, in place of one list")
    history, rest = value, {}
    if keys:
        (key,) = keys
        is_gemini = isinstance(value[key], list) and any(map(gemini.claims, mappings(value[key][:1])))
        name = "contents" if is_gemini else key if key in _HISTORY_KEYS else "messages"
        system = next((each for each in _HISTORY_KEYS[name] if each in value), _HISTORY_KEYS[name][0])
        history = {name: value[key], system: value.get(system)}
        rest = {other: item for other, item in value.items() if other not in (key, system)}
    notes = evidence.check_record(value[keys[0]], rest) if keys else []
    format, messages = decode_any(history)
    has_system = FORMATS[format].claims_block or format == "bedrock"
    if not messages:
        raise FormatError("it holds no messages")
    evidence.check_messages(messages, value[keys[0]] if keys else value)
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
    return Reading([Found(format, entries, digest_of(value))], notes)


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
