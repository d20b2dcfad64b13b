"""What to append to an imported session, so that it holds a conversation that has grown since."""

from bisect import bisect_left
from collections import Counter

from msgspec.structs import replace

from agentstate.formats import claude_code
from agentstate.log.views import live_branch, position_of
from agentstate.records.base import EPOCH
from agentstate.records.entries import Compaction, Message, Rewind, SessionEntry
from agentstate.records.json_text import dumps
from agentstate.records.runs import RunMark

_HISTORY = (Message, Rewind, Compaction)


def gained(stored: list[SessionEntry], found: list[SessionEntry], imported: int) -> list[SessionEntry] | None:
    """The entries to append, or None if the session cannot take them. Nothing stored is changed or moved.

    Where the source has changed its last turns, they are rewound. That is only done to the first `imported` entries,
    and never for a source that is older than they are.
    """
    if any(isinstance(entry, RunMark) for entry in stored + found):
        return None
    indexes = [at for at, entry in enumerate(found) if isinstance(entry, _HISTORY)]
    places, rest = [], iter(stored)
    for at in indexes:
        if (same := next((each for each in rest if _is_same(each, found[at])), None)) is None:
            break
        places.append(position_of(same))
    if not places:
        return None
    later = [each for each in stored[places[-1] + 1 :] if isinstance(each, _HISTORY)]
    if len(places) == len(indexes) and later:
        return []  # An older copy.
    newest = max(found[at].timestamp for at in indexes)
    is_older = any(isinstance(each, Message) and each.timestamp > newest for each in later)
    if is_older or any(position_of(each) >= imported for each in later):
        return None
    added: list[SessionEntry] = [Rewind(position_of(later[0]))] if later else []
    others = Counter(
        _content(each) for each in stored if claude_code.line_id(each) or not isinstance(each, _HISTORY)
    )
    shared = {*indexes[: len(places)]}

    def moved(index: int) -> int:
        number = bisect_left(indexes, index)
        return places[number] if number < len(places) else len(stored) + len(added)

    for at, entry in enumerate(found):
        if isinstance(entry, _HISTORY):
            if at not in shared:
                places.append(len(stored) + len(added))
                added.append(entry._moved(moved))
        elif others[content := _content(entry)]:
            others[content] -= 1
        else:
            added.append(entry._moved(moved))
    return added if _live_count(stored + added) == _live_count(found) else None


def _is_same(stored: SessionEntry, found: SessionEntry) -> bool:
    """A message that was redacted here is known by its time. One that has only got longer is another."""
    if not (isinstance(stored, Message) and isinstance(found, Message)):
        return type(stored) is type(found)
    if (stored.role, len(stored.parts)) != (found.role, len(found.parts)):
        return False
    if stored.timestamp == found.timestamp:
        return found.text == stored.text or not found.text.startswith(stored.text)
    return _said(stored) == _said(found)


def _said(message: Message) -> list[object]:
    return [message.text, *((call.name, call.arguments) for call in message.tool_calls)]


def _content(entry: SessionEntry) -> object:
    """What an entry that is no part of the history is known by. A line's id outlasts a redaction."""
    return claude_code.line_id(entry) or dumps(replace(entry, timestamp=EPOCH, position=None))


def _live_count(entries: list[SessionEntry]) -> int:
    live, _ = live_branch([replace(entry, position=at) for at, entry in enumerate(entries)])
    return sum(isinstance(entry, Message) for entry in live)
