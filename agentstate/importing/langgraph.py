"""The files of LangGraph's `SqliteSaver`: the conversation and the state at each tip of each thread."""

import base64
import json
import math
import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple

from agentstate.errors import FormatError, Unsupported, install_hint
from agentstate.formats import langchain
from agentstate.formats._fields import moment
from agentstate.importing.databases import Tables
from agentstate.importing.found import Found, Reading, digest_of
from agentstate.importing.paused import as_paused_run
from agentstate.records.base import brief
from agentstate.records.entries import Custom, Message, SessionEntry
from agentstate.records.meta import SessionMeta

_COLUMNS = {"thread_id", "checkpoint_ns", "checkpoint_id", "parent_checkpoint_id"}
_INTERNAL = ("__", "branch:", "start:", "join:")
_DELTA_SNAPSHOT = 7
_OBJECTS = range(6)  # The extension codes whose data starts with a module, a class and its arguments.


def read_database(db: sqlite3.Connection, tables: Tables) -> Iterator[Reading]:
    """A reading of each thread. Its newest tip comes first, and is the parent of the others."""
    if not tables.get("checkpoints", set()) >= _COLUMNS:
        return
    order = "task_path, task_id, idx" if "task_path" in tables.get("writes", ()) else "task_id, idx"
    for (id,) in db.execute("SELECT DISTINCT thread_id FROM checkpoints").fetchall():
        yield _Thread(db, id, order).read()


class _Thread:
    def __init__(self, db: sqlite3.Connection, id: str, write_order: str) -> None:
        self._db, self._id, self._write_order = db, id, write_order
        self._skipped: list[str] = []
        query = "SELECT checkpoint_id, parent_checkpoint_id FROM checkpoints WHERE thread_id = ? AND checkpoint_ns = ''"
        self._parents: dict[str, str | None] = dict(db.execute(query, [id]))

    def read(self) -> Reading:
        sessions = []
        tips = sorted(self._parents.keys() - set(self._parents.values()), key=str, reverse=True)
        for tip in tips:
            name = str(self._id)
            meta = SessionMeta(name) if tip == tips[0] else SessionMeta(f"{name}-fork", parent_id=name)
            try:
                sessions.append(self._at(tip, meta))
            except FormatError as error:
                self._skip(f"checkpoint {tip}: {error}")
        query = "SELECT count(*) FROM checkpoints WHERE thread_id = ? AND checkpoint_ns != ''"
        if inner := self._db.execute(query, [self._id]).fetchone()[0]:
            self._skip(f"the {inner} checkpoints of its subgraphs were skipped")
        return Reading(sessions, self._skipped)

    def _skip(self, note: str) -> None:
        self._skipped.append(f"thread {brief(self._id)}: {note}")

    def _rows(self, columns: str, table: str, checkpoint: str, order: str = "1") -> list[Any]:
        where = "thread_id = ? AND checkpoint_ns = '' AND checkpoint_id = ?"
        query = f"SELECT {columns} FROM {table} WHERE {where} ORDER BY {order}"
        return self._db.execute(query, [self._id, checkpoint]).fetchall()

    def _checkpoint(self, id: str) -> dict[str, Any]:
        rows = self._rows("type, checkpoint", "checkpoints", id)
        checkpoint = _load(*rows[0]) if rows else None
        if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("channel_values"), dict):
            raise FormatError("it has no channel values")
        return checkpoint

    def _writes(self, id: str, channel: str) -> list[Any]:
        rows = self._rows("channel, type, value", "writes", id, self._write_order)
        return [_load(kind, data) for name, kind, data in rows if name == channel]

    def _messages(self, tip: str, channel: str) -> list[dict[str, Any]]:
        """A delta channel has a value only now and then, and is rebuilt from the writes since."""
        updates: list[Any] = []
        id: str | None = tip
        for _ in self._parents:  # Parents that form a loop end here too.
            if id is None or id not in self._parents:
                break
            updates += reversed(self._writes(id, channel))
            if channel in (values := self._checkpoint(id)["channel_values"]):
                updates.append(values[channel])
                break
            id = self._parents[id]
        messages: list[dict[str, Any]] = []
        for update in reversed(updates):
            messages = _merged(messages, update)
        return messages

    def _at(self, tip: str, meta: SessionMeta) -> Found:
        checkpoint = self._checkpoint(tip)
        values = {
            str(name): value
            for name, value in checkpoint["channel_values"].items()
            if not str(name).startswith(_INTERNAL)
        }
        lists = [
            name for name, each in values.items() if isinstance(each, list) and any(map(_is_message, each))
        ]
        channel = lists[0] if lists and "messages" not in values else "messages"
        raw = self._messages(tip, channel)
        for name in sorted(self._delta_channels(tip) - values.keys() - {channel}):
            self._skip(f"the delta channel {brief(name)} was skipped, since only its reducer can rebuild it")
        state = _plain({name: value for name, value in values.items() if name != channel})
        writes = _plain(self._writes(tip, "__interrupt__"))
        interrupts = [each for write in writes for each in (write if isinstance(write, list) else [write])]
        messages = langchain.decode(raw)
        entries: list[SessionEntry] = [*messages]
        if state or interrupts:
            entries.insert(0, Custom("imported_graph_state", {"values": state, "interrupts": interrupts}))
        if time := moment(checkpoint.get("ts")):
            meta.created_at = meta.updated_at = time
            for entry in entries:
                entry.timestamp = time
        if waiting := _waiting_calls(messages, interrupts):
            entries = as_paused_run(entries, needs_approval=waiting)
        return Found("langgraph", entries, digest_of([meta.id, raw, state, interrupts]), meta)

    def _delta_channels(self, tip: str) -> set[str]:
        ((metadata,),) = self._rows("metadata", "checkpoints", tip)
        match _load("json", metadata or b"{}"):
            case {"counters_since_delta_snapshot": dict(counters)}:
                return set(counters)
        return set()


def _waiting_calls(messages: list[Message], interrupts: list[Any]) -> list[str]:
    """The last calls of the tools that `HumanInTheLoopMiddleware` asks about. It does not give their ids."""
    asked = []
    for interrupt in interrupts:
        match interrupt:
            case {"value": {"action_requests": list(requests)}}:
                asked += [request.get("name") for request in requests if isinstance(request, dict)]
    return [call.id for message in messages[-1:] for call in message.tool_calls if call.name in asked]


# Stored values as plain JSON. No class that a value names is imported or called.


class _Stored(NamedTuple):
    """An object as it was stored: where its class is, and its fields or arguments."""

    module: str
    name: str
    fields: Any


def _load(kind: str, data: bytes) -> Any:
    """A value, with a `_Stored` for each object in it. Raises `FormatError` for pickles and ciphertext."""
    try:
        if kind == "null":
            return None
        if kind in ("bytes", "bytearray"):
            return data
        if kind == "json":
            return json.loads(data, object_hook=_constructor)
        if kind == "msgpack":
            return _unpack(data)
    except (ValueError, TypeError) as error:
        raise FormatError(f"a value is damaged: {error}") from error
    raise FormatError(f"a value is stored as {brief(kind)}, which is never loaded")


def _unpack(data: bytes) -> Any:
    try:
        import ormsgpack
    except ImportError as error:
        raise Unsupported(f"Reading LangGraph's files {install_hint('langgraph')}") from error
    # Unpacking an object's data inside the hook would nest native calls without a limit.
    return _opened(ormsgpack.unpackb(data, ext_hook=_Extension, option=ormsgpack.OPT_NON_STR_KEYS))


class _Extension(NamedTuple):
    code: int
    data: bytes


def _opened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _opened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_opened(item) for item in value]
    if not isinstance(value, _Extension):
        return value
    inner = _unpack(value.data)
    if value.code == _DELTA_SNAPSHOT:
        return inner
    if value.code in _OBJECTS:
        module, name, fields, *_ = inner
        return _Stored(str(module), str(name), fields)
    return _Stored("", "", inner)


def _constructor(value: dict[str, Any]) -> Any:
    match value:
        case {"lc": 1 | 2, "type": "constructor", "id": [*module, name]}:
            return _Stored(".".join(map(str, module)), str(name), value.get("kwargs", value.get("args")))
    return value


def _plain(value: Any) -> Any:
    """A JSON value: an object is its fields, and bytes are base64."""
    if isinstance(value, _Stored):
        return _plain(value.fields)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _is_message(value: Any) -> bool:
    """Whether this is one of LangChain's messages, or of a subclass."""
    return (
        isinstance(value, _Stored)
        and isinstance(value.fields, dict)
        and value.fields.keys() >= {"type", "content"}
    )


def _merged(messages: list[dict[str, Any]], update: Any) -> list[dict[str, Any]]:
    """Messages, as `messages_to_dict` gives them, after a write. The rules are those of `add_messages`."""
    match update:
        case _Stored(name="Overwrite", fields={"value": value}) | {"__overwrite__": value}:
            return _merged([], value)
    by_id = {each["data"].get("id") or object(): each for each in messages}
    for message in map(_message, update if isinstance(update, list) else [update]):
        id = message["data"].get("id")
        if not isinstance(id, str | None):
            raise FormatError(f"a message has the id {brief(id)}")
        if message["type"] != "remove":
            by_id[id or object()] = message
        elif id == "__remove_all__":
            by_id.clear()
        else:
            by_id.pop(id, None)
    return [*by_id.values()]


def _message(value: Any) -> dict[str, Any]:
    if _is_message(value):
        return {"type": _plain(value.fields["type"]), "data": _plain(value)}
    try:
        from langchain_core.messages import convert_to_messages, message_to_dict
    except ImportError as error:
        raise Unsupported(f"Reading LangGraph's files {install_hint('langgraph')}") from error
    try:  # A node may write a string, a role with a text, or a dict.
        return dict(message_to_dict(convert_to_messages([_plain(value)])[0]))
    except (ValueError, TypeError, LookupError, AttributeError, NotImplementedError) as error:
        raise FormatError(f"{brief(_plain(value))} is not a message") from error
