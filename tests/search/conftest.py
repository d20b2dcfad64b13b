"""Stores that are searched with each engine. A new kind of store joins by a line in `STORES` and in `PAIRS`."""

import pytest

from agentstate import (
    BlockingSessionStore,
    Message,
    SessionSearchOptions,
    SyncSessionStore,
    TantivyIndex,
    WhooshIndex,
    connect,
)
from tests.forks import PROCESSES
from tests.log.outside_stores import MinimalAsyncStore, OldDictStore, PlainSqliteStore

ENGINES = {"whoosh": WhooshIndex, "tantivy": TantivyIndex}


def _folder(request):
    return request.getfixturevalue("tmp_path")


STORES = {
    "memory": lambda request: connect("memory://"),
    "jsonl": lambda request: connect(_folder(request) / "sessions", fsync=False),
    "sqlite": lambda request: connect(_folder(request) / "agents.db", fsync=False),
    "postgres": lambda request: connect(request.getfixturevalue("postgres_location")),
    "wrapped": lambda request: BlockingSessionStore(SyncSessionStore(STORES["jsonl"](request))),
    "old": lambda request: BlockingSessionStore(OldDictStore()),
    "plain": lambda request: BlockingSessionStore(PlainSqliteStore),
    "minimal": lambda request: MinimalAsyncStore(),
}
PAIRS = [
    "memory-whoosh",
    "jsonl-tantivy",
    "sqlite-whoosh",
    "postgres-own",
    "wrapped-whoosh",
    "old-tantivy",
    "plain-whoosh",
    "minimal-tantivy",
]


def new_index(engine):
    if engine == "tantivy":
        pytest.importorskip("tantivy")
    return ENGINES[engine]()


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


def new_store(pair, request):
    kind, engine = pair.split("-")
    store = STORES[kind](request)
    return store if engine == "own" else store.use_index(new_index(engine))


@pytest.fixture(params=["memory-whoosh", "memory-tantivy", "postgres-own"])
async def searched(request):
    """An empty store, once for each engine: for what does not depend on the store."""
    async with new_store(request.param, request) as store:
        yield store


@pytest.fixture(params=PAIRS)
async def any_store(request):
    """An empty store of each kind, with one engine or the other."""
    async with new_store(request.param, request) as store:
        yield store


async def say(store, id, *texts):
    await store.append(id, [Message.user(text) for text in texts])


async def places(store, query, **options):
    """Where the hits are, in no order of rank."""
    hits = await store.search(query, SessionSearchOptions(**options))
    return sorted(((hit.session_id, hit.position) for hit in hits), key=repr)


def output(code, *arguments):
    """What another process prints, in which `store` is the synchronous store at the first argument."""
    head = (
        "import sys; from agentstate import *; store = SyncSessionStore(connect(sys.argv[1], fsync=False))\n"
    )
    return PROCESSES.python("-c", head + code, *arguments, check=True).stdout.strip()
