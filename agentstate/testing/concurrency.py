"""Many writers, and cancelled ones."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable

import anyio
import pytest

from agentstate import SequenceConflict, SessionMeta, SessionStore
from agentstate.testing.base import ContractPart, said, texts_of

Write = Callable[[], Awaitable[object]]


async def _write_batches(store: SessionStore, writer: int, count: int) -> list[int]:
    batches = (said(*[f"{writer} {number}"] * 3) for number in range(count))
    return [(await store.append("s", batch)).sequence for batch in batches]


async def _check_batches(store: SessionStore, sequences: list[list[int]]) -> None:
    """Each batch is whole, and stands where the sequence that its writer was given says."""
    written = sorted(
        (sequence, f"{writer} {number}")
        for writer, own in enumerate(sequences)
        for number, sequence in enumerate(own)
    )
    assert [sequence for sequence, _ in written] == [*range(1, len(written) + 1)]
    assert await texts_of(store) == [text for _, text in written for _ in range(3)]


async def _cancel_by_timeout(write: Write, step: int) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(step * step / 10_000):
            await write()


async def _cancel_by_scope(write: Write, step: int) -> None:
    with anyio.move_on_after(step * step / 10_000):
        await write()


async def _cancel_repeatedly(write: Write, step: int) -> None:
    task = asyncio.ensure_future(write())
    for _ in range(step):
        await asyncio.sleep(0)
    while task.cancel():
        await asyncio.sleep(0)
    if not task.cancelled():
        task.result()


class ConcurrencyTests(ContractPart):
    async def test_tasks_lose_nothing_and_readers_see_whole_batches(self, store: SessionStore) -> None:
        writers = asyncio.gather(*(_write_batches(store, writer, 3) for writer in range(16)))
        seen = []
        while not writers.done():
            seen.append(await texts_of(store))
            await asyncio.sleep(0.001)
        await _check_batches(store, await writers)
        final = await texts_of(store)
        assert all(len(texts) % 3 == 0 and texts == final[: len(texts)] for texts in seen)

    async def test_threads_with_their_own_loops_lose_nothing(self, store: SessionStore) -> None:
        self.needs("several_loops")

        def write(writer: int) -> list[int]:
            return asyncio.run(_write_batches(store, writer, 10))

        await _check_batches(store, await asyncio.gather(*(asyncio.to_thread(write, n) for n in range(4))))

    @pytest.mark.parametrize("by", ["append", "save"])
    async def test_one_of_many_racing_writers_wins(self, store: SessionStore, by: str) -> None:
        if by == "append":
            self.needs("expected_sequences")
        for sequence in (0, 1):
            meta = SessionMeta("s", sequence=sequence)
            writes = (
                store.append("s", said(text), sequence)
                if by == "append"
                else store.save("s", meta, said(text))
                for text in "abcdefgh"
            )
            results = await asyncio.gather(*writes, return_exceptions=True)
            kinds = [type(result) for result in results]
            assert (kinds.count(SessionMeta), kinds.count(SequenceConflict)) == (1, 7)
            assert (await texts_of(store))[-1] == "abcdefgh"[kinds.index(SessionMeta)]

    async def test_racing_retries_write_once(self, store: SessionStore) -> None:
        self.needs("idempotency_keys")
        await asyncio.gather(*(store.append("s", said(key), idempotency_key=key) for key in "ab" * 8))
        assert sorted(await texts_of(store)) == ["a", "b"]

    async def test_racing_updates_and_appends_all_count(self, store: SessionStore) -> None:
        updates = (store.update("s", metadata={key: 1}) for key in "abcdef")
        await asyncio.gather(*updates, *(store.append("s", said(text)) for text in "abcdef"))
        assert sorted((await store.load("s")).meta.metadata) == sorted(await texts_of(store)) == [*"abcdef"]

    @pytest.mark.parametrize("cancel", [_cancel_by_timeout, _cancel_by_scope, _cancel_repeatedly])
    async def test_a_cancelled_write_is_whole_or_absent_and_never_overtaken(
        self, store: SessionStore, cancel: Callable[[Write, int], Awaitable[None]]
    ) -> None:
        batch = said(*["cancelled" * 500] * 40)
        for step in range(10):
            id = f"s{step}"
            await cancel(lambda: store.append(id, batch), step)  # noqa: B023 (it runs before the next step)
            with anyio.fail_after(20):
                await store.append(id, said("next"))
        await asyncio.sleep(0.05)  # Time for a write that was left running to land.
        for step in range(10):
            texts = await texts_of(store, f"s{step}")
            runs = [(text[:9], len([*run])) for text, run in itertools.groupby(texts)]
            assert runs in ([("next", 1)], [("cancelled", 40), ("next", 1)])

    async def test_cancelling_some_writers_spares_the_others(self, store: SessionStore) -> None:
        tasks = [asyncio.ensure_future(store.append("s", said(str(n), str(n)))) for n in range(20)]
        await asyncio.sleep(0)
        for task in tasks[::2]:
            task.cancel()
        await asyncio.wait(tasks)
        texts = await texts_of(store)
        assert all(isinstance(task.result(), SessionMeta) for task in tasks[1::2])
        assert texts[::2] == texts[1::2]
        assert all(texts.count(str(n)) in ((2,) if n % 2 else (0, 2)) for n in range(20))
