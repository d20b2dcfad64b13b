"""The parts that a message's content is made of."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from agentstate.records.base import Record


class BasePart(Record, kw_only=True, tag_field="type"):
    """`extra` maps a format's name to whatever that format needs to give its input back exactly."""

    extra: dict[str, Any] | None = None


class Text(BasePart, tag="text"):
    """Plain text."""

    text: str


class Thinking(BasePart, tag="thinking"):
    """A model's reasoning. With a `signature`, it may be sent back only whole, and only to `provider`."""

    text: str
    signature: str | None = None
    provider: str | None = None


class RedactedThinking(BasePart, tag="redacted_thinking"):
    """Reasoning that `provider` encrypted."""

    data: str
    provider: str | None = None


class ToolCall(BasePart, tag="tool_call"):
    """A model's request to run a tool. Ids may repeat within a session.

    When the model's arguments were not a JSON object, `arguments` is empty and `invalid_arguments` holds
    the text that it sent.
    """

    id: str
    name: str
    arguments: dict[str, Any] = {}
    invalid_arguments: str | None = None


class ToolResult(BasePart, tag="tool_result"):
    """What a tool gave back for the call with the id `call_id`."""

    call_id: str
    content: "str | list[Part]" = ""
    is_error: bool = False
    name: str | None = None

    @property
    def parts(self) -> "list[Part]":
        """The content as a list of parts."""
        return as_parts(self.content)

    @property
    def text(self) -> str:
        """The text of the content."""
        return self.content if isinstance(self.content, str) else join_text(self.content)


class Media(BasePart, kw_only=True):
    """Bytes given inline as base64 `data`, by `url`, or by a provider's `file_id`."""

    data: str | None = None
    url: str | None = None
    file_id: str | None = None
    media_type: str | None = None


class Image(Media, tag="image"):
    """A picture: base64 `data` with its `media_type`, a `url`, or a provider's `file_id`."""


class File(Media, tag="file", kw_only=True):
    """A document or recording: base64 `data` with its `media_type`, a `url`, or a provider's `file_id`."""

    filename: str | None = None


class UnknownPart(BasePart, tag="unknown"):
    """A part that agentstate has no type for, kept as `format` gave it."""

    data: Any
    format: str | None = None


Part: TypeAlias = Text | Thinking | RedactedThinking | ToolCall | ToolResult | Image | File | UnknownPart


def as_parts(content: str | list[Part]) -> list[Part]:
    """Content as a list of parts. The empty string has none."""
    if isinstance(content, str):
        return [Text(content)] if content else []
    return content


def join_text(parts: Iterable[Part]) -> str:
    """The text parts and the text of tool results, a line apart."""
    return "\n".join(text for part in parts if isinstance(part, Text | ToolResult) and (text := part.text))
