"""Ties each result to its call, for an export that encodes one message at a time."""

import re

from msgspec.structs import replace

from agentstate.context.turns import TWIN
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
        self._calls: dict[
            str, list[tuple[str, str]]
        ] = {}  # By stored id: the latest turn's new ids and names.
        self._answered: dict[str, set[int]] = {}
        self._in_turn: set[str] = set()

    def applied(self, message: Message) -> Message:
        """The next message of the history, as it is to be encoded."""
        if message.role != "assistant":
            self._in_turn.clear()
        return with_parts(message, [self._part(part) for part in message.parts])

    def _part(self, part: Part) -> Part:
        if isinstance(part, ToolCall):
            return replace(part, id=self._new_id(part))
        if not (isinstance(part, ToolResult) and (calls := self._calls.get(part.call_id))):
            return part
        # Calls that share an id take its results in order, unless these say which is theirs.
        answered, twin = self._answered[part.call_id], (part.extra or {}).get(TWIN)
        if not (isinstance(twin, int) and 0 <= twin < len(calls)):
            twin = next((at for at in range(len(calls)) if at not in answered), len(calls) - 1)
        answered.add(twin)
        id, name = calls[twin]
        return replace(part, call_id=id, name=part.name or name if self._has_names else part.name)

    def _new_id(self, call: ToolCall) -> str:
        id = call.id
        if self._is_strict or id in (
            "",
            call.name,
        ):  # A call that came without an id has its tool's name for one.
            stem = id = _ILLEGAL.sub("_", id) or "call"
            while id in self._suffixes:
                self._suffixes[stem] += 1
                id = f"{stem[:56]}_{self._suffixes[stem]}"
        self._suffixes.setdefault(id, 1)
        if call.id not in self._in_turn:
            self._in_turn.add(call.id)
            self._calls[call.id], self._answered[call.id] = [], set()
        self._calls[call.id].append((id, call.name))
        return id
