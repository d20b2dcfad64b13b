"""Worker threads for blocking steps, with the ordering and cancellation that writes need."""

import asyncio
import contextlib
import queue
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar, cast

import aiofiles.os
import anyio
import anyio.to_thread

from agentstate.backends import forking
from agentstate.errors import StoreBusy, Unsupported

T = TypeVar("T")

_IDLE_SECONDS = 5.0
_running = threading.local()
_jitter = random.SystemRandom()


def _in_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


def require_asyncio() -> None:
    """Refuse any other async runtime, naming the way that works."""
    if not _in_asyncio():
        raise Unsupported(
            "this store runs on asyncio only; under trio, use BlockingSessionStore(SyncSessionStore(store))"
        )


async def outlast(future: asyncio.Future[Any]) -> None:
    """Wait for a future to end, whatever cancellations arrive. For use while one is being handled."""
    with anyio.CancelScope(shield=True):
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
    if not future.cancelled():
        future.exception()  # Nobody is left to tell, so keep asyncio from logging it as forgotten.


def attempts(timeout: float, abandoned: Callable[[], bool] | None = None) -> Iterator[None]:
    """Yield once for each try at a lock, pausing in between, until time is up or the caller has left."""
    yield
    deadline, pause = time.monotonic() + timeout, 0.0002
    job: _Job | None = getattr(_running, "job", None)
    while time.monotonic() < deadline and not (job and job.abandoned) and not (abandoned and abandoned()):
        time.sleep(pause * _jitter.uniform(0.5, 1.5))
        pause = min(pause * 2, 0.004)
        yield


def still_locked(what: str, timeout: float) -> StoreBusy:
    """The error for when `attempts` has run out."""
    return StoreBusy(f"{what} stayed locked by another writer for {timeout:g} seconds")


class _Job(Executor):
    """One call. It is its own executor, so that its caller can still reach it after being cancelled."""

    def __init__(self, pool: "_Pool", lane: Hashable, answer: "asyncio.Future[Any] | Future[Any]") -> None:
        self.pool = pool
        self.lane = lane
        self.answer = answer
        self.abandoned = False
        self.claim = threading.Lock()  # Taken by the worker to start the call, or by the caller to stop it.
        self.ended: asyncio.Future[None] | None = None
        self.has_ended = False

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        self.function = function
        self.pool.enqueue(self)
        # asyncio takes its own kind of future as it is, which saves chaining one future to another.
        return cast(Future[T], self.answer)

    def run(self) -> tuple[Any, BaseException | None]:
        """Make the call, unless the caller has stopped it."""
        _running.job = self
        try:
            return self.function() if self.claim.acquire(blocking=False) else None, None
        except BaseException as error:
            return None, error
        finally:
            _running.job = None

    def report(self, result: object, error: BaseException | None) -> None:
        """Tell the caller, from the worker's thread."""
        if isinstance(self.answer, Future):
            return self._deliver(result, error)
        with contextlib.suppress(RuntimeError):  # The loop was closed, so nobody is waiting.
            self.answer.get_loop().call_soon_threadsafe(self._deliver, result, error)
        return None

    def _deliver(self, result: object, error: BaseException | None) -> None:
        self.has_ended = True
        if self.ended:
            self.ended.set_result(None)
        elif self.answer.done():
            return
        elif error:
            self.answer.set_exception(error)
        else:
            self.answer.set_result(result)

    async def withdraw(self) -> None:
        """Stop the call from starting, or else wait for its end."""
        self.abandoned = True
        if not self.claim.acquire(blocking=False) and not self.has_ended:
            self.ended = asyncio.get_running_loop().create_future()
            await outlast(self.ended)


class _Pool:
    """Daemon threads, so that no store keeps a process from exiting."""

    def __init__(self, limit: int, idle_seconds: float | None) -> None:
        self._limit = limit
        self._idle_seconds = idle_seconds
        self.reset_after_fork()
        forking.reset_after_fork(self)

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()
        self._ready: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._lanes: dict[Hashable, deque[_Job]] = {}
        self._threads = 0
        self._active = 0  # Jobs that are ready or running; those that wait in a lane do not count.

    def enqueue(self, job: _Job) -> None:
        with self._lock:
            if job.lane in self._lanes:
                self._lanes[job.lane].append(job)
                return
            if self._active >= self._threads and self._threads < self._limit:
                threading.Thread(target=self._work, name="agentstate-worker", daemon=True).start()
                self._threads += 1
            if job.lane is not None:
                self._lanes[job.lane] = deque()
            self._active += 1
            self._ready.put(job)

    def stop(self) -> None:
        for _ in range(self._threads):
            self._ready.put(None)

    def _work(self) -> None:
        while self._work_once():
            pass

    def _work_once(self) -> bool:
        try:
            job = self._ready.get(timeout=self._idle_seconds)
        except queue.Empty:
            with self._lock:
                spare = self._threads > self._active
                self._threads -= spare
                return not spare
        if job is None:
            return False
        outcome = job.run()
        with self._lock:
            if waiting := self._lanes.get(job.lane):
                self._ready.put(waiting.popleft())
            else:
                self._lanes.pop(job.lane, None)
                self._active -= 1
        job.report(*outcome)
        return True


_hop = aiofiles.os.wrap(lambda function: function())


class Workers:
    """Runs a whole blocking step in one hop. Steps in the same lane run one at a time, in the order given."""

    def __init__(self, limit: int, *, keep_threads: bool = False) -> None:
        self._pool = _Pool(limit, None if keep_threads else _IDLE_SECONDS)
        weakref.finalize(self, self._pool.stop).atexit = False

    async def run(self, function: Callable[[], T], lane: Hashable = None) -> T:
        """If cancelled, the step either never starts or has ended before the cancellation goes on."""
        if not _in_asyncio():
            job = _Job(self._pool, lane, Future())
            return await anyio.to_thread.run_sync(lambda: job.submit(function).result())
        job = _Job(self._pool, lane, asyncio.get_running_loop().create_future())
        try:
            result: T = await _hop(function, executor=job)
        except asyncio.CancelledError:
            await job.withdraw()
            raise
        return result
