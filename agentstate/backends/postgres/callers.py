"""The caller's code runs in the middle of database work, and its errors must not be taken for the driver's."""

import contextlib
from collections.abc import Awaitable, Iterable, Iterator
from typing import TypeVar

from agentstate.errors import AgentStateError

T = TypeVar("T")


class _Carried(Exception):
    """Takes an error past the link, which would translate a `ValueError` and try again after an `OSError`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def callers_code() -> Iterator[None]:
    """What this block raises comes out of `outcome_of` as it is."""
    try:
        yield
    except AgentStateError:
        raise
    except Exception as error:
        raise _Carried(error) from None


def callers_items(items: Iterable[T]) -> Iterator[T]:
    """The same for an iterable."""
    with callers_code():
        yield from items


async def outcome_of(work: Awaitable[T]) -> T:
    """Await a call to the link."""
    try:
        return await work
    except _Carried as carried:
        error = carried.error
    raise error
