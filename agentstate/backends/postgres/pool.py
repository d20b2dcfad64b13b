"""A pool of connections. asyncpg's own starts a task for each release, which takes as long as an append."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from agentstate.backends.postgres.schema import Connection

_IDLE_SECONDS = 300  # Past this, a firewall may have forgotten the connection without a word.


class Pool:
    """Opens connections as they are needed, and hands out the most recently used."""

    def __init__(self, size: int, connect: Callable[[], Awaitable[Connection]]) -> None:
        self._size, self._connect = size, connect
        self._room = asyncio.Semaphore(size)
        self._idle: list[tuple[Connection, float]] = []
        self._in_use: set[Connection] = set()

    @property
    def is_busy(self) -> bool:
        """Whether `acquire` would wait."""
        return self._room.locked()

    async def acquire(self, timeout: float) -> Connection:
        """A connection, which must be given to `release`."""
        async with asyncio.timeout(timeout) if self.is_busy else contextlib.nullcontext():
            await self._room.acquire()
        try:
            if self._idle and time.monotonic() - self._idle[-1][1] > _IDLE_SECONDS:
                self.drop_idle()
            while self._idle and self._idle[-1][0].is_closed():
                self._idle.pop()
            connection = self._idle.pop()[0] if self._idle else await self._connect()
        except BaseException:
            self._room.release()
            raise
        self._in_use.add(connection)
        return connection

    def release(self, connection: Connection, *, sound: bool) -> None:
        """Take a connection back. One that may be in the middle of something is cut instead."""
        self._in_use.remove(connection)
        if sound and not connection.is_closed() and not connection.is_in_transaction():
            self._idle.append((connection, time.monotonic()))
        else:
            connection.terminate()
        self._room.release()

    def drop_idle(self) -> None:
        """Close the connections that nobody is using."""
        while self._idle:
            self._idle.pop()[0].terminate()

    async def close(self, timeout: float) -> None:
        """Wait for the calls under way and those waiting, for a while, and then close everything."""
        taken = 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while taken < self._size:
                    taken += await self._room.acquire()
        self.drop_idle()
        for connection in self._in_use:
            connection.terminate()
        for _ in range(taken):
            self._room.release()
