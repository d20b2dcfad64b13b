"""The entries of a session's log."""

import math
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

import msgspec

from agentstate.errors import WrongType
from agentstate.records.base import Record, brief, now_utc
from agentstate.records.parts import Part, Text, ToolCall, ToolResult, as_parts, join_text
from agentstate.records.values import from_json_value, to_json_value

T = TypeVar("T")
Position: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
Role: TypeAlias = Literal["system", "user", "assistant", "tool"]


class SessionEntry(Record, kw_only=True, tag_field="type"):
    """One entry of a log.

    Attributes:
        timestamp: When the entry was made. It needs a time zone.
        position: Its index in the log, from 0, which a store sets on the entries that it loads. It is not
            stored and does not count in comparisons, so a loaded entry equals the one that was appended.
    """

    timestamp: datetime = msgspec.field(default_factory=now_utc)
    position: int | None = None

    @property
    def entry_type(self) -> str:
        """The kind of entry, as it is named in `LoadOptions.entry_types` and on disk."""
        return str(self.__struct_config__.tag)

    def _subtype(self) -> str | None:
        """A name within the entry type, by which entries can be loaded without reading the others."""
        return None

    def _moved(self, new_position: Callable[[int], int]) -> Self:
        """This entry, with the positions that it names translated for a log whose entries have shifted."""
        return self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SessionEntry):
            return NotImplemented
        if other.position != self.position:
            other = msgspec.structs.replace(other, position=self.position)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class Usage(Record):
    """Tokens that a model call took.

    Attributes:
        input_tokens: The prompt's, without those read from or written to a cache.
        output_tokens: The reply's.
        cache_read_tokens: The prompt's that were read from a cache.
        cache_write_tokens: The prompt's that were written to a cache.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """All tokens in and out."""
        return self.input_tokens + self.output_tokens + self.cache_read_tokens + self.cache_write_tokens


class UsageTotals(Usage):
    """The usage and cost of many messages.

    Attributes:
        cost: The sum of their costs.
        requests: How many of them reported a usage or a cost.
    """

    cost: float = 0.0
    requests: int = 0

    @classmethod
    def of(cls, messages: "Iterable[Message]") -> Self:
        """The sums over some `messages`. A response that is stored in pieces, or twice, counts once.

        Raises:
            InvalidValue: One of them is not a `Message`.
        """
        tally = UsageTally()
        try:
            for message in messages:
                tally.add(message)
        except (TypeError, AttributeError) as error:
            raise WrongType(f"messages must be a list of Message: {error}") from error
        return cls(**msgspec.structs.asdict(tally.totals()))


class UsageTally:
    """Sums usage a message at a time, with the last figures of each response."""

    def __init__(self) -> None:
        self._billed: dict[object, tuple[Usage | None, float | None]] = {}

    def add(self, message: "Message") -> None:
        """Count a message, in place of an earlier one from the same response."""
        if message.usage or message.cost is not None:
            self._billed[response_of(message) or len(self._billed)] = message.usage, message.cost

    def totals(self) -> UsageTotals:
        """The sums so far."""
        return summed(self._billed.values())


def summed(calls: Iterable[tuple[Usage | None, float | None]]) -> UsageTotals:
    """The sums over the usage and cost of some calls, none of which is kept."""
    totals = UsageTotals()

    def count(usage: Usage | None, cost: float | None) -> float:
        totals.requests += 1
        if usage:
            totals.input_tokens += usage.input_tokens
            totals.output_tokens += usage.output_tokens
            totals.cache_read_tokens += usage.cache_read_tokens
            totals.cache_write_tokens += usage.cache_write_tokens
        return cost or 0

    totals.cost = math.fsum(count(*call) for call in calls)
    return totals


def billed(messages: "Iterable[Message]") -> "list[Message]":
    """Those that report a usage or a cost, but only the last from each response."""
    reporting = (each for each in messages if each.usage or each.cost is not None)
    return list({response_of(each) or at: each for at, each in enumerate(reporting)}.values())


def response_id(message: "Message") -> str | None:
    """The id of the response that a message is one of Claude Code's lines of, or is made from."""
    match message.extra:
        case {"claude_code": {"message": {"id": str(id)}}} | {"claude_response": str(id)}:
            return id or None
    return None


def response_of(message: "Message") -> tuple[object, ...] | None:
    """What the messages that report one response's usage have in common, from what their format keeps."""
    if not (message.extra and message.usage):
        return None
    if response := response_id(message):
        return (response,)
    match message.extra:
        case {"import": {"response": str(id)}}:  # Its file may have it again, with more in it.
            return (id,)
        # The frameworks store a response again when they edit the history. A chunk has only its own share.
        case {"langchain": {"add": {"data": {"id": str(id)} as fields}}} if "tool_call_chunks" not in fields:
            return id, message.usage.total_tokens
        case {"pydantic_ai": {"add": {"provider_response_id": str(id)}}}:
            return id, message.usage.total_tokens, message.timestamp.timestamp()
    return None


class Message(SessionEntry, tag="message"):
    """A turn of the conversation.

    Attributes:
        role: Who speaks.
        content: A string or a list of parts. `parts` is always a list.
        model: The model that wrote it.
        provider: That model's provider.
        usage: The tokens that the model call took.
        cost: What the call cost, in a unit of the application's choice.
        stop_reason: Why the model stopped.
        metadata: The application's own JSON.
        extra: By a format's name, whatever that format needs to give its input back exactly.
    """

    role: Role
    content: str | list[Part] = ""
    model: str | None = None
    provider: str | None = None
    usage: Usage | None = None
    cost: float | None = None
    stop_reason: str | None = None
    metadata: dict[str, Any] | None = None
    extra: dict[str, Any] | None = None

    @classmethod
    def system(cls, *content: str | Part, **fields: Any) -> Self:
        """A system prompt.

        Args:
            *content: Strings and parts.
            **fields: Any other fields of the message, such as `model` or `usage`.
        """
        return cls("system", _content(content), **fields)

    @classmethod
    def user(cls, *content: str | Part, **fields: Any) -> Self:
        """A user's turn: `Message.user("What is this?", Image(url=...))`.

        Args:
            *content: Strings and parts.
            **fields: Any other fields of the message, such as `model` or `usage`.
        """
        return cls("user", _content(content), **fields)

    @classmethod
    def assistant(cls, *content: str | Part, **fields: Any) -> Self:
        """A model's turn: `Message.assistant("Looking.", ToolCall("c1", "search", {...}), model=...)`.

        Args:
            *content: Strings and parts.
            **fields: Any other fields of the message, such as `model` or `usage`.
        """
        return cls("assistant", _content(content), **fields)

    @classmethod
    def tool(
        cls,
        call_id: str,
        content: str | list[Part] = "",
        *,
        is_error: bool = False,
        name: str | None = None,
        **fields: Any,
    ) -> Self:
        """The result of one tool call.

        Args:
            call_id: The id of the call that this answers.
            content: Text, or a list of parts.
            is_error: Whether the call failed.
            name: The tool's name.
            **fields: Any other fields of the message, such as `model` or `usage`.
        """
        return cls("tool", [ToolResult(call_id, content, is_error, name)], **fields)

    @property
    def parts(self) -> list[Part]:
        """The content as a list of parts."""
        content = self.content
        return content if type(content) is list else as_parts(content)

    @property
    def text(self) -> str:
        """What was said: the text parts and the text of tool results, a line apart. No thinking."""
        return self.content if isinstance(self.content, str) else join_text(self.content)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls among the parts."""
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def tool_results(self) -> list[ToolResult]:
        """The results among the parts."""
        return [part for part in self.parts if isinstance(part, ToolResult)]

    def __repr__(self) -> str:
        content = self.content if isinstance(self.content, list) else [self.content]
        shown = [brief(part.text if isinstance(part, Text) else part) for part in content]
        shown += [
            f"{name}={brief(value)}"
            for name, value in self.__rich_repr__()
            if name not in ("role", "content", "timestamp", "extra")
        ]
        return f"Message.{self.role}({', '.join(shown)})"


def _content(items: tuple[str | Part, ...]) -> str | list[Part]:
    if len(items) == 1 and isinstance(items[0], str | list):
        return items[0]
    return [Text(item) if isinstance(item, str) else item for item in items]


class ModelChange(SessionEntry, tag="model_change"):
    """From here on, the session uses another model.

    Attributes:
        model: The new model.
        provider: Its provider.
        previous_model: The model until now.
        previous_provider: That one's provider.
        settings: The new model's settings, as JSON.
    """

    model: str
    provider: str | None = None
    previous_model: str | None = None
    previous_provider: str | None = None
    settings: dict[str, Any] | None = None


class ThinkingLevelChange(SessionEntry, tag="thinking_level_change"):
    """From here on, the model thinks at another level.

    Attributes:
        level: The new level, in the provider's words.
        previous_level: The level until now.
    """

    level: str
    previous_level: str | None = None


class Stub(Record):
    """A shorter stand-in, in the model's view, for one part of a message.

    Attributes:
        position: The message's position.
        index: The part's index in that message.
        part: What the model sees in its place.
    """

    position: Position
    index: Position
    part: Part


class Compaction(SessionEntry, tag="compaction"):
    """In the model's view, a summary stands for a range of messages.

    Only the latest compaction counts, so each repeats what still holds of the one before.

    Attributes:
        summary: What the model sees in place of the range.
        start: The first position of the range.
        end: The position after its last.
        removed_count: How many messages were folded into the summary.
        tokens_before: The size of the view before.
        tokens_after: Its size after.
        kept: The positions in the range whose messages stay in the view all the same.
        stubs: Single parts that are shortened.
        memory: What the compactor passes on to its next run.
    """

    summary: str = ""
    start: int = 0
    end: int = 0
    removed_count: int = 0
    tokens_before: int = 0
    tokens_after: int = 0
    kept: list[Position] = []
    stubs: list[Stub] = []
    memory: dict[str, Any] | None = None

    def _moved(self, new_position: Callable[[int], int]) -> Self:
        def survives(position: int) -> bool:
            return new_position(position) != new_position(position + 1)

        return msgspec.structs.replace(
            self,
            start=new_position(self.start),
            end=new_position(self.end),
            kept=[new_position(position) for position in self.kept if survives(position)],
            stubs=[
                msgspec.structs.replace(stub, position=new_position(stub.position))
                for stub in self.stubs
                if survives(stub.position)
            ],
        )


class Label(SessionEntry, tag="label"):
    """A bookmark.

    Attributes:
        text: What it says.
        target: The position of the entry that it marks, or None for this point of the log.
    """

    text: str
    target: Position | None = None

    def _moved(self, new_position: Callable[[int], int]) -> Self:
        return (
            self if self.target is None else msgspec.structs.replace(self, target=new_position(self.target))
        )


class State(SessionEntry, tag="state"):
    """The application's state. The latest one under each key counts.

    Attributes:
        data: Any JSON value.
        key: Which of the session's states this is.
    """

    data: Any
    key: str = "default"

    @classmethod
    def of(cls, value: object, key: str = "default") -> Self:
        """Hold `value`, which is a JSON value, a msgspec struct or a dataclass, under `key`.

        Raises:
            InvalidValue: The struct or dataclass would not come back equal from JSON.
        """
        return cls(to_json_value(value), key)

    def decode(self, type: type[T]) -> T:
        """The data as an instance of `type`, such as a struct, a dataclass or `list[int]`.

        Raises:
            InvalidValue: The data does not fit that type.
        """
        return from_json_value(self.data, type)

    def _subtype(self) -> str:
        return self.key


class Custom(SessionEntry, tag="custom"):
    """The application's own data. It is never sent to the model.

    Attributes:
        name: The kind of data, by which it can be loaded.
        data: Any JSON value.
    """

    name: str
    data: Any = None

    @classmethod
    def of(cls, value: object, name: str | None = None) -> Self:
        """Hold `value`, a msgspec struct or a dataclass, under `name` or else its class's name.

        Raises:
            InvalidValue: The value would not come back equal from JSON.
        """
        return cls(name or type(value).__name__, to_json_value(value))

    def decode(self, type: type[T]) -> T:
        """The data as an instance of `type`, such as a struct, a dataclass or `list[int]`.

        Raises:
            InvalidValue: The data does not fit that type.
        """
        return from_json_value(self.data, type)

    def _subtype(self) -> str:
        return self.name


class Rewind(SessionEntry, tag="rewind"):
    """The session goes on as it was at an earlier point. The later entries stay in the log.

    Attributes:
        to: How many entries the session had at that point.
    """

    to: Position

    def _moved(self, new_position: Callable[[int], int]) -> Self:
        return msgspec.structs.replace(self, to=new_position(self.to))


class UnknownEntry(SessionEntry, tag="unknown"):
    """An entry that this release cannot read, usually a newer one's.

    Attributes:
        data: Its JSON, which is written back unchanged.
    """

    data: dict[str, Any]

    @property
    def entry_type(self) -> str:
        """The type that the entry has on disk."""
        return str(self.data.get("type"))
