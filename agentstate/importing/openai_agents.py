"""The OpenAI Agents SDK's SQLite sessions, and its saved `RunState`."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from agentstate.errors import FormatError
from agentstate.formats import openai_responses
from agentstate.formats._fields import Json, each_of, field, moment, optional
from agentstate.importing.databases import Tables
from agentstate.importing.found import Found, Reading, digest_of
from agentstate.importing.paused import as_paused_run
from agentstate.records.base import brief
from agentstate.records.entries import Custom, SessionEntry
from agentstate.records.meta import SessionMeta

_FORMAT = "openai_agents"
_MAIN = "main"
_COLUMNS = {"id", "session_id", "message_data", "created_at"}

_Rows = dict[int, tuple[Any, Any]]  # An item and its time, by row id.


def read_database(db: sqlite3.Connection, tables: Tables) -> Iterator[Reading]:
    """A reading of each table of messages, which the SDK lets an application name."""
    for table in (name for name, columns in tables.items() if columns >= _COLUMNS):
        sessions: dict[str, _Rows] = {}
        reading = Reading([], [])
        quoted = '"' + table.replace('"', '""') + '"'
        query = f"SELECT id, session_id, CAST(message_data AS BLOB), created_at FROM {quoted} ORDER BY id"
        for row, session, data, time in db.execute(query):
            try:
                item = json.loads(data or b"")
                openai_responses.decode([item])
            except (ValueError, RecursionError) as error:
                reading.skipped.append(f"row {row} of {table}, in session {brief(session)}: {error}")
            else:
                sessions.setdefault(str(session), {})[row] = item, time
        branches = _branches(db) if "message_structure" in tables else {}
        for session, rows in sessions.items():
            reading.sessions.extend(_with_branches(session, rows, branches.get(session, {})))
        yield reading


def _branches(db: sqlite3.Connection) -> dict[str, dict[str, list[int]]]:
    branches: dict[str, dict[str, list[int]]] = {}
    query = "SELECT session_id, branch_id, message_id FROM message_structure ORDER BY sequence_number"
    for session, branch, row in db.execute(query):
        branches.setdefault(str(session), {}).setdefault(str(branch), []).append(row)
    return branches


def _with_branches(session: str, rows: _Rows, branches: dict[str, list[int]]) -> Iterator[Found]:
    # A plain `SQLiteSession` on the same file writes rows that are in no branch.
    loose = rows.keys() - {row for members in branches.values() for row in members}
    main = branches.get(_MAIN, [])
    branches = {_MAIN: sorted([*main, *loose]) if loose else main} | {
        branch: members for branch, members in branches.items() if branch != _MAIN
    }
    for branch, members in branches.items():
        kept = [rows[row] for row in members if row in rows]
        if not kept:
            continue
        entries: list[SessionEntry] = []
        for item, time in kept:
            for message in openai_responses.decode([item]):
                message.timestamp = moment(time) or message.timestamp
                entries.append(message)
        meta = (
            SessionMeta(session) if branch == _MAIN else SessionMeta(f"{session}-{branch}", parent_id=session)
        )
        meta.created_at, meta.updated_at = entries[0].timestamp, entries[-1].timestamp
        yield Found(_FORMAT, entries, digest_of([meta.id, [item for item, _ in kept]]), meta, keep_id=True)


def is_run_state(value: object) -> bool:
    """Whether this is what `RunState.to_json` gives."""
    return isinstance(value, dict) and value.keys() >= {"$schemaVersion", "original_input"}


def read_run_state(state: Json) -> Found:
    """The conversation so far, paused on the calls that wait for approval. The state is kept whole too."""
    given = field(state, "original_input", "state", str, list)
    items = [{"role": "user", "content": given}] if isinstance(given, str) else [*given]
    for item, path in each_of(state, "generated_items", "state", required=True):
        if item.get("type") != "tool_approval_item":  # It repeats its call.
            items.append(field(item, "raw_item", path, dict))
    try:
        entries: list[SessionEntry] = [Custom("imported_run_state", state), *openai_responses.decode(items)]
    except FormatError as error:
        raise FormatError(f"among the items of the RunState: {error}") from error
    if waiting := _waiting_calls(state):
        entries = as_paused_run(entries, needs_approval=waiting)
    return Found(_FORMAT, entries, digest_of(state))


def _waiting_calls(state: Json) -> list[str]:
    step = optional(state, "current_step", "state", dict) or {}
    data = optional(step, "data", "state.current_step", dict) or {}
    items = each_of(data, "interruptions", "state.current_step.data")
    calls = [field(item, "raw_item", at, dict).get("call_id") for item, at in items]
    return [call for call in calls if isinstance(call, str)]
