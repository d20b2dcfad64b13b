"""Reads and writes a `content` value: a string, or a list of blocks."""

import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from agentstate.errors import InvalidValue
from agentstate.formats._reading import Json, field, objects, optional
from agentstate.formats._residue import Residue
from agentstate.records.base import brief
from agentstate.records.entries import Message
from agentstate.records.parts import Image, Media, Part, UnknownPart

_DATA_URL = re.compile(r"data:([^,]*);base64,")
_IMAGE_STARTS = {"iVBOR": "image/png", "/9j/": "image/jpeg", "R0lGOD": "image/gif", "UklGR": "image/webp"}


@dataclass(frozen=True)
class Blocks:
    """A format's content blocks. A `place` is the role of the message, or "result" inside a tool result.

    `read_block` gives None for a block of unknown kind. `write_block` gives None for a part that has no shape
    at all, and `fits` says whether the provider takes that shape in that place. A decoded part that does not
    fit is marked `verbatim`: it goes back where it was, while a translated one is left out.
    """

    residue: Residue
    read_block: Callable[[Json, str], Part | None]
    write_block: Callable[[Part, str], Json | None]
    fits: Callable[[Part, str], bool]

    def read(self, raw: Json, key: str, path: str, place: str) -> str | list[Part]:
        """The content under `key`. Null and absent content are the empty string."""
        content = optional(raw, key, path, str, list)
        if not isinstance(content, list):
            return content or ""
        return [self._read_one(block, at, place) for block, at in objects(content, f"{path}.{key}")]

    def _read_one(self, raw: Json, path: str, place: str) -> Part:
        field(raw, "type", path, str)
        if (part := self.read_block(raw, path)) is not None:
            self.residue.note(part, verbatim=not self.fits(part, place))
            if (written := self.write_block(part, place)) is not None:
                return self.residue.keep(part, written, raw)
        return UnknownPart(raw, self.residue.format)

    def write(self, content: str | list[Part], place: str) -> str | list[Any]:
        """Content in this format, without the parts that it cannot carry in that place."""
        return content if isinstance(content, str) else self.write_parts(content, place)

    def write_parts(self, parts: list[Part], place: str) -> list[Any]:
        """Like `write`, for content that is a list."""
        return [block for part in parts if (block := self._write_one(part, place)) is not None]

    def carries(self, part: Part, place: str) -> bool:
        """Whether the provider takes the part in that place, wherever it was found."""
        if isinstance(part, UnknownPart):
            is_block = isinstance(part.data, dict) and "type" in part.data
            return is_block and part.format == self.residue.format
        return self.fits(part, place) and self.write_block(part, place) is not None

    def _write_one(self, part: Part, place: str) -> Any:
        if isinstance(part, UnknownPart):
            return deepcopy(part.data) if part.format == self.residue.format else None
        if not (self.residue.of(part).get("verbatim") or self.fits(part, place)):
            return None
        written = self.write_block(part, place)
        return None if written is None else self.residue.restore(part, written)

    def write_result(self, content: str | list[Part]) -> str | list[Any]:
        """A tool result's content. If all of it is left out, the call still gets an answer."""
        written = self.write(content, "result")
        return "" if content and not written else written


def checked(messages: Iterable[Message]) -> list[Message]:
    """The messages as a list. Raises `InvalidValue` if one of them is something else."""
    listed: list[Message] = [messages] if isinstance(messages, Message) else list(messages)
    for index, message in enumerate(listed):
        if not isinstance(message, Message):
            raise InvalidValue(f"messages[{index}] is not a Message: {brief(message)}")
    return listed


def encode_each(messages: Iterable[Message], write: Callable[[Message], list[Json]]) -> list[Json]:
    """The items of all the messages, in order."""
    return [item for message in checked(messages) for item in write(message)]


def is_refusal(part: UnknownPart) -> bool:
    """Whether a part is one of OpenAI's refusals, with some text."""
    block = part.data if isinstance(part.data, dict) else {}
    return block.get("type") == "refusal" and isinstance(block.get("refusal"), str) and bool(block["refusal"])


def speaker(message: Message) -> str:
    """The role that carries a message's content. No provider has a tool role for anything but results."""
    return "user" if message.role == "tool" else message.role


def without_none(**fields: Any) -> Json:
    """The fields that have a value."""
    return {key: value for key, value in fields.items() if value is not None}


def split_url(text: str | None, otherwise: str = "url") -> Json:
    """The `Media` fields of a base64 data URL. Any other text goes in the field named by `otherwise`."""
    if text and (found := _DATA_URL.match(text)):
        return {"media_type": found[1], "data": text[found.end() :]}
    return {otherwise: text}


def media_type(part: Media) -> str | None:
    """The stated media type, or else the one that an image's first bytes show."""
    if part.media_type is None and isinstance(part, Image) and part.data:
        return next((kind for start, kind in _IMAGE_STARTS.items() if part.data.startswith(start)), None)
    return part.media_type


def inline_data(part: Media) -> str | None:
    """A part's data as a data URL, or as bare base64 if its type is not known."""
    kind = media_type(part)
    return part.data if part.data is None or kind is None else f"data:{kind};base64,{part.data}"


def image_url(part: Image) -> str | None:
    """An image's data URL, or else its address."""
    return part.url if part.data is None else inline_data(part)
