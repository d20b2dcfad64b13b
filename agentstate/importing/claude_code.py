"""Claude Code's transcript files."""

import contextlib
import json
import re
from typing import Any

from agentstate.errors import FormatError
from agentstate.formats import claude_code
from agentstate.importing.documents import parse
from agentstate.importing.found import Found, Reading, digest_of
from agentstate.records.entries import Message
from agentstate.records.meta import SessionMeta

_MARKS = frozenset({"parentUuid", "leafUuid", "sessionId", "isSidechain"})
_MARK = re.compile("|".join(f'"{mark}"' for mark in sorted(_MARKS)))
_TITLES = ("customTitle", "aiTitle", "summary")


def read(text: str) -> Reading | None:
    """One session with an entry for each line. As in Claude Code itself, a damaged line is passed over."""
    if not _MARK.search(text):
        return None
    try:
        documents, skipped = parse(text)
        numbered = [(line, value) for value, line in documents]
    except FormatError:
        numbered, skipped = _line_by_line(text)
    if len(numbered) == 1 and isinstance(numbered[0][1], list):  # As `jq --slurp` saves it.
        numbered = [(numbered[0][0], value) for value in numbered[0][1]]
    if not any(_is_line(value) for _, value in numbered):
        return None
    lines = []
    for number, value in numbered:
        try:
            (entry,) = claude_code.decode([value])
        except FormatError as error:
            skipped.append(f"line {number}: {str(error).replace('data[0]', 'the line', 1)}")
        else:
            lines.append(value)
            if value["type"] in ("user", "assistant") and not isinstance(entry, Message):
                skipped.append(f"line {number}: its message cannot be read, so it is kept as a Custom entry")
    entries = claude_code.decode(lines)
    meta = SessionMeta("", _title(lines))
    if times := [entry.timestamp for entry in entries if isinstance(entry, Message)]:
        meta.created_at, meta.updated_at = min(times), max(times)
    return Reading([Found("claude_code", entries, digest_of(lines), meta)] if lines else [], skipped)


def _is_line(value: Any) -> bool:
    if not isinstance(value, dict) or "type" not in value or value.keys() & {"role", "data"}:
        return False
    return bool(value.keys() & _MARKS)


def _line_by_line(text: str) -> tuple[list[tuple[int, Any]], list[str]]:
    numbered, skipped = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip(" \t\ufeff\x1a"):
            with contextlib.suppress(ValueError, RecursionError):
                numbered.append((number, json.loads(line)))
                continue
            skipped.append(f"line {number}: not valid JSON, and was skipped")
    return numbered, skipped


def _title(lines: list[dict[str, Any]]) -> str:
    titles = (line.get(key) for key in _TITLES for line in reversed(lines))
    return next((title for title in titles if isinstance(title, str)), "")
