"""Indexes that keep files: one thread, the lock, recovery, and the fall back to memory.

whoosh unpickles what it reads, so each index has a signed manifest, and its files are opened only if this user
wrote them, in this very place. An engine's library is loaded by the first search that needs it.
"""

import contextlib
import hmac
import importlib.util
import os
import re
import secrets
import shutil
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import ClassVar, TypeAlias, TypeVar

import anyio.to_thread
import msgspec
import xxhash

from agentstate._io import disk, forking
from agentstate._io.locks import FileLock
from agentstate._io.threads import Workers
from agentstate.errors import AgentStateError, InvalidValue, Unsupported, install_hint
from agentstate.log.checks import path_text
from agentstate.search import words
from agentstate.search.index import (
    Batch,
    EpochEnded,
    Filters,
    Found,
    IndexLost,
    Progress,
    SearchIndex,
    Turn,
    Update,
)
from agentstate.search.words import Query

T = TypeVar("T")

MANIFEST = "manifest"
_EPOCH = "search.epoch"
"""A random token. A search makes it before it reads sessions, an erasure removes it, and an update that finds
another under the lock is refused. So a search cannot write back words that were erased after it had read them."""

_LAYOUTS = {"whoosh": 1, "tantivy": 2}
"""Raise an engine's number with any change to what its files hold."""

_Stamp: TypeAlias = tuple[int, int, int]
_INDEX_NAME = re.compile(r"(whoosh|tantivy)-[\w.+]+-words\d+-layout\d+")
_LOCK_SECONDS = 120.0
_SIGNATURE_BYTES = _SECRET_BYTES = 32
_LARGEST_MANIFEST = 64 * 1024 * 1024
_PLAIN_READ = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Manifest(msgspec.Struct, frozen=True, array_like=True):
    """Each file's stamp and checksum, and what the engine needs to open them."""

    identity: str
    files: dict[str, tuple[_Stamp, int]]
    state: bytes


class IndexFolder:
    """The subfolder `name` of `root`, for the store whose own folder for indexes is `store`."""

    def __init__(self, root: str, name: str, store: str | None) -> None:
        self.root, self.name, self.path = root, name, os.path.join(root, name)
        self._purpose = os.fsencode(f"{name}\0{store and os.path.realpath(store)}\0")
        self._checked: dict[str, tuple[_Stamp, int]] = {}

    def signed(self) -> bytes | None:
        """The manifest as it is stored, unchecked. None if there is no index at all."""
        try:
            fd = disk.open_file(os.path.join(self.path, MANIFEST), _PLAIN_READ)
            try:
                return os.read(fd, min(os.fstat(fd).st_size, _LARGEST_MANIFEST))
            finally:
                os.close(fd)
        except OSError:
            return b"" if os.path.lexists(self.path) else None

    def is_untouched(self) -> bool:
        """Whether the files that were last checked or sealed still look the same."""
        try:
            return all(self._stamp(name) == stamp for name, (stamp, _) in self._checked.items())
        except OSError:
            return False

    def check(self, signed: bytes) -> Manifest | None:
        """The manifest, if it is ours and true of the files. Any other file is removed. Needs the lock."""
        signature, body = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        if os.path.islink(self.path) or not hmac.compare_digest(signature, self._sign(body)):
            return None
        manifest = msgspec.msgpack.decode(body, type=Manifest)
        try:
            for name, file in manifest.files.items():
                if self._stamp(name) != file[0]:
                    return None
                if self._checked.get(name) != file and self._checksum(name) != file[1]:
                    return None
        except OSError:
            return None
        self._keep_only(manifest)
        return manifest

    def seal(self, identity: str, names: Collection[str], state: bytes) -> bytes:
        """Make some files the index, and return the signed manifest. Needs the lock."""
        manifest = Manifest(identity, {name: self._describe(name) for name in names}, state)
        body = msgspec.msgpack.encode(manifest)
        signed = self._sign(body) + body
        path = os.path.join(self.path, MANIFEST)
        disk.replace_file(path, [signed], f"{path}.{secrets.token_hex(8)}", durable=False)
        self._keep_only(manifest)
        return signed

    def empty(self) -> None:
        """Remove the index. Needs the lock."""
        self._checked = {}
        _remove(self.path)

    def remove_outdated(self) -> None:
        """Remove the indexes of the engine's other versions. Needs the lock."""
        for name, engine in _indexes(self.root):
            if name != self.name and self.name.startswith(engine):
                _remove(os.path.join(self.root, name))

    def _keep_only(self, manifest: Manifest) -> None:
        self._checked = manifest.files
        self.remove_strays()

    def remove_strays(self) -> None:
        """Remove what a change that was cut short has left beside the index. Needs the lock."""
        for name in set(os.listdir(self.path)) - {MANIFEST, *self._checked}:
            _remove(os.path.join(self.path, name))

    def _describe(self, name: str) -> tuple[_Stamp, int]:
        known = self._checked.get(name)
        if known and known[0] == self._stamp(name):
            return known
        os.chmod(os.path.join(self.path, name), 0o600)
        return self._stamp(name), self._checksum(name)

    def _stamp(self, name: str) -> _Stamp:
        status = os.lstat(f"{self.path}{os.sep}{name}")
        return status.st_ino, status.st_size, status.st_ctime_ns

    def _checksum(self, name: str) -> int:
        checksum = xxhash.xxh3_64()
        with open(os.path.join(self.path, name), "rb", buffering=0) as file:
            while block := file.read(256 * 1024):
                checksum.update(block)
        return checksum.intdigest()

    def _sign(self, body: bytes) -> bytes:
        return hmac.digest(_secret(), self._purpose + body, "sha256")


@contextlib.contextmanager
def locked(root: str) -> Iterator[None]:
    """Keep others from changing the indexes in a folder, which is created if need be."""
    if not os.path.isdir(root):
        disk.make_folder(root)
    path = os.path.join(root, "search.lock")
    if os.path.islink(path):
        disk.remove(path)
    with contextlib.closing(FileLock(path)) as lock:
        lock.acquire(_LOCK_SECONDS, f"the search index in {root}")
        yield


def _read_epoch(root: str) -> bytes:
    with contextlib.suppress(OSError):
        fd = disk.open_file(os.path.join(root, _EPOCH), _PLAIN_READ)
        try:
            return os.read(fd, 64)
        finally:
            os.close(fd)
    return b""


def _end_epoch(root: str | None) -> None:
    """Call it before looking for what to erase: any update is then either there to be found, or refused."""
    if root and not os.path.islink(root) and os.path.lexists(path := os.path.join(root, _EPOCH)):
        with disk.translating("erase the search index in", root), locked(root):
            _remove(path)


def erase_indexes(folder: str | None, chosen: Callable[[str], bool]) -> None:
    """Remove the indexes in a folder whose engine's name is `chosen`. Blocks, and loads no engine."""
    if folder is None or os.path.islink(folder) or not os.path.isdir(folder):
        return
    with disk.translating("erase the search index in", folder):
        if any(chosen(engine) for _, engine in _indexes(folder)):
            with locked(folder):
                for name, engine in _indexes(folder):
                    if chosen(engine):
                        _remove(os.path.join(folder, name))


def _indexes(root: str) -> list[tuple[str, str]]:
    """Each index's name and engine. Whatever else the folder holds is not ours to remove."""
    return [(name, found[1]) for name in os.listdir(root) if (found := _INDEX_NAME.fullmatch(name))]


def _remove(path: str) -> None:
    """Remove a file or a tree. A link goes, and what it points to stays."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def _secret() -> bytes:
    """The user's key. It is kept outside every store, so that no store can bring its own."""
    import platformdirs

    folder = platformdirs.user_state_dir("agentstate", appauthor=False)
    path = os.path.join(folder, "search.key")

    def read() -> bytes | None:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            return secret if len(secret := file.read()) == _SECRET_BYTES else None
        return None

    if secret := read():
        return secret
    disk.make_folder(folder)
    with contextlib.closing(FileLock(f"{path}.lock")) as lock:
        lock.acquire(_LOCK_SECONDS, path)
        if not (secret := read()):
            secret = secrets.token_bytes(_SECRET_BYTES)
            disk.replace_file(path, [secret], f"{path}.new")
        return secret


class Engine(ABC):
    """The blocking half of a `SearchIndex`, for one thread. It starts empty, and touches no file until told to."""

    @abstractmethod
    def load(self, state: bytes) -> None:
        """Open the files, which have been checked, as of some `snapshot`."""

    @abstractmethod
    def snapshot(self) -> tuple[Collection[str], bytes]:
        """The names of the files in use, and the state for `load`."""

    @abstractmethod
    def progress(self, keys: Collection[str] | None) -> dict[str, Progress]: ...

    @abstractmethod
    def write(self, updates: Sequence[Update]) -> None:
        """Apply updates, whatever their `before`."""

    @abstractmethod
    def find(self, query: Query, filters: Filters, limit: int) -> Found: ...

    @abstractmethod
    def locate(self, turns: Collection[Turn], filters: Filters) -> dict[Turn, int]: ...

    @abstractmethod
    def holds(self, keys: Collection[str]) -> bool:
        """Whether anything of some sessions may be in the files in use, even if marked as deleted."""

    def erase(self, keys: Collection[str]) -> bool:
        """Leave nothing of some sessions in the files in use, or return False to have the index emptied."""
        return False


class FileIndex(SearchIndex):
    """An index in the store's folder or in `path`, and in memory where neither can be written."""

    _engine_name: ClassVar[str]

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        text = None if path is None else path_text(path, "path must name a folder")
        self._root = text and os.path.realpath(os.path.expanduser(text))
        self._store: str | None = None
        self._is_attached = False
        self._erasures = 0
        self._workers = Workers(1)
        self._reset()
        forking.reset_after_fork(self, FileIndex._reset)

    def _reset(self) -> None:
        """Start afresh. After a fork, the parent may have been in the middle of a change."""
        self._is_placed = False
        self._folder: IndexFolder | None = None
        self._forget()

    @abstractmethod
    def _new_engine(self, folder: str | None) -> Engine:
        """An empty engine for a folder, or for memory."""

    def attach(self, folder: str | None) -> None:
        folder = folder and os.path.abspath(folder)
        if self._is_attached and (folder is None or folder != self._store):
            raise InvalidValue(f"this {type(self).__name__} serves a store already; make one for each store")
        self._is_attached, self._store, self._root = True, folder, self._root or folder

    async def identity(self) -> str:
        def read() -> str:
            self._refresh()
            return self._identity

        return await self._run(read)

    async def progress(self, keys: Collection[str] | None) -> dict[str, Progress]:
        return await self._read(lambda engine: engine.progress(keys), {})

    async def update(self, updates: Sequence[Update]) -> None:
        await self._run(lambda: self._update(updates))

    async def find(self, query: Query, filters: Filters, limit: int) -> Found:
        nothing = Found([], 0, 0.0, [0] * len(query.terms))
        return await self._read(lambda engine: engine.find(query, filters, limit), nothing)

    async def locate(self, turns: Collection[Turn], filters: Filters) -> dict[Turn, int]:
        return await self._read(lambda engine: engine.locate(turns, filters), {})

    async def erase(self, keys: Collection[str]) -> None:
        await self._workers.run(lambda: self._erase(keys))

    async def _epoch(self) -> object:
        def start() -> object:
            if (folder := self._folder) and not _read_epoch(folder.root):
                # Where this fails, so does the update, which then moves to memory.
                with contextlib.suppress(OSError), locked(folder.root):
                    if not _read_epoch(folder.root):
                        _remove(path := os.path.join(folder.root, _EPOCH))
                        disk.add_to_file(path, [secrets.token_bytes(16)], durable=False)
            return self._epoch_now()

        return await self._run(start)

    def _epoch_now(self) -> object:
        return self._erasures, self._folder and _read_epoch(self._folder.root)

    def _is_late(self, updates: Sequence[Update]) -> bool:
        return isinstance(updates, Batch) and updates.epoch != self._epoch_now()

    def _engine_in(self, folder: str | None) -> str | None:
        """The engine's name, if this is the index that is kept in a store's own folder."""
        return self._engine_name if folder and self._root == os.path.abspath(folder) else None

    async def close(self) -> None:
        def release() -> None:
            if self._folder and self._engine:  # An index in memory would have to be rebuilt.
                self._forget()

        await self._workers.run(release)

    async def _read(self, step: Callable[[Engine], T], if_empty: T) -> T:
        def read() -> T:
            self._refresh(files=True)
            return step(self._engine) if self._engine else if_empty

        return await self._run(read)

    async def _run(self, step: Callable[[], T]) -> T:
        return await self._workers.run(lambda: self._guarded(step))

    def _guarded(self, step: Callable[[], T]) -> T:
        self._place()
        try:
            return step()
        except AgentStateError:
            raise
        except BaseException as error:  # Damage can raise anything, and a panic in Rust is no `Exception`.
            self._forget()
            if folder := self._folder:
                with contextlib.suppress(OSError), locked(folder.root):
                    folder.empty()
            raise IndexLost(f"the search index failed: {error!r}") from error

    def _place(self) -> None:
        # A link in place of a store's folder for indexes may have come with the store, and lead anywhere.
        if not self._is_placed and self._root and not os.path.islink(self._root):
            from importlib.metadata import version

            engine = self._engine_name
            name = f"{engine}-{version(engine)}-words{words.VERSION}-layout{_LAYOUTS[engine]}"
            self._folder = IndexFolder(self._root, name, self._store)
        self._is_placed = True

    def _forget(self) -> None:
        self._engine: Engine | None = None
        self._signed: bytes | None = None
        self._identity = secrets.token_hex(16)

    def _is_current(self, folder: IndexFolder, *, files: bool) -> bool:
        return folder.signed() == self._signed and not (files and self._engine and not folder.is_untouched())

    def _refresh(self, *, files: bool = False) -> None:
        """See what other processes did. With `files`, also whether anything else changed the files."""
        if not self._folder or self._is_current(self._folder, files=files):
            return
        if self._folder.signed() is None:
            self._forget()
            return
        with contextlib.suppress(IndexLost), self._holding(self._folder):
            pass

    @contextlib.contextmanager
    def _holding(self, folder: IndexFolder) -> Iterator[None]:
        """Hold the lock, with the engine up to date. If the folder cannot be written, move to memory."""
        try:
            with locked(folder.root):
                folder.remove_outdated()
                if not self._is_current(folder, files=True):
                    self._load(folder)
                try:
                    yield
                except BaseException:
                    with contextlib.suppress(OSError):
                        folder.empty()
                    raise
        except OSError as error:
            self._forget()
            if not isinstance(error, FileNotFoundError):  # That only means that it was removed meanwhile.
                self._folder = None
            raise IndexLost(f"the search index could not be written: {error}") from error

    def _load(self, folder: IndexFolder) -> None:
        signed = folder.signed()
        if signed and (manifest := folder.check(signed)):
            engine = self._engine or self._new_engine(folder.path)
            with contextlib.suppress(OSError, ValueError):
                engine.load(manifest.state)
                self._engine, self._signed, self._identity = engine, signed, manifest.identity
                return
        self._forget()
        folder.empty()

    def _due(self, updates: Sequence[Update]) -> list[Update]:
        known = self._engine.progress([update.key for update in updates]) if self._engine else {}
        due = {update.key: update for update in updates if known.get(update.key) == update.before}
        return [update for update in due.values() if update.before or update.after]

    def _update(self, updates: Sequence[Update]) -> None:
        self._refresh()
        if not self._engine and not self._due(updates):
            return
        if folder := self._folder:
            had_nothing = not self._engine
            try:
                with self._holding(folder):
                    if not (is_late := self._is_late(updates)) and (due := self._due(updates)):
                        if not self._engine:
                            os.mkdir(folder.path, 0o700)
                            self._engine = self._new_engine(folder.path)
                        self._engine.write(due)
                        self._signed = folder.seal(self._identity, *self._engine.snapshot())
                if is_late:
                    raise EpochEnded
                return
            except IndexLost:
                if self._folder or not had_nothing:
                    raise
        if self._is_late(updates):
            raise EpochEnded
        if due := self._due(updates):
            self._engine = self._engine or self._new_engine(None)
            self._engine.write(due)

    def _erase(self, keys: Collection[str]) -> None:
        def rewrite() -> bool:
            if not self._folder or self._folder.signed() is None:
                return False
            with self._holding(self._folder):
                if self._engine and not self._engine.holds(keys):
                    self._folder.remove_strays()
                    return True
                if not (self._engine and self._engine.erase(keys)):
                    return False
                self._identity = secrets.token_hex(16)
                self._signed = self._folder.seal(self._identity, *self._engine.snapshot())
                return True

        self._erasures += 1
        _end_epoch(self._root)
        with contextlib.suppress(IndexLost):
            if self._guarded(rewrite):
                return
        if self._folder or not self._engine:
            self._forget()
        elif self._engine.holds(keys):
            self._identity = secrets.token_hex(16)
            if not self._engine.erase(keys):
                self._forget()
        erase_indexes(self._root, lambda engine: engine == self._engine_name)


class WhooshIndex(FileIndex):
    """The default search engine, in pure Python. Each store needs its own.

    The index is kept in the folder `path`: by default the store's own, or memory if the store has none.

    Raises:
        InvalidValue: `path` cannot name a folder.
    """

    _engine_name = "whoosh"

    def _new_engine(self, folder: str | None) -> Engine:
        from agentstate.search.whoosh_engine import WhooshEngine

        return WhooshEngine(folder)


class TantivyIndex(FileIndex):
    """The search engine for large stores. Each store needs its own.

    The index is kept in the folder `path`: by default the store's own, or memory if the store has none.

    Raises:
        InvalidValue: `path` cannot name a folder.
        Unsupported: The extra `tantivy` is not installed.
    """

    _engine_name = "tantivy"

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if importlib.util.find_spec("tantivy") is None:
            raise Unsupported(f"TantivyIndex {install_hint('tantivy')}")
        super().__init__(path)

    def _new_engine(self, folder: str | None) -> Engine:
        from agentstate.search.tantivy_engine import TantivyEngine

        return TantivyEngine(folder)


async def erase_elsewhere(folder: str, own: str | None, keys: Collection[str]) -> None:
    """Erase sessions from the indexes in a store's folder, but for that of the engine `own`."""

    def engines() -> set[str]:
        _end_epoch(folder)
        with disk.translating("erase the search index in", folder):
            is_folder = os.path.isdir(folder) and not os.path.islink(folder)
            return {engine for _, engine in _indexes(folder) if engine != own} if is_folder else set()

    for engine in await anyio.to_thread.run_sync(engines):
        try:
            index = WhooshIndex() if engine == "whoosh" else TantivyIndex()
        except Unsupported:
            await anyio.to_thread.run_sync(erase_indexes, folder, engine.__eq__)
        else:
            index.attach(folder)
            await index.erase(keys)
            await index.close()
