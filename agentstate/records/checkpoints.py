"""A saved interrupt, and a checkpoint that stands on its own, outside any log."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Self

import msgspec

from agentstate.records.base import Record, now_utc
from agentstate.records.entries import Compaction, Message, Position, SessionEntry, State, UsageTotals
from agentstate.records.meta import format_session_id
from agentstate.records.pause import InterruptState


class Span(Record, tag="span", tag_field="type"):
    """The messages from position `start` that were live when the log had `stop` entries."""

    start: Position
    stop: Position


class Interrupt(SessionEntry, tag="interrupt"):
    """A saved `InterruptState`, or the clearing of one. Its context is in `context`, by reference if possible."""

    state: InterruptState | None = None
    context: list[Span | Message] = []

    def _moved(self, new_position: Callable[[int], int]) -> Self:
        context = [
            Span(new_position(each.start), new_position(each.stop)) if isinstance(each, Span) else each
            for each in self.context
        ]
        return msgspec.structs.replace(self, context=context)


class SessionSnapshot(Record, kw_only=True):
    """All that a session needs to go on from one point, in any store.

    `entries` holds the messages, custom data, labels, states and compaction in one order. `version` is that
    of the session's content. `extra` maps a format's name to what only that format has.
    """

    id: str = msgspec.field(default_factory=format_session_id)
    session_id: str | None = None
    name: str | None = None
    created_at: datetime = msgspec.field(default_factory=now_utc)
    title: str = ""
    owner: str | None = None
    session_metadata: dict[str, Any] = {}
    version: int = 1
    system_prompt: str | None = None
    provider: str | None = None
    model: str | None = None
    turn_count: int = 0
    usage: UsageTotals | None = None
    metadata: dict[str, Any] | None = None
    extra: dict[str, Any] | None = None
    entries: list[SessionEntry] = []

    @property
    def messages(self) -> list[Message]:
        """The whole history."""
        return [entry for entry in self.entries if isinstance(entry, Message)]

    @property
    def state(self) -> dict[str, Any]:
        """The latest state under each key."""
        return {entry.key: entry.data for entry in self.entries if isinstance(entry, State)}

    @property
    def compaction(self) -> Compaction | None:
        """The compaction in force."""
        return next((entry for entry in reversed(self.entries) if isinstance(entry, Compaction)), None)
