"""Messages that are sent at any time, and enter the history at the next point where that is valid.

The inbox is part of the open run, and a message to an idle session opens one. Senders and the holder all write
under the sequence that they saw, so a run cannot end without knowing of every message sent before its end.
"""

import builtins
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from agentstate.errors import InvalidValue, SessionBusy, Unsupported
from agentstate.log.base import SessionLog
from agentstate.records.base import brief
from agentstate.records.entries import Message, SessionEntry
from agentstate.records.parts import Text, ToolCall, ToolResult
from agentstate.records.runs import RunMark
from agentstate.runs.journal import CARRIED, Journal, Unread
from agentstate.runs.ledger import Ledger

MAX_UNREAD = 1000

_senders = anyio.lowlevel.RunVar["weakref.WeakValueDictionary[tuple[int, str], anyio.Lock]"](
    "agentstate.send"
)


def as_message(given: object, roles: Sequence[str] = ("user",)) -> Message:
    """A text or a message as one that can wait in the inbox."""
    message = Message.user(given) if isinstance(given, str) else given
    if not isinstance(message, Message) or message.role not in roles or message.tool_results:
        raise InvalidValue(f"a message to send is a string or a user's Message, not {brief(given)}")
    if not message.parts or (isinstance(message.content, str) and not message.content.strip()):
        raise InvalidValue("the message is empty, so no model could be given it")
    return replace(message, position=None)


def opening(start: int, **fields: Any) -> RunMark:
    """The first mark of a new run, to be stored at the position `start`."""
    return RunMark("started", uuid.uuid4().hex, start, **fields)


def posting(ledger: Ledger, messages: Sequence[Message], interrupt: bool) -> list[SessionEntry]:
    """The entries that put messages in the inbox."""
    journal = ledger.journal or Journal(opening(ledger.meta.entry_count))
    if messages and len(journal.inbox) + len(messages) > MAX_UNREAD:
        raise SessionBusy(f"session {ledger.id!r} has {MAX_UNREAD:,} unread messages, which is the limit")
    sent = [journal.note("sent", message=each, interrupt=bool(interrupt)) for each in messages]
    return [*([] if ledger.journal else [journal.mark]), *sent]


async def send(log: SessionLog, id: str, message: Message, interrupt: bool, key: str | None) -> None:
    """Put a message in the inbox."""
    if (locks := _senders.get(None)) is None:
        _senders.set(locks := weakref.WeakValueDictionary())
    # Senders on one loop take turns, and so keep their order. All but one would have to try again anyway.
    async with locks.setdefault((builtins.id(log), id), anyio.Lock(fast_acquire=True)):
        ledger = await Ledger.open(log, id)
        while True:
            if framework := ledger.journal.mark.framework if ledger.journal else ledger.framework:
                raise Unsupported(
                    f"session {id!r} belongs to {framework}, so its messages must go through that"
                )
            await ledger.require_current_holder()
            if await ledger.try_write(posting(ledger, [message], interrupt), key):
                return


def carried_past(ledger: Ledger, ending: list[SessionEntry], unread: Sequence[Unread]) -> list[SessionEntry]:
    """A batch that ends the run, followed by a new run for some of its unread messages."""
    following = Journal(opening(ledger.meta.entry_count + len(ending)))
    sent = [following.note("sent", message=each.message, reason=CARRIED) for each in unread]
    return [*ending, following.mark, *sent] if sent else ending


def late_news(ledger: Ledger, call: ToolCall, result: ToolResult) -> list[SessionEntry]:
    """The entry that tells the model the result of a call which it was told had been interrupted."""
    how = "failed" if result.is_error else "ended"
    heading = f"[The interrupted call {call.id!r} of {call.name!r} has since {how}, with this result:]"
    note = Message.user(Text(heading), *result.parts)
    if ledger.journal is None or ledger.is_held_by_first_release():
        return [note]
    return [ledger.journal.note("sent", message=note)]


def delivery(journal: Journal) -> list[SessionEntry]:
    """The entries that move the inbox into the history, or none if this is no valid point for that."""
    if not journal.inbox or journal.open_calls or journal.model_has_paused or journal.cancel:
        return []
    unread = (each.message for each in journal.inbox)
    return [*journal.interrupted.as_messages(), journal.note("delivered"), *unread]
