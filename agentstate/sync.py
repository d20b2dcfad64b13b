"""The same API as plain calls, for code that is not async."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from agentstate import _tracing
from agentstate._io import portal
from agentstate._io.threads import outlast
from agentstate.checkpoints.files import FileCheckpointStore
from agentstate.context.agent_tool import AgentTool
from agentstate.errors import InvalidValue
from agentstate.log import checks
from agentstate.log.checks import OnError, OnProgress
from agentstate.maintenance.copy import CopyResult
from agentstate.memory.memory import Memory
from agentstate.memory.vectors import Embed
from agentstate.records.base import brief
from agentstate.records.entries import SessionEntry
from agentstate.records.meta import LoadOptions
from agentstate.records.parts import ToolCall, ToolResult
from agentstate.records.runs import Checkpoint, SessionEvent
from agentstate.runs.calls import IfUnknown, Policy
from agentstate.runs.run import ResumeWarning, Run
from agentstate.runs.tools import Attempt
from agentstate.search.index import Rerank, SearchIndex
from agentstate.session import Session
from agentstate.stores import SessionStore

A = TypeVar("A")
P = ParamSpec("P")
T = TypeVar("T")


class Front(Generic[A]):
    """Plain calls in front of an async object."""

    def __init__(self, target: A) -> None:
        self._target = target

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._target!r})"


def plain(method: Callable[Concatenate[A, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    """A blocking method with the signature and documentation of an async one."""

    @functools.wraps(method, updated=())
    def call(self: Front[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        bound: Callable[P, Awaitable[T]] = getattr(self._target, method.__name__)
        return portal.call(functools.partial(bound, *args, **kwargs))

    return call


class SyncRun(Front[Run]):
    """`Run`, for a plain `with` block. Tools run on the thread that calls `call_tool`."""

    open_calls = plain(Run.open_calls)
    add = plain(Run.add)
    stream_text = plain(Run.stream_text)
    stream_thinking = plain(Run.stream_thinking)
    context = plain(Run.context)
    request = plain(Run.request)
    defer = plain(Run.defer)

    def __enter__(self) -> Self:
        was_new = self._target._stage == "new"
        try:
            portal.call(self._target.__aenter__)
        except BaseException as error:
            if was_new and self._target._stage == "live":  # Ctrl-C came too late to stop it.
                self.__exit__(type(error), error, None)
            raise
        self._target._enclose()
        if span := self._target._span:  # It became the current one only in the portal's task.
            span.attach()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            portal.call(lambda: self._target.__aexit__(kind, error, traceback))
        finally:
            if span := self._target._span:
                span.detach()

    @property
    def id(self) -> str:
        """See `Run.id`."""
        return self._target.id

    @property
    def session(self) -> "SyncSession":
        """The run's session."""
        return SyncSession(self._target.session)

    def child(self, call: ToolCall) -> "SyncSession":
        """See `Run.child`."""
        return SyncSession(portal.call(lambda: self._target.child(call)))

    @property
    def answered(self) -> bool:
        """See `Run.answered`."""
        return self._target.answered

    @property
    def warnings(self) -> list[ResumeWarning]:
        """How the model or workspace differs from that at the pause."""
        return self._target.warnings

    def idempotency_key(self, call: ToolCall) -> str:
        """See `Run.idempotency_key`."""
        return self._target.idempotency_key(call)

    def call_tool(
        self,
        call: ToolCall,
        function: Callable[..., Any],
        *,
        needs_approval: bool = False,
        approval_timeout: float | None = None,
        if_unknown: IfUnknown = "pause",
    ) -> ToolResult:
        """See `Run.call_tool`."""
        policy = Policy.of(needs_approval, approval_timeout, if_unknown)

        async def calling(here: portal.Caller) -> ToolResult:
            async def execute(attempt: Attempt) -> None:
                if (pending := await here(_tracing.carried(attempt.start))) is not None:
                    await attempt.finish(pending)

            return await self._target._call(call, function, policy, execute)

        return portal.call_serving(calling)


def plain_run(method: Callable[Concatenate[Session, P], Run]) -> Callable[Concatenate[Any, P], SyncRun]:
    """A method that gives a `SyncRun` where the async one gives a `Run`."""

    @functools.wraps(method, updated=())
    def make(self: Front[Session], /, *args: P.args, **kwargs: P.kwargs) -> SyncRun:
        return SyncRun(method(self._target, *args, **kwargs))

    return make


class SyncSession(Front[Session]):
    """`Session`, with plain calls. Get one from `SyncSessionStore.session`."""

    append = plain(Session.append)
    messages = plain(Session.messages)
    entries = plain(Session.entries)
    context = plain(Session.context)
    view = plain(Session.view)
    compact = plain(Session.compact)
    pin = plain(Session.pin)
    meta = plain(Session.meta)
    update = plain(Session.update)
    label = plain(Session.label)
    labels = plain(Session.labels)
    save_state = plain(Session.save_state)
    usage = plain(Session.usage)
    rewind = plain(Session.rewind)
    turn = plain_run(Session.turn)
    send = plain(Session.send)
    cancel = plain(Session.cancel)
    status = plain(Session.status)
    retry = plain(Session.retry)
    answer = plain(Session.answer)
    run = plain_run(Session.run)
    resume = plain_run(Session.resume)
    paused = plain(Session.paused)
    approve = plain(Session.approve)
    reject = plain(Session.reject)
    settle = plain(Session.settle)
    abandon = plain(Session.abandon)
    checkpoint = plain(Session.checkpoint)
    checkpoints = plain(Session.checkpoints)
    restore = plain(Session.restore)
    snapshot = plain(Session.snapshot)
    restore_snapshot = plain(Session.restore_snapshot)
    save_interrupt = plain(Session.save_interrupt)
    load_interrupt = plain(Session.load_interrupt)
    clear_interrupt = plain(Session.clear_interrupt)
    export_state = plain(Session.export_state)
    restore_state = plain(Session.restore_state)
    notes = plain(Session.notes)
    set_note = plain(Session.set_note)
    tasks = plain(Session.tasks)
    set_task = plain(Session.set_task)
    steering = plain(Session.steering)
    steer = plain(Session.steer)
    handoff = plain(Session.handoff)
    set_handoff = plain(Session.set_handoff)

    @property
    def id(self) -> str:
        """The session's id."""
        return self._target.id

    @overload
    def load_state(self, type: None = None, *, key: str = "default") -> Any: ...
    @overload
    def load_state(self, type: type[T], *, key: str = "default") -> T | None: ...
    def load_state(self, type: type[T] | None = None, *, key: str = "default") -> Any:
        """See `Session.load_state`."""
        return portal.call(lambda: self._target.load_state(type, key=key))

    def fork(
        self, at: int | None = None, *, id: str | None = None, title: str | None = None
    ) -> "SyncSession":
        """See `Session.fork`."""
        return SyncSession(portal.call(lambda: self._target.fork(at, id=id, title=title)))

    def fork_from(
        self, checkpoint: str | Checkpoint, *, id: str | None = None, title: str | None = None
    ) -> "SyncSession":
        """See `Session.fork_from`."""
        return SyncSession(portal.call(lambda: self._target.fork_from(checkpoint, id=id, title=title)))

    def recall_tool(self, *, max_chars: int = 8000) -> AgentTool:
        """See `Session.recall_tool`."""
        return self._target.recall_tool(max_chars=max_chars)

    def iterate(self, options: LoadOptions | None = None) -> Iterator[SessionEntry]:
        """See `Session.iterate`."""
        return portal.iterate(self._target.iterate(options))

    def events(self, after: str | None = None) -> Iterator[SessionEvent]:
        """See `Session.events`."""
        return portal.iterate(self._target.events(after))

    def follow(
        self, after_position: int | None = None, *, poll_interval: float = 0.05
    ) -> Iterator[SessionEntry]:
        """See `Session.follow`."""
        return portal.iterate(self._target.follow(after_position, poll_interval=poll_interval))


class SyncMemory(Front[Memory]):
    """`Memory`, as plain calls."""

    put = plain(Memory.put)
    get = plain(Memory.get)
    delete = plain(Memory.delete)
    list = plain(Memory.list)
    search = plain(Memory.search)

    @property
    def owner(self) -> str:
        """Whose items these are."""
        return self._target.owner

    def tool(self) -> AgentTool:
        """See `Memory.tool`. Its `call_sync` is for synchronous code."""
        return self._target.tool()


class SyncSessionStore(Front[SessionStore]):
    """Makes an async store synchronous. It works from any thread, and inside a running loop, as in Jupyter.

    Its calls are those of `SessionStore`.

    Args:
        store: The async store.

    Attributes:
        thread_safe: True, for `BlockingSessionStore`.
        pass_options: Likewise.
    """

    thread_safe: bool = True
    pass_options: bool = True

    def __init__(self, store: SessionStore) -> None:
        if not isinstance(store, SessionStore):
            raise InvalidValue(
                f"SyncSessionStore wraps a SessionStore, such as connect(...), not {brief(store)}"
            )
        super().__init__(store)

    save = plain(SessionStore.save)
    append = plain(SessionStore.append)
    load = plain(SessionStore.load)
    list = plain(SessionStore.list)
    delete = plain(SessionStore.delete)
    capabilities = plain(SessionStore.capabilities)
    update = plain(SessionStore.update)
    migrate = plain(SessionStore.migrate)
    pending = plain(SessionStore.pending)
    usage = plain(SessionStore.usage)
    runs = plain(SessionStore.runs)
    search = plain(SessionStore.search)
    prune = plain(SessionStore.prune)
    erase = plain(SessionStore.erase)
    redact = plain(SessionStore.redact)
    verify = plain(SessionStore.verify)
    salvage = plain(SessionStore.salvage)
    repair = plain(SessionStore.repair)
    rotate_key = plain(SessionStore.rotate_key)
    close = plain(SessionStore.close)

    def session(self, id: str) -> SyncSession:
        """See `SessionStore.session`."""
        return SyncSession(self._target.session(id))

    def work(
        self,
        loop: Callable[[SyncRun], object],
        concurrency: int = 8,
        *,
        stop: threading.Event | None = None,
        **options: Any,
    ) -> None:
        """As `SessionStore.work`, with each run's `loop` on a thread of its own. It blocks until Ctrl-C.

        A thread cannot be stopped in a model call. A run that is cancelled there is closed at once all the same,
        and raises in that thread at its next call.

        Args:
            concurrency: How many runs at once.
            stop: Set it to shut the worker down from another thread or a signal handler.
            options: The other arguments of `SessionStore.work`.
        """
        checks.of_type(stop, threading.Event, "stop")
        if not callable(loop) or inspect.iscoroutinefunction(loop):
            raise InvalidValue(f"loop must be a plain function that takes a run, not {brief(loop)}")

        async def on_thread(run: Run) -> None:
            outcome: concurrent.futures.Future[object] = concurrent.futures.Future()
            outcome.set_running_or_notify_cancel()

            def call() -> None:
                try:
                    outcome.set_result(loop(SyncRun(run)))
                except BaseException as error:
                    outcome.set_exception(
                        error if isinstance(error, Exception) else RuntimeError(repr(error))
                    )

            threading.Thread(target=contextvars.copy_context().run, args=[call], daemon=True).start()
            await asyncio.wrap_future(outcome)

        async def until_stopped() -> None:
            working = asyncio.ensure_future(self._target.work(on_thread, concurrency, **options))
            try:
                while not (working.done() or (stop and stop.is_set())):
                    await asyncio.wait([working], timeout=0.2)
            finally:
                if working.cancel():
                    await outlast(working)
            if not working.cancelled():
                working.result()

        portal.call(until_stopped)

    def copy(
        self,
        target: "SyncSessionStore | SessionStore",
        session_ids: Collection[str] | None = None,
        *,
        overwrite: bool = False,
        on_progress: OnProgress | None = None,
        on_error: OnError | None = None,
    ) -> CopyResult:
        """See `SessionStore.copy`."""
        store = target._target if isinstance(target, SyncSessionStore) else target
        return plain(SessionStore.copy)(
            self, store, session_ids, overwrite=overwrite, on_progress=on_progress, on_error=on_error
        )

    def memory(self, owner: str, embed: Embed | None = None) -> SyncMemory:
        """See `SessionStore.memory`."""
        return SyncMemory(self._target.memory(owner, embed))

    def search_tool(
        self,
        *,
        owner: str | None = None,
        session_ids: Collection[str] | None = None,
        everything: bool = False,
        rerank: Rerank | None = None,
    ) -> AgentTool:
        """See `SessionStore.search_tool`."""
        return self._target.search_tool(
            owner=owner, session_ids=session_ids, everything=everything, rerank=rerank
        )

    def use_index(self, index: SearchIndex) -> Self:
        """See `SessionStore.use_index`."""
        self._target.use_index(index)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class SyncCheckpointStore(Front[FileCheckpointStore]):
    """Makes a `FileCheckpointStore` synchronous. It works from any thread, and inside a running loop.

    Args:
        store: The async store.
    """

    def __init__(self, store: FileCheckpointStore) -> None:
        if not isinstance(store, FileCheckpointStore):
            raise InvalidValue(f"SyncCheckpointStore wraps a FileCheckpointStore, not {brief(store)}")
        super().__init__(store)

    save = plain(FileCheckpointStore.save)
    load = plain(FileCheckpointStore.load)
    list = plain(FileCheckpointStore.list)
    delete = plain(FileCheckpointStore.delete)
    rotate_key = plain(FileCheckpointStore.rotate_key)
