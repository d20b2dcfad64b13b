"""From files to sessions: finds the reader of each file, and stores what it holds once."""

import inspect
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import anyio.to_thread
import msgspec

from agentstate.errors import AgentStateError, InvalidValue, SequenceConflict, SessionNotFound
from agentstate.formats._fields import has_methods
from agentstate.importing.files import candidates, path_problem
from agentstate.importing.found import Found, Reading, as_title
from agentstate.importing.readers import NATIVE, read_source
from agentstate.importing.redactions import redacted_like, redacted_title
from agentstate.importing.updates import gained
from agentstate.log import views
from agentstate.log.base import Capabilities
from agentstate.log.checks import OnProgress, callbacks
from agentstate.log.redactor import REDACTED
from agentstate.memory.items import restore
from agentstate.records.base import brief
from agentstate.records.entries import Message, SessionEntry
from agentstate.records.meta import MAX_ID_LENGTH, LoadedSession, LoadOptions, SessionMeta, is_memory
from agentstate.records.runs import closing_for_copy, copied_mark, open_mark
from agentstate.stores import SessionStore

_NAME_LENGTH = 40
_DIGEST_LENGTH = 16
_FILE, _TITLE, _DIGEST, _KEY, _COUNT = (
    f"imported_{name}" for name in ("from", "title", "digest", "key", "entries")
)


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
    importer = _Importer(store, await _listing(store), update)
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
    importer, results = _Importer(store, await _listing(store), update), dict[int, ImportResult]()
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


async def _listing(store: SessionStore) -> list[SessionMeta]:
    listing = store.list(on_error=lambda error: None) if has_methods(store, "list", "save") else None
    if not inspect.isawaitable(listing):  # A sync store has the methods too.
        raise InvalidValue(f"store must be a SessionStore, not {brief(store)}")
    return await listing


class _Importer:
    """Stores conversations, knowing those that are there already by their digests and by their names.

    A conversation's name outlasts its growth. It is its program's own id for it, or else its file and title.
    """

    def __init__(self, store: SessionStore, metas: list[SessionMeta], update: bool) -> None:
        self._store, self._update = store, update
        self._ids: dict[str, str] = {}
        self._named: dict[object, list[str]] = defaultdict(list)  # The longest last.
        # A fork inherits the metadata, but is not the import.
        for meta in sorted(metas, key=lambda meta: (meta.parent_position is None, meta.entry_count)):
            if _DIGEST in meta.metadata:
                self._ids[str(meta.metadata[_DIGEST])] = meta.id
                self._named[_name(meta)] += [meta.id] if meta.parent_position is None else []

    async def _offered(self) -> Capabilities:
        return (
            await self._store.capabilities() if has_methods(self._store, "capabilities") else Capabilities()
        )

    async def read(self, file: str) -> Reading:
        return await anyio.to_thread.run_sync(read_source, Path(file), (await self._offered()).is_encrypted)

    def lacks_parent(self, reading: Reading) -> bool:
        return any(found.parent_key and not self._parent(found) for found in reading.sessions[:1])

    def _parent(self, found: Found) -> str | None:
        return next(reversed(self._named.get(_key(found, found.parent_key), [])), None)

    async def store(self, file: str, reading: Reading) -> ImportResult:
        source, seen, result = Path(file), Counter[str](), ImportResult([], [*reading.skipped], file)
        ids: dict[str, str] = {}  # What each of the source's own ids became.
        # A session that the file still holds as it is has not grown into another.
        taken = {self._ids.get(found.digest[:_DIGEST_LENGTH]) for found in reading.sessions}
        redactor = (await self._offered()).redactor
        for found in reading.sessions:
            digest = found.digest[:_DIGEST_LENGTH]
            seen[digest] += 1  # A file may hold the same conversation more than once.
            digest += f"-{seen[digest]}" if seen[digest] > 1 else ""
            meta = _meta_for(found, source, digest)
            if redactor and found.format != NATIVE:
                meta = await anyio.to_thread.run_sync(redacted_title, meta, found.entries, redactor)
            meta.parent_id = self._parent(found) or (
                meta.parent_id and ids.get(meta.parent_id, meta.parent_id)
            )
            id, created, updated = self._ids.get(digest), False, False
            if id is None and self._update and found.format != NATIVE:
                earlier = [each for each in self._earlier(meta) if each not in taken]
                for each in earlier:
                    (meta, entries), added = await self._add_to(each, LoadedSession(meta, found.entries))
                    found = found._replace(entries=entries)
                    if added is not None:
                        id, updated = each, added
                        break
                if id is None and earlier and found.key:
                    result.skipped.append(
                        f"{earlier[0]} is not updated, since its last turns are not the file's"
                    )
            if id is None:
                id, created = await _save(self._store, found, meta, source, digest)
                self._named[_name(meta)].append(id)
            self._ids[digest] = ids[meta.id] = id
            taken.add(id)
            count = sum(isinstance(entry, Message) for entry in found.entries)
            result.sessions.append(ImportedSession(id, found.format, count, created, updated))
        return result

    def _earlier(self, meta: SessionMeta) -> list[str]:
        """The sessions that a conversation may have grown from, the likeliest first."""
        file = meta.metadata[_FILE]
        names = [_name(meta), (file, meta.title)]  # 0.1.0 kept no program's id.
        names += [
            (file, meta.title[:size] + REDACTED) for size in range(min(len(meta.title), _NAME_LENGTH) + 1)
        ]
        return [id for name in dict.fromkeys(names) for id in reversed(self._named.get(name, []))]

    async def _add_to(self, id: str, found: LoadedSession) -> tuple[LoadedSession, bool | None]:
        """A conversation without what a session has had redacted, and whether that session has gained from it.

        That is None if the conversation is no state of the session's.
        """
        if own := (await self._offered()).redactor:
            found = LoadedSession(found.meta, await anyio.to_thread.run_sync(own._apply, found.entries))
        while True:
            try:
                stored = await self._store.load(id)
                before, size = stored.meta.metadata, len(stored.entries) + len(found.entries)
                found = await views.off_loop(size, partial(redacted_like, stored, found))
                imported = count if isinstance(count := before.get(_COUNT), int) else 0
                added = await views.off_loop(size, partial(gained, stored.entries, found.entries, imported))
                if added:
                    after = await self._store.append(id, added, stored.meta.sequence)
                    origin = {key: found.meta.metadata.get(key) for key in (_TITLE, _DIGEST)}
                    if key := found.meta.metadata.get(_KEY):
                        origin |= {_KEY: key, _COUNT: after.entry_count}
                    was_renamed = after.title != before.get(_TITLE)
                    await self._store.update(
                        id, title=msgspec.UNSET if was_renamed else found.meta.title, metadata=origin
                    )
            except SequenceConflict:
                continue  # Another import was first.
            except SessionNotFound:
                return found, None
            return found, None if added is None else bool(added)


def _key(found: Found, key: str | None) -> str | None:
    return key and f"{found.format}:{key}"


def _name(meta: SessionMeta) -> object:
    """A title that was redacted is known by its start."""
    start, mark, _ = (title := str(meta.metadata.get(_TITLE, meta.title))).partition(REDACTED)
    key = meta.metadata.get(_KEY)
    return (
        str(key) if key else (str(meta.metadata.get(_FILE)), start[:_NAME_LENGTH] + mark if mark else title)
    )


def _meta_for(found: Found, source: Path, digest: str) -> SessionMeta:
    meta = found.meta or SessionMeta("")
    if found.format == NATIVE:  # It comes back as it was.
        return msgspec.structs.replace(meta, sequence=0)
    origin: dict[str, object] = {_FILE: source.name, "imported_format": found.format, _DIGEST: digest}
    origin |= {_KEY: _key(found, found.key), _COUNT: len(found.entries)} if found.key else {}
    said = (each.text for each in found.entries if isinstance(each, Message) and each.role == "user")
    title = meta.title or as_title(next(filter(None, said), ""))
    return msgspec.structs.replace(
        meta, title=title, metadata=meta.metadata | origin | {_TITLE: title}, sequence=0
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
