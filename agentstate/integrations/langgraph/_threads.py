"""Reading and writing threads, written once as coroutines for both async and blocking callers."""

import contextlib
import functools
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar, cast

from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec.structs import replace

from agentstate import (
    InvalidValue,
    LoadedSession,
    LoadOptions,
    SequenceConflict,
    SessionMeta,
    SessionNotFound,
    SessionStore,
    SyncSessionStore,
)
from agentstate.integrations.langgraph._changes import Batch, keeping
from agentstate.integrations.langgraph._thread import ENTRY_TYPES, NAME, Key, Thread

T = TypeVar("T")

_CACHED_THREADS = 128


class _Blocking:
    """A store whose coroutines block and never suspend, so that `finish` runs them without a loop."""

    def __init__(self, store: SessionStore) -> None:
        self._store = SyncSessionStore(store)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._store, name)

        async def call(*args: Any) -> Any:
            return method(*args)

        return call


def finish(work: Coroutine[Any, Any, T]) -> T:
    """The result of a call on blocking `Threads`."""
    try:
        work.send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise AssertionError("a blocking call was suspended")


def new_cache() -> Callable[[str], list[Thread]]:
    """A slot for the index of each thread that was used lately."""
    return functools.lru_cache(_CACHED_THREADS)(lambda id: [Thread(id)])


class Threads:
    """The threads of a store. Every call first reads what other writers have added."""

    def __init__(
        self,
        store: SessionStore,
        serde: SerializerProtocol,
        cache: Callable[[str], list[Thread]],
        *,
        blocking: bool,
    ) -> None:
        self._store = cast(SessionStore, _Blocking(store)) if blocking else store
        self._serde = serde
        self._cache = cache

    async def _load(self, id: str, options: LoadOptions | None = None) -> LoadedSession:
        try:
            return await self._store.load(id, options)
        except SessionNotFound:
            return LoadedSession(SessionMeta(id), [])

    async def ids(self) -> list[str]:
        """The sessions that are threads."""
        probe = LoadOptions(entry_types=[f"custom:{NAME}"], last_n_entries=1)
        return [meta.id for meta in await self._store.list() if (await self._load(meta.id, probe)).entries]

    async def read(self, id: str) -> Thread:
        """The index of a thread, up to date."""
        slot = self._cache(id)
        thread = slot[0]
        while True:
            seen = thread.meta
            loaded = await self._load(
                id, LoadOptions(entry_types=ENTRY_TYPES, after_position=seen.entry_count - 1)
            )
            with thread.lock:
                if thread.is_same_log(loaded.meta) and loaded.meta.sequence >= seen.sequence:
                    thread.catch_up(loaded, self._serde)
                    slot[0] = thread
                    return thread
            thread = Thread(id)

    async def append(self, id: str, prepare: Callable[[Thread], Batch]) -> None:
        """Add a batch, which is prepared again if it depends on the log and another writer came first."""
        while True:
            thread = await self.read(id)
            with thread.lock:
                seen = thread.meta
                entries, depends = prepare(thread)
            try:
                meta = await self._store.append(id, entries, seen.sequence if depends else None)
            except SequenceConflict:
                continue
            with thread.lock:
                if thread.is_same_log(meta) and meta.entry_count == seen.entry_count + len(entries):
                    placed = [
                        replace(entry, position=at) for at, entry in enumerate(entries, seen.entry_count)
                    ]
                    thread.catch_up(LoadedSession(meta, placed), self._serde)
            return

    async def delete(self, id: str) -> None:
        """Remove a thread's session."""
        await self._store.delete(id)
        self._cache(id)[0] = Thread(id)

    async def copy(self, source: str, target: str) -> None:
        """Start a thread as a copy of another."""
        meta, entries = await self._load(source)
        if not meta.sequence:
            return
        copy = SessionMeta(target, meta.title, version=meta.version, owner=meta.owner, metadata=meta.metadata)
        try:
            await self._store.save(
                target, replace(copy, parent_id=source, parent_position=len(entries)), entries
            )
        except SequenceConflict as error:
            raise InvalidValue(f"cannot copy thread {source!r} onto {target!r}, which exists") from error

    async def prune(self, ids: Collection[Any], strategy: str) -> None:
        """Delete threads, or all but the newest checkpoint of each namespace."""
        if strategy not in ("keep_latest", "delete"):
            raise InvalidValue(f'strategy must be "keep_latest" or "delete", not {strategy!r}')
        for id in _strings(ids, "thread_ids"):
            if strategy == "delete":
                await self.delete(id)
            else:
                await self._keep(id, lambda thread: list(thread.latest.items()))

    async def delete_runs(self, run_ids: Collection[Any]) -> None:
        """Delete the checkpoints of some runs, in every thread."""
        runs = set(_strings(run_ids, "run_ids"))

        def others(thread: Thread) -> list[Key]:
            return [
                key
                for key, record in thread.checkpoints.items()
                if str(thread.unpack(record["metadata"], self._serde).get("run_id")) not in runs
            ]

        for id in await self.ids() if runs else []:
            await self._keep(id, others)

    async def _keep(self, id: str, choose: Callable[[Thread], list[Key]]) -> None:
        while True:
            loaded, thread = await self._load(id), Thread(id)
            thread.catch_up(loaded, self._serde)
            if len(wanted := choose(thread)) == len(thread.checkpoints):
                return
            with contextlib.suppress(SequenceConflict):
                await self._store.save(id, loaded.meta, keeping(thread, self._serde, loaded.entries, wanted))
                return


def _strings(ids: Collection[Any], name: str) -> list[str]:
    if isinstance(ids, str):
        raise InvalidValue(f"{name} must be a list of ids, not one string")
    return [str(id) for id in ids]
