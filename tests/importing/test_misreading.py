"""Other programs' files are refused, and slips of typing are read."""

import json

import pytest

from agentstate import FormatError, Message, Text, Usage, connect
from agentstate.formats import (
    anthropic,
    bedrock,
    gemini,
    langchain,
    openai_chat,
    openai_responses,
    pydantic_ai,
)
from agentstate.importing import import_file

pytestmark = pytest.mark.anyio
ASK = {"role": "user", "content": "Which train?"}
FOREIGN = {
    "text under another key": [{"role": "user", "message": {"content": [{"type": "text", "text": "Hi"}]}}],
    "one blank among others": [ASK, {"role": "assistant", "text": "The late one."}],
    "a block of another type": [{"role": "user", "content": [{"type": "markdown", "text": "Hi"}]}],
    "calls under another key": [
        ASK,
        {"role": "assistant", "content": "Wait.", "toolCalls": [{"name": "ls"}]},
    ],
    "a result of another type": [{"role": "user", "content": [{"type": "toolResponse", "value": "a b"}]}],
    "reasoning under another key": [ASK, {"type": "reasoning", "id": "p", "text": "Hm."}],
    "a lone item with no words": [{"type": "compaction", "id": "p"}],
    "two lists of messages": [{"prompt": [ASK], "completion": [ASK]}],
    "no content": [{"role": "user", "id": 1}, {"role": "assistant", "id": 2}],
    "instructions with inputs": [{"instruction": "Add", "input": "1 1", "output": "2"}] * 2,
    "events that pass for items": [
        ASK,
        {"type": "tool_call", "name": "ls"},
        {"type": "done", "result": "ok"},
    ],
    "an event for each message": [{"type": "prompt", "input": [ASK]}] * 3,
    "a few events with messages": [{"at": 1}, {"at": 2, "messages": [ASK]}, {"at": 3}],
    "Claude Code's keys": [
        {"type": "user", "parentUuid": None, "message": {"role": "user", "parts": [{"text": "Hi"}]}}
    ],
}


async def bring(path, values):
    path.write_text("\n".join(map(json.dumps, values)))
    return await import_file(connect("memory://"), path)


@pytest.mark.parametrize("kind", FOREIGN)
async def test_a_foreign_file_is_refused_with_what_was_seen_and_what_is_read(tmp_path, kind):
    first_key = next(iter(FOREIGN[kind][0]))
    with pytest.raises(FormatError, match=f"with the keys .*'{first_key}'.*openai_chat.*Claude Code"):
        await bring(tmp_path / "log.jsonl", FOREIGN[kind])


async def test_a_reply_beside_the_messages_is_named_once(tmp_path):
    result = await bring(tmp_path / "log.jsonl", [{"messages": [ASK], "response": text} for text in "ab"])
    assert len(result.sessions) == 2
    assert result.skipped == ["the text under 'response' is kept in `imported_request`, and not as a message"]


@pytest.mark.parametrize("key", ["chatId", "conversation_id", "session_id"])
async def test_the_rows_of_several_chats_are_a_session_each(tmp_path, key):
    result = await bring(tmp_path / "rows.jsonl", [ASK | {key: id} for id in (1, 2, 1)])
    assert [session.message_count for session in result.sessions] == [2, 1]


@pytest.mark.parametrize("key", ["contents", "history"])
async def test_a_gemini_request_has_its_system_instruction(tmp_path, key):
    request = {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        key: [{"role": "user", "parts": [{"text": "Hi"}]}],
    }
    [session] = (await bring(tmp_path / "request.json", [request])).sessions
    assert (session.format, session.message_count) == ("gemini", 2)


@pytest.mark.parametrize("format", [openai_chat, openai_responses, anthropic, bedrock, gemini])
def test_a_role_is_read_however_it_was_typed(format):
    clean = format.encode(openai_chat.decode([ASK, {"role": "assistant", "content": "The late one."}]))
    typed = [clean[0] | {"role": "User"}, clean[1] | {"role": f" {clean[1]['role'].upper()} "}]
    assert format.encode(format.decode(typed)) == clean


def test_a_calls_type_is_read_however_it_was_typed():
    call = {"id": "c", "type": " Function", "function": {"name": "ls", "arguments": "{}"}}
    [message] = openai_chat.decode({"role": "assistant", "tool_calls": [call]})
    assert [each.name for each in message.tool_calls] == ["ls"]
    assert openai_chat.encode([message])[0]["tool_calls"][0]["type"] == "function"


def test_no_candidate_is_dropped_unseen():
    with pytest.raises(FormatError, match="2 candidates"):
        gemini.decode({"candidates": [{"content": {"parts": [{"text": text}]}} for text in "ab"]})


def test_a_result_of_several_texts_stays_text_in_pydantic_ai():
    written = pydantic_ai.encode([Message.tool("c", [Text("one"), Text("two")], name="ls")])
    assert pydantic_ai.decode(written)[0].text == "one\ntwo"


def replies(count):
    chat = {"choices": [{"message": {"role": "assistant", "content": "Hi"}}]}
    usage, text = {"output_tokens": count}, {"role": "assistant", "content": "Hi"}
    return [
        (openai_chat, chat | {"usage": {"completion_tokens": count}}),
        (openai_responses, {"output": [text], "usage": usage}),
        (anthropic, text | {"type": "message", "model": "m", "usage": usage}),
        (
            gemini,
            {
                "candidates": [{"content": {"parts": [{"text": "Hi"}]}}],
                "usageMetadata": {"candidatesTokenCount": count},
            },
        ),
        (
            bedrock,
            {"output": {"message": text | {"content": [{"text": "Hi"}]}}, "usage": {"outputTokens": count}},
        ),
        (langchain, {"type": "ai", "data": {"content": "Hi", "usage_metadata": usage}}),
        (
            pydantic_ai,
            {"kind": "response", "parts": [{"part_kind": "text", "content": "Hi"}], "usage": usage},
        ),
    ]


@pytest.mark.parametrize(
    ("count", "read"),
    [(25.0, 25), ("25", 25), (" 25.0", 25), ("many", None), (2.5, None), (True, None), (float("nan"), None)],
)
def test_a_count_of_tokens_is_read_or_costs_only_the_usage(count, read):
    for format, reply in replies(count):
        [message] = format.decode([reply])
        assert (message.text, message.usage) == ("Hi", read and Usage(output_tokens=read)), format
