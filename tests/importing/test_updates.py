"""Importing a conversation again after it has grown."""

import json

import pytest

from agentstate import Message
from agentstate.importing import import_file
from tests.importing.test_claude_code import Transcript

pytestmark = pytest.mark.anyio


def chat(*texts):
    return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]


@pytest.fixture
def bring(store, tmp_path):
    async def bring(*values, update=True):
        (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, values)))
        return await import_file(store, tmp_path / "chat.jsonl", update=update)

    return bring


async def said(store):
    return sorted([[m.text for m in await store.session(meta.id).messages()] for meta in await store.list()])


async def test_a_list_that_has_grown_is_added_to_only_when_asked(store, bring):
    [first] = (await bring({"model": "m", "messages": chat("a", "b")})).sessions
    await store.session(first.id).checkpoint("mine")
    [second] = (await bring({"model": "m", "messages": chat("a", "b", "c")})).sessions
    assert (second.id, second.created, second.updated) == (first.id, False, True)
    for again in (chat("a", "b", "c"), chat("a")):
        [same] = (await bring({"model": "m", "messages": again})).sessions
        assert (same.id, same.updated) == (first.id, False)
    kinds = [entry.entry_type for entry in await store.session(first.id).entries()]
    assert kinds == ["message", "message", "custom", "checkpoint", "message"]
    await bring(chat("a", "b", "c", "d"), update=False)
    assert await said(store) == [["a", "b", "c"], ["a", "b", "c", "d"]]


async def test_conversations_that_begin_alike_stay_apart(store, bring):
    await bring(chat("a", "b"), chat("a", "x"), chat("a", "b", "c"))
    await bring(chat("a", "b"), chat("a", "x", "y"), chat("a", "b", "c"), chat("a", "z"))
    assert await said(store) == [["a", "b"], ["a", "b", "c"], ["a", "x", "y"], ["a", "z"]]


async def test_a_session_that_went_on_here_is_left_alone(store, bring):
    (t := Transcript()).user("a")
    [first] = (await bring(*t.lines)).sessions
    await store.session(first.id).append(Message.assistant("here"))
    t.block("r", "there")
    result = await bring(*t.lines)
    assert result.skipped == [f"{first.id} is not updated, since its last turns are not the file's"]
    assert await said(store) == [["a", "here"], ["a", "there"]]


async def test_what_was_redacted_stays_so(store, bring):
    (t := Transcript()).user("My key is hunter2.")
    [first] = (await bring(*t.lines)).sessions
    await store.redact("hunter2")
    t.block("r", "Noted.")
    assert (await bring(*t.lines)).sessions[0].updated
    assert "hunter2" not in repr(await store.session(first.id).entries())
