"""A search from start to end: catch up, rank, and read the hits from the store itself."""

import contextlib
import weakref
from typing import NamedTuple

import anyio
import anyio.lowlevel
import anyio.to_thread

from agentstate.errors import AgentStateError, CorruptSession, SessionNotFound, StorageError, VersionError
from agentstate.records.meta import LoadedSession
from agentstate.search.catch_up import CatchUp, session_id
from agentstate.search.hits import SessionHit, snippet
from agentstate.search.index import TITLE, Filters, IndexLost, SearchIndex
from agentstate.search.options import SessionSearchOptions, filters_of, passes, session_key
from agentstate.search.query import Query, parse
from agentstate.search.ranking import Ranked, rank
from agentstate.search.texts import text_of
from agentstate.store import checks
from agentstate.store.arguments import OnProgress
from agentstate.store.log import OnError, SessionLog

_TRIES = 4
_SHORT_QUERY = 200

_Errors = dict[str, AgentStateError]
_locks = anyio.lowlevel.RunVar["weakref.WeakKeyDictionary[Searcher, anyio.Lock]"]("agentstate.search")


class _Seen(NamedTuple):
    """How things stood after catching up. `unlisted` has the errors that `list` gave, which may lack an id."""

    identity: str
    cursor: object = None
    failed: _Errors = {}
    unlisted: tuple[AgentStateError, ...] = ()


class Searcher:
    """Keeps one index in step with one store."""

    def __init__(self, index: SearchIndex) -> None:
        self.index = index
        self._seen: _Seen | None = None
        self._ids: dict[str, str] = {}  # By their keys, those of the sessions that have had hits.

    async def close(self) -> None:
        """Close the index. It stays usable."""
        await self.index.close()

    async def search(
        self,
        log: SessionLog,
        text: str,
        options: SessionSearchOptions,
        on_progress: OnProgress | None,
        on_error: OnError | None,
    ) -> list[SessionHit]:
        """The hits, best first."""
        filters = filters_of(options)
        if self._seen and isinstance(text, str) and len(text) <= _SHORT_QUERY:
            query = parse(text, all_terms=options.all_terms)
        else:  # The first query loads the stemmer.
            query = await anyio.to_thread.run_sync(lambda: parse(text, all_terms=options.all_terms))
        if not query.terms or not options.max_results or not all(filters.labels):
            return []
        for _ in range(_TRIES):
            with contextlib.suppress(IndexLost):
                async with self._lock():
                    seen = self._seen = await self._catch_up(log, on_progress)
                errors = dict(seen.failed)
                hits = await self._best(log, query, filters, options.max_results, errors)
                if seen.identity == await self.index.identity():
                    checks.report([*seen.unlisted, *errors.values()], on_error)
                    return hits
            self._seen = None
        raise StorageError("the search index was lost again each time that it was rebuilt")

    def _lock(self) -> anyio.Lock:
        """Saves the tasks of one event loop from indexing the same entries.

        Loops do not share it, since one of them may be blocked in a synchronous search that runs on another.
        """
        if (locks := _locks.get(None)) is None:
            _locks.set(locks := weakref.WeakKeyDictionary())
        return locks.setdefault(self, anyio.Lock(fast_acquire=True))

    async def _catch_up(self, log: SessionLog, on_progress: OnProgress | None) -> _Seen:
        seen = self._seen or _Seen(await self.index.identity())
        reader = f"{seen.identity} {log._content_version}"
        since = seen.cursor if self._seen else await self.index.bookmark(reader)
        cursor, changed, deleted = await log._changes(since)
        catch_up, unlisted = CatchUp(log, self.index, on_progress), list(seen.unlisted)
        lasting = all(isinstance(error, CorruptSession | VersionError) for error in unlisted)
        if changed is None or (unlisted and (changed or deleted or not lasting)):
            known, unlisted = await self.index.progress(None), []
            await catch_up.run(await log.list(on_error=unlisted.append), (), known)
            unlisted = _without(unlisted, catch_up.errors)
        elif changed or deleted or seen.failed:
            ids = {*changed, *seen.failed}
            known = await self.index.progress({*map(session_key, ids), *(each.hex() for each in deleted)})
            await catch_up.run((), ids, known)
        if (changed is None or changed or deleted) and not (catch_up.errors or unlisted):
            await self.index.keep_bookmark(reader, cursor)
        return _Seen(seen.identity, cursor, catch_up.errors, tuple(unlisted))

    async def _best(
        self, log: SessionLog, query: Query, filters: Filters, limit: int, errors: _Errors
    ) -> list[SessionHit]:
        """Looks further down the ranking for as long as hits turn out to be unreadable or gone."""
        hits: dict[tuple[str, int], SessionHit | None] = {}
        reach = limit
        while True:
            ranked = await rank(self.index, query, filters, reach)
            new = [each for each in ranked if each[:2] not in hits]
            hits |= await self._load(log, query, filters, new, errors)
            good = [hit for each in ranked if (hit := hits.get(each[:2])) and hit.session_id not in errors]
            if len(good) >= limit or len(ranked) < reach:
                return good[:limit]
            reach *= 4

    async def _load(
        self, log: SessionLog, query: Query, filters: Filters, ranked: list[Ranked], errors: _Errors
    ) -> dict[tuple[str, int], SessionHit | None]:
        """What a hit shows comes from the store, so a stale index cannot show text that is gone."""
        if unknown := {each.key for each in ranked if each.key not in self._ids}:
            self._ids |= {key: session_id(each) for key, each in (await self.index.progress(unknown)).items()}
        ranked = [each for each in ranked if each.key in self._ids and self._ids[each.key] not in errors]
        if not ranked:
            return {}
        outcomes = await log._load_places([(self._ids[each.key], each.position) for each in ranked])
        terms = frozenset(query.terms)

        def hit(place: Ranked, loaded: LoadedSession | AgentStateError) -> SessionHit | None:
            if isinstance(loaded, AgentStateError):
                if not isinstance(loaded, SessionNotFound):
                    errors[self._ids[place.key]] = loaded
                return None
            meta, entry = loaded.meta, next(iter(loaded.entries), None)
            text = text_of(entry) if entry else meta.title if place.position == TITLE else ""
            if not text or not passes(filters, meta, entry):
                return None
            position = place.position if entry else None
            return SessionHit(
                meta.id, meta.title, position, entry, place.score, *snippet(text, terms), log, meta
            )

        return await anyio.to_thread.run_sync(
            lambda: {
                (each.key, each.position): hit(each, loaded)
                for each, loaded in zip(ranked, outcomes, strict=True)
            }
        )


def _without(unlisted: list[AgentStateError], failed: _Errors) -> list[AgentStateError]:
    """The listing's errors, but for those that loading the same sessions by their ids gave too."""
    places = {getattr(error, "place", None) or str(error) for error in failed.values()}
    return [error for error in unlisted if (getattr(error, "place", None) or str(error)) not in places]
