"""What the readers of saved states share: a file of JSON objects, each of which is a session or several."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from agentstate.errors import FormatError
from agentstate.formats._reading import Json
from agentstate.importing.documents import parse
from agentstate.importing.found import Reading
from agentstate.records.entries import Message, SessionEntry

_START = re.compile(r"[\s\ufeff]*(\[\s*)?(?=\{)")


def first_object(text: str, *keys: str) -> Json:
    """The object that a text or its list starts with. It is empty unless one of `keys` occurs in the text."""
    start = _START.match(text)
    if start is None or not any(f'"{key}"' in text for key in keys):
        return {}
    try:
        first: Json = json.JSONDecoder().raw_decode(text, start.end())[0]
    except (ValueError, RecursionError):
        return {}  # The general reader names the fault.
    return {} if first.keys() & {"role", "type"} else first


def read_each(text: str, read: Callable[[Json], Reading]) -> Reading:
    """The readings of the one object in a text, of each in its list, or of each of its lines."""
    documents, skipped = parse(text)
    items: list[tuple[Any, str]] = []
    for value, line in documents:
        if isinstance(value, list):
            items += [(each, f"line {line}, item {number}: ") for number, each in enumerate(value, 1)]
        else:
            items.append((value, f"line {line}: "))
    whole = Reading([], [])
    for value, place in items:
        try:
            if not isinstance(value, dict):
                raise FormatError("an object was expected")
            reading = read(value)
        except FormatError as error:
            if len(items) == 1:
                raise
            raise FormatError(f"{place}{error}") from error
        whole.sessions.extend(reading.sessions)
        whole.skipped.extend(place + note for note in reading.skipped)
    whole.skipped.extend(skipped)
    return whole


def with_system_prompt(entries: list[SessionEntry], prompt: str | None, at: datetime) -> list[SessionEntry]:
    """A log with the prompt after the system messages that it starts with, unless it is one of them."""
    head = 0
    for entry in entries:
        if not isinstance(entry, Message) or entry.role != "system":
            break
        if entry.text == prompt:
            return entries
        head += 1
    if not prompt:
        return entries
    moved = [entry._moved(lambda position: position + (position >= head)) for entry in entries]
    moved.insert(head, Message.system(prompt, timestamp=entries[0].timestamp if entries else at))
    return moved


def unanswered(entries: list[SessionEntry]) -> set[str]:
    """The ids of the calls since the user's last prompt that have no result."""
    waiting: list[str] = []
    for message in entries:
        if isinstance(message, Message):
            if message.role == "user" and not message.tool_results:
                waiting.clear()
            waiting += [call.id for call in message.tool_calls]
            for result in message.tool_results:
                if result.call_id in waiting:
                    waiting.remove(result.call_id)
    return set(waiting)
