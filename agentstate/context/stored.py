"""Reading just the entries that the model's view needs, however long the log is."""

from typing import NamedTuple

from agentstate.context.compacted import compacted_view
from agentstate.context.valid import View
from agentstate.errors import SequenceConflict
from agentstate.records.entries import Compaction, Message
from agentstate.records.meta import SessionMeta
from agentstate.store import views
from agentstate.store.log import SessionLog


class Source(NamedTuple):
    """A session's latest compaction, and the originals of the messages that it leaves in the view."""

    meta: SessionMeta
    compaction: Compaction | None
    messages: list[Message]

    def view(self) -> View:
        """What the model is shown."""
        return compacted_view(self.messages, self.compaction)


async def load_source(log: SessionLog, id: str) -> Source:
    """The source of the view, all as of one moment."""
    while True:
        try:
            return await _load(log, id)
        except SequenceConflict:
            continue  # The log was replaced between two reads.


async def _load(log: SessionLog, id: str) -> Source:
    latest = await views.load_live(log, id, [Compaction], last=1)
    meta, compaction = latest.meta, next(iter(views.readable(latest, Compaction)), None)
    messages: list[Message] = []
    for start, stop in _spans(compaction, meta.entry_count):
        loaded = await views.load_live(log, id, [Message], start=start, stop=stop)
        views.check_same_log(meta, loaded.meta)
        messages += views.readable(loaded, Message)
    return Source(meta, compaction, messages)


def _spans(compaction: Compaction | None, count: int) -> list[tuple[int, int]]:
    """The ranges of positions that are in view, with neighbours joined."""
    if compaction is None or compaction.start >= compaction.end:
        return [(0, count)]
    spans = [(0, compaction.start)]
    for start, stop in [*((at, at + 1) for at in sorted(compaction.kept)), (compaction.end, count)]:
        spans.append((spans.pop()[0] if spans[-1][1] == start else start, stop))
    return [(start, stop) for start, stop in spans if start < stop]
