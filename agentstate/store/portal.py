"""The event loop on which synchronous callers' calls run: one daemon thread for the whole process."""

import asyncio
import concurrent.futures
import functools
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

from anyio.from_thread import BlockingPortal

from agentstate.backends import forking
from agentstate.errors import Unsupported

T = TypeVar("T")


class _Host:
    """Starts the portal on first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._portal: concurrent.futures.Future[BlockingPortal] = concurrent.futures.Future()
        self._thread: threading.Thread | None = None

    def portal(self) -> BlockingPortal:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="agentstate-portal", daemon=True)
                self._thread.start()
        if threading.current_thread() is self._thread:
            raise Unsupported(
                "a synchronous store was called from async code that it is running; await instead"
            )
        return self._portal.result()

    def _run(self) -> None:
        asyncio.run(self._serve())

    async def _serve(self) -> None:
        async with BlockingPortal() as portal:
            self._portal.set_result(portal)
            await portal.sleep_until_stopped()


_hosts = [_Host()]
# The parent's host stays referenced, since finalising its loop here could disturb the parent's.
forking.at_fork(after_in_child=lambda: _hosts.append(_Host()))


def call(function: Callable[[], Awaitable[T]]) -> T:
    """Run an async function and wait for it. On Ctrl-C, cancel it and let it clean up first."""
    finished = threading.Event()

    async def run() -> T:
        try:
            return await function()
        finally:
            finished.set()

    future = _hosts[-1].portal().start_task_soon(run)
    try:
        return future.result()
    except BaseException:
        if future.cancel():
            finished.wait()
        raise


def iterate(items: AsyncIterator[T]) -> Iterator[T]:
    """An async iterator as a plain one."""
    while batch := call(functools.partial(_next_or_none, items)):
        yield batch[0]


async def _next_or_none(items: AsyncIterator[T]) -> tuple[T] | None:
    async for item in items:
        return (item,)
    return None
