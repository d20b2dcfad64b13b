"""The threads of a `SqliteSaver`'s file, copied without importing or calling anything that the file names."""

import contextlib
import functools
import json
import sqlite3
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ormsgpack
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.jsonplus import EXT_DELTA_SNAPSHOT, EXT_PYDANTIC_V2, JsonPlusSerializer
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.types import Interrupt, Send

from agentstate import AgentStateError, FormatError, SessionStore
from agentstate.importing import ImportedSession, ImportResult
from agentstate.importing.databases import is_database, snapshot, table_columns
from agentstate.importing.folders import path_problem
from agentstate.integrations.langgraph._copying import Original
from agentstate.integrations.langgraph._saver import AgentStateSaver
from agentstate.integrations.langgraph._thread import Key, config_of
from agentstate.integrations.langgraph._values import CLASSES
from agentstate.records.base import brief

_MESSAGES: dict[str, Any] = {each.__name__: each for each in CLASSES.values()} | {
    "RemoveMessage": RemoveMessage
}
_MAX_NESTING = 4  # Each level nests native calls.


def _inert(code: int, data: bytes, depth: int = 0) -> Any:
    """One of a fixed few of LangGraph's own types, or else the bytes, which the serializer writes back unchanged."""
    if depth < _MAX_NESTING:
        hook = functools.partial(_inert, depth=depth + 1)
        with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError):
            match ormsgpack.unpackb(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS):
                case value if code == EXT_DELTA_SNAPSHOT:
                    return _DeltaSnapshot(value)
                case ["langgraph.types", "Send", [node, arg] | [node, arg, None]]:
                    return Send(node, arg)
                case ["langgraph.types", "Interrupt", {"value": _, "id": _} as fields]:
                    return Interrupt(**fields)
                case [module, name, fields, _] if (
                    code == EXT_PYDANTIC_V2 and _MESSAGES[name].__module__ == module
                ):
                    return _MESSAGES[name](**fields)
    return ormsgpack.Ext(code, data)


# The copy reads back some of what it has packed, so it too must go through this serializer.
_SERDE = JsonPlusSerializer(__unpack_ext_hook__=_inert)


def _load(kind: str, data: bytes) -> Any:
    if kind not in ("msgpack", "null", "bytes", "bytearray"):
        raise FormatError(
            f"a value is stored as {brief(kind)}, which only `saver.copy_from(old_saver)` loads"
        )
    return _SERDE.loads_typed((kind, data))


@dataclass
class _File:
    db: sqlite3.Connection
    path_column: str

    def threads(self) -> dict[Any, set[Key]]:
        found = defaultdict(set)
        for id, *key in self.db.execute("SELECT thread_id, checkpoint_ns, checkpoint_id FROM checkpoints"):
            found[id].add((str(key[0]), str(key[1])))
        return found

    async def read(self, id: str, key: Key) -> Original:
        where, place = "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?", [id, *key]
        query = f"SELECT parent_checkpoint_id, type, checkpoint, metadata FROM checkpoints {where}"
        parent, kind, data, metadata = self.db.execute(query, place).fetchone()
        query = (
            f"SELECT {self.path_column}, task_id, channel, type, value FROM writes {where} ORDER BY 1, 2, idx"
        )
        rows = self.db.execute(query, place).fetchall()
        saved = CheckpointTuple(
            config_of(id, *key),
            _load(kind, data),
            json.loads(metadata or "{}"),
            config_of(id, key[0], parent) if parent else None,
            [(task, channel, _load(*value)) for _, task, channel, *value in rows],
        )
        return saved, {task: path for path, task, *_ in rows}


async def import_threads(store: SessionStore, file: str) -> ImportResult:
    """Copy each thread of the file, as `copy_from` does. One that fails is named in `error`, and stops no other."""
    if problem := path_problem(file):
        return ImportResult([], [], file, problem)
    saver, sessions, errors = AgentStateSaver(store, serde=_SERDE), [], []
    try:
        if not is_database(Path(file)):
            raise FormatError("--threads takes the SQLite file of LangGraph's SqliteSaver, and this is none")
        with snapshot(Path(file), in_memory=(await store.capabilities()).is_encrypted) as db:
            tables = table_columns(db)
            if "checkpoint_ns" not in tables.get("checkpoints", ()) or "writes" not in tables:
                raise FormatError("it does not have the tables of LangGraph's SqliteSaver")
            source = _File(db, "task_path" if "task_path" in tables["writes"] else "''")
            for id, keys in source.threads().items():
                try:
                    changed = await saver._copy_one(str(id), keys, functools.partial(source.read, id))
                    count = len(await store.session(str(id)).messages())
                    sessions.append(ImportedSession(str(id), "langgraph", count, changed))
                except AgentStateError as error:
                    errors.append(f"thread {brief(id)}: {error}")
                except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
                    errors.append(f"thread {brief(id)}: a checkpoint is damaged: {error!r}")
    except AgentStateError as error:
        errors.append(str(error))
    return ImportResult(sessions, [], file, "; ".join(errors) or None)
