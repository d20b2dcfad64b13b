"""Batches, sequences, idempotency keys, replacing and deleting."""

from collections.abc import Iterator
from datetime import UTC, datetime

import pytest

from agentstate import (
    Message,
    SequenceConflict,
    SessionEntry,
    SessionMeta,
    SessionNotFound,
    SessionStore,
    Unsupported,
)
from agentstate.testing.base import ContractPart, said, texts_of


class WriteTests(ContractPart):
    async def test_each_write_raises_the_sequence_by_one(self, store: SessionStore) -> None:
        first = await store.append("s", said("a", "b"))
        second = await store.append("s", said("c"))
        third = await store.update("s", title="T")
        fourth = await store.save("s", third, said("d"))
        counts = [(meta.sequence, meta.entry_count) for meta in (first, second, third, fourth)]
        assert counts == [(1, 2), (2, 3), (3, 3), (4, 1)]
        assert fourth.created_at == first.created_at
        assert (await store.load("s")).meta == fourth
        assert await store.list() == [fourth]

    async def test_order_comes_from_positions_not_clocks(self, store: SessionStore) -> None:
        for year in (2030, 2010, 2020):
            entry = Message.user(str(year), timestamp=datetime(year, 1, 1, tzinfo=UTC), position=9)
            await store.append("s", [entry])
        assert await texts_of(store) == ["2030", "2010", "2020"]
        assert [entry.position for entry in (await store.load("s")).entries] == [0, 1, 2]

    async def test_a_missing_session_is_not_made_by_looking(self, store: SessionStore) -> None:
        with pytest.raises(SessionNotFound):
            await store.load("s")
        assert await store.delete("s") is False
        assert await store.list() == []

    async def test_a_batch_whose_source_fails_writes_nothing(self, store: SessionStore) -> None:
        def failing() -> Iterator[SessionEntry]:
            yield Message.user("half")
            raise ZeroDivisionError

        meta = await store.append("s", iter(said("a")))
        with pytest.raises(ZeroDivisionError):
            await store.append("s", failing())
        with pytest.raises(ZeroDivisionError):
            await store.save("s", meta, failing())
        assert await texts_of(store) == ["a"]
        assert (await store.load("s")).meta == meta

    async def test_a_stale_expected_sequence_is_refused(self, store: SessionStore) -> None:
        if not self.expected_sequences:
            with pytest.raises(Unsupported):
                await store.append("s", said("a"), expected_sequence=0)
            assert await store.list() == []
            return
        with pytest.raises(SequenceConflict):
            await store.append("s", said("early"), expected_sequence=1)
        assert await store.list() == []
        await store.append("s", said("a"), expected_sequence=0)
        await store.append("s", said("b"), expected_sequence=1)
        for stale in (0, 1, 3):
            with pytest.raises(SequenceConflict) as caught:
                await store.append("s", said("stale"), expected_sequence=stale)
            assert (caught.value.session_id, caught.value.expected, caught.value.actual) == ("s", stale, 2)
        assert await texts_of(store) == ["a", "b"]

    async def test_save_replaces_only_what_the_caller_has_seen(self, store: SessionStore) -> None:
        seen = await store.save("s", SessionMeta("s", "Old", owner="u"), said("a", "b"))
        current = await store.append("s", said("c"))
        assert (current.title, current.owner) == ("Old", "u")
        for stale in (seen, SessionMeta("s")):
            with pytest.raises(SequenceConflict):
                await store.save("s", stale, said("stale"))
        assert await texts_of(store) == ["a", "b", "c"]
        current.title = "New"
        assert (await store.save("s", current, said("x"))).title == "New"
        await store.append("s", said("y"))
        assert await texts_of(store) == ["x", "y"]

    async def test_what_was_loaded_can_be_saved_under_a_new_id(self, store: SessionStore) -> None:
        for text in "abc":
            await store.append("s", said(text))
        meta, entries = await store.load("s")
        copy = await store.save("copy", meta, iter(entries))  # A fork gives them this way.
        assert (copy.id, copy.updated_at, copy.created_at) == ("copy", meta.updated_at, meta.created_at)
        assert await store.load("copy") == (copy, entries)
        assert (await store.load("s")).meta == meta

    async def test_a_deleted_session_leaves_nothing_to_its_successor(self, store: SessionStore) -> None:
        await store.save("s", SessionMeta("s", "Old"), said("old"))
        await store.append("other", said("kept"))
        assert [await store.delete("s"), await store.delete("s")] == [True, False]
        assert [meta.id for meta in await store.list()] == ["other"]
        with pytest.raises(SessionNotFound):
            await store.load("s")
        assert (await store.append("s", said("new"))).title == ""
        assert (await texts_of(store), await texts_of(store, "other")) == (["new"], ["kept"])

    @pytest.mark.parametrize("by", ["append", "save"])
    async def test_a_sequence_stays_stale_after_deletion(self, store: SessionStore, by: str) -> None:
        self.needs("expected_sequences", "sequences_survive_deletion")
        old = await store.append("s", said("old"))
        await store.delete("s")
        with pytest.raises(SequenceConflict):
            await store.save("s", old, said("stale"))
        if by == "append":
            await store.append("s", said("new"), expected_sequence=0)
        else:
            await store.save("s", SessionMeta("s"), said("new"))
        with pytest.raises(SequenceConflict):
            await store.append("s", said("stale"), expected_sequence=old.sequence)
        with pytest.raises(SequenceConflict):
            await store.save("s", old, said("stale"))
        assert await texts_of(store) == ["new"]

    async def test_a_repeated_key_writes_nothing(self, store: SessionStore) -> None:
        if not self.idempotency_keys:
            with pytest.raises(Unsupported):
                await store.append("s", said("a"), idempotency_key="k")
            assert await store.list() == []
            return
        keys = ["k", "K", "k\0", "\ud83d", '"\n', "k" * 2000]
        metas = [await store.append("s", said("first"), idempotency_key=key) for key in keys]
        for key in keys:
            assert await store.append("s", said("again"), idempotency_key=key) == metas[-1]
        assert await texts_of(store) == ["first"] * len(keys)

    async def test_a_key_belongs_to_one_life_of_one_session(self, store: SessionStore) -> None:
        self.needs("idempotency_keys")
        await store.append("s", said("old"), idempotency_key="k")
        await store.append("other", said("other"), idempotency_key="k")
        await store.delete("s")
        await store.append("s", said("new"), idempotency_key="k")
        assert (await texts_of(store), await texts_of(store, "other")) == (["new"], ["other"])

    async def test_a_key_is_remembered_across_save_and_close(self, store: SessionStore) -> None:
        self.needs("idempotency_keys")
        await store.append("s", said("a"), idempotency_key="k")
        for _ in range(2):
            saved = await store.save("s", *await store.load("s"))
        await store.close()
        assert await store.append("s", said("a"), idempotency_key="k") == saved
        assert await texts_of(store) == ["a"]

    async def test_a_retry_is_no_conflict_and_a_conflict_spends_no_key(self, store: SessionStore) -> None:
        self.needs("expected_sequences", "idempotency_keys")
        first = await store.append("s", said("a"), 0, "k1")
        assert await store.append("s", said("a"), 0, "k1") == first
        with pytest.raises(SequenceConflict):
            await store.append("s", said("b"), 0, "k2")
        await store.append("s", said("b"), 1, "k2")
        assert await texts_of(store) == ["a", "b"]
