"""Claude Code's lines as a log whose live branch is the conversation that Claude itself would go on from.

The lines form a tree by `parentUuid`. Each keeps its entry, in order. Between them go the entries that no line has: a
`Rewind` where a line continues an earlier turn, a `Compaction`, one `Message` for a response of several lines, and
one for what was typed in mid-turn. Later lines never change how a turn was placed, so a log can grow with its file.
"""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from agentstate.formats import claude_code
from agentstate.formats._fields import Json
from agentstate.records.entries import Compaction, Message, Rewind, SessionEntry, response_id
from agentstate.records.parts import Text

# What the program says in the user's role.
_MARKUP = re.compile(
    r"\s*(<(command-|local-command-|bash-|task-notification|teammate-message|system-reminder|ide_|user-memory|"
    r"session-start-hook|tick>|goal>)|\[Request interrupted by user|Caveat: The messages below)"
)
_COMMAND = re.compile(r"<command-(?:name|args)>([^<]*)<")


@dataclass(eq=False)
class _Turn:
    """A prompt, or a response with its results, which ends before position `end`.

    Calls that run in parallel fork the tree, and all of those forks are one turn. One that `forgets` another
    stands for a point after it, at which Claude forgets all before.
    """

    end: int = 0
    response: str | None = None
    has_results: bool = False
    forgets: "_Turn | None" = None


class Chain:
    """Follows one transcript. If it `has_gaps` where damaged lines were, a missing parent is taken for one of those.

    Attributes:
        count: How many entries the log has.
        is_subagent: Whether it is a subagent's, whose lines are all of a side chain.
        turns: By its uuid, the turn that each line is in or comes after.
    """

    def __init__(self, *, is_subagent: bool, has_gaps: bool = False) -> None:
        self.count = 0
        self.turns: dict[str, _Turn] = {}
        self.is_subagent, self._has_gaps = is_subagent, has_gaps
        self._root = self._tip = _Turn()
        self._callers: dict[str, _Turn] = {}
        self._coming: set[str | None] = set()  # A line may be written just before its parent.
        self._queue: deque[Message | None] = deque()
        self._typed: list[Message] = []  # What the model has been given since its last response.

    def hear(self, stored: SessionEntry) -> None:
        """Take in an entry that the log has already."""
        if (line := claude_code.line_of(stored)) is not None:
            self._before(line, stored if isinstance(stored, Message) else claude_code.decode_line(line))
        self.count += 1
        self._tip.end = min(self._tip.end, self.count)  # What goes before the line was counted already.

    def entries(self, decoded: Sequence[SessionEntry]) -> list[SessionEntry]:
        """What to append for some more lines, given as `claude_code.decode_line` makes them."""
        log: list[SessionEntry] = []
        response: tuple[_Turn, int] | None = None  # The latest, and its index.
        self._coming = {*map(claude_code.line_id, decoded)}
        for entry in decoded:
            line = claude_code.line_of(entry) or {}
            is_said, start = self._is_said(line, entry), len(log)
            log += self._before(line, entry)
            if not isinstance(entry, Message):
                log.append(entry)
            elif not is_said or line.get("isCompactSummary"):
                log.append(claude_code.as_data(line))
            elif entry.role != "assistant":
                log.append(entry)
            elif response and response[0] is self._tip:
                first = log[response[1]]
                assert isinstance(first, Message)
                log[response[1]] = _joined(first, entry)
                if first_line := claude_code.line_of(first):
                    # No turn has ended since, so no position that is known so far changes.
                    log.insert(response[1] + 1, claude_code.as_data(first_line))
                    self._tip.end += 1
                log.append(claude_code.as_data(line))
            else:
                response = self._tip, len(log)
                log.append(entry)
            self.count += len(log) - start
        return log

    def unanswered(self) -> list[Message]:
        """What was typed in mid-turn, and has no entry yet since no response has followed it."""
        return self._typed

    def _is_said(self, line: Json, entry: SessionEntry) -> bool:
        is_own = self.is_subagent or not line.get("isSidechain")
        return (
            isinstance(entry, Message)
            and is_turn(line)
            and is_own
            and str(line.get("uuid")) not in self.turns
        )

    def _before(self, line: Json, entry: SessionEntry) -> list[SessionEntry]:
        """Take in a line, and give the entries that go before its own."""
        before: list[SessionEntry] = []
        turn = self._parent(line)
        if isinstance(entry, Message) and self._is_said(line, entry):
            turn = self._place(line, entry, turn, before)
            if turn is self._tip:
                turn.end = self.count + len(before) + 1
        else:
            self._hear_typing(line, entry)
        if isinstance(uuid := line.get("uuid"), str):
            self.turns.setdefault(uuid, turn)
        return [
            replace(each, timestamp=entry.timestamp) if not isinstance(each, Message) else each
            for each in before
        ]

    def _parent(self, line: Json) -> _Turn:
        """Where the chain is broken, Claude's own reader starts anew, just as at a compaction."""
        if "parentUuid" not in line:
            return self._tip
        if turn := self.turns.get(str(line["parentUuid"])):
            return turn
        if line["parentUuid"] is None and line["type"] in ("user", "assistant"):
            return self._root
        is_bridged = line["parentUuid"] and (self._has_gaps or str(line["parentUuid"]) in self._coming)
        return self._tip if is_bridged else _Turn(forgets=self._tip)

    def _place(self, line: Json, message: Message, parent: _Turn, before: list[SessionEntry]) -> _Turn:
        """The turn of a message. A new one becomes the tip, and the entries that it needs are added to `before`."""
        tip, response = self._tip, response_id(message)
        if callers := [
            self._callers[each.call_id] for each in message.tool_results if each.call_id in self._callers
        ]:
            callers[0].has_results = True
            return callers[0]
        if not (response and response == tip.response and (message.tool_calls or not tip.has_results)):
            if (earlier := parent.forgets or parent) is not tip:
                before.append(Rewind(earlier.end))
                self._typed.clear()
            before += [each for each in self._typed if each.text != message.text]
            if (parent.forgets and earlier.end) or line.get("isCompactSummary"):
                summary = message.text if line.get("isCompactSummary") else ""
                before.append(Compaction(summary, 0, self.count + len(before)))
            self._tip, self._typed = _Turn(response=response), []
        self._callers.update((call.id, self._tip) for call in message.tool_calls)
        return self._tip

    def _hear_typing(self, line: Json, entry: SessionEntry) -> None:
        """Text that is dequeued gets a line of its own. What is removed was given to the model without one."""
        typed = None
        match line:
            case {"type": "queue-operation", "operation": "enqueue"}:
                self._queue.append(_typed(line.get("content"), entry))
            case {"type": "queue-operation", "operation": "popAll"}:
                self._queue.clear()
            case {"type": "queue-operation", "operation": "dequeue" | "remove" as operation}:
                named = _typed(line.get("content"), entry)
                queued = self._take(named) if named else self._queue.popleft() if self._queue else None
                typed = queued if operation == "remove" else None
            case {"attachment": {"type": "queued_command"} as command}:
                is_prompt = command.get("commandMode", "prompt") == "prompt" and not command.get("isMeta")
                typed = _typed(command.get("prompt"), entry) if is_prompt else None
                if typed and typed.text in (texts := [each and each.text for each in self._queue]):
                    self._queue[texts.index(typed.text)] = None
        if typed and all(each.text != typed.text for each in self._typed):
            self._typed.append(typed)

    def _take(self, named: Message) -> Message | None:
        found = next((each for each in self._queue if each and each.text == named.text), None)
        if self._queue:
            self._queue.remove(found if found or None in self._queue else self._queue[0])
        return found


def is_turn(line: Json) -> bool:
    """Whether somebody said it. The program's own notes and errors have the same types of line."""
    return line["type"] in ("user", "assistant") and not (line.get("isMeta") or line.get("isApiErrorMessage"))


def _joined(first: Message, more: Message) -> Message:
    """Each line of a response repeats its usage so far. A line cannot be written from the whole, so it has none."""
    extra = {"claude_response": response_id(more)}
    joined = replace(more, content=[*first.parts, *more.parts], timestamp=first.timestamp, extra=extra)
    joined.usage, joined.stop_reason = more.usage or first.usage, more.stop_reason or first.stop_reason
    return joined


def _typed(content: Any, entry: SessionEntry) -> Message | None:
    message = claude_code.decode_line({"type": "user", "message": {"role": "user", "content": content}})
    if not (isinstance(message, Message) and message.parts) or _MARKUP.match(message.text):
        return None
    return Message("user", message.content, timestamp=entry.timestamp)


def title_words(entries: Iterable[SessionEntry]) -> str:
    """The first thing that the person said, or else the first command."""
    command = ""
    for message in entries:
        if isinstance(message, Message) and message.role == "user" and not message.tool_results:
            for text in (part.text for part in message.parts if isinstance(part, Text)):
                if text.strip() and not _MARKUP.match(text):
                    return text
                command = command or " ".join(_COMMAND.findall(text))
    return command
