"""All printing. Whatever passes through here is shown as text, and cannot drive the terminal."""

import asyncio
import functools
import io
import json
import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Sequence
from datetime import datetime

import msgspec
import typer
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

# Control characters but the tab, line and paragraph separators, direction overrides, and surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Span = str | tuple[str, str]  # Text, or text and a rich style.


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
    texts = [Text.assemble(*map(_safe, spans)) for spans in rows]
    console(stderr).print(Text("\n").join(texts))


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
