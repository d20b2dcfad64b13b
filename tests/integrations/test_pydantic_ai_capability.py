import asyncio
import runpy
import signal
import sys
from pathlib import Path

import anyio
import pytest

pytest.importorskip("pydantic_ai")

from pydantic_ai import ModelRetry, ToolFailed, ToolReturn
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict
from pydantic_ai.models.test import TestModel

from agentstate import LoadOptions, NotPaused, connect
from agentstate.integrations.pydantic_ai import AgentStateConversations, ToolOutcomeUnknown
from tests.integrations import pydantic_ai_shop
from tests.integrations.pydantic_ai_shop import shop, turn

pytestmark = pytest.mark.anyio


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
        command = [sys.executable, "-m", pydantic_ai_shop.__name__, location, str(file), "track charge"]
        child = await anyio.run_process(command, check=False)
        assert child.returncode == -signal.SIGKILL, child.stderr.decode()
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
