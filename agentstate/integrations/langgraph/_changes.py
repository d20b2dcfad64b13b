"""The entries that each change to a thread comes down to."""

from collections.abc import Collection, Sequence
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, ChannelVersions, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import INTERRUPT

from agentstate import (
    Compaction,
    Custom,
    Interrupt,
    InterruptState,
    Label,
    Message,
    Rewind,
    SessionEntry,
)
from agentstate.integrations.langgraph._messages import EXTRA
from agentstate.integrations.langgraph._plain import Json
from agentstate.integrations.langgraph._thread import NAME, Key, Thread, entry_of, is_sealing, record_of
from agentstate.integrations.langgraph._values import Packer, numbers_in

Batch = tuple[list[SessionEntry], bool]  # Entries, and whether they hold only for the log as it was seen.


def checkpoint_batch(
    thread: Thread,
    serde: SerializerProtocol,
    parent: Key,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    new_versions: ChannelVersions,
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
    said = [
        number
        for name in new_versions
        if name not in values and not name.startswith("__")
        for _, _, value in thread.pending(parent, serde, name)
        for number in numbers_in(packer.pack(value, add=True))
    ]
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
    entries: list[SessionEntry] = [
        entry_of({"number": number, "fields": frozen.fields, "blob": frozen.blob}, serde)
        if is_sealing(serde)
        else message
        for number, frozen, message in packer.added
    ]
    entries.append(entry_of(record, serde))
    if thread.is_marked and not parent[0] and "" < thread.interrupted_at < checkpoint["id"]:
        entries.append(Interrupt())
    return entries, True


def writes_batch(
    thread: Thread,
    serde: SerializerProtocol,
    key: Key,
    writes: Sequence[tuple[str, Any]],
    task: str,
    path: str,
) -> Batch:
    """A task's writes. An interrupt also marks the session, so that `store.prune` spares it."""
    packer = Packer(serde, thread.messages, thread.next_number)
    packed: list[list[Any]] = [
        [WRITES_IDX_MAP.get(channel, index), channel, packer.pack(value)]
        for index, (channel, value) in enumerate(writes)
    ]
    record = {"ns": key[0], "id": key[1], "task": task, "path": path, "writes": packed}
    entries: list[SessionEntry] = [entry_of(record, serde)]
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
            (entry.extra or {}).get(EXTRA, {}) if isinstance(entry, Message) else record_of(entry, serde)
        )
        if "number" in record:
            return entry if record["number"] in numbers else None
        if "id" in record and (key := (record["ns"], record["id"])) in dropped:
            return None
        if "checkpoint" in record and (record["ns"], record["parent"]) in dropped:
            return entry_of(thread.checkpoints[key], serde)
        return entry

    entries = [rewritten(entry) for entry in log]
    if thread.is_marked and ("", thread.interrupted_at) in dropped:
        entries.append(Interrupt())
    if any(map(_names_positions, log)):
        return [entry or Custom(NAME) for entry in entries]
    return [entry for entry in entries if entry]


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
