"""Self-contained web pages: one for a session, and an index of several."""

import base64
import functools
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import jinja2
import msgspec

from agentstate.exporting.digests import Digest, Digests
from agentstate.exporting.outline import (
    Outline,
    ToolUse,
    Turn,
    as_json,
    describe,
    session_facts,
    unquoted,
    visible,
    when,
)
from agentstate.log.views import position_of
from agentstate.records.base import counted, now_utc
from agentstate.records.json_text import fields, well_formed
from agentstate.records.meta import SessionMeta
from agentstate.records.parts import Media, ToolResult
from agentstate.runs import report as reports
from agentstate.session import Session

_RASTER = re.compile(r"data:image/(?:png|jpeg|gif|webp);base64,[a-z0-9+/=\r\n]+", re.IGNORECASE | re.ASCII)
_STYLED = re.compile(  # Each match has one named group. The rest of it is Markdown's marks.
    r"^```[^\n]*\n(?P<fence>(?s:.*?))(?:^```$\n?|\Z)"
    r"|`(?P<code>[^`\n]+)`|\*\*(?P<strong>[^*\n]+)\*\*|^#{1,6} (?P<heading>.+)",
    re.MULTILINE,
)
_LONG_TEXT = 200_000  # Past this, styling and indenting cost more memory than they give pleasure.
_PREVIEW = 160
_BY_URGENCY = ("waiting", "failed", "ready", "live", "idle")


class Links:
    """The pages of one folder: each session's file name, and the subagents and forks of each."""

    def __init__(self, pages: Iterable[tuple[SessionMeta, str]] = ()) -> None:
        self.names: dict[str, str] = {}
        self.children: dict[str | None, list[SessionMeta]] = defaultdict(list)
        for meta, name in sorted(pages, key=lambda page: page[0].created_at):
            self.names[meta.id] = name
            self.children[meta.parent_id].append(meta)


async def session_page(
    session: Session, *, index: str | None = None, digests: Digests | None = None, links: Links | None = None
) -> AsyncIterator[str]:
    """A session's page, piece by piece. `index` is the relative path of a page that will list the `digests`."""
    meta, report = await session.meta(), await reports.of(session._log, session.id)
    digest, links = Digest(report), links or Links()
    page, outline = _macros("session.html"), Outline(session, meta, report, digest if digests else None)
    yield visible(str(page.top(meta, index, report, links)))
    branch: list[int] = []  # The positions of the rewound items in a row, which share one fold.
    async for item in outline.items():
        if "rewound" in item.marks:
            yield "" if branch else str(page.branch_top())
            branch[1:] = [position_of(item.message if isinstance(item, Turn) else item.entry)]
        elif branch:
            yield str(page.branch_bottom(branch))
            branch = []
        yield visible(str(page.turn(item, links) if isinstance(item, Turn) else page.note(item)))
    yield str(page.branch_bottom(branch)) if branch else ""
    yield visible(str(page.bottom(outline)))
    if digests:
        digest.count = outline.count
        digests.add(session.id, digest)


def index_page(pages: Sequence[tuple[SessionMeta, str]], digests: Digests | None = None) -> str:
    """A page that links to sessions' pages, each given with its file name. Open runs come first."""
    known = digests.by_id if digests else {}
    rows = [(meta, name, known.get(meta.id) or Digest()) for meta, name in pages]
    rows.sort(key=lambda row: min(map(_BY_URGENCY.index, row[2].report.statuses)))
    statuses = Counter(status for _, _, digest in rows for status in digest.report.statuses)
    exported = min((digest.report.at for _, _, digest in rows), default=now_utc())
    return visible(str(_macros("index.html").page(rows, statuses, exported, Links(pages))))


@functools.cache
def _macros(template: str) -> Any:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = [_asset, _digest, _link, _image_source, _spans, _preview, _indented, _gist, _kind, _side]
    helpers += [_brief_arguments, as_json, counted, describe, fields, session_facts, unquoted, when]
    environment.filters.update({helper.__name__.lstrip("_"): helper for helper in helpers})
    return environment.get_template(template).module


def _asset(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    """How a Content-Security-Policy names the one script or style sheet that it allows."""
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"


def _link(path: str) -> str:
    """A relative URL, which no file name can turn into another scheme or host."""
    return quote(well_formed(path)).lstrip("/")


def _image_source(media: Media) -> str | None:
    """A `data:` URL, if the bytes are at hand and of a type that can hold no script."""
    source = f"data:{media.media_type};base64,{media.data}" if media.data else media.url or ""
    return source if _RASTER.fullmatch(source) else None


def _spans(text: str) -> Iterator[tuple[str | None, str]]:
    """Every character of a text, in stretches with a style: Markdown is highlighted, never interpreted."""
    done = 0
    for found in _STYLED.finditer(text, 0, _LONG_TEXT):
        yield None, text[done : found.start()]
        start, end = found.span(found.lastindex or 0)
        yield "mark", text[found.start() : start]
        yield found.lastgroup, text[start:end]
        yield "mark", text[end : found.end()]
        done = found.end()
    yield None, text[done:]


def _preview(text: str) -> str:
    return " ".join(text[:_PREVIEW].split()) + ("…" if len(text) > _PREVIEW else "")


def _indented(text: str) -> str:
    """A tool's output. JSON is laid out, with its strings and numbers as they were written."""
    if len(text) < _LONG_TEXT and text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return msgspec.json.format(text)
    return text


def _gist(result: ToolResult) -> str:
    media = [describe(part) for part in result.parts if isinstance(part, Media)]
    return _preview(unquoted(result.text) or ", ".join(media))


def _side(name: str) -> str:
    """Whether an argument holds the "old" or the "new" text of an edit."""
    found = re.search(r"(?i)(?:^|\.)(old|new)_?(?:str|string|text|content|source)$", name)
    return found[1].lower() if found else ""


def _kind(block: object) -> str:
    return type(block).__name__


def _brief_arguments(use: ToolUse) -> str:
    return _preview(unquoted(use.arguments).removeprefix("{\n").removesuffix("\n}"))
