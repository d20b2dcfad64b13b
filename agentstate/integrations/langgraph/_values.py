"""Channel values as JSON, with numbers in place of the messages that the thread already has.

A packed value is a list that starts with its kind:

    ["json", value]             ["blob", [tag, base64]]     ["dict", {key: packed}]
    ["list", [packed]]          ["tuple", [packed]]         ["wrapped", blob, field, packed]
    ["message", number]         ["run", start, stop]        ["inline", fields]

A run stands for consecutive messages within a list, so a whole conversation is usually one run.
"""

import copy
from collections.abc import Iterator
from typing import Any, TypeAlias

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send

from agentstate import Message, StorageError, Unsupported
from agentstate.integrations.langgraph._messages import Frozen, Numbered
from agentstate.integrations.langgraph._plain import MAX_DEPTH, copied, from_blob, is_plain, to_blob

Packed: TypeAlias = list[Any]


class Packer:
    """Packs the values of one write, and collects the messages that it adds to the conversation."""

    def __init__(self, serde: SerializerProtocol, known: Numbered, next_number: int) -> None:
        self._serde = serde
        self._known = known
        self._new = Numbered()
        self.next_number = next_number
        self.added: list[tuple[int, Frozen, Message]] = []

    def pack(self, value: Any, *, add: bool = False, depth: int = 0) -> Packed:
        """With `add`, new messages join the conversation. Without, they are held inline."""
        kind = type(value)
        if is_plain(value):
            return ["json", copied(value)]
        if isinstance(value, BaseMessage):
            return self._message(value, add, set())
        if kind.__name__ == "_TranscriptWrite":
            raise Unsupported(
                "AgentStateSaver cannot store a TranscriptChannel, whose types are private to LangGraph. "
                "Use add_messages or DeltaChannel: their messages are not repeated either"
            )
        if depth < MAX_DEPTH // 2:
            if kind in (list, tuple):
                return [kind.__name__, self._items(value, add, depth + 1)]
            if kind is dict and all(type(key) is str and is_plain(key) for key in value):
                return [
                    "dict",
                    {key: self.pack(item, add=add, depth=depth + 1) for key, item in value.items()},
                ]
            # These two can hold a whole conversation. The serializer gets them empty.
            if field := "arg" if kind is Send else "value" if kind.__name__ == "_DeltaSnapshot" else None:
                inner = self.pack(getattr(value, field), add=add, depth=depth + 1)
                return ["wrapped", to_blob(self._serde, _replaced(value, field, None)), field, inner]
        return ["blob", to_blob(self._serde, value)]

    def _items(self, values: Any, add: bool, depth: int) -> list[Packed]:
        items: list[Packed] = []
        taken: set[int] = set()
        for value in list(values):
            if not isinstance(value, BaseMessage):
                items.append(self.pack(value, add=add, depth=depth))
            elif (item := self._message(value, add, taken))[0] != "message":
                items.append(item)
            elif items and items[-1][0] == "run" and items[-1][2] == item[1]:
                items[-1][2] += 1
            else:
                items.append(["run", item[1], item[1] + 1])
        return items

    def _message(self, message: BaseMessage, add: bool, taken: set[int]) -> Packed:
        number = self._known.find(message, self._serde, taken)
        if number is None:
            number = self._new.find(message, self._serde, taken)
        if number is None:
            frozen = Frozen.of(message, self._serde)
            if not add or (entry := frozen.entry(self.next_number)) is None:
                return ["blob", frozen.blob] if frozen.blob else ["inline", frozen.fields]
            number = self.next_number
            self.next_number += 1
            self._new.add(number, frozen)
            self.added.append((number, frozen, entry))
        taken.add(number)
        return ["message", number]


def _replaced(wrapper: Any, field: str, value: Any) -> Any:
    if isinstance(wrapper, tuple):
        return type(wrapper)(value)
    wrapper = copy.copy(wrapper)
    setattr(wrapper, field, value)
    return wrapper


def unpack(packed: Packed, serde: SerializerProtocol, known: Numbered) -> Any:
    """A new value, which its receiver is free to change."""
    match packed:
        case ["json", value]:
            return copied(value)
        case ["blob", blob]:
            return from_blob(serde, blob)
        case ["inline", fields]:
            return Frozen(fields).thaw(serde)
        case ["message", number]:
            return _thawed(number, serde, known)
        case ["dict", items]:
            return {key: unpack(item, serde, known) for key, item in items.items()}
        case ["wrapped", blob, field, inner]:
            return _replaced(from_blob(serde, blob), field, unpack(inner, serde, known))
        case ["list" | "tuple" as kind, items]:
            values = []
            for item in items:
                if item[0] == "run":
                    values += [_thawed(number, serde, known) for number in range(item[1], item[2])]
                else:
                    values.append(unpack(item, serde, known))
            return values if kind == "list" else tuple(values)
        case ["lost", checkpoint_id]:
            raise StorageError(f"a value is in checkpoint {checkpoint_id}, which the session no longer has")
    raise StorageError(f"a checkpoint holds a value of the unknown kind {packed[0]!r}: upgrade agentstate")


def _thawed(number: int, serde: SerializerProtocol, known: Numbered) -> Any:
    if number not in known.by_number:
        raise StorageError(f"a checkpoint needs message number {number}, which the session no longer has")
    return known.by_number[number].thaw(serde)


def numbers_in(packed: Packed) -> Iterator[int]:
    """The messages that a packed value refers to."""
    match packed:
        case ["message", number]:
            yield number
        case ["run", start, stop]:
            yield from range(start, stop)
        case ["wrapped", _, _, inner]:
            yield from numbers_in(inner)
        case ["dict" | "list" | "tuple" as kind, items]:
            for item in items.values() if kind == "dict" else items:
                yield from numbers_in(item)
