"""Reads as SQL, each inside a transaction that the caller opened."""

import itertools
import sqlite3
from collections.abc import Iterator
from typing import Any

from agentstate.backends.base import Listing, Selection, Sink
from agentstate.backends.columns import blob, micros, unblob
from agentstate.backends.sqlite.entries import Entries
from agentstate.backends.sqlite.rows import description, find
from agentstate.errors import AgentStateError, CorruptSession, SessionNotFound
from agentstate.records.meta import ListOptions, SessionMeta


class Queries:
    """`location` names the database in errors."""

    def __init__(self, location: str) -> None:
        self._location = location

    def flagged(self, owner: str | None, db: sqlite3.Connection) -> "list[str]":
        """The ids of the sessions with an open run."""
        rows = db.execute(
            "SELECT id FROM open_runs CROSS JOIN sessions ON key = session WHERE :owner IS NULL OR owner = :owner",
            {"owner": blob(owner)},
        )
        return [unblob(id) for (id,) in rows]

    def read(self, id: str, selection: Selection, sink: Sink, db: sqlite3.Connection) -> SessionMeta:
        """Feed the selected rows to a sink."""
        key, meta = find(db, self._location, id)
        if key is None or meta is None:
            raise SessionNotFound(id)
        if selection.on_keys:
            digests = db.execute("SELECT digest FROM idempotency_keys WHERE session = ?", (key,))
            selection.on_keys(digest for (digest,) in digests)
        if span := selection.span(meta.entry_count):
            Entries(db, self._location, id, key, selection.tracks).read(span, selection.last, sink)
        return meta

    def list(self, options: ListOptions, db: sqlite3.Connection) -> Listing:
        """A page of sessions. Only the metadata filter is applied outside SQL."""
        after = options.after
        tests: dict[str, Any] = {
            "owner = ?": None if options.owner is None else (blob(options.owner),),
            "parent_id = ?": None if options.parent_id is None else (blob(options.parent_id),),
            "updated_at > ?": options.updated_after and (micros(options.updated_after),),
            "updated_at < ?": options.updated_before and (micros(options.updated_before),),
            "(updated_at, id) < (?, ?)": after and (micros(after.updated_at), blob(after.id)),
        }
        given = {test: values for test, values in tests.items() if values}
        select = f"SELECT updated_at, id, key, checksum, meta FROM sessions WHERE {' AND '.join(given) or 1}"
        rows = db.execute(
            f"{select} AND hot = 0 UNION ALL {select} AND hot = 1 ORDER BY updated_at DESC, id DESC",
            [value for values in given.values() for value in values] * 2,
        )
        errors: list[AgentStateError] = []

        def readable() -> Iterator[SessionMeta]:
            for _, id, *row in rows:
                try:
                    yield description(self._location, unblob(id), *row)
                except CorruptSession as error:
                    errors.append(error)

        found = itertools.islice(filter(options.matches, readable()), options.offset, None)
        return [*itertools.islice(found, options.limit)], errors
