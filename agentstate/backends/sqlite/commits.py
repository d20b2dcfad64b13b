"""Group commit: writes that arrive while one transaction syncs all go into the next."""

import asyncio
import sqlite3
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from agentstate.backends.sqlite import schema
from agentstate.backends.sqlite.link import Link
from agentstate.backends.workers import outlast
from agentstate.errors import AgentStateError

T = TypeVar("T")


class _Write:
    __slots__ = ("abandoned", "answer", "commit", "error", "result", "work")

    def __init__(self, work: Callable[[sqlite3.Connection], Any], answer: asyncio.Future[Any]) -> None:
        self.work = work
        self.answer = answer
        self.abandoned = False
        self.commit: asyncio.Future[None] | None = None
        self.result: Any = None
        self.error: BaseException | None = None


class Channel:
    """One event loop's way to the database: a connection that writes and another that reads."""

    def __init__(self, settings: schema.Settings) -> None:
        self._settings = settings
        self._links: dict[bool, Link] = {}
        self._waiting: list[_Write] = []
        self._committing: asyncio.Task[None] | None = None

    @property
    def idle(self) -> bool:
        """Whether no write is under way."""
        return self._committing is None

    def _link(self, *, writer: bool) -> Link:
        link = self._links.get(writer)
        if link is None or not link.usable:
            link = self._links[writer] = Link(self._settings, writer=writer)
        return link

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` on one snapshot."""
        return await self._link(writer=False).transact(work, lambda: False)

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` and commit. If it raises an `AgentStateError`, it must not have changed anything yet."""
        write = _Write(work, asyncio.get_running_loop().create_future())
        self._waiting.append(write)
        self._start_commit()
        try:
            result: T = await write.answer
        except asyncio.CancelledError:
            write.abandoned = True
            if write.commit is not None:
                await outlast(write.commit)
            raise
        return result

    def _start_commit(self) -> None:
        if self._committing is None and any(not write.answer.done() for write in self._waiting):
            self._committing = asyncio.create_task(self._commit())
            self._committing.add_done_callback(self._commit_ended)

    def _commit_ended(self, _: object) -> None:
        self._committing = None
        self._start_commit()

    async def _commit(self) -> None:
        group = [write for write in self._waiting if not write.answer.done()]
        self._waiting = []
        for write in group:
            write.commit = self._committing
        try:
            await self._link(writer=True).transact(partial(_run_all, group), partial(_all_left, group))
        except (Exception, asyncio.CancelledError) as failure:
            for write in group:
                write.error = failure
        for write in group:
            if write.answer.done():
                continue
            if isinstance(write.error, asyncio.CancelledError):
                write.answer.cancel()
            elif write.error:
                write.answer.set_exception(write.error)
            else:
                write.answer.set_result(write.result)

    async def close(self) -> None:
        """Finish the writes given so far, then close the connections."""
        while self._committing is not None:
            await outlast(self._committing)
            await asyncio.sleep(0)
        links, self._links = self._links, {}
        for link in links.values():
            await link.close()

    def abandon(self) -> None:
        """Close without the event loop."""
        for link in self._links.values():
            link.abandon()


def _all_left(group: list[_Write]) -> bool:
    return all(write.abandoned for write in group)


def _run_all(group: list[_Write], db: sqlite3.Connection) -> None:
    for write in group:
        write.error = None
        if not write.abandoned:
            try:
                write.result = write.work(db)
            except AgentStateError as refusal:
                write.error = refusal
