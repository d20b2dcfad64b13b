"""The model, workspace and source that a run is given, and how they differ after a resume."""

import os
from typing import Any, get_args

from agentstate.errors import InvalidValue
from agentstate.records.base import brief
from agentstate.records.pause import ModelSnapshot, RequestSource
from agentstate.records.runs import RunMark


def setting(
    model: str | ModelSnapshot | None,
    workspace_dir: str | os.PathLike[str] | None,
    source: RequestSource | None,
) -> dict[str, Any]:
    """The fields of a run's mark that the caller gave."""
    if not isinstance(model, str | ModelSnapshot | None):
        raise InvalidValue(f"model is a name or a ModelSnapshot, not {brief(model)}")
    if not isinstance(workspace_dir, str | os.PathLike | None):
        raise InvalidValue(f"workspace_dir is a path, not {brief(workspace_dir)}")
    if source not in (None, *get_args(RequestSource)):
        raise InvalidValue(f"source is one of {', '.join(get_args(RequestSource))}, not {brief(source)}")
    given = {
        "model": ModelSnapshot("", model) if isinstance(model, str) else model,
        "workspace_dir": None if workspace_dir is None else os.path.abspath(workspace_dir),
        "source": source,
    }
    return {name: value for name, value in given.items() if value is not None}


def changes(before: RunMark, now: RunMark) -> list[tuple[str, str, str]]:
    """The name, old value and new value of each setting that both marks have, and that differs."""
    pairs = {
        "model": _comparable(before.model, now.model),
        "workspace_dir": [before.workspace_dir, now.workspace_dir],
    }
    return [(name, old, new) for name, (old, new) in pairs.items() if old and new and old != new]


def _comparable(*models: ModelSnapshot | None) -> list[str | None]:
    """The models' names, with their providers if all of them have one."""
    in_full = all(model and model.provider for model in models)
    return [(f"{each.provider}/{each.model}" if in_full else each.model) if each else None for each in models]
