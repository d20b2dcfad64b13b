import json

import pytest

from agentstate import FormatError, Image, Message, Text, Thinking, ToolCall, ToolResult, UnknownPart, Usage
from agentstate.formats import langchain


def item(kind, content, **fields):
    return {"type": kind, "data": {"content": content, "additional_kwargs": {}, "id": None, **fields}}


BLOCKS = [
    "bare",
    {"type": "text", "text": "Hi", "index": 0},
    {"type": "reasoning", "reasoning": "Hm", "extras": {}},
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA==", "detail": "low"}},
    {"no": "type"},
]
USAGE = {"input_tokens": 10, "output_tokens": 2, "input_token_details": {"cache_read": 4}}
ITEMS = [
    item("human", BLOCKS),
    item(
        "ai",
        "Looking.",
        tool_calls=[{"name": "f", "args": {"a": {}}, "id": None}],
        invalid_tool_calls=[{"name": None, "args": "{", "id": "c2", "error": "bad"}],
        usage_metadata=USAGE,
        response_metadata={"model_name": "m"},
    ),
    item("tool", [{"type": "text", "text": "No."}], tool_call_id="c2", status="error", name=None),
    item("ai", [], tool_calls=[]),
    item("AIMessageChunk", "", tool_calls=[{"name": "f", "args": {}, "id": "c", "type": "tool_call"}]),
    item("chat", "Hello", role="critic"),
    item("function", "4", name="f"),
    {"lc": 1, "type": "constructor", "id": ["langchain", "SystemMessage"], "kwargs": {"content": ""}},
]


def test_items_come_back_exactly():
    assert langchain.encode(langchain.decode(ITEMS)) == ITEMS


def test_parts_are_typed():
    human, ai, tool, *_ = langchain.decode(ITEMS)
    assert [type(part) for part in human.parts] == [Text, Text, Thinking, Image, UnknownPart]
    assert [(call.name, call.invalid_arguments) for call in ai.tool_calls] == [("f", None), ("", "{")]
    assert (ai.text, ai.model, ai.usage) == ("Looking.", "m", Usage(6, 2, 4))
    assert tool.parts == [ToolResult("c2", [Text("No.")], is_error=True)]


@pytest.mark.parametrize("name", ["image", "tools", "tools_dumpd"])
def test_samples_come_back_exactly(shared_data, name):
    items = json.loads((shared_data / f"samples/frameworks/langchain_{name}.json").read_text("utf-8"))
    messages = langchain.decode(items)
    assert langchain.encode(messages) == items
    assert not any(isinstance(part, UnknownPart) for message in messages for part in message.parts)


def test_langchain_reads_a_translation():
    core = pytest.importorskip("langchain_core.messages")
    messages = [
        Message.user("Hi"),
        Message.assistant("Wait.", ToolCall("c", "f", {"a": 1})),
        Message.tool("c", "2"),
    ]
    assert core.messages_from_dict(langchain.encode(messages)) == [
        core.HumanMessage("Hi"),
        core.AIMessage("Wait.", tool_calls=[{"name": "f", "args": {"a": 1}, "id": "c"}]),
        core.ToolMessage("2", tool_call_id="c"),
    ]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (item("remove", ""), "remove"),
        (item("tool", ""), "tool_call_id"),
        (item("ai", 3), "content"),
        (3, "object"),
    ],
)
def test_bad_input_names_its_cause(bad, cause):
    with pytest.raises(FormatError, match=cause):
        langchain.decode([bad])
