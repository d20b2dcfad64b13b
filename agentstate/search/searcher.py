"""A search from start to end: catch up, rank, and read the hits from the store itself."""

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote, unquote

import anyio
import anyio.lowlevel
import anyio.to_thread
from msgspec.structs import replace

from agentstate.backends.base import Changes
from agentstate.backends.columns import micros
from agentstate.errors import (
    AgentStateError,
    CorruptSession,
    InvalidValue,
    SessionNotFound,
    StorageError,
    StoreBusy,
    VersionError,
)
from agentstate.log import checks, pages, views
from agentstate.log.base import Capabilities, SessionLog
from agentstate.log.checks import OnError, OnProgress
from agentstate.records.base import brief
from agentstate.records.codec import encode_entry
from agentstate.records.entries import SessionEntry
from agentstate.records.meta import LoadedSession, SessionMeta, is_memory
from agentstate.search import long_text, words
from agentstate.search.file_index import FileIndex, erase_elsewhere
from agentstate.search.hits import SessionHit, snippet
from agentstate.search.index import (
    TITLE,
    Batch,
    Document,
    EpochEnded,
    Filters,
    IndexLost,
    Progress,
    Rerank,
    SearchIndex,
    Update,
)
from agentstate.search.options import (
    SEARCHED,
    SessionSearchOptions,
    filters_of,
    labels_of,
    passes,
    session_key,
    text_of,
)
from agentstate.search.ranking import Ranked, rank
from agentstate.search.reranker import CANDIDATES, reranked
from agentstate.search.words import Query, Terms, parse

_PAGE = 1000
_WORDS_PER_COMMIT = 400_000
_MOST_SETBACKS = 10
_TRIES = 4
_SHORT_QUERY = 200
_BACKLOG_WORK = 4_000  # In distinct terms. A search starts on no more long entries once it has done so much.


def session_id(progress: Progress) -> str:
    """The id of the session that some progress is of."""
    return unquote(progress.id, errors="surrogatepass")


# The long entries that wait follow a space in `Progress.log`. So every engine stores them, and a release
# that knows nothing of them indexes the session anew.
def _log_of(progress: Progress) -> str:
    return progress.log.partition(" ")[0]


def _backlog_of(progress: Progress | None) -> list[str]:
    """The entries that are not indexed yet, each as "position:turn"."""
    return progress.log.split(" ")[1:] if progress else []


@dataclass
class _Job:
    """A session to index. `goal` is its metadata when it was first read: later writes can wait."""

    id: str
    key: str
    before: Progress | None
    goal: SessionMeta | None = None
    after: Progress | None = None
    reset: bool = False
    finished: bool = False
    page: int = _PAGE
    setbacks: int = 0


class CatchUp:
    """One pass. Sessions that cannot be read end up in `errors`, and those with long entries left in `backlog`."""

    def __init__(
        self, log: SessionLog, capabilities: Capabilities, index: SearchIndex, on_progress: OnProgress | None
    ) -> None:
        self._log, self._index, self._on_progress = log, index, on_progress
        self._loads_whole, self._version = capabilities.loads_whole, capabilities.version
        self._waiting: list[Update] = []
        self._epoch: object = None
        self._generations: dict[str, int] = {}
        self._size = self._done = self._total = 0
        self.errors: dict[str, AgentStateError] = {}
        self.backlog: set[str] = set()

    async def run(
        self, metas: Collection[SessionMeta], ids: Collection[str], known: dict[str, Progress]
    ) -> None:
        """Index what is new in `metas`, and whatever became of `ids` and the other sessions of `known`."""
        if len(metas) + len(known) > 100:
            jobs = await anyio.to_thread.run_sync(self._plan, metas, ids, known)
        else:
            jobs = self._plan(metas, ids, known)
        while jobs:
            self._epoch = await self._index._epoch()
            for job in jobs:
                await self._advance(job)
            await self._commit()
            jobs = [job for job in jobs if job.id not in self.errors and not job.finished]
            known = await self._index.progress([job.key for job in jobs]) if jobs else {}
            jobs = [job for job in jobs if self._goes_on(job, known.get(job.key))]
        if self._on_progress and self._done < self._total:
            self._on_progress(self._total, self._total)

    async def work_off(self, ids: Collection[str]) -> None:
        """Index a bounded amount of some sessions' long entries: the shortest backlog, and the newest, first."""
        known = await self._index.progress([session_key(id) for id in ids])
        self.backlog -= set(ids) - {session_id(each) for each in known.values() if _backlog_of(each)}
        self._epoch, work = await self._index._epoch(), 0
        for key, before in sorted(known.items(), key=lambda item: len(_backlog_of(item[1]))):
            id, waiting, documents = session_id(before), _backlog_of(before), list[Document]()
            while waiting and work < _BACKLOG_WORK:
                position, turn = map(int, waiting[-1].split(":"))
                (loaded,) = await pages.load_places(self._log, [(id, position)])
                if isinstance(loaded, AgentStateError):
                    if not isinstance(loaded, SessionNotFound):
                        self.errors[id] = loaded
                    break
                if not (loaded.entries and before.log.startswith(self._identity(loaded.meta))):
                    break  # It has been replaced, which the next pass sees.
                self._generations[key] = loaded.meta.generation
                documents = [each for each in documents if each.position != TITLE]
                new, cost = await anyio.to_thread.run_sync(_long_documents, loaded, turn)
                documents, work, waiting = documents + new, work + cost, waiting[:-1]
            if waiting != _backlog_of(before):
                after = replace(before, log=" ".join([_log_of(before), *waiting]))
                self._waiting.append(Update(key, before, after, False, documents))
        await self._commit()

    def _plan(
        self, metas: Collection[SessionMeta], ids: Collection[str], known: dict[str, Progress]
    ) -> list[_Job]:
        jobs = []
        metas, ids = (
            [meta for meta in metas if not is_memory(meta.id)],
            [id for id in ids if not is_memory(id)],
        )
        for meta in metas:
            old = known.get(key := session_key(meta.id))
            if _backlog_of(old):
                self.backlog.add(meta.id)
            if not (old and self._shows_changes(meta) and old.stamp == self._stamp(meta)):
                jobs.append(_Job(meta.id, key, old))
                kept = old.entries if old and old.log.startswith(self._identity(meta)) else 0
                self._total += max(meta.entry_count - kept, 0)
        others = {*ids, *map(session_id, known.values())} - {meta.id for meta in metas}
        return jobs + [_Job(id, key := session_key(id), known.get(key)) for id in others]

    def _shows_changes(self, meta: SessionMeta) -> bool:
        """Whether the metadata shows how the log has changed. If not, only the entries can."""
        return not self._loads_whole and meta.generation > 0

    def _stamp(self, meta: SessionMeta) -> str:
        # Without the owner and the count, which a migration step may change between `list` and `load`.
        created, updated = micros(meta.created_at), micros(meta.updated_at)
        return f"{meta.sequence} {meta.generation} {created} {updated} {self._version}"

    def _identity(self, meta: SessionMeta) -> str:
        return session_key(repr((micros(meta.created_at), meta.generation, meta.owner, self._version)))

    def _goes_on(self, job: _Job, now: Progress | None) -> bool:
        """Whether there is more to do, because the session is long or another process got in between."""
        goal, before = job.goal, job.before
        if _backlog_of(now):
            self.backlog.add(job.id)
        if now == job.after and (now is None or now.stamp):
            return False
        if now and goal and self._shows_changes(goal) and _log_of(now) == self._identity(goal):
            sequence = int(now.stamp.partition(" ")[0] or 0)
            if now.entries > goal.entry_count or sequence >= goal.sequence:
                return False
        job.setbacks += not (
            now
            and before
            and _log_of(now) == _log_of(before)
            and (now.entries > before.entries or len(now.log) < len(before.log))
        )
        if job.setbacks > _MOST_SETBACKS:
            self.errors[job.id] = StoreBusy(f"session {job.id!r} is replaced faster than it can be indexed")
        job.before = now
        return job.id not in self.errors

    async def _advance(self, job: _Job) -> None:
        """Queue one update: the next part of a session, or its removal."""
        job.after, job.reset = job.before, False
        try:
            documents = await self._read(job)
        except SessionNotFound:
            job.after, job.reset, documents = None, True, []
        except AgentStateError as error:
            # It stays in the index, since other processes may be able to read it.
            self.errors[job.id] = error
            return
        job.finished = job.before == job.after
        if _backlog_of(job.after):
            self.backlog.add(job.id)
        if not job.finished:
            self._waiting.append(Update(job.key, job.before, job.after, job.reset, documents))
        if self._size >= _WORDS_PER_COMMIT:
            await self._commit()

    async def _read(self, job: _Job) -> list[Document]:
        if self._loads_whole:
            return await self._read_whole(job)
        documents: list[Document] = []
        while True:
            start = job.after.entries if job.after else 0
            (meta, entries), stop = await pages.load_page(
                self._log, job.id, SEARCHED, range(start, start + job.page)
            )
            if not self._shows_changes(meta):
                return await self._read_whole(job)
            identity = self._identity(meta)
            if job.goal is None or self._identity(job.goal) != identity:
                job.goal = meta
            if job.after and (_log_of(job.after) != identity or meta.entry_count < start):
                if job.after is not job.before:
                    return documents  # Replaced while it was read. The next round starts anew.
                job.after, job.reset = None, True
                continue
            if job.after and job.after.stamp == self._stamp(meta):
                return documents
            job.page = max(min(2 * (stop - start), _PAGE), 1)
            stop = min(stop, meta.entry_count)
            stamp = self._stamp(meta) if stop == meta.entry_count else ""
            last = bool(stamp) or stop > job.goal.entry_count
            documents = [each for each in documents if each.position != TITLE]
            documents += await self._add(job, meta, entries, identity, stamp, stop)
            if last or self._size >= _WORDS_PER_COMMIT:
                return documents

    async def _read_whole(self, job: _Job) -> list[Document]:
        meta, entries = await self._log.load(job.id)
        job.after = before = job.before
        start = before.entries if before else 0
        old, new = await anyio.to_thread.run_sync(_fingerprints, entries, start)
        identity, stamp = self._identity(meta), f"0 {session_key(meta.title)}"
        if before and _log_of(before) != identity + old:
            job.after, job.reset, start = None, True, 0
        elif before and (before.stamp, before.entries) == (stamp, len(entries)):
            return []
        return await self._add(job, meta, entries[start:], identity + new, stamp, len(entries))

    async def _add(
        self, job: _Job, meta: SessionMeta, entries: list[SessionEntry], log: str, stamp: str, stop: int
    ) -> list[Document]:
        """The documents of the entries up to `stop` and of the title. The job's progress moves past them."""
        start, turns = (job.after.entries, job.after.turns) if job.after else (0, 0)
        documents, long = await anyio.to_thread.run_sync(_documents, meta, entries, turns)
        turns += len(long) + sum(each.position != TITLE for each in documents)
        log = " ".join([log, *_backlog_of(job.after), *long])
        self._generations[job.key] = meta.generation
        job.after = Progress(quote(job.id, errors="surrogatepass"), log, stamp, stop, turns)
        self._size += sum(len(each.terms.sequence) + 10 for each in documents)
        self._done += stop - start
        self._total = max(self._total, self._done + meta.entry_count - stop)
        if self._on_progress and stop > start:
            self._on_progress(self._done, self._total)
        return documents

    async def _commit(self) -> None:
        """Write what waits, but for sessions that were deleted or redacted since they were read."""
        updates, self._waiting, self._size = self._waiting, [], 0
        if self._epoch is None:  # This engine cannot refuse them, so look both before and after.
            if updates := [each for each in updates if await self._is_true(each)]:
                await self._index.update(updates)
            if gone := [each.key for each in updates if not await self._is_true(each)]:
                await self._index.erase(gone)
            return
        while updates:
            with contextlib.suppress(EpochEnded):
                await self._index.update(Batch(updates, self._epoch, self._generations))
                return
            self._epoch = await self._index._epoch()
            updates = [each for each in updates if await self._is_true(each)]

    async def _is_true(self, update: Update) -> bool:
        """Whether the store still has the log that an update was read from."""
        if not (after := update.after):
            return True
        try:
            if not self._loads_whole:
                meta = await views.load_meta(self._log, session_id(after))
                if self._shows_changes(meta):
                    return _log_of(after) == self._identity(meta)
            meta, entries = await self._log.load(session_id(after))
        except AgentStateError:
            return False
        read, _ = await anyio.to_thread.run_sync(_fingerprints, entries, after.entries)
        return (_log_of(after), after.stamp) == (self._identity(meta) + read, f"0 {session_key(meta.title)}")


def _fingerprints(entries: list[SessionEntry], count: int) -> tuple[str, str]:
    """Digests of the first `count` entries, and of all."""
    digest, first = hashlib.blake2b(digest_size=16), ""
    for index, entry in enumerate(entries):
        if index == count:
            first = digest.hexdigest()
        digest.update(encode_entry(entry, f"entries[{index}]"))
    return first or digest.hexdigest(), digest.hexdigest()


def _documents(meta: SessionMeta, entries: list[SessionEntry], turn: int) -> tuple[list[Document], list[str]]:
    """The documents of the ordinary entries and the title, and the backlog of the other entries."""
    documents, backlog = [], []
    for entry in entries:
        if (text := long_text.ordinary(text_of(entry))) is None:
            backlog.append(f"{views.position_of(entry)}:{turn}")
        elif (terms := words.terms(text)).sequence:
            documents.append(_document(meta, entry, turn, terms))
        else:
            continue
        turn += 1
    return documents + _title(meta), backlog


def _long_documents(loaded: LoadedSession, turn: int) -> tuple[list[Document], int]:
    """The documents of one long entry and of the title, which every update replaces, and the work they take."""
    meta, (entry,) = loaded
    terms = long_text.terms(text := text_of(entry))
    work = len({*terms.sequence, *terms.extras}) + len(terms.sequence) // 10 + len(text) // 2500 + 100
    return ([_document(meta, entry, turn, terms)] if any(terms) else []) + _title(meta), work


def _document(meta: SessionMeta, entry: SessionEntry, turn: int, terms: Terms) -> Document:
    return Document(views.position_of(entry), turn, micros(entry.timestamp), labels_of(meta, entry), terms)


def _title(meta: SessionMeta) -> list[Document]:
    terms = words.terms(meta.title[: long_text.SHORT])
    return (
        [Document(TITLE, TITLE, micros(meta.created_at), labels_of(meta, None), terms)]
        if terms.sequence
        else []
    )


_Errors = dict[str, AgentStateError]
_locks = anyio.lowlevel.RunVar["weakref.WeakKeyDictionary[Searcher, anyio.Lock]"]("agentstate.search")


class _Seen(NamedTuple):
    """How things stood after catching up. `unlisted` has the errors that `list` gave, which may lack an id."""

    identity: str
    cursor: object = None
    failed: _Errors = {}
    unlisted: tuple[AgentStateError, ...] = ()
    backlog: frozenset[str] = frozenset()


class Searcher:
    """Keeps one index in step with one store."""

    def __init__(self, index: SearchIndex) -> None:
        if not isinstance(index, SearchIndex):
            raise InvalidValue(f"index must be a SearchIndex, such as TantivyIndex(), not {brief(index)}")
        self.index = index
        self._seen: _Seen | None = None
        self._attaching, self._is_attached = threading.Lock(), False
        self._folder: str | None = None
        self._ids: dict[str, str] = {}  # By their keys, those of the sessions that have had hits.
        self._backlog_rounds = 0

    def attach(self, folder: str | None, is_encrypted: bool) -> None:
        """Tell the index, once, where the store lets it keep files: nowhere, if that is encrypted."""
        with self._attaching:
            if not self._is_attached:
                self.index.attach(None if is_encrypted else folder)
                if is_encrypted and isinstance(self.index, FileIndex):
                    self.index._root = None  # Not in a path of its own either.
                self._folder, self._is_attached = folder, True

    async def erase(self, ids: Collection[str]) -> None:
        """Leave no word of some sessions in this index, or in another engine's in the store's folder."""
        await self.index.erase(keys := [session_key(id) for id in ids])
        if self._folder:
            own = self.index._engine_in(self._folder) if isinstance(self.index, FileIndex) else None
            await erase_elsewhere(self._folder, own, keys)

    async def search(
        self,
        log: SessionLog,
        text: str,
        options: SessionSearchOptions,
        on_progress: OnProgress | None,
        on_error: OnError | None,
        rerank: Rerank | None,
    ) -> list[SessionHit]:
        """The hits, best first."""
        filters = filters_of(options)
        if self._seen and isinstance(text, str) and len(text) <= _SHORT_QUERY:
            query = parse(text, all_terms=options.all_terms)
        else:  # The first query loads the stemmer.
            query = await anyio.to_thread.run_sync(lambda: parse(text, all_terms=options.all_terms))
        if not query.terms or not options.max_results or not all(filters.labels):
            return []
        limit = options.max_results if rerank is None else max(options.max_results, CANDIDATES)
        for _ in range(_TRIES):
            with contextlib.suppress(IndexLost):
                rounds = self._backlog_rounds
                async with self._lock():
                    seen = self._seen = await self._catch_up(log, on_progress)
                    if rounds == self._backlog_rounds:  # Searches that arrive together share one round.
                        seen = await self._work_off(log, seen, options.session_ids)
                if seen.backlog and len(only := set(options.session_ids or ())) == 1:
                    seen = await self._finish(log, seen, *only)
                errors = dict(seen.failed)
                hits = await self._best(log, query, filters, limit, errors)
                if seen.identity == await self.index.identity():
                    checks.report([*seen.unlisted, *errors.values()], on_error)
                    if rerank is not None:
                        hits = await reranked(rerank, text, query.terms, hits)
                    return hits[: options.max_results]
            self._seen = None
        raise StorageError("the search index was lost again each time that it was rebuilt")

    async def _work_off(self, log: SessionLog, seen: _Seen, among: Collection[str] | None) -> _Seen:
        """One round of indexing long entries. Needs the lock."""
        if not (
            ids := (seen.backlog if among is None else seen.backlog.intersection(among)).difference(
                seen.failed
            )
        ):
            return seen
        catch_up = CatchUp(log, await log.capabilities(), self.index, None)
        catch_up.backlog.update(seen.backlog)
        await catch_up.work_off(ids)
        self._backlog_rounds += 1
        self._seen = seen._replace(failed=seen.failed | catch_up.errors, backlog=frozenset(catch_up.backlog))
        return self._seen

    async def _finish(self, log: SessionLog, seen: _Seen, id: str) -> _Seen:
        """Index a session's long entries, for as long as they get fewer. Other searches go between rounds."""
        key, before = session_key(id), None
        while left := len(_backlog_of((await self.index.progress([key])).get(key))):
            async with self._lock():
                if (before and left >= before) or not self._seen or self._seen.identity != seen.identity:
                    break
                seen, before = await self._work_off(log, self._seen, [id]), left
        return seen

    def _lock(self) -> anyio.Lock:
        """Saves the tasks of one event loop from indexing the same entries.

        Loops do not share it, since one of them may be blocked in a synchronous search that runs on another.
        """
        if (locks := _locks.get(None)) is None:
            _locks.set(locks := weakref.WeakKeyDictionary())
        return locks.setdefault(self, anyio.Lock(fast_acquire=True))

    async def _catch_up(self, log: SessionLog, on_progress: OnProgress | None) -> _Seen:
        seen = self._seen or _Seen(await self.index.identity())
        capabilities = await log.capabilities()
        reader = f"{seen.identity} {capabilities.version}"
        since = seen.cursor if self._seen else await self.index.bookmark(reader)
        cursor, changed, deleted = (
            await capabilities.changes(since) if capabilities.changes else Changes(None, None)
        )
        catch_up, unlisted = CatchUp(log, capabilities, self.index, on_progress), list(seen.unlisted)
        lasting = all(isinstance(error, CorruptSession | VersionError) for error in unlisted)
        if changed is None or (unlisted and (changed or deleted or not lasting)):
            known, unlisted = await self.index.progress(None), []
            await catch_up.run(await log.list(on_error=unlisted.append), (), known)
            unlisted = _without(unlisted, catch_up.errors)
        elif changed or deleted or seen.failed:
            ids = {*changed, *seen.failed}
            known = await self.index.progress({*map(session_key, ids), *(each.hex() for each in deleted)})
            await catch_up.run((), ids, known)
        backlog = seen.backlog | catch_up.backlog
        if (changed is None or changed or deleted) and not (catch_up.errors or unlisted or backlog):
            await self.index.keep_bookmark(reader, cursor)
        return _Seen(seen.identity, cursor, catch_up.errors, tuple(unlisted), backlog)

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
        outcomes = await pages.load_places(log, [(self._ids[each.key], each.position) for each in ranked])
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
            shown = snippet(
                long_text.for_snippet(text, query.terms) if entry else text[: long_text.SHORT], terms
            )
            return SessionHit(meta.id, meta.title, position, entry, place.score, *shown, log, meta)

        hits = await anyio.to_thread.run_sync(lambda: [*map(hit, ranked, outcomes)])
        return dict(zip((each[:2] for each in ranked), hits, strict=True))


def _without(unlisted: list[AgentStateError], failed: _Errors) -> list[AgentStateError]:
    """The listing's errors, but for those that loading the same sessions by their ids gave too."""
    places = {getattr(error, "place", None) or str(error) for error in failed.values()}
    return [error for error in unlisted if (getattr(error, "place", None) or str(error)) not in places]
