"""Hooks around `os.fork`, on the platforms that have it."""

import os
import weakref
from collections.abc import Callable
from typing import Protocol


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is one."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


class _Resettable(Protocol):
    def reset_after_fork(self) -> None: ...


_watched: weakref.WeakSet[_Resettable] = weakref.WeakSet()


def reset_after_fork(holder: _Resettable) -> None:
    """Have a child process drop the holder's locks and threads, which are only the parent's."""
    _watched.add(holder)


def _reset_all() -> None:
    for holder in list(_watched):
        holder.reset_after_fork()


at_fork(after_in_child=_reset_all)
