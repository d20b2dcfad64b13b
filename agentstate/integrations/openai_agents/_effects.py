"""The record of tool calls that have started, and whose output the history does not have yet."""

import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agentstate import LoadOptions, Message, SequenceConflict, Session, SessionEntry, State

T = TypeVar("T")
_KEY = "agentstate.openai_agents.effects"


@dataclass
class ToolEffect:
    """One use of a recorded tool. `key` is its idempotency key, and `arguments` is JSON text.

    `call_id` and `step` name the latest call that stood for it, and the model's reply that made that call.
    """

    tool: str
    arguments: str
    call_id: str
    step: str
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    finished: bool = False
    output: Any = None


async def load(session: Session) -> list[ToolEffect]:
    """The open effects. They are read past any rewind, which undoes nothing in the world."""
    latest = await session.entries(LoadOptions(entry_types=[f"state:{_KEY}"], last_n_entries=1))
    return next((entry.decode(list[ToolEffect]) for entry in latest if isinstance(entry, State)), [])


def saving(effects: list[ToolEffect]) -> State:
    """The entry that makes these the open effects."""
    return State([vars(effect) for effect in effects], _KEY)


def still_open(effects: list[ToolEffect], stored: list[Message]) -> list[ToolEffect]:
    """A finished effect closes when its output is stored, or the turn ends without the model asking again."""
    last = stored[-1]
    turn_ends = last.role == "assistant" and bool(last.text) and not any(each.tool_calls for each in stored)
    answered = {result.call_id for message in stored for result in message.tool_results}
    return [each for each in effects if not (each.finished and (turn_ends or each.call_id in answered))]


async def commit(session: Session, decide: Callable[[], Awaitable[tuple[list[SessionEntry], T]]]) -> T:
    """Append the entries that `decide` gives and return its value, asking again if the log changed meanwhile."""
    while True:
        sequence = (await session.meta()).sequence
        entries, value = await decide()
        try:
            if entries:
                await session.append(*entries, expected_sequence=sequence)
        except SequenceConflict:
            continue
        return value
