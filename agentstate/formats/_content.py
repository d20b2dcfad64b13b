"""What the formats share to map a message's content: residues, content blocks, media and tool arguments.

A residue is what a format keeps in `extra` to give its input back exactly. A decoder reads the typed fields,
writes them out again, and keeps the difference from its input: `drop` has the defaults that the input lacked,
and `add` what it had besides or instead. A default is dropped only while it is unchanged, and nothing added
overwrites anything, so an edit to a typed field always shows. Any other key is a hint that picks one of the
ways to write the typed fields.
"""

import base64
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeGuard, TypeVar

from agentstate.errors import AgentStateError, InvalidValue
from agentstate.formats._fields import Json, dumped, field, objects, optional
from agentstate.records.base import brief
from agentstate.records.entries import Message, SessionEntry
from agentstate.records.media import sniffed_type
from agentstate.records.parts import BasePart, Image, Media, Part, ToolCall, UnknownPart
from agentstate.records.pause import PausedExecutionState, ToolCallRecord
from agentstate.records.values import MAX_DEPTH, check_storable

_HasExtra = Message | BasePart | PausedExecutionState | ToolCallRecord
R = TypeVar("R", bound=_HasExtra)
E = TypeVar("E", bound=SessionEntry)
_DATA_URL = re.compile(r"data:([^,]*);base64,")
_FREE = ("args", "input", "json", "response")  # Under these, the keys are a tool's own.
_STYLES: dict[str, Json] = {
    "": {"separators": (",", ":"), "ensure_ascii": False},
    "ascii": {"separators": (",", ":")},
    "spaced": {"ensure_ascii": False},
    "spaced_ascii": {},
    "indented": {"indent": 2, "ensure_ascii": False},
    "indented_ascii": {"indent": 2},
}
_ENCODERS = {style: json.JSONEncoder(**options) for style, options in _STYLES.items()}
# An escaped backslash and a whole pair are matched only to step over them.
_LONE_ESCAPE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


def difference(written: Json, raw: Json) -> Json:
    """What `patched` needs to turn `written` into `raw`."""
    sides = {"drop": _only_in(written, raw), "add": _only_in(raw, written)}
    return {name: side for name, side in sides.items() if side}


def _only_in(one: Json, other: Json) -> Json:
    found = {}
    for key, value in one.items():
        if isinstance(value, dict) and isinstance(other.get(key), dict):
            if inner := _only_in(value, other[key]):
                found[key] = inner
        elif key not in other or other[key] != value:
            found[key] = value
    return found


def patched(written: Json, residue: Json) -> Json:
    """`written`, changed in place by a `difference`."""
    if "drop" in residue:
        _drop(written, residue["drop"])
    if "add" in residue:
        _add(written, residue["add"])
    return written


def _drop(target: Json, defaults: Json) -> None:
    for key, value in defaults.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _drop(target[key], value)
        elif key in target and target[key] == value:
            del target[key]


def _add(target: Json, additions: Json) -> None:
    for key, value in additions.items():
        if key not in target:
            target[key] = value if type(value) is str else deepcopy(value)
        elif isinstance(value, dict) and isinstance(target[key], dict):
            _add(target[key], value)


@dataclass(frozen=True)
class Residue:
    """One format's share of `extra`."""

    format: str

    def of(self, record: _HasExtra) -> Json:
        """All that this format keeps on the record."""
        kept: Json = record.extra.get(self.format, {}) if record.extra else {}
        return kept

    def note(self, record: R, **hints: Any) -> R:
        """Put the hints that are not empty on a record that is being decoded."""
        if kept := {name: hint for name, hint in hints.items() if hint}:
            record.extra = {self.format: self.of(record) | kept}
        return record

    def keep(self, record: R, written: Json, raw: Json) -> R:
        """Note how `raw` differs from what the record's typed fields give."""
        return self.note(record, **difference(written, raw))

    def restore(self, record: _HasExtra, written: Json) -> Json:
        """The inverse of `keep`."""
        return patched(written, self.of(record)) if record.extra else written

    def unknown(self, raw: Any) -> UnknownPart:
        """Something that has no type here, to be written back as it is."""
        return UnknownPart(raw, self.format)

    def owns(self, part: Part) -> TypeGuard[UnknownPart]:
        """Whether this format's `unknown` made the part."""
        return isinstance(part, UnknownPart) and part.format == self.format

    def write_unknown(self, part: Part) -> Any:
        """The inverse of `unknown`. None for any other part."""
        return deepcopy(part.data) if self.owns(part) else None

    def read_call(self, call_id: str, raw: Json, path: str) -> ToolCall:
        """The call in an object with a `name` and `arguments`, with hints that give the same text back."""
        name, text = field(raw, "name", path, str), optional(raw, "arguments", path, str, dict)
        if text is None:
            return ToolCall(call_id, name)
        if isinstance(text, dict):  # Some compatible servers send the object itself.
            return self.note(ToolCall(call_id, name, text), style="object")
        arguments = parse(text)
        if not isinstance(arguments, dict):
            return ToolCall(call_id, name, invalid_arguments=text)
        style = next((style for style in _STYLES if dump(arguments, style) == text), None)
        return self.note(ToolCall(call_id, name, arguments), style=style, arguments=style is None and text)

    def write_call(self, call: ToolCall) -> Json:
        """The inverse of `read_call`. The original text is used only while it still means `call.arguments`."""
        hints = self.of(call)
        arguments: str | Json
        if call.invalid_arguments is not None and not call.arguments:
            arguments = call.invalid_arguments
        elif hints.get("style") == "object":
            arguments = deepcopy(call.arguments)
        else:
            arguments = dump(call.arguments, hints.get("style", ""))
            # Compared as text, because True == 1 in Python.
            if "arguments" in hints and dump(parse(hints["arguments"])) == arguments:
                arguments = hints["arguments"]
        return {"name": call.name, "arguments": arguments}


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
        return self._part_of(raw, path, place)

    def _part_of(self, raw: Json, path: str, place: str) -> Part:
        if (part := self.read_block(raw, path)) is not None:
            self.residue.note(part, verbatim=not self.fits(part, place))
            if (written := self.write_block(part, place)) is not None:
                return self.residue.keep(part, written, raw)
        return self.residue.unknown(raw)

    def write(self, content: str | list[Part], place: str) -> str | list[Any]:
        """Content in this format, without the parts that it cannot carry in that place."""
        return content if isinstance(content, str) else self.write_parts(content, place)

    def write_parts(self, parts: list[Part], place: str) -> list[Any]:
        """Like `write`, for content that is a list."""
        blocks = []
        for part in parts:
            if (block := self._write_one(part, place)) is not None:
                blocks.append(block)
        return blocks

    def carries(self, part: Part, place: str) -> bool:
        """Whether the provider takes the part in that place, wherever it was found."""
        if isinstance(part, UnknownPart):
            return isinstance(part.data, dict) and "type" in part.data and self.residue.owns(part)
        return self.fits(part, place) and self.write_block(part, place) is not None

    def _write_one(self, part: Part, place: str) -> Any:
        if isinstance(part, UnknownPart):
            return self.residue.write_unknown(part)
        if not (self.fits(part, place) or self.residue.of(part).get("verbatim")):
            return None
        written = self.write_block(part, place)
        return self.residue.restore(part, written) if written is not None and part.extra else written

    def write_result(self, content: str | list[Part]) -> str | list[Any]:
        """A tool result's content. If all of it is left out, the call still gets an answer."""
        if isinstance(content, str):
            return content
        written = self.write_parts(content, "result")
        return "" if content and not written else written


class KeyedBlocks(Blocks):
    """Gemini's and Bedrock's blocks, which are named by a key and have no `type`."""

    def _read_one(self, raw: Json, path: str, place: str) -> Part:
        return self._part_of(raw, path, place)

    def carries(self, part: Part, place: str) -> bool:
        if isinstance(part, UnknownPart):
            return isinstance(part.data, dict) and self.residue.owns(part) and self.fits(part, place)
        return super().carries(part, place)


def checked(records: Iterable[E], kind: type = Message, name: str = "messages") -> list[E]:
    """The records as a list. Raises `InvalidValue` if one of them is not of that kind."""
    if not isinstance(records, kind | Iterable):
        raise InvalidValue(f"{name} must be a list of {kind.__name__}, not {brief(records)}")
    listed: list[Any] = [records] if isinstance(records, kind) else list(records)
    for index, record in enumerate(listed):
        if not isinstance(record, kind):
            raise InvalidValue(f"{name}[{index}] is not a {kind.__name__}: {brief(record)}")
    return listed


@contextmanager
def encoding(name: str) -> Iterator[None]:
    """Turns a failure to encode into `InvalidValue`. Structs do not check their fields, which may hold anything."""
    try:
        yield
    except AgentStateError:
        raise
    except (TypeError, ValueError, AttributeError, LookupError, OverflowError, RecursionError) as error:
        raise InvalidValue(f"a field of {name} has a value that cannot be encoded: {error}") from error


def encode_each(messages: Iterable[Message], write: Callable[[Message], list[Json]]) -> list[Json]:
    """The items of all the messages, in order."""
    listed = checked(messages)
    with encoding("messages"):
        return [item for message in listed for item in write(message)]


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
        return sniffed_type(part.data)
    return part.media_type


def inline_data(part: Media) -> str | None:
    """A part's data as a data URL, or as bare base64 if its type is not known."""
    kind = media_type(part)
    return part.data if part.data is None or kind is None else f"data:{kind};base64,{part.data}"


def image_url(part: Image) -> str | None:
    """An image's data URL, or else its address."""
    return part.url if part.data is None else inline_data(part)


def as_json(value: Any, found: set[str] | None = None, key: str = "", depth: int = 0) -> Any:
    """A copy with base64 in place of bytes. The keys that held bytes are added to `found`."""
    if isinstance(value, bytes | bytearray):
        if found is not None:
            found.add(key)
        return base64.b64encode(value).decode()
    if depth > MAX_DEPTH or isinstance(value, str):  # What is too deep is refused by whoever reads it.
        return value
    if isinstance(value := dumped(value), Mapping):
        return {name: as_json(each, found, name, depth + 1) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each, found, key, depth + 1) for each in value]
    return value


def with_bytes(value: Any, keys: Collection[str]) -> Any:
    """The same JSON value, with bytes in place of the base64 under some keys."""
    if isinstance(value, list):
        for each in value:
            with_bytes(each, keys)
    elif isinstance(value, dict):
        for key, each in value.items():
            if key in keys and isinstance(each, str):
                with suppress(ValueError):
                    value[key] = base64.b64decode(each, validate=True)
            elif key not in _FREE:
                with_bytes(each, keys)
    return value


# Tool arguments as text, which is how OpenAI sends them.


def dump(value: object, style: str = "") -> str:
    """JSON text, compact unless another style is named."""
    return _ENCODERS.get(style, _ENCODERS[""]).encode(value)


def parse(text: str) -> Any:
    """The value of JSON text, or None if it has none that can be stored in a part."""
    try:
        value = json.loads(text)
        check_storable([value], "arguments")
    except (ValueError, RecursionError):
        return None
    return value


def sendable(arguments: str | Json | None) -> str:
    """Arguments as a request needs them: text, in which no escape stands for a lone surrogate."""
    text = arguments if isinstance(arguments, str) else dump(arguments or {})
    if "\\" not in text:
        return text
    return _LONE_ESCAPE.sub(lambda found: "\\ufffd" if found[1] else found[0], text)


def read_custom_call(call_id: str, raw: Json, path: str) -> ToolCall:
    """A call to a custom tool, whose input is free text. That becomes the one argument, `input`."""
    return ToolCall(call_id, field(raw, "name", path, str), {"input": field(raw, "input", path, str)})


def write_custom_call(call: ToolCall) -> Json:
    """The inverse of `read_custom_call`."""
    text = call.arguments.get("input")
    is_text = isinstance(text, str) and len(call.arguments) == 1
    return {"name": call.name, "input": text if is_text else dump(call.arguments)}
