"""What a format keeps in `extra` to give its input back exactly.

A decoder reads the typed fields, writes them out again, and keeps the difference from its input: `drop` has
the defaults that the input lacked, and `add` what it had besides or instead. A default is dropped only while
it is unchanged, and nothing added overwrites anything, so an edit to a typed field always shows. Any other
key is a hint that picks one of the ways to write the typed fields.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeVar

from agentstate.formats._reading import Json
from agentstate.records.entries import Message
from agentstate.records.parts import BasePart

R = TypeVar("R", bound=Message | BasePart)


def difference(written: Json, raw: Json) -> Json:
    """What `patched` needs to turn `written` into `raw`."""
    sides = {"drop": _only_in(written, raw), "add": _only_in(raw, written)}
    return {name: side for name, side in sides.items() if side}


def _only_in(one: Json, other: Json) -> Json:
    found = {}
    for key, value in one.items():
        if isinstance(value, dict) and isinstance(other.get(key), dict):
            if inner := _only_in(value, other[key]):
                found[key] = inner
        elif key not in other or other[key] != value:
            found[key] = value
    return found


def patched(written: Json, residue: Json) -> Json:
    """`written`, changed in place by a `difference`."""
    _drop(written, residue.get("drop", {}))
    _add(written, residue.get("add", {}))
    return written


def _drop(target: Json, defaults: Json) -> None:
    for key, value in defaults.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _drop(target[key], value)
        elif key in target and target[key] == value:
            del target[key]


def _add(target: Json, additions: Json) -> None:
    for key, value in additions.items():
        if key not in target:
            target[key] = deepcopy(value)
        elif isinstance(value, dict) and isinstance(target[key], dict):
            _add(target[key], value)


@dataclass(frozen=True)
class Residue:
    """One format's share of `extra`."""

    format: str

    def of(self, record: Message | BasePart) -> Json:
        """All that this format keeps on the record."""
        kept: Json = (record.extra or {}).get(self.format, {})
        return kept

    def note(self, record: R, **hints: Any) -> R:
        """Put the hints that are not empty on a record that is being decoded."""
        if kept := {name: hint for name, hint in hints.items() if hint}:
            record.extra = {self.format: self.of(record) | kept}
        return record

    def keep(self, record: R, written: Json, raw: Json) -> R:
        """Note how `raw` differs from what the record's typed fields give."""
        return self.note(record, **difference(written, raw))

    def restore(self, record: Message | BasePart, written: Json) -> Json:
        """The inverse of `keep`."""
        return patched(written, self.of(record))
