"""A run's hold on its session: taking it, writing under it, and letting go."""

import uuid
from collections.abc import Callable, Sequence

import anyio
from msgspec.structs import replace

from agentstate.errors import RunSuperseded, SessionPaused
from agentstate.records.entries import SessionEntry
from agentstate.records.runs import RunMark
from agentstate.runs.decisions import next_mark
from agentstate.runs.journal import Journal
from agentstate.runs.ledger import Ledger


class Writer:
    """Each write names the sequence that the writer last saw, so one that was replaced cannot write again."""

    journal: Journal

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._token = ledger.log._holders.new_token()
        self._lock = anyio.Lock(fast_acquire=True)
        self._last_mark: RunMark | None = None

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
            self._check()
        except BaseException:
            await self.release()
            raise

    def _check(self) -> Journal:
        journal = self.ledger.journal
        if journal is None or (journal.mark.holder != self._token and journal.mark != self._last_mark):
            raise RunSuperseded(f"this run no longer holds session {self.ledger.id!r}, so it cannot go on")
        self.journal = journal
        return journal

    async def refresh(self) -> None:
        """Take in what others have written, and raise if one of them has taken over."""
        async with self._lock:
            await self.ledger.catch_up()
            self._check()

    async def write(self, decide: Callable[[Journal], Sequence[SessionEntry]]) -> None:
        """Append what `decide` makes of the current journal."""
        async with self._lock:
            await self.ledger.write(lambda: decide(self._check()))

    def closing_mark(self, *, finished: bool, reason: str | None) -> RunMark:
        """The holder's last mark. After a pause, a tool that is still running may yet record its result."""
        self._last_mark = next_mark(self.journal, "finished" if finished else "paused", reason)
        return self._last_mark

    async def release(self) -> None:
        """Let others take the session at once."""
        with anyio.CancelScope(shield=True):
            await self.ledger.log._holders.release(self._token)
