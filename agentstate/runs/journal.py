"""The state of a run, folded from its entries. Nothing here does I/O."""

import json
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from agentstate.backends.base import key_digest
from agentstate.context.turns import GO_ON, TWIN
from agentstate.context.valid import is_reasoning
from agentstate.log.redactor import REDACTED
from agentstate.log.rewriting import call_key, key_seed
from agentstate.log.views import position_of
from agentstate.records import json_text
from agentstate.records.base import now_utc
from agentstate.records.entries import Message, Rewind, SessionEntry
from agentstate.records.meta import MAX_ID_LENGTH
from agentstate.records.parts import Part, Text, Thinking, ToolCall, ToolResult, as_parts, join_text
from agentstate.records.pause import CallStatus, PendingToolCall, ToolCallRecord
from agentstate.records.runs import RunEvent, RunMark, StreamChunk, ToolEvent, ToolStep
from agentstate.records.values import copied

INTERRUPTED = "interrupted"
"""The stop reason of a message that is made of what was streamed before a pause."""

# Reasons for a pause. Any other is the name of the error that ended the block.
WAITING = "RunPaused"
DECIDED = "decided"  # What the run was about to wait for came in the meantime.
SHUTDOWN = "shutdown"
NO_FAILURE = (None, WAITING, DECIDED, SHUTDOWN, "CancelledError", "Cancelled")

CARRIED = "carried over"
"""The reason of a mark that sends a message on from a cancelled or rewound run to the next."""


_canonical = json.JSONEncoder(sort_keys=True, default=repr).encode


def digest(name: str, arguments: dict[str, Any]) -> str:
    """Stands for a call's name and arguments, whatever the order of the keys."""
    return key_digest(_canonical([name, arguments])).hex()


@dataclass(eq=False)
class Call:
    """A call, known by where it stands in the log. `twin` counts the earlier calls of its turn with its id.

    It is `in_doubt` if the log has no start of it, but was copied or rewritten so that it may have had one.
    A call of a framework's run has an `announcement` in place of a message, and while it runs, its own `holder`.
    """

    call: ToolCall
    message: int
    index: int
    twin: int
    key: str
    since: datetime
    request: ToolStep | None = None
    approval: ToolStep | None = None
    deferral: ToolStep | None = None
    starts: int = 0
    may_retry: bool = False
    in_doubt: bool = False
    has_child: bool = False
    ending: ToolStep | None = None
    result: ToolResult | None = None
    announcement: ToolStep | None = None
    holder: str | None = None
    pauses_if_unknown: bool = True
    is_collected: bool = False
    _might_retry: bool = False  # What `may_retry` was before the latest start.

    @property
    def started(self) -> bool:
        """Whether the log says that the tool may have run."""
        return self.starts > 0

    @property
    def is_redacted(self) -> bool:
        """Whether the stored arguments lack a secret that the model's had."""
        return REDACTED in (self.call.extra or ())

    @cached_property
    def digest(self) -> str:
        """What an approval must name to count."""
        return digest(self.call.name, self.call.arguments)

    @property
    def approved(self) -> ToolCall:
        """The call as the tool gets it: with the arguments of an approval that edited them, or of an earlier one."""
        counts = self.started or self.ending or self.status() == "approved"
        return (
            (counts and self.approval and self.approval.call)
            or (self.request and self.request.call)
            or self.call
        )

    @property
    def expires_at(self) -> datetime | None:
        """When the wait for an answer or an approval ends, or the approval lapses."""
        step = self.deferral or (self.approval if self.status() == "approved" else self.request)
        return step.expires_at if step and (self.deferral or not self.started) else None

    @property
    def waits(self) -> bool:
        """Whether only a person or a timeout can move it, if nobody is running it."""
        return self.result is None and self.status() in ("needs_approval", "needs_answer", "unknown")

    @property
    def can_be_skipped(self) -> bool:
        """Whether it can be ended without hiding an outcome that nobody knows."""
        return self.status() == "delegated" or not (self.started or self.in_doubt)

    def child_id(self, parent_id: str) -> str:
        """The id of its subagent's session."""
        return f"{parent_id[: MAX_ID_LENGTH - 17]}.{self.key[:16]}"

    def apply(self, step: ToolStep) -> None:
        """Take in one more step."""
        self.key = step.key or self.key
        if step.event != "keyed":
            self.since, self.holder = step.timestamp, step.holder
        match step.event:
            case "requested":
                self.request, self.approval, self.in_doubt = step, None, False
            case "approved" | "edited":
                self.approval = step
            case "deferred":
                self.deferral = step
            case "started":
                self.starts, self._might_retry, self.may_retry = self.starts + 1, self.may_retry, False
                self.in_doubt = False
                self.pauses_if_unknown = (step.data or {}).get("if_unknown", "pause") == "pause"
            case "retry" if step.key:
                self.starts, self.may_retry = self.starts - 1, self._might_retry
            case "retry" | "suspended":
                self.may_retry, self.in_doubt = True, False
            case "continued":
                self.may_retry = False
            case "orphaned":
                self.may_retry = self.has_child = False
            case "delegated":
                self.has_child = True
            case "finished" | "skipped":
                self.ending, self.result = step, step.result or self.result
            case "collected":
                self.is_collected = True

    def doubt(self) -> None:
        """If it could start now, it may have done so where this log cannot see."""
        if self.status() in ("not_started", "approved", "delegated"):
            self.in_doubt, self.may_retry = not self.started, False
            self.approval = self.approval if self.started else None

    def status(self, at: datetime | None = None) -> CallStatus:
        """Where a call without a result stands, now or `at` some time, if nobody is running it."""
        if self.deferral:
            return "expired" if _has_expired(self.deferral, at) else "needs_answer"
        if self.started and self.may_retry:
            return "delegated" if self.has_child else "approved"
        if self.started or self.in_doubt:
            return "unknown"
        if self.request is None:
            return "not_started"
        if self.approval and self.approval.digest == self.digest and not _has_expired(self.approval, at):
            return "approved"
        return "expired" if _has_expired(self.request, at) else "needs_approval"

    def step(self, event: ToolEvent, **fields: Any) -> ToolStep:
        """A step of this call."""
        return ToolStep(event, self.message, self.index, **fields)

    def answer(
        self, event: ToolEvent, content: str | list[Part], *, is_error: bool, **fields: Any
    ) -> list[SessionEntry]:
        """The entries that end this call, which go in one batch. They tell the model of edited arguments."""
        if event == "finished" and self.approved is not self.call:
            arguments = json_text.dumps(self.approved.arguments).decode()
            note = f"[A person changed the arguments before approving this call. It ran with {arguments}]"
            content = [Text(note), *as_parts(content)]
        result = ToolResult(self.call.id, content, is_error, extra={TWIN: self.twin} if self.twin else None)
        if self.announcement:
            return [self.step(event, result=result, **fields)]
        return [self.step(event, **fields), Message("tool", [result])]

    def own_result(self, result: ToolResult) -> ToolResult:
        """A copy of its stored result as the tool gave it, without the note for the model."""
        result = copied(result)
        if self.ending and self.ending.event == "finished" and self.approved is not self.call:
            parts = result.parts[1:]
            result.content = join_text(parts) if all(type(part) is Text for part in parts) else parts
        return result

    def as_pending(self, session_id: str, *, live: bool) -> PendingToolCall:
        """The public record of a call without a result. In a `live` run, a started call is under way."""
        status = self.status()
        return PendingToolCall(
            self.call.id,
            self.call.name,
            copied(self.approved.arguments),
            "running" if live and self.started and status == "unknown" else status,
            session_id,
            self.key,
            self.since,
            self.expires_at,
        )

    def as_record(self, result: ToolResult) -> ToolCallRecord:
        """The public record of a call with its result."""
        skipped = self.ending and self.ending.event == "skipped"
        return ToolCallRecord(
            self.call.id,
            self.call.name,
            self.call.invalid_arguments or json_text.dumps(self.approved.arguments).decode(),
            self.own_result(result).text,
            "skipped" if skipped else "error" if result.is_error else "success",
            self.ending.duration_ms if self.ending else 0,
        )


def _has_expired(step: ToolStep, at: datetime | None) -> bool:
    return step.expires_at is not None and step.expires_at <= (at or now_utc())


@dataclass
class Partial:
    """Streamed text and thinking that no message holds yet."""

    text: str = ""
    thinking: str = ""

    def __add__(self, other: "Partial") -> "Partial":
        return Partial(self.text + other.text, self.thinking + other.thinking)

    def followed_by(self, later: "Partial") -> "Partial":
        """With what the next holder streamed, which either goes on from this or begins it again."""
        shorter, longer = sorted((self, later), key=lambda each: len(each.text))
        return longer if shorter.text and longer.text.startswith(shorter.text) else self + later

    def __bool__(self) -> bool:
        return bool(self.text or self.thinking)

    def as_messages(self, **fields: Any) -> list[Message]:
        """One assistant message, or none if nothing was streamed."""
        parts: list[Part] = [Thinking(self.thinking)] if self.thinking else []
        parts += [Text(self.text)] if self.text else []
        return [Message("assistant", parts, **{"stop_reason": INTERRUPTED, **fields})] if parts else []


class Unread(NamedTuple):
    """A message in the inbox, and the position and time at which it reached the session."""

    position: int
    sent_at: datetime
    message: Message
    interrupt: bool


@dataclass
class Journal:
    """A session's latest run. Whoever reads the same entries gets the same state.

    Attributes:
        mark: The latest change of hands.
        streaming: Text from the present holder. `interrupted` came from those before it. `cut` has become
            messages already, and is still part of an answer that the model has not finished.
        unanswered: The user's messages in the history since the model's last reply.
        owes_answer: Some of those came from the inbox.
        cancel: The request to stop, if there is one.
        decided: A decision has been made since `mark`.
        errors: Blocks that ended in an error, and `deaths`, holders that died, since a call last got its result.
        is_imported: Nobody has run it, or sent to it, since it came from another store or program.
    """

    mark: RunMark
    is_open: bool = True
    prompt: Message | None = None
    last: SessionEntry | None = None
    iteration: int = 0
    replies: int = 0
    calls: dict[tuple[int, int], Call] = field(default_factory=dict)
    open_calls: list[Call] = field(default_factory=list)
    streaming: Partial = field(default_factory=Partial)
    interrupted: Partial = field(default_factory=Partial)
    cut: Partial = field(default_factory=Partial)
    inbox: list[Unread] = field(default_factory=list)
    unanswered: list[Message] = field(default_factory=list)
    owes_answer: bool = False
    model_has_paused: bool = False
    cancel: RunMark | None = None
    decided: bool = False
    has_failed: bool = False
    errors: int = 0
    deaths: int = 0
    is_imported: bool = True
    _seed: str | None = None
    _has_answer: bool = False
    _in_response: bool = False
    _ids: Counter[str] = field(default_factory=Counter)
    _keys: set[str] = field(default_factory=set)

    @property
    def answered(self) -> bool:
        """Whether the model has had the last word, no call is open, and no message is unread."""
        return self._has_answer and not self.open_calls and not self.inbox

    @property
    def outstanding(self) -> list[Call]:
        """The calls of a framework's run that its own history has yet to get past."""
        return [call for call in self.calls.values() if call.announcement and not call.is_collected]

    @property
    def started_keys(self) -> set[str]:
        """The keys of the calls that may have had an effect."""
        return {call.key for call in self.calls.values() if call.started}

    @property
    def to_skip(self) -> list[Call]:
        """The open calls that an unread message asks to skip."""
        interrupts = any(each.interrupt for each in self.inbox)
        return [call for call in self.open_calls if call.can_be_skipped] if interrupts else []

    def find(self, key: str) -> Call | None:
        """The call with a key."""
        return next((call for call in reversed(self.calls.values()) if call.key == key), None)

    def next_mark(self, event: RunEvent, reason: str | None = None) -> RunMark:
        """A mark of the same run that has no holder."""
        return replace(self.mark, event=event, holder=None, reason=reason, timestamp=now_utc(), position=None)

    def note(self, event: RunEvent, **fields: Any) -> RunMark:
        """A mark that leaves the run in the same hands."""
        return replace(self.next_mark(event), holder=self.mark.holder, **fields)

    def apply(self, entry: SessionEntry) -> None:
        """Take in the next entry of the log."""
        match entry:
            case RunMark():
                self._hear_mark(entry)
            case _ if not self.is_open:
                return
            case Rewind():
                self.is_open = False
            case _ if self.mark.framework:  # Its messages are the framework's own business.
                if not isinstance(entry, ToolStep):
                    return
                self._hear_framework(entry)
            case StreamChunk():
                self.streaming += Partial(entry.text, entry.thinking)
            case ToolStep():
                self._hear_step(entry)
            case Message(role="assistant"):
                self._hear_model(entry)
            case Message(role="user" | "tool"):
                self._has_answer = self._in_response = self.model_has_paused = False
                self._ids.clear()
                if entry.role == "user" and not entry.tool_results:
                    self.prompt = self.prompt or entry
                    self.unanswered.append(entry)
                    self.has_failed = False
                for result in entry.tool_results:
                    self._answer(result)
            case _:
                return
        self.last = entry

    def _hear_mark(self, mark: RunMark) -> None:
        self.is_open = mark.is_open
        match mark.event:
            case "sent" | "requeued" if mark.message:
                self._hear_sent(mark, mark.message)
            case "delivered":
                self.inbox, self.owes_answer = [], True
            case "cancelling":
                self.cancel = mark
            case "reopened":
                pass
            case event:
                self.deaths += event == "resumed" and self.mark.holder is not None
                self.errors += event == "paused" and mark.reason not in NO_FAILURE
                if event == "retried" or (event == "paused" and mark.reason == WAITING):
                    self.errors = self.deaths = 0
                if event == "copied":
                    self.is_imported, self._seed = True, key_seed(mark)
                    for call in self.open_calls:
                        call.doubt()
                self.is_imported &= event == "copied" or not (
                    mark.holder or mark.framework or event == "retried"
                )
                self.mark, self.decided, self.has_failed = mark, False, event == "failed"
                self.interrupted, self.streaming = self.interrupted.followed_by(self.streaming), Partial()

    def _hear_sent(self, mark: RunMark, message: Message) -> None:
        position = position_of(mark)
        if mark.event == "sent":
            self.errors = self.deaths = 0
            self.has_failed = self.is_imported = False
        elif stray := next((each for each in self.unanswered if each.timestamp == message.timestamp), None):
            self.unanswered.remove(stray)
            position = position_of(stray)
            self.prompt = None if self.prompt is stray else self.prompt
        self.inbox.append(Unread(position, mark.timestamp, message, mark.interrupt))
        self.inbox.sort(key=lambda each: each.position)

    def announce(self, step: ToolStep) -> Call:
        """Take in a call of a framework's run. Its steps name it by their `index` alone."""
        assert step.call and step.key
        call = Call(step.call, step.message, step.index, 0, step.key, step.timestamp, announcement=step)
        self.calls[0, step.index] = call
        self.open_calls.append(call)
        return call

    def _hear_framework(self, step: ToolStep) -> None:
        if step.event == "announced":
            self.announce(step)
        elif call := self.calls.get((0, step.index)):
            call.apply(step)
            if call in self.open_calls and (call.result or call.is_collected):
                self.open_calls.remove(call)
                self.errors = 0
            self.has_failed &= step.event not in ("approved", "edited", "retry", "finished", "skipped")

    def _hear_step(self, step: ToolStep) -> None:
        call = self.calls.get((step.message, step.index))
        if step.key:
            self._keys.add(step.key)
        fits = call and (step.digest in (None, call.digest) or call.is_redacted)
        if step.event == "started" and not fits:
            # The log was rewritten, and the step may no longer point at its call.
            same = [each for each in self.open_calls if each.digest == step.digest and not each.started]
            call = same[0] if same else call
            for each in same[1:] if same else self.open_calls:
                each.doubt()
        if call:
            call.apply(step)
        if step.event in ("approved", "edited", "retry", "finished", "skipped"):
            self.decided, self.has_failed = True, False

    def _hear_model(self, message: Message) -> None:
        if message.stop_reason == INTERRUPTED:
            thinking = "".join(part.text for part in message.parts if isinstance(part, Thinking))
            self.cut, self.interrupted = self.cut + Partial(message.text, thinking), Partial()
            self._has_answer = self._in_response = False
        else:
            self.cut, self.interrupted, self.streaming = Partial(), Partial(), Partial()
            self.replies += 1
            self.unanswered, self.owes_answer = [], False
            if not self._in_response:
                self.iteration += 1
                self._has_answer = False
            self._in_response = message.stop_reason is None
            self.model_has_paused = message.stop_reason in GO_ON
            only_thought = message.parts and all(
                isinstance(part, Thinking) or is_reasoning(part) for part in message.parts
            )
            self._has_answer = not self.model_has_paused and (self._has_answer or not only_thought)
        position = position_of(message)
        for index, part in enumerate(message.tool_calls):
            key = call_key(self._seed or self.mark.run_id, position, index, self._keys)
            call = Call(copied(part), position, index, self._ids[part.id], key, message.timestamp)
            self._ids[part.id] += 1
            self.calls[position, index] = call
            self.open_calls.append(call)

    def _answer(self, result: ToolResult) -> None:
        """A result ends the call that its step names. One that was added by hand goes by its id."""
        twin = (result.extra or {}).get(TWIN, 0)
        matches = [call for call in self.open_calls if call.call.id == result.call_id]
        if call := min(matches, key=lambda call: (not call.ending, call.twin != twin), default=None):
            call.result = result
            self.open_calls.remove(call)
            self.decided, self.errors = True, 0
            if not result.is_error:  # A tool that kills its worker is reported as an error, again and again.
                self.deaths = 0


def following(journal: Journal | None, entry: SessionEntry) -> Journal | None:
    """The latest run's journal after one more entry: the same one, or a new one if the entry begins another run."""
    if isinstance(entry, RunMark) and (journal is None or journal.mark.run_id != entry.run_id):
        journal = Journal(entry)
    if journal:
        journal.apply(entry)
    return journal
