"""Compacting stored sessions, on every backend. The summarisers here are scripted."""

import anyio
import pytest

from agentstate import (
    BlockingSessionStore,
    BudgetTooSmall,
    Compaction,
    InvalidValue,
    LoadOptions,
    Message,
    SessionStore,
    StorageError,
    SummarizingCompactor,
    SyncSessionStore,
    Thinking,
    ToolCall,
    connect,
)
from agentstate.formats import anthropic
from tests.context.validators import check_all

pytestmark = [pytest.mark.anyio, pytest.mark.spread("store_location")]


def chat(count, start=0):
    roles = (Message.user, Message.assistant)
    return [roles[n % 2](f"turn {n}: " + "some plain words " * 12) for n in range(start, start + count)]


def tool_loop(count):
    for n in range(count):
        thinking = Thinking("hm", f"signature{n}", "anthropic")
        yield Message.assistant(thinking, ToolCall(f"c{n}", "read", {"path": f"src/m{n}.py"}))
        yield Message.tool(f"c{n}", "a line of the file\n" * 150)


def small(**options):
    return SummarizingCompactor(normal_budget=1500, overflow_budget=800, **options)


async def test_compacting_appends_one_entry_and_keeps_the_originals(store):
    session, history = store.session("s"), chat(61)
    await session.append(*history)
    result = await session.compact(small())
    *originals, entry = await session.entries()
    assert originals == history == await session.messages()
    assert isinstance(entry, Compaction)
    assert entry.end - entry.start == entry.removed_count == result.removed_count > 0
    assert result.messages == await session.context()
    assert result.tokens_after == small().count(result.messages) <= 1500 < result.tokens_before
    assert (result.messages[0], result.messages[-1]) == (history[0], history[-1])


async def test_context_compacts_only_when_needed_and_the_prefix_holds_in_between(store):
    session, compactor, before, changes = store.session("s"), small(), [], 0
    await session.append(*chat(1))
    for n in range(1, 80, 2):
        await session.append(*chat(2, n))
        view = await session.context(compactor)
        assert compactor.count(view) <= 1500
        changes += view[: len(before)] != before
        before = view
    assert 0 < changes == len(await session.entries(LoadOptions(entry_types=[Compaction]))) < 12
    assert compactor.count(await session.context(compactor, overflow=True)) <= 800


async def test_the_view_and_the_pins_survive_reopening(any_location):
    async with connect(any_location) as store:
        session, history = store.session("s"), chat(61)
        await session.append(*history)
        await session.pin(10)
        await session.pin(21)
        await session.compact(small())
        await session.append(*chat(40, 61))
        view = await session.context(small())
    async with connect(any_location) as store:
        session = store.session("s")
        assert await session.context() == view
        assert history[10] in view and history[21] in view and history[11] not in view
        with pytest.raises(InvalidValue, match="no message that is in view"):
            await session.pin(11)
        await session.pin(10, pinned=False)
        await session.append(*chat(40, 101))
        assert [each in await session.context(small()) for each in (history[10], history[21])] == [
            False,
            True,
        ]


async def test_appends_made_during_the_summary_stay_in_view(store):
    session, late = store.session("s"), chat(2, 61)

    async def summarizer(prompt):
        if late[0] not in await session.messages():
            await session.append(*late)
        return "They chatted."

    await session.append(*chat(61))
    await session.compact(small(summarizer=summarizer))
    view = await session.context()
    assert view[-2:] == late
    assert "They chatted." in view[1].text


async def test_a_rewind_during_the_summary_is_not_summarised_over(store):
    session, history = store.session("s"), chat(61)

    async def summarizer(prompt):
        await session.rewind(3)
        return "They chatted."

    await session.append(*history)
    result = await session.compact(small(summarizer=summarizer))
    assert result.messages == await session.context() == history[:3]


async def test_racing_compactions_write_one_entry(store):
    session = store.session("s")
    await session.append(*chat(61))
    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(session.compact, small())
    assert len(await session.entries(LoadOptions(entry_types=[Compaction]))) == 1


async def test_a_rewind_undoes_a_compaction_and_a_fork_takes_it_along(store):
    session, history = store.session("s"), chat(61)
    await session.append(*history)
    view = await session.context(small())
    assert await (await session.fork()).context() == view
    await session.rewind(61)
    assert await session.context() == history


async def test_rewound_turns_stay_out_of_a_compacted_view(store):
    session = store.session("s")
    await session.append(*chat(1), Message.assistant("WRONG_TURN_1"))
    await session.rewind(1)
    await session.append(*chat(60, 1), Message.assistant("WRONG_TURN_2"))
    await session.rewind(63)
    view = await session.context(small())
    assert view == await session.context()
    assert not any("WRONG" in message.text for message in view)


async def test_reasoning_from_before_a_compaction_goes_and_later_reasoning_stays(store):
    session, loop = store.session("s"), list(tool_loop(11))
    await session.append(Message.user("Fix the bug"), *loop[:-2])
    before = anthropic.to_request(await session.context(SummarizingCompactor(3000, 1500)))["messages"]
    assert "signature" not in str(before)
    assert before[-1]["content"][-1]["type"] == "text", "the tool loop that lost its thinking must be closed"
    await session.append(*loop[-2:])
    view = await session.view()
    after = anthropic.to_request(view.messages)["messages"]
    assert after[: len(before)] == before
    assert after[-2]["content"][0]["signature"] == "signature10"
    assert "reasoning" in {repair.kind for repair in view.repairs}
    check_all(view.messages)


async def test_a_failure_changes_nothing(store):
    class Full(SessionStore):
        save, load, list, delete = store.save, store.load, store.list, store.delete

        async def append(self, *args):
            raise StorageError("disk full")

    meta = await store.append("s", chat(61))
    with pytest.raises(StorageError):
        await Full().session("s").compact(small())
    with pytest.raises(BudgetTooSmall):
        await store.session("s").compact(SummarizingCompactor(10, 5))
    assert await store.session("s").meta() == meta


async def test_an_interrupted_call_is_closed_in_the_view_alone(store):
    session = store.session("s")
    history = [Message.user("Go"), Message.assistant(ToolCall("c", "pay")), Message.user("Hello?")]
    await session.append(*history)
    messages, repairs = await session.view()
    assert [message.role for message in messages] == ["user", "assistant", "tool", "user"]
    assert [(repair.kind, repair.position) for repair in repairs] == [("unanswered_call", 1)]
    assert await session.entries() == history


async def test_the_context_reads_no_more_entries_as_the_log_grows(store):
    read = []

    class Counting(SessionStore):
        save, append, list, delete = store.save, store.append, store.list, store.delete

        async def load(self, id, options=None):
            loaded = await store.load(id, options)
            read[-1] += len(loaded.entries)
            return loaded

    for count in (201, 2001):
        await store.append(str(count), chat(count))
        await store.session(str(count)).compact(small())
        read.append(0)
        await Counting().session(str(count)).context()
    assert 0 < read[1] <= read[0] + 2 < 40


async def test_it_works_through_both_adapters():
    plain = SyncSessionStore(connect("memory://"))
    plain.session("s").append(*chat(61))
    result = plain.session("s").compact(small())
    assert await BlockingSessionStore(plain).session("s").context() == result.messages
