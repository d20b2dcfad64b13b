"""A history as a compaction leaves it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from agentstate.context import links, turns
from agentstate.context.langgraph import Conversation, load_conversation, number_of
from agentstate.context.light import LightCopies
from agentstate.context.turns import CANCELLED, COMPACTED
from agentstate.context.valid import Repair, View, is_reasoning, valid_view, with_parts
from agentstate.errors import SequenceConflict
from agentstate.log import views
from agentstate.log.base import SessionLog
from agentstate.log.views import position_of
from agentstate.records.chat_extras import with_extras_as_parts
from agentstate.records.entries import Compaction, Message
from agentstate.records.meta import SessionMeta
from agentstate.records.parts import Part, Thinking, ToolResult


@dataclass
class Compacted:
    """A history as a compaction leaves it, before it is made valid.

    Attributes:
        earlier: What stands for the messages before the compaction.
        note: What has to follow the results that are still to come.
        later: The messages since.
    """

    earlier: list[Message] = field(default_factory=list)
    later: list[Message] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    note: Message | None = None

    def messages(self, more: Sequence[Message] = ()) -> list[Message]:
        """All of them in order, with `more` at the end."""
        later = [*self.later, *more]
        if self.note:
            rest = next((at for at, message in enumerate(later) if not turns.is_answer(message)), len(later))
            later.insert(rest, self.note)
        return self.earlier + later

    def view(self) -> View:
        """What the model is shown."""
        view = valid_view(self.messages())
        return View(view.messages, self.repairs + view.repairs)


def compacted_view(messages: Iterable[Message], compaction: Compaction | None) -> View:
    """The valid view of messages that have positions. A compaction with no position comes after them all."""
    return _compacted(messages, compaction).view()


def _compacted(messages: Iterable[Message], compaction: Compaction | None) -> Compacted:
    if compaction is None:
        return Compacted(later=[*messages])
    kept = set(compaction.kept)
    earlier: list[Message] = []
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
            earlier.append(message)
    earlier = _stubbed(earlier, compaction)
    # No note may follow an open hosted call, so its thinking stays for as long as the signature holds.
    prompt = max((at for at, message in enumerate(earlier) if is_prompt(message)), default=0)
    is_open = bool(links.server_calls(links.pending(earlier[prompt:])))
    is_signed = is_open and _spares_reasoning(earlier, compaction)
    for _, group in groupby(earlier, lambda message: message.role):
        run = [*map(with_extras_as_parts, group)]
        is_needed = any(links.rule_of(part).needs_reasoning for message in run for part in message.parts)
        lost_reasoning = lost_reasoning and not is_needed
        for message in run:
            position, parts = position_of(message), message.parts
            # A signature covers all that came before it, and that has just changed. The reasoning that hosted
            # items need is tied to them alone.
            plain = [
                part
                for part in parts
                if is_signed or not is_reasoning(part) or (is_needed and links.leads_items(part))
            ]
            if len(plain) < len(parts):
                repairs.append(Repair("reasoning", position, "left out reasoning from before the compaction"))
            lost_reasoning = len(plain) < len(parts) or (lost_reasoning and not is_prompt(message))
            if plain:
                (head if position < compaction.end else tail).append(with_parts(message, plain))
    # With thinking on, a tool loop must start with its thinking. A user turn ends that loop.
    note = None
    if lost_reasoning and tail and (tail[-1].tool_results or tail[-1].tool_calls):
        note = turns.note(f"{COMPACTED}\n{CANCELLED}" if is_open else COMPACTED)
    summary = [turns.note(compaction.summary)] if compaction.summary else []
    return Compacted([*head, *summary, *tail], later, repairs, note)


def _spares_reasoning(messages: list[Message], compaction: Compaction) -> bool:
    """Whether all that a compaction changes comes after the last reasoning."""
    last = max((position_of(each) for each in messages if any(map(is_reasoning, each.parts))), default=-1)
    is_folded = compaction.summary or compaction.start < compaction.end
    return not is_folded and all(stub.position > last for stub in compaction.stubs)


def _stubbed(messages: list[Message], compaction: Compaction) -> list[Message]:
    """The messages with their stubs in place, and without what depends on a block that a stub has replaced."""
    stubs: dict[int, dict[int, Part]] = defaultdict(dict)
    for stub in compaction.stubs:
        stubs[stub.position][stub.index] = stub.part
    gone: set[tuple[str, str]] = set()
    shown: list[Message] = []
    for message in messages:
        if own := stubs.get(position_of(message)):
            parts = [_with_outcome(own.get(index, part), part) for index, part in enumerate(message.parts)]
            for part, stub_part in zip(message.parts, parts, strict=True):
                if type(part) is type(stub_part):
                    continue
                # An approval that stayed without the call that it led to would be acted on again.
                gone |= {key for key in links.keys_of(part) if key[0] == "approval"}
                if links.rule_of(part).closes:  # So would a call that stayed without its result.
                    gone.add(links.pair_of(part))
                if shown and len(before := shown[-1].parts) == 1 and links.leads_items(before[0]):
                    shown[-1] = with_parts(shown[-1], [Thinking("", extra=before[0].extra)])
            message = with_parts(message, parts)
        shown.append(message)
    if compaction.start < compaction.end:  # The call that an approval led to may have been folded.
        head = [part for each in shown if position_of(each) < compaction.end for part in each.parts]
        if approved := {links.pair_of(part) for part in head if links.approves(part)}:
            calls = (part for each in shown for part in each.parts if not links.pair_of(part)[0])
            gone |= approved.difference(*map(links.keys_of, calls))
    for at, message in enumerate(shown if gone else ()):
        shown[at] = with_parts(message, [part for part in message.parts if links.pair_of(part) not in gone])
        if (
            at
            and not shown[at].parts
            and len(before := shown[at - 1].parts) == 1
            and links.leads_items(before[0])
        ):
            shown[at - 1] = with_parts(shown[at - 1], [Thinking("", extra=before[0].extra)])
    return shown


def _with_outcome(stub: Part, original: Part) -> Part:
    """Release 0.1.0 cut a shell's output as plain text, which lost its exit status."""
    if stub is original or not (isinstance(stub, ToolResult) and isinstance(original, ToolResult)):
        return stub
    if (commands := links.shell_commands(original)) and not links.shell_commands(stub):
        outputs = [each | {"stdout": "", "stderr": ""} for each in commands]
        outputs[0]["stdout"] = stub.text
        return replace(stub, content=json.dumps(outputs, ensure_ascii=False))
    return stub


def is_prompt(message: Message) -> bool:
    """Whether a message is a user's own turn, and carries no results."""
    return message.role == "user" and not turns.is_answer(message)


class Source(NamedTuple):
    """A session's latest compaction, and the originals of the messages that it leaves in the view."""

    meta: SessionMeta
    compaction: Compaction | None
    messages: list[Message]
    thread: Conversation | None = None

    def compacted(self) -> Compacted:
        """With the compaction applied."""
        messages = self.thread.arranged(self.messages) if self.thread else self.messages
        return _compacted(messages, self.compaction)


def is_in_thread(message: Message) -> bool:
    """Whether LangGraph's checkpoints decide where a message stands."""
    return bool(message.extra) and number_of(message) is not None


async def load_source(log: SessionLog, id: str) -> Source:
    """The source of the view, all as of one moment."""
    while True:
        with suppress(SequenceConflict):  # The log was replaced between two reads.
            latest = await views.load_live(log, id, [Compaction], last=1)
            meta, compaction = latest.meta, next(iter(views.readable(latest, Compaction)), None)
            light = LightCopies.of(compaction)
            messages = [*light.messages]
            for start, stop in light.unread(_spans(compaction, meta.entry_count)):
                messages += await live_messages(log, meta, start, stop)
            if light.messages:
                messages.sort(key=position_of)
            if not any(map(is_in_thread, messages)):
                return Source(meta, compaction, messages)
            thread = await load_conversation(log, meta)
            messages = [each for each in messages if not thread.leaves_out(each.position)]
            return Source(meta, compaction, messages, thread)


async def live_messages(log: SessionLog, seen: SessionMeta, start: int, stop: int) -> list[Message]:
    """As `views.load_live` finds them, or `SequenceConflict` if the log is no longer the one that was `seen`."""
    loaded = await views.load_live(log, seen.id, [Message], start=start, stop=stop)
    views.check_same_log(seen, loaded.meta)
    return views.readable(loaded, Message)


def _spans(compaction: Compaction | None, count: int) -> list[tuple[int, int]]:
    """The ranges of positions that are in view, with neighbours joined."""
    if compaction is None or compaction.start >= compaction.end:
        return [(0, count)]
    spans = [(0, compaction.start)]
    for start, stop in [*((at, at + 1) for at in sorted(compaction.kept)), (compaction.end, count)]:
        spans.append((spans.pop()[0] if spans[-1][1] == start else start, stop))
    return [(start, stop) for start, stop in spans if start < stop]
