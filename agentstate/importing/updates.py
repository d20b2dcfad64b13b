"""What to append to an imported session, so that it holds a conversation that has grown since.

A log with rewinds is a tree of messages. The file's tree is merged into the session's: what the session lacks is
appended under its parent, after a `Rewind` wherever that parent is not the last live message.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Container

from msgspec.structs import replace

from agentstate.context.valid import is_reasoning
from agentstate.formats import claude_code
from agentstate.log.views import live_branch
from agentstate.records.base import EPOCH
from agentstate.records.entries import Compaction, Custom, Label, Message, Rewind, SessionEntry, State
from agentstate.records.json_text import dumps
from agentstate.records.runs import RunMark

_ROOT = -1


def gained(stored: list[SessionEntry], found: list[SessionEntry], imported: int) -> list[SessionEntry] | None:
    """The entries to append, or None if the session cannot take them. Nothing stored is changed or moved.

    Where the source has changed its last turns, they are rewound. That is only done to the first `imported` entries,
    and never for a source that is older than they are.
    """
    if any(isinstance(entry, RunMark) for entry in stored + found) or not (places := _shared(stored, found)):
        return None
    shared, messages = {*places.values()}, _indexes(found, Message)
    last = max(shared)
    left = _indexes(stored, Message) - shared
    later = [stored[at] for at in left if at > last]
    was_rewound = any(isinstance(entry, Rewind) for entry in stored[max(imported, last + 1) :])
    has_gone_on = was_rewound or any(at >= imported for at in left)
    if messages <= places.keys() and (later or has_gone_on):
        return []  # An older copy.
    newest = max(found[at].timestamp for at in messages)
    if has_gone_on or any(entry.timestamp > newest for entry in later):
        return None
    merged = _merged(stored, found, places)
    return [*merged[len(stored) :], *_own_entries(stored, found, merged)]


def _indexes(log: list[SessionEntry], *types: type[SessionEntry]) -> set[int]:
    return {at for at, entry in enumerate(log) if isinstance(entry, types)}


def _tips(log: list[SessionEntry], nodes: Container[int]) -> list[int]:
    """For each length that a log has had, the last of some entries that was live then."""
    tips = [_ROOT]
    for at, entry in enumerate(log):
        tips.append(tips[min(entry.to, at)] if isinstance(entry, Rewind) else at if at in nodes else tips[-1])
    return tips


def _shared(stored: list[SessionEntry], found: list[SessionEntry]) -> dict[int, int]:
    """Where the session has the file's messages and compactions, by their indexes in the file."""
    stored_tips, found_tips = (_tips(log, _indexes(log, Message)) for log in (stored, found))
    children: dict[int | None, list[int]] = defaultdict(list)
    for at in sorted(_indexes(stored, Message, Compaction)):
        children[stored_tips[at]].append(at)
    places: dict[int, int] = {}
    for at in sorted(_indexes(found, Message, Compaction)):
        siblings = children[_ROOT if found_tips[at] == _ROOT else places.get(found_tips[at])]
        same = [each for each in siblings if _is_same(stored[each], found[at])]
        if same := same or [each for each in siblings if _holds(stored[each], found[at])]:
            places[at] = same[0]
            siblings.remove(same[0])
    return places


def _is_same(stored: SessionEntry, found: SessionEntry) -> bool:
    if isinstance(stored, Message) and isinstance(found, Message):
        return _said(stored) == _said(found) and bool(stored.usage or not found.usage)
    if isinstance(stored, Compaction) and isinstance(found, Compaction):
        return (stored.summary, len(stored.stubs)) == (found.summary, len(found.stubs))
    return False


def _said(message: Message) -> list[object]:
    """Without the reasoning, which a redaction may have dropped."""
    calls = [(call.name, call.arguments) for call in message.tool_calls]
    return [message.role, message.text, calls, sum(not is_reasoning(part) for part in message.parts)]


def _holds(stored: SessionEntry, found: SessionEntry) -> bool:
    """Whether the file has only the start of a message, or a result that its program has cut since."""
    if not (isinstance(stored, Message) and isinstance(found, Message)):
        return False
    if (stored.role, stored.timestamp) != (found.role, found.timestamp) or (found.usage and not stored.usage):
        return False
    if results := [each.call_id for each in found.tool_results]:
        has_grown = found.text != stored.text and found.text.startswith(stored.text)
        return results == [each.call_id for each in stored.tool_results] and not has_grown
    calls, kept = ([call.id for call in each.tool_calls] for each in (found, stored))
    return (
        len(found.parts) <= len(stored.parts) and stored.text.startswith(found.text) and {*calls} <= {*kept}
    )


def _merged(
    stored: list[SessionEntry], found: list[SessionEntry], shared: dict[int, int]
) -> list[SessionEntry]:
    """The log with what it lacks. A compaction that was made here is no node, so it stays unless it is rewound."""
    log, places, nodes = [*stored], shared | {_ROOT: _ROOT}, sorted(_indexes(found, Message, Compaction))
    parents, tip = _tips(found, {*nodes}), _tips(stored, _indexes(stored, Message) | {*shared.values()})[-1]
    others = Counter(
        _content(each) for each in stored if claude_code.line_id(each) or not isinstance(each, Message)
    )

    def go_to(parent: int) -> None:
        if places[parent] != tip:
            log.append(Rewind(places[parent] + 1))

    def moved(index: int) -> int:
        number = bisect_left(nodes, index)
        return places.get(nodes[number], len(log)) if number < len(nodes) else len(log)

    for at, entry in enumerate(found):
        if at in places or isinstance(entry, Rewind):
            continue
        if isinstance(entry, Message | Compaction):
            go_to(parents[at])
            places[at] = tip = len(log)
        elif others[content := _content(entry)]:
            others[content] -= 1
            continue
        log.append(entry._moved(moved))
    go_to(parents[-1])
    return log


def _content(entry: SessionEntry) -> object:
    """What an entry that is no part of the history is known by. A message of Claude Code may become its line."""
    return claude_code.line_id(entry) or dumps(replace(entry, timestamp=EPOCH, position=None))


def _own_entries(
    stored: list[SessionEntry], found: list[SessionEntry], merged: list[SessionEntry]
) -> list[SessionEntry]:
    """The labels, states and data that were added here, and that the merge has rewound."""
    live, _ = live_branch([replace(entry, position=at) for at, entry in enumerate(merged)])
    kinds, positions = (
        {(type(entry), entry._subtype()) for entry in found},
        {entry.position for entry in live},
    )
    renewed = {entry.timestamp: entry.position for entry in reversed(live) if isinstance(entry, Message)}

    def moved(target: int) -> int:
        """A label follows a reply that has grown."""
        is_rewound = target not in positions and target < len(stored)
        return (is_rewound and renewed.get(stored[target].timestamp)) or target

    own = [
        entry._moved(moved)
        for entry in live_branch(stored)[0]
        if isinstance(entry, Label | State | Custom)
        and entry.position not in positions
        and (type(entry), entry._subtype()) not in kinds
    ]
    return [entry for entry in own if not (isinstance(entry, Label) and entry in live)]
