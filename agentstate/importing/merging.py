"""What to append to an imported session, so that it holds a conversation that has grown since.

What the session lacks is appended under its parent, after a `Rewind` wherever that is not the last live message.
"""

from bisect import bisect_left
from collections import Counter
from typing import Literal

from msgspec.structs import replace

from agentstate.formats import claude_code
from agentstate.importing.matching import ROOT, holds, indexes, is_same, paired, tips
from agentstate.log.views import live_branch, position_of
from agentstate.records.base import EPOCH
from agentstate.records.entries import Compaction, Custom, Label, Message, Rewind, SessionEntry, State
from agentstate.records.json_text import dumps
from agentstate.records.runs import RunMark, ToolStep, closing_for_copy


def gained(
    stored: list[SessionEntry], found: list[SessionEntry], imported: int, *, may_rewind: bool
) -> list[SessionEntry] | Literal["older", "other"]:
    """The entries to append, unless the file is an older copy or another conversation. Nothing stored is moved.

    The first `imported` entries came from the file. If it has changed its last turns, those may be rewound.
    """
    if not (places := paired(stored, found, is_same, holds)):
        return "other"
    shared, messages = {*places.values()}, indexes(found, Message)
    last, left = max(shared), indexes(stored, Message) - shared
    later = [stored[at] for at in left if at > last]
    has_gone_on = any(at >= imported for at in left | indexes(stored, RunMark, ToolStep)) or any(
        isinstance(entry, Rewind) for entry in stored[max(imported, last + 1) :]
    )
    if messages <= places.keys() and (later or has_gone_on):
        return "older"
    newest = max(found[at].timestamp for at in messages)
    if has_gone_on or (left and not may_rewind) or any(entry.timestamp > newest for entry in later):
        return "other"
    # A run that was imported waits no longer, since its program has gone on.
    merged = _merged([*stored, *closing_for_copy(stored)], found, places)
    return [*merged[len(stored) :], *_own_entries(stored, found, merged)]


def _merged(
    stored: list[SessionEntry], found: list[SessionEntry], shared: dict[int, int]
) -> list[SessionEntry]:
    """The log with what it lacks. A compaction that was made here is no node, so it stays unless it is rewound."""
    log, places, nodes = [*stored], shared | {ROOT: ROOT}, sorted(indexes(found, Message, Compaction))
    parents, tip = tips(found, {*nodes}), tips(stored, indexes(stored, Message) | {*shared.values()})[-1]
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
    kinds, positions = {(type(entry), entry._subtype()) for entry in found}, {*map(position_of, live)}
    added = [entry for entry in live if position_of(entry) >= len(stored)]

    def moved(target: int) -> int:
        """A label follows a reply that has grown."""
        is_rewound = target not in positions and target < len(stored)
        return next((position_of(new) for new in added if is_rewound and holds(new, stored[target])), target)

    own = [
        entry._moved(moved)
        for entry in live_branch(stored)[0]
        if isinstance(entry, Label | State | Custom)
        and entry.position not in positions
        and (type(entry), entry._subtype()) not in kinds
    ]
    return [entry for entry in own if not (isinstance(entry, Label) and entry in live)]
