"""Turning async methods into blocking ones."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from agentstate.store import portal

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
