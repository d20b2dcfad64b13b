"""Claude Code's transcripts. As in Claude Code itself, a damaged line is passed over."""

import contextlib
import json
import re
from collections import defaultdict
from typing import Any

from agentstate.errors import FormatError
from agentstate.formats import claude_code
from agentstate.formats._claude_chain import Chain, is_turn, title_words
from agentstate.formats._fields import Json, field, own_object, role_name
from agentstate.importing.documents import Document, parse_documents
from agentstate.importing.found import Found, Reading, as_title, digest_of
from agentstate.records.entries import Message, SessionEntry
from agentstate.records.meta import SessionMeta

_FORMAT = "claude_code"
_MARKS = frozenset({"parentUuid", "leafUuid", "sessionId", "isSidechain", "isSnapshotUpdate"})
_MARK = re.compile("|".join(f'"{mark}"' for mark in sorted(_MARKS)))
_TURNS = ("user", "assistant")
_ALONE = (
    "summary",
    "file-history-snapshot",
    "queue-operation",
    "custom-title",
    "permission-mode",
    "last-prompt",
)
_TITLES = ("customTitle", "aiTitle", "summary")


def read(text: str) -> Reading | None:
    """One session, and one more for each subagent whose lines are in the same file, as early versions had them."""
    if not _MARK.search(text):
        return None
    try:
        documents, skipped = parse_documents(text)
    except FormatError:
        documents, skipped = _line_by_line(text)
    if len(documents) == 1 and isinstance(documents[0].value, list):  # As `jq --slurp` saves it.
        documents = [Document(value, documents[0].line) for value in documents[0].value]
    if not _is_transcript([value for value, _ in documents]):
        return None
    lines, decoded = [], []
    for value, number in documents:
        try:
            field(line := own_object(value, "the line"), "type", "the line", str)
        except FormatError as error:
            skipped.append(f"line {number}: {error}")
            continue
        if (kind := role_name(line["type"])) in _TURNS:
            line["type"] = kind
        lines.append(line)
        decoded.append(claude_code.decode_line(line))
        has_message = is_turn(line) or (kind not in _TURNS and isinstance(line.get("message"), dict))
        if has_message and not isinstance(decoded[-1], Message):
            skipped.append(f"line {number}: its message cannot be read, so it is kept as a Custom entry")
    said = [
        line
        for line, entry in zip(lines, decoded, strict=True)
        if isinstance(entry, Message) and is_turn(line)
    ]
    if not said:
        return Reading([], skipped or ["skipped, since nothing was said in it"])
    is_subagent = all(line.get("isSidechain") for line in said)
    own = _found(lines, decoded, Chain(is_subagent=is_subagent, has_gaps=bool(skipped)))
    inside = [] if is_subagent else _sidechains(lines, decoded)
    return Reading([own, *(_found(*each, Chain(is_subagent=True)) for each in inside)], skipped)


def _is_transcript(values: list[Any]) -> bool:
    """Other programs have borrowed the keys of a line, but put something else in its message."""
    lines = [
        each
        for each in values
        if isinstance(each, dict) and "type" in each and not each.keys() & {"role", "data"}
    ]
    turns = [line.get("message") for line in lines if line["type"] in _TURNS]
    if not any(line.keys() & _MARKS for line in lines):
        return False
    if turns:
        return 2 * sum(isinstance(each, dict) and "content" in each for each in turns) >= len(turns)
    return len(lines) == len(values) and all(line["type"] in _ALONE or "parentUuid" in line for line in lines)


def _found(lines: list[Json], decoded: list[SessionEntry], chain: Chain) -> Found:
    entries = [*chain.entries(decoded), *chain.unanswered()]
    meta = SessionMeta("", _own_title(lines, chain) or as_title(title_words(entries)))
    times = [entry.timestamp for entry in decoded if isinstance(entry, Message)]
    meta.created_at, meta.updated_at = min(times), max(times)
    said = [line for line in lines if line["type"] in _TURNS]
    # A session that was resumed may begin with the lines of an earlier one.
    session = next(
        (line["sessionId"] for line in reversed(said) if isinstance(line.get("sessionId"), str)), None
    )
    if session and chain.is_subagent:
        key = f"{session}/{said[0].get('agentId') or said[0].get('uuid')}"
        return Found(_FORMAT, entries, digest_of(lines), meta, key=key, parent_key=session)
    return Found(_FORMAT, entries, digest_of(lines), meta, key=session)


def _sidechains(
    lines: list[Json], decoded: list[SessionEntry]
) -> list[tuple[list[Json], list[SessionEntry]]]:
    roots: dict[str, str] = {}
    found: dict[str, tuple[list[Json], list[SessionEntry]]] = defaultdict(lambda: ([], []))
    for line, entry in zip(lines, decoded, strict=True):
        if line.get("isSidechain"):
            uuid = str(line.get("uuid"))
            own = found[roots.setdefault(uuid, roots.get(str(line.get("parentUuid")), uuid))]
            own[0].append(line)
            own[1].append(entry)
    return [each for each in found.values() if any(isinstance(entry, Message) for entry in each[1])]


def _line_by_line(text: str) -> tuple[list[Document], list[str]]:
    documents, skipped = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip(" \t\ufeff\x1a"):
            with contextlib.suppress(ValueError, RecursionError):
                documents.append(Document(json.loads(line), number))
                continue
            skipped.append(f"line {number}: not valid JSON, and was skipped")
    return documents, skipped


def _own_title(lines: list[Json], chain: Chain) -> str:
    """A file often begins with the summaries of other sessions, which name a line that it lacks."""
    own = [line for line in reversed(lines) if "leafUuid" not in line or str(line["leafUuid"]) in chain.turns]
    titles = (line.get(key) for key in _TITLES for line in own if line["type"] not in (*_TURNS, "system"))
    return next(
        (title for title in titles if isinstance(title, str) and not title.startswith("API Error")), ""
    )
