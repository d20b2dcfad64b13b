"""The same API as plain calls, for code that is not async."""

import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from agentstate.context.tools import AgentTool
from agentstate.errors import InvalidValue
from agentstate.records.entries import SessionEntry
from agentstate.session import Session
from agentstate.store import portal
from agentstate.stores import SessionStore

A = TypeVar("A")
P = ParamSpec("P")
T = TypeVar("T")


class _Front(Generic[A]):
    """Plain calls in front of an async object."""

    def __init__(self, target: A) -> None:
        self._target = target

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._target!r})"


def _plain(method: Callable[Concatenate[A, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    """A blocking method with the signature and documentation of an async one."""

    @functools.wraps(method, updated=())
    def call(self: _Front[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        bound: Callable[P, Awaitable[T]] = getattr(self._target, method.__name__)
        return portal.call(functools.partial(bound, *args, **kwargs))

    return call


class SyncSession(_Front[Session]):
    """`Session`, with plain calls. Get one from `SyncSessionStore.session`."""

    append = _plain(Session.append)
    messages = _plain(Session.messages)
    entries = _plain(Session.entries)
    context = _plain(Session.context)
    view = _plain(Session.view)
    compact = _plain(Session.compact)
    pin = _plain(Session.pin)
    meta = _plain(Session.meta)
    update = _plain(Session.update)
    label = _plain(Session.label)
    labels = _plain(Session.labels)
    save_state = _plain(Session.save_state)
    usage = _plain(Session.usage)
    rewind = _plain(Session.rewind)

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

    def recall_tool(self, max_chars: int = 8000) -> AgentTool:
        """See `Session.recall_tool`."""
        return self._target.recall_tool(max_chars)

    def follow(
        self, after_position: int | None = None, *, poll_interval: float = 0.05
    ) -> Iterator[SessionEntry]:
        """See `Session.follow`."""
        return portal.iterate(self._target.follow(after_position, poll_interval=poll_interval))


class SyncSessionStore(_Front[SessionStore]):
    """Makes an async store synchronous. It works from any thread, and inside a running loop, as in Jupyter."""

    _keeps_every_promise = True  # Tells BlockingSessionStore that it has nothing to make up for.

    def __init__(self, store: SessionStore) -> None:
        if not isinstance(store, SessionStore):
            raise InvalidValue(f"SyncSessionStore wraps a SessionStore, such as connect(...), not {store!r}")
        super().__init__(store)

    save = _plain(SessionStore.save)
    append = _plain(SessionStore.append)
    load = _plain(SessionStore.load)
    list = _plain(SessionStore.list)
    delete = _plain(SessionStore.delete)
    update = _plain(SessionStore.update)
    migrate = _plain(SessionStore.migrate)
    close = _plain(SessionStore.close)

    def session(self, id: str) -> SyncSession:
        """A handle on a session. This does no I/O; the first write creates the session."""
        return SyncSession(self._target.session(id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
