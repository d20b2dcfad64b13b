"""Keeps an update from bringing back a secret. None is stored, but the file has it where the session has its mark."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from agentstate.formats import claude_code
from agentstate.formats._content import parse
from agentstate.importing.matching import indexes, paired, said
from agentstate.log.redactor import REDACTED, Redactor
from agentstate.maintenance.redact import without_secrets
from agentstate.records.entries import Compaction, Message, SessionEntry
from agentstate.records.meta import LoadedSession
from agentstate.records.parts import Thinking

_MARKS = re.compile(f"(?:{re.escape(REDACTED)})+")  # Secrets that touch cannot be told apart.


def without(secrets: Collection[str], found: LoadedSession) -> LoadedSession:
    """A conversation as a redaction of some secrets leaves it."""
    return without_secrets(found, Redactor(secrets, common=False)) if secrets else found


def secrets_of(stored: LoadedSession, found: LoadedSession, *, is_known: bool) -> set[str]:
    """What a session has lost of a conversation. Unless that `is_known` to be its own, it may only begin alike."""
    ours, theirs = stored.entries, found.entries
    places = paired(ours, theirs, _says_the_same, _fits, *([_is_as_old] if is_known else []))
    pairs = [(ours[place], theirs[at]) for at, place in places.items()]
    if is_known or indexes(ours, Message) <= {*places.values()}:
        pairs += _other_pairs(ours, theirs)
        secrets = {*_hidden(stored.meta.metadata, found.meta.metadata)}
    else:
        while pairs and said(pairs[-1][0])[1] == [REDACTED] and pairs[-1][0] is not ours[-1]:
            pairs.pop()  # A mark alone fits any message.
        secrets = set()
    secrets.update(secret for pair in pairs for secret in _hidden(*map(_all_of, pair)))
    # What the session still shows was no secret, but a wrong guess at where one ends.
    shown = "\n".join(entry.text for entry in ours if isinstance(entry, Message)) if secrets else ""
    return {each for each in secrets if each not in shown}


def _says_the_same(stored: SessionEntry, found: SessionEntry) -> bool:
    return said(stored) == said(found)


def _fits(stored: SessionEntry, found: SessionEntry) -> bool:
    secrets = {*_hidden(ours := said(stored), theirs := said(found))}
    return bool(secrets) and Redactor(secrets, common=False)._apply(theirs) == ours


def _is_as_old(stored: SessionEntry, found: SessionEntry) -> bool:
    """A reply that has grown keeps its time."""
    return (type(stored), stored.timestamp) == (type(found), found.timestamp)


def _other_pairs(
    stored: list[SessionEntry], found: list[SessionEntry]
) -> Iterator[tuple[SessionEntry, SessionEntry]]:
    """The entries that are no part of the history, by their lines' ids or else in their order."""
    kinds: dict[object, tuple[list[SessionEntry], list[SessionEntry]]] = defaultdict(lambda: ([], []))
    for side, log in enumerate((stored, found)):
        for entry in log:
            if not isinstance(entry, Message | Compaction):
                kinds[type(entry), entry._subtype(), claude_code.line_id(entry)][side].append(entry)
    for ours, theirs in kinds.values():
        yield from zip(ours, theirs, strict=False)


def _all_of(entry: SessionEntry) -> object:
    if not isinstance(entry, Message):
        return msgspec.to_builtins(entry)
    thoughts = [part.text for part in entry.parts if isinstance(part, Thinking) and not part.signature]
    return [said(entry), thoughts, entry.extra, entry.metadata]


def _hidden(stored: Any, source: Any) -> Iterator[str]:
    """What a JSON value's marks stand for in its source, which may have gained items since."""
    if isinstance(stored, dict) and isinstance(source, dict):
        lost = (key for key in source if key not in stored)
        for key, value in stored.items():
            name = next(lost, key) if REDACTED in key and key not in source else key
            yield from _hidden(key, name)
            yield from _hidden(value, source.get(name))
    elif isinstance(stored, list) and isinstance(source, list):
        for pair in zip(stored, source, strict=False):
            yield from _hidden(*pair)
    elif isinstance(stored, str) and REDACTED in stored and isinstance(source, str | int | float):
        # In JSON text, a secret may be escaped.
        if isinstance(ours := parse(stored), dict | list) and (theirs := parse(str(source))):
            yield from _hidden(ours, theirs)
        else:
            yield from (each for each in _between(_MARKS.split(stored), str(source)) if each not in REDACTED)


def _between(pieces: list[str], text: str) -> list[str]:
    """What a text has between some pieces of it, or nothing if they are not its own."""
    if not text.startswith(pieces[0]):
        return []
    found, at = [], len(pieces[0])
    for number, piece in enumerate(pieces[1:], 2):
        is_end = number == len(pieces) and text.endswith(piece)
        if (end := len(text) - len(piece) if is_end else text.find(piece, at + 1)) <= at:
            return []
        found.append(text[at:end])
        at = end + len(piece)
    return found
