"""Taking secrets out of sessions that are stored already, and making sure that they are gone."""

import copy
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio.to_thread
from msgspec.structs import asdict, replace

from agentstate.backends.base import Selection
from agentstate.context.light import MEMORY_KEY, LightCopies
from agentstate.context.valid import is_reasoning
from agentstate.errors import AgentStateError, SequenceConflict, SessionBusy, SessionNotFound, Unsupported
from agentstate.log import views
from agentstate.log.base import REDACTING, Scrub, SessionLog
from agentstate.log.encoded_text import Span, from_base64
from agentstate.log.redactor import NAMES, Redactor
from agentstate.log.rows import PLAIN
from agentstate.memory.items import live_entries
from agentstate.memory.vectors import is_vector
from agentstate.records.base import Record
from agentstate.records.entries import Compaction, Message, SessionEntry, State
from agentstate.records.meta import LoadedSession, SessionMeta, is_memory
from agentstate.records.runs import StreamChunk
from agentstate.runs.ledger import Ledger

_MOST_REWRITES = 3
_MOST_PLACES = 10
_UNLIKELY = 6  # Fewer characters than this turn up in random bytes by chance.
_FRAGMENT = 12
_CUT = re.compile(r"\s?\[(?:\.\.\.|(?:\.\.\. )?[\d,]+ characters left out[^\]]*)\]\s?|\.\.\.|…")
_BASE64_STRING = re.compile(r'[",]([A-Za-z0-9+/_-]{8,}+)=*(?="|\Z)')
_STREAMED = re.compile(r'^\{"type":"stream".*?"(?:text|thinking)":"((?:[^"\\]|\\.)*+)', re.MULTILINE)


async def redact(
    log: SessionLog, scrub: Scrub, clear_index: Scrub, redactor: Redactor, named: Collection[str] | None
) -> list[str]:
    """Rewrite the sessions that hold a secret, scrub what is left of them, and return their ids.

    Whatever stops one session is raised once all the others are done.
    """
    errors: list[AgentStateError] = []
    ids = [meta.id for meta in await views.list_all(log, errors.append)] if named is None else [*named]
    offered = await log.capabilities()
    if offered.rows:
        due = await offered.rows.backend.leftovers(ids, lambda _, data: _holds(redactor, data))
    else:  # There is no telling what its own journals hold.
        due = dict.fromkeys(ids if offered.scrub not in (None, clear_index) else (), False)
    changed, live, places = list[str](), list[str](), list[str]()
    before = REDACTING.set(offered.rows is None)
    try:
        for id in ids:
            try:
                left = await _rewrite(log, redactor, id, due, changed)
            except SessionNotFound:
                continue
            except SessionBusy:
                live.append(id)
            except AgentStateError as error:
                errors.append(error)
            else:
                if named is not None and not any(each in id for each in redactor._literals):
                    # A pattern may fit an id that was asked for.
                    left = [each for each in left if each != "id"]
                places += [f"session {redactor.text(id)!r}: {each}" for each in left]
    finally:
        REDACTING.reset(before)
        await scrub([*due], False)
    if not (live or places) and await anyio.to_thread.run_sync(_is_indexed, redactor, offered.index_folder):
        await clear_index(ids, False)  # It has the words of a log or a title that was replaced.
    _report(errors, [*map(redactor.text, live)], places)
    return changed


def _report(errors: list[AgentStateError], live: list[str], places: list[str]) -> None:
    if places:
        more = f", and {len(places) - _MOST_PLACES} more" if len(places) > _MOST_PLACES else ""
        errors.insert(
            0,
            Unsupported(
                f"the secret is still where it cannot be replaced ({'; '.join(places[:_MOST_PLACES])}{more}): "
                "change an owner with update(), and otherwise delete the session, after saving what you need of it"
            ),
        )
    if live:
        errors.insert(
            0,
            SessionBusy(
                f"the secret is still in {', '.join(map(repr, live))}, where a run is live or its holder cannot be "
                "checked from here: redact again when the run has ended or paused, or after abandon(force=True)"
            ),
        )
    if errors:
        for other in errors[1:]:
            errors[0].add_note(f"Also: {other}")
        raise errors[0]


async def _rewrite(
    log: SessionLog, redactor: Redactor, id: str, due: dict[str, bool], changed: list[str]
) -> list[str]:
    """Rewrite a session until what is read back is clean, and return the places that cannot be cleaned."""
    offered, rewrites = await log.capabilities(), 0
    while True:
        stored, is_unread = await _stored(log, redactor, id)
        cleaned = await anyio.to_thread.run_sync(without_secrets, stored, redactor)
        if cleaned == stored and not is_unread and not due.get(id):
            places: dict[str, Record] = {"": stored.meta}
            places |= {
                f"entries[{at}].": each for at, each in enumerate(stored.entries) if not is_vector(each)
            }
            return await anyio.to_thread.run_sync(_all_left, redactor, places)
        if rewrites == _MOST_REWRITES:
            return ["its log, which has it again after each rewrite"]
        await (await Ledger.open(log, id)).require_idle()
        due.setdefault(id, False)
        try:
            if rows := offered.rows:
                await rows.backend.owe_erasure(id)
            if rows and stored.meta.version != offered.version:
                await rows.save(*cleaned)
            else:
                await log.save(id, *cleaned)
        except SequenceConflict as conflict:
            if conflict.actual == stored.meta.sequence:
                raise
        else:
            changed += [] if rewrites else [id]
            due[id], rewrites = False, rewrites + 1


async def _stored(log: SessionLog, redactor: Redactor, id: str) -> tuple[LoadedSession, bool]:
    """A session as it is stored, which a migrator would hide, and whether decoding has passed over a secret."""
    offered = await log.capabilities()
    if not offered.rows:
        return await log.load(id), False
    entries: list[SessionEntry] = []
    literals, is_unread = [each.encode(errors="surrogatepass") for each in redactor._literals], False

    def collect(positions: Sequence[int], payloads: Sequence[bytes]) -> None:
        nonlocal is_unread
        entries.extend(decoded := PLAIN.decode(positions, payloads))
        is_unread |= any(
            each in data and each not in PLAIN.encode(entry, 0).data
            for entry, data in zip(decoded, payloads, strict=True)
            for each in literals
        )

    meta = await offered.rows.backend.read(id, Selection(), collect)
    if meta.version > offered.version:
        return await log.load(id), False  # It raises.
    return LoadedSession(meta, entries), is_unread


def _all_left(redactor: Redactor, records: dict[str, Record]) -> list[str]:
    return [place for path, record in records.items() for place in _left(redactor, record, path)]


def _left(redactor: Redactor, value: object, path: str) -> Iterator[str]:
    """The places in a cleaned value that still hold a secret: names, signatures and binary data."""
    if isinstance(value, str):
        if _in_bytes(redactor, from_base64(value)) or any(
            len(each) >= 2 * _UNLIKELY and each in value for each in redactor._literals
        ):
            yield path.rstrip(".")
    elif isinstance(value, Record):
        for name, inner in asdict(value).items():
            if name in NAMES and isinstance(inner, str) and redactor.text(inner) != inner:
                yield path + name
            else:
                yield from _left(redactor, inner, f"{path}{name}.")
    elif isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _left(redactor, inner, f"{path}{key}.")


def _in_bytes(redactor: Redactor, data: bytes) -> bool:
    return bool(data) and any(
        len(each) >= _UNLIKELY and each.encode(errors="surrogatepass") in data for each in redactor._literals
    )


def _holds(redactor: Redactor, data: bytes) -> bool:
    """Whether stored bytes hold a secret. They may be damaged, or end in the middle of it."""
    text = data.decode(errors="replace").rstrip("\0\n ")
    decoded = (from_base64(each) for each in _BASE64_STRING.findall(text))
    return (
        any(redactor.text(each) != each for each in (text, "".join(_STREAMED.findall(text))))
        or any(_in_bytes(redactor, each) or redactor._file(each) != each for each in decoded)
        or any(_overlap(text, each) >= _UNLIKELY for each in redactor._literals)
    )


def _overlap(before: str, after: str) -> int:
    """The length of the longest end of one text that is the start of another."""
    return next((n for n in range(min(len(before), len(after)), 0, -1) if before.endswith(after[:n])), 0)


def _is_indexed(redactor: Redactor, folder: str | None) -> bool:
    words = [
        each.lower().encode(errors="surrogatepass") for each in redactor._literals if len(each) >= _UNLIKELY
    ]
    for root, _, names in os.walk(folder) if folder and words else ():
        for path in filter(Path.is_file, map(partial(Path, root), names if root != folder else ())):
            with suppress(FileNotFoundError):
                if any(map(path.read_bytes().__contains__, words)):
                    return True
    return False


class _Fragments(Redactor):
    """Finds what a compaction keeps of some secrets, when it cuts a text or picks identifiers out of it."""

    def __init__(self, secrets: Collection[str]) -> None:
        self._secrets = {*secrets, *(" ".join(each.split()) for each in secrets)} - {""}
        words = {word for each in secrets for word in re.findall(r"\w+", each) if re.search(r"\d", word)}
        whole = [each for each in self._secrets | words if len(each) >= _UNLIKELY]
        super().__init__(patterns=[rf"(?<!\w){re.escape(each)}(?!\w)" for each in whole], common=False)
        self._pieces = {
            each[at : at + _FRAGMENT] for each in self._secrets for at in range(len(each) - _FRAGMENT + 1)
        }

    def _spans(self, text: str) -> list[Span]:
        spans = super()._spans(text)
        spans += [
            (at, at + _FRAGMENT) for at in range(len(text)) if text[at : at + _FRAGMENT] in self._pieces
        ]
        for start, end in (cut.span() for cut in _CUT.finditer(text)):
            for secret in self._secrets:
                if (size := _overlap(text[max(start - _FRAGMENT, 0) : start], secret)) > 2:
                    spans.append((start - size, start))
                if (size := _overlap(secret, text[end : end + _FRAGMENT])) > 2:
                    spans.append((end, end + size))
        return spans


def without_secrets(stored: LoadedSession, redactor: Redactor) -> LoadedSession:
    """A session as a redaction leaves it. Every entry of a conversation keeps its position."""
    if is_memory(stored.meta.id):
        return _cleaned_memory(stored, redactor)
    redactor = copy.copy(redactor)
    redactor._seen = secrets = set[str]()
    joined = _streams_joined(stored.entries, redactor)
    entries = [each if isinstance(each, Compaction) else redactor._apply(each) for each in joined]
    redactors = [redactor, _Fragments(secrets)] if secrets else [redactor]
    for at, entry in enumerate(entries):
        if isinstance(entry, Compaction):
            stubs = [
                replace(stub, index=_new_index(stored.entries, stub.position, stub.index, redactor))
                for stub in entry.stubs
            ]
            entries[at] = _cleaned_compaction(replace(entry, stubs=stubs), redactors)
    first = next(
        (at for at, (old, new) in enumerate(zip(stored.entries, entries, strict=True)) if old != new), None
    )
    later = [] if first is None else entries[first:]
    if any(isinstance(each, Message) and any(map(is_reasoning, each.parts)) for each in later):
        # Later signatures cover the old text. A compaction, even one that changes nothing, takes them out of view.
        live = reversed(views.live_branch([replace(each, position=at) for at, each in enumerate(entries)])[0])
        entries.append(next((each for each in live if isinstance(each, Compaction)), Compaction()))
    return LoadedSession(_cleaned_meta(stored.meta, redactors), entries)


def _cleaned_meta(meta: SessionMeta, redactors: list[Redactor]) -> SessionMeta:
    """An import's title is often the start of a message, which may end in the middle of a secret."""
    meta = redactors[0]._apply(meta)
    for redactor in redactors[1:] if "imported_from" in meta.metadata else ():
        first = {
            key: redactor._apply(value) for key, value in meta.metadata.items() if key == "imported_title"
        }
        meta = replace(meta, title=redactor.text(meta.title), metadata=meta.metadata | first)
    return meta


def _cleaned_memory(stored: LoadedSession, redactor: Redactor) -> LoadedSession:
    """The vectors of the old texts go in the same write, since a vector says much about its text."""
    meta = redactor._apply(stored.meta)
    if redactor._apply(stored.entries) is stored.entries:
        return LoadedSession(meta, stored.entries)
    live = live_entries(stored.entries)
    taken, entries = {each.key for each in live if isinstance(each, State)}, []
    for old in live:
        new = redactor._apply(old)
        if isinstance(old, State) and isinstance(new, State) and new.key != old.key:
            while new.key in taken:  # No item may take another's place.
                new = replace(new, key=new.key + "_")
            taken.add(new.key)
        entries.append(new)
    return LoadedSession(meta, live_entries(entries))


def _cleaned_compaction(entry: Compaction, redactors: list[Redactor]) -> Compaction:
    """Light copies that hold a secret are dropped: the view then reads their originals."""
    memory, copies = entry.memory or {}, LightCopies.of(entry).messages
    if copies:
        entry = replace(entry, memory={key: value for key, value in memory.items() if key != MEMORY_KEY})
    for redactor in redactors:
        entry = redactor._apply(entry)
    if copies and all(redactor._apply(copies) is copies for redactor in redactors):
        entry = replace(entry, memory=(entry.memory or {}) | {MEMORY_KEY: memory[MEMORY_KEY]})
    return entry


def _new_index(entries: list[SessionEntry], position: int, index: int, redactor: Redactor) -> int:
    message = entries[position] if position < len(entries) else None
    return index - sum(map(redactor._drops, message.parts[:index] if isinstance(message, Message) else ()))


def _streams_joined(entries: list[SessionEntry], redactor: Redactor) -> list[SessionEntry]:
    """Where the chunks of one message hold a secret, the first takes all their text, so that it is seen whole."""
    groups: list[dict[int, StreamChunk]] = [{}]
    for at, entry in enumerate(entries):
        if isinstance(entry, StreamChunk):
            groups[-1][at] = entry
        elif groups[-1] and isinstance(entry, Message) and entry.role == "assistant":
            groups.append({})
    joined = entries.copy()
    for chunks in filter(None, groups):
        text, thinking = (
            "".join(getattr(chunk, kind) for chunk in chunks.values()) for kind in ("text", "thinking")
        )
        if (redactor.text(text), redactor.text(thinking)) != (text, thinking):
            for at, chunk in chunks.items():
                joined[at], text, thinking = replace(chunk, text=text, thinking=thinking), "", ""
    return joined
