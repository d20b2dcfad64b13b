"""What a session's log says about a LangGraph thread. Nothing here does I/O."""

import threading
from collections.abc import Iterator
from typing import Any, TypeAlias

from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory, PendingWrite, writes_sort_key
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import INTERRUPT

from agentstate import Custom, Interrupt, LoadedSession, Message, SessionEntry, SessionMeta, StorageError
from agentstate.integrations.langgraph._messages import EXTRA, Frozen, Numbered
from agentstate.integrations.langgraph._plain import Json, from_blob, to_blob
from agentstate.integrations.langgraph._values import Packed, unpack

NAME = "agentstate.langgraph"
ENTRY_TYPES = ("message", "interrupt", f"custom:{NAME}")

Key: TypeAlias = tuple[str, str]  # A namespace and a checkpoint id.


def is_sealing(serde: SerializerProtocol) -> bool:
    """Whether everything has to go through the serializer. Any but the standard one may be encrypting."""
    return type(serde) is not JsonPlusSerializer


def entry_of(record: Json, serde: SerializerProtocol) -> Custom:
    """The entry that stores a record."""
    return Custom(NAME, {"sealed": to_blob(serde, record)} if is_sealing(serde) else record)


def record_of(entry: SessionEntry, serde: SerializerProtocol) -> Json:
    """The inverse of `entry_of`. It is empty for an entry that is not the saver's."""
    if not isinstance(entry, Custom) or entry.name != NAME or not entry.data:
        return {}
    try:
        record: Json = from_blob(serde, entry.data["sealed"]) if "sealed" in entry.data else entry.data
    except Exception as error:  # A cipher raises what it likes.
        raise StorageError(f"the thread was written with another serializer or key: {error!r}") from error
    return record


def config_of(thread_id: Any, namespace: str, checkpoint_id: str) -> Any:
    """The config that names a checkpoint."""
    return {
        "configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
    }


class Thread:
    """An index of one generation of a log. It only grows; hold `lock` to use it."""

    def __init__(self, id: str) -> None:
        self.lock = threading.Lock()
        self.meta = SessionMeta(id)
        self.messages = Numbered()
        self.next_number = 0
        self.checkpoints: dict[Key, Json] = {}
        self.latest: dict[str, str] = {}
        self.writes: dict[Key, dict[tuple[str, int], tuple[str, str, Packed]]] = {}
        self.interrupted_at = ""
        self.is_marked = False

    def is_same_log(self, meta: SessionMeta) -> bool:
        """Whether this is an index of the log that `meta` describes, at whatever length."""
        same = (meta.generation, meta.created_at) == (self.meta.generation, self.meta.created_at)
        return same or not self.meta.sequence

    def catch_up(self, loaded: LoadedSession, serde: SerializerProtocol) -> None:
        """Take in the entries that are new. Another caller may have brought some of them already."""
        if loaded.meta.sequence > self.meta.sequence:
            new = [each for each in loaded.entries if (each.position or 0) >= self.meta.entry_count]
            for entry, record in [(entry, record_of(entry, serde)) for entry in new]:
                self._take(entry, record)
            self.meta = loaded.meta

    def _take(self, entry: SessionEntry, record: Json) -> None:
        if isinstance(entry, Interrupt):
            self.is_marked = entry.state is not None
        elif isinstance(entry, Message) and (own := (entry.extra or {}).get(EXTRA)):
            self._take_message(own["number"], Frozen.from_entry(entry, own.get("blob")))
        elif "number" in record:
            self._take_message(record["number"], Frozen(record["fields"], record["blob"]))
        elif "writes" in record:
            self._take_writes(record)
        elif "checkpoint" in record:
            self._take_checkpoint(record)

    def _take_message(self, number: int, frozen: Frozen) -> None:
        self.messages.add(number, frozen)
        self.next_number = max(self.next_number, number + 1)

    def _take_writes(self, record: Json) -> None:
        writes = self.writes.setdefault((record["ns"], record["id"]), {})
        for index, channel, value in record["writes"]:
            if index < 0 or (record["task"], index) not in writes:
                writes[record["task"], index] = (record["path"], channel, value)
            if channel == INTERRUPT and not record["ns"]:
                self.interrupted_at = max(self.interrupted_at, record["id"])

    def _take_checkpoint(self, record: Json) -> None:
        namespace, parent = record["ns"], record["parent"]
        before = self.checkpoints.get((namespace, parent), {}).get("values", {})
        values = {
            name: value or before.get(name, ["lost", parent]) for name, value in record["values"].items()
        }
        self.checkpoints[namespace, record["id"]] = record | {"values": values}
        self.latest[namespace] = max(self.latest.get(namespace, ""), record["id"])
        # The number of a message that a repair has lost is never given to another.
        self.next_number = max(self.next_number, record["next"])

    def key(self, namespace: str, checkpoint_id: str | None) -> Key:
        """The key of a checkpoint, by default the newest."""
        return namespace, checkpoint_id or self.latest.get(namespace, "")

    def ancestors(self, key: Key) -> Iterator[Key]:
        """The parent, its parent and so on, as far as they are stored."""
        seen = {key}
        while key in self.checkpoints:
            key = key[0], self.checkpoints[key]["parent"]
            if key in seen or key not in self.checkpoints:
                return
            seen.add(key)
            yield key

    def unpack(self, packed: Packed, serde: SerializerProtocol) -> Any:
        """A new copy of a stored value."""
        return unpack(packed, serde, self.messages)

    def pending(self, key: Key, serde: SerializerProtocol, only: str | None = None) -> list[PendingWrite]:
        """The writes on top of a checkpoint, to all channels or one, in the order that they apply in."""
        writes = sorted(
            self.writes.get(key, {}).items(), key=lambda each: writes_sort_key(each[1][0], *each[0])
        )
        return [
            (task, channel, self.unpack(value, serde))
            for (task, _), (_, channel, value) in writes
            if only in (None, channel)
        ]

    def tuple_at(self, key: Key, serde: SerializerProtocol) -> CheckpointTuple | None:
        """A checkpoint as LangGraph takes it."""
        if (record := self.checkpoints.get(key)) is None:
            return None
        values = {name: self.unpack(value, serde) for name, value in record["values"].items()}
        return CheckpointTuple(
            config_of(self.meta.id, *key),
            self.unpack(record["checkpoint"], serde) | {"id": key[1], "channel_values": values},
            self.unpack(record["metadata"], serde),
            config_of(self.meta.id, key[0], record["parent"]) if record["parent"] else None,
            self.pending(key, serde),
        )

    def delta_history(self, key: Key, channel: str, serde: SerializerProtocol) -> DeltaChannelHistory:
        """The writes that lead to a checkpoint, from the last ancestor that has the channel's value."""
        history: DeltaChannelHistory = {"writes": []}
        for ancestor in self.ancestors(key):
            history["writes"][:0] = self.pending(ancestor, serde, channel)
            if seed := self.checkpoints[ancestor]["values"].get(channel):
                history["seed"] = self.unpack(seed, serde)
                break
        return history
