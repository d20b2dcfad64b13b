"""A run's hold on its session: taking it, writing under it, and letting go."""

import uuid
from collections.abc import Callable, Sequence
from typing import TypeAlias

import anyio
from msgspec.structs import replace

from agentstate.errors import RunSuperseded, SessionPaused
from agentstate.records.entries import SessionEntry
from agentstate.records.runs import RunMark
from agentstate.runs.decisions import next_mark
from agentstate.runs.journal import Journal
from agentstate.runs.ledger import Ledger
from agentstate.runs.tasks import uninterrupted

Decide: TypeAlias = Callable[[Journal], Sequence[SessionEntry]]


class Writer:
    """Each write names the sequence that the writer last saw, so one that was replaced cannot write again."""

    journal: Journal

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._token = ledger.log._holders.new_token()
        self._lock = anyio.Lock(fast_acquire=True)
        self._last_mark: SessionEntry | None = None
        self._stopped = False

    async def start(self, prompt: Sequence[SessionEntry], **setting: object) -> None:
        """Open a new run, in one batch with its prompt."""

        def first_entries() -> list[SessionEntry]:
            if self.ledger.journal:
                raise SessionPaused(
                    f"session {self.ledger.id!r} has a paused run; resume() or abandon() it before a new prompt"
                )
            mark = RunMark("started", uuid.uuid4().hex, self.ledger.meta.entry_count, self._token)
            return [replace(mark, **setting), *prompt]

        await self._take(first_entries, force=False)

    async def resume(self, *, force: bool, **setting: object) -> RunMark:
        """Take over the open run, and return the mark that it had."""
        before: list[RunMark] = []

        def mark() -> list[SessionEntry]:
            journal = self.ledger.open_run()
            before.append(journal.mark)
            return [replace(next_mark(journal, "resumed"), holder=self._token, **setting)]

        await self._take(mark, force=force)
        return before[-1]

    async def _take(self, entries: Callable[[], list[SessionEntry]], *, force: bool) -> None:
        try:
            await self.ledger.log._holders.hold(self._token)
            while True:
                if not force:
                    await self.ledger.require_idle()
                if await self.ledger.try_write(entries()):
                    break
            self.journal = self.ledger.open_run()
            self.check()
        except BaseException:
            await uninterrupted(self.release)
            raise

    def check(self, *, late: bool = False) -> Journal:
        """The journal, or `RunSuperseded` if what has been read shows that this writer's time is over."""
        journal = self.ledger.journal
        if (
            journal is None
            or (self._stopped and not late)
            or (journal.mark.holder != self._token and journal.mark != self._last_mark)
            # A log that was put back to an earlier state would have its calls run again.
            or (journal is not self.journal and not self.journal.started_keys <= journal.started_keys)
        ):
            raise RunSuperseded(f"this run no longer holds session {self.ledger.id!r}, so it cannot go on")
        self.journal = journal
        return journal

    async def refresh(self) -> None:
        """Take in what others have written, and raise if one of them has taken over."""
        async with self._lock:
            await self.ledger.catch_up()
            self.check()

    async def write(self, decide: Decide, *, late: bool = False) -> None:
        """Append what `decide` makes of the current journal.

        A `late` write may follow `stop` and this writer's own pause, as long as nobody has resumed.
        """
        async with self._lock:
            await self.ledger.write(lambda: decide(self.check(late=late)))
            self.check(late=late)

    def stop(self) -> None:
        """From now on, allow late writes only, so that no other task starts a tool."""
        self._stopped = True

    async def write_last(self, decide: Decide) -> None:
        """`write`, for the batch that ends with the holder's closing mark."""

        def entries() -> Sequence[SessionEntry]:
            batch = decide(self.check(late=True))
            self._last_mark = batch[-1]
            return batch

        async with self._lock:
            await self.ledger.write(entries)

    async def release(self) -> None:
        """Let others take the session at once."""
        await self.ledger.log._holders.release(self._token)
