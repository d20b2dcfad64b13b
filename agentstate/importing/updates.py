"""Finds the session that an earlier import made of a conversation, and brings it up to date."""

from collections import defaultdict
from collections.abc import Container
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import anyio.to_thread
import msgspec

from agentstate.errors import SequenceConflict, SessionNotFound
from agentstate.importing.found import COUNT, DIGEST, FILE, KEY, TITLE
from agentstate.importing.matching import said
from agentstate.importing.merging import gained
from agentstate.importing.redactions import secrets_of, without
from agentstate.log import views
from agentstate.log.redactor import REDACTED, Redactor
from agentstate.records.entries import Message, SessionEntry
from agentstate.records.json_text import dumps
from agentstate.records.meta import LoadedSession, SessionMeta
from agentstate.records.runs import closing_for_copy, open_mark
from agentstate.stores import SessionStore

_TITLE_START = 40


class Update(NamedTuple):
    """A conversation without its earlier sessions' secrets, the session that holds it, and whether that has changed."""

    found: LoadedSession
    id: str | None = None
    has_changed: bool = False


class Imported:
    """The sessions of earlier imports, by their digests and by their names.

    A conversation's name outlasts its growth. It is its program's own id for it, or else its file and title.
    """

    def __init__(self, store: SessionStore, metas: list[SessionMeta], redactor: Redactor | None) -> None:
        self.by_digest: dict[str, str] = {}
        self._store, self._redactor = store, redactor
        self._named: dict[object, list[str]] = defaultdict(list)  # The longest last.
        self._titles = {meta.id: meta.metadata.get(TITLE) for meta in metas}
        self._starts: dict[str, list[int]] = {}
        self._secrets: dict[object, set[str]] = {}  # What was redacted, by the program's id.
        # A fork inherits the metadata, but is not the import.
        for meta in sorted(metas, key=lambda meta: (meta.parent_position is None, meta.entry_count)):
            if DIGEST in meta.metadata:
                self.by_digest[str(meta.metadata[DIGEST])] = meta.id
                if meta.parent_position is None:
                    self.add(meta.id, meta)

    def add(self, id: str, meta: SessionMeta) -> None:
        """Know a session by its name. A title that was redacted is known by its start."""
        start, mark, _ = (title := str(meta.metadata.get(TITLE, meta.title))).partition(REDACTED)
        name = str(meta.metadata.get(FILE)), start[:_TITLE_START] + mark if mark else title
        self._named[str(key) if (key := meta.metadata.get(KEY)) else name].append(id)

    def with_key(self, key: str | None) -> str | None:
        """The session of the conversation that its program gives this id."""
        return next(reversed(self._named.get(key, [])), None)

    async def update(
        self, found: LoadedSession, parent_key: str | None, taken: Container[str | None]
    ) -> Update:
        """Add a conversation to the session that it has grown from, if that is not `taken` by another.

        It loses the secrets that an update of its parent has found.
        """
        if inherited := self._secrets.get(parent_key):
            found = await self._without(inherited, found)
        if same := self.by_digest.get(found.meta.metadata[DIGEST]):
            if self._titles.get(same) in (None, found.meta.title):
                return Update(found, same)
            return (await self._add_to(same, found))._replace(id=same)
        for id in await self._candidates(found, taken):
            if (update := await self._add_to(id, found)).id:
                return update
            found = update.found
        return Update(found)

    async def _candidates(self, found: LoadedSession, taken: Container[str | None]) -> list[str]:
        """The likeliest first. Many files may have one name and title, so each one's start is read only once."""
        file, title = found.meta.metadata[FILE], found.meta.title
        starts = (title[:size] + REDACTED for size in range(min(len(title), _TITLE_START) + 1))
        names = [(file, each) for each in dict.fromkeys([title, *starts])]  # 0.1.0 kept no program's id.
        ids = [id for id in reversed(self._named.get(found.meta.metadata.get(KEY), [])) if id not in taken]
        named = [id for name in names for id in reversed(self._named.get(name, [])) if id not in taken]
        ours = await views.off_loop(len(found.entries), partial(_start, found.entries)) if named else []
        for id in named:
            if id not in self._starts:
                meta, entries = await views.load_or_empty(self._store, id)
                self._starts[id] = await views.off_loop(
                    len(entries), partial(_start, entries[: _count(meta) or 1])
                )
            if (theirs := self._starts[id])[: len(ours)] == ours[: len(theirs)]:
                ids.append(id)
        return ids

    async def _without(self, secrets: set[str], found: LoadedSession) -> LoadedSession:
        if key := found.meta.metadata.get(KEY):
            self._secrets.setdefault(key, set()).update(secrets)
        return await anyio.to_thread.run_sync(without, secrets, found)

    async def _add_to(self, id: str, found: LoadedSession) -> Update:
        if self._redactor:
            found = found._replace(
                entries=await anyio.to_thread.run_sync(self._redactor._apply, found.entries)
            )
        while True:
            try:
                return await self._try(await self._store.load(id), found)
            except SequenceConflict:
                continue  # Another import was first.
            except SessionNotFound:
                return Update(found)

    async def _try(self, stored: LoadedSession, found: LoadedSession) -> Update:
        meta, size = stored.meta, len(stored.entries) + len(found.entries)
        has_key = KEY in meta.metadata
        if secrets := await views.off_loop(size, partial(secrets_of, stored, found, is_known=has_key)):
            found = await self._without(secrets, found)
        added = await views.off_loop(
            size, partial(gained, stored.entries, found.entries, _count(meta), may_rewind=has_key)
        )
        if isinstance(added, str):
            return Update(found, meta.id if added == "older" else None)
        if open_mark(found.entries):  # Another pause takes a session of its own, and ends the one before.
            if found.meta.metadata[DIGEST] != meta.metadata[DIGEST] and (
                end := closing_for_copy(stored.entries)
            ):
                await self._store.append(meta.id, end, meta.sequence)
            return Update(found)
        count = (await self._store.append(meta.id, added, meta.sequence) if added else meta).entry_count
        origin = {key: found.meta.metadata[key] for key in (TITLE, DIGEST, KEY) if key in found.meta.metadata}
        title = found.meta.title if meta.title == meta.metadata.get(TITLE) else meta.title
        if added or not origin.items() <= meta.metadata.items():
            changed = title if title != meta.title else msgspec.UNSET
            await self._store.update(meta.id, title=changed, metadata=origin | {COUNT: count})
        return Update(found, meta.id, bool(added) or title != meta.title)


def _count(meta: SessionMeta) -> int:
    """How many of a session's first entries are known to come from its file."""
    return count if isinstance(count := meta.metadata.get(COUNT), int) else 0


def _start(entries: list[SessionEntry]) -> list[int]:
    """A number for each message, up to the first that was redacted."""
    texts = (dumps(said(entry)) for entry in entries if isinstance(entry, Message))
    return [*map(hash, takewhile(lambda text: REDACTED.encode() not in text, texts))]
