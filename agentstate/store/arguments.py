"""Kinds of argument that several features take: progress callbacks, lists of ids, and paths."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeAlias

from agentstate.errors import InvalidValue
from agentstate.records.base import brief
from agentstate.store import checks

OnProgress: TypeAlias = Callable[[int, int], object]
"""Is told how much of the work is done, and of how much."""


def check_session_ids(ids: Collection[str] | None) -> None:
    """None, or a collection of ids. An iterator is refused, since the ids are gone through more than once."""
    if ids is not None and (isinstance(ids, str) or not isinstance(ids, Collection)):
        raise InvalidValue(f"session_ids must be a list of ids, not {brief(ids)}")
    for id in ids or ():
        checks.session_id(id)


def path_text(path: object, rule: str) -> str:
    """The text of a path. Anything else is refused in the words of `rule`."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidValue(f"{rule}, not {brief(path)}")
    return text


def absolute(text: str) -> Path:
    """A path, fixed now so that a later change of directory does not move what is kept there."""
    return Path(os.path.abspath(os.path.expanduser(text)))
