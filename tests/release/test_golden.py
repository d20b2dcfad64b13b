"""What a released version stored opens whole, and can be gone on with."""

import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from agentstate import FileCheckpointStore, Message, SequenceConflict, connect
from agentstate.importing import import_file
from agentstate.records.codec import ENTRY_TYPES
from tests.context.validators import check_all
from tests.release.golden import DESCRIPTION, ENTRIES, ODD

pytestmark = pytest.mark.anyio

FORMAT_1 = Path(__file__).parent / "format-1"


@pytest.fixture
def golden(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "golden")


@pytest.fixture(params=["sessions", "agents.db", "postgres.sql"])
def source(request, golden):
    """A golden file, and for a dump the location to restore it to."""
    is_dump = request.param.endswith(".sql")
    return golden / request.param, is_dump and request.getfixturevalue("postgres_location")


@pytest.fixture
async def store(source):
    path, location = source
    if location:
        (schema,) = parse_qs(urlsplit(location).query)["schema"]
        connection = await pytest.importorskip("asyncpg").connect(location.rpartition("schema=")[0][:-1])
        await connection.execute(path.read_text().replace("golden_store", schema))
        await connection.close()
    async with connect(location or path) as opened:
        yield opened


def test_the_golden_stores_hold_every_kind_of_entry():
    assert set(ENTRY_TYPES) <= set(map(type, ENTRIES))


async def test_everything_is_there(store):
    meta, entries = await store.load("every-kind")
    assert entries == ENTRIES
    assert {name: getattr(meta, name) for name in DESCRIPTION} == DESCRIPTION
    assert [each.id for each in await store.list()] == ["paused", ODD, "every-kind"]
    assert [each.id for each in await store.list(parent_id="every-kind", owner="owner-1")] == [ODD]
    assert (await store.verify()).ok
    session = store.session("every-kind")
    assert await session.load_state(key="plan") == {"step": 1}
    assert [each.text for each in await session.context()][:4] == [
        "Be brief.",
        "They asked.",
        "Looking.",
        "[cut]",
    ]
    assert [(hit.session_id, hit.position) for hit in await store.search("Leeds")] == [("every-kind", 6)]


async def test_keys_and_deletions_are_remembered(store):
    meta = await store.append("every-kind", [Message.user("again")], idempotency_key="first")
    assert meta.entry_count == len(ENTRIES)
    await store.append("deleted", [])
    with pytest.raises(SequenceConflict):
        await store.append("deleted", [], expected_sequence=1)


async def test_the_paused_run_resumes(store):
    (waiting,) = await store.pending()
    session, refunds = store.session("paused"), []
    await session.approve(waiting)
    async with session.resume() as run:
        for call in await run.open_calls():
            await run.call_tool(call, lambda order: refunds.append(order), needs_approval=True)
        check_all(await run.context())
    assert refunds == [7]
    assert await session.paused() is None


async def test_the_export_and_the_checkpoint_file_open(golden):
    store = connect("memory://")
    await import_file(store, golden / "export.jsonl")
    assert (await store.load("every-kind")).entries == ENTRIES
    snapshot = await FileCheckpointStore(golden / "checkpoints").load("before")
    assert snapshot.messages == [entry for entry in ENTRIES[:13] if isinstance(entry, Message)]
    assert snapshot.state == {"plan": {"step": 1}}
