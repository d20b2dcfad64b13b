"""Deciding what to shorten and what to fold. Nothing here waits, writes or calls a model."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from msgspec.structs import replace

from agentstate.compaction import uploads
from agentstate.compaction.digest import LEAST_REQUEST, Digest, Notes
from agentstate.compaction.facts import REQUESTS, Fact, facts_of, merged, request_of
from agentstate.compaction.stubs import sparing, stubs_for
from agentstate.compaction.tokens import (
    MESSAGE_TOKENS,
    CountTokens,
    arguments_text,
    largest,
    part_tokens,
    view_tokens,
)
from agentstate.context import links
from agentstate.context.source import compacted_view
from agentstate.context.turns import INTERRUPTED, Exchange, exchanges, last_prompt
from agentstate.context.valid import is_reasoning
from agentstate.errors import BudgetTooSmall
from agentstate.log.views import position_of
from agentstate.records.entries import Compaction, Message, Stub
from agentstate.records.parts import Text

_STUB_LENGTH = 120
_LARGE_TOKENS = 100  # What a stub must save to be worth the loss.
_REMEMBERED_LENGTH = 8000  # Of a summary that is passed on even if one crowded view has no room for it.
_MOST_LINKED = 40  # Exchanges. The calls of a longer program become plain calls when its start is folded.
_DIGEST_SHARE = 0.3
_TOLD_IN_VIEW = ("user", "assistant", "call", "file")  # What a message with stubs still says itself.
_SMALL_DIGEST = 2400  # In a small room, notes are worth more than old turns, up to this many tokens.


@dataclass(eq=False)
class Block:
    """An exchange, and what becomes of it."""

    exchange: Exchange
    anchored: bool = False
    pinned: bool = False
    folded: bool = False
    stubs: list[Stub] = field(default_factory=list)

    @cached_property
    def positions(self) -> list[int]:
        return [position_of(message) for message in self.exchange.messages]

    @cached_property
    def facts(self) -> list[Fact]:
        """What its originals say."""
        return facts_of(self.exchange)

    @cached_property
    def request(self) -> str:
        """What the user asks for in it, if anything."""
        return "\n".join(filter(None, map(request_of, self.exchange.messages)))

    def size(self, count: CountTokens) -> int:
        """Its tokens in a view, with its stubs in place."""
        stubs = {(stub.position, stub.index): stub.part for stub in self.stubs}
        size = 0
        for message in self.exchange.messages:
            parts = (
                stubs.get((position_of(message), index), part) for index, part in enumerate(message.parts)
            )
            size += MESSAGE_TOKENS + sum(part_tokens(part, count) for part in parts if not is_reasoning(part))
        unanswered = sum(len(each.tool_calls) - len(each.tool_results) for each in self.exchange.messages)
        return size + max(0, unanswered) * (MESSAGE_TOKENS + count(INTERRUPTED))


class Plan:
    """One compaction. `lay_out` chooses what leaves the view, and `entry` fills the room that is left."""

    def __init__(
        self,
        messages: list[Message],
        previous: Compaction | None,
        pins: Collection[int],
        anchor: int,
        count: CountTokens,
        *,
        last_uploads_only: bool = False,
    ) -> None:
        self._count = count
        self._previous = previous = previous or Compaction()
        self._was_stubbed = {stub.position for stub in previous.stubs}
        self.earlier = Digest.of(previous.memory, previous.summary)
        self._blocks = _blocks_of(messages, previous, set(pins), anchor)
        spoken = [at for at, block in enumerate(self._blocks) if block.exchange.messages[0].role != "system"]
        start = (
            last_prompt([block.exchange.messages[0] for block in self._blocks]) if last_uploads_only else 0
        )
        self._uploads = uploads.fresh([block.exchange for block in self._blocks[start:]])
        unseen = {position for position, _ in self._uploads}
        first = next((at for at in spoken if not unseen.isdisjoint(self._blocks[at].positions)), None)
        self._newest = _needed(self._blocks, spoken[-1] if first is None else first) if spoken else []
        older = [block for block in self._blocks if block not in self._newest]
        self._held = [block for block in older if block.anchored or block.pinned]
        self._free = [block for block in older if not (block.anchored or block.pinned)]
        self._requests = [block for block in self._blocks if block.request]
        self._pending = links.pending(each for block in self._newest for each in block.exchange.messages)
        self._limit = 0
        self.summary_tokens = 0
        self.shows_facts = False
        self.digest = self.earlier  # After `entry`: all that is known of what was folded or shortened.

    @property
    def folded(self) -> list[Message]:
        """The messages that leave the view this time."""
        return [message for block in self._free if block.folded for message in block.exchange.messages]

    def lay_out(self, budget: int, target: float, *, written: bool) -> None:
        """Choose the stubs and the span to fold. `written` leaves room for a written summary."""
        self._lay_out(budget, target, 0, written=False)
        asked = 0
        if self._is_request_folded():
            latest = next(fact for fact in reversed(self._everything) if fact.kind in REQUESTS)
            asked = self._count(latest.text)
        if asked or (written and self.folded):
            self._lay_out(budget, target, asked, written=written and bool(self.folded))
        if not asked and self._is_request_folded():  # The summary has taken its place.
            self._lay_out(budget, target, self._count(self._requests[-1].request), written=written)

    def _is_request_folded(self) -> bool:
        """Whether the request in hand has left the view, this time or earlier."""
        latest = self._requests[-1] if self._requests else None
        if latest and (
            latest.positions[0] >= self._previous.end or self._previous.start >= self._previous.end
        ):
            return latest.folded
        return any(fact.kind in REQUESTS for fact in self.earlier.facts) or bool(latest and latest.folded)

    @cached_property
    def _everything(self) -> list[Fact]:
        return self._facts([*self._free, *self._newest])

    def _lay_out(self, budget: int, target: float, asked: int, *, written: bool) -> None:
        """`asked` is the size of the request in hand, if the notes have to quote it. That comes on top of them."""
        for block in self._blocks:
            block.stubs = []
        for block in self._free:
            block.folded = True
        finished = self._shorten_finished(budget, asked)
        # What was shortened while it was the newest may be too large ever to be shown whole.
        cuttable = [
            block
            for block in self._held
            if self._was_stubbed.intersection(block.positions) and block not in finished
        ]
        fixed = sum(
            block.size(self._count) for block in self._held if block.exchange.said and block not in cuttable
        )
        asked = max(0, min(asked, (budget - fixed) * 3 // 5))
        room = max(0, int((budget - fixed - asked) * target))
        share = max(int(room * _DIGEST_SHARE), min(_SMALL_DIGEST, room * 3 // 4))
        if not written:
            notes = Notes(self._everything, share, self._count)
            share = min(
                share, self._count(Digest(self.earlier.summary, notes.best(len(notes))).render(0, 0)) + 30
            )
        room, share = room + asked, share + asked
        least = self._fit(cuttable + self._newest, budget, fixed, room, share, asked)
        self._limit = min(budget, max(fixed + room, least + share))
        self._keep_recent(self._limit - least - share)
        # Sizes of single exchanges miss some synthetic turns, so the whole view has the last word.
        shown = [block for block in self._free if not block.folded]

        def fits(number: int) -> bool:
            for index, block in enumerate(reversed(shown)):
                block.folded = index >= number
            return self._bare_tokens() <= max(least, self._limit - asked - (share - asked) * 3 // 4)

        fits(largest(len(shown), fits))
        self.summary_tokens = max(0, min(share, self._limit - self._bare_tokens()) - asked) * 3 // 5

    def _shorten_finished(self, budget: int, asked: int) -> list[Block]:
        """Cut anchored requests that later ones have followed, if they leave the work in hand too little room."""
        latest = self._requests[-1] if self._requests and not asked else None
        finished = [
            block
            for block in self._requests
            if block in self._held and not block.pinned and block is not latest and not block.exchange.results
        ]
        if latest in self._newest and latest:
            asked = latest.size(self._count)
        others = sum(block.size(self._count) for block in self._held if block not in finished)
        spare = budget - others - asked - min(budget // 3, 2 * _SMALL_DIGEST)

        def fits(length: int) -> bool:
            for block in finished:
                parts = {position_of(message): message.parts for message in block.exchange.messages}
                stubs = stubs_for(block.exchange.messages, length, speech=True)
                block.stubs = [stub for stub in stubs if isinstance(parts[stub.position][stub.index], Text)]
            return sum(block.size(self._count) for block in finished) <= spare

        if sum(block.size(self._count) for block in finished) > spare:
            fits(max(largest(8 * budget, fits), min(LEAST_REQUEST, budget * 4)))
        # One that is still too large, if it was cut before, is left to be cut with the newest exchange.
        return [block for block in finished if block.size(self._count) <= max(spare, budget // 4)]

    def _fit(self, blocks: list[Block], budget: int, fixed: int, room: int, share: int, asked: int) -> int:
        """Shorten blocks that must stay, if they have to be. Returns the tokens of the smallest view."""
        whole = self._bare_tokens()
        has_results = any(block.exchange.results for block in blocks)
        most = max(budget - share, (budget + min(fixed, budget) - asked) // 2)
        if whole <= (most if has_results or asked else budget):
            return whole

        def cut_to(length: int) -> int:
            for block in blocks:
                results = keeps_results and block in self._newest
                block.stubs = uploads.stubs_around(
                    block.exchange.messages, length, self._uploads, results=results
                )
                block.stubs = sparing(block.stubs, block.exchange.messages, self._pending)
            return self._bare_tokens()

        # A tool's media gives way if it must: an error would let one call stop the session for good.
        keeps_results = True
        keeps_results = cut_to(0) <= budget
        if (smallest := min(whole, cut_to(0))) > budget:
            raise BudgetTooSmall(
                f"the budget is {budget} tokens, but the system prompt, the anchored and pinned messages "
                f"({fixed} together) and the shortened newest exchange need {smallest}: raise the budget, "
                f"lower `anchor` or pin less{uploads.blame(self._uploads, self._count)}"
            )
        if smallest == whole:
            for block in blocks:
                block.stubs = []
            return whole
        goal = min(budget, max(smallest, fixed + room - share))
        return cut_to(largest(8 * room, lambda length: cut_to(length) <= goal))

    def _keep_recent(self, room: int) -> None:
        """Bring back the latest exchanges that fit, with stubs in all but the very latest."""
        start, end = self._previous.start, self._previous.end
        candidates = [block for block in reversed(self._free) if start >= end or block.positions[0] >= end]
        sizes = []
        for block in candidates:
            whole = block.size(self._count)
            block.stubs = stubs_for(block.exchange.messages, _STUB_LENGTH, speech=False)
            if whole - block.size(self._count) < _LARGE_TOKENS:
                block.stubs = []
            sizes.append((whole, block.size(self._count)))
        spare = room - sum(short for _, short in sizes)
        if spare < 0:  # Something is folded anyway, so recent results are worth more than old stubs.
            spare = room // 2
        for block, (whole, short) in zip(candidates, sizes, strict=True):
            if short > room:
                break
            spare -= whole - short
            if spare >= 0 and whole <= room and not self._was_stubbed.intersection(block.positions):
                block.stubs = []
            block.folded = False
            room -= short if block.stubs else whole

    def entry(self, summary: str, is_current: bool) -> Compaction:
        """The compaction, with as much of the summary and of the facts as there is room for.

        `is_current` says that the summary covers all that is folded, so that the notes need not retell it.
        """
        entry = self._bare()
        bare = self._view(entry)
        room = self._limit - view_tokens(bare, self._count)
        room += self._count(entry.summary) if entry.summary else -MESSAGE_TOKENS

        def render(text: str, facts: list[Fact]) -> str:
            return Digest(text, facts).render(entry.start, entry.end)

        known = self._facts(block for block in self._blocks if block.folded or block.stubs)
        shown = [block for block in self._blocks if not block.folded]
        told = {fact for block in shown if block.stubs for fact in block.facts if fact.kind in _TOLD_IN_VIEW}
        told |= {fact._replace(kind="task") for fact in told if fact.kind == "user"}
        told -= {*self.earlier.facts, *(fact for block in self._free if block.folded for fact in block.facts)}
        calls = [arguments_text(call) for message in bare for call in message.tool_calls]
        # With nothing but anchors, a note would displace them. Before an open hosted call, it would void the
        # signature of the thinking that the call needs.
        is_open = bool(links.server_calls(self._pending))
        missing = (
            [fact for fact in known if fact not in told]
            if entry.summary or not (self._blocks[-1].anchored or is_open)
            else []
        )

        notes = Notes(
            missing,
            room,
            self._count,
            visible="\n".join([*(message.text for message in bare), *calls]),
            later=[fact for block in shown if not block.anchored for fact in block.facts],
            in_hand=self._is_request_folded(),
            summarized=bool(summary) and is_current,
        )

        remembered = summary
        if summary:
            asked = self._count(render("", notes.best(notes.essential))) if notes.essential else 0
            for_summary = max((room - asked) * 3 // 4, room - self._count(render("", notes.best(len(notes)))))
            length = largest(
                len(summary), lambda n: self._count(render(_start(summary, n), [])) <= for_summary
            )
            remembered, summary = _start(summary, max(length, _REMEMBERED_LENGTH)), _start(summary, length)
        chosen = notes.fitting(lambda facts: self._count(render(summary, facts)) <= room)
        text = render(summary, chosen) if chosen or summary or entry.summary else ""
        self.shows_facts = bool(chosen)
        self.digest = Digest(remembered, known)
        # Stubbed messages are read again next time, so only the facts of folded ones are passed on.
        memory = Digest(remembered, self._facts(block for block in self._free if block.folded)).to_memory()
        return replace(entry, summary=text, memory=memory, removed_count=len(self.folded))

    def _facts(self, blocks: Iterable[Block]) -> list[Fact]:
        found = list(self.earlier.facts)
        for block in blocks:
            opens = block in self._requests[:1] and not any(fact.kind in REQUESTS for fact in found)
            for fact in block.facts:
                if fact.kind != "user":
                    found.append(fact)
                elif not (block.anchored or block.pinned):  # It stays in view, and is no later request.
                    found.append(fact._replace(kind="task") if opens else fact)
        return merged(found)

    def _bare(self) -> Compaction:
        """The compaction as it is laid out now, with only a heading for a summary."""
        folded = [position for block in self._free if block.folded for position in block.positions]
        if self._previous.start < self._previous.end:
            folded += [self._previous.start, self._previous.end - 1]
        first = next((block for block in self._blocks if not block.anchored), self._blocks[-1])
        start, end = (min(folded), max(folded) + 1) if folded else (first.positions[0],) * 2
        shown = [block for block in self._blocks if not block.folded]
        return Compaction(
            Digest("", []).render(start, end) if folded else "",
            start,
            end,
            kept=[position for block in shown for position in block.positions if start <= position < end],
            stubs=[stub for block in shown for stub in block.stubs],
        )

    def _view(self, entry: Compaction) -> list[Message]:
        shown = (message for block in self._blocks if not block.folded for message in block.exchange.messages)
        return compacted_view(shown, entry).messages

    def _bare_tokens(self) -> int:
        return view_tokens(self._view(self._bare()), self._count)


def _start(text: str, length: int) -> str:
    return text if length >= len(text) else text[:length] + "..." * bool(length)


def _blocks_of(messages: list[Message], previous: Compaction, pins: set[int], anchor: int) -> list[Block]:
    """The exchanges that are in view or pinned. None reaches across an edge of the earlier summary."""
    start, end = (previous.start, previous.end) if previous.start < previous.end else (0, 0)
    before = [message for message in messages if position_of(message) < start]
    within = [message for message in messages if start <= position_of(message) < end]
    after = [message for message in messages if position_of(message) >= end]
    kept = pins.union(previous.kept)
    blocks = [Block(exchange) for exchange in exchanges(before)]
    head = len(blocks) if start < end else len(messages)
    blocks += [block for block in map(Block, exchanges(within)) if kept.intersection(block.positions)]
    blocks += map(Block, exchanges(after))
    left, leading = anchor, True
    for index, block in enumerate(blocks):
        leading = leading and block.exchange.messages[0].role == "system"
        block.anchored = index < head and (leading or left > 0)
        block.pinned = not pins.isdisjoint(block.positions)
        left -= 0 if leading or not block.exchange.said else len(block.positions)
    for block, then in reversed([*pairwise(blocks)]):  # An approval stays only with the call that it led to.
        then.pinned = then.pinned or (block.pinned and _has_approval(block))
    for group in set(links.groups(block.exchange.messages for block in blocks)):
        linked = blocks[group.start : group.stop]
        if 1 < len(linked) <= _MOST_LINKED and any(block.anchored or block.pinned for block in linked):
            for block in linked:
                block.pinned = True
    return blocks


def _has_approval(block: Block) -> bool:
    return any(links.approves(part) for message in block.exchange.results for part in message.parts)


def _needed(blocks: list[Block], newest: int) -> list[Block]:
    """The newest blocks, after those that they depend on and the one with a server's latest summary."""
    group = links.groups(block.exchange.messages for block in blocks)[newest]
    indexes = {*range(group.start, newest)} if len(group) <= _MOST_LINKED else set()
    spoke = [index for index, block in enumerate(blocks) if block.exchange.messages[0].role == "assistant"]
    indexes |= {index for index in spoke[-1:] if index < newest and _has_approval(blocks[index])}
    summaries = [
        index
        for index, block in enumerate(blocks[:newest])
        if any(links.rule_of(part).summary for message in block.exchange.said for part in message.parts)
    ]
    earlier = [blocks[index] for index in sorted(indexes.union(summaries[-1:]))]
    return [block for block in earlier if not (block.anchored or block.pinned)] + blocks[newest:]
