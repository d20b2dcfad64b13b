"""Summing the model calls in logs, each once, however often it has been copied."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from typing import Any

import msgspec

from agentstate.backends.columns import micros
from agentstate.errors import AgentStateError, InvalidValue, SequenceConflict, StorageError
from agentstate.log import checks, pages, views
from agentstate.log.base import SessionLog
from agentstate.log.checks import OnError
from agentstate.records.entries import (
    Custom,
    Message,
    Rewind,
    SessionEntry,
    Usage,
    UsageTotals,
    response_of,
    summed,
)
from agentstate.records.meta import ListOptions, LoadedSession, LoadOptions, SessionMeta
from agentstate.records.usage import USAGE_REPORT, UsageReport

_BILLED = LoadOptions(entry_types=[Message, Rewind, f"custom:{USAGE_REPORT}"])
# Each import of these gives its messages new times.
_UNDATED = ("anthropic", "openai_chat", "openai_responses", "gemini", "bedrock", "langchain")

_TABLE = """
CREATE TABLE calls (
    key, words, session, time, revision, input, output, cache_read, cache_write, cost, requests, is_selected,
    PRIMARY KEY (key, words)
) WITHOUT ROWID
"""
_ROW = ("key", "words", "session", "time", "revision", "input", "output", "cache_read",
        "cache_write", "cost", "requests", "is_selected", "is_inherited")  # fmt: skip
# A call stays with the first session that has it. What a fork inherited is known without its words, since
# either side may have been redacted or migrated.
_ADD = """
INSERT INTO calls SELECT :key, :words, :session, :time, :revision,
    :input, :output, :cache_read, :cache_write, :cost, :requests, :is_selected
WHERE NOT (:is_inherited AND :words != '' AND EXISTS (SELECT 1 FROM calls WHERE key = :key AND session != :session))
ON CONFLICT (key, words) DO UPDATE SET
    time = min(time, :time), revision = :revision, input = :input, output = :output,
    cache_read = :cache_read, cache_write = :cache_write,
    cost = CASE WHEN :requests THEN coalesce(:cost, cost) END, requests = :requests
WHERE :revision >= revision
"""
_SELECT = """
SELECT input, output, cache_read, cache_write, cost FROM calls
WHERE is_selected AND requests AND (:since IS NULL OR time >= :since) AND (:until IS NULL OR time < :until)
"""


class _Calls:
    """The calls seen so far. They are in a temporary database, which spills to disk, so that memory is bounded.

    It holds numbers and salted digests only, since the store may be encrypted.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._salt = os.urandom(16)
        self._sessions = 0
        database.execute(_TABLE)
        database.execute("CREATE TABLE branch (message PRIMARY KEY, times) WITHOUT ROWID")
        database.execute("CREATE TABLE imported (history PRIMARY KEY, session) WITHOUT ROWID")

    async def read(self, log: SessionLog, meta: SessionMeta, *, is_selected: bool) -> None:
        """Take in a session's calls."""
        self._sessions += 1
        while True:
            try:
                return await self._read(log, meta, is_selected=is_selected)
            except SequenceConflict:
                continue  # The log was replaced meanwhile. What is read twice still counts once.

    async def _read(self, log: SessionLog, meta: SessionMeta, *, is_selected: bool) -> None:
        is_import = meta.parent_position is None and meta.metadata.get("imported_format") in _UNDATED
        history = b""
        self._database.execute("DELETE FROM branch")
        async for entry in pages.iterate(log, meta.id, _BILLED):
            if isinstance(entry, Rewind):
                self._database.execute("DELETE FROM branch")
                continue
            position, is_copy = views.position_of(entry), False
            if is_import and isinstance(entry, Message) and entry.timestamp <= meta.created_at:
                history = self._digest([history, entry.role, _words(entry), entry.usage])
                is_copy = bool(entry.usage) and self._was_imported(history)
            if row := self._row(meta, entry):
                is_inherited = position < (meta.parent_position or 0)
                values = (*row, is_selected and not is_copy, is_inherited)
                self._database.execute(_ADD, dict(zip(_ROW, values, strict=True)))

    def _occurrence(self, message: bytes) -> object:
        """Counts from the last rewind. A message that is twice in one history is two turns of the model."""
        self._database.execute(
            "INSERT INTO branch VALUES (?, 1) ON CONFLICT (message) DO UPDATE SET times = times + 1",
            [message],
        )
        return self._database.execute("SELECT times FROM branch WHERE message = ?", [message]).fetchone()

    def _was_imported(self, history: bytes) -> bool:
        """Whether an older import has the same conversation up to here, as one of a file that has grown since."""
        self._database.execute("INSERT OR IGNORE INTO imported VALUES (?, ?)", (history, self._sessions))
        (first,) = self._database.execute(
            "SELECT session FROM imported WHERE history = ?", [history]
        ).fetchone()
        return bool(first != self._sessions)

    def _row(self, meta: SessionMeta, entry: SessionEntry) -> tuple[object, ...] | None:
        key: object
        words: bytes | str = ""
        if isinstance(entry, Message):
            usage, cost = entry.usage, entry.cost
            if usage is None and cost is None:
                return None
            revision = usage.total_tokens if usage else 0
            if not (key := response_of(entry)):
                # A copy keeps its time. The words tell apart calls that a coarse clock gave the same one.
                key = micros(entry.timestamp), revision if usage else float(cost or 0)
                words = self._digest(_words(entry))
                key = key, self._occurrence(self._digest([key, words]))
        elif isinstance(entry, Custom):
            key, revision, usage, cost = msgspec.structs.astuple(entry.decode(UsageReport))
        else:
            views.readable(LoadedSession(meta, [entry]), Message)
            return None
        used = usage or Usage()
        counts = used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens
        where = self._digest(key), words, self._sessions, micros(entry.timestamp)
        # As text, since a count may be too large for a column.
        return *where, float(revision), *map(str, counts), cost, usage is not None or cost is not None

    def _digest(self, value: object) -> bytes:
        return hashlib.blake2b(ascii(value).encode(), digest_size=16, key=self._salt).digest()

    async def totals(self, since: datetime | None = None, until: datetime | None = None) -> UsageTotals:
        """The sums over the calls of the selected sessions."""
        rows = self._database.execute(
            _SELECT, {"since": since and micros(since), "until": until and micros(until)}
        )
        return await views.off_loop(
            self._database.total_changes,
            lambda: summed((Usage(*map(int, counts)), cost) for *counts, cost in rows),
        )


def _words(message: Message) -> object:
    return message.text, message.model, [call.id for call in message.tool_calls]


@contextmanager
def _counting() -> Iterator[_Calls]:
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            yield _Calls(database)
    except sqlite3.Error as error:
        raise StorageError(f"cannot use a temporary file to sum usage: {error}") from error


async def of_session(
    log: SessionLog, id: str, since: datetime | None = None, until: datetime | None = None
) -> UsageTotals:
    """The calls in one log, with those that it inherited."""
    with _counting() as calls:
        await calls.read(log, SessionMeta(id), is_selected=True)
        return await calls.totals(since, until)


async def of_store(
    log: SessionLog,
    owner: str | None,
    metadata: dict[str, Any] | None,
    since: datetime | None,
    until: datetime | None,
    on_error: OnError | None,
    on_selected: Callable[[list[str]], object] | None = None,
) -> UsageTotals:
    """See `SessionStore.usage`. `on_selected` is told which sessions pass the filters."""
    wanted = checks.list_arguments(owner=owner, metadata=metadata)
    checks.callbacks(on_error=on_error)
    checks.moment(since, "since")
    checks.moment(until, "until")
    if since and until and since > until:
        raise InvalidValue(f"since ({since}) is after until ({until})")
    metas = {meta.id: meta for meta in await log.list(on_error=on_error)}
    selected, needed = await views.off_loop(len(metas), lambda: _choose(metas, wanted))
    if on_selected:
        on_selected([id for id in metas if id in selected])
    with _counting() as calls:
        for meta in needed:
            try:
                await calls.read(log, meta, is_selected=meta.id in selected)
            except AgentStateError as error:
                checks.report([error], on_error)
        return await calls.totals(since, until)


def _choose(metas: dict[str, SessionMeta], wanted: ListOptions) -> tuple[set[str], list[SessionMeta]]:
    """The sessions that pass a filter, and those to read for them, oldest first: a fork needs its relatives."""
    selected = {id for id, meta in metas.items() if wanted.matches(_as_billed(meta, metas))}
    origins = {id: _origin(meta, metas) for id, meta in metas.items()}
    families = {origins[id] for id in selected if metas[id].parent_position is not None}
    # A deleted parent may have been a fork itself, of any older session.
    orphans = [metas[id].created_at for id in selected if origins[id] not in metas]
    newest = max(orphans, default=None)
    needed = [
        meta
        for id, meta in metas.items()
        if id in selected or origins[id] in families or (newest and meta.created_at < newest)
    ]
    return selected, sorted(needed, key=lambda m: (m.created_at, m.parent_position is not None, m.id))


def _lineage(meta: SessionMeta, metas: dict[str, SessionMeta], *, forks: bool) -> Iterable[SessionMeta]:
    """A session and its ancestors, for as long as each is a fork, or else a subagent."""
    line = {meta.id: meta}
    while (
        (meta.parent_position is not None) == forks
        and (id := meta.parent_id or "") in metas
        and id not in line
    ):
        meta = line[id] = metas[id]
    return line.values()


def _origin(meta: SessionMeta, metas: dict[str, SessionMeta]) -> str:
    """The id of the session that a line of forks began with, which may be gone."""
    *_, first = _lineage(meta, metas, forks=True)
    return first.parent_id if first.parent_id and first.parent_position is not None else first.id


def _as_billed(meta: SessionMeta, metas: dict[str, SessionMeta]) -> SessionMeta:
    """A subagent takes the owner and the metadata keys that it lacks from its parents."""
    owner, metadata = None, dict[str, Any]()
    for each in _lineage(meta, metas, forks=False):
        owner, metadata = owner or each.owner, each.metadata | metadata
    return msgspec.structs.replace(meta, owner=owner, metadata=metadata)
