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
from agentstate.importing.folders import candidates, path_problem
from agentstate.importing.found import COUNT, DIGEST, FILE, FORMAT, KEY, TITLE, Found, Reading, as_title
from agentstate.importing.readers import NATIVE, read_source
from agentstate.importing.updates import Imported, Update
from agentstate.log.base import Capabilities
from agentstate.log.checks import OnProgress, callbacks
from agentstate.maintenance.redact import without_secrets
from agentstate.memory.items import restore
from agentstate.records.base import brief
from agentstate.records.entries import Message, SessionEntry
from agentstate.records.meta import MAX_ID_LENGTH, LoadedSession, LoadOptions, SessionMeta, is_memory
from agentstate.records.runs import closing_for_copy, copied_mark, open_mark
from agentstate.stores import SessionStore

_NAME_LENGTH = 40
_DIGEST_LENGTH = 16
_TITLE_PROMPTS = 10  # A title comes from one of the first.


class ImportedSession(msgspec.Struct, frozen=True):
    """A conversation of an imported file.

    Attributes:
        id: The id of its session.
        format: The name of the format that was detected.
        message_count: How many messages it has.
        created: False if an earlier import had stored it.
        updated: Whether this import added to that earlier session.
    """

    id: str
    format: str
    message_count: int
    created: bool
    updated: bool = False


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


async def import_file(
    store: SessionStore, path: str | os.PathLike[str], *, update: bool = False
) -> ImportResult:
    """Put each conversation of the file at `path` in `store` as a session, and say what was stored or skipped.

    The file is only read, and its format is detected. A conversation is known by its content, so importing
    again adds nothing. One that has grown becomes a new session, or with `update`, is added to the earlier one.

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
    importer = await _importer(store, update)
    return await importer.store(file, await importer.read(file))


async def import_paths(
    store: SessionStore,
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    on_progress: OnProgress | None = None,
    update: bool = False,
) -> list[ImportResult]:
    """Import `paths`, one or several files or whole folders, into `store` as `import_file` does with `update`.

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
    importer, results = await _importer(store, update), dict[int, ImportResult]()
    left, may_wait = [*enumerate(files)], True
    while left:
        for number, (file, skipped, error) in left:
            if on_progress:
                on_progress(len(results), len(files))
            try:
                if skipped or error:
                    results[number] = ImportResult([], [skipped] if skipped else [], file, error)
                # A subagent waits for its parent's file.
                elif not (importer.lacks_parent(reading := await importer.read(file)) and may_wait):
                    results[number] = await importer.store(file, reading)
            except AgentStateError as failure:
                results[number] = ImportResult([], [], file, str(failure))
        waiting = [each for each in left if each[0] not in results]
        left, may_wait = waiting, len(waiting) < len(left)
    if on_progress:
        on_progress(len(files), len(files))
    return [results[number] for number in range(len(files))]


def _path_text(path: object) -> str:
    if not isinstance(text := os.fspath(path) if isinstance(path, os.PathLike) else path, str):
        raise InvalidValue(f"a path must be a str or a Path, not {brief(path)}")
    return text


async def _importer(store: SessionStore, update: bool) -> "_Importer":
    listing = store.list(on_error=lambda error: None) if has_methods(store, "list", "save") else None
    if not inspect.isawaitable(listing):  # A sync store has the methods too.
        raise InvalidValue(f"store must be a SessionStore, not {brief(store)}")
    metas = await listing
    offered = await store.capabilities() if has_methods(store, "capabilities") else Capabilities()
    return _Importer(store, offered, Imported(store, metas, offered.redactor), update)


class _Importer:
    """Stores each conversation once."""

    def __init__(self, store: SessionStore, offered: Capabilities, imported: Imported, update: bool) -> None:
        self._store, self._offered, self._imported, self._update = store, offered, imported, update
        self._done: set[str | None] = set()  # The programs' ids of the conversations so far.

    async def read(self, file: str) -> Reading:
        return await anyio.to_thread.run_sync(read_source, Path(file), self._offered.is_encrypted)

    def lacks_parent(self, reading: Reading) -> bool:
        """Whether a subagent is new or has changed, and its parent's file has yet to come."""
        return any(
            found.parent_key
            and _key(found, found.parent_key) not in self._done
            and found.digest[:_DIGEST_LENGTH] not in self._imported.by_digest
            for found in reading.sessions[:1]
        )

    def _parent(self, found: Found) -> str | None:
        return self._imported.with_key(_key(found, found.parent_key))

    async def store(self, file: str, reading: Reading) -> ImportResult:
        source, seen, result = Path(file), Counter[str](), ImportResult([], [*reading.skipped], file)
        known = self._imported.by_digest
        ids: dict[str, str] = {}  # What each of the source's own ids became.
        # A session that the file still holds as it is has not grown into another.
        taken = {known.get(found.digest[:_DIGEST_LENGTH]) for found in reading.sessions}
        for found in reading.sessions:
            digest = found.digest[:_DIGEST_LENGTH]
            seen[digest] += 1  # A file may hold the same conversation more than once.
            digest += f"-{seen[digest]}" if seen[digest] > 1 else ""
            meta = await self._meta(found, source, digest)
            meta.parent_id = self._parent(found) or (
                meta.parent_id and ids.get(meta.parent_id, meta.parent_id)
            )
            update = Update(LoadedSession(meta, found.entries), known.get(digest))
            if self._update and found.format != NATIVE:
                update = await self._imported.update(update.found, _key(found, found.parent_key), taken)
                earlier = self._imported.with_key(_key(found, found.key))
                if update.id is None and earlier and earlier not in taken:
                    result.skipped.append(
                        f"{earlier} is not updated, since its last turns are not the file's"
                    )
            id, created = update.id, False
            if id is None:
                found = found._replace(entries=update.found.entries)
                id, created = await _save(self._store, found, update.found.meta, source, digest)
                self._imported.add(id, update.found.meta)
            known[digest] = ids[meta.id] = id
            taken.add(id)
            self._done.add(_key(found, found.key))
            count = sum(isinstance(entry, Message) for entry in found.entries)
            result.sessions.append(ImportedSession(id, found.format, count, created, update.has_changed))
        return result

    async def _meta(self, found: Found, source: Path, digest: str) -> SessionMeta:
        meta = found.meta or SessionMeta("")
        if found.format == NATIVE:  # It comes back as it was.
            return msgspec.structs.replace(meta, sequence=0)
        prompts = [each for each in found.entries if isinstance(each, Message) and each.role == "user"]
        title = meta.title or as_title(next(filter(None, (each.text for each in prompts)), ""))
        origin = {
            FILE: source.name,
            FORMAT: found.format,
            TITLE: title,
            DIGEST: digest,
            COUNT: len(found.entries),
        }
        origin |= {KEY: _key(found, found.key)} if found.key else {}
        meta = msgspec.structs.replace(meta, title=title, metadata=meta.metadata | origin, sequence=0)
        if redactor := self._offered.redactor:  # By itself, it would miss a secret that the title cuts short.
            start = LoadedSession(meta, [Message.user(each.text) for each in prompts[:_TITLE_PROMPTS]])
            meta, _ = await anyio.to_thread.run_sync(without_secrets, start, redactor)
        return meta


def _key(found: Found, key: str | None) -> str | None:
    return key and f"{found.format}:{key}"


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
        if is_same if found.format == NATIVE else stored.meta.metadata.get(DIGEST) == digest:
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
