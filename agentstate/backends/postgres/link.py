"""The way to the server: a pool on an event loop of its own, and trying again when a connection is lost.

asyncpg's connections belong to one loop. With that loop on a daemon thread, a store works from any number of
the application's loops, needs no closing, and renews its leases even while one of them is blocked.
"""

import asyncio
import concurrent.futures
import contextlib
import random
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import asyncpg

from agentstate.backends import forking
from agentstate.backends.postgres import schema
from agentstate.backends.postgres.schema import Connection
from agentstate.backends.postgres.settings import Settings
from agentstate.backends.workers import outlast, still_locked
from agentstate.errors import AgentStateError, StorageError

T = TypeVar("T")

DRIVER_ERRORS = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    OSError,
    ValueError,
)
_PASSING = (
    "08",
    "40001",
    "40P01",
    "53300",
    "57P",
    "25P03",
)  # Connections, conflicts, and a server on its way.
_jitter = random.SystemRandom()


class NoStore(Exception):
    """A reader found that nothing was ever written. Reading creates nothing."""


class _Host:
    """The process's loop for PostgreSQL, started on first use."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finaliser may submit from inside `submit`.
        self._loop: asyncio.AbstractEventLoop | None = None

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(
                    target=self._loop.run_forever, name="agentstate-postgres", daemon=True
                ).start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


_hosts = [_Host()]
_inherited: list[object] = []
forking.at_fork(after_in_child=lambda: _hosts.append(_Host()))


def keep_from_parent(held: object) -> None:
    """After a fork, keep a parent's connections from being finalised, which would end them for it too."""
    if held is not None:
        _inherited.append(held)


def submit(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Start a coroutine on the loop for PostgreSQL."""
    return _hosts[-1].submit(coroutine)


class Link:
    """A store's pool. `work` is always run on the loop for PostgreSQL, and must be safe to run again."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._pool: asyncpg.Pool[asyncpg.Record] | None = None
        self._has_connected = self._exists = False
        forking.reset_after_fork(self)

    def reset_after_fork(self) -> None:
        keep_from_parent(self._pool)
        self._pool = None

    @property
    def is_open(self) -> bool:
        """Whether there is anything to close."""
        return self._pool is not None

    async def read(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Run `work`, or raise `NoStore`."""
        return await asyncio.wrap_future(submit(self.attempt(work, writes=False)))

    async def write(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Run `work`, making the store first if need be. If this is cancelled, the write has ended first."""
        left = threading.Event()
        future = asyncio.wrap_future(submit(self.attempt(work, writes=True, abandoned=left.is_set)))
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            left.set()
            await outlast(future)
            raise

    async def attempt(
        self,
        work: Callable[[Connection], Awaitable[T]],
        *,
        writes: bool,
        abandoned: Callable[[], bool] = lambda: False,
    ) -> T:
        """Try until the store's timeout has passed since the first failure. For the loop for PostgreSQL."""
        deadline, pause, was_sent = None, 0.005, False
        while True:
            try:
                async with (await self._open_pool()).acquire() as connection:
                    self._has_connected = True
                    await self._prepare(connection, create=writes)
                    if abandoned() and not was_sent:
                        raise StorageError("the write was cancelled")
                    was_sent = True
                    return await work(connection)
            except AgentStateError:
                raise
            except DRIVER_ERRORS as error:
                deadline = deadline or time.monotonic() + self.settings.timeout
                if (
                    not self._may_pass(error)
                    or time.monotonic() >= deadline
                    or (abandoned() and not was_sent)
                ):
                    raise self._translated(error, writes=writes, was_sent=was_sent) from error
            await asyncio.sleep(pause * _jitter.uniform(0.5, 1.5))
            pause = min(pause * 2, 0.25)

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, asyncpg.PostgresError):
            return (error.sqlstate or "").startswith(_PASSING[0 if self._has_connected else 1 :])
        # A server that was never reached is more likely misnamed than restarting.
        return self._has_connected and not isinstance(error, ValueError)

    def _translated(self, error: Exception, *, writes: bool, was_sent: bool) -> StorageError:
        location = self.settings.location
        if isinstance(error, asyncpg.LockNotAvailableError):
            return still_locked(f"a session in {location}", self.settings.timeout)
        problem = self.settings.without_password(str(error) or type(error).__name__).partition("\n")[0]
        doubt = "; the write may have been stored" if writes and was_sent and self._may_pass(error) else ""
        return StorageError(f"could not {'write to' if writes else 'read'} {location}: {problem}{doubt}")

    def connection_options(self) -> dict[str, Any]:
        """No statement is prepared by name, and no setting outlives a transaction, as poolers require."""
        patience = min(self.settings.timeout, 1e6) + 5
        return {
            "dsn": self.settings.dsn,
            "password": self.settings.password,
            "statement_cache_size": 0,
            "timeout": patience,
            "command_timeout": patience,
        }

    async def _open_pool(self) -> "asyncpg.Pool[asyncpg.Record]":
        if self._pool is None:
            # With no connection to make yet, this does not yield, so no two callers can both get here.
            self._pool = await asyncpg.create_pool(
                min_size=0, max_size=self.settings.pool_size, reset=_no_reset, **self.connection_options()
            )
        return self._pool

    async def _prepare(self, connection: Connection, *, create: bool) -> None:
        if not self._exists and not await schema.exists(connection, self.settings):
            if not create:
                raise NoStore
            await schema.create(connection, self.settings)
        self._exists = True

    async def close(self) -> None:
        """Close the connections once they are free. For the loop for PostgreSQL."""
        pool, self._pool = self._pool, None
        if pool is not None:
            with contextlib.suppress(*DRIVER_ERRORS):
                await pool.close()


async def _no_reset(connection: object) -> None:
    """Nothing is ever left to reset, so save the round trip."""
