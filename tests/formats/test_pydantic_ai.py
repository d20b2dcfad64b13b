import json

import pytest

from agentstate import FormatError, Image, Text, ToolCall, Usage
from agentstate.formats import pydantic_ai

IMAGE = {"kind": "binary", "data": "-__-", "media_type": "image/png", "identifier": "x"}


def request(*parts):
    return {"kind": "request", "parts": list(parts), "timestamp": None}


def result(content):
    return {"part_kind": "tool-return", "tool_name": "look", "tool_call_id": "c1", "content": content}


def call(args):
    return {"part_kind": "tool-call", "tool_name": "look", "tool_call_id": "c1", "args": args}


HISTORY = [
    request(
        *[{"part_kind": "user-prompt", "content": each} for each in (["see", IMAGE], [{"kind": "new"}], [])]
    ),
    {
        "kind": "response",
        "parts": [*map(call, [{"a": 1}, '{"a":  1}', "{", "", None]), {"part_kind": "compaction"}],
        "usage": {"input_tokens": 10, "cache_read_tokens": 4, "output_tokens": 2},
        "timestamp": "2025-01-02T03:04:05+02:00",
    },
    request(*map(result, ["1", 1, True, None, {"a": []}, IMAGE, [IMAGE, None, "b"]])),
    request({"part_kind": "system-prompt", "content": ""}),
    request(),
]


def canonical(value):
    return json.dumps(value, sort_keys=True)


def test_parts_are_typed_and_come_back_exactly():
    messages = pydantic_ai.decode(HISTORY)
    assert canonical(pydantic_ai.encode(messages)) == canonical(HISTORY)
    assert [message.role for message in messages] == ["user", "assistant", "tool", "system", "user"]
    assert [type(part) for part in messages[0].parts[:2]] == [Text, Image]
    assert messages[0].parts[1].data == "+//+"
    assert isinstance(messages[1].parts[1], ToolCall)
    assert messages[1].usage == Usage(6, 2, 4)


def test_an_edit_shows():
    messages = pydantic_ai.decode(HISTORY)
    messages[2].parts[4].content = "removed"
    assert pydantic_ai.encode(messages)[2]["parts"][4]["content"] == "removed"


def test_a_conversation_comes_back_exactly():
    conversation = {"messages": HISTORY, "conversation_id": "c", "usage": {"requests": 1}}
    assert pydantic_ai.encode_conversation(pydantic_ai.decode_conversation(conversation)) == conversation


@pytest.mark.parametrize(
    ("data", "path"),
    [([{"kind": "x"}], r"\[0\].kind"), ([request({})], "part_kind"), ([request(3)], r"parts\[0\]")],
)
def test_bad_input_names_its_place(data, path):
    with pytest.raises(FormatError, match=path):
        pydantic_ai.decode(data)


@pytest.mark.parametrize("name", ["conversation_paused", "image_retry", "interrupted", "tools"])
def test_samples(shared_data, name):
    data = json.loads((shared_data / f"samples/frameworks/pydantic_ai_{name}.json").read_text())
    assert pydantic_ai.encode(pydantic_ai.decode(data)) == (
        data if isinstance(data, list) else data["messages"]
    )
