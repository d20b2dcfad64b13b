"""What the readers of chat applications share: a file of many conversations, and messages built part by part."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from agentstate.errors import FormatError
from agentstate.formats._content import dump, parse
from agentstate.formats._fields import Json, moment, refusal
from agentstate.importing.documents import Document
from agentstate.importing.found import Found, Reading, digest_of
from agentstate.records.base import brief, counted
from agentstate.records.entries import Custom, Message, Rewind, Role, SessionEntry
from agentstate.records.meta import SessionMeta
from agentstate.records.parts import Part, Text, ToolCall, ToolResult, join_text

_CHAT_ID = re.compile(r"(chat|conversation|session|thread)_?id", re.IGNORECASE)
_LATEST_SECOND = 1e11  # A larger number is in milliseconds.


def listed(documents: list[Document]) -> list[Any]:
    """The items of a file's lists, also of one under "conversations", and its other values as they are."""
    items: list[Any] = []
    for value, _ in documents:
        match value:
            case [*each] | {"conversations": [{"mapping": _} | {"chat_messages": _}, *_] as each}:
                items += each
            case _:
                items.append(value)
    return items


def by_chat(rows: Any) -> dict[str, list[Any]]:
    """The messages of each chat, if these are the rows of a table that names them."""
    chats: dict[str, list[Any]] = defaultdict(list)
    if isinstance(rows, list) and rows and isinstance(rows[0], dict) and "role" in rows[0]:
        key = next((key for key in rows[0] if _CHAT_ID.fullmatch(key)), None)
        id = ""
        for row in rows if key else ():
            if isinstance(row, dict) and row.get(key) is not None:
                id = str(row[key])
            chats[id].append(row)  # One that names none goes with the row before.
    return chats


def read_all(records: Iterable[Any], read: Callable[[Json, list[str]], Found]) -> Reading:
    """A session for each record. `read` adds to its list a name for each thing that it leaves out.

    Conversations stand alone, so a bad one is skipped, unless there is no good one.
    """
    sessions, notes, left_out, empty = [], [], Counter[str](), 0
    for number, record in enumerate(records, 1):
        unread: list[str] = []
        try:
            if not isinstance(record, dict):
                raise refusal("it", "an object", record)
            found = read(record, unread)
        except FormatError as error:
            notes.append(f"conversation {number}: {error}")
            continue
        left_out.update(unread)
        if any(isinstance(entry, Message) and entry.role != "system" for entry in found.entries):
            sessions.append(found)
        else:
            empty += 1
    if notes and not sessions:
        raise FormatError(notes[0])
    notes += [f"left out {what} ({counted(times, 'time')})" for what, times in left_out.items()]
    if empty:
        notes.append(f"skipped {counted(empty, 'empty conversation')}")
    return Reading(sessions, notes)


def conversation(
    format: str, entries: list[SessionEntry], id: object, title: object, created: object, updated: object
) -> Found:
    """A session that is known by what was said, since each export adds and changes fields around that."""
    key = id if isinstance(id, str) and id else None
    meta = SessionMeta("", title.strip() if isinstance(title, str) else "")
    if times := [entry.timestamp for entry in entries]:
        meta.created_at = time_of(created) or min(times)
        meta.updated_at = max(time_of(updated) or max(times), meta.created_at)
    return Found(format, entries, digest_of([key, *map(_said, entries)]), meta, key=key)


def _said(entry: SessionEntry) -> Any:
    if isinstance(entry, Message):
        return entry.role, msgspec.to_builtins(entry.content)
    return entry.to if isinstance(entry, Rewind) else isinstance(entry, Custom) and entry.data


def time_of(value: object) -> datetime | None:
    """A time in ISO 8601, or in seconds or milliseconds since 1970. None if it is no time."""
    try:
        number = float(str(value))
        return datetime.fromtimestamp(number / 1000 if number > _LATEST_SECOND else number, UTC)
    except (ValueError, OverflowError, OSError):
        return moment(value)


def as_text(value: object) -> str:
    """Text as it is, nothing for null, and any other value as JSON."""
    return value if isinstance(value, str) else "" if value is None else dump(value)


def unread_part(kind: object) -> str:
    """How a note names a part that cannot be read."""
    return f"unreadable content of the type {brief(kind)}"


class Turns:
    """Builds messages from parts in the order in which they were said, with each result after its call.

    Attributes:
        time: The time of the messages that start from now on.
        model: The model that speaks from now on.
        waiting: The calls of the model's last message that have no result yet.
    """

    def __init__(self, seed: str, time: datetime, before: Message | None = None) -> None:
        """Calls without an id get one that is made of `seed`. `before` is the message that these follow."""
        self.time = time
        self.model: str | None = None
        self.waiting = {call.id: call for call in before.tool_calls} if before else {}
        self._seed, self._calls = seed, 0
        self._messages: list[tuple[Message, list[Part]]] = []
        self._is_open = False

    @property
    def role(self) -> Role | None:
        """Who spoke last."""
        return self._messages[-1][0].role if self._messages else None

    def end_message(self) -> None:
        """Have the next part start a message, even if the same role says it."""
        self._is_open = False

    def say(self, role: Role, *parts: Part) -> None:
        """Add parts to the message at hand if it has this role, or else to a new one. Blank text is dropped."""
        for part in parts:
            if isinstance(part, Text) and not part.text.strip():
                continue
            if not (self._is_open and self.role == role):
                self._messages.append((Message(role, timestamp=self.time), []))
                if role in ("user", "assistant"):
                    self.waiting = {}
            message, content = self._messages[-1]
            content.append(part)
            self._is_open = role != "tool"
            if role == "assistant":
                message.model = self.model or message.model

    def call(self, id: object, name: str, arguments: object) -> str:
        """Add a call, whose arguments may be JSON text, and give its id."""
        self._calls += 1
        call = ToolCall(as_text(id) or f"call_{digest_of(self._seed)[:12]}_{self._calls}", name)
        if isinstance(parsed := parse(arguments) if isinstance(arguments, str) else arguments, dict):
            call.arguments = parsed
        elif arguments not in (None, ""):
            call.invalid_arguments = as_text(arguments)
        self.say("assistant", call)
        self.waiting[call.id] = call
        return call.id

    def result(self, id: object, name: str | None, parts: list[Part], *, is_error: bool = False) -> None:
        """Add a result. Without an id it answers the first call that waits, and a call is made up if none does."""
        call_id = as_text(id) or next(iter(self.waiting), "")
        if not call_id:
            call_id = self.call(None, name or "tool", None)
        call = self.waiting.pop(call_id, None)
        kept = [part for part in parts if not isinstance(part, Text) or part.text.strip()]
        content = join_text(kept) if all(isinstance(part, Text) for part in kept) else kept
        self.say("tool", ToolResult(call_id, content, is_error, call.name if call else name))

    def answer_rest(self) -> None:
        """Give an empty result to the calls that wait, where the source does not keep every result."""
        for id in list(self.waiting):
            self.result(id, None, [])

    def messages(self) -> list[Message]:
        """All that was said."""
        for message, parts in self._messages:
            message.content = parts[0].text if len(parts) == 1 and isinstance(parts[0], Text) else parts
        return [message for message, _ in self._messages]
