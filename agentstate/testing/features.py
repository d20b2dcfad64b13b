"""The features of `Session`, which every store gets from its five operations."""

import asyncio
import dataclasses
import random

import anyio
import pytest

from agentstate import InvalidValue, Message, SequenceConflict, SessionNotFound, SessionStore, Usage
from agentstate.testing.base import ContractPart, said, texts_of


@dataclasses.dataclass
class _Plan:
    steps: list[str]


class FeatureTests(ContractPart):
    async def test_an_unwritten_session_reads_as_empty(self, store: SessionStore) -> None:
        session = store.session("s")
        assert (await session.messages(), await session.entries(), await session.labels()) == ([], [], [])
        assert await session.load_state() is None
        assert ((await session.meta()).sequence, (await session.usage()).requests) == (0, 0)
        assert await store.list() == []

    async def test_the_latest_state_under_each_key_counts(self, store: SessionStore) -> None:
        session = store.session("s")
        meta = await session.save_state({"turn": 1}, Message.user("a"))
        assert (meta.sequence, meta.entry_count) == (1, 2)
        await session.save_state(_Plan(["pack"]), key="plan")
        await session.save_state({"turn": 2})
        assert await session.load_state() == {"turn": 2}
        assert await session.load_state(_Plan, key="plan") == _Plan(["pack"])
        assert await session.load_state(key="pla") is None
        with pytest.raises(InvalidValue, match="_Plan"):
            await session.load_state(_Plan)

    async def test_labels_point_into_the_log(self, store: SessionStore) -> None:
        session = store.session("s")
        await session.append(*said("a", "b"))
        await session.label("first", 0)
        await session.label("here")
        with pytest.raises(InvalidValue, match="target"):
            await session.label("beyond", 4)
        found = [(label.text, label.target, label.position) for label in await session.labels()]
        assert found == [("first", 0, 2), ("here", None, 3)]

    async def test_update_changes_only_what_it_names(self, store: SessionStore) -> None:
        session = store.session("s")
        await session.update(title="T", owner="u", metadata={"a": 1, "b": 2})
        await session.append(*said("a"))
        meta = await session.update(metadata={"c": None}, drop_metadata=["a", "absent"])
        assert (meta.title, meta.owner, meta.metadata) == ("T", "u", {"b": 2, "c": None})
        await session.update(owner=None)
        assert await store.list(owner="u") == []
        assert await texts_of(store) == ["a"]

    async def test_usage_counts_what_was_rewound(self, store: SessionStore) -> None:
        session = store.session("s")
        reply = Message.assistant("b", usage=Usage(1, 2, 3, 4), cost=0.25)
        await session.append(Message.user("a"), reply, reply)
        await session.rewind(1)
        usage = await session.usage()
        assert (usage.output_tokens, usage.total_tokens, usage.cost, usage.requests) == (4, 20, 0.5, 2)

    async def test_a_fork_outlives_its_parent(self, store: SessionStore) -> None:
        parent = store.session("s")
        await parent.append(*said(*"abcde"))
        await parent.update(title="T", owner="u")
        fork = await parent.fork(3)
        await fork.append(*said("x"))
        assert await texts_of(store) == [*"abcde"]
        await store.delete("s")
        assert await texts_of(store, fork.id) == [*"abcx"]
        [meta] = await store.list(parent_id="s")
        assert (meta.id, meta.title, meta.owner, meta.parent_position) == (fork.id, "T", "u", 3)

    async def test_a_fork_overwrites_nothing_and_invents_nothing(self, store: SessionStore) -> None:
        with pytest.raises(SessionNotFound):
            await store.session("s").fork()
        for id in ("s", "taken"):
            await store.append(id, said(id))
        with pytest.raises(SequenceConflict):
            await store.session("s").fork(id="taken")
        with pytest.raises(InvalidValue):
            await store.session("s").fork(2)
        assert await texts_of(store, "taken") == ["taken"]
        assert len(await store.list()) == 2

    async def test_rewinds_agree_with_a_plain_model(self, store: SessionStore) -> None:
        rng, session = random.Random(0), store.session("s")
        pasts: list[tuple[list[str], int | None]] = [([], None)]  # The session at each length of its log.
        for step in range(60):
            texts, state = pasts[-1]
            action = rng.choices(["say", "state", "rewind"], [6, 2, 2])[0]
            if action == "say":
                await session.append(*said(str(step)))
                texts = [*texts, str(step)]
            elif action == "state":
                await session.save_state(state := step)
            else:
                await session.rewind(to := rng.randrange(len(pasts) // 2, len(pasts)))
                texts, state = pasts[to]
            pasts.append((texts, state))
            last = rng.choice([None, 0, 1, 3, 8])
            assert [message.text for message in await session.messages(last)] == texts[::-1][:last][::-1]
            assert await session.load_state() == state
        assert len(await session.entries()) == 60
        with pytest.raises(InvalidValue):
            await session.rewind(61)

    async def test_follow_yields_each_entry_once_in_order(self, store: SessionStore) -> None:
        session, entries = store.session("s"), said(*"abcd")
        follower = session.follow(-1, poll_interval=0.001)
        first = asyncio.ensure_future(anext(follower))
        await asyncio.sleep(0.01)
        with anyio.fail_after(20):
            await session.append(*entries[:2])
            assert await first == entries[0]
            await session.append(*entries[2:])
            assert [await anext(follower) for _ in range(3)] == entries[1:]
            assert await anext(session.follow(2)) == entries[3]

    @pytest.mark.parametrize("how", ["replaced", "deleted", "made again"])
    async def test_follow_notices_that_its_log_is_gone(self, store: SessionStore, how: str) -> None:
        meta = await store.append("s", said("a"))
        follower = store.session("s").follow(-1, poll_interval=0.001)
        await anext(follower)
        await (store.save("s", meta, said("x", "y")) if how == "replaced" else store.delete("s"))
        if how == "made again":
            await store.append("s", said("x", "y"))
        with anyio.fail_after(20), pytest.raises(SequenceConflict):
            await anext(follower)
