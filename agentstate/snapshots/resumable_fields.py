"""The fields of a resumable state that are not messages, kept in the log as changes.

Each change is one small entry, and all share one track. A writer never reads first, so none undoes another.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from agentstate.errors import InvalidValue, VersionError
from agentstate.records.base import brief, now_utc
from agentstate.records.entries import Custom
from agentstate.records.meta import SessionMeta
from agentstate.records.values import check_storable
from agentstate.store import views
from agentstate.store.log import SessionLog

_NAME = "agentstate.resumable"
_Time = Annotated[datetime, msgspec.Meta(tz=True)]


@dataclass
class Fields:
    """A session's fields in their JSON form, and what the latest restore put there."""

    meta: SessionMeta
    values: dict[str, Any] = field(default_factory=dict)
    restored_at: int = -1
    counted: list[str] = field(default_factory=list)


def restored(values: dict[str, Any], counted: list[str]) -> Custom:
    """Replaces all fields. Those named in `counted` already include the messages before this entry."""
    return Custom(_NAME, {"op": "restore", "value": values, "counted": counted})


def assigned(name: str, value: object) -> Custom:
    """Replaces one field, or empties it for None."""
    return Custom(_NAME, {"op": "set", "field": name, "value": value})


def put(name: str, key: str, value: object) -> Custom:
    """Sets one key of a field, or removes it for None."""
    return Custom(_NAME, {"op": "put", "field": name, "key": key, "value": value})


def pushed(name: str, value: object) -> Custom:
    """Adds an item to the end of a field."""
    return Custom(_NAME, {"op": "push", "field": name, "value": value})


async def load(log: SessionLog, id: str) -> Fields:
    """The fields after all live changes."""
    loaded = await views.load_live(log, id, [f"custom:{_NAME}"])
    fields = Fields(loaded.meta)
    for entry in views.readable(loaded, Custom):
        match entry.data:
            case {"op": "restore", "value": values, "counted": counted}:
                fields = Fields(loaded.meta, values, views.position_of(entry), counted)
            case {"op": "set", "field": name, "value": None}:
                fields.values.pop(name, None)
            case {"op": "set", "field": name, "value": value}:
                fields.values[name] = value
            case {"op": "put", "field": name, "key": key, "value": None}:
                fields.values.get(name, {}).pop(key, None)
            case {"op": "put", "field": name, "key": key, "value": value}:
                fields.values.setdefault(name, {})[key] = value
            case {"op": "push", "field": name, "value": value}:
                fields.values.setdefault(name, []).append(value)
            case _:
                raise VersionError(
                    f"the change at position {entry.position} of session {id!r} has a shape that this "
                    "release does not know: upgrade agentstate"
                )
    return fields


def text(value: object, name: str, *, optional: bool = False) -> None:
    """Refuse what is not a string."""
    if not isinstance(value, str) and not (optional and value is None):
        raise InvalidValue(f"{name} must be a string, not {brief(value)}")


class _Task(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    id: str
    subject: str
    description: str
    status: Literal["pending", "in_progress", "completed"]
    active_form: str | None = None
    owner: str | None = None
    blocked_by: list[str] = []
    blocks: list[str] = []
    metadata: dict[str, Any] = {}
    created_at: _Time
    updated_at: _Time


def whole_task(id: str, task: dict[str, Any]) -> dict[str, Any]:
    """A task with its defaults filled in. Starweaver drops an invalid task in silence, so it is refused here."""
    if not isinstance(task, dict):
        raise InvalidValue(f"task must be a dict, not {brief(task)}")
    check_storable(task, "task")
    now = msgspec.to_builtins(now_utc())
    whole = {"description": "", "status": "pending", "created_at": now, **task, "id": id, "updated_at": now}
    try:
        msgspec.convert(whole, _Task)
    except msgspec.ValidationError as error:
        raise InvalidValue(f"task {brief(id)} is not valid: {error}") from error
    return whole
