"""A thread's messages. Each has a number, which it carries with it, so its position in the log may change."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from agentstate import FormatError, Message
from agentstate.formats import langchain
from agentstate.integrations.langgraph._plain import Json, copied, from_blob, is_plain, to_blob

EXTRA = "langgraph"
_CLASSES: dict[str, type[BaseMessage]] = {
    "human": HumanMessage,
    "ai": AIMessage,
    "system": SystemMessage,
    "tool": ToolMessage,
    "chat": ChatMessage,
}


@dataclass
class Frozen:
    """A message that no node can reach. If JSON cannot hold it, `blob` does, and `fields` has its gist."""

    fields: Json
    blob: list[str] | None = None

    @classmethod
    def of(cls, message: BaseMessage, serde: SerializerProtocol) -> "Frozen":
        """The message as it is now."""
        fields = dict(vars(message))
        if type(message) is _CLASSES.get(message.type) and not message.model_extra and is_plain(fields):
            return cls(copied(fields))
        gist = {name: copied(value) for name, value in fields.items() if is_plain(value)}
        return cls(gist, to_blob(serde, message))

    @classmethod
    def from_entry(cls, entry: Message, blob: list[str] | None) -> "Frozen":
        """The inverse of `entry`."""
        return cls(langchain.encode([entry])[0]["data"], blob)

    def entry(self, number: int) -> Message | None:
        """The message as part of the conversation, or None if it has no place in one."""
        kind = self.fields.get("type")
        with contextlib.suppress(FormatError):
            (entry,) = langchain.decode({"type": kind, "data": {"content": ""} | self.fields})
            if self.blob or self.from_entry(entry, None) == self:
                own = {"number": number} | ({"blob": self.blob} if self.blob else {})
                entry.extra = (entry.extra or {}) | {EXTRA: own}
                return entry
        return None

    def matches(self, message: BaseMessage, serde: SerializerProtocol) -> bool:
        """Whether the message has this content. A node may have changed it in place."""
        if self.blob:
            return self.blob == to_blob(serde, message)
        same_kind = type(message) is _CLASSES[self.fields["type"]] and not message.model_extra
        try:
            return same_kind and vars(message) == self.fields
        except ValueError:  # An array among the fields, which refuses to be compared.
            return False

    def thaw(self, serde: SerializerProtocol) -> Any:
        """A new message that shares nothing mutable with any other."""
        if self.blob:
            return from_blob(serde, self.blob)
        mutable = {name: copied(value) for name, value in self.fields.items() if type(value) in (dict, list)}
        return self._prototype.model_copy(update=mutable)

    @cached_property
    def _prototype(self) -> BaseMessage:
        return _CLASSES[self.fields["type"]].model_construct(**self.fields)


class Numbered:
    """Messages by number, and numbers by message."""

    def __init__(self) -> None:
        self.by_number: dict[int, Frozen] = {}
        self._by_handle: dict[str, list[int]] = {}

    def add(self, number: int, frozen: Frozen) -> None:
        """Remember a message."""
        self.by_number[number] = frozen
        self._by_handle.setdefault(_handle(frozen.fields), []).append(number)

    def find(self, message: BaseMessage, serde: SerializerProtocol, taken: set[int]) -> int | None:
        """The number of an equal message. One without an id may be said twice, so it skips those `taken`."""
        for number in self._by_handle.get(_handle(vars(message)), ()):
            if (message.id or number not in taken) and self.by_number[number].matches(message, serde):
                return number
        return None


def _handle(fields: Json) -> str:
    return str(fields.get("id") or fields.get("content"))
