"""All printing. Whatever passes through here is shown as text, and cannot drive the terminal."""

import asyncio
import contextlib
import functools
import io
import json
import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime

import msgspec
import typer
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text as StyledText

from agentstate import (
    File,
    Image,
    Message,
    OnProgress,
    Part,
    RedactedThinking,
    RunMark,
    SessionEntry,
    SessionMeta,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolStep,
)
from agentstate.context.langgraph import speaker
from agentstate.records.base import counted
from agentstate.records.json_text import fields

# Control characters but the tab, line and paragraph separators, direction overrides, and surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Span = str | tuple[str, str]  # Text, or text and a rich style.
_Lines = Iterator[list[Span]]

_ROLE_COLOURS = {"system": "magenta", "user": "green", "assistant": "cyan", "tool": "yellow"}
_NOT_SHOWN = ("type", "timestamp", "position")
_LINE_LENGTH = 200
_INDENT = "  "
_MOST_PROSE, _MOST_OUTPUT = 40, 12  # Lines, when shortening. A long line counts for several.
_WIDTH = 100


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go on in silence: `import ... | head` must still import everything."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())
        self.quiet = True


@functools.cache
def console(stderr: bool) -> Console:
    """Standard error, or standard output."""
    stream = sys.stderr if stderr else sys.stdout
    return _Console(file=stream, force_terminal=stream.isatty(), soft_wrap=True)


def prepare_streams() -> None:
    """Have characters that the terminal's encoding lacks printed as escapes."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def printable(text: str) -> str:
    """The text on one line, with visible escapes for what a terminal would obey or choke on."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def line(*spans: Span, stderr: bool = False) -> None:
    """Print one line."""
    lines([spans], stderr=stderr)


def lines(rows: Sequence[Sequence[Span]], *, stderr: bool = False) -> None:
    """Print some lines, each made of spans."""
    texts = [StyledText.assemble(*map(_safe, spans)) for spans in rows]
    console(stderr).print(StyledText("\n").join(texts))


def _safe(span: Span) -> Span:
    return printable(span) if isinstance(span, str) else (printable(span[0]), span[1])


def error(message: str) -> None:
    """Report a failure, on standard error."""
    line(("error: ", "bold red"), message, stderr=True)


def fail_with(errors: Sequence[Exception]) -> None:
    """Report the failures that did not stop the work, and if there were any, end with status 1."""
    for each in errors:
        error(str(each))
    if errors:
        raise typer.Exit(1)


def warning(message: str) -> None:
    """Report something that did not stop the work, on standard error."""
    line(("warning: ", "bold yellow"), message, stderr=True)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print aligned columns. No cell is cut or wrapped, so an id can always be copied."""
    cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    header, *body = (
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    )
    lines([[(header, "bold")], *([row] for row in body)])


def as_json(value: object) -> None:
    """Print records or JSON values as ASCII JSON, whose escapes carry any text safely."""
    try:
        print(json.dumps(msgspec.to_builtins(value)), file=console(False).file, flush=True)
    except BrokenPipeError:
        console(False).on_broken_pipe()


def result(value: object, text: str, for_scripts: bool) -> None:
    """Print what a command did, as JSON or as a line."""
    if for_scripts:
        as_json(value)
    else:
        line(text)


async def stream(text: AsyncIterator[str]) -> None:
    """Print a document: as UTF-8 to a file or a pipe, whatever the locale, and made safe on a terminal."""
    on_terminal = sys.stdout.isatty()
    try:
        async for piece in text:
            if on_terminal:
                sys.stdout.write("\n".join(map(printable, piece.split("\n"))))
            else:
                sys.stdout.buffer.write(piece.encode())
        sys.stdout.flush()
    except BrokenPipeError:
        console(False).on_broken_pipe()


async def until_closed(work: Awaitable[None]) -> None:
    """Await work that prints for ever, until nobody reads what it prints."""
    task = asyncio.ensure_future(work)
    while not task.done() and not console(False).quiet:
        await asyncio.wait([task], timeout=0.1)
    if not task.cancel():
        task.result()


def when(moment: datetime) -> str:
    """A time in the local zone, to the second."""
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[OnProgress]:
    """Gives a function that takes how much is done, and of how much. The bar appears at its first call."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console(True), transient=True, redirect_stdout=False)
    task = bar.add_task(title)

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if done < total and sys.stderr.isatty():
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def print_sessions(metas: list[SessionMeta], statuses: Mapping[str, str] | None = None) -> None:
    """A table of sessions, with their statuses if those are given."""
    headings = ["ID", "UPDATED", "ENTRIES", "OWNER", "TITLE"]
    rows = [
        [meta.id, when(meta.updated_at), str(meta.entry_count), meta.owner or "-", meta.title]
        for meta in metas
    ]
    if statuses:
        headings.insert(-1, "STATUS")
        for row in rows:
            row.insert(-1, statuses[row[0]])
    table(headings, rows)


def print_entry(entry: SessionEntry) -> None:
    """A message in full, and any other entry on one line."""
    if isinstance(entry, Message):
        print_message(entry)
        return
    text = _summary(entry)
    cut = text if len(text) <= _LINE_LENGTH else text[:_LINE_LENGTH] + "…"
    line((f"[{entry.position}] ", "dim"), (entry.entry_type, "blue"), (f" {cut}", "dim"))


def _summary(entry: SessionEntry) -> str:
    match entry:
        case RunMark():
            takes_over = entry.event in ("started", "resumed")
            words: list[object] = [
                entry.event,
                takes_over and entry.model and f"with {entry.model.model}",
                takes_over and entry.source != "Unknown" and f"from {entry.source}",
                entry.reason and f"({entry.reason})",
                entry.interrupt and "(interrupt)",
                entry.message and json.dumps(entry.message.text, ensure_ascii=False),
            ]
        case ToolStep():
            words = [
                f"{entry.event} call {entry.index + 1} of [{entry.message}]",
                entry.by and f"by {entry.by}",
                entry.expires_at and f"until {when(entry.expires_at)}",
                entry.duration_ms > 0 and f"in {entry.duration_ms:,} ms",
                entry.call and f"to {json.dumps(entry.call.arguments, ensure_ascii=False)}",
            ]
        case _:
            fields = {
                key: value for key, value in msgspec.to_builtins(entry).items() if key not in _NOT_SHOWN
            }
            return json.dumps(fields, ensure_ascii=False)
    return " ".join(word for word in words if isinstance(word, str) and word)


def print_message(
    message: Message, *, subgraph: str = "", mark: str = "", place: str = "unread", shorten: bool = False
) -> None:
    """A heading, then the parts. They are indented, so that no text can pass for a heading.

    `place` stands for the position of a message that has none.
    """
    heading: list[Span] = [
        (f"[{place if message.position is None else message.position}] ", "dim"),
        (speaker(message, subgraph), "dim" if subgraph else f"bold {_ROLE_COLOURS[message.role]}"),
        (f" ({mark})" if mark else "", "dim"),
        (f"  {message.model}" if message.model else "", "dim"),
    ]
    lines([[], heading, *_parts(message.parts, _INDENT, _MOST_PROSE if shorten else None)])


def call_lines(title: str, arguments: str, indent: str, shorten: bool) -> _Lines:
    """A call on one line. On a terminal, arguments that are long or have line breaks go below it."""
    named = fields(arguments) if sys.stdout.isatty() else [("", arguments)]
    if not named[0][0] and not (shorten and len(arguments) > _MOST_OUTPUT * _WIDTH):
        yield [indent, (f"{title} {arguments}", "blue")]
        return
    yield [indent, (title, "blue")]
    for name, value in named:
        if "\n" in value or len(value) > _WIDTH:
            yield [indent + _INDENT, (f"{name or 'arguments'}:", "blue")]
            yield from _text(value, indent + 2 * _INDENT, "", _MOST_OUTPUT if shorten else None)
        else:
            yield [indent + _INDENT, (f"{name}: ", "blue"), value]


def _parts(parts: Iterable[Part], indent: str, most: int | None) -> _Lines:
    for part in parts:
        if isinstance(part, Text):
            yield from _text(part.text, indent, "", most)
        elif isinstance(part, ToolCall):
            arguments = part.invalid_arguments or json.dumps(part.arguments, ensure_ascii=False)
            yield from call_lines(f"call {part.id}: {part.name}", arguments, indent, bool(most))
        else:
            failed = isinstance(part, ToolResult) and part.is_error
            yield [indent, (_label(part), "red" if failed else "blue")]
        if isinstance(part, Thinking):
            yield from _text(part.text, indent + _INDENT, "dim", most and _MOST_OUTPUT)
        elif isinstance(part, ToolResult):
            yield from _parts(part.parts, indent + _INDENT, most and _MOST_OUTPUT)


def _text(text: str, indent: str, style: str, most: int | None) -> _Lines:
    """Text that is longer than `most` lines keeps its start, and its end, where an error usually is."""
    text = text.replace("\r\n", "\n")
    if most and len(rows := re.findall(rf".{{1,{_WIDTH}}}\n?|\n", text)) > most + 1:
        head, tail = "".join(rows[: most - most // 3]), "".join(rows[-(most // 3) :])
        yield from _text(head.removesuffix("\n"), indent, style, None)
        left_out = counted(len(text) - len(head) - len(tail), "more character")
        yield [indent, (f"… {left_out}; --full shows them", "dim italic")]
        text = tail
    for row in text.split("\n") if text else []:
        yield [indent, (row, style)] if row else []


def _label(part: Part) -> str:
    match part:
        case Thinking():
            return "thinking:"
        case RedactedThinking():
            return "thinking (redacted)"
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
