"""Keeps an import from storing a secret that the store has taken out."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from agentstate.log.redactor import REDACTED, Redactor
from agentstate.maintenance.redact import without_secrets
from agentstate.records.entries import Message, Rewind, SessionEntry
from agentstate.records.json_text import dumps
from agentstate.records.meta import LoadedSession, SessionMeta

_PROMPTS = 10  # A title comes from one of the first.


def redacted_like(stored: LoadedSession, found: LoadedSession) -> LoadedSession:
    """A file's conversation without its session's secrets, which it has where the session has their marks."""
    marked = {entry.position for entry in stored.entries if REDACTED.encode() in dumps(entry)}
    secrets = {*_hidden(stored.meta.metadata, found.meta.metadata)}
    for entry, source in _counterparts(stored.entries, found.entries) if marked else ():
        if entry.position in marked:
            secrets.update(_hidden(msgspec.to_builtins(entry), msgspec.to_builtins(source)))
    # What the session still shows was no secret, but a wrong guess at where one ends.
    shown = "\n".join(entry.text for entry in stored.entries if isinstance(entry, Message))
    secrets = {each for each in secrets if each not in shown and each not in REDACTED}
    return without_secrets(found, Redactor(secrets, common=False)) if secrets else found


def redacted_title(meta: SessionMeta, entries: list[SessionEntry], redactor: Redactor) -> SessionMeta:
    """A store's redactor would not know a secret that a title ends in the middle of."""
    prompts = [each for each in entries if isinstance(each, Message) and each.role == "user"]
    return without_secrets(
        LoadedSession(meta, [Message.user(each.text) for each in prompts[:_PROMPTS]]), redactor
    ).meta


def _counterparts(
    stored: list[SessionEntry], found: list[SessionEntry]
) -> Iterator[tuple[SessionEntry, SessionEntry]]:
    """Entries are paired by their times, or else by their places."""
    sources: dict[object, list[SessionEntry]] = defaultdict(list)
    for source, place in zip(found, _places(found), strict=True):
        sources[type(source), source.timestamp].append(source)
        sources[place].append(source)
    for entry, place in zip(stored, _places(stored), strict=True):
        yield from ((entry, source) for source in sources[type(entry), entry.timestamp] or sources[place])


def _places(log: list[SessionEntry]) -> Iterator[tuple[object, object]]:
    """For a message, how many come before it on its branch. For any other entry, how many of its kind."""
    depths, counts = [0], Counter[object]()
    for at, entry in enumerate(log):
        counts[kind := (type(entry), entry._subtype())] += 1
        yield kind, depths[-1] if isinstance(entry, Message) else counts[kind]
        depths.append(
            depths[min(entry.to, at)]
            if isinstance(entry, Rewind)
            else depths[-1] + isinstance(entry, Message)
        )


def _hidden(stored: Any, source: Any) -> Iterator[str]:
    """What a JSON value's marks stand for in its source, which may have gained items since."""
    if isinstance(stored, dict) and isinstance(source, dict):
        lost = (key for key in source if key not in stored)
        for key, value in stored.items():
            name = next(lost, key) if REDACTED in key and key not in source else key
            yield from _hidden([key, value], [name, source.get(name)])
    elif isinstance(stored, list) and isinstance(source, list):
        # Signed reasoning that held a secret was dropped whole.
        kept = source if any(map(_is_signed, stored)) else [each for each in source if not _is_signed(each)]
        for pair in zip(stored, kept, strict=False):
            yield from _hidden(*pair)
    elif isinstance(stored, str) and isinstance(
        source, list
    ):  # A text that has become the first of some parts.
        yield from _hidden([{"text": stored}], source)
    elif isinstance(stored, str) and REDACTED in stored and isinstance(source, str | int | float):
        yield from _between(stored.split(REDACTED), str(source))


def _is_signed(part: Any) -> bool:
    return isinstance(part, dict) and "signature" in part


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
