"""Strands' window, state and guardrails. The model is scripted."""

import runpy
from pathlib import Path

import pytest
from strands import Agent, ToolContext, tool
from strands.agent.conversation_manager import SlidingWindowConversationManager
from strands.hooks import BeforeToolCallEvent

from agentstate import (
    Message,
    NotPaused,
    RunPaused,
    SequenceConflict,
    SyncSessionStore,
    ToolCall,
    Unsupported,
    connect,
)
from agentstate.integrations.strands import AgentStateSessionManager
from tests.integrations.drivers.strands import Scripted, ask_first

pytestmark = pytest.mark.filterwarnings("ignore:The conversation_manager parameter")


def agent_on(store, reply=lambda messages: Message.assistant(f"Re: {messages[-1].text}"), **options):
    manager = AgentStateSessionManager(store, "s")
    window = SlidingWindowConversationManager(window_size=4)
    return Agent(
        Scripted(reply),
        session_manager=manager,
        conversation_manager=window,
        callback_handler=None,
        **options,
    )


def test_the_window_and_state_come_back_and_the_whole_history_stays(location):
    with SyncSessionStore(store := connect(location)) as plain:
        agent, stale = agent_on(store), agent_on(store)
        for word in ("zebra", "two", "three", "four"):
            agent.state.set("last", word)
            agent(word)
        again = agent_on(store)
        assert (again.messages, again.state.get("last")) == (agent.messages, "four")
        assert len(again.messages) == 4
        assert len(plain.session("s").messages()) == 8
        assert (plain.session("s").usage().input_tokens, len(plain.search("zebra"))) == (12, 2)
        with pytest.raises(SequenceConflict, match="make a new Agent"):
            stale("late")
        assert (len(plain.session("s").messages()), plain.session("s").status()) == (8, "idle")


def test_a_guardrail_takes_the_text_out_of_the_store(tmp_path):
    store = connect(tmp_path / "sessions")
    agent_on(store, lambda _: Message.assistant("No.", metadata={"redact": "[blocked]"}))("qzxv7788")
    assert agent_on(store).messages[0]["content"] == [{"text": "[blocked]"}]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"qzxv7788" in path.read_bytes()]


@pytest.mark.parametrize("response", [True, False])
def test_an_interrupt_is_answered_in_strands_own_way_after_a_restart(response):
    store, refunds = connect("memory://"), []

    @tool
    def refund():
        """Refund."""
        refunds.append(1)

    def new_agent():
        agent = agent_on(store, reply, tools=[refund])
        agent.hooks.add_callback(BeforeToolCallEvent, ask_first)
        return agent

    def reply(messages):
        return Message.assistant("Done" if messages[-1].tool_results else ToolCall("c", "refund"))

    [interrupt] = new_agent()("Go").interrupts
    assert len(SyncSessionStore(store).pending()) == 1
    new_agent()([{"interruptResponse": {"interruptId": interrupt.id, "response": response}}])
    assert (len(refunds), SyncSessionStore(store).runs()) == (response, [])


class Shop:
    """An agent that refunds once, behind the given gates, and is made anew for each step."""

    def __init__(self, *gates):
        self.store, self.gates, self.refunds = connect("memory://"), gates, []
        self.desk = SyncSessionStore(self.store)
        self.session = self.desk.session("s")
        self.during = lambda: None

    def parts(self):
        @tool(context=True)
        def refund(tool_context: ToolContext, amount: int):
            """Refund."""
            if all(map(tool_context.interrupt, self.gates)):
                self.refunds.append(amount)
                self.during()
            return "Refunded."

        def reply(messages):
            asks = messages[-1].text == "Go"
            return Message.assistant(ToolCall("c", "refund", {"amount": 900}) if asks else "Done")

        return reply, refund

    def agent(self):
        reply, refund = self.parts()
        return agent_on(self.store, reply, tools=[refund])

    def resume(self):
        agent = self.agent()
        return agent(agent._session_manager.resume_input())


def test_each_interrupt_of_a_call_needs_its_own_approval_and_an_edit_outlasts_them():
    shop = Shop("lead", "finance")
    shop.agent()("Go")
    shop.session.approve("c", arguments={"amount": 5})
    assert [each.name for each in shop.resume().interrupts] == ["finance"]
    with pytest.raises(RunPaused):
        shop.resume()
    [waiting] = shop.desk.pending()
    assert (waiting.status, waiting.arguments, shop.refunds) == ("needs_approval", {"amount": 5}, [])
    shop.session.approve(waiting)
    shop.resume()
    assert shop.refunds == [5]
    with pytest.raises(NotPaused):
        shop.resume()


def test_the_arguments_of_an_interrupted_agent_cannot_be_edited():
    shop = Shop("lead")
    reply, refund = shop.parts()
    child = Agent(
        Scripted(reply), tools=[refund], name="clerk", description="Refunds.", callback_handler=None
    )
    call = Message.assistant(ToolCall("a", "clerk", {"input": "Go"}))
    agent_on(shop.store, lambda _: call, tools=[child.as_tool()])("Ask the clerk")
    with pytest.raises(Unsupported, match="other arguments"):
        shop.session.approve("a", arguments={"input": "Stop"})


@pytest.mark.parametrize("end", ["cancel", "abandon"])
def test_a_run_that_was_ended_at_an_interrupt_takes_a_new_prompt(end):
    shop = Shop("lead")
    shop.agent()("Go")
    getattr(shop.session, end)()
    assert (str(shop.agent()("Hello")).strip(), shop.refunds) == ("Done", [])


def test_an_agent_made_during_anothers_tool_stores_no_result_of_its_own():
    shop, late = Shop(), []
    shop.during = lambda: late.append(shop.agent())
    shop.agent()("Go")
    with pytest.raises(SequenceConflict):
        late[0]("Mine")
    assert [result.text for each in shop.session.messages() for result in each.tool_results] == ["Refunded."]


def test_a_session_that_is_deleted_during_a_tool_stays_deleted():
    shop = Shop()
    shop.during = lambda: shop.desk.delete("s")
    with pytest.raises(Exception, match="was deleted"):
        shop.agent()("Go")
    assert shop.desk.list() == []


def test_the_messages_that_an_agent_begins_with_are_stored_once(tmp_path):
    store = connect(tmp_path / "sessions")
    history = [{"role": role, "content": [{"text": f"line{role}"}]} for role in ("user", "assistant")]
    agent_on(store, messages=history)("Go")
    [log] = (tmp_path / "sessions").rglob("s*.jsonl")
    assert log.read_text().count("lineassistant") == 1


def test_a_failed_turn_stays_ready_and_a_second_agent_is_refused():
    store = connect("memory://")
    agent = agent_on(store, lambda _: 1 / 0)
    with pytest.raises(Exception, match="division"):
        agent("Go")
    assert SyncSessionStore(store).session("s").status() == "ready"
    assert str(agent_on(store)(None)).strip() == "Re: Go"
    with pytest.raises(Unsupported, match="one Agent"):
        Agent(agent.model, session_manager=agent._session_manager)


def test_the_example(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "strands_agent.py", run_name="__main__")
    assert capsys.readouterr().out.split() == [
        "Approving",
        "refund",
        "{'order':",
        "7}",
        "Order",
        "7",
        "is",
        "refunded.",
    ]
