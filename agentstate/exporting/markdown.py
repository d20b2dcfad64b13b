"""A session as Markdown, in which transcript text cannot become HTML, an image or a heading."""

import re
from collections.abc import AsyncIterator, Iterator

from agentstate.exporting.outline import (
    Note,
    Outline,
    ToolUse,
    Turn,
    as_json,
    describe,
    session_facts,
    visible,
    when,
)
from agentstate.records.json_text import fields
from agentstate.records.parts import Media, Part, RedactedThinking, Text, Thinking, ToolResult, UnknownPart
from agentstate.runs import report as reports
from agentstate.session import Session

# An underscore inside a word is no markup. Not every renderer takes a backslash before "<" or "&".
_MARKUP = re.compile(r"[\\`*\[\]#|~$]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_UNDERLINE = re.compile(r"^(?==|-(?! \w))")
_CODE = re.compile(r"^```([\w+-]*)\n(.*?)(?:^```$|\Z)", re.MULTILINE | re.DOTALL)
# Only known names are passed on, since viewers draw or run the blocks of some others.
_LANGUAGE = re.compile(
    "bash|c|cpp|css|diff|go|java|javascript|js|json|py|python|rust|sh|sql|toml|ts|typescript|yaml"
)


async def session_page(session: Session) -> AsyncIterator[str]:
    """A session's page, piece by piece."""
    meta = await session.meta()
    report = await reports.of(session._log, session.id)
    outline = Outline(session, meta, report)
    yield f"# {_inline(meta.title or meta.id)}\n\nSession: {_facts(session_facts(meta))}\n\n"
    yield "".join(f"{block}\n\n" for block in _status(report))
    async for item in outline.items():
        blocks = _turn(item) if isinstance(item, Turn) else _note(item)
        yield "".join(f"{block}\n\n" for block in blocks if block)
    marked = f"Marked: {_facts(outline.marked)}\n\n" if outline.marked else ""
    yield f"---\n\n{marked}In all: {_facts(outline.totals)}\n"


def _status(report: reports.Report) -> Iterator[str]:
    yield f"Status: **{report.status}**, when exported at {when(report.at)}. {_inline(report.summary)}".rstrip()
    if report.command:
        yield _fenced(report.command, "sh")
    for call, words, commands in report.calls:
        yield f"**{words.capitalize()}:** {_inline(call.tool_name)}"
        yield from _json(as_json(call.arguments))
        yield from [_fenced("\n".join(commands), "sh")] if commands else ()


def _json(text: str) -> Iterator[str]:
    for name, value in fields(text):
        yield from [f"*{_inline(name)}*", _fenced(value)] if name else [_fenced(value, "json")]


def _turn(turn: Turn) -> Iterator[str]:
    message = turn.message
    yield f"## {message.role.capitalize()}{_marks(turn.marks)}"
    yield f"*{_facts([f'#{message.position}', *turn.facts, when(message.timestamp)])}*"
    for block in turn.blocks:
        yield from _tool(block) if isinstance(block, ToolUse) else _part(block)


def _note(note: Note) -> Iterator[str]:
    detail = [note.detail, "" if note.target is None else f"on #{note.target}"]
    said = f": {_facts(detail)}" if any(detail) else ""
    yield f"**{_inline(note.title)}**{_marks(note.marks)}{said}"
    yield note.body and _fenced(note.body)


def _tool(use: ToolUse) -> Iterator[str]:
    yield f"**{'Call' if use.call else 'Result of'}** {_inline(use.name)}{_marks([use.status])}"
    yield from _json(use.arguments) if use.arguments else ()
    yield from (f"- {_inline(event)}" for event in use.history)
    if use.result:
        if use.call:
            yield f"**Result**{_marks(['rewound'] * use.result_rewound)}"
        yield from _part(use.result)


def _part(part: Part) -> Iterator[str]:
    match part:
        case Text():
            yield from _prose(part.text)
        case Thinking():
            yield "**Thinking**"
            yield from _prose(part.text)
        case RedactedThinking():
            yield "**Thinking** (encrypted)"
        case ToolResult():
            for each in part.parts:
                yield from [_fenced(each.text)] if isinstance(each, Text) else _part(each)
        case Media():
            yield _inline(describe(part))
        case UnknownPart():
            yield "**Other content**"
            yield _fenced(as_json(part.data), "json")
        case _:
            yield _fenced(f"{part.name} {as_json(part.arguments)}")


def _prose(text: str) -> Iterator[str]:
    """Text as a quotation, so that it is plain whose it is. Its code blocks stay code blocks."""
    text, done = re.sub(r"\r\n?", "\n", text), 0
    for code in _CODE.finditer(text):
        yield _quoted(text[done : code.start()])
        yield _fenced(code[2].removesuffix("\n"), code[1] if _LANGUAGE.fullmatch(code[1]) else "")
        done = code.end()
    yield _quoted(text[done:])


def _quoted(text: str) -> str:
    if not text.strip():
        return ""
    return "  \n".join(f"> {_line(line)}" for line in _escaped(text.strip("\n")).split("\n"))


def _line(line: str) -> str:
    """An escaped line that neither starts a code block nor makes a heading of the line above."""
    words = line.lstrip(" \t")
    indent = line[: len(line) - len(words)].expandtabs(4) if words else ""
    return "&nbsp;" * len(indent) + _UNDERLINE.sub(r"\\", words)


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max((len(run[0]) + 1 for run in re.finditer("```+", text)), default=3)
    return f"{fence}{language}\n{visible(text)}\n{fence}"


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", visible(text)).translate(_ENTITIES)


def _inline(text: str) -> str:
    return " ".join(_escaped(text).split())


def _facts(facts: list[str]) -> str:
    return _inline(" · ".join(filter(None, facts)))


def _marks(marks: list[str]) -> str:
    return f" ({', '.join(marks)})" if any(marks) else ""
