"""The model's view of a session, kept in memory from one step to the next and brought up to date by one read."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import anyio.to_thread
import msgspec

from agentstate.context.sections import Section, Sections, TooLong
from agentstate.context.source import Compacted, Source, is_in_thread, load_source
from agentstate.context.valid import valid_section
from agentstate.errors import SequenceConflict
from agentstate.log import views
from agentstate.log.base import SessionLog
from agentstate.log.kept import KEPT
from agentstate.records.entries import Compaction, Message, Rewind
from agentstate.records.json_text import dumps
from agentstate.records.meta import LoadedSession, LoadOptions, SessionMeta
from agentstate.records.values import copied

T = TypeVar("T")

_BYTES_A_MESSAGE = 2000  # Its objects, and those of its request, which shares most of the text.
# More work than this goes to a thread.
_QUICK_MESSAGES, _QUICK_BYTES, _QUICK_LENGTH = 40, 200_000, 4000
_decode = msgspec.json.Decoder(list[Message]).decode

Appended: TypeAlias = tuple[SessionMeta, LoadedSession]
"""A session as it was, and as it is now with the entries since."""


class LiveView:
    """A session's view as of `meta`, and what has been worked out from it. It has one user at a time."""

    def __init__(self, id: str) -> None:
        self.meta = SessionMeta(id)
        self.size = 0
        # No compaction or LangGraph thread stands between the stored messages and the view.
        self.is_whole = True
        self._can_grow = False
        self._new_bytes = 0
        self._history = Compacted()
        self._valid = Sections(valid_section)
        self._derived: dict[str, tuple[object, Any]] = {}

    async def catch_up(self, log: SessionLog, appended: Appended | None = None) -> None:
        """Take in what has been written since. Anything but new messages means reading the view anew."""
        if self._can_grow:
            options = LoadOptions(
                entry_types=[Message, Compaction, Rewind], after_position=self.meta.entry_count - 1
            )
            known = appended[1] if appended and appended[0] == self.meta else None
            meta, entries = known or await views.load_or_empty(log, self.meta.id, options)
            new = [each for each in entries if type(each) is Message and not is_in_thread(each)]
            with contextlib.suppress(SequenceConflict):
                views.check_same_log(self.meta, meta)
                if len(new) == len(entries):
                    self._history.later += new
                    self._count_in(meta, new)
                    return
        source = await load_source(log, self.meta.id)
        await views.off_loop(len(source.messages), partial(self._start_from, source))
        # Only a built-in store is sure to say when a log has been replaced.
        self._can_grow = not source.thread and (await log.capabilities()).rows is not None

    def _start_from(self, source: Source) -> None:
        self._history, self._derived, self.size = source.compacted(), {}, 0
        self._valid = Sections(valid_section)
        self.is_whole = not (source.compaction or source.thread)
        self._count_in(source.meta, self._history.messages())

    def _count_in(self, meta: SessionMeta, messages: list[Message]) -> None:
        size = sum(len(dumps(messages[start : start + 100])) for start in range(0, len(messages), 100))
        self.meta, self._new_bytes = meta, self._new_bytes + size
        self.size += size * 3 // 2 + _BYTES_A_MESSAGE * len(messages)

    def derived(self, name: str, key: object, make: Callable[[], T]) -> T:
        """Something that is kept with the view, for as long as it is asked for with an equal key."""
        if name not in self._derived or self._derived[name][0] != key:
            self._derived[name] = key, make()
        kept: T = self._derived[name][1]
        return kept

    async def read(
        self,
        work: Callable[[list[Message], int | None], T],
        unstored: Sequence[Message] = (),
        *,
        may_block: bool = False,
        mended: bool = True,
    ) -> T:
        """`work(messages, most)` on the valid view, which it must not change. `most` is as for `Sections`.

        Without `mended`, it gets the history before that is made valid: the stored messages, if `is_whole`.
        """
        history = self._history.messages(unstored)

        def on_view(most: int | None) -> T:
            return work(self._valid(history, most)[0] if mended else history, most)

        if not may_block and self._new_bytes < _QUICK_BYTES and len(history) < _QUICK_LENGTH:
            with contextlib.suppress(TooLong):
                return on_view(_QUICK_MESSAGES)
        return await anyio.to_thread.run_sync(on_view, None)

    async def messages(self, unstored: Sequence[Message] = ()) -> list[Message]:
        """A copy of the view, with any `unstored` messages at the end of its history."""
        return await self.read(_copies, unstored)

    async def encoded(self, encode: Callable[[list[Message]], list[Any]], *, mended: bool) -> list[Any]:
        """A copy of the JSON values that `encode` makes, which must take each message by itself. See `read`."""
        sections: Sections[None, Any] = self.derived(
            f"{encode.__module__} {mended}",
            encode,
            lambda: Sections(lambda messages, *_: Section(encode(messages), None)),
        )

        def copy(messages: list[Message], most: int | None) -> list[Any]:
            items = sections(messages, most)[0]
            pieces = (items[at : at + 500] for at in range(0, len(items), 500))
            return [item for piece in pieces for item in msgspec.to_builtins(piece)]

        return await self.read(copy, mended=mended)


def _copies(messages: list[Message], most: int | None) -> list[Message]:
    copies: list[Message] = []
    for start in range(0, len(messages), 500):  # Each piece holds the interpreter's lock.
        piece = messages[start : start + 500]
        try:
            copies += _decode(msgspec.json.encode(piece))
        except UnicodeEncodeError:
            copies += copied(piece)
    return copies


@contextlib.asynccontextmanager
async def viewing(log: SessionLog, id: str, appended: Appended | None = None) -> AsyncIterator[LiveView]:
    """A session's view as it is now. After an error or a cancellation it is made anew, as it may be half changed."""
    view = KEPT.get(log, id, LiveView, take=True) or LiveView(id)
    await view.catch_up(log, appended)
    yield view
    view._new_bytes = 0
    if view._can_grow:
        KEPT.put(log, view)
