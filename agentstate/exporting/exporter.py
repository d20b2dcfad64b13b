"""Exports a session as text, a piece at a time, or as private files that appear whole or not at all."""

import functools
import inspect
import json
import os
import secrets
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from anyio.to_thread import run_sync
from msgspec import UNSET, UnsetType

from agentstate._io import disk
from agentstate.backends.jsonl.layout import file_stem
from agentstate.context.langgraph import load_conversation
from agentstate.context.source import live_messages
from agentstate.errors import AgentStateError, InvalidValue, SessionNotFound
from agentstate.exporting import html, markdown
from agentstate.exporting.call_ids import CallIds
from agentstate.exporting.digests import Digests
from agentstate.formats import native, starweaver, swink
from agentstate.formats._fields import has_methods
from agentstate.formats.registry import FORMATS
from agentstate.log import checks, views
from agentstate.log.checks import OnError, OnProgress
from agentstate.maintenance.erase import sessions_of
from agentstate.records import json_text
from agentstate.records.base import brief
from agentstate.records.checkpoints import ResumableExportOptions
from agentstate.records.entries import Label, Message, Rewind, SessionEntry, State
from agentstate.records.meta import LoadedSession, LoadOptions, SessionMeta
from agentstate.session import Session
from agentstate.stores import SessionStore

_INDEX = "index.html"
_WRITE_CHARACTERS = 1024 * 1024


async def _existing_meta(session: Session) -> SessionMeta:
    """The metadata of a session that must be there."""
    asked = session.meta() if has_methods(session, "meta", "iterate") else None
    if not inspect.isawaitable(asked):  # A sync session has the methods too.
        raise InvalidValue(f"session must be a Session, not {brief(session)}")
    if not (meta := await asked).sequence and not meta.entry_count:
        raise SessionNotFound(session.id)
    return meta


async def _entries(session: Session, meta: SessionMeta) -> AsyncIterator[SessionEntry]:
    async for entry in session.iterate(LoadOptions(before_position=meta.entry_count)):
        yield entry
    views.check_same_log(meta, await session.meta())


async def _live(session: Session, meta: SessionMeta) -> AsyncIterator[SessionEntry]:
    """The entries that no rewind has cut off. Of a LangGraph thread's messages, its conversation, in order."""
    thread = await load_conversation(session._log, meta)
    said = await live_messages(session._log, meta, 0, meta.entry_count) if thread.order else []
    arranged = iter(thread.arranged(said))
    rewinds = await session.entries(LoadOptions(entry_types=[Rewind], before_position=meta.entry_count))
    spans = views.live_spans(rewinds, meta.entry_count)
    async for entry in _entries(session, meta):
        while spans and views.position_of(entry) >= spans[0].stop:
            del spans[0]
        if spans and entry.position in spans[0] and not thread.leaves_out(entry.position):
            yield next(arranged, entry) if isinstance(entry, Message) else entry


async def _native(session: Session, meta: SessionMeta) -> AsyncIterator[str]:
    yield native.header_line(meta)
    async for entry in _entries(session, meta):
        yield native.entry_line(entry)


async def _message_list(format: str, session: Session, meta: SessionMeta) -> AsyncIterator[str]:
    yield "["
    separator = "\n"
    async for message in _tied_messages(format, session, meta):
        for item in FORMATS[format].encode([message]):
            yield separator + json_text.dumps(item).decode()
            separator = ",\n"
    yield "\n]\n"


async def _tied_messages(format: str, session: Session, meta: SessionMeta) -> AsyncIterator[Message]:
    ids = CallIds(format)
    async for entry in _live(session, meta):
        if entry.entry_type == "message":
            for message in views.readable(LoadedSession(meta, [entry]), Message):
                for ready in ids.add(message):
                    yield ready
    for ready in ids.flush():
        yield ready


async def _swink(session: Session, meta: SessionMeta) -> AsyncIterator[str]:
    yield _portable(swink.encode_header(meta))
    states: dict[str, State] = {}  # Swink reads the first state in a file, so only the latest goes in.
    places: list[int] = []  # The position behind each message record, since Swink's labels count those.
    async for entry in _live(session, meta):
        if isinstance(entry, State):
            states[entry.key] = entry
            continue
        target = entry.target if isinstance(entry, Label) else None
        index = len(places) if target is None else bisect_left(places, target)
        records = swink.encode_entry(entry, message_index=index)
        places += [
            views.position_of(entry)
            for each in records
            if "role" in each or each.get("entry_type") == "message"
        ]
        yield "".join(map(_portable, records))
    for state in states.values():
        yield "".join(map(_portable, swink.encode_entry(state)))


async def _starweaver(session: Session, meta: SessionMeta) -> AsyncIterator[str]:
    yield _portable(starweaver.encode_state(await session.export_state(ResumableExportOptions.full())))


def _portable(value: object) -> str:
    """A line of JSON without lone surrogates, which Rust's strings cannot hold."""
    return json_text.well_formed(json.dumps(value, ensure_ascii=False, separators=(",", ":"))) + "\n"


class _Writer(NamedTuple):
    suffix: str
    write: Callable[[Session, SessionMeta], AsyncIterator[str]]


def _writers() -> dict[str, _Writer]:
    """Each registered message format, between those that hold more than messages."""
    lists = {name: _Writer(".json", functools.partial(_message_list, name)) for name in FORMATS}
    return {
        "agentstate": _Writer(".jsonl", _native),
        **lists,
        "swink": _Writer(".jsonl", _swink),
        "starweaver": _Writer(".json", _starweaver),
        "markdown": _Writer(".md", lambda session, _: markdown.session_page(session)),
        "html": _Writer(".html", lambda session, _: html.session_page(session)),
    }


def _writer(format: str) -> _Writer:
    writers = _writers()
    if not isinstance(format, str) or format not in writers:
        raise InvalidValue(f"the formats are {', '.join(writers)}; there is no {brief(format)}")
    return writers[format]


if TYPE_CHECKING:
    ExportFormat: TypeAlias = str
else:  # The command line takes its choices from this.
    ExportFormat = Literal[tuple(_writers())]


async def export_text(session: Session, format: ExportFormat = "agentstate") -> AsyncIterator[str]:
    """Yield the export of `session`, a piece at a time, as it is when the first piece is asked for.

    `format` is a name in `ExportFormat`. The default loses nothing. Only Starweaver's needs it all in memory.

    Raises:
        InvalidValue: The format is unknown, or `session` is not a `Session`.
        SessionNotFound: The session does not exist.
        SequenceConflict: The session was rewritten during the export.
        CorruptSession: The session is damaged.
    """
    write = _writer(format).write
    async for piece in write(session, await _existing_meta(session)):
        yield piece


async def export_file(
    session: Session,
    path: str | os.PathLike[str],
    format: ExportFormat = "agentstate",
    *,
    overwrite: bool = False,
) -> Path:
    """Write `session` in `format`, as `export_text` does, to a private file at `path`, and return that path.

    The file appears whole or not at all. Its folder must exist, and must not be a store.

    Raises:
        InvalidValue: An argument is refused, or the file is there and `overwrite` does not allow replacing it.
        StorageError: The file cannot be written.
        AgentStateError: Whatever `export_text` raises.
    """
    return await _write(_path(path), export_text(session, format), overwrite)


async def export_folder(
    store: SessionStore,
    path: str | os.PathLike[str],
    format: ExportFormat = "agentstate",
    *,
    session_ids: Collection[str] | None = None,
    owner: str | UnsetType = UNSET,
    overwrite: bool = False,
    on_progress: OnProgress | None = None,
    on_error: OnError | None = None,
) -> list[Path]:
    """Write a file for each session, and for HTML an `index.html`, and return their paths.

    Args:
        store: The store to export from.
        path: The folder, which is created if need be.
        format: One of the names in `ExportFormat`. The default loses nothing.
        session_ids: The sessions to export. By default, all of them, and the memories if the format can hold them.
        owner: Only the sessions that `store.erase` would remove for this owner. None is refused.
        overwrite: Replace files that are there.
        on_progress: Called with how many sessions are done, and of how many.
        on_error: Called with the error of each session that is left out. By default, it is logged.

    Raises:
        InvalidValue: An argument is refused, or `index.html` is there and `overwrite` is false.
        StorageError: The store cannot be listed, or the folder or its index cannot be written.
    """
    folder, suffix = _path(path), _writer(format).suffix
    needed = ("session", "list") if session_ids is None else ("session",)
    is_sync = has_methods(store, "__enter__") and not has_methods(store, "__aenter__")
    if is_sync or not has_methods(store, *needed):
        raise InvalidValue(f"store must be a SessionStore, not {brief(store)}")
    checks.callbacks(on_progress=on_progress or None, on_error=on_error)
    checks.check_session_ids(session_ids)
    if owner is not UNSET:
        owned = [meta.id for meta in await sessions_of(store, owner, on_error)]
        session_ids = [id for id in reversed(owned) if session_ids is None or id in session_ids]
    ids = await all_ids(store, format, on_error) if session_ids is None else session_ids
    with disk.translating("create", folder):
        await run_sync(disk.make_folder, os.path.abspath(folder))
    pages: list[tuple[SessionMeta, str]] = []
    digests, links = Digests(), await _links(store, ids if format == "html" else ())
    for done, id in enumerate(ids, 1):
        session, name = store.session(id), _file_name(id, suffix)
        text = (
            html.session_page(session, index=_INDEX, digests=digests, links=links)
            if format == "html"
            else export_text(session, format)
        )
        try:
            meta = await _existing_meta(session)
            await _write(folder / name, text, overwrite)
            pages.append((meta, name))
        except AgentStateError as error:
            checks.report([error], on_error)
        if on_progress:
            on_progress(done, len(ids))
    written = [folder / name for _, name in pages]
    if format == "html":
        written.append(await _write(folder / _INDEX, _once(html.index_page(pages, digests)), overwrite))
    return written


def _file_name(id: str, suffix: str) -> str:
    name = file_stem(id) + suffix
    return name if name != _INDEX else "index~.html"


async def _links(store: SessionStore, ids: Collection[str]) -> html.Links:
    pages = []
    for id in ids:
        with suppress(AgentStateError):  # It is reported when its page's turn comes.
            pages.append((await _existing_meta(store.session(id)), _file_name(id, ".html")))
    return html.Links(pages)


async def all_ids(store: SessionStore, format: str, on_error: OnError | None) -> list[str]:
    """What an export of a whole store holds. Other systems' formats have no place for a memory."""
    has_memories = format in ("agentstate", "markdown", "html") and isinstance(store, SessionStore)
    listing = views.list_all(store, on_error) if has_memories else store.list(on_error=on_error)
    return [meta.id for meta in await listing]


def _path(path: object) -> Path:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    with suppress(UnicodeEncodeError):
        if isinstance(text, str) and b"\0" not in os.fsencode(text):
            return Path(text)
    raise InvalidValue(f"path must be the path of a file or folder, not {brief(path)}")


async def _once(text: str) -> AsyncIterator[str]:
    yield text


async def _write(path: Path, text: AsyncIterator[str], overwrite: bool) -> Path:
    if os.path.lexists(path.parent / ".agentstate"):
        raise InvalidValue(f"{path.parent} is a store, so nothing is exported into it")
    if os.path.lexists(path) and not (overwrite and path.is_file()):
        raise InvalidValue(
            f"{path} is there already, and was kept" + "; overwrite replaces it" * path.is_file()
        )
    temporary = str(path.parent / f".{secrets.token_hex(8)}.tmp")
    with disk.translating("write", path):
        fd = disk.open_file(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            with open(fd, "wb") as file:
                async for block in _blocks(text):
                    await run_sync(file.write, block.encode())
                file.flush()
                await run_sync(disk.sync, fd)
            disk.rename(temporary, os.path.realpath(path))
        except BaseException:
            with suppress(OSError):
                disk.remove(temporary)
            raise
    return path


async def _blocks(text: AsyncIterator[str]) -> AsyncIterator[str]:
    waiting: list[str] = []
    size = 0
    async for piece in text:
        waiting.append(piece)
        if (size := size + len(piece)) >= _WRITE_CHARACTERS:
            yield "".join(waiting)
            waiting, size = [], 0
    yield "".join(waiting)
