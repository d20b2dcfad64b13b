"""LangGraph's checkpointer. Its I/O is written once, as coroutines, for both async and blocking callers."""

import contextlib
import functools
import itertools
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from typing import Any, TypeVar, cast

from anyio.to_thread import run_sync
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Command
from msgspec.structs import replace

from agentstate import (
    InvalidValue,
    LoadedSession,
    LoadOptions,
    SequenceConflict,
    SessionMeta,
    SessionStore,
    SyncSessionStore,
    Unsupported,
)
from agentstate.context.langgraph import NAME
from agentstate.errors import WrongType
from agentstate.integrations import checked_store
from agentstate.integrations.langgraph import _approvals, _cut_off
from agentstate.integrations.langgraph._copying import Original, Read, copied_entries
from agentstate.integrations.langgraph._thread import (
    ENTRY_TYPES,
    Batch,
    Key,
    Thread,
    checkpoint_batch,
    config_of,
    keeping,
    writes_batch,
)
from agentstate.log.views import load_or_empty, off_loop
from agentstate.records.base import brief
from agentstate.records.runs import closing_for_copy

T = TypeVar("T")

_CACHED_THREADS = 128


class _Blocking:
    """A store whose coroutines block and never suspend, so that `_finish` runs them without a loop."""

    def __init__(self, store: SessionStore) -> None:
        self._store = SyncSessionStore(store)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._store, name)

        async def call(*args: Any) -> Any:
            return method(*args)

        return call


def _finish(work: Coroutine[Any, Any, T]) -> T:
    """The result of a call on blocking `_Threads`."""
    try:
        work.send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise AssertionError("a blocking call was suspended")


class _Threads:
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
        self._is_blocking = blocking

    async def _locked(self, thread: Thread, work: Callable[[], T], messages: int = 0) -> T:
        """Do work under a thread's lock, and off the event loop if it, or the wait for the lock, may be long."""

        def locked() -> T:
            with thread.lock:
                return work()

        if self._is_blocking:
            return locked()
        return await (run_sync(locked) if thread.lock.locked() else off_loop(messages, locked))

    async def _ids(self) -> list[str]:
        """The sessions that are threads."""
        probe = LoadOptions(entry_types=[f"custom:{NAME}"], last_n_entries=1)
        return [
            meta.id
            for meta in await self._store.list()
            if (await load_or_empty(self._store, meta.id, probe)).entries
        ]

    async def _read(self, id: str) -> Thread:
        """The index of a thread, up to date."""
        slot = self._cache(id)
        thread = slot[0]
        while True:
            seen = thread.meta
            loaded = await load_or_empty(
                self._store, id, LoadOptions(entry_types=ENTRY_TYPES, after_position=seen.entry_count - 1)
            )
            if await self._locked(thread, partial(self._take, thread, seen, loaded), len(loaded.entries)):
                slot[0] = thread
                return thread
            thread = thread.successor(loaded.meta)

    def _take(self, thread: Thread, seen: SessionMeta, loaded: LoadedSession) -> bool:
        """Add what has followed `seen` to the index, unless it comes from another log."""
        if is_same := thread.is_same_log(loaded.meta) and loaded.meta.sequence >= seen.sequence:
            thread.catch_up(loaded, self._serde)
        return is_same

    async def _append(self, id: str, prepare: Callable[[Thread], Batch], size: int = 0) -> None:
        """Add a batch, which is prepared again if it depends on the log and another writer came first."""

        def prepared(thread: Thread) -> tuple[SessionMeta, Batch]:
            return thread.meta, prepare(thread)

        while True:
            thread = await self._read(id)
            seen, (entries, depends) = await self._locked(thread, partial(prepared, thread), size)
            try:
                meta = await self._store.append(id, entries, seen.sequence if depends else None)
            except SequenceConflict:
                continue
            if seen.sequence and meta.created_at != seen.created_at and meta.entry_count == len(entries):
                await self._store.delete(id)  # It was deleted since the read, and this write brought it back.
                continue
            if meta.entry_count == seen.entry_count + len(entries):
                placed = [replace(entry, position=at) for at, entry in enumerate(entries, seen.entry_count)]
                take = partial(self._take, thread, seen, LoadedSession(meta, placed))
                await self._locked(thread, take, len(placed))
            return

    async def get(self, config: RunnableConfig) -> CheckpointTuple | None:
        thread = await self._read(_thread_id(config))
        thread.was_just_deleted = False  # A graph starts with this call.
        return await self._locked(
            thread, lambda: thread.tuple_at(thread.key(*_key(config)), self._serde), thread.next_number
        )

    async def holds(self, config: RunnableConfig) -> bool:
        """Whether `get` would find a checkpoint, without the cost of its messages."""
        thread = await self._read(_thread_id(config))

        def holds() -> bool:
            thread.check_not_deleted([_key(config)[1]])
            return thread.key(*_key(config)) in thread.checkpoints

        return await self._locked(thread, holds)

    async def checkpoints(
        self,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> Iterator[CheckpointTuple]:
        if not isinstance(limit, int | None) or not isinstance(filter or {}, Mapping):
            raise WrongType(
                f"limit must be an integer and filter a dict, not {brief(limit)} and {brief(filter)}"
            )
        asked = _configurable(config) if config else {}
        end = _key(before)[1] if before else None
        found: list[tuple[Key, Thread]] = []
        for id in [str(asked["thread_id"])] if "thread_id" in asked else await self._ids():
            thread = await self._read(id)
            with thread.lock:
                found += [
                    (key, thread)
                    for key in thread.checkpoints
                    if asked.get("checkpoint_ns") in (None, key[0])
                    and (asked.get("checkpoint_id") or key[1]) == key[1]
                    and (not end or key[1] < end)
                ]
        found.sort(key=lambda each: each[0][1], reverse=True)
        matches = (match for key, thread in found if (match := self._if_matching(thread, key, filter or {})))
        return itertools.islice(matches, None if limit is None else max(limit, 0))

    def _if_matching(self, thread: Thread, key: Key, wanted: dict[str, Any]) -> CheckpointTuple | None:
        with thread.lock:
            metadata = thread.unpack(thread.checkpoints[key]["metadata"], self._serde)
            matches = all(metadata.get(name) == value for name, value in wanted.items())
            return thread.tuple_at(key, self._serde) if matches else None

    async def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        parent, merged = _key(config), get_checkpoint_metadata(config, metadata)

        def batch(thread: Thread) -> Batch:
            before = [parent[1], *(merged.get("parents") or {}).values()]
            if any(before) or merged.get("source") != "input":
                thread.check_not_deleted(before, checkpoint["id"])
            return checkpoint_batch(thread, self._serde, parent, checkpoint, merged, new_versions)

        await self._append(
            _thread_id(config),
            batch,
            sum(len(value) for value in checkpoint["channel_values"].values() if type(value) is list),
        )
        stored: RunnableConfig = config_of(config["configurable"]["thread_id"], parent[0], checkpoint["id"])
        return stored

    async def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task: str,
        path: str,
    ) -> None:
        def batch(thread: Thread) -> Batch:
            thread.check_not_deleted([_key(config)[1]])
            return writes_batch(thread, self._serde, _key(config), writes, task, path)

        await self._append(_thread_id(config), batch)

    async def history(
        self, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        thread = await self._read(_thread_id(config))
        return await self._locked(
            thread,
            lambda: {
                name: thread.delta_history(thread.key(*_key(config)), name, self._serde) for name in channels
            },
            thread.next_number,
        )

    async def delete(self, id: str) -> None:
        """Remove a thread's session."""
        await self._store.delete(id)
        self._cache(id)[0] = Thread(id)

    async def copy(self, source: str, target: str) -> None:
        """Start a thread as a copy of another."""
        meta, entries = await load_or_empty(self._store, source)
        if not meta.sequence:
            return
        copy = SessionMeta(target, meta.title, version=meta.version, owner=meta.owner, metadata=meta.metadata)
        try:
            await self._store.save(
                target,
                replace(copy, parent_id=source, parent_position=len(entries)),
                entries + closing_for_copy(entries),
            )
        except SequenceConflict as error:
            raise InvalidValue(f"cannot copy thread {source!r} onto {target!r}, which exists") from error

    async def copy_in(self, id: str, keys: Collection[Key], read: Read) -> tuple[Thread, bool]:
        """Bring a thread up to date with its original in one commit. Returns its index, and whether it grew."""
        while True:
            thread = Thread(id)
            thread.catch_up(
                await load_or_empty(self._store, id, LoadOptions(entry_types=ENTRY_TYPES)), self._serde
            )
            entries = await copied_entries(thread, self._serde, keys, read)
            with contextlib.suppress(SequenceConflict):
                if entries:
                    await self._store.append(id, entries, thread.meta.sequence)
                return thread, bool(entries)

    async def prune(self, ids: Collection[Any], strategy: str) -> None:
        """Delete threads, or all but the newest checkpoint of each namespace."""
        if strategy not in ("keep_latest", "delete"):
            raise InvalidValue(f'strategy must be "keep_latest" or "delete", not {brief(strategy)}')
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

        for id in await self._ids() if runs else []:
            await self._keep(id, others)

    async def _keep(self, id: str, choose: Callable[[Thread], list[Key]]) -> None:
        while True:
            loaded, thread = await load_or_empty(self._store, id), Thread(id)
            thread.catch_up(loaded, self._serde)
            if len(wanted := choose(thread)) == len(thread.checkpoints):
                return
            with contextlib.suppress(SequenceConflict):
                await self._store.save(id, loaded.meta, keeping(thread, self._serde, loaded.entries, wanted))
                return


class AgentStateSaver(BaseCheckpointSaver[Any]):
    """Keeps each thread in the session with its id, for `invoke` and `ainvoke` alike.

    Args:
        serde: With any but LangGraph's standard serializer, such as `EncryptedSerializer`, all that is stored
            goes through it, so the session has no readable messages.

    Attributes:
        store: Where the threads are kept.

    Raises:
        InvalidValue: `store` is not a `SessionStore`.
    """

    def __init__(self, store: SessionStore, *, serde: SerializerProtocol | None = None) -> None:
        super().__init__(serde=serde)
        self.store: SessionStore = checked_store(store)
        # A slot for the index of each thread that was used lately.
        self._cache = functools.lru_cache(_CACHED_THREADS)(lambda id: [Thread(id)])

    # Made for each call, since LangGraph copies a saver to give it a stricter serializer.
    def _threads(self, *, blocking: bool = False) -> _Threads:
        return _Threads(self.store, self.serde, self._cache, blocking=blocking)

    def _holds(self, config: RunnableConfig) -> bool:
        return _finish(self._threads(blocking=True).holds(config))

    async def _aholds(self, config: RunnableConfig) -> bool:
        return await self._threads().holds(config)

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        """The version after `current`, whatever the `channel`. It is a string in a thread that came with strings."""
        if isinstance(current, str):
            return f"{int(current.partition('.')[0]) + 1:032}.0"
        return (current or 0) + 1

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The checkpoint that `config` names, or else its thread's newest. None if there is no such checkpoint.

        Raises:
            InvalidValue: The config names no thread.
            StorageError: The thread was written with another serializer or key, or has lost a value.
        """
        return _finish(self._threads(blocking=True).get(config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """See `get_tuple`."""
        return await self._threads().get(config)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint and its new messages in one commit, and return the config that names it.

        Args:
            config: Names the thread, the namespace and the parent checkpoint.
            checkpoint: The checkpoint.
            metadata: Its metadata.
            new_versions: The channels that have changed since the parent, with their versions.

        Raises:
            InvalidValue: The config names no thread, or a value cannot be serialized.
            Unsupported: The graph has a `TranscriptChannel`.
        """
        stored = _finish(self._threads(blocking=True).put(config, checkpoint, metadata, new_versions))
        if self._has_run(config):
            _approvals.blocking(_approvals.after_put, self, config, checkpoint, metadata)
        return stored

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """See `put`."""
        stored = await self._threads().put(config, checkpoint, metadata, new_versions)
        if self._has_run(config):
            await _approvals.after_put(self, config, checkpoint, metadata)
        return stored

    def _has_run(self, config: RunnableConfig) -> bool:
        """Whether this is the root graph and the tool journal has an open run, going by the index if it is cached."""
        thread = self._cache(_thread_id(config))[0]
        return not _key(config)[0] and (thread.has_run or not thread.meta.sequence)

    def resume_input(self, config: RunnableConfig) -> Command[Any] | None:
        """The input with which the graph goes on with the decisions in the store. None if it just needs to go on.

        Args:
            config: Names the thread.

        Raises:
            InvalidValue: The config names no thread.
        """
        return _approvals.blocking(_approvals.resume_input, self, config)

    async def aresume_input(self, config: RunnableConfig) -> Command[Any] | None:
        """See `resume_input`."""
        return await _approvals.resume_input(self, config)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Store what a task wrote on top of a checkpoint.

        Args:
            config: Names the checkpoint.
            writes: Pairs of a channel and a value.
            task_id: The task's id.
            task_path: The task's path, which orders its writes among the others'.

        Raises:
            InvalidValue: The config names no thread, or a value cannot be serialized.
            Unsupported: The graph has a `TranscriptChannel`.
        """
        _finish(self._threads(blocking=True).put_writes(config, writes, task_id, task_path))
        if _approvals.has_request(writes):
            _approvals.blocking(_approvals.after_writes, self, config, writes)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """See `put_writes`."""
        await self._threads().put_writes(config, writes, task_id, task_path)
        if _approvals.has_request(writes):
            await _approvals.after_writes(self, config, writes)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """What each `DeltaChannel` in `channels` is rebuilt from at the checkpoint that `config` names, in one
        read.

        Raises:
            InvalidValue: The config names no thread.
            StorageError: The thread was written with another serializer or key, or has lost a value.
        """
        return _finish(self._threads(blocking=True).history(config, channels))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """See `get_delta_channel_history`."""
        return await self._threads().history(config, channels)

    def delete_thread(self, thread_id: str) -> None:
        """Delete the session of the thread `thread_id`, if there is one."""
        _finish(self._threads(blocking=True).delete(str(thread_id)))

    async def adelete_thread(self, thread_id: str) -> None:
        """See `delete_thread`."""
        await self._threads().delete(str(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete the checkpoints of the runs in `run_ids`, unless a `DeltaChannel` needs them. It reads every
        thread.

        Raises:
            InvalidValue: `run_ids` is not a list of ids.
        """
        _finish(self._threads(blocking=True).delete_runs(run_ids))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """See `delete_for_runs`."""
        await self._threads().delete_runs(run_ids)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Fork the whole thread `source_thread_id`, if it exists, into the new thread `target_thread_id`.

        As in any fork, an open run ends in the copy, so no approval carries over.

        Raises:
            InvalidValue: The target exists.
        """
        _finish(self._threads(blocking=True).copy(str(source_thread_id), str(target_thread_id)))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """See `copy_thread`."""
        await self._threads().copy(str(source_thread_id), str(target_thread_id))

    def copy_from(self, saver: BaseCheckpointSaver[Any]) -> Sequence[str]:
        """Copy every thread of another saver, with its id, history, subgraphs and waiting interrupts.

        Each thread is one commit. Running it again, also after a kill, adds only what is missing.

        Args:
            saver: Any checkpointer. It is only read.

        Returns:
            The ids of the threads that were new or had grown.

        Raises:
            InvalidValue: `saver` is no checkpointer. Or, once the rest are copied, some threads were not: they
                have different turns here and there, an id that no session can have, or a `TranscriptChannel`.
        """

        async def get(config: RunnableConfig) -> CheckpointTuple | None:
            return saver.get_tuple(config)

        # A saver may hold its lock while it lists, so the listing ends before anything is read.
        configs = [each.config for each in _checked_saver(saver).list(None)]
        return _finish(self._copy_all(configs, get, blocking=True))

    async def acopy_from(self, saver: BaseCheckpointSaver[Any]) -> Sequence[str]:
        """See `copy_from`. A saver with no async methods, such as `SqliteSaver`, is read on a thread."""
        try:
            configs = [each.config async for each in _checked_saver(saver).alist(None)]
        except NotImplementedError:
            return await run_sync(self.copy_from, saver)
        return await self._copy_all(configs, saver.aget_tuple, blocking=False)

    async def _copy_all(
        self,
        configs: Iterable[RunnableConfig],
        get: Callable[[RunnableConfig], Awaitable[CheckpointTuple | None]],
        *,
        blocking: bool,
    ) -> Sequence[str]:
        threads: dict[Any, set[Key]] = {}
        for config in configs:
            threads.setdefault(config["configurable"]["thread_id"], set()).add(_key(config))

        async def read(id: Any, key: Key) -> Original | None:
            saved = await get(config_of(id, *key))
            return (saved, {}) if saved else None

        changed, refused = [], []
        for id, keys in threads.items():
            try:
                if await self._copy_one(str(id), keys, functools.partial(read, id), blocking=blocking):
                    changed.append(str(id))
            except (InvalidValue, Unsupported) as error:
                refused.append(f"thread {brief(id)}: {error}")
        if refused:
            raise InvalidValue(f"all threads were copied but {len(refused)}: {'; '.join(refused)}")
        return sorted(changed)

    async def _copy_one(self, id: str, keys: Collection[Key], read: Read, *, blocking: bool = False) -> bool:
        """Whether the thread lacked anything. The journal follows even if not, since a kill may have come between."""
        thread, changed = await self._threads(blocking=blocking).copy_in(id, keys, read)
        if thread.is_copy:
            if blocking:
                _approvals.blocking(self._update_journal, thread)
            else:
                await self._update_journal(thread)
        return changed

    async def _update_journal(self, thread: Thread) -> None:
        """Drop the requests that a copied thread has got past, and record what it waits for or was cut off in."""
        root = thread.tuple_at(thread.key("", None), self.serde)
        if thread.has_run:
            await _cut_off.record_results(self, thread)
        if root and thread.has_run:
            await _approvals.after_put(self, root.config, root.checkpoint, root.metadata)
        for namespace, newest in thread.latest.items():
            if newest >= thread.latest.get("", ""):
                if stored := thread.tuple_at((namespace, newest), self.serde):
                    await _cut_off.record_unknown(self, stored)
                if thread.is_marked or thread.has_run:
                    await _approvals.resume_input(self, config_of(thread.meta.id, namespace, newest))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Delete old checkpoints.

        Args:
            thread_ids: The threads to prune.
            strategy: "keep_latest" keeps each namespace's newest checkpoint and what it needs, and "delete"
                nothing.

        Raises:
            InvalidValue: `thread_ids` is not a list of ids, or the strategy is unknown.
        """
        _finish(self._threads(blocking=True).prune(thread_ids, strategy))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """See `prune`."""
        await self._threads().prune(thread_ids, strategy)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Checkpoints, newest first.

        Args:
            config: Names a thread, and maybe a namespace or a checkpoint. With None, all threads are read.
            filter: Only those whose metadata has these values.
            before: Only those older than the checkpoint that this config names.
            limit: At most so many.

        Raises:
            InvalidValue: An argument has the wrong type.
            StorageError: The thread was written with another serializer or key, or has lost a value.
        """
        yield from _finish(self._threads(blocking=True).checkpoints(config, filter, before, limit))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """See `list`."""
        for found in await self._threads().checkpoints(config, filter, before, limit):
            yield found


def _checked_saver(saver: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
    if not isinstance(saver, BaseCheckpointSaver):
        raise WrongType(f"saver must be a LangGraph checkpointer, not {brief(saver)}")
    return saver


def _configurable(config: RunnableConfig) -> dict[str, Any]:
    found = config.get("configurable", {}) if isinstance(config, Mapping) else None
    if not isinstance(found, Mapping):
        raise WrongType(f'a config must look like {{"configurable": {{...}}}}, not {brief(config)}')
    return found


def _thread_id(config: RunnableConfig) -> str:
    if (id := _configurable(config).get("thread_id")) is None:
        raise InvalidValue('the config names no thread: pass {"configurable": {"thread_id": ...}}')
    return str(id)


def _key(config: RunnableConfig) -> Key:
    asked = _configurable(config)
    return asked.get("checkpoint_ns") or "", asked.get("checkpoint_id") or ""


def _strings(ids: Collection[Any], name: str) -> list[str]:
    if isinstance(ids, str):
        raise InvalidValue(f"{name} must be a list of ids, not one string")
    if not isinstance(ids, Iterable):
        raise WrongType(f"{name} must be a list of ids, not {brief(ids)}")
    return [str(id) for id in ids]
