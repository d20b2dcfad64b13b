"""A history as a compaction leaves it."""

from collections import defaultdict
from collections.abc import Iterable

from agentstate.context import notes
from agentstate.context.valid import Repair, View, is_reasoning, valid_view, with_parts
from agentstate.records.entries import Compaction, Message
from agentstate.records.parts import Part
from agentstate.store.views import position_of


def compacted_view(messages: Iterable[Message], compaction: Compaction | None) -> View:
    """The valid view of messages that have positions. A compaction with no position comes after them all."""
    if compaction is None:
        return valid_view(messages)
    kept = set(compaction.kept)
    stubs: dict[int, dict[int, Part]] = defaultdict(dict)
    for stub in compaction.stubs:
        stubs[stub.position][stub.index] = stub.part
    head: list[Message] = []
    tail: list[Message] = []
    later: list[Message] = []
    repairs: list[Repair] = []
    lost_reasoning = False
    for message in messages:
        position = position_of(message)
        if compaction.position is not None and position > compaction.position:
            later.append(message)
        elif position in kept or not compaction.start <= position < compaction.end:
            parts = [stubs[position].get(index, part) for index, part in enumerate(message.parts)]
            # A signature covers all that came before it, and that has just changed.
            plain = [part for part in parts if not is_reasoning(part)]
            if len(plain) < len(parts):
                repairs.append(Repair("reasoning", position, "left out reasoning from before the compaction"))
            lost_reasoning = len(plain) < len(parts) or (lost_reasoning and not _is_prompt(message))
            if plain:
                (head if position < compaction.end else tail).append(with_parts(message, plain))
    if lost_reasoning and tail and (tail[-1].tool_results or tail[-1].tool_calls):
        # With thinking on, a tool loop must start with its thinking. A user turn ends that loop.
        rest = next((index for index, message in enumerate(later) if not message.tool_results), len(later))
        later.insert(rest, notes.note(notes.COMPACTED))
    summary = [notes.note(compaction.summary)] if compaction.summary else []
    view = valid_view([*head, *summary, *tail, *later])
    return View(view.messages, repairs + view.repairs)


def _is_prompt(message: Message) -> bool:
    return message.role == "user" and not message.tool_results
