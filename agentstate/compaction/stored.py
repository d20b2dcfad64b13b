"""Compacting a stored session: read the source of its view, plan, and append one entry."""

from functools import partial

from agentstate.compaction.compactor import CompactionResult, SummarizingCompactor
from agentstate.context.stored import Source, load_source
from agentstate.errors import InvalidValue, SequenceConflict, Unsupported
from agentstate.records.base import brief
from agentstate.records.entries import Compaction, Label, Rewind
from agentstate.records.meta import SessionMeta
from agentstate.store import views
from agentstate.store.log import SessionLog

PIN, UNPIN = "pin", "unpin"


async def compact(
    log: SessionLog, id: str, compactor: SummarizingCompactor, overflow: bool
) -> CompactionResult:
    """Compact if the view is past its budget. A rewind or another compaction meanwhile means planning again."""
    if not isinstance(compactor, SummarizingCompactor):
        raise InvalidValue(f"compactor must be a SummarizingCompactor, not {brief(compactor)}")
    while True:
        source = await load_source(log, id)
        pins = await _pins(log, source)
        try:
            return await compactor._compact(
                source.messages,
                source.compaction,
                pins,
                overflow=overflow,
                commit=partial(_commit, log, source.meta),
            )
        except SequenceConflict:
            continue


async def _pins(log: SessionLog, source: Source) -> set[int]:
    """The positions whose latest label, of those two, is a pin."""
    loaded = await views.load_live(log, source.meta.id, [Label], stop=source.meta.entry_count)
    latest = {
        label.target: label.text for label in views.readable(loaded, Label) if label.text in (PIN, UNPIN)
    }
    return {position for position, text in latest.items() if text == PIN and position is not None}


async def _commit(log: SessionLog, seen: SessionMeta, compaction: Compaction) -> None:
    try:
        await views.append_derived(log, seen, [compaction], [Rewind, Compaction])
    except Unsupported:  # A store that cannot check a sequence cannot be shared between writers anyway.
        await log.append(seen.id, [compaction])
