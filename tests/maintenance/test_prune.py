"""Pruning deletes what it is asked to, and nothing that is in use."""

from datetime import datetime, timedelta

import pytest

from agentstate import InterruptState, InvalidValue, Message, SessionMeta, ToolCall, connect, now_utc

pytestmark = pytest.mark.anyio


async def fill(store):
    for days in range(6):
        meta = SessionMeta(
            f"d{days}", updated_at=now_utc() - timedelta(days=days, hours=1), owner="ab"[days % 2]
        )
        await store.save(meta.id, meta, [Message.user("hello")])


def ids(metas):
    return " ".join(sorted(meta.id for meta in metas))


@pytest.mark.parametrize(
    ("conditions", "due"),
    [
        ({"older_than": timedelta(days=4)}, "d4 d5"),
        ({"older_than": now_utc() - timedelta(days=5)}, "d5"),
        ({"older_than": timedelta.max}, ""),
        ({"keep": 3}, "d3 d4 d5"),
        ({"owner": "a"}, "d0 d2 d4"),
        ({"owner": "b", "keep": 1}, "d3 d5"),
        ({"keep": 5, "older_than": timedelta(days=1)}, "d5"),
    ],
)
@pytest.mark.spread("store_location")
async def test_a_dry_run_names_what_the_real_one_deletes(store, conditions, due):
    await fill(store)
    everything = await store.list()
    assert ids((await store.prune(**conditions, dry_run=True)).deleted) == due
    assert await store.list() == everything
    assert ids((await store.prune(**conditions)).deleted) == due
    assert await store.list() == [meta for meta in everything if meta.id not in due]


@pytest.mark.parametrize(
    "conditions",
    [
        {},
        {"keep": -1},
        {"older_than": 30},
        {"older_than": datetime(2020, 1, 1)},
        {"older_than": timedelta(-1)},
    ],
)
@pytest.mark.spread("store_location")
async def test_unclear_conditions_delete_nothing(store, conditions):
    await fill(store)
    with pytest.raises(InvalidValue):
        await store.prune(**conditions)
    assert len(await store.list()) == 6


async def test_paused_and_live_runs_and_their_subagents_are_spared(store):
    async with store.session("paused").run("Pay") as run:
        await run.add(Message.assistant(ToolCall("c", "pay")))
    async with store.session("finished").run("Hi") as run:
        await run.add(Message.assistant("Hello"))
    await store.session("paused").fork(id="fork")
    await store.update("subagent", parent_id="paused")
    await store.session("interrupted").save_interrupt(InterruptState())
    async with store.session("live").run("Think"):
        deleted, spared = await store.prune(keep=0)
    assert (ids(deleted), ids(spared)) == ("finished fork", "interrupted live paused subagent")
    assert ids(await store.list()) == ids(spared)


async def test_a_session_that_is_written_to_meanwhile_is_spared(store):
    await fill(store)
    listing = store.list

    async def list_then_write(**filters):
        metas = await listing(**filters)
        await store.append("d5", [Message.user("I am back")])
        return metas

    store.list = list_then_write
    deleted, spared = await store.prune(keep=4)
    assert (ids(deleted), ids(spared)) == ("d4", "d5")


@pytest.mark.parametrize(("name", "options"), [("sessions", {}), ("agents.db", {"vacuum": False})])
async def test_the_space_is_given_back(tmp_path, name, options):
    def size():
        return sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())

    async with connect(tmp_path / name, **options) as store:
        assert await store.prune(keep=0) == ([], [])
        assert list(tmp_path.iterdir()) == []
        for n in range(10):
            await store.append(str(n), [Message.user("x" * 5000)] * 100)
        before = size()
        await store.prune(keep=1)
        assert size() < before / 5
