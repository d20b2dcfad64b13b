import asyncio
import runpy
import signal
import sys
from pathlib import Path

import anyio
import pytest

from tests.forks import FRAMEWORKS

pytest.importorskip("pydantic_ai")

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    ToolApproved,
    ToolFailed,
    ToolReturn,
    UserError,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks, ProcessHistory
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from agentstate import InvalidValue, LoadOptions, NotPaused, connect
from agentstate.integrations.pydantic_ai import (
    AgentStateCapability,
    AgentStateConversations,
    ToolOutcomeUnknown,
    idempotency_key,
)
from tests.integrations import pydantic_ai_shop
from tests.integrations.pydantic_ai_shop import shop, turn

pytestmark = [pytest.mark.anyio, pytest.mark.spread("store_location")]


class Effects(list):
    def __init__(self, **once):
        self.once = once

    async def __call__(self, name):
        self.append(name)
        await anyio.sleep(0.01)
        result = self.once.pop(name, f"{name} done")
        if isinstance(result, Exception):
            raise result
        return result


@pytest.fixture
def memory():
    return AgentStateConversations(connect("memory://"))


async def test_turns_are_saved_once_and_results_can_be_carried_on(store):
    conversations, effects = AgentStateConversations(store), Effects()
    agent, conversation = shop(conversations, effects, scope="ann"), Conversation(conversation_id="c")
    for _ in range(3):
        conversation = (await agent.run("track charge", conversation=conversation)).conversation
    assert effects == ["track", "charge"] * 3
    assert await conversations.load("c", scope="ann") == conversation
    assert len(await store.session("c").entries(LoadOptions(entry_types=["message"]))) == 12
    with pytest.raises(ConversationConflict):
        await turn(shop(conversations, effects, scope="bob"), conversations, "track")
    assert len(effects) == 6


async def test_simultaneous_and_late_resumes_use_an_approval_once(store):
    conversations, effects = AgentStateConversations(store), Effects()
    agent = shop(conversations, effects)
    paused = await turn(agent, conversations, "track refund")
    assert [meta.id for meta in (await store.prune(keep=0)).spared] == ["c"]

    def resume():
        approval = paused.output.build_results(approve_all=True)
        return agent.run(conversation=paused.conversation, deferred_tool_results=approval)

    outcomes = await asyncio.gather(resume(), resume(), return_exceptions=True)
    assert sum(isinstance(each, ConversationConflict | ToolOutcomeUnknown) for each in outcomes) == 1
    with pytest.raises(ConversationConflict):
        await resume()
    assert effects == ["track", "refund"]
    assert "refund done" in (await store.session("c").messages())[-1].text
    assert [meta.id for meta in (await store.prune(keep=0)).deleted] == ["c"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
async def test_an_approval_in_a_new_process_then_a_kill_inside_a_tool(tmp_path):
    location, file, effects = str(tmp_path / "agents.db"), tmp_path / "effects", Effects()
    async with connect(location) as store:
        conversations = AgentStateConversations(store)
        agent = shop(conversations, effects)
        await turn(agent, conversations, "refund")
        child = FRAMEWORKS.python(pydantic_ai_shop.__file__, location, file, "track charge")
        assert child.returncode == -signal.SIGKILL, child.stderr
        with pytest.raises(ToolOutcomeUnknown, match="charge"):
            await turn(agent, conversations)
        await conversations.settle("c", "charge", "found")
        assert (await turn(agent, conversations)).output == "track done found"
        assert (file.read_text().split(), effects) == (["refund", "track", "charge"], [])
        assert len(await store.session("c").messages()) == 8
        with pytest.raises(NotPaused):
            await conversations.settle("c", "charge", "again")


@pytest.mark.parametrize(
    ("policy", "charges", "text"), [("retry", 2, "charge done"), ("report", 1, "not known")]
)
@pytest.mark.parametrize(
    "first", [ToolReturn("kept", metadata={"a": 1}), ModelRetry("kept"), ToolFailed("kept")]
)
async def test_known_outcomes_are_replayed_and_unknown_ones_follow_the_policy(
    memory, policy, charges, text, first
):
    effects = Effects(track=first, charge=OSError("down"))
    agent = shop(memory, effects, if_unknown=policy)
    with pytest.raises(OSError, match="down"):
        await turn(agent, memory, "track charge")
    output = (await turn(agent, memory)).output
    assert output.startswith("kept")
    assert text in output
    assert effects == ["track", *["charge"] * charges]


async def test_a_prompt_outlives_a_failed_model_request(memory):
    def down(messages, info):
        raise OSError("down")

    agent = shop(memory, Effects())
    with agent.override(model=pydantic_ai_shop.FunctionModel(down)), pytest.raises(OSError, match="down"):
        await turn(agent, memory, "track")
    assert (await turn(agent, memory)).output == "track done"
    roles = [message.role for message in await memory.store.session("c").messages()]
    assert roles == ["user", "assistant", "tool", "assistant"]


async def test_a_trimmed_history_is_stored_whole(memory):
    agent = shop(memory, Effects(), ProcessHistory(lambda messages: messages[-3:]))
    for _ in range(3):
        await turn(agent, memory, "track")
    assert len((await memory.load("c")).messages) == 12
    assert len(await memory.store.session("c").entries(LoadOptions(entry_types=["message"]))) == 12


async def test_a_streamed_run_is_saved(memory):
    effects = Effects()
    model = TestModel(call_tools=["track"], custom_output_text="In Leeds")
    async with shop(memory, effects).run_stream("Where?", model=model, conversation_id="c") as stream:
        await stream.get_output()
    messages = await memory.store.session("c").messages()
    assert [message.text for message in messages] == ["Where?", "", "track done", "In Leeds"]


async def test_the_example_asks_then_refunds_once(tmp_path, capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/pydantic_ai_approval.py"))["main"]
    for expected in ("needs an approval", "refunded order 7", "refunded already"):
        await main(str(tmp_path / "sessions"))
        assert expected in capsys.readouterr().out


async def test_an_approved_call_that_broke_off_waits_to_be_settled(memory):
    effects = Effects(refund=OSError("down"))
    agent = shop(memory, effects)
    await turn(agent, memory, "refund")
    for error in (OSError, ToolOutcomeUnknown):
        with pytest.raises(error):
            await turn(agent, memory)
    assert effects == ["refund"]
    await memory.settle("c", "refund", retry=True)
    assert (await turn(agent, memory)).output == "refund done"


async def test_disk_grows_linearly(tmp_path):
    conversations, sizes = AgentStateConversations(connect(tmp_path, fsync=False)), []
    agent = shop(conversations, Effects())
    for _ in range(12):
        await turn(agent, conversations, "track")
        sizes.append(sum(file.stat().st_size for file in tmp_path.rglob("*.jsonl")))
    assert 0 < sizes[-1] - sizes[-2] < 1.1 * (sizes[1] - sizes[0])


async def go_on(agent, conversations, prompt=None, **by_hand):
    conversation = await conversations.load("c") or Conversation(conversation_id="c")
    results = DeferredToolResults(**by_hand) if by_hand else None
    return (await agent.run(prompt, conversation=conversation, deferred_tool_results=results)).output


def payer(conversations, paid, *amounts, capabilities=()):
    """An agent whose scripted model pays each amount. The tool asks for approval itself, above 10."""

    def scripted(messages, info):
        if len(messages) == 1:
            calls = zip(amounts, "ab", strict=False)
            return ModelResponse([ToolCallPart("pay", {"amount": each}, id) for each, id in calls])
        return pydantic_ai_shop.scripted(messages, info)

    agent = Agent(
        FunctionModel(scripted),
        output_type=[str, DeferredToolRequests],
        capabilities=[*capabilities, AgentStateCapability(conversations)],
    )

    @agent.tool
    def pay(ctx: RunContext, amount: int):
        if amount > 10 and not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "large"})
        paid.append(amount)
        return f"paid {amount}"

    return agent


@pytest.mark.parametrize(
    ("decision", "by_hand", "amounts", "told"),
    [
        ("reject", True, [], "Rejected"),
        ("approve", False, [100], "paid 100"),
        ("edit", ToolApproved(override_args={"amount": 70}), [40], '{"amount":40}'),
        ("edit", True, [40], '{"amount":40}'),
        (None, False, [], "denied"),
    ],
)
async def test_a_decision_in_the_store_wins_over_one_by_hand(memory, decision, by_hand, amounts, told):
    paid, session = [], memory.store.session("c")
    agent = payer(memory, paid, 100)
    await go_on(agent, memory, "Pay")
    if decision == "reject":
        await session.reject("a")
    elif decision:
        await session.approve("a", arguments={"amount": 40} if decision == "edit" else None)
    assert told in await go_on(agent, memory, approvals={"a": by_hand})
    assert (paid, await session.status()) == (amounts, "idle")


async def test_the_applications_own_arguments_are_not_shown_to_the_model(memory):
    agent = payer(memory, [], 100)
    await go_on(agent, memory, "Pay")
    assert (
        await go_on(agent, memory, approvals={"a": ToolApproved(override_args={"amount": 70})}) == "paid 70"
    )


async def test_a_pause_lasts_until_all_its_calls_are_decided(memory):
    paid, session = [], memory.store.session("c")
    agent = payer(memory, paid, 100, 200)
    await go_on(agent, memory, "Pay")
    await session.approve("a")
    assert (await go_on(agent, memory)).metadata == {"a": {"why": "large"}, "b": {"why": "large"}}
    assert (paid, await session.status()) == ([], "waiting")
    with pytest.raises(UserError, match="unprocessed"):
        await go_on(agent, memory, "Hello?")
    assert await go_on(agent, memory, approvals={"b": True}) == "paid 100 paid 200"
    assert (sorted(paid), await session.status()) == ([100, 200], "idle")


async def test_an_inline_handler_approves_without_a_pause(memory):
    paid = []
    handler = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    assert await go_on(payer(memory, paid, 100, capabilities=[handler]), memory, "Pay") == "paid 100"
    assert (paid, await memory.store.session("c").status()) == ([100], "idle")


@pytest.mark.parametrize("answer", [{"rows": [1]}, "found"])
async def test_a_deferred_call_is_answered_from_the_store_by_its_key(store, answer):
    conversations, keys = AgentStateConversations(store), []

    async def effect(name):
        keys.append(idempotency_key())
        raise CallDeferred({"job": 7})

    agent = shop(conversations, effect)
    for prompt in ("track", None):
        assert (await go_on(agent, conversations, prompt)).metadata == {"track": {"job": 7}}
    assert [(call.status, call.idempotency_key) for call in await store.pending()] == [
        ("needs_answer", *keys)
    ]
    await store.session("c").answer(keys[0], answer)
    assert await go_on(agent, conversations, calls={"track": "by hand"}) == str(answer)
    assert (len(keys), await store.session("c").status()) == (1, "idle")
    with pytest.raises(InvalidValue, match="inside a tool"):
        idempotency_key()


async def test_a_deferral_outlives_a_run_that_broke_off(memory):
    effects = Effects(track=CallDeferred({"job": 7}), charge=OSError("down"))
    agent = shop(memory, effects, if_unknown="retry")
    with pytest.raises(OSError, match="down"):
        await go_on(agent, memory, "track charge")
    assert (await go_on(agent, memory)).metadata == {"track": {"job": 7}}
    assert effects == ["track", "charge", "charge"]


async def test_a_prompt_that_a_pause_kept_from_the_model_is_not_dropped_in_silence(memory):
    agent = shop(memory, Effects(charge=OSError("down")), if_unknown="report")
    with pytest.raises(OSError, match="down"):
        await go_on(agent, memory, "charge refund")
    with pytest.raises(UserError, match="was not sent"):
        await go_on(agent, memory, "track")
    assert [call.tool_name for call in await memory.store.pending()] == ["refund"]


async def test_a_live_turn_is_listed_and_spared(store):
    conversations = AgentStateConversations(store)

    async def scripted(messages, info):
        assert [run.session_id for run in await store.runs(owner="ann")] == ["c"]
        assert [meta.id for meta in (await store.prune(keep=0)).spared] == ["c"]
        with pytest.raises(ConversationConflict, match="live"):
            await go_on(agent, conversations)
        return ModelResponse([TextPart("Hello")])

    agent = Agent(FunctionModel(scripted), capabilities=[AgentStateCapability(conversations, scope="ann")])
    assert await go_on(agent, conversations, "Hi") == "Hello"
    assert await store.runs() == []


async def test_a_branch_drops_a_request_and_keeps_a_call_of_unknown_outcome(memory):
    agent = shop(memory, Effects(charge=OSError("down")))

    async def start_over():
        await memory.branch("c", at=0, expected_revision=(await memory.load("c")).revision)
        return [call.status for call in await memory.store.pending()]

    await go_on(agent, memory, "refund")
    assert (await start_over(), await memory.store.session("c").status()) == ([], "idle")
    with pytest.raises(OSError, match="down"):
        await go_on(agent, memory, "charge")
    assert await start_over() == ["unknown"]


async def test_a_cancelled_pause_runs_nothing(memory):
    agent = shop(memory, effects := Effects())
    await go_on(agent, memory, "refund")
    await memory.store.session("c").cancel()
    assert "cancelled" in (await turn(agent, memory)).output
    assert (effects, await memory.store.session("c").status()) == ([], "idle")


async def test_a_conversation_that_is_deleted_in_a_tool_stays_deleted(memory):
    async def effect(name):
        await memory.delete("c")

    with pytest.raises(ConversationConflict):
        await go_on(shop(memory, effect), memory, "track")
    assert await memory.store.list() == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
async def test_the_pauses_and_effects_that_the_first_release_stored_go_on(tmp_path, released):
    location, file, effects = str(tmp_path / "agents.db"), tmp_path / "effects", Effects()
    program = f"""
import asyncio, runpy, agentstate
assert not hasattr(agentstate, "ToolJournal")
globals().update(runpy.run_path({pydantic_ai_shop.__file__!r}))
async def first():
    conversations = AgentStateConversations(agentstate.connect({location!r}))
    await shop(conversations, None).run("refund", conversation=Conversation(conversation_id="paused"))
    await shop(conversations, None).run("refund", conversation=Conversation(conversation_id="c"))
    await main({location!r}, {str(file)!r}, "track charge")
asyncio.run(first())
"""
    child = FRAMEWORKS.python("-c", program, package=released)
    assert child.returncode == -signal.SIGKILL, child.stderr
    async with connect(location) as store:
        conversations = AgentStateConversations(store)
        agent = shop(conversations, effects)
        with pytest.raises(ToolOutcomeUnknown, match="charge"):
            await turn(agent, conversations)
        await agent.run(conversation=await conversations.load("paused"))
        waiting = {call.tool_name: call.status for call in await store.pending()}
        assert waiting == {"charge": "unknown", "refund": "needs_approval"}
        await conversations.settle("c", "charge", "found")
        await store.session("paused").approve("refund")
        assert (await turn(agent, conversations)).output == "track done found"
        assert (await agent.run(conversation=await conversations.load("paused"))).output == "refund done"
        assert (file.read_text().split(), effects) == (["refund", "track", "charge"], ["refund"])
        assert await store.runs() == []


async def test_an_approved_tool_that_asks_again_waits_again(memory):
    agent = shop(memory, effects := Effects(refund=ApprovalRequired()))
    await go_on(agent, memory, "refund")
    await memory.store.session("c").approve("refund")
    for _ in range(2):
        await go_on(agent, memory)
        assert [call.status for call in await memory.store.pending()] == ["needs_approval"]
    assert "denied" in await go_on(agent, memory, approvals={"refund": False})
    assert effects == ["refund"]


@pytest.mark.parametrize("is_outer", [True, False])
async def test_an_error_that_a_hook_recovers_from_is_an_outcome(memory, is_outer):
    hooks = Hooks(tool_execute_error=lambda ctx, **details: "recovered")
    capabilities = [hooks, AgentStateCapability(memory)]
    agent = Agent(TestModel(), capabilities=capabilities if is_outer else capabilities[::-1])

    @agent.tool_plain
    def charge():
        raise OSError("down")

    assert "recovered" in await go_on(agent, memory, "Pay")
    assert await memory.store.session("c").status() == "idle"


async def test_a_streamed_run_pauses_and_goes_on_with_the_stores_decision(memory):
    agent, model = shop(memory, effects := Effects()), TestModel(call_tools=["refund"])
    async with agent.run_stream("Refund", model=model, conversation_id="c") as stream:
        await stream.get_output()
    [call] = await memory.store.pending()
    await memory.store.session("c").approve(call)
    async with agent.run_stream(model=model, conversation=await memory.load("c")) as stream:
        assert "refund done" in await stream.get_output()
    assert (effects, await memory.store.session("c").status()) == (["refund"], "idle")
