"""Ties each result to its call, for an export that encodes one turn at a time."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from agentstate.context.turns import pair
from agentstate.context.valid import with_parts
from agentstate.records.entries import Message
from agentstate.records.parts import Part, ToolCall, ToolResult

_NAMED_RESULTS = ("gemini", "pydantic_ai")
_STRICT_IDS = ("anthropic", "bedrock")  # These refuse an id that comes twice, or has other characters.
_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")


class CallIds:
    """Gives results their tool's name, and calls an id of their own, where a format needs that."""

    def __init__(self, format: str) -> None:
        self._has_names, self._is_strict = format in _NAMED_RESULTS, format in _STRICT_IDS
        self._suffixes: dict[str, int] = {}  # Each id given out, and the last suffix that was tried on it.
        self._latest: dict[str, ToolCall] = {}  # By stored id, for a result that comes late or twice.
        self._turn: list[Message] = []  # From a call to the model's next reply.

    def add(self, message: Message) -> list[Message]:
        """Take the history's next message, and return those that are now ready to be encoded."""
        is_next_reply = message.role == "assistant" and self._turn and self._turn[-1].role != "assistant"
        ready = self.flush() if is_next_reply else []
        self._turn.append(message)
        return ready if self._turn[0].tool_calls else ready + self.flush()

    def flush(self) -> list[Message]:
        """Return the messages that were held back."""
        turn, self._turn = self._turn, []
        stored = [call for message in turn for call in message.tool_calls]
        results = [result for message in turn for result in message.tool_results]
        calls = [replace(call, id=self._new_id(call)) for call in stored]
        self._latest.update((old.id, new) for old, new in zip(stored, calls, strict=True))
        askers = {index: calls[number] for number, index in pair(turn, results).items()}
        tied = (self._tied(result, askers.get(index)) for index, result in enumerate(results))
        new: dict[type[Part], Iterator[Part]] = {ToolCall: iter(calls), ToolResult: tied}
        return [
            with_parts(
                message, [next(new[type(part)]) if type(part) in new else part for part in message.parts]
            )
            for message in turn
        ]

    def _tied(self, result: ToolResult, asker: ToolCall | None) -> ToolResult:
        if (call := asker or self._latest.get(result.call_id)) is None:
            return result
        return replace(
            result, call_id=call.id, name=result.name or call.name if self._has_names else result.name
        )

    def _new_id(self, call: ToolCall) -> str:
        id = call.id
        # A call that came without an id has its tool's name for one.
        if self._is_strict or id in ("", call.name):
            stem = id = _ILLEGAL.sub("_", id) or "call"
            while id in self._suffixes:
                self._suffixes[stem] += 1
                id = f"{stem[:56]}_{self._suffixes[stem]}"
        self._suffixes.setdefault(id, 1)
        return id
