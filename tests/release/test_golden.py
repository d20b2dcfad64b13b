"""What a released version stored opens whole, and can be gone on with."""

import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from agentstate import FileCheckpointStore, Message, SequenceConflict, connect
from agentstate.importing import import_file
from agentstate.records.codec import ENTRY_TYPES
from tests.context.validators import check_all
from tests.integrations.shop import Shop
from tests.integrations.test_guarantees import go, labels
from tests.release.golden import DESCRIPTION, ENTRIES, KEY, ODD, serve

pytestmark = pytest.mark.anyio

FIRST, SECOND = "format-1", "format-1-0.2.0"
STORES = ["sessions", "agents.db", "postgres.sql"]
SINCE_SECOND = [f"{SECOND}/{prefix}{name}" for prefix in ("", "encrypted-") for name in STORES]


def copy(name, folder):
    source = Path(__file__).parent / name
    return Path((shutil.copytree if source.is_dir() else shutil.copy)(source, folder / source.name))


@pytest.fixture(params=[*(f"{FIRST}/{name}" for name in STORES), *SINCE_SECOND])
def source(request, tmp_path):
    """A golden file, and for a dump the location to restore it to."""
    is_dump = request.param.endswith(".sql")
    return copy(request.param, tmp_path), is_dump and request.getfixturevalue("postgres_location")


@pytest.fixture
async def store(source):
    path, location = source
    if location:
        (schema,) = parse_qs(urlsplit(location).query)["schema"]
        connection = await pytest.importorskip("asyncpg").connect(location.rpartition("schema=")[0][:-1])
        await connection.execute(path.read_text().replace("golden_store", schema))
        await connection.close()
    async with connect(
        location or path, encryption_key=KEY if path.name.startswith("encrypted") else None
    ) as opened:
        yield opened


def test_the_golden_stores_hold_every_kind_of_entry():
    assert set(ENTRY_TYPES) <= set(map(type, ENTRIES))


async def test_everything_is_there(store):
    meta, entries = await store.load("every-kind")
    assert entries == ENTRIES
    assert {name: getattr(meta, name) for name in DESCRIPTION} == DESCRIPTION
    assert [each.id for each in await store.list() if not each.id.startswith("service")] == [
        "paused",
        ODD,
        "every-kind",
    ]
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
    (waiting,) = [each for each in await store.pending() if each.session_id == "paused"]
    session, refunds = store.session("paused"), []
    await session.approve(waiting)
    async with session.resume() as run:
        for call in await run.open_calls():
            await run.call_tool(call, lambda order: refunds.append(order), needs_approval=True)
        check_all(await run.context())
    assert refunds == [7]
    assert await session.paused() is None


@pytest.mark.parametrize("source", SINCE_SECOND, indirect=True)
async def test_a_services_run_goes_on_and_its_memory_is_there(store):
    [question] = [each for each in await store.pending() if each.status == "needs_answer"]
    await store.session(question.session_id).answer(question, "Blue")
    async with store.session("service").turn() as run:
        await serve(run, lambda order: f"Refunded {order}")
        check_all(view := await run.context())
    *_, refund, answer, sent = [each.text for each in view]
    assert (refund.endswith("Refunded 8"), answer, sent) == (True, "Blue", "Thanks")
    assert [(item.key, item.value) for item in await store.memory("owner-2").search("vegetarian")] == [
        ("diet", {"is": "vegetarian"})
    ]


@pytest.mark.parametrize("driver", [*labels()])
async def test_each_framework_goes_on_from_its_records(driver, tmp_path):
    location, shop = copy(f"{SECOND}/frameworks/{driver[1]}", tmp_path), Shop(tmp_path / "shop.jsonl")
    async with connect(location) as store:
        [call] = await store.pending()
        await store.session(call.session_id).approve(call)
        await go(driver, location, shop, None, "pause")
        assert (shop.effects, await store.runs()) == (["refund 100"], [])
    assert "receipt for 1\n" in shop.told


async def test_the_encrypted_checkpoint_file_opens(tmp_path):
    checkpoints = FileCheckpointStore(copy(f"{SECOND}/encrypted-checkpoints", tmp_path), encryption_key=KEY)
    assert (await checkpoints.load("before")).state == {"plan": {"step": 1}}


@pytest.mark.parametrize("release", [FIRST, SECOND])
async def test_the_export_and_the_checkpoint_file_open(release, tmp_path):
    store, golden = connect("memory://"), copy(release, tmp_path)
    await import_file(store, golden / "export.jsonl")
    assert (await store.load("every-kind")).entries == ENTRIES
    snapshot = await FileCheckpointStore(golden / "checkpoints").load("before")
    assert snapshot.messages == [entry for entry in ENTRIES[:13] if isinstance(entry, Message)]
    assert snapshot.state == {"plan": {"step": 1}}
