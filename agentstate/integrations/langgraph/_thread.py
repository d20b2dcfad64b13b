"""A LangGraph thread as a session's log: an index of it, and the entries that each change adds. No I/O."""

import threading
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
    writes_sort_key,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import INTERRUPT

from agentstate import (
    Compaction,
    Custom,
    Interrupt,
    InterruptState,
    Label,
    LoadedSession,
    Message,
    Rewind,
    RunMark,
    RunSuperseded,
    SessionEntry,
    SessionMeta,
    StorageError,
)
from agentstate.context.langgraph import EXTRA, NAME, numbers_in
from agentstate.integrations.langgraph._values import (
    Frozen,
    Json,
    Numbered,
    Packed,
    Packer,
    from_blob,
    to_blob,
    unpack,
)
from agentstate.records.runs import closing_for_copy, open_mark

ENTRY_TYPES = ("message", "interrupt", RunMark, f"custom:{NAME}")

Key: TypeAlias = tuple[str, str]  # A namespace and a checkpoint id.
Batch = tuple[list[SessionEntry], bool]  # Entries, and whether they hold only for the log as it was seen.


def _is_sealing(serde: SerializerProtocol) -> bool:
    """Whether everything has to go through the serializer. Any but the standard one may be encrypting."""
    return type(serde) is not JsonPlusSerializer


def _entry_of(record: Json, serde: SerializerProtocol) -> Custom:
    """The entry that stores a record."""
    return Custom(NAME, {"sealed": to_blob(serde, record)} if _is_sealing(serde) else record)


def _record_of(entry: SessionEntry, serde: SerializerProtocol) -> Json:
    """The inverse of `_entry_of`. It is empty for an entry that is not the saver's."""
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
        self.has_run = False
        self.is_copy = False  # Nothing was written since it was copied from another saver.
        # The checkpoints of a deleted session with this id, and their successors.
        self.deleted: set[str] = set()
        self.was_just_deleted = False  # No graph has started on the thread since.

    def successor(self, meta: SessionMeta) -> "Thread":
        """An empty index for the log that has taken this one's place, which may be none."""
        thread = Thread(self.meta.id)
        thread.deleted = self.deleted
        if meta.created_at != self.meta.created_at:
            thread.deleted = self.deleted | {id for _, id in [*self.checkpoints]}
            thread.was_just_deleted = True
        return thread

    def check_not_deleted(self, checkpoints: Collection[str], new: str | None = None) -> None:
        """Stop a graph that goes on from a deleted session: its next checkpoint would bring all the state back."""
        gone = self.deleted.intersection(checkpoints)
        if (gone and gone - {id for _, id in self.checkpoints}) or (
            self.was_just_deleted and not self.meta.sequence
        ):
            self.deleted.update([new] if new else [])
            raise RunSuperseded(f"thread {self.meta.id!r} was deleted, so this run cannot go on")

    def is_same_log(self, meta: SessionMeta) -> bool:
        """Whether this is an index of the log that `meta` describes, at whatever length."""
        same = (meta.generation, meta.created_at) == (self.meta.generation, self.meta.created_at)
        return same or not self.meta.sequence

    def catch_up(self, loaded: LoadedSession, serde: SerializerProtocol) -> None:
        """Take in the entries that are new. Another caller may have brought some of them already."""
        if loaded.meta.sequence > self.meta.sequence:
            new = [each for each in loaded.entries if (each.position or 0) >= self.meta.entry_count]
            for entry, record in [(entry, _record_of(entry, serde)) for entry in new]:
                self._take(entry, record)
            self.meta = loaded.meta

    def take_all(self, entries: list[SessionEntry], serde: SerializerProtocol) -> list[SessionEntry]:
        """Take in entries that are not stored yet, and return them. Only for an index that nobody shares."""
        for entry in entries:
            self._take(entry, _record_of(entry, serde))
        return entries

    def _take(self, entry: SessionEntry, record: Json) -> None:
        if "id" in record:
            self.is_copy = "copied" in record
        if isinstance(entry, Interrupt):
            self.is_marked = entry.state is not None
        elif isinstance(entry, RunMark):
            self.has_run = entry.is_open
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


def checkpoint_batch(
    thread: Thread,
    serde: SerializerProtocol,
    parent: Key,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    new_versions: ChannelVersions,
    *,
    copied: bool = False,
) -> Batch:
    """A checkpoint, after the messages that it is the first to hold.

    Only checkpoints add to the conversation: they arrive in order, while a task's writes can overtake them.
    """
    packer = Packer(serde, thread.messages, thread.next_number)
    values = {
        name: packer.pack(value, add=not name.startswith("__"))
        for name, value in checkpoint["channel_values"].items()
    }
    # A delta channel has no value here, only the writes that led to it.
    changes = [
        change
        for name in new_versions
        if name not in values and not name.startswith("__")
        for _, _, value in thread.pending(parent, serde, name)
        for change in _changes(packer, value)
    ]
    said = [change for change in changes if isinstance(change, int)]
    before = thread.checkpoints.get(parent, {}).get("values", {})
    rest = {name: value for name, value in checkpoint.items() if name not in ("id", "channel_values")}
    record = {
        "ns": parent[0],
        "id": checkpoint["id"],
        "parent": parent[1],
        "checkpoint": packer.pack(rest),
        "metadata": packer.pack(metadata),
        # None stands for the parent's value. Unlike ==, repr tells 1 from True.
        "values": {
            name: None if repr(value) == repr(before.get(name)) else value for name, value in values.items()
        },
        "said": said,
        "next": packer.next_number,
    }
    record |= ({"changes": changes} if changes != said else {}) | ({"copied": True} if copied else {})
    entries: list[SessionEntry] = [
        _entry_of({"number": number, "fields": frozen.fields, "blob": frozen.blob}, serde)
        if _is_sealing(serde)
        else message
        for number, frozen, message in packer.added
    ]
    entries.append(_entry_of(record, serde))
    if thread.is_marked and not parent[0] and "" < thread.interrupted_at < checkpoint["id"]:
        entries.append(Interrupt())
    return entries, True


def _changes(packer: Packer, write: Any) -> Iterator[int | str]:
    """The number of each message that a write adds, and the id of each that it removes, in order."""
    for removes, group in groupby(
        write if type(write) is list else [write], lambda each: type(each) is RemoveMessage
    ):
        items = [*group]
        yield from [each.id for each in items] if removes else numbers_in(packer.pack(items, add=True))


def writes_batch(
    thread: Thread,
    serde: SerializerProtocol,
    key: Key,
    writes: Sequence[tuple[str, Any]],
    task: str,
    path: str,
    *,
    copied: bool = False,
) -> Batch:
    """A task's writes. An interrupt also marks the session, so that `store.prune` spares it."""
    packer = Packer(serde, thread.messages, thread.next_number)
    packed: list[list[Any]] = [
        [WRITES_IDX_MAP.get(channel, index), channel, packer.pack(value)]
        for index, (channel, value) in enumerate(writes)
    ]
    record: Json = {"ns": key[0], "id": key[1], "task": task, "path": path, "writes": packed}
    record |= {"copied": True} if copied else {}
    entries: list[SessionEntry] = [_entry_of(record, serde)]
    pauses = not key[0] and key[1] >= thread.latest.get("", "") and INTERRUPT in dict(writes)
    if pauses:
        entries.append(Interrupt(InterruptState()))
    return entries, pauses or any(True for *_, value in packed for _ in numbers_in(value))


def keeping(
    thread: Thread, serde: SerializerProtocol, log: list[SessionEntry], wanted: Collection[Key]
) -> list[SessionEntry]:
    """The log with only these checkpoints and what they need. Entries that are not the saver's stay."""
    kept = {needed for key in wanted for needed in _with_delta_ancestors(thread, serde, key)}
    dropped = thread.checkpoints.keys() - kept
    numbers = {number for key in kept for number in thread.checkpoints[key]["said"]}
    values = [value for key in kept for value in thread.checkpoints[key]["values"].values()]
    values += [write[2] for key in thread.writes.keys() - dropped for write in thread.writes[key].values()]
    numbers.update(number for value in values for number in numbers_in(value))

    def rewritten(entry: SessionEntry) -> SessionEntry | None:
        record: Json = (
            (entry.extra or {}).get(EXTRA, {}) if isinstance(entry, Message) else _record_of(entry, serde)
        )
        if "number" in record:
            return entry if record["number"] in numbers else None
        if "id" in record and (key := (record["ns"], record["id"])) in dropped:
            return None
        if "checkpoint" in record and (record["ns"], record["parent"]) in dropped:
            return _entry_of(thread.checkpoints[key], serde)
        return entry

    entries = [rewritten(entry) for entry in log]
    if thread.is_marked and ("", thread.interrupted_at) in dropped:
        entries.append(Interrupt())
    run = open_mark(log)
    if run and run.framework and run.event == "paused" and thread.key("", None) in dropped:
        entries += closing_for_copy(log)  # Nothing is left that could go on with a decision.
    if run or any(map(_names_positions, log)):
        return [entry or Custom(NAME) for entry in entries]
    stay = [at for at, entry in enumerate(entries) if entry]
    return [entry._moved(lambda at: bisect_left(stay, at)) for entry in entries if entry]


def _names_positions(entry: SessionEntry) -> bool:
    return isinstance(entry, Label | Compaction | Rewind) or (
        isinstance(entry, Interrupt) and bool(entry.context)
    )


def _with_delta_ancestors(thread: Thread, serde: SerializerProtocol, key: Key) -> list[Key]:
    """A checkpoint, and the ancestors that its delta channels are rebuilt from."""
    record = thread.checkpoints[key]
    counters = thread.unpack(record["metadata"], serde).get("counters_since_delta_snapshot") or {}
    missing = set(counters) - record["values"].keys()
    keys = [key]
    for ancestor in thread.ancestors(key):
        if not missing:
            break
        keys.append(ancestor)
        missing -= thread.checkpoints[ancestor]["values"].keys()
    return keys
