"""The index is a cache: it keeps up with the store, and nothing depends on it."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import trio
from msgspec.structs import replace

from agentstate import (
    BlockingSessionStore,
    CorruptSession,
    Message,
    SessionMeta,
    SessionMigrator,
    SessionSearchOptions,
    SyncSessionStore,
    WhooshIndex,
    connect,
)
from agentstate.log import builtin
from agentstate.search import searcher
from tests.log.outside_stores import OldDictStore
from tests.search.conftest import new_index, output, places, say

pytestmark = pytest.mark.anyio


@pytest.fixture
def indexed(monkeypatch):
    """The entries whose text has been indexed."""
    entries, documents = [], searcher._documents
    monkeypatch.setattr(
        searcher, "_documents", lambda meta, new, turn: entries.extend(new) or documents(meta, new, turn)
    )
    return entries


async def test_deleted_and_replaced_text_never_shows(any_store):
    assert await places(any_store, "apple") == []
    await say(any_store, "a", "apple")
    await say(any_store, "B", "apple")
    assert await places(any_store, "apple") == [("B", 0), ("a", 0)]
    await any_store.save("a", (await any_store.load("a")).meta, [Message.user("grape")])
    await any_store.delete("B")
    assert await places(any_store, "apple") == []
    assert await places(any_store, "grape") == [("a", 0)]
    await any_store.delete("a")
    await say(any_store, "a", "melon", "lemon")
    assert await places(any_store, "grape") == []
    assert await places(any_store, "melon lemon") == [("a", 0), ("a", 1)]


async def test_only_what_is_new_is_indexed(any_store, indexed):
    await say(any_store, "a", "one", "two")
    await say(any_store, "b", "three")
    await any_store.search("one")
    indexed.clear()
    await say(any_store, "a", "four")
    assert await places(any_store, "four") == await places(any_store, "four") == [("a", 2)]
    assert [entry.text for entry in indexed] == ["four"]


@pytest.mark.parametrize("wrap", [False, True])
async def test_a_warm_search_lists_nothing(store, wrap, monkeypatch):
    async with BlockingSessionStore(SyncSessionStore(store)) if wrap else store as searched:
        await say(store, "a", "apple")
        await say(store, "b", "apple")
        await searched.search("apple")
        monkeypatch.setattr(store._log.backend, "list", lambda _: pytest.fail("all sessions were listed"))
        await say(store, "c", "apple")
        # `delete` would erase it from the index too, leaving nothing to notice.
        await (await store.capabilities()).delete_if("a", 1)
        assert await places(searched, "apple") == await places(searched, "apple") == [("b", 0), ("c", 0)]
        assert len(await searched._searcher.index.progress(None)) == 2


async def test_other_processes_writes_are_seen(location, engine, indexed):
    async with connect(location, fsync=False).use_index(new_index(engine)) as store:
        for id in "abcd":
            await say(store, id, "apple")
        assert len(await store.search("apple")) == 4
        code = """
store.append("a", [Message.user("apple")])
store.save("b", store.load("b").meta, [Message.user("grape")])
store.update("c", title="apple")
store.delete("d")
store.append("e", [Message.user("apple")])"""
        output(code, location)
        expected = [("a", 0), ("a", 1), ("c", 0), ("c", None), ("e", 0)]
        assert await places(store, "apple") == expected
    indexed.clear()
    async with connect(location).use_index(new_index(engine)) as reopened:
        assert await places(reopened, "apple") == expected
    assert indexed == []


async def test_first_searches_from_many_processes(tmp_path, engine):
    async with connect(tmp_path / "a.db", fsync=False).use_index(new_index(engine)) as store:
        await say(store, "s", *["apple"] * 40)
        code = f"""
store = SyncSessionStore(connect(sys.argv[1]).use_index({engine.title()}Index()))
for n in range(5):
    store.append(sys.argv[2], [Message.user(sys.argv[2])])
    assert len(store.search(sys.argv[2])) == n + 1
print(len(store.search("apple")))"""
        outputs = [asyncio.to_thread(output, code, store.path, word) for word in ("grape", "melon")]
        assert await asyncio.gather(*outputs) == ["40", "40"]
        assert len(await store.search("apple grape melon")) == 50


async def test_first_searches_from_many_tasks_index_once(searched, indexed):
    await say(searched, "s", *["apple"] * 20)
    assert [len(hits) for hits in await asyncio.gather(*(searched.search("apple") for _ in range(6)))] == [
        20
    ] * 6
    assert len(indexed) == 20


@pytest.mark.spread("store_location")
async def test_progress_is_reported_page_by_page(store, monkeypatch):
    monkeypatch.setattr(builtin, "_PAGE_BYTES", 1000)
    monkeypatch.setattr(searcher, "_WORDS_PER_COMMIT", 20)
    await store.update("s", title="apple")
    await say(store, "s", *["apple" + " " * 1_100_000] * 6)
    calls = []
    assert len(await store.search("apple", on_progress=lambda *call: calls.append(call))) == 7
    assert len(calls) >= 3
    assert calls == sorted(calls)
    assert calls[-1] == (6, 6)
    await store.search("apple", on_progress=lambda *_: pytest.fail("there is nothing to do"))


@pytest.mark.parametrize("write", ["append", "replace"])
async def test_a_search_ends_however_busy_the_writer(write):
    store, errors = connect("memory://"), []
    await say(store, "s", "apple", *[""] * 1500)
    await say(store, "calm", "apple")
    rows = (await store.capabilities()).rows
    load_page = rows.load_page

    async def busy(*arguments):
        await (
            say(store, "s", *[""] * 1500) if write == "append" else store.save("s", *await store.load("s"))
        )
        return await load_page(*arguments)

    rows.load_page = busy
    hits = await asyncio.wait_for(store.search("apple", on_error=errors.append), 30)
    assert (len(hits), len(errors)) == ((2, 0) if write == "append" else (1, 1))


async def test_migrated_text_is_what_is_found(location, indexed):
    def step(meta, entries):
        meta.owner = "ann"
        return [Message.user("added"), *(replace(entry, content="grape") for entry in entries)]

    async with connect(location) as old:
        await say(old, "s", "apple")
        assert await places(old, "apple") == [("s", 0)]
    async with connect(location, migrator=SessionMigrator(2, {1: step})) as new:
        assert await places(new, "apple") == []
        indexed.clear()
        assert await places(new, "grape", owner="ann") == [("s", 1)]
        assert indexed == []


async def test_a_store_that_keeps_no_count_of_its_writes():
    old = OldDictStore()
    old.save("s", SessionMeta("s"), log := [Message.user("apple")])
    async with BlockingSessionStore(old) as store:
        assert await places(store, "apple") == [("s", 0)]
        log[0] = Message.user("grape")
        assert await places(store, "apple") == []
        log.append(Message.user("grape"))
        assert await places(store, "grape") == [("s", 0), ("s", 1)]


@pytest.mark.parametrize("damage", [b"apple apple", b'"seq"'])
async def test_a_damaged_session_hides_no_other(tmp_path, damage):
    async with connect(tmp_path) as store:
        await say(store, "bad", *["apple apple"] * 9)
        await say(store, "good", "an apple among other words")
        await store.search("apple")
        path = tmp_path / "bad.jsonl"
        whole = path.read_bytes()
        path.write_bytes(whole.replace(damage, damage.upper()))
        for _ in range(2):
            errors = []
            hits = await store.search("apple", SessionSearchOptions(max_results=1), on_error=errors.append)
            assert [hit.session_id for hit in hits] == ["good"]
            assert [type(error) for error in errors] == [CorruptSession]
        path.write_bytes(whole)
        assert len(await store.search("apple", on_error=pytest.fail)) == 10


@pytest.mark.parametrize("harm", ["remove", "garble", "block"])
async def test_a_broken_index_stops_neither_appends_nor_searches(tmp_path, engine, harm):
    async with connect(tmp_path, fsync=False).use_index(new_index(engine)) as store:
        await say(store, "s", "apple")
        await store.search("apple")
        folder = Path((await store.capabilities()).index_folder)
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert files
        if harm == "garble":
            for path in files:
                path.unlink()
                path.write_bytes(b"rubbish")
        else:
            shutil.rmtree(folder)
        if harm == "block":
            folder.write_text("not a folder")
        await say(store, "s", "apple")
        assert await places(store, "apple") == [("s", 0), ("s", 1)]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
@pytest.mark.parametrize(
    ("name", "engine"), [("sessions", "whoosh"), ("a.db", "whoosh"), ("a.db", "tantivy")]
)
async def test_a_read_only_store(tmp_path, name, engine):
    # Root may write anywhere, so it becomes nobody, once it has imported what nobody may be unable to read.
    code = f"""
import os
warm = SyncSessionStore(connect(sys.argv[2]).use_index({engine.title()}Index()))
warm.append("s", [Message.user("apple")]), warm.search("apple")
if os.getuid() == 0:
    os.setuid(65534)
assert not os.access(os.path.dirname(sys.argv[1]), os.W_OK)
store = SyncSessionStore(connect(sys.argv[1]).use_index({engine.title()}Index()))
print([hit.position for hit in store.search("apple grape")])"""
    with tempfile.TemporaryDirectory() as folder:
        async with connect(Path(folder, name)).use_index(new_index(engine)) as store:
            await say(store, "s", "apple")
            await store.search("apple")
            await say(store, "s", "grape grape")
        for path in [Path(folder), *Path(folder).rglob("*")]:
            path.chmod(0o555 if path.is_dir() else 0o444)
        assert output(code, Path(folder, name), tmp_path / name) == "[1, 0]"


async def test_closing_a_store_closes_its_index(any_store):
    closed = []

    class Watched(WhooshIndex):
        async def close(self):
            closed.append(self)
            await super().close()

    await say(any_store.use_index(Watched()), "s", "apple")
    await any_store.close()
    assert len(closed) == 1
    assert await places(any_store, "apple") == [("s", 0)]


def test_the_sync_api(location):
    with SyncSessionStore(connect(location)) as store:
        store.append("s", [Message.user("Hello"), Message.user("apple")])
        (hit,) = store.search("apple")
        assert [each.text for each in hit.neighbours_sync()] == ["Hello", "apple"]


def test_trio(tmp_path, engine):
    async def main():
        wrapped = BlockingSessionStore(SyncSessionStore(connect(tmp_path / "a.db")))
        async with wrapped.use_index(new_index(engine)) as store:
            await say(store, "s", "Hello", "apple")
            async with trio.open_nursery() as nursery:
                for _ in range(3):
                    nursery.start_soon(store.search, "apple")
            (hit,) = await store.search("apple")
            return [each.text for each in await hit.neighbours()]

    assert trio.run(main) == ["Hello", "apple"]
