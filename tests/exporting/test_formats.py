"""Exports that other programs, and `import`, read back."""

import json
import random
from typing import get_args

import pytest
from msgspec.structs import replace

from agentstate import (
    FormatError,
    InvalidValue,
    Message,
    SessionNotFound,
    ToolCall,
    UnknownEntry,
    VersionError,
    connect,
)
from agentstate.exporting import ExportFormat, export_file, export_folder, export_text
from agentstate.formats import gemini, openai_chat
from agentstate.formats.registry import FORMATS
from agentstate.importing import import_file

pytestmark = pytest.mark.anyio

ODD = "a\0b\u2028c\ud83d \ud83d\ude00 😀\r\n"


async def text_of(session, format):
    return "".join([piece async for piece in export_text(session, format)])


async def test_our_own_form_loses_nothing(store, tmp_path):
    session = store.session(f"Odd/{ODD}")
    await session.update(title=ODD, owner="a", metadata={ODD: [1]})
    await session.append(Message.user(ODD), UnknownEntry({"type": "newer", "x": 1}), Message.user("gone"))
    await session.rewind(2)
    async with session.run("Pay") as run:
        await run.add(Message.assistant(ToolCall("c", "pay", {ODD: ODD})))
    file, other = await export_file(session, tmp_path / "out"), connect("memory://")
    assert file.stat().st_mode & 0o077 == 0
    assert [each.created for _ in "12" for each in (await import_file(other, file)).sessions] == [True, False]
    (meta, entries), original = await other.load(session.id), await store.load(session.id)
    assert entries == original.entries
    assert replace(meta, sequence=0, generation=0) == replace(original.meta, sequence=0, generation=0)
    assert await other.session(session.id).paused() == await session.paused() is not None


@pytest.mark.parametrize(
    ("edit", "error", "cause"),
    [
        (lambda text: text[:-10], FormatError, "line 3"),
        (lambda text: "".join(text.splitlines(True)[:2]) + text, FormatError, "1 of its 2 entries"),
        (lambda text: text + '{"type":"label"}', FormatError, "line 4"),
        (lambda text: text.replace(":1,", ":2,", 1), VersionError, "upgrade"),
    ],
)
async def test_an_export_that_is_not_whole_is_refused(tmp_path, edit, error, cause):
    source, target = connect("memory://"), connect("memory://")
    await source.append("s", [Message.user("one"), Message.user("two")])
    (tmp_path / "out").write_text(edit(await text_of(source.session("s"), "agentstate")))
    with pytest.raises(error, match=cause):
        await import_file(target, tmp_path / "out")
    assert await target.list() == []


async def test_a_provider_gets_the_live_messages_whatever_was_rewound():
    pick, session = random.Random(1), connect("memory://").session("s")
    for count in range(60):
        await (
            session.rewind(pick.randrange(count))
            if count % 4 == 3
            else session.append(Message.user(str(count)))
        )
        assert json.loads(await text_of(session, "openai_chat")) == openai_chat.encode(
            await session.messages()
        )


@pytest.mark.parametrize(
    "format", [name for name in get_args(ExportFormat) if name not in ("html", "markdown")]
)
async def test_each_format_imports_again(format, tmp_path):
    store, other = connect("memory://"), connect("memory://")
    said = [
        Message.user("Find 7"),
        Message.assistant(ToolCall("c", "find", {"n": 7})),
        Message.tool("c", "here"),
    ]
    await store.append("s", [*said, Message.assistant("Found.")])
    (file,) = await export_folder(store, tmp_path / "out", format)
    (imported,) = (await import_file(other, file)).sessions
    messages = await other.session(imported.id).messages()
    assert [message.text for message in messages] == ["Find 7", "", "here", "Found."]
    assert messages[1].tool_calls[0].arguments == {"n": 7}


async def session_without_ids():
    """As Gemini gives them: two calls of one tool at once, and later a third."""

    def turns(*cities):
        calls = [{"function_call": {"name": "sky", "args": {"city": each}}} for each in cities]
        results = [{"function_response": {"name": "sky", "response": {"output": each}}} for each in cities]
        return [{"role": "model", "parts": calls}, {"role": "user", "parts": results}]

    contents = [{"role": "user", "parts": [{"text": "Go"}]}, *turns("Oslo", "Rome"), *turns("Lima")]
    session = connect("memory://").session("s")
    await session.append(*gemini.decode(contents))
    return session, contents


@pytest.mark.parametrize("format", FORMATS)
async def test_calls_that_had_no_id_get_one_each(format):
    session, contents = await session_without_ids()
    items = json.loads(await text_of(session, format))
    if format == "gemini":
        assert items == contents
        return
    messages = FORMATS[format].decode(items)
    calls = {call.id: call.arguments["city"] for each in messages for call in each.tool_calls}
    assert len(calls) == 3
    assert {result.call_id: result.text for each in messages for result in each.tool_results} == calls


async def test_a_result_goes_to_the_later_of_two_replies_with_its_id():
    session = connect("memory://").session("s")
    replies = [Message.assistant(ToolCall("c", name)) for name in ("cut_short", "pay")]
    await session.append(*replies, Message.tool("c", "paid"))
    _, reply, answer = FORMATS["anthropic"].decode(json.loads(await text_of(session, "anthropic")))
    assert (reply.tool_calls[0].name, reply.tool_calls[0].id) == ("pay", answer.tool_results[0].call_id)


@pytest.mark.parametrize("format", ["gemini", "pydantic_ai", "bedrock", "anthropic"])
async def test_results_get_the_name_or_the_unique_id_that_a_format_needs(format):
    session = connect("memory://").session("s")
    await session.append(Message.assistant(ToolCall("c:1", "never")), Message.user("Stop"))
    for name in ("find", "pay"):
        await session.append(Message.assistant(ToolCall("c:1", name)), Message.tool("c:1", "done"))
    messages = FORMATS[format].decode(json.loads(await text_of(session, format)))
    results = [(result.call_id, result.name) for each in messages for result in each.tool_results]
    if format in ("gemini", "pydantic_ai"):
        assert results == [("c:1", "find"), ("c:1", "pay")]
    else:
        assert [call.id for each in messages for call in each.tool_calls] == ["c_1", "c_1_2", "c_1_3"]
        assert results == [("c_1_2", None), ("c_1_3", None)]


async def test_the_frameworks_load_their_exports():
    langchain = pytest.importorskip("langchain_core.messages")
    pydantic_ai = pytest.importorskip("pydantic_ai.messages")
    session, _ = await session_without_ids()
    loaded = langchain.messages_from_dict(json.loads(await text_of(session, "langchain")))
    assert [each.type for each in loaded] == ["human", "ai", "tool", "tool", "ai", "tool"]
    assert (loaded[3].tool_call_id, loaded[3].text) == (loaded[1].tool_calls[1]["id"], "Rome")
    loaded = pydantic_ai.ModelMessagesTypeAdapter.validate_json(await text_of(session, "pydantic_ai"))
    call, result = loaded[1].parts[1], loaded[2].parts[1]
    assert (result.tool_call_id, result.tool_name, result.content) == (call.tool_call_id, "sky", "Rome")


async def test_nothing_is_overwritten_or_half_written(tmp_path):
    store = connect(tmp_path / "store")
    await store.append("index", [Message.user("hello")])
    (tmp_path / "out").write_text("mine")
    with pytest.raises(InvalidValue, match="was kept"):
        await export_file(store.session("index"), tmp_path / "out")
    with pytest.raises(SessionNotFound):
        await export_file(store.session("absent"), tmp_path / "out", overwrite=True)
    with pytest.raises(InvalidValue, match="is a store"):
        await export_file(store.session("index"), tmp_path / "store" / "index.jsonl", overwrite=True)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["out", "store"]
    assert (tmp_path / "out").read_text() == "mine"
    assert len(set(await export_folder(store, tmp_path / "site", "html"))) == 2
