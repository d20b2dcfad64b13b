"""Which sessions have changed, by a counter that all writers share.

A write gives its session the next number, unless the session has the highest one already. So a run of appends
to one session leaves the index of numbers alone, and a reader tells those apart by the description's checksum.
"""

import sqlite3

from agentstate.backends.base import Changes

LATEST = (
    "max(coalesce((SELECT max(change) FROM sessions), 0), coalesce((SELECT max(change) FROM deleted), 0))"
)

Seen = tuple[int, int | None]
"""The cursor: the highest number, and the checksum of the session that had it."""


def since(seen: Seen | None, db: sqlite3.Connection) -> Changes:
    """What has changed, as of the caller's transaction."""
    cursor = db.execute(
        f"SELECT {LATEST}, (SELECT checksum FROM sessions WHERE change = {LATEST})"
    ).fetchone()
    if cursor == seen:
        return Changes(cursor, ())
    if seen is None or cursor[0] < seen[0]:  # The latter is a database put back from a backup.
        return Changes(cursor, None)
    written = db.execute(
        "SELECT id FROM sessions WHERE change >= ? AND (change > ? OR checksum IS NOT ?)", (seen[0], *seen)
    )
    ids = [id.decode("utf-8", "surrogatepass") for (id,) in written]
    deleted = db.execute("SELECT digest FROM deleted WHERE change > ?", seen[:1])
    return Changes(cursor, ids, [digest for (digest,) in deleted])
