"""From files to sessions: finds the reader of each file, and stores what it holds once."""

import inspect
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import anyio.to_thread
import msgspec

from agentstate.errors import AgentStateError, InvalidValue, SequenceConflict
from agentstate.formats._fields import has_methods
from agentstate.importing.files import (
    candidates,
    path_problem,
)
from agentstate.importing.found import Found
from agentstate.importing.readers import NATIVE, read_source
from agentstate.log.checks import OnProgress, callbacks
from agentstate.memory.items import restore
from agentstate.records.base import brief
from agentstate.records.entries import Message, SessionEntry
from agentstate.records.meta import MAX_ID_LENGTH, LoadOptions, SessionMeta, is_memory
from agentstate.records.runs import closing_for_copy, copied_mark, open_mark
from agentstate.stores import SessionStore

_TITLE_LENGTH = 60
_NAME_LENGTH = 40
_DIGEST_LENGTH = 16
_DIGEST = "imported_digest"


class ImportedSession(msgspec.Struct, frozen=True):
    """A conversation of an imported file.

    Attributes:
        id: The id of its session.
        format: The name of the format that was detected.
        message_count: How many messages it has.
        created: False if an earlier import had stored it.
    """

    id: str
    format: str
    message_count: int
    created: bool


class ImportResult(msgspec.Struct, frozen=True):
    """What became of one file.

    Attributes:
        sessions: Its conversations.
        skipped: A note on each thing that was left out, which may be the file itself.
        file: Its path.
        error: Why it failed, or None.
    """

    sessions: list[ImportedSession]
    skipped: list[str]
    file: str = ""
    error: str | None = None


async def import_file(store: SessionStore, path: str | os.PathLike[str]) -> ImportResult:
    """Put each conversation of the file at `path` in `store` as a session, and say what was stored or skipped.

    The file is only read, and its format is detected. A conversation is known by its content, so importing
    again adds nothing.

    Raises:
        InvalidValue: An argument is refused, or the file cannot be read. Nothing was written.
        FormatError: The file is damaged, or in no known format. Nothing was written.
        VersionError: The file is of a newer version of its format.
        Unsupported: The file is LangGraph's, and the extra `langgraph` is not installed.
        StorageError: The store failed. Importing again stores what is missing.
    """
    file = _path_text(path)
    if problem := path_problem(file):
        raise InvalidValue(problem)
    return await _import(store, file, await _imported(store))


async def import_paths(
    store: SessionStore,
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    on_progress: OnProgress | None = None,
) -> list[ImportResult]:
    """Import `paths`, one or several files or whole folders, into `store` as `import_file` does.

    Each file gets a result. One that fails has an `error`, and stops no other. `on_progress` is called with
    how many files are done, and of how many.

    Raises:
        InvalidValue: An argument is of the wrong type.
        StorageError: The store cannot be listed.
    """
    callbacks(on_progress=on_progress or None)
    several = (
        paths if isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike) else [paths]
    )
    given = [_path_text(path) for path in several]
    own = getattr(store, "path", None)
    files = await anyio.to_thread.run_sync(lambda: [each for path in given for each in candidates(path, own)])
    known = await _imported(store)
    results: list[ImportResult] = []
    for file, skipped, error in files:
        if on_progress:
            on_progress(len(results), len(files))
        if skipped or error:
            results.append(ImportResult([], [skipped] if skipped else [], file, error))
            continue
        try:
            results.append(await _import(store, file, known))
        except AgentStateError as failure:
            results.append(ImportResult([], [], file, str(failure)))
    if on_progress:
        on_progress(len(files), len(files))
    return results


def _path_text(path: object) -> str:
    if not isinstance(text := os.fspath(path) if isinstance(path, os.PathLike) else path, str):
        raise InvalidValue(f"a path must be a str or a Path, not {brief(path)}")
    return text


async def _imported(store: SessionStore) -> dict[str, str]:
    """The id that each digest was stored under. A fork inherits the digest, but is not the import."""
    listing = store.list(on_error=lambda error: None) if has_methods(store, "list", "save") else None
    if not inspect.isawaitable(listing):  # A sync store has the methods too.
        raise InvalidValue(f"store must be a SessionStore, not {brief(store)}")
    metas = await listing
    return {
        str(meta.metadata[_DIGEST]): meta.id
        for meta in sorted(metas, key=lambda meta: meta.parent_position is None)
        if _DIGEST in meta.metadata
    }


async def _import(store: SessionStore, file: str, known: dict[str, str]) -> ImportResult:
    source = Path(file)
    is_encrypted = has_methods(store, "capabilities") and (await store.capabilities()).is_encrypted
    reading = await anyio.to_thread.run_sync(read_source, source, is_encrypted)
    seen = Counter[str]()
    ids: dict[str, str] = {}  # What each of the source's own ids became.
    sessions = []
    for found in reading.sessions:
        digest = found.digest[:_DIGEST_LENGTH]
        seen[digest] += 1  # A file may hold the same conversation more than once.
        digest += f"-{seen[digest]}" if seen[digest] > 1 else ""
        messages = [entry for entry in found.entries if isinstance(entry, Message)]
        meta = _meta_for(found, messages, source, digest, ids)
        created = False
        if digest not in known:
            known[digest], created = await _save(store, found, meta, source, digest)
        ids[meta.id] = known[digest]
        sessions.append(ImportedSession(known[digest], found.format, len(messages), created))
    return ImportResult(sessions, reading.skipped, file)


def _meta_for(
    found: Found, messages: list[Message], source: Path, digest: str, ids: dict[str, str]
) -> SessionMeta:
    meta = found.meta or SessionMeta("")
    if found.format == NATIVE:  # It comes back as it was.
        return msgspec.structs.replace(meta, sequence=0)
    origin = {"imported_from": source.name, "imported_format": found.format, _DIGEST: digest}
    return msgspec.structs.replace(
        meta,
        title=meta.title or _title(messages),
        metadata=meta.metadata | origin,
        parent_id=meta.parent_id and ids.get(meta.parent_id, meta.parent_id),
        sequence=0,
    )


async def _save(
    store: SessionStore, found: Found, meta: SessionMeta, source: Path, digest: str
) -> tuple[str, bool]:
    """The session's id, and whether it is new. The source's own id gives way to a session that has it."""
    if found.keep_id and 0 < len(meta.id) <= MAX_ID_LENGTH:
        if await _create(store, meta.id, meta, _as_moved(found.entries)):
            return meta.id, True
        if not has_methods(store, "load"):
            raise InvalidValue(f"store must be a SessionStore, with `load`, not {brief(store)}")
        if found.format == NATIVE and is_memory(meta.id):  # Under another id it would be a conversation.
            return meta.id, await restore(store, meta.id, found.entries)
        stored = await store.load(meta.id, LoadOptions(last_n_entries=1))
        last = open_mark(stored.entries)
        was_marked = last and (last.event, last.position) == ("copied", len(found.entries))
        is_same = stored.meta.created_at == meta.created_at and (
            stored.meta.updated_at == meta.updated_at or was_marked
        )
        if is_same if found.format == NATIVE else stored.meta.metadata.get(_DIGEST) == digest:
            return meta.id, False
    name = re.sub(r"[^\w-]+", "_", (meta.id or source.stem).lower()).strip("_-")[:_NAME_LENGTH] or "import"
    id = f"{name}-{digest}"
    closing = closing_for_copy(found.entries) if found.format == NATIVE else []  # Its original is here.
    return id, await _create(store, id, meta, [*found.entries, *closing])


def _as_moved(entries: list[SessionEntry]) -> list[SessionEntry]:
    """A run that was exported at a pause comes back as it was. Any other was about to go on where it was."""
    last = open_mark(entries)
    return [*entries, copied_mark(last)] if last and last.event not in ("paused", "copied") else entries


async def _create(store: SessionStore, id: str, meta: SessionMeta, entries: list[SessionEntry]) -> bool:
    try:
        # At sequence 0 this creates the session whole or finds it there, also when two imports race.
        await store.save(id, msgspec.structs.replace(meta, id=id), entries)
    except SequenceConflict:
        return False
    return True


def _title(messages: list[Message]) -> str:
    """The start of the first thing that the user said."""
    said = next((message.text for message in messages if message.role == "user" and message.text), "")
    title = " ".join(said.split(maxsplit=_TITLE_LENGTH))
    return title if len(title) <= _TITLE_LENGTH else title[: _TITLE_LENGTH - 1] + "…"
