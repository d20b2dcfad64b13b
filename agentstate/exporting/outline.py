"""What a page for people shows, whatever the markup: a log as turns and notes, in bounded memory."""

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise

from msgspec.structs import replace

from agentstate.context.langgraph import DROPPED, Conversation, load_conversation, speaker
from agentstate.context.turns import pair
from agentstate.exporting.digests import Digest
from agentstate.log.views import live_spans, position_of
from agentstate.memory.items import Stored, live_entries
from agentstate.records.base import OWN_PREFIX, counted
from agentstate.records.damage import Lost
from agentstate.records.entries import (
    Compaction,
    Custom,
    Label,
    Message,
    ModelChange,
    Rewind,
    SessionEntry,
    State,
    ThinkingLevelChange,
    UnknownEntry,
    Usage,
    UsageTally,
)
from agentstate.records.json_text import dumps, fields, well_formed
from agentstate.records.meta import LoadOptions, SessionMeta, is_memory
from agentstate.records.parts import File, Media, Part, Text, Thinking, ToolCall, ToolResult
from agentstate.records.runs import Checkpoint, RunMark, StreamChunk, ToolStep, leaves_run_open
from agentstate.runs.journal import INTERRUPTED, WAITING, Call
from agentstate.runs.report import STATUS_WORDS, Report, decision
from agentstate.session import Session

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SAME_HANDS = ("sent", "delivered", "requeued", "reopened", "cancelling")
_MOST_HELD_BYTES = 8 * 1024 * 1024


@dataclass(eq=False)
class ToolUse:
    """A call with its result and what happened on the way. A result whose call is elsewhere has no `call`.

    Attributes:
        source: The message that holds the result. `anchor` names the result's own place in the page.
        standing: The call's status in words, if it is one of the open run's open calls.
        child: The id of its subagent's session, if it has one.
    """

    call: Call | None
    result: ToolResult | None = None
    source: Message | None = None
    anchor: str = ""
    standing: str = ""
    child: str = ""
    result_rewound: bool = False
    history: list[str] = field(default_factory=list)
    cut_off: bool = False  # It had to be written out while its result could still come.
    _under_way: bool = False

    @property
    def name(self) -> str:
        """The tool's name, or failing that the call's id."""
        if self.call:
            return self.call.call.name
        return (self.result.name or self.result.call_id) if self.result else ""

    @property
    def arguments(self) -> str:
        """The arguments, laid out for reading."""
        if not self.call:
            return ""
        call = self.call.call
        return call.invalid_arguments or (as_json(call.arguments) if call.arguments else "")

    @property
    def status(self) -> str:
        """A word or two on how the call ended, or nothing if it simply gave a result."""
        if self.result is None:
            if self.call is None or (self.cut_off and not self.standing):
                return ""
            if self.call.deferral and self.call.status() == "expired":
                return "no answer in time"
            # Only the open run waits for anything. Of other calls, what is left to say is whether they may have run.
            over = self.call.status() if self.call.status() in ("unknown", "expired") else "not_started"
            return self.standing or STATUS_WORDS[over]
        if self.call and self.call.ending and self.call.ending.event == "skipped":
            return "stopped" if self.call.started else "not run"
        return "error" if self.result.is_error else ""

    @property
    def has_failed(self) -> bool:
        """Whether it ended in an error, was refused, or has no known outcome."""
        return self.result.is_error if self.result else self.status == STATUS_WORDS["unknown"]

    def apply(self, step: ToolStep, session_id: str) -> None:
        """Take in a step of the run's journal."""
        if self.call is None:
            return
        self.call.apply(step)
        if step.event not in ("keyed", "delegated"):
            self._under_way = step.event in ("started", "continued")
        if verb := decision(self.call, step):
            by = f" by {step.by}" if step.by else ""
            edit = step.event == "edited" and step.call
            other = f" with other arguments: {unquoted(dumps(edit.arguments).decode())}" if edit else ""
            self.history.append(verb.capitalize() + by + other)
            return
        match step.event:
            case "requested":
                self.history.append("Approval requested")
            case "deferred":
                until = f" until {when(step.expires_at)}" if step.expires_at else ""
                self.history.append(f"Deferred{until}")
            case "delegated":
                self.child = self.call.child_id(session_id)
                self.history.append(f"Subagent: session {self.child}")
            case "finished" if step.duration_ms:
                self.history.append(f"Took {step.duration_ms:,} ms")

    def interrupt(self) -> None:
        """Take in that the run changed hands."""
        if self._under_way:
            self.history.append("Interrupted, outcome unknown")
        self._under_way = False


@dataclass(eq=False)
class Turn:
    """A message, or streamed text that never became one."""

    message: Message
    blocks: list[Part | ToolUse]
    marks: list[str]

    @property
    def facts(self) -> list[str]:
        """The model, tokens and cost, as far as they are known."""
        message = self.message
        return [*filter(None, [message.model]), *_spending(message.usage, message.cost)]


@dataclass(eq=False)
class Note:
    """An entry that is no message. `target` is a position that it points to, and `body` is folded away."""

    entry: SessionEntry
    title: str
    detail: str = ""
    body: str = ""
    target: int | None = None
    marks: list[str] = field(default_factory=list)


def _note_for(entry: SessionEntry) -> Note | None:
    """What to say about an entry, if anything."""
    match entry:
        case Compaction() if _is_blank(entry):
            return Note(entry, "Earlier reasoning is no longer sent", "as after a redaction")
        case Compaction():
            return Note(entry, "Compaction", _coverage(entry), entry.summary)
        case RunMark(event="cancelling"):
            return Note(entry, "Cancel requested", entry.reason or "")
        case RunMark(event="paused" | "resumed" | "abandoned" | "failed" | "retried" | "copied"):
            reason = "a tool call had to wait" if entry.reason == WAITING else entry.reason
            return Note(entry, f"Run {entry.event}", reason or "")
        case Rewind():
            return Note(entry, "Rewind", f"back to before #{entry.to}")
        case Label():
            return Note(entry, "Label", entry.text, target=entry.target)
        case Checkpoint() if not entry.name.startswith(OWN_PREFIX):
            return Note(entry, "Checkpoint", entry.name)
        case Lost():
            return Note(entry, "Lost entry", f"#{position_of(entry)} was damaged and could not be recovered")
        case ModelChange():
            return Note(entry, "Model", " / ".join(filter(None, [entry.provider, entry.model])))
        case ThinkingLevelChange():
            return Note(entry, "Thinking level", entry.level)
        case State() if not entry.key.startswith(OWN_PREFIX):
            return Note(entry, "State", entry.key, as_json(entry.data))
        case Custom() if not entry.name.startswith(OWN_PREFIX):
            return Note(entry, "Data", entry.name, as_json(entry.data))
        case UnknownEntry():
            return Note(entry, "Unknown entry", entry.entry_type, as_json(entry.data))
    return None


def _remembered(entry: SessionEntry) -> Note | None:
    """What to say about an entry of a memory."""
    if not (isinstance(entry, State) and (item := Stored.of(entry))):
        return _note_for(entry)
    value = item.value if isinstance(item.value, str) else json.dumps(item.value, ensure_ascii=False)
    facts = [f"written {when(entry.timestamp)}", item.session_id and f"in session {item.session_id}"]
    facts.append(f"expires {when(item.expires_at)}" if item.expires_at else None)
    return Note(entry, "Remembered", f"{entry.key}: {value} ({', '.join(filter(None, facts))})")


def _in_words(part: Part) -> str:
    match part:
        case Text() | Thinking():
            return part.text
        case ToolCall():
            return f"Call {part.name} {part.invalid_arguments or unquoted(as_json(part.arguments))}"
        case ToolResult():
            return "\n".join(map(_in_words, part.parts))
    return describe(part) if isinstance(part, Media) else ""


def _is_blank(compaction: Compaction) -> bool:
    return not (compaction.summary or _coverage(compaction))


def _coverage(compaction: Compaction) -> str:
    facts = []
    if compaction.end > compaction.start:
        facts.append(f"covers #{compaction.start} to #{compaction.end - 1}")
    if compaction.kept:
        facts.append(f"{counted(len(compaction.kept), 'message')} kept")
    if compaction.stubs:
        facts.append(f"{counted(len(compaction.stubs), 'part')} shortened")
    if compaction.tokens_before:
        facts.append(f"{compaction.tokens_before:,} → {compaction.tokens_after:,} tokens")
    return " · ".join(facts)


def _spending(usage: Usage | None, cost: float | None) -> list[str]:
    """Tokens by kind, then the cost. What is zero is left out."""
    usage = usage or Usage()
    tokens = {
        "tokens in": usage.input_tokens,
        "out": usage.output_tokens,
        "from cache": usage.cache_read_tokens,
        "to cache": usage.cache_write_tokens,
    }
    facts = [f"{number:,} {kind}" for kind, number in tokens.items() if number]
    return [*facts, f"cost {cost:,.4f}"] if cost else facts


def session_facts(meta: SessionMeta) -> list[str]:
    """What to say under a session's title."""
    facts = [meta.title and meta.id, meta.owner and f"owner {meta.owner}"]
    facts += [meta.parent_id and f"from {meta.parent_id}", f"updated {when(meta.updated_at)}"]
    return [*filter(None, facts)]


def describe(media: Media) -> str:
    """A picture or file in words, without its bytes."""
    url = None if (media.url or "").lower().startswith("data:") else media.url
    details = [media.filename if isinstance(media, File) else None, media.media_type, url, media.file_id]
    return " · ".join(["File" if isinstance(media, File) else "Image", *filter(None, details)])


def as_json(value: object) -> str:
    """JSON values, laid out for reading."""
    return json.dumps(value, ensure_ascii=False, indent=2, default=str)


def unquoted(text: str) -> str:
    """JSON or other text, with real line breaks in its strings."""
    return ", ".join(f"{name}: {value}" if name else value for name, value in fields(text))


def when(moment: datetime) -> str:
    """A time in UTC, since a page is read in other places than it is made."""
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def visible(text: str) -> str:
    """Valid Unicode, with escapes in place of control characters and direction overrides."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), well_formed(text))


class Outline:
    """One reading of a session, as it was when `meta` was read. What is said goes into the `digest`, if any."""

    def __init__(
        self, session: Session, meta: SessionMeta, report: Report, digest: Digest | None = None
    ) -> None:
        self._report, self._digest = report, digest
        self._marks = Counter[str]()
        self.compaction: int | None = None  # The position of the one in force.
        self._session = session
        self._meta, self._end = meta, meta.entry_count
        self._messages = 0
        self._usage = UsageTally()

    async def items(self) -> AsyncIterator[Turn | Note]:
        """Everything to show, in the log's order, but with each result beside its call."""
        if is_memory(self._meta.id):
            for entry in live_entries(await self._session.entries()):
                if note := _remembered(entry):
                    yield note
            return
        hindsight = await _survey(self._session, self._end)
        hindsight.thread = await load_conversation(self._session._log, self._meta)
        window = _Window(hindsight, self._session.id, self._report)
        self.compaction = hindsight.compaction
        async for entry in self._session.iterate(LoadOptions(before_position=self._end)):
            if hindsight.comes_again(entry):
                continue
            if isinstance(entry, Message):
                self._count(entry, hindsight.marks(entry))
            for item in window.add(entry):
                yield self._digested(item)
        for item in window.release():
            yield self._digested(item)

    @property
    def totals(self) -> list[str]:
        """The messages, tokens and cost of the items so far."""
        if is_memory(self._meta.id):
            return ["remembered across sessions"]
        totals = self._usage.totals()
        return [counted(self._messages, "message"), *_spending(totals, totals.cost)]

    @property
    def marked(self) -> list[str]:
        """How many of those messages are rewound, compacted, or no longer in their thread."""
        return [f"{number:,} {mark}" for mark, number in self._marks.items()]

    @property
    def count(self) -> str:
        """The number of messages, as the page and the index both give it."""
        return self.totals[0] + (f" ({', '.join(self.marked)})" if self._marks else "")

    def _digested(self, item: Turn | Note) -> Turn | Note:
        said = item.message if isinstance(item, Turn) else item.entry
        if self._digest and isinstance(said, Message):
            self._digest.add(said)
        return item

    def _count(self, message: Message, marks: list[str]) -> None:
        self._marks.update(marks)
        self._messages += 1
        self._usage.add(message)


@dataclass
class _Hindsight:
    """What later entries say about earlier ones.

    Attributes:
        edges: The start and end of each rewound stretch.
        requeued: The positions that a run rewound only to put a message later, and those of such rewinds.
        unread: The positions of the marks whose messages are in the inbox.
        thread: Which messages are a subgraph's, or no longer in a LangGraph thread.
    """

    edges: list[int]
    requeued: set[int]
    unread: set[int]
    compaction: int | None = None
    summarised: range = range(0)
    kept: frozenset[int] = frozenset()
    thread: Conversation = field(default_factory=Conversation)

    def is_rewound(self, position: int) -> bool:
        return bisect_right(self.edges, position) % 2 == 1

    def comes_again(self, entry: SessionEntry) -> bool:
        stays = isinstance(entry, RunMark | ToolStep | StreamChunk | Checkpoint)
        return entry.position in self.requeued and not stays

    def marks(self, entry: SessionEntry) -> list[str]:
        position = position_of(entry)
        if self.is_rewound(position):
            return ["rewound"]
        if position in self.thread.dropped:
            return [DROPPED]
        covered = isinstance(entry, Message) and position in self.summarised and position not in self.kept
        return ["compacted"] if covered else []


async def _survey(session: Session, end: int) -> _Hindsight:
    rewinds, compactions = [], []
    requeued, inbox, requeued_at = set[int](), set[int](), None
    options = LoadOptions(entry_types=[Rewind, Compaction, RunMark], before_position=end)
    async for entry in session.iterate(options):
        position = position_of(entry)
        match entry:
            case Rewind() if requeued_at == position - 1:
                requeued.update(range(entry.to, position + 1))
            case Rewind():
                rewinds.append(entry)
                inbox.clear()  # What is still to be read is sent again after it.
            case RunMark(event="sent" | "requeued"):
                inbox.add(position)
                requeued_at = position if entry.event == "requeued" else None
            case RunMark(event="delivered" | "abandoned"):
                inbox.clear()
            case Compaction():
                compactions.append(position)
    # The rewind itself, which comes just before a live span, is not shown as rewound.
    gaps = pairwise(live_spans(rewinds, end))
    found = _Hindsight(
        [edge for before, after in gaps for edge in (before.stop, after.start - 1)],
        requeued,
        inbox,
    )
    for position in [each for each in compactions if not found.is_rewound(each)][-1:]:
        for entry in await session.entries(
            LoadOptions(after_position=position - 1, before_position=position + 1)
        ):
            if isinstance(entry, Compaction) and not _is_blank(entry):
                found.compaction = position
                found.summarised, found.kept = range(entry.start, entry.end), frozenset(entry.kept)
    return found


class _Window:
    """Holds items back while a call awaits its result, or streamed text the message that replaces it."""

    def __init__(self, hindsight: _Hindsight, session_id: str, report: Report) -> None:
        self._open = report.standing
        self._hindsight, self._session_id = hindsight, session_id
        self._held: list[Turn | Note] = []
        self._bytes = 0
        self._said: list[Message] = []
        self._calls: dict[tuple[int, int], ToolUse] = {}
        self._results: list[tuple[Turn, ToolUse, ToolResult]] = []
        self._awaited = Counter[str]()
        self._in_run = False
        self._chunks: list[StreamChunk] = []
        self._drafts: list[Turn] = []

    def add(self, entry: SessionEntry) -> list[Turn | Note]:
        """Take in the next entry, and give the items that nothing later can change."""
        match entry:
            case Message() if subgraph := self._hindsight.thread.subgraphs.get(position_of(entry)):
                title = speaker(entry, subgraph).replace("subgraph", "Subgraph", 1)
                body = "\n".join(filter(None, map(_in_words, entry.parts)))
                self._held.append(Note(entry, title, body=body, marks=self._hindsight.marks(entry)))
            case Message():
                self._add_message(entry)
            case StreamChunk():
                self._chunks.append(entry)
            case ToolStep():
                if use := self._calls.get((entry.message, entry.index)):
                    use.apply(entry, self._session_id)
            case RunMark(message=Message() as sent) if entry.position in self._hindsight.unread:
                marks = [*self._hindsight.marks(entry), "unread"]
                self._held.append(Turn(replace(sent, position=entry.position), [*sent.parts], marks))
            case RunMark() if entry.event in _SAME_HANDS:
                pass
            case RunMark() | Rewind():
                self._stop(entry)
        if note := _note_for(entry):
            note.marks = self._hindsight.marks(entry)
            self._held.append(note)
        if self._calls or self._chunks or self._drafts:
            self._bytes += len(dumps(entry))
            if self._bytes < _MOST_HELD_BYTES:
                return []
            for use in self._calls.values():
                use.cut_off = True
        return self.release()

    def release(self) -> list[Turn | Note]:
        """Give all that is held."""
        self._pair()
        self._draft()
        held, self._held, self._drafts, self._bytes = self._held, [], [], 0
        return held

    def _stop(self, entry: RunMark | Rewind) -> None:
        self._draft()
        for use in self._calls.values():
            use.interrupt()
            if use.call and isinstance(entry, RunMark) and entry.event == "copied":
                use.call.doubt()
        was_in_run, self._in_run = self._in_run, bool(leaves_run_open(entry))
        if not self._in_run:
            self._drafts = []
        if self._in_run != was_in_run or isinstance(entry, Rewind):
            self._pair()

    def _add_message(self, message: Message) -> None:
        from_model = message.role == "assistant"
        ends_exchange = bool(self._results) if from_model else not message.tool_results
        if ends_exchange and not self._in_run:  # In a run, a call stays open whatever is said meanwhile.
            self._pair()
        turn = Turn(message, [], self._hindsight.marks(message))
        if from_model:
            self._replace_streamed(message)
            if message.stop_reason == INTERRUPTED:
                turn.marks.append("interrupted")
        position, index = position_of(message), 0
        for part in message.parts:
            if isinstance(part, ToolCall):
                use = self._calls[position, index] = ToolUse(
                    Call(part, position, index, 0, "", message.timestamp)
                )
                use.standing = "" if "rewound" in turn.marks else self._standing(part, position, index)
                turn.blocks.append(use)
                self._awaited[part.id] += 1
                index += 1
            elif isinstance(part, ToolResult):
                turn.blocks.append(use := ToolUse(None, part, message, f"p{position}-{len(turn.blocks)}"))
                self._results.append((turn, use, part))
                self._awaited[part.call_id] -= 1
            else:
                turn.blocks.append(part)
        if index:
            self._said.append(message)
        self._held.append(turn)
        if not any(number > 0 for number in self._awaited.values()):
            self._pair()

    def _standing(self, part: ToolCall, position: int, index: int) -> str:
        for call, words in self._open.items():  # A framework's call does not say which message holds it.
            if call.call.id == part.id and (
                call.announcement or (call.message, call.index) == (position, index)
            ):
                return words
        return ""

    def _pair(self) -> None:
        """Move each result to its call. One that answers no call stays where it was."""
        calls = [*self._calls.values()]
        emptied = set()
        for number, index in pair(self._said, [result for _, _, result in self._results]).items():
            turn, alone, result = self._results[index]
            use = calls[number]
            use.result, use.result_rewound = result, "rewound" in turn.marks
            use.source, use.anchor = alone.source, alone.anchor
            turn.blocks.remove(alone)
            if not turn.blocks:
                use.anchor = f"p{turn.message.position}"
                emptied.add(turn)
        if emptied:
            self._held = [item for item in self._held if item not in emptied]
        self._said, self._calls, self._results = [], {}, []
        self._awaited.clear()

    def _draft(self) -> None:
        """Make a turn of the chunks that no message has followed."""
        if not self._chunks:
            return
        first = self._chunks[0]
        thinking = "".join(chunk.thinking for chunk in self._chunks)
        text = "".join(chunk.text for chunk in self._chunks)
        parts: list[Part] = [part for part in (Thinking(thinking), Text(text)) if part.text]
        message = Message("assistant", parts, timestamp=first.timestamp, position=first.position)
        self._drafts.append(Turn(message, [*parts], [*self._hindsight.marks(first), "interrupted"]))
        self._held.append(self._drafts[-1])
        self._chunks = []

    def _replace_streamed(self, message: Message) -> None:
        for draft in self._drafts:
            if message.stop_reason == INTERRUPTED or _repeats(message, draft.message):
                self._held.remove(draft)
        self._chunks, self._drafts = [], []


def _repeats(message: Message, draft: Message) -> bool:
    if draft.text:
        return draft.text in message.text
    return _thinking(draft) in _thinking(message)


def _thinking(message: Message) -> str:
    return "".join(part.text for part in message.parts if isinstance(part, Thinking))
