"""Who takes part in a run, where each keeps its data, and how that is cleared away."""

import asyncio
import inspect
import pkgutil
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import agentstate
from agentstate import BlockingSessionStore, SessionStore
from agentstate.backends.postgres import settings
from benchmarks.contenders import AgentState, Contender
from benchmarks.measuring import BACKENDS, scratch

_SYNCHRONOUS_FULL = 2


class Unfit(Exception):
    """A store cannot take part. The message says why."""


@dataclass(eq=False)
class Entrant:
    """`make` opens the store that belongs to a folder below `root`; so does `connect`, for a built-in backend."""

    name: str
    role: Literal["store", "peer", "limit"]
    root: Path
    make: Callable[[Path], Contender]
    backend: str | None = None
    connect: Callable[..., SessionStore] | None = None
    capped: bool = False
    durable: bool = True

    @asynccontextmanager
    async def opened(self, place: str) -> AsyncIterator[Contender]:
        """The store of that name, which is empty the first time."""
        (self.root / place).mkdir(exist_ok=True)
        store = self.make(self.root / place)
        await store.open()
        try:
            yield store
        finally:
            await store.close()

    def store(self, place: str, **options: Any) -> SessionStore:
        """The same, with all of its calls."""
        assert self.connect, "only built-in backends are asked"
        return self.connect(self.root / place, **options)

    async def admit(self) -> int | None:
        """Find out how durable it is. Returns its `PRAGMA synchronous`, if that is left to the SQLite build."""
        async with self.opened("admission") as store:
            level = await store.synchronous()
            await store.append("s", [store.message("kept")])
        if level is not None and level < _SYNCHRONOUS_FULL:
            raise Unfit(f"its PRAGMA synchronous is {level} here, so it does not sync each commit")
        async with self.opened("admission") as store:
            self.durable = bool(await store.load("s"))
        return level


def at_location(location: str, folder: Path, stack: ExitStack) -> Entrant:
    """A new store beside the one at `location`: in a new folder on its disk, or a new schema on its server."""
    given = agentstate.connect(location)  # No I/O: this only checks and classifies the location.
    connect: Callable[..., SessionStore]
    if isinstance(given, agentstate.PostgresSessionStore):
        backend, connect = "PostgreSQL", partial(_in_schema, location, stack.enter_context(schemas(location)))
    elif isinstance(given, agentstate.JsonlSessionStore | agentstate.SqliteSessionStore):
        backend = "JSONL" if isinstance(given, agentstate.JsonlSessionStore) else "SQLite"
        connect = partial(_in_folder, BACKENDS[backend])
        folder = next(path for path in (given.path, *given.path.parents) if path.is_dir())
    else:
        backend, connect = "Memory", _in_memory
    return Entrant(
        backend, "store", stack.enter_context(scratch(folder)), partial(_open, connect), backend, connect
    )


def _open(connect: Callable[[Path], SessionStore], place: Path) -> Contender:
    return AgentState(connect(place))


def _in_folder(name: str, place: Path, **options: Any) -> SessionStore:
    return agentstate.connect(place / name, **options)


def _in_schema(url: str, prefix: str, place: Path, **options: Any) -> SessionStore:
    return agentstate.connect(url, schema=prefix + place.name, **options)


def _in_memory(_place: Path) -> SessionStore:
    return agentstate.MemorySessionStore()


@contextmanager
def schemas(url: str) -> Iterator[str]:
    """A new prefix for names of schemas. All that have it are dropped afterwards."""
    prefix = f"bench_{uuid.uuid4().hex[:16]}_"
    asyncio.run(execute(url, "SELECT 1"))  # A server that is away is reported once, before any work.
    try:
        yield prefix
    finally:
        asyncio.run(_drop_schemas(url, prefix))


async def _drop_schemas(url: str, prefix: str) -> None:
    for (name,) in await execute(
        url, "SELECT nspname FROM pg_namespace WHERE starts_with(nspname, $1)", prefix
    ):
        await execute(url, f"DROP SCHEMA {settings.quoted(name)} CASCADE")


async def execute(url: str, statement: str, *arguments: object) -> list[Any]:
    """One statement, on a connection of its own."""
    import asyncpg

    server = settings.parse(url, timeout=30, fsync=True)
    try:
        connection = await asyncpg.connect(server.dsn, password=server.password, statement_cache_size=0)
    except (OSError, asyncpg.PostgresError) as error:
        raise Unfit(f"cannot connect to {server.location}: {server.without_password(str(error))}") from error
    try:
        return await connection.fetch(statement, *arguments)
    finally:
        await connection.close()


def of_class(name: str, folder: Path, stack: ExitStack) -> Entrant:
    """A user's `module:Class`. It may hold sessions already, so ours get a prefix, and only those are deleted."""
    try:
        make = pkgutil.resolve_name(name)
        parameters = inspect.signature(make).parameters.values()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise Unfit(f"cannot load the class {name!r}: {error}") from error
    needed = [each for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    if len(needed) > 1:
        raise Unfit(f"{name} needs {len(needed)} arguments; name a function that makes the store instead")
    root = stack.enter_context(scratch(folder))
    stack.callback(lambda: asyncio.run(_delete_ours(name, bool(needed), root)))
    return Entrant(make.__name__, "store", root, partial(_open_class, name, bool(needed)))


def _instance(name: str, takes_path: bool, place: Path) -> SessionStore:
    make = partial(pkgutil.resolve_name(name), *([str(place / "store")] if takes_path else []))
    if inspect.isclass(make.func) and not inspect.iscoroutinefunction(getattr(make.func, "load", None)):
        return BlockingSessionStore(make, exclusive=True)  # Made on its own thread, which it may be tied to.
    store = make()
    return store if isinstance(store, SessionStore) else BlockingSessionStore(store, exclusive=True)


def _prefix(place: Path) -> str:
    return f"{place.parent.name}-{place.name}-"


def _open_class(name: str, takes_path: bool, place: Path) -> Contender:
    return AgentState(_instance(name, takes_path, place), _prefix(place))


async def _delete_ours(name: str, takes_path: bool, root: Path) -> None:
    for place in list(root.iterdir()):
        async with _instance(name, takes_path, place) as store:
            for meta in await store.list():
                if meta.id.startswith(_prefix(place)):
                    await store.delete(meta.id)
