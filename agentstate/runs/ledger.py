"""Keeping a journal in step with the stored log, and writing to it only from an up-to-date one."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Self, TypeAlias

import anyio
from msgspec.structs import replace

from agentstate._io.tasks import uninterrupted
from agentstate.backends import leases
from agentstate.errors import NotPaused, RunSuperseded, SequenceConflict, SessionBusy
from agentstate.log import views
from agentstate.log.base import SessionLog
from agentstate.log.views import position_of
from agentstate.records.entries import Compaction, Message, Rewind, SessionEntry
from agentstate.records.meta import LoadOptions, SessionMeta
from agentstate.records.runs import Checkpoint, RunMark, StreamChunk, ToolStep
from agentstate.records.values import copied
from agentstate.runs.journal import INTERRUPTED, Journal, following

Decide: TypeAlias = Callable[[Journal], Sequence[SessionEntry]]

JOURNAL_TYPES = (Message, RunMark, ToolStep, StreamChunk, Rewind)
_IN_VIEW = (Message, Compaction, Rewind)


async def last_mark(log: SessionLog, id: str) -> tuple[SessionMeta, RunMark | None]:
    """A session's metadata, and its latest run's latest mark unless a rewind has followed."""
    loaded = await views.load_or_empty(log, id, LoadOptions(entry_types=[RunMark, Rewind], last_n_entries=1))
    marks = (each for each in views.readable(loaded, SessionEntry) if isinstance(each, RunMark))
    return loaded.meta, next(marks, None)


def _first_of_interest(entries: Sequence[SessionEntry], count: int) -> tuple[int, set[tuple[int, int]]]:
    """Given a run's marks and steps: from where its messages tell how it stands, and its unfinished calls."""
    marks = [each for each in entries if isinstance(each, RunMark)]
    if not marks or marks[0].event != "started" or any(m.event in ("copied", "requeued") for m in marks):
        return 0, set()
    steps = [each for each in entries if isinstance(each, ToolStep) and not marks[-1].framework]
    unfinished = {(step.message, step.index) for step in steps}
    unfinished -= {(step.message, step.index) for step in steps if step.event in ("finished", "skipped")}
    pauses = [each for each in marks if each.event in ("paused", "failed", "resumed")]
    start = position_of(pauses[-1]) if pauses and not pauses[-1].holder else count - 1
    start = min([start, *(message for message, _ in unfinished)])
    for step in reversed(steps):  # No step that is read may lack its call.
        if position_of(step) >= start:
            start = min(start, step.message)
    return start, unfinished


class Ledger:
    """One reader's and writer's knowledge of a session's run. It is not for concurrent use.

    Attributes:
        shown: For a holder that knows it, how many entries the log had when the model was last given it.
        framework: Whose the latest run was, open or not, when the ledger was opened.
        appended: If it is a list, it gets copies of the entries appended here that a view needs, until anyone else
            writes. The view then has no need to read them back.
        given: The times of the messages that the holder stored itself, and so has shown to the model.
    """

    def __init__(self, log: SessionLog, id: str) -> None:
        self.log = log
        self.id = id
        self.meta = SessionMeta(id)
        self.shown: int | None = None
        self.framework: str | None = None
        self.appended: list[SessionEntry] | None = None
        self.given: set[datetime] = set()
        self._journal: Journal | None = None
        self._in_doubt = False  # A write that failed or was cancelled may have been stored all the same.

    @classmethod
    async def open(cls, log: SessionLog, id: str) -> Self:
        """Read the open run's entries, if there is one, and nothing before them."""
        ledger = cls(log, id)
        await ledger._read_anew()
        return ledger

    @classmethod
    async def glance(cls, log: SessionLog, id: str) -> Self:
        """`open`, for telling what a run waits for. It skips the messages whose calls are over, so it cannot write."""
        ledger = cls(log, id)
        meta, mark = await last_mark(log, id)
        if not (mark and mark.is_open):
            ledger.meta = meta
            return ledger
        options = LoadOptions(entry_types=[RunMark, ToolStep, Rewind], after_position=mark.start - 1)
        loaded = await views.load_or_empty(log, id, options)
        entries = views.readable(loaded, SessionEntry)
        start, unfinished = _first_of_interest(entries, loaded.meta.entry_count)
        if start > mark.start:
            earlier = [each for each in entries if position_of(each) < start]
            await views.off_loop(len(earlier), partial(ledger._take_in, loaded.meta, earlier))
            await ledger._read_from(start, is_fresh=True)
            # In a log that was rewritten, steps may not say where their calls are.
            if ledger.journal and unfinished <= ledger.journal.calls.keys():
                return ledger
        return await cls.open(log, id)

    @property
    def journal(self) -> Journal | None:
        """The open run."""
        return self._journal if self._journal and self._journal.is_open else None

    def open_run(self) -> Journal:
        """The open run, or `NotPaused`."""
        if self.journal is None:
            raise NotPaused(f"session {self.id!r} has no paused run")
        return self.journal

    async def _read_anew(self) -> None:
        fresh = Ledger(self.log, self.id)  # So that a cancellation between the reads changes nothing here.
        fresh.meta, mark = await last_mark(self.log, self.id)
        if mark and mark.is_open:
            first = await fresh._read_from(mark.start, is_fresh=True)
            if not (isinstance(first, RunMark) and (first.run_id, first.event) == (mark.run_id, "started")):
                fresh._journal = None  # The log was rewritten, and the run may start before where it says.
                await fresh._read_from(0, is_fresh=True)
        self.meta, self._journal = fresh.meta, fresh._journal
        self.framework = mark.framework if mark else None

    async def catch_up(self) -> None:
        """Take in what others have written."""
        seen, appended, self.appended = self.meta, self.appended, None
        await self._read_from(seen.entry_count)
        self.appended = appended if self.meta == seen else None
        self._in_doubt = False

    async def _read_from(self, start: int, *, is_fresh: bool = False) -> SessionEntry | None:
        """Returns the first entry that it read. A fresh ledger is nobody's yet, so a thread may fill it."""
        options = LoadOptions(entry_types=JOURNAL_TYPES, after_position=start - 1)
        loaded = await views.load_or_empty(self.log, self.id, options)
        try:
            views.check_same_log(self.meta, loaded.meta)
        except SequenceConflict:
            await self._read_anew()
        else:
            entries = views.readable(loaded, SessionEntry)
            await views.off_loop(len(entries) * is_fresh, partial(self._take_in, loaded.meta, entries))
        return next(iter(loaded.entries), None)

    def _take_in(self, meta: SessionMeta, entries: Sequence[SessionEntry]) -> None:
        self.meta = meta
        for entry in entries:
            self._journal = following(self._journal, entry)

    async def is_live(self) -> bool:
        """Whether the open run has a holder that is still there. If so, or if not, the journal is current."""
        while holder := self.journal and self.journal.mark.holder:
            if await leases.is_alive((await self.log.capabilities()).leases, holder):
                return True
            await self.catch_up()  # It may have left in good order since the log was read.
            if self.journal and self.journal.mark.holder == holder:
                break
        return bool(await self.running())

    async def running(self) -> set[str]:
        """The keys of the calls that have a live holder of their own, as those of a framework's run do."""
        dead: set[str] = set()
        while True:
            calls = self.journal.open_calls if self.journal else []
            if not (
                held := {each.holder: each.key for each in calls if each.holder and each.holder not in dead}
            ):
                return set()
            offered = (await self.log.capabilities()).leases
            if not (gone := {name for name in held if not await leases.is_alive(offered, name)}):
                return {*held.values()}
            dead |= gone
            await self.catch_up()  # Such a call may have ended since the log was read.

    async def require_idle(self) -> None:
        """Raise `SessionBusy` if the open run is live."""
        if await self.is_live():
            raise SessionBusy(
                f"session {self.id!r} has a live run, or one whose holder cannot be checked from here; "
                "wait for it, or take over with force=True"
            )

    def is_imported(self) -> bool:
        """Whether nobody has run the open run, or sent to it, since it came from another store or program."""
        journal = self.open_run()
        # An exact import has no mark of its own, but no run that was made here is paused by its first write.
        return journal.is_imported or (self.meta.sequence == 1 and journal.mark.event == "paused")

    def is_held_by_first_release(self) -> bool:
        return bool(self.journal and leases.is_from_first_release(self.journal.mark.holder))

    async def require_current_holder(self) -> None:
        """Refuse to write what a live 0.1.0 holder cannot read, since it could then not store its tool's result."""
        if self.is_held_by_first_release() and await self.is_live() and self.is_held_by_first_release():
            raise SessionBusy(
                f"session {self.id!r} has a live run in agentstate 0.1.0, which cannot take this; "
                "try again when that run has ended"
            )

    async def try_write(self, entries: Sequence[SessionEntry], key: str | None = None) -> bool:
        """Append if nobody else has written since the last read. Otherwise catch up, and return False."""
        if strays := self._overtaken_by(entries):
            await self._requeue(strays)
            return False
        return await self._append(entries, key)

    async def _append(self, entries: Sequence[SessionEntry], key: str | None = None) -> bool:
        seen, self._in_doubt = self.meta, True
        try:
            meta = await self.log.append(self.id, entries, seen.sequence, *([key] if key else []))
        except SequenceConflict:
            await self.catch_up()
            if self.meta.sequence == seen.sequence:
                raise
            return False
        expected = seen.sequence + 1, seen.entry_count + len(entries), seen.created_at
        if (meta.sequence, meta.entry_count, meta.created_at) == expected:
            self._in_doubt = False
            placed = [replace(each, position=at) for at, each in enumerate(entries, seen.entry_count)]
            self._take_in(meta, placed)
            if self.appended is not None:
                self.appended += [copied(each) for each in placed if isinstance(each, _IN_VIEW)]
        else:
            await self.catch_up()
        return True

    def _overtaken_by(self, entries: Sequence[SessionEntry]) -> list[Message]:
        """The user's messages that would be out of turn: before a result, before a reply that was made without
        them, before messages that were sent earlier, or in a run that was cancelled before they came."""
        if not (journal := self.journal) or not journal.unanswered or self.is_held_by_first_release():
            return []
        messages = [each for each in entries if isinstance(each, Message)]
        if journal.open_calls and any(each.tool_results for each in messages):
            return [*journal.unanswered]
        events = {each.event for each in entries if isinstance(each, RunMark)}
        if "delivered" in events or ("abandoned" in events and journal.cancel):
            after = position_of(journal.cancel) if journal.cancel else journal.inbox[0].position
            return [each for each in journal.unanswered if position_of(each) > after]
        if self.shown is None or not any(
            m.role == "assistant" and m.stop_reason != INTERRUPTED for m in messages
        ):
            return []
        return [
            m for m in journal.unanswered if position_of(m) >= self.shown and m.timestamp not in self.given
        ]

    async def _requeue(self, strays: list[Message]) -> None:
        """Move messages from the history to the inbox, by a rewind that the run outlives.

        Every view of the log knows rewinds, so none needs to know of this. What else the rewind would take out
        of the live branch is appended again.
        """
        journal, positions = self.open_run(), {position_of(each) for each in strays}
        options = LoadOptions(after_position=min(positions) - 1, before_position=self.meta.entry_count)
        live, _ = views.live_branch((await views.load_or_empty(self.log, self.id, options)).entries)
        on_any_branch = RunMark | ToolStep | StreamChunk | Checkpoint
        kept = [
            each for each in live if each.position not in positions and not isinstance(each, on_any_branch)
        ]
        queued = [journal.note("requeued", message=replace(each, position=None)) for each in strays]
        await self._append([*queued, Rewind(min(positions)), *kept, journal.note("reopened")])

    async def write(self, decide: Callable[[], Sequence[SessionEntry]]) -> None:
        """Append what `decide` makes of the journal, asking it again whenever another writer was first."""
        if self._in_doubt:
            await self.catch_up()
        while (entries := decide()) and not await self.try_write(entries):
            pass


class Holder:
    """A run's hold on its session. Each write names the sequence last seen, so a replaced holder cannot write."""

    journal: Journal
    created_at: datetime  # Tells the session from a later one with its id.

    def __init__(self, ledger: Ledger, lease: leases.Lease) -> None:
        self.ledger = ledger
        self.lease = lease
        self._lock = anyio.Lock(fast_acquire=True)
        self._last_mark: SessionEntry | None = None
        self._stopped = False

    async def take(self, entries: Callable[[], Awaitable[Sequence[SessionEntry]]]) -> None:
        """Take the lease, and write the `entries` that name it. They are asked for anew if another was first."""
        try:
            await self.lease.hold()
            while not await self.ledger.try_write(await entries()):
                pass
            self.journal, self.created_at = self.ledger.open_run(), self.ledger.meta.created_at
            self.check()
        except BaseException:
            await uninterrupted(self.lease.release)
            raise

    def check(self, *, late: bool = False) -> Journal:
        """The journal, or `RunSuperseded` if what has been read shows that this holder's time is over."""
        journal = self.ledger.journal
        if (
            journal is None
            or (self._stopped and not late)
            or (journal.mark.holder != self.lease.name and journal.mark != self._last_mark)
            # A log that was put back to an earlier state would have its calls run again.
            or (journal is not self.journal and not self.journal.started_keys <= journal.started_keys)
        ):
            raise RunSuperseded(f"this run no longer holds session {self.ledger.id!r}, so it cannot go on")
        self.journal = journal
        return journal

    async def refresh(self, now: SessionMeta | None = None) -> None:
        """Take in what others have written, and raise if one of them has taken over.

        `now` is metadata that the caller has just read, which spares a read if nothing has been written.
        """
        async with self._lock:
            if now != self.ledger.meta:
                await self.ledger.catch_up()
            self.check()

    async def write(self, decide: Decide, *, late: bool = False) -> None:
        """Append what `decide` makes of the current journal.

        A `late` write may follow `stop` and this holder's own pause, as long as nobody has resumed.
        """
        async with self._lock:
            await self.ledger.write(lambda: decide(self.check(late=late)))
            self.check(late=late)

    @contextlib.asynccontextmanager
    async def unfenced(self) -> AsyncIterator[Ledger]:
        """The ledger, for a write that anyone may make."""
        async with self._lock:
            yield self.ledger

    def stop(self) -> None:
        """From now on, allow late writes only, so that no other task starts a tool."""
        self._stopped = True

    async def write_last(self, decide: Decide) -> None:
        """`write`, for the batch that ends with the holder's closing mark."""

        def entries() -> Sequence[SessionEntry]:
            batch = decide(self.check(late=True))
            self._last_mark = batch[-1] if batch else None
            return batch

        async with self._lock:
            await self.ledger.write(entries)
