"""Reading lists of sessions."""

from agentstate.backends.base import Changes, Listing
from agentstate.backends.columns import blob, micros, unblob
from agentstate.backends.postgres import rows
from agentstate.backends.postgres.schema import Connection
from agentstate.backends.postgres.settings import Settings
from agentstate.errors import AgentStateError, CorruptSession
from agentstate.records.meta import ListOptions, SessionMeta

_LISTED_AT_ONCE = 2000


async def list_sessions(settings: Settings, options: ListOptions, connection: Connection) -> Listing:
    """A page of sessions. Only the metadata filter is applied outside SQL."""
    wanted = None if options.limit is None else options.offset + options.limit
    if wanted is not None and wanted <= _LISTED_AT_ONCE and not options.metadata:
        metas, errors = await _list(settings, options, wanted, wanted, connection)
    else:
        async with connection.transaction(isolation="repeatable_read", readonly=True):
            metas, errors = await _list(settings, options, wanted, _LISTED_AT_ONCE, connection)
    return metas[options.offset : wanted], errors


async def _list(
    settings: Settings, options: ListOptions, wanted: int | None, step: int, connection: Connection
) -> Listing:
    tests: dict[str, tuple[object, ...] | None] = {
        "owner = {}": None if options.owner is None else (rows.digest(options.owner),),
        "parent = {}": None if options.parent_id is None else (rows.digest(options.parent_id),),
        "updated_at > {}": (micros(options.updated_after),) if options.updated_after else None,
        "updated_at < {}": (micros(options.updated_before),) if options.updated_before else None,
    }
    after = (micros(options.after.updated_at), blob(options.after.id)) if options.after else None
    metas: list[SessionMeta] = []
    errors: list[AgentStateError] = []
    while wanted is None or len(metas) < wanted:
        given = {
            test: values
            for test, values in (tests | {"(updated_at, id) < ({}, {})": after}).items()
            if values
        }
        values = [value for each in given.values() for value in each]
        where = " AND ".join(given).format(*(f"${n + 1}" for n in range(len(values)))) or "true"
        statement = f"""SELECT id, sequence, entry_count, updated_at, checksum, meta FROM @sessions
            WHERE {where} ORDER BY updated_at DESC, id DESC LIMIT {step}"""
        found = await connection.fetch(settings.sql(statement), *values)
        for row in found:
            try:
                if options.matches(meta := rows.meta_of(row, unblob(row["id"]), settings.location)):
                    metas.append(meta)
            except CorruptSession as error:
                errors.append(error)
        if len(found) < step:
            break
        after = found[-1]["updated_at"], found[-1]["id"]
    return metas, errors


async def flagged(settings: Settings, owner: str | None, connection: Connection) -> list[str]:
    """The ids of the sessions with an open run."""
    statement = "SELECT id FROM @sessions WHERE open_run AND ($1::bytea IS NULL OR owner = $1)"
    return [unblob(row["id"]) for row in await connection.fetch(settings.sql(statement), rows.digest(owner))]


async def changes(settings: Settings, cursor: str | None, connection: Connection) -> Changes:
    """The cursor is a snapshot, and what has changed is what it did not see. No counter is shared."""
    seen = "$1::text::pg_snapshot"
    unseen = f"changed >= pg_snapshot_xmin({seen}) AND NOT pg_visible_in_snapshot(changed, {seen})"
    statement = f"""SELECT pg_current_snapshot()::text,
        pg_snapshot_xmax(pg_current_snapshot()) >= pg_snapshot_xmax({seen}),
        ARRAY(SELECT id FROM @sessions WHERE {unseen}), ARRAY(SELECT digest FROM @deleted WHERE {unseen})"""
    ((snapshot, follows, written, deleted),) = await connection.fetch(settings.sql(statement), cursor)
    return Changes(snapshot, [*map(unblob, written)], deleted) if follows else Changes(snapshot, None)
