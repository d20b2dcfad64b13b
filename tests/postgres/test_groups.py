"""Appends that find every connection in use share a statement. Each still succeeds, fails or waits by itself."""

import asyncio
import contextlib
import itertools

import pytest

from agentstate import Message, SequenceConflict, State, StorageError, connect
from tests.postgres.faults import Proxy, ask, asyncpg, new_store, own_server  # noqa: F401
from tests.postgres.test_failures import link, texts

pytestmark = pytest.mark.anyio

IDS = [f"s{number}" for number in range(20)]


@contextlib.asynccontextmanager
async def filled(url, **options):
    async with connect(new_store(url, 15), pool_size=2, fsync=False, **options) as store:
        await append_to_all(store, "old")
        yield store


def append_to_all(store, text, **options):
    appends = (store.append(id, [Message.user(text)], **options) for id in IDS)
    return asyncio.gather(*appends, return_exceptions=True)


def sql(store, text):
    return store._postgres.link.settings.sql(text)


async def test_they_share_a_commit_and_keep_their_own_terms(server):
    async with filled(server.url) as store:
        await store.append("s9", [])
        await store.append("s11", [Message.user("new")], idempotency_key="k")
        outcomes = await append_to_all(store, "new", expected_sequence=1, idempotency_key="k")
        assert isinstance(outcomes.pop(9), SequenceConflict)
        assert [(meta.id, meta.sequence) for meta in outcomes] == [(id, 2) for id in IDS if id != "s9"]
        assert await ask(server, sql(store, "SELECT count(DISTINCT changed::text) FROM @sessions")) < len(IDS)
        await append_to_all(store, "again", idempotency_key="k")
        await asyncio.gather(*(store.append(id, [State(id, "name")]) for id in IDS))
        for id in IDS:
            assert await texts(store.session(id)) == ["old", "again" if id == "s9" else "new"]
            assert await store.session(id).load_state(key="name") == id
        assert (await store.verify()).ok


async def test_one_session_may_be_in_a_group_many_times(server):
    async with filled(server.url) as store:
        metas = await asyncio.gather(*(store.append("s0", [Message.user(id)]) for id in IDS))
        said = await texts(store.session("s0"))
        assert [said[meta.entry_count - 1] for meta in metas] == IDS
        assert len(said) == len(IDS) + 1


async def test_a_locked_session_holds_up_no_other(server):
    async with filled(server.url) as store:
        other = await asyncpg.connect(server.url)
        await other.execute(sql(store, "BEGIN; SELECT FROM @sessions WHERE id = 's9' FOR UPDATE"))
        tasks = [asyncio.ensure_future(store.append(id, [Message.user("new")])) for id in IDS]
        waiting = tasks.pop(9)
        await asyncio.gather(*tasks)
        assert not waiting.done()
        await other.close()
        assert (await waiting).sequence == 2


@pytest.mark.parametrize("how", ["before", "after", "answer"])
async def test_a_group_that_is_cut_at_any_packet_is_stored_once(server, how):
    async with Proxy(server) as proxy, filled(proxy.url) as store:
        for n in itertools.count(1):
            proxy.fail(n, how)
            assert [meta.sequence for meta in await append_to_all(store, str(n))] == [n + 1] * len(IDS)
            if not proxy.struck:
                break
        proxy.fail(-1, None)
        assert n > 4
        for id in IDS:
            assert await texts(store.session(id)) == ["old", *map(str, range(1, n + 1))]


async def test_a_silent_server_fails_each(server, monkeypatch):
    monkeypatch.setattr(link, "_SLACK_SECONDS", 0.5)
    async with Proxy(server) as proxy, filled(proxy.url, timeout=0.5) as store:
        proxy.is_mute = True
        assert {type(outcome) for outcome in await append_to_all(store, "new")} == {StorageError}
        proxy.is_mute = False
        assert {meta.sequence for meta in await append_to_all(store, "later")} == {2}


@pytest.mark.parametrize("delay", [0, 0.001, 0.004])
async def test_cancelled_appends_are_settled_when_the_cancellation_arrives(server, delay):
    async def write(id):
        with contextlib.suppress(asyncio.CancelledError):
            await store.append(id, [Message.user("new")])
        return await texts(store.session(id))

    async with filled(server.url) as store:
        tasks = [asyncio.ensure_future(write(id)) for id in IDS]
        await asyncio.sleep(delay)
        for task in tasks[::2]:
            task.cancel()
        seen = await asyncio.gather(*tasks, return_exceptions=True)
        await append_to_all(store, "last")
        for id, then in zip(IDS, seen, strict=True):
            if isinstance(then, list):  # Otherwise it was the read that was cancelled.
                assert await texts(store.session(id)) == [*then, "last"]
        assert seen[1::2] == [["old", "new"]] * (len(IDS) // 2)
