"""What a reader makes of a file, and what readers share to make it: saved states, and paused runs."""

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from agentstate.errors import FormatError
from agentstate.formats._content import parse
from agentstate.formats._fields import Json
from agentstate.importing.files import parse_documents
from agentstate.records.base import now_utc
from agentstate.records.entries import Message, SessionEntry
from agentstate.records.meta import SessionMeta
from agentstate.records.parts import Part, ToolCall
from agentstate.records.pause import ModelSnapshot, ToolCallRecord
from agentstate.records.runs import RunMark, StreamChunk, ToolStep
from agentstate.runs.journal import Journal

# The metadata in which an imported session says where it is from.
FILE, FORMAT, TITLE = "imported_from", "imported_format", "imported_title"
DIGEST, KEY, COUNT = "imported_digest", "imported_key", "imported_entries"

_TITLE_LENGTH = 60
_START = re.compile(r"[\s\ufeff]*(\[\s*)?(?=\{)")


class Found(NamedTuple):
    """One session of a source. `digest` is of its content, so it is the same however the file was saved.

    `meta` gives the title, times, owner, metadata and parent. With `keep_id`, its id is used as it is.
    `key` is the program's own id for the conversation, which stays the same as that grows, and `parent_key` is
    that of the conversation which started it.
    """

    format: str
    entries: list[SessionEntry]
    digest: str
    meta: SessionMeta | None = None
    keep_id: bool = False
    key: str | None = None
    parent_key: str | None = None


class Reading(NamedTuple):
    """The sessions of a file, and a note, with its line, on each thing that was left out."""

    sessions: list[Found]
    skipped: list[str]


def digest_of(value: Any) -> str:
    """A digest of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def as_title(text: str) -> str:
    """The start of a text, on one line."""
    title = " ".join(text.split(maxsplit=_TITLE_LENGTH))
    return title if len(title) <= _TITLE_LENGTH else title[: _TITLE_LENGTH - 1] + "…"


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
    documents, skipped = parse_documents(text)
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
            if _is_prompt(message):
                waiting.clear()
            waiting += [call.id for call in message.tool_calls]
            for result in message.tool_results:
                if result.call_id in waiting:
                    waiting.remove(result.call_id)
    return set(waiting)


def as_paused_run(
    entries: Iterable[SessionEntry],
    needs_approval: Collection[str] = (),
    unknown: Collection[str] = (),
    *,
    completed: Sequence[ToolCallRecord] = (),
    partial_text: str = "",
    partial_thinking: str = "",
    model: ModelSnapshot | None = None,
    workspace_dir: str | None = None,
    source: str = "Unknown",
    paused_at: datetime | None = None,
) -> list[SessionEntry]:
    """A whole log, in which all from the user's last prompt on is a run that `session.resume()` takes up.

    `needs_approval` and `unknown` hold ids of calls without a result. A call in neither counts as not
    started, so name as `unknown` each one that may have. `completed` are calls that no message holds yet.
    """
    given = list(entries)
    at = paused_at or (given[-1].timestamp if given else now_utc())
    start = next((index for index in reversed(range(len(given))) if _is_prompt(given[index])), 0)
    mark = RunMark("started", uuid.uuid4().hex, start, None, model, workspace_dir, source)
    mark.timestamp = given[start].timestamp if given else at
    log = [entry._moved(lambda position: position + (position >= start)) for entry in given]
    log.insert(start, mark)
    added = _completed(completed, len(log))
    journal = Journal(mark)
    for position, entry in enumerate([*log[start:], *added], start):
        journal.apply(replace(entry, position=position))
    for call in journal.open_calls:
        if call.call.id in unknown:
            added.append(call.step("started", key=call.key))
        elif call.call.id in needs_approval:
            added.append(call.step("requested", digest=call.digest))
    if partial_text or partial_thinking:
        added.append(StreamChunk(partial_text, partial_thinking))
    added.append(replace(mark, event="paused", reason="imported"))
    return [*log, *(replace(entry, timestamp=at) for entry in added)]


def _is_prompt(entry: SessionEntry) -> bool:
    return isinstance(entry, Message) and entry.role == "user" and not entry.tool_results


def _completed(records: Sequence[ToolCallRecord], position: int) -> list[SessionEntry]:
    """The message at `position` that makes these calls, and their results."""
    calls: list[Part] = []
    results: list[SessionEntry] = []
    for index, record in enumerate(records):
        if isinstance(arguments := parse(record.arguments), dict):
            calls.append(ToolCall(record.id, record.name, arguments))
        else:
            calls.append(ToolCall(record.id, record.name, invalid_arguments=record.arguments))
        skipped = record.outcome == "skipped"
        results += [
            ToolStep("skipped" if skipped else "finished", position, index, duration_ms=record.duration_ms),
            Message.tool(record.id, record.result, is_error=record.outcome != "success", name=record.name),
        ]
    return [Message("assistant", calls, stop_reason="tool_use"), *results] if calls else []
