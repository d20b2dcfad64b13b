"""LangGraph's checkpointer interface."""

import builtins
import itertools
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from agentstate import InvalidValue, SessionStore
from agentstate.integrations.langgraph._changes import checkpoint_batch, writes_batch
from agentstate.integrations.langgraph._thread import Key, Thread, config_of
from agentstate.integrations.langgraph._threads import Threads, finish, new_cache


class AgentStateSaver(BaseCheckpointSaver[int]):
    """Keeps each thread in the session with its id, for `invoke` and `ainvoke` alike.

    With a `serde` other than LangGraph's standard one, such as `EncryptedSerializer`, all that is stored
    goes through it, so the session has no readable messages.
    """

    def __init__(self, store: SessionStore, *, serde: SerializerProtocol | None = None) -> None:
        if not isinstance(store, SessionStore):
            raise InvalidValue(f"AgentStateSaver takes a SessionStore, such as connect(...), not {store!r}")
        super().__init__(serde=serde)
        self.store = store
        self._cache = new_cache()

    # Made for each call, since LangGraph copies a saver to give it a stricter serializer.
    def _threads(self, *, blocking: bool = False) -> Threads:
        return Threads(self.store, self.serde, self._cache, blocking=blocking)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The checkpoint that the config names, or else the newest."""
        return finish(self._get(self._threads(blocking=True), config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """See `get_tuple`."""
        return await self._get(self._threads(), config)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint and its new messages, in one commit."""
        return finish(self._put(self._threads(blocking=True), config, checkpoint, metadata, new_versions))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """See `put`."""
        return await self._put(self._threads(), config, checkpoint, metadata, new_versions)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Store what a task wrote on top of a checkpoint."""
        finish(self._put_writes(self._threads(blocking=True), config, writes, task_id, task_path))

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """See `put_writes`."""
        await self._put_writes(self._threads(), config, writes, task_id, task_path)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """What each `DeltaChannel` is rebuilt from, in one read."""
        return finish(self._history(self._threads(blocking=True), config, channels))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """See `get_delta_channel_history`."""
        return await self._history(self._threads(), config, channels)

    def delete_thread(self, thread_id: str) -> None:
        """Delete the thread's session."""
        finish(self._threads(blocking=True).delete(str(thread_id)))

    async def adelete_thread(self, thread_id: str) -> None:
        """See `delete_thread`."""
        await self._threads().delete(str(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete these runs' checkpoints, unless a `DeltaChannel` needs them. It reads every thread."""
        finish(self._threads(blocking=True).delete_runs(run_ids))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """See `delete_for_runs`."""
        await self._threads().delete_runs(run_ids)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Fork the whole thread into a new one."""
        finish(self._threads(blocking=True).copy(str(source_thread_id), str(target_thread_id)))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """See `copy_thread`."""
        await self._threads().copy(str(source_thread_id), str(target_thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Keep each namespace's newest checkpoint and what it needs, or with "delete" nothing."""
        finish(self._threads(blocking=True).prune(thread_ids, strategy))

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
        """Checkpoints, newest first, of one thread or of all."""
        yield from finish(self._list(self._threads(blocking=True), config, filter, before, limit))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """See `list`."""
        for found in await self._list(self._threads(), config, filter, before, limit):
            yield found

    async def _get(self, threads: Threads, config: RunnableConfig) -> CheckpointTuple | None:
        thread = await threads.read(_thread_id(config))
        with thread.lock:
            return thread.tuple_at(thread.key(*_key(config)), self.serde)

    async def _list(
        self,
        threads: Threads,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> Iterator[CheckpointTuple]:
        asked = config.get("configurable", {}) if config else {}
        end = get_checkpoint_id(before) if before else None
        found: builtins.list[tuple[Key, Thread]] = []
        for id in [str(asked["thread_id"])] if "thread_id" in asked else await threads.ids():
            thread = await threads.read(id)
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
            metadata = thread.unpack(thread.checkpoints[key]["metadata"], self.serde)
            matches = all(metadata.get(name) == value for name, value in wanted.items())
            return thread.tuple_at(key, self.serde) if matches else None

    async def _put(
        self,
        threads: Threads,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        parent, merged = _key(config), get_checkpoint_metadata(config, metadata)
        await threads.append(
            _thread_id(config),
            lambda thread: checkpoint_batch(thread, self.serde, parent, checkpoint, merged, new_versions),
        )
        stored: RunnableConfig = config_of(config["configurable"]["thread_id"], parent[0], checkpoint["id"])
        return stored

    async def _put_writes(
        self,
        threads: Threads,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task: str,
        path: str,
    ) -> None:
        await threads.append(
            _thread_id(config),
            lambda thread: writes_batch(thread, self.serde, _key(config), writes, task, path),
        )

    async def _history(
        self, threads: Threads, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        thread = await threads.read(_thread_id(config))
        with thread.lock:
            return {
                name: thread.delta_history(thread.key(*_key(config)), name, self.serde) for name in channels
            }


def _thread_id(config: RunnableConfig) -> str:
    if (id := config.get("configurable", {}).get("thread_id")) is None:
        raise InvalidValue('the config names no thread: pass {"configurable": {"thread_id": ...}}')
    return str(id)


def _key(config: RunnableConfig) -> Key:
    return config["configurable"].get("checkpoint_ns") or "", get_checkpoint_id(config) or ""
