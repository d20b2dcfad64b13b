"""The recall tool, on every backend and through the providers' SDKs with a scripted model."""

import json
import random
import re

import anthropic
import openai
import pydantic
import pytest

import agentstate
from agentstate import Compaction, Custom, InvalidValue, Message, State
from agentstate.compaction.recall import recall_tool
from agentstate.context.transcript import render
from agentstate.records.parts import ToolCall
from tests.stand_in import Reply, StandIn

pytestmark = [pytest.mark.anyio, pytest.mark.spread("store_location")]

MORE = re.compile(r"\n\n\[There is more: call recall with start=(\d+), end=(\d+), offset=(\d+)\.\]$")


async def read_all(tool, limit, start, end):
    """Follow the pages as a model would, and put them together."""
    text, offset = "", 0
    while True:
        page = await tool(start=start, end=end, offset=offset)
        assert len(page) <= limit
        text += ("\n\n" if text and not offset else "") + MORE.sub("", page)
        if not (more := MORE.search(page)):
            return text
        start, end, offset = map(int, more.groups())


async def test_it_gives_the_originals_and_nothing_else(store):
    await store.session("s").append(
        Message.user("Find \ud800 it"),
        State({"key": "HIDDEN"}),
        Message.assistant(ToolCall("c", "find", {"id": 7})),
        Custom("note", "HIDDEN"),
        Message.tool("c", "found", metadata={"key": "HIDDEN"}),
        Compaction("HIDDEN", 0, 5),
    )
    tool = recall_tool(store, "s")
    assert await tool(start="4", end=None) == "[#4 tool]\nResult of c: found"
    assert await tool(start=0, end=10**30) == (
        '[#0 user]\nFind \ufffd it\n\n[#2 assistant]\nCall c: find {"id": 7}\n\n[#4 tool]\nResult of c: found'
    )
    assert "no message from position 1 to 1" in await tool(start=1)


async def test_pages_add_up_to_the_live_history_whatever_was_rewound(store):
    session, tool, chance = store.session("s"), recall_tool(store, "s", 400), random.Random(3)
    for round in range(12):
        sizes = chance.choices([0, 10, 100, 900], k=8)
        meta = await session.append(*(Message.user(f"{round} " + "x" * size) for size in sizes))
        if round % 3:
            await session.rewind(chance.randint(max(meta.entry_count - 14, 1), meta.entry_count))
        if round == 7:
            await session.rewind(meta.entry_count)  # Undoes the rewind before it.
        start = chance.randrange(meta.entry_count)
        end = start + chance.randrange(60)
        live = [render(message) for message in await session.messages() if start <= message.position <= end]
        text = await read_all(tool, 400, start, end)
        assert text == "\n\n".join(live) if live else text.startswith("There is no message")
    assert await read_all(tool, 400, 0, 999) == "\n\n".join(map(render, await session.messages()))


async def test_a_huge_range_reads_little(store, monkeypatch):
    await store.append("s", [Message.user("x" * 100)] * 3000)
    load, read = store.load, []

    async def counting(id, options=None):
        loaded = await load(id, options)
        read.extend(loaded.entries)
        return loaded

    monkeypatch.setattr(store, "load", counting)
    assert MORE.search(await recall_tool(store, "s")(start=0, end=2999))
    assert 0 < len(read) < 150


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({}, "missing required field `start`"),
        ({"start": "first"}, "Expected `int`"),
        ({"start": "\ud800"}, "takes start, end (optional), offset (optional)"),
        ({"start": True}, "Expected `int`"),
        ({"start": -1}, ">= 0"),
        ({"start": 10**400}, "from 0 to 1"),
        ({"start": 1, "end": 0}, "end must be 1 or more"),
        ({"start": 0, "offset": 99}, "less than 11"),
        ({"start": 0, "self": 1}, "unknown field `self`"),
        ({"start": 0, "\ud800" * 9000: 1}, "unknown field"),
    ],
)
async def test_wrong_arguments_get_advice(arguments, advice):
    store = agentstate.connect("memory://")
    await store.append("s", [Message.user("a"), Message.assistant("b")])
    answer = await recall_tool(store, "s")(**arguments)
    assert advice in answer
    assert len(answer.encode()) < 800


async def test_an_empty_session_and_a_wrong_limit(store):
    assert "no messages" in await recall_tool(store, "s")(start=0)
    with pytest.raises(InvalidValue, match="max_chars"):
        recall_tool(store, "s", 10)


def ask_openai(model, tool, streamed):
    request = {"model": "scripted", "messages": [], "tools": [tool.for_openai_chat()]}
    with openai.OpenAI(**model.openai_options) as client:
        if streamed:
            with client.chat.completions.stream(**request) as stream:
                reply = stream.get_final_completion()
        else:
            reply = client.chat.completions.create(**request)
    assert model.requests[0]["tools"][0]["function"]["parameters"] == tool.parameters
    message = reply.choices[0].message
    return message.content, json.loads(message.tool_calls[0].function.arguments)


def ask_anthropic(model, tool, streamed):
    request = {"model": "scripted", "max_tokens": 99, "messages": [], "tools": [tool.for_anthropic()]}
    with anthropic.Anthropic(**model.anthropic_options) as client:
        if streamed:
            with client.messages.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(**request)
    assert model.requests[0]["tools"][0]["input_schema"] == tool.parameters
    return reply.content[0].text, reply.content[1].input


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("ask", [ask_openai, ask_anthropic])
def test_a_synchronous_agent_calls_it_through_an_sdk(ask, streamed):
    store = agentstate.connect("memory://")
    agentstate.SyncSessionStore(store).append("s", [Message.user("The code is 4711")])
    tool = recall_tool(store, "s")
    with StandIn(Reply("Let me look\nthat up.", [ToolCall("c", "recall", {"start": 0})])) as model:
        text, arguments = ask(model, tool, streamed)
    assert text == "Let me look\nthat up."
    assert tool.call_sync(**arguments) == "[#0 user]\nThe code is 4711"


def test_the_definitions_fit_the_sdks_types():
    tool = recall_tool(agentstate.connect("memory://"), "s")
    assert tool.parameters["required"] == ["start"]
    assert list(tool.parameters["properties"]) == ["start", "end", "offset"]
    for kind, definition in [
        (openai.types.chat.ChatCompletionFunctionToolParam, tool.for_openai_chat()),
        (openai.types.responses.FunctionToolParam, tool.for_openai_responses()),
        (anthropic.types.ToolParam, tool.for_anthropic()),
    ]:
        assert pydantic.TypeAdapter(kind).validate_python(definition) == definition
