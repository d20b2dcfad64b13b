"""Group commit: writes that arrive while one transaction syncs all go into the next.

There is no background task. One of the waiting writers leads: it runs the transaction for everyone who is
waiting once it has the database's lock, and then hands the lead to the first writer that came too late.
"""

import asyncio
import contextlib
import sqlite3
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from agentstate.backends.sqlite import schema
from agentstate.backends.sqlite.link import Database, Link
from agentstate.backends.workers import outlast
from agentstate.errors import AgentStateError

T = TypeVar("T")


class _Write:
    def __init__(self, work: Callable[[sqlite3.Connection], Any]) -> None:
        self.work = work
        self.abandoned = self.taken = self.done = False
        self.result: Any = None
        self.error: Exception | None = None
        self._call: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        """Until the write is done, or has been given the lead."""
        self._call = asyncio.get_running_loop().create_future()
        return self._call

    def wake(self) -> None:
        if self._call and not self._call.done():
            self._call.set_result(None)


class _Round:
    """One transaction, as it runs on the connection's thread."""

    def __init__(self, leader: _Write, waiting: deque[_Write]) -> None:
        self._leader = leader
        self._waiting = waiting
        self._first_count = len(waiting)
        self.group: list[_Write] = []

    def run(self, database: Database) -> None:
        try:
            database.transact(self._write_all, lambda: self._leader.abandoned and not self.group)
        except Exception as failure:
            if not self.group and not self._leader.abandoned:
                self._take(self._first_count)  # They have waited as long as the leader.
            for write in self.group:
                write.error = failure

    def _take(self, count: int) -> None:
        for _ in range(count):
            write = self._waiting.popleft()
            write.taken = True  # Before `abandoned` is read, since a cancelled caller does the reverse.
            self.group.append(write)

    def _write_all(self, db: sqlite3.Connection) -> None:
        self._take(len(self._waiting))
        for write in self.group:
            write.error = None
            if not write.abandoned:
                try:
                    write.result = write.work(db)
                except AgentStateError as refusal:
                    write.error = refusal


class Channel:
    """One event loop's way to the database: a connection that writes and another that reads."""

    def __init__(self, settings: schema.Settings) -> None:
        self._settings = settings
        self._links: dict[bool, Link] = {}
        self._waiting: deque[_Write] = deque()
        self._leader: _Write | None = None

    @property
    def idle(self) -> bool:
        """Whether no write is under way."""
        return self._leader is None

    def _link(self, *, writer: bool) -> Link:
        link = self._links.get(writer)
        if link is None or not link.usable:
            link = self._links[writer] = Link(self._settings, writer=writer)
        return link

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` on one snapshot."""
        results: list[T] = []
        left: list[bool] = []
        await self._link(writer=False).run(
            lambda database: results.append(database.transact(work, lambda: bool(left))),
            lambda: left.append(True),
        )
        return results.pop()

    async def outside_transaction(self, work: Callable[[sqlite3.Connection], object]) -> None:
        """Run on the writing connection what SQLite allows only between transactions."""
        left: list[bool] = []

        def step(database: Database) -> None:
            database.transact(work, lambda: bool(left), begin=False)

        await self._link(writer=True).run(step, lambda: left.append(True))

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` and commit. If it raises an `AgentStateError`, it must not have changed anything yet."""
        write = _Write(work)
        self._waiting.append(write)
        self._leader = self._leader or write
        try:
            if self._leader is not write:
                await write.wait()
            if not write.done:
                await self._lead(write)
        except asyncio.CancelledError:
            write.abandoned = True
            if write.taken and not write.done:
                await outlast(write.wait())
            raise
        finally:
            if self._leader is write:
                write.abandoned = True
                self._hand_on()
        if write.error:
            raise write.error
        result: T = write.result
        return result

    async def _lead(self, leader: _Write) -> None:
        transaction = _Round(leader, self._waiting)
        try:
            await self._link(writer=True).run(transaction.run, lambda: setattr(leader, "abandoned", True))
        finally:
            for write in transaction.group:
                write.done = True
                write.wake()

    def _hand_on(self) -> None:
        while self._waiting and self._waiting[0].abandoned:
            self._waiting.popleft()
        self._leader = self._waiting[0] if self._waiting else None
        if self._leader:
            self._leader.wake()

    async def close(self) -> None:
        """Finish the writes given so far, then close the connections."""
        if not self.idle:
            with contextlib.suppress(AgentStateError):
                await self.write(lambda db: None)
        links, self._links = self._links, {}
        for link in links.values():
            await link.close()

    def abandon(self) -> None:
        """Close without the event loop."""
        for link in self._links.values():
            link.abandon()
