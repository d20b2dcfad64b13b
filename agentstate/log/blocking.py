"""The five operations over a synchronous store, on worker threads."""

import contextlib
import contextvars
import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from agentstate._io.threads import Workers
from agentstate.backends.base import Append, Listing, Replace, after_append, after_replace
from agentstate.errors import AgentStateError, SessionNotFound, StorageError, Unsupported
from agentstate.log import checks
from agentstate.log.base import Capabilities, on_portal
from agentstate.log.redactor import Redactor
from agentstate.log.rows import PLAIN, RowCodec
from agentstate.records.codec import META
from agentstate.records.entries import SessionEntry
from agentstate.records.meta import ListOptions, LoadedSession, LoadOptions, SessionMeta
from agentstate.records.runs import closing_for_copy

T = TypeVar("T")


class LegacyStore:
    """Plain calls on a wrapped store. What it lacks is done here, or refused if that would be pretence."""

    def __init__(self, store: Any, *, exclusive: bool, pass_options: bool | None) -> None:
        self._store = store
        self._exclusive = exclusive
        self._pass_options = _declares(store, "pass_options", pass_options)
        # Whether its `save` raises the sequence; learnt on first use.
        self._counts_writes: bool | None = None

    def capabilities(self) -> Capabilities:
        """What the wrapped store offers. A method of that name which gives anything else has some other job."""
        offered = self._call("capabilities") if callable(getattr(self._store, "capabilities", None)) else None
        found = on_portal(offered) if isinstance(offered, Capabilities) else Capabilities()
        loads_whole = found.loads_whole or not (self._pass_options or found.rows)
        return dataclasses.replace(found, loads_whole=loads_whole)

    def save(self, meta: SessionMeta, entries: list[SessionEntry]) -> SessionMeta:
        """Create or replace, checked against `meta.sequence`."""
        if self._takes("append", "expected_sequence"):
            given = msgspec.structs.replace(meta, entry_count=len(entries), generation=meta.sequence + 1)
            return self._described(meta.id, self._call("save", meta.id, given, entries))
        current = self.load_or_none(meta.id)
        result = after_replace(current and current.meta, 0, Replace(meta, ()), len(entries))
        return self._save_as(result, entries)

    def _save_as(self, meta: SessionMeta, entries: list[SessionEntry]) -> SessionMeta:
        """Store `meta` as it is, whether the wrapped `save` adds one to the sequence or keeps it."""
        if self._counts_writes is not False:
            self._call("save", meta.id, msgspec.structs.replace(meta, sequence=meta.sequence - 1), entries)
            stored = self._load_whole(meta.id).meta
            self._counts_writes = stored.sequence == meta.sequence
            if self._counts_writes:
                return stored
        self._call("save", meta.id, _copy(meta), entries)
        return meta

    def append(
        self, id: str, entries: list[SessionEntry], expected_sequence: int | None, idempotency_key: str | None
    ) -> SessionMeta:
        """Append with the wrapped store's own method if it has one, or else by loading and saving."""
        given = {"expected_sequence": expected_sequence, "idempotency_key": idempotency_key}
        given = {name: value for name, value in given.items() if value is not None}
        lacking = {name for name in given if not self._takes("append", name)}
        if "idempotency_key" in lacking:
            raise Unsupported(f"{self._name} has no append that takes an idempotency_key")
        if lacking and not self._exclusive:
            raise Unsupported(
                f"{self._name} has no append that takes an expected_sequence. If nothing else writes to it, "
                "wrap it with exclusive=True, and the adapter makes the check"
            )
        if self._takes("append", "expected_sequence") or ("idempotency_key" in given and not lacking):
            return self._described(id, self._call("append", id, entries, **given))
        current, log = self.load_or_none(id) or (None, [])
        version = current.version if current else 1
        result = after_append(current, 0, Append(id, [], version, expected_sequence))
        result.entry_count += len(entries)
        if current and hasattr(self._store, "append"):
            given.pop("expected_sequence", None)
            stored = self._described(id, self._call("append", id, entries, **given))
            if stored.sequence > current.sequence:
                return stored
            log, entries = self._load_whole(id).entries, []
        return self._save_as(result, log + entries)

    def load(self, id: str, options: LoadOptions) -> LoadedSession:
        """Load, leaving the selection to the wrapped store only if it is known to make it in full."""
        if self._pass_options:
            if selected := self._fetch(id, options):
                return selected
            raise SessionNotFound(id)
        meta, entries = self._load_whole(id)
        return LoadedSession(meta, options.apply(entries))

    def _load_whole(self, id: str) -> LoadedSession:
        loaded = self.load_or_none(id)
        if loaded is None:
            raise SessionNotFound(id)
        return loaded

    def load_or_none(self, id: str) -> LoadedSession | None:
        """A whole session, if there is one."""
        loaded = self._fetch(id, *([LoadOptions()] if self._needs_options() else []))
        if loaded is None:
            return None
        with self._translating("load"):
            copies = PLAIN.copies(checks.entry_batch(loaded.entries))
            return LoadedSession(msgspec.structs.replace(_copy(loaded.meta), entry_count=len(copies)), copies)

    def _fetch(self, id: str, *options: LoadOptions) -> LoadedSession | None:
        """What the wrapped `load` gives, or None however it says that there is no such session."""
        try:
            loaded = self._call("load", id, *options)
        except SessionNotFound:
            return None
        except StorageError as error:
            if self._means_missing(id, error.__cause__):
                return None
            raise
        if loaded is None:
            return None
        with self._translating("load"):
            return LoadedSession(*((loaded.meta, loaded.entries) if hasattr(loaded, "meta") else loaded))

    def _means_missing(self, id: str, error: BaseException | None) -> bool:
        """A `KeyError` may be about a field, and a session wrongly taken for missing gets overwritten."""
        if isinstance(error, KeyError):
            return error.args == (id,) or all(getattr(item, "id", item) != id for item in self._listed())
        return isinstance(error, FileNotFoundError)

    def _listed(self) -> Sequence[Any]:
        with self._translating("list"):
            return [*self._call("list")]

    def _described(self, id: str, returned: object) -> SessionMeta:
        return (
            _copy(returned)
            if self._pass_options and isinstance(returned, SessionMeta)
            else self._load_whole(id).meta
        )

    def list(self, options: ListOptions) -> tuple[list[SessionMeta], list[AgentStateError]]:
        """The page of sessions, and the errors of those left out. The wrapped `list` may give just ids."""
        errors: list[AgentStateError] = []
        if self._pass_options:
            return self._call("list", **msgspec.structs.asdict(options), on_error=errors.append), errors
        metas = []
        for item in self._listed():
            try:
                metas.append(self._load_whole(item).meta if isinstance(item, str) else _copy(item))
            except AgentStateError as error:
                errors.append(error)
        return options.page(metas), errors

    def delete(self, id: str) -> bool:
        """Delete, and say whether there was a session."""
        with contextlib.suppress(StorageError):  # A session that cannot be read can still be deleted.
            if not self._pass_options and self.load_or_none(id) is None:
                return False
        return self._call("delete", id) is not False

    @property
    def _name(self) -> str:
        return f"the wrapped store ({type(self._store).__name__})"

    def _parameters(self, method: str) -> "dict[str, inspect.Parameter]":
        function = getattr(self._store, method, None)
        return dict(inspect.signature(function).parameters) if function else {}

    def _takes(self, method: str, name: str) -> bool:
        """Only a parameter with this very name counts: `**kwargs` may swallow it unheeded."""
        return name in self._parameters(method)

    def _needs_options(self) -> bool:
        second = [*self._parameters("load").values()][1:2]
        return any(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in second)

    def _call(self, method: str, *args: object, **kwargs: object) -> Any:
        function = getattr(self._store, method, None)
        if function is None:
            raise Unsupported(f"{self._name} has no {method} method")
        if inspect.iscoroutinefunction(function):
            raise Unsupported(f"{self._name} is async already; BlockingSessionStore wraps synchronous stores")
        with self._translating(method):
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def _translating(self, method: str) -> Iterator[None]:
        try:
            yield
        except AgentStateError:
            raise
        except Exception as error:
            hint = ""
            if "same thread" in str(error):
                hint = " Pass a function that makes the store, so that it is made on the thread that uses it."
            raise StorageError(f"{method} failed in {self._name}: {error!r}.{hint}") from error


def _copy(meta: SessionMeta) -> SessionMeta:
    return META.decode(META.encode(meta, "meta"))


def _declares(store: object, option: str, given: bool | None) -> bool:
    return getattr(store, option, False) is True if given is None else given


class BlockingLog:
    """Moves each call to a worker thread. Its callers have checked the arguments."""

    def __init__(
        self,
        store: object,
        thread_safe: bool | None,
        exclusive: bool,
        pass_options: bool | None,
        redactor: Redactor | None,
    ) -> None:
        self._source, self._exclusive, self._pass_options = store, exclusive, pass_options
        self._codec = RowCodec(redactor)
        # A class is called to make the store, so it has to be made on the one thread that then uses it.
        thread_safe = _declares(None if inspect.isclass(store) else store, "thread_safe", thread_safe)
        self._workers = Workers(16) if thread_safe else Workers(1, keep_threads=True)
        self._legacy: LegacyStore | None = None
        self._capabilities: Capabilities | None = None
        self._opening = threading.Lock()

    def __repr__(self) -> str:
        return repr(self._source)

    def _open(self) -> LegacyStore:
        with self._opening:
            if self._legacy is None:
                store: Any = self._source
                if inspect.isclass(store) or (callable(store) and not hasattr(store, "load")):
                    try:
                        store = store()
                    except AgentStateError:
                        raise
                    except Exception as error:
                        raise StorageError(f"the wrapped store could not be made: {error!r}") from error
                self._legacy = LegacyStore(store, exclusive=self._exclusive, pass_options=self._pass_options)
            return self._legacy

    async def _run(self, call: Callable[[LegacyStore], T], lane: str | None = None) -> T:
        context = contextvars.copy_context()
        return await self._workers.run(lambda: context.run(call, self._open()), lane)

    async def capabilities(self) -> Capabilities:
        """The wrapped store's, which may first have to be made."""
        if self._capabilities is None:
            found = await self._run(LegacyStore.capabilities)
            self._capabilities = dataclasses.replace(found, redactor=self._codec.redactor or found.redactor)
        return self._capabilities

    async def save(self, meta: SessionMeta, entries: Iterable[SessionEntry], loaded_as: str) -> SessionMeta:
        """Create or replace a session. A clone beside its original, whose id is `loaded_as`, ends the run."""
        batch, meta = [*entries], self._codec.redactor._apply(meta) if self._codec.redactor else meta

        def save(store: LegacyStore) -> SessionMeta:
            copies = self._codec.copies(batch)
            closing = [] if loaded_as == meta.id else closing_for_copy(copies)
            is_clone = closing and store.load_or_none(loaded_as)
            return store.save(meta, [*copies, *closing] if is_clone else copies)

        return await self._run(save, meta.id)

    async def append(
        self, id: str, entries: Iterable[SessionEntry], sequence: int | None, key: str | None
    ) -> SessionMeta:
        """Add entries."""
        batch = [*entries]
        return await self._run(lambda store: store.append(id, self._codec.copies(batch), sequence, key), id)

    async def load(self, id: str, options: LoadOptions) -> LoadedSession:
        """The selected entries."""
        return await self._run(lambda store: store.load(id, options), id)

    async def list(self, options: ListOptions) -> Listing:
        """A page of sessions."""
        return await self._run(lambda store: store.list(options))

    async def delete(self, id: str) -> bool:
        """Delete a session."""
        return await self._run(lambda store: store.delete(id), id)

    async def close(self) -> None:
        """The wrapped store is its owner's to close, and may be tied to the thread."""
