"""How an entry looks in a terminal."""

import json
from collections.abc import Iterable, Iterator

import msgspec

from agentstate import (
    File,
    Image,
    Message,
    Part,
    RedactedThinking,
    SessionEntry,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
)
from agentstate.cli import output
from agentstate.records.base import counted

_ROLE_COLOURS = {"system": "magenta", "user": "green", "assistant": "cyan", "tool": "yellow"}
_NOT_SHOWN = ("type", "timestamp", "position")
_LINE_LENGTH = 200
_INDENT = "  "

_Lines = Iterator[list[output.Span]]


def print_entry(entry: SessionEntry) -> None:
    """A message in full, and any other entry on one line."""
    if isinstance(entry, Message):
        print_message(entry)
        return
    fields = {name: value for name, value in msgspec.to_builtins(entry).items() if name not in _NOT_SHOWN}
    text = json.dumps(fields, ensure_ascii=False)
    cut = text if len(text) <= _LINE_LENGTH else text[:_LINE_LENGTH] + "…"
    output.line((f"[{entry.position}] ", "dim"), (entry.entry_type, "blue"), (f" {cut}", "dim"))


def print_message(message: Message) -> None:
    """A heading, then the parts. They are indented, so that no text can pass for a heading."""
    heading: list[output.Span] = [
        (f"[{message.position}] ", "dim"),
        (message.role, f"bold {_ROLE_COLOURS[message.role]}"),
        (f"  {message.model}" if message.model else "", "dim"),
    ]
    output.lines([[], heading, *_parts(message.parts, _INDENT)])


def _parts(parts: Iterable[Part], indent: str) -> _Lines:
    for part in parts:
        if isinstance(part, Text):
            yield from _text(part.text, indent, "")
            continue
        failed = isinstance(part, ToolResult) and part.is_error
        yield [indent, (_label(part), "red" if failed else "blue")]
        if isinstance(part, Thinking):
            yield from _text(part.text, indent + _INDENT, "dim")
        elif isinstance(part, ToolResult):
            yield from _parts(part.parts, indent + _INDENT)


def _text(text: str, indent: str, style: str) -> _Lines:
    for line in text.replace("\r\n", "\n").split("\n") if text else []:
        yield [indent, (line, style)] if line else []


def _label(part: Part) -> str:
    match part:
        case Thinking():
            return "thinking:"
        case RedactedThinking():
            return "thinking (redacted)"
        case ToolCall():
            arguments = part.invalid_arguments or json.dumps(part.arguments, ensure_ascii=False)
            return f"call {part.id}: {part.name} {arguments}"
        case ToolResult():
            return f"{'error' if part.is_error else 'result'} of {part.call_id}:"
        case Image():
            return f"image: {_media(part)}"
        case File():
            return f"file: {part.filename or _media(part)}"
    data = getattr(part, "data", None)
    return f"part of type {data.get('type', 'unknown') if isinstance(data, dict) else 'unknown'}"


def _media(part: Image | File) -> str:
    if part.data is not None:
        size = counted(len(part.data.rstrip("=")) * 3 // 4, "byte")
        return f"{part.media_type or 'inline'}, {size}"
    return part.url or part.file_id or "no content"
