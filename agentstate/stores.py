"""`SessionStore`: the five operations of a store, and all that is built on them."""

import builtins
import dataclasses
import functools
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Self, get_args

from anyio import CancelScope, to_thread
from msgspec import UNSET, UnsetType

from agentstate import _tracing
from agentstate.context.agent_tool import AgentTool
from agentstate.errors import InvalidValue, SequenceConflict, Unsupported
from agentstate.log import checks, views
from agentstate.log.base import REDACTING, Capabilities
from agentstate.log.blocking import BlockingLog
from agentstate.log.builtin import BackendLog
from agentstate.log.checks import OnError, OnProgress
from agentstate.log.kept import KEPT
from agentstate.log.redactor import Redactor
from agentstate.maintenance import copy, erase, redact, repair
from agentstate.maintenance.copy import CopyResult
from agentstate.maintenance.erase import PruneResult
from agentstate.maintenance.repair import SalvagedSession
from agentstate.records.base import brief
from agentstate.records.damage import DamageReport, VerifyResult
from agentstate.records.entries import SessionEntry, UsageTotals
from agentstate.records.meta import LoadedSession, LoadOptions, SessionMeta, is_memory
from agentstate.records.pause import PendingToolCall, RunStatus, RunSummary
from agentstate.runs import status as run_status
from agentstate.runs.run import Run
from agentstate.session import Session

# Memory, search and workers are imported where they are first needed, so that a program starts quickly.
if TYPE_CHECKING:
    from agentstate.memory.memory import Memory
    from agentstate.memory.vectors import Embed
    from agentstate.search.hits import SessionHit
    from agentstate.search.index import Rerank, SearchIndex
    from agentstate.search.options import SessionSearchOptions
    from agentstate.search.searcher import Searcher


def _followed_by(method: Callable[..., Any], after: Callable[[Any, str], Awaitable[None]]) -> object:
    @functools.wraps(method)
    async def both(self: object, *args: Any, **kwargs: Any) -> Any:
        result = await method(self, *args, **kwargs)
        await after(self, args[0] if args else kwargs.get("id") or next(iter(kwargs.values())))
        return result

    vars(both)["scrubs"] = True
    return both


def _without_memories(method: Callable[..., Any]) -> object:
    """A `list` whose pages neither show nor count the sessions that hold memories."""

    @functools.wraps(method)
    async def listed(self: object, *args: Any, **options: Any) -> Any:
        page = await method(self, *args, **options)
        offset, limit = options.get("offset") or 0, options.get("limit")
        if options.get("parent_id") is not None or not (offset or any(is_memory(meta.id) for meta in page)):
            return page
        size = end = None if limit is None else offset + limit
        metas = page
        while True:
            if offset or size != limit:
                metas = await method(self, *args, **options | {"offset": 0, "limit": size})
            shown = [meta for meta in metas if not is_memory(meta.id)]
            if len(shown) == len(metas):
                return page
            if size is None or len(metas) != size or len(shown) >= (end or 0):
                return shown[offset:end]
            size *= 2

    vars(listed)["hides_memories"] = True
    return listed


class SessionStore(ABC):
    """Keeps sessions. A subclass supplies `save`, `append`, `load`, `list` and `delete`, and gets the rest.

    Besides the errors that it names, any call may raise `InvalidValue` for a bad argument, `StorageError` if
    the storage fails, `CorruptSession` for damage, and `VersionError` for data of a version that it cannot read.
    """

    _searcher: "Searcher | None" = None
    _location: str | None = None  # What `--store` takes for it, if that is known and holds no password.
    # For spans, so never a URL, which may hold a password.
    _database: tuple[str, str | None] = ("custom", None)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Have `delete`, and `save` during a redaction, scrub too, and `list` hide memories.

        A backend's author need not think of either.
        """
        super().__init_subclass__(**kwargs)
        for name, after in (("delete", SessionStore._after_delete), ("save", SessionStore._after_save)):
            method = getattr(cls, name)
            if method is not getattr(SessionStore, name) and not hasattr(method, "scrubs"):
                setattr(cls, name, _followed_by(method, after))
        is_ours = getattr(cls.list, "__module__", None) == __name__
        if not (is_ours or hasattr(cls.list, "hides_memories")):
            setattr(cls, "list", _without_memories(cls.list))  # noqa: B010 (mypy refuses an assignment)

    async def _after_delete(self, id: str) -> None:
        # Where there are rows, a built-in store has just scrubbed them.
        await (self._clear_index if (await self.capabilities()).rows else self._scrub)([id], False)
        await erase.cancel_subagents(self, id)

    async def _after_save(self, id: str) -> None:
        if REDACTING.get():
            await self._scrub([id], False)

    @abstractmethod
    async def save(self, id: str, meta: SessionMeta, entries: Iterable[SessionEntry]) -> SessionMeta:
        """Create a session, or replace its metadata and its whole log, atomically. Returns the new metadata.

        Args:
            id: The session's id, any string of 1 to 512 characters.
            meta: Its `sequence` must be the stored one, or 0 for a session that does not exist. An id that the
                store has never held takes any sequence and keeps `updated_at`, so what one store loads
                another can save.
            entries: The whole log.

        Raises:
            SequenceConflict: `meta.sequence` is stale.
        """

    @abstractmethod
    async def append(
        self,
        id: str,
        entries: Iterable[SessionEntry],
        expected_sequence: int | None = None,
        idempotency_key: str | None = None,
    ) -> SessionMeta:
        """Add entries as one atomic, durable batch, and return the session's new metadata.

        Args:
            id: The session, which the first write creates.
            entries: The batch.
            expected_sequence: Write only if the session is at this sequence; 0 expects no session.
            idempotency_key: Write nothing if the session has seen this key before.

        Raises:
            SequenceConflict: `expected_sequence` is stale.
        """

    @abstractmethod
    async def load(self, id: str, options: LoadOptions | None = None) -> LoadedSession:
        """A session's metadata and entries, oldest first, as of one moment.

        Args:
            id: The session.
            options: Which entries. By default, all.

        Raises:
            SessionNotFound: There is no such session.
        """

    @abstractmethod
    async def list(
        self,
        *,
        owner: str | None = None,
        parent_id: str | None = None,
        metadata: dict[str, Any] | None = None,
        updated_after: datetime | None = None,
        updated_before: datetime | None = None,
        after: SessionMeta | None = None,
        offset: int = 0,
        limit: int | None = None,
        on_error: OnError | None = None,
    ) -> builtins.list[SessionMeta]:
        """The metadata of sessions, most recently written first, without reading their entries.

        Args:
            owner: Only this owner's.
            parent_id: Only the forks and subagents of this session.
            metadata: Only those that have each of these keys with that value.
            updated_after: Only those last written after this time.
            updated_before: Only those last written before this time.
            after: The last session of the page before.
            offset: How many to skip.
            limit: How many to return at most.
            on_error: Gets the error of each session that cannot be read and is left out. By default, the
                `agentstate` logger does.
        """

    @abstractmethod
    async def delete(self, id: str) -> bool:
        """Remove the session `id` for good, and return whether there was one. Its subagents' runs are cancelled."""

    async def capabilities(self) -> Capabilities:
        """What this store can do beyond the five operations. Override it to supply or to forward some."""
        return Capabilities(scrub=self._clear_index)

    def session(self, id: str) -> Session:
        """A handle on the session `id`. This does no I/O; the first write creates the session."""
        return Session(self, id)

    async def update(
        self,
        id: str,
        *,
        title: str | UnsetType = UNSET,
        owner: str | UnsetType | None = UNSET,
        parent_id: str | UnsetType | None = UNSET,
        metadata: dict[str, Any] | None = None,
        drop_metadata: Collection[str] = (),
    ) -> SessionMeta:
        """Change what is given of a session's metadata, and return all of it.

        Args:
            id: The session, which is created if need be.
            title: Its new title.
            owner: Its new owner, or None for nobody.
            parent_id: The session that it is a subagent of, or None.
            metadata: Merged in key by key.
            drop_metadata: Keys to remove.
        """
        checks.session_id(id)
        capabilities = await self.capabilities()
        rows = capabilities.rows
        for redactor in filter(None, {capabilities.redactor, rows.codec.redactor if rows else None}):
            title, metadata = redactor._apply(title), redactor._apply(metadata)
        fields = {"title": title, "owner": owner, "parent_id": parent_id}
        edit = checks.meta_edit(id, fields, metadata, drop_metadata)
        if rows:
            return await _tracing.stored(rows.append(id, (), edit=edit), "update", id, self._database)
        while True:
            meta, entries = await views.load_or_empty(self, id)
            if not (meta.sequence or entries):
                meta.version = capabilities.version
            try:
                return await self.save(id, edit(meta), entries)
            except SequenceConflict as conflict:
                if conflict.actual == meta.sequence:
                    raise

    async def migrate(self, id: str) -> SessionMeta:
        """Write the session `id` back at the version of the store's `SessionMigrator`, and return its metadata.

        That is atomic, and a session that is up to date is left alone.

        Raises:
            SessionNotFound: There is no such session.
            Unsupported: The store is not a built-in one, and forwards the `rows` of none.
        """
        checks.session_id(id)
        if rows := (await self.capabilities()).rows:
            return await rows.migrate(id)
        raise Unsupported(
            f"{type(self).__name__} has no migrator of its own; migrate the store inside it, "
            "or load, use SessionMigrator.migrate, and save"
        )

    async def pending(
        self, *, owner: str | None = None, on_error: OnError | None = None
    ) -> builtins.list[PendingToolCall]:
        """The calls that wait for a person, in all sessions, the longest wait first.

        Args:
            owner: Only this owner's.
            on_error: As for `list`.
        """
        checks.callbacks(on_error=on_error)
        return await run_status.pending(self, owner, on_error)

    async def runs(
        self, *, status: RunStatus | None = None, owner: str | None = None, on_error: OnError | None = None
    ) -> builtins.list[RunSummary]:
        """The sessions that are not idle, the longest in its status first.

        Args:
            status: Only those that are "ready", "live", "waiting" or "failed".
            owner: Only this owner's.
            on_error: As for `list`.
        """
        if status not in (None, *get_args(RunStatus)[1:]):
            raise InvalidValue(f"status is 'ready', 'live', 'waiting' or 'failed', not {brief(status)}")
        checks.callbacks(on_error=on_error)
        return await run_status.runs(self, status, owner, on_error)

    async def usage(
        self,
        *,
        owner: str | None = None,
        metadata: dict[str, Any] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        on_error: OnError | None = None,
    ) -> UsageTotals:
        """Tokens and cost over all sessions. Each model call counts once, with the oldest session that holds it.

        Args:
            owner: Only this owner's sessions, and their subagents that have no other owner.
            metadata: Only those that have each of these keys with that value, and their subagents.
            since: Only calls made at or after this time.
            until: Only calls made before this time.
            on_error: As for `list`.
        """
        from agentstate.log import usage

        return await usage.of_store(self, owner, metadata, since, until, on_error)

    async def work(
        self,
        loop: Callable[[Run], Awaitable[object]],
        concurrency: int = 8,
        *,
        owner: str | None = None,
        metadata: dict[str, Any] | None = None,
        include: Collection[str] = (),
        max_attempts: int = 5,
        backoff: float = 1.0,
        shutdown_timeout: float = 30.0,
    ) -> None:
        """Take up every session that is ready, oldest first, until cancelled. Any number of workers may do so.

        Args:
            loop: Is given each `Run`, already entered. Its errors go to the `agentstate` logger.
            concurrency: How many runs at once.
            owner: Only this owner's sessions.
            metadata: Only those that have each of these keys with that value.
            include: "subagents", "frameworks" and "imported" runs are left alone, unless they are named here. For a
                framework's run, the loop has to resume that framework.
            max_attempts: After so many errors and deaths of its worker with no progress, a session has failed.
            backoff: Seconds before the first retry after an error. It doubles each time, up to 5 minutes.
            shutdown_timeout: Seconds that running tools get to end, once this call is cancelled.
        """
        from agentstate.runs import worker

        settings = worker.Settings(
            loop, concurrency, owner, metadata, include, max_attempts, backoff, shutdown_timeout
        )
        await _tracing.polling(worker.Worker(self, self.session, settings).work)

    async def search(
        self,
        query: str,
        options: "SessionSearchOptions | None" = None,
        *,
        on_progress: OnProgress | None = None,
        on_error: OnError | None = None,
        rerank: "Rerank | None" = None,
    ) -> "builtins.list[SessionHit]":
        """The entries that best match a query, in any session, with every acknowledged write seen.

        Args:
            query: What a person typed. No text is a syntax error.
            options: Filters, and the number of hits.
            on_progress: Told how many entries are indexed, of how many, while the index catches up.
            on_error: As for `list`.
            rerank: A sync or async function from the query and up to 40 texts to a score for each, which is
                added to the search's own. If it raises, that is logged and the order is left as it was.

        Raises:
            InvalidValue: `rerank` did not give one finite number for each text.
        """
        checks.callbacks(on_progress=on_progress, on_error=on_error, rerank=rerank)
        searcher = await self._attached()
        from agentstate.search.options import SessionSearchOptions

        options = SessionSearchOptions() if options is None else options
        work = _tracing.quietly(searcher.search(self, query, options, on_progress, on_error, rerank))
        about = {"agentstate.search.query": query} if _tracing.wants_content() else {}
        return await _tracing.traced(
            work, "agentstate.search", about, lambda hits: {"agentstate.search.hits": len(hits)}
        )

    def search_tool(
        self,
        *,
        owner: str | None = None,
        session_ids: Collection[str] | None = None,
        everything: bool = False,
        rerank: "Rerank | None" = None,
    ) -> AgentTool:
        """A tool with which a model searches past sessions.

        Args:
            owner: Search only this owner's.
            session_ids: Search only these.
            everything: Search them all, whoever owns them.
            rerank: As for `search`.

        Raises:
            InvalidValue: None of `owner`, `session_ids` and `everything` was given.
        """
        from agentstate.search.hits import search_tool

        checks.of_type(everything, bool, "everything")  # The text "false" would count as true.
        checks.callbacks(rerank=rerank)
        # A subclass's `search` may know nothing of `rerank`.
        search = self.search if rerank is None else functools.partial(self.search, rerank=rerank)
        return search_tool(search, owner, session_ids, everything=everything)

    def memory(self, owner: str, embed: "Embed | None" = None) -> "Memory":
        """What is remembered of one owner across sessions. This does no I/O.

        Args:
            owner: Whose memory, as in a session's `owner`.
            embed: A sync or async function from a list of texts to a list of vectors, for search by meaning.
        """
        from agentstate.memory.memory import Memory

        return Memory(self, owner, embed)

    def use_index(self, index: "SearchIndex") -> Self:
        """Search with `index`, such as `TantivyIndex()`, in place of the default. Returns the store."""
        from agentstate.search.searcher import Searcher

        self._searcher = Searcher(index)
        return self

    def _default_index(self) -> "SearchIndex":
        from agentstate.search.file_index import WhooshIndex

        return WhooshIndex()

    async def _attached(self) -> "Searcher":
        offered = await self.capabilities()
        if not self._searcher:  # The import would hold the event loop for too long.
            module = await to_thread.run_sync(importlib.import_module, "agentstate.search.searcher")
            self._searcher = self._searcher or module.Searcher(self._default_index())
        self._searcher.attach(offered.index_folder, offered.is_encrypted)
        return self._searcher

    async def _clear_index(self, ids: Collection[str], shrink: bool) -> None:
        if ids:
            KEPT.forget(ids)
            await (await self._attached()).erase(ids)

    async def _scrub(self, ids: Collection[str], shrink: bool) -> None:
        await self._clear_index(ids, shrink)
        if (scrub := (await self.capabilities()).scrub) and scrub != self._clear_index:
            await scrub(ids, shrink)

    async def copy(
        self,
        target: "SessionStore",
        session_ids: Collection[str] | None = None,
        *,
        overwrite: bool = False,
        on_progress: OnProgress | None = None,
        on_error: OnError | None = None,
    ) -> CopyResult:
        """Copy sessions to another store: each exactly, atomically and as of one moment.

        An earlier copy is brought up to date. A session that cannot be copied is an error in the result, and
        the others are still copied.

        Args:
            target: The other store.
            session_ids: Which sessions, with the subagents that their open runs need. By default, all.
            overwrite: Replace a session that is different or newer in the target, which is otherwise kept.
            on_progress: Told how many sessions are done, of how many.
            on_error: As for `list`.

        Raises:
            Unsupported: The target has a redactor, so the copy would not be exact.
        """
        if not isinstance(target, SessionStore):
            raise InvalidValue(f"target must be a store, such as connect(...), not {brief(target)}")
        checks.check_session_ids(session_ids)
        checks.callbacks(on_progress=on_progress, on_error=on_error)
        return await copy.copy(self, target, target._scrub, session_ids, overwrite, on_progress, on_error)

    async def prune(
        self,
        *,
        older_than: timedelta | datetime | None = None,
        keep: int | None = None,
        owner: str | None = None,
        dry_run: bool = False,
        on_progress: OnProgress | None = None,
        on_error: OnError | None = None,
    ) -> PruneResult:
        """Delete the sessions that meet every condition given, give their space back, and say which they were.

        Subagents go with their parent, at any depth. A session is spared if it is written to meanwhile, or if it,
        a subagent below it or a parent above it has a paused or live run.

        Args:
            older_than: Last written before this time, or longer ago than this.
            keep: Not among the newest so many.
            owner: This owner's.
            dry_run: Only say what would be deleted.
            on_progress: Told how many sessions are done, of how many.
            on_error: As for `list`.

        Raises:
            InvalidValue: No condition was given.
        """
        checks.callbacks(on_progress=on_progress, on_error=on_error)
        return await erase.prune(self, self._scrub, older_than, keep, owner, dry_run, on_progress, on_error)

    async def erase(
        self, *, owner: str, dry_run: bool = False, on_error: OnError | None = None
    ) -> builtins.list[SessionMeta]:
        """Remove all of one owner's data for good, and return the metadata of the sessions that held it.

        Those are the owner's sessions, and their forks and subagents at any depth, whoever owns these. Open runs
        are stopped, and damaged sessions go too. If the call is interrupted, another finishes the work.

        Args:
            owner: Whose data.
            dry_run: Only say what would be removed.
            on_error: Gets the error of each session that is left because its owner cannot be read. By default
                the first is raised, once all the rest has been removed.

        Raises:
            SessionBusy: Something keeps making new sessions for the owner.
        """
        checks.callbacks(on_error=on_error)
        checks.flag(dry_run, "dry_run")
        # A worker's loop may erase its own session, and is then cancelled by the worker.
        with CancelScope(shield=True):
            erased = await erase.erase(self, self._clear_index, self._scrub, owner, dry_run, on_error)
        return erased  # noqa: RET504 (mypy takes a cancel scope to swallow exceptions)

    async def redact(
        self, secret: str | Redactor, session_ids: Collection[str] | None = None
    ) -> builtins.list[str]:
        """Erase a secret from stored sessions, and return the ids of those that held it.

        Each is read back afterwards. If one cannot be read or cleaned, the others are done, and then this raises.

        Args:
            secret: A text, or a `Redactor` that finds the texts.
            session_ids: Which sessions. By default, all.

        Raises:
            SessionBusy: A session that holds it has a live run.
            Unsupported: It is where it cannot be replaced, such as an id, an owner or a binary file.
        """
        redactor = secret if isinstance(secret, Redactor) else Redactor([secret], common=False)
        checks.check_session_ids(session_ids)
        return await redact.redact(self, self._scrub, self._clear_index, redactor, session_ids)

    async def verify(
        self, session_ids: Collection[str] | None = None, *, on_progress: OnProgress | None = None
    ) -> VerifyResult:
        """Check every checksum, and return the damage found. This changes nothing.

        Args:
            session_ids: Which sessions. By default all, and the storage itself.
            on_progress: Told how many sessions are done, of how many.

        Raises:
            SessionNotFound: One of those named does not exist.
        """
        checks.check_session_ids(session_ids)
        checks.callbacks(on_progress=on_progress)
        return await repair.verify(self, session_ids, on_progress)

    async def salvage(self, id: str, *, partial: bool = False) -> SalvagedSession:
        """Read a session as `repair` would leave it, without changing anything.

        Args:
            id: The session.
            partial: Keep the intact entries of a damaged batch too.

        Raises:
            SessionNotFound: There is no such session.
        """
        checks.session_id(id)
        return await repair.salvage(self, id, partial=partial)

    async def repair(
        self,
        id: str | None = None,
        *,
        partial: bool = False,
        on_progress: OnProgress | None = None,
        on_error: OnError | None = None,
    ) -> builtins.list[DamageReport]:
        """Repair damaged sessions, and return a report on each that was changed.

        The original bytes are kept, and each lost position gets a `Lost` entry.

        Args:
            id: The session. By default, all that are damaged.
            partial: Keep the intact entries of a damaged batch too.
            on_progress: Told how many sessions are verified, of how many.
            on_error: Gets the error of a session that cannot be repaired, which is otherwise raised.

        Raises:
            Unsupported: A session is damaged, and the store cannot repair.
        """
        checks.check_session_ids(None if id is None else [id])
        checks.callbacks(on_progress=on_progress, on_error=on_error)
        return await repair.repair(self, id, partial, on_progress, on_error)

    async def rotate_key(self) -> int:
        """Move the store to the first key of `encryption_key`, and return how many sessions' keys were rewrapped.

        No entry is rewritten, and the store can be in use by any process that has both keys. If this is
        interrupted, call it again. Once it has returned, the older keys open nothing in the store.

        Raises:
            EncryptionError: The store was opened without a key, or it needs one that was not given.
            Unsupported: The store is not a built-in one, and forwards the `rows` of none.
        """
        if rows := (await self.capabilities()).rows:
            return await rows.rotate_key()
        raise Unsupported(f"{type(self).__name__} has no encryption of its own; rotate the store inside it")

    async def close(self) -> None:
        """Let go of connections and threads. Optional, and the store opens them again if it is used later."""
        if self._searcher:
            await self._searcher.index.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class CheckedStore(SessionStore):
    """The five operations of every store that agentstate ships: check the arguments, then call the log."""

    def __init__(self, log: BackendLog | BlockingLog) -> None:
        self._log = log

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._log!r})"

    async def save(self, id: str, meta: SessionMeta, entries: Iterable[SessionEntry]) -> SessionMeta:
        work = self._log.save(checks.saved_meta(id, meta), checks.entry_batch(entries), meta.id)
        return await _tracing.stored(work, "save", id, self._database)

    async def append(
        self,
        id: str,
        entries: Iterable[SessionEntry],
        expected_sequence: int | None = None,
        idempotency_key: str | None = None,
    ) -> SessionMeta:
        checks.append_arguments(id, expected_sequence, idempotency_key)
        work = self._log.append(id, checks.entry_batch(entries), expected_sequence, idempotency_key)
        return await _tracing.stored(work, "append", id, self._database)

    async def load(self, id: str, options: LoadOptions | None = None) -> LoadedSession:
        work = self._log.load(id, checks.load_arguments(id, options))
        return await _tracing.stored(work, "load", id, self._database)

    async def list(
        self,
        *,
        owner: str | None = None,
        parent_id: str | None = None,
        metadata: dict[str, Any] | None = None,
        updated_after: datetime | None = None,
        updated_before: datetime | None = None,
        after: SessionMeta | None = None,
        offset: int = 0,
        limit: int | None = None,
        on_error: OnError | None = None,
    ) -> builtins.list[SessionMeta]:
        checks.callbacks(on_error=on_error)
        options = checks.list_arguments(
            owner=owner,
            parent_id=parent_id,
            metadata=metadata,
            updated_after=updated_after,
            updated_before=updated_before,
            after=after,
            offset=offset,
            limit=limit,
        )
        metas, errors = await _tracing.stored(self._log.list(options), "list", None, self._database)
        checks.report(errors, on_error)
        return metas

    async def delete(self, id: str) -> bool:
        checks.session_id(id)
        return await _tracing.stored(self._log.delete(id), "delete", id, self._database)

    async def capabilities(self) -> Capabilities:
        offered = await self._log.capabilities()

        async def scrub(ids: Collection[str], shrink: bool) -> None:
            await self._clear_index(ids, shrink)
            if offered.scrub:
                await offered.scrub(ids, shrink)

        return dataclasses.replace(offered, scrub=scrub)

    def use_index(self, index: "SearchIndex") -> Self:
        from agentstate.search.searcher import Searcher

        searcher = Searcher(index)
        if isinstance(self._log, BackendLog):
            # Now, so that a mistake shows where it is made.
            searcher.attach(self._log.backend.index_folder, self._log.is_encrypted)
        self._searcher = searcher
        return self

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            await self._log.close()
