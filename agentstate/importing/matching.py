"""Which entries of a session are which of its file. A log with rewinds is a tree, so they are paired from the root."""

from collections import defaultdict
from collections.abc import Callable, Container

from agentstate.context.valid import is_reasoning
from agentstate.log.encoded_text import from_base64
from agentstate.records.entries import Compaction, Message, Rewind, SessionEntry
from agentstate.records.parts import File, Image, Part, Text, ToolCall, ToolResult, UnknownPart

ROOT = -1
Likeness = Callable[[SessionEntry, SessionEntry], bool]


def indexes(log: list[SessionEntry], *types: type[SessionEntry]) -> set[int]:
    """Where a log has entries of some types."""
    return {at for at, entry in enumerate(log) if isinstance(entry, types)}


def tips(log: list[SessionEntry], nodes: Container[int]) -> list[int]:
    """For each length that a log has had, the last of some entries that was live then."""
    found = [ROOT]
    for at, entry in enumerate(log):
        if isinstance(entry, Rewind):
            found.append(found[min(entry.to, at)])
        else:
            found.append(at if at in nodes else found[-1])
    return found


def paired(stored: list[SessionEntry], found: list[SessionEntry], *likenesses: Likeness) -> dict[int, int]:
    """Where the session has the file's messages and compactions: after the same message, and most alike."""
    stored_tips, found_tips = (tips(log, indexes(log, Message)) for log in (stored, found))
    children: dict[int | None, list[int]] = defaultdict(list)
    for at in sorted(indexes(stored, Message, Compaction)):
        children[stored_tips[at]].append(at)
    places: dict[int, int] = {}
    for at in sorted(indexes(found, Message, Compaction)):
        siblings = children[ROOT if found_tips[at] == ROOT else places.get(found_tips[at])]
        alike = (each for is_like in likenesses for each in siblings if is_like(stored[each], found[at]))
        if (place := next(alike, None)) is not None:
            places[at] = place
            siblings.remove(place)
    return places


def said(entry: SessionEntry) -> list[object]:
    """What a message or compaction says, without ids, times, or the reasoning that a redaction may drop."""
    if isinstance(entry, Compaction):
        return [entry.summary, len(entry.stubs)]
    assert isinstance(entry, Message)
    return [entry.role, [_content(part) for part in entry.parts if not is_reasoning(part)]]


def _content(part: Part) -> object:
    match part:
        case Text():
            return part.text
        case ToolCall():
            return [part.name, part.arguments, part.invalid_arguments]
        case ToolResult():
            return [*map(_content, part.parts)]
        case Image():
            return [part.url, part.file_id, part.data]
        case File():
            return [part.url, part.file_id, from_base64(part.data or "").decode(errors="backslashreplace")]
    return part.data if isinstance(part, UnknownPart) else None


def is_same(stored: SessionEntry, found: SessionEntry) -> bool:
    """Whether two say the same, and the file's has not gained its usage since."""
    return said(stored) == said(found) and not _gains_usage(stored, found)


def holds(stored: SessionEntry, found: SessionEntry) -> bool:
    """Whether the file has only the start of a message, or a result that its program has cut since."""
    if not (isinstance(stored, Message) and isinstance(found, Message)):
        return False
    if (stored.role, stored.timestamp) != (found.role, found.timestamp) or _gains_usage(stored, found):
        return False
    if results := [each.call_id for each in found.tool_results]:
        has_grown = found.text != stored.text and found.text.startswith(stored.text)
        return results == [each.call_id for each in stored.tool_results] and not has_grown
    ours, theirs = (
        [_content(part) for part in each.parts if not (isinstance(part, Text) or is_reasoning(part))]
        for each in (stored, found)
    )
    return stored.text.startswith(found.text) and ours[: len(theirs)] == theirs


def _gains_usage(stored: SessionEntry, found: SessionEntry) -> bool:
    return (
        isinstance(stored, Message) and isinstance(found, Message) and bool(found.usage and not stored.usage)
    )
