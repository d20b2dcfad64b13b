import json
import random

import pytest
from msgspec.structs import replace

from agentstate.compaction.compactor import SummarizingCompactor
from agentstate.context.source import compacted_view
from agentstate.context.valid import valid_view
from agentstate.errors import BudgetTooSmall, InvalidValue
from agentstate.formats import openai_chat
from agentstate.records.entries import Message
from agentstate.records.json_text import dumps
from agentstate.records.parts import Image, Thinking, ToolCall
from benchmarks.coding import coding_session
from benchmarks.retention import recorded, repeated
from tests.spread import LONG

pytestmark = pytest.mark.anyio
TASK = "Fix the invoice export."


def chat(turns, first=0):
    messages = [] if first else [Message.system("Be brief."), Message.user(TASK)]
    for turn in range(first, first + turns):
        messages += [Message.assistant("I am on it. " * 20), Message.user(f"Turn {turn}: " + "go on " * 30)]
    return messages


def work(id, result, **arguments):
    return [Message.assistant(ToolCall(id, "run", arguments)), Message.tool(id, result)]


def text(result):
    return "\n".join(message.text for message in result.messages)


async def test_a_view_within_budget_is_left_alone():
    messages = chat(2)
    result = await SummarizingCompactor().compact(messages)
    assert (result.messages, result.passes, result.summary) == (messages, (), None)


def test_folding_goes_down_to_the_target_and_keeps_both_ends():
    compactor, messages = SummarizingCompactor(4000, target=0.5), chat(100)
    result = compactor.compact_sync(messages)
    assert result.messages[:2] == messages[:2]
    assert result.messages[-1] == messages[-1]
    assert 1500 < result.tokens_after == compactor.count(result.messages) <= 2020
    assert result.removed_count == len(messages) - len(result.messages) + 1
    assert result.passes == ("extractive", "facts")
    assert compactor.compact_sync(messages, overflow=True).tokens_after <= 1020


async def test_stubs_come_first_and_keep_the_facts_of_their_results():
    noise = "nothing to see\n" * 3000
    messages = [
        *chat(0),
        *work("a", f"{noise}order ORD-7731\n{noise}"),
        *work("b", [Image(url="x")]),
        *chat(1, 1),
    ]
    result = await SummarizingCompactor(1500, summarizer=pytest.fail).compact(messages)
    assert (result.passes, result.removed_count) == (("stubs", "facts"), 0)
    assert all(each in text(result) for each in ("position 3", "position 5", "ORD-7731"))


@pytest.mark.parametrize(
    "newest",
    [
        work("a", "word " * 50_000),
        work("a", "ok", content="word " * 50_000),
        work("a", "ok", rows=list(range(50_000))),
        [Message.user("字" * 50_000)],
    ],
)
async def test_a_giant_newest_exchange_is_shortened(newest):
    result = await SummarizingCompactor(2000).compact([*chat(5), *newest])
    assert result.tokens_after <= 1250
    assert result.messages[-1].role == newest[-1].role
    assert b"see position" in dumps(result.messages[-len(newest) :])


async def test_a_budget_that_cannot_be_met_is_an_error():
    compactor = SummarizingCompactor(100)
    for messages in ([Message.system("rule " * 500)], [Message.user("task " * 500), *chat(2, 1)]):
        with pytest.raises(BudgetTooSmall, match="budget is 100"):
            await compactor.compact(messages)


@pytest.mark.parametrize("text_only", [False, True])
async def test_a_list_compacted_again_and_again_keeps_one_summary_and_its_facts(text_only):
    prompts = []

    def scripted(prompt):
        prompts.append(prompt)
        return f"Notes number {len(prompts)}."

    compactor = SummarizingCompactor(2500, anchor=0, summarizer=scripted)
    messages = [*chat(0), Message.user("Never push to main."), *work("a", '{"order_id": "ORD-7731"}')]
    for round in range(1, 6):
        result = await compactor.compact(messages + chat(30, round * 100))
        messages = [replace(each, metadata=None) if text_only else each for each in result.messages]
    assert "Notes number 4." in prompts[4]
    assert text(result).count("[Summary of") == 1
    assert all(each in result.summary for each in (TASK, "Never push", "order_id: ORD-7731", "number 5."))


async def test_a_failing_summariser_is_reported_and_a_wordy_one_is_cut():
    def failing(prompt):
        raise TimeoutError("no answer")

    result = await SummarizingCompactor(2000, summarizer=failing).compact(chat(40))
    assert "extractive" in result.passes
    assert "no answer" in result.summarizer_error
    result = await SummarizingCompactor(2000, summarizer=lambda _: "blah " * 9000).compact(chat(40))
    assert "summary" in result.passes
    assert result.tokens_after <= 1220


async def test_a_handed_in_summary_outlives_a_failure_and_is_used_once():
    async def refuse(entry):
        raise OSError("disk full")

    compactor = SummarizingCompactor(2000)
    compactor.set_summary("Half of it is done.")
    placed = [replace(message, position=at) for at, message in enumerate(chat(40))]
    with pytest.raises(OSError, match="disk full"):
        await compactor._compact(placed, None, (), overflow=False, commit=refuse)
    assert "Half of it is done." in (await compactor.compact(chat(40))).summary
    assert not compactor.has_summary()


@pytest.mark.parametrize(
    "given", [{"normal_budget": 0}, {"anchor": -1}, {"target": 1.5}, {"summarizer": "gpt"}, {"pinned": [1]}]
)
def test_bad_settings_are_named(given):
    with pytest.raises(InvalidValue, match=next(iter(given))):
        SummarizingCompactor(**given)


def random_turn(rng):
    id = f"c{rng.randrange(5)}"
    words = f"item_{rng.randrange(999)} " + "word " * rng.choice([1, 20, 200, 3000])
    call = ToolCall(id, "run", {"input": words[: rng.choice([9, 9000])]})
    return rng.choice(
        [
            [Message.user(words)],
            [Message.user("See", Image(url="x")), Message.assistant("Seen.")],
            [Message.assistant(words)],
            [Message.system("Hurry.")],
            [Message.assistant(call, stop_reason="aborted")],
            [Message.tool(id, words)],
            [Message.assistant(Thinking(words, "signed"), call), Message.tool(id, words)],
            work(id, words),
        ]
    )


@pytest.mark.parametrize("seed", range(12 if LONG else 4))
async def test_any_log_compacted_repeatedly_stays_valid_pinned_and_within_budget(seed):
    rng = random.Random(seed)
    pinned = work("pin", "The pinned result. " * 20)
    compactor = SummarizingCompactor(
        rng.choice([900, 3000, 9000]), anchor=rng.randrange(3), target=rng.choice([0.3, 0.6, 1]),
        pinned=lambda message: message.text == pinned[1].text,
    )  # fmt: skip
    log, entries = [], []

    def append(messages):
        for message in messages:
            log.append(replace(message, position=len(log) + len(entries)))

    async def commit(entry):
        entries.append(replace(entry, position=len(log) + len(entries)))

    append([*chat(2), *pinned, Message.user("Next.")])
    for _ in range(40):
        append(random_turn(rng))
        result = await compactor._compact(
            log, entries[-1] if entries else None, (), overflow=False, commit=commit
        )
        assert compactor.count(result.messages) == result.tokens_after <= compactor.normal_budget
        assert result.messages == compacted_view(log, entries[-1] if entries else None).messages
        assert valid_view(result.messages).repairs == []
        assert all(message in result.messages for message in pinned)
        assert TASK in text(result)
    assert len(entries) > 1


def test_a_coding_session_keeps_what_its_calls_go_back_to():
    kept = repeated(coding_session(200), 6000, lambda text: len(text) // 4)
    assert kept["compactor runs"] > 5
    assert kept["compactor"] >= 0.95 * kept["values"] > kept["sliding window"]


def test_recorded_runs_keep_the_values_that_their_calls_use(shared_data):
    runs = json.loads((shared_data / "data/tau-bench/airline.json").read_bytes())
    runs = runs if LONG else runs[::4]
    kept = recorded([openai_chat.decode(run["traj"]) for run in runs], lambda text: len(text) // 4)
    assert kept["compactor"] >= 0.95 * kept["values"] > kept["masking"]
    assert kept["compactor records"] >= 0.9 * kept["records"] > kept["masking records"]


async def test_a_stray_result_neither_takes_the_anchor_nor_stretches_the_budget():
    messages = [Message.tool("lost", "word " * 3000), Message.user(TASK), *work("a", "word " * 1000)]
    result = await SummarizingCompactor(300).compact(messages)
    assert result.messages[0] == messages[1]
    assert result.tokens_after <= 300
