"""What all records share."""

from datetime import UTC, datetime
from typing import Any

import msgspec

EPOCH = datetime.fromtimestamp(0, UTC)
OWN_PREFIX = "agentstate."
"""How the names of agentstate's own bookkeeping entries start."""

_REPR_WIDTH = 70


def now_utc() -> datetime:
    """The current time, with the UTC time zone attached."""
    return datetime.now(UTC)


class Record(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A stored struct.

    Unknown fields are forbidden so that the fast decoder notices them. The codec then takes its slow path,
    which keeps them in `_newer` and writes them back in place.

    What can be stored has no cycles, so the garbage collector is spared walking a long history.
    """

    _newer: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        values = ((field, getattr(self, field.name)) for field in msgspec.structs.fields(self))
        return [(field.name, value) for field, value in values if value not in (field.default, {}, [])]

    def __repr__(self) -> str:
        shown = (f"{name}={brief(value)}" for name, value in self.__rich_repr__() if name != "extra")
        return f"{type(self).__name__}({', '.join(shown)})"


def brief(value: object) -> str:
    """`repr`, with long text and data cut short."""
    try:
        return _brief(value)
    except Exception:
        # Too deep, too many digits or a broken `__repr__`: the error that shows it must still be made.
        return f"<{type(value).__name__} that cannot be shown>"


def _brief(value: object) -> str:
    if isinstance(value, datetime):
        return f"<{value.isoformat(timespec='seconds')}>"
    if isinstance(value, Record):
        return repr(value)
    if isinstance(value, list) and value and isinstance(value[0], Record):
        return f"[{', '.join(map(_brief, value))}]"
    if isinstance(value, str):
        return repr(value if len(value) <= _REPR_WIDTH else value[:_REPR_WIDTH] + "…")
    text = repr(value)
    return text if len(text) <= _REPR_WIDTH else text[:_REPR_WIDTH] + "…"


def counted(number: int, noun: str) -> str:
    """`1 message`, `2 messages`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
