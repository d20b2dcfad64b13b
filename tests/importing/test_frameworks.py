"""The frameworks' JSON files, and folders of them."""

import json

import pytest

from agentstate import connect
from agentstate.formats import claude_code, langchain, pydantic_ai
from agentstate.importing import import_file, import_paths

pytestmark = pytest.mark.anyio

CHAT = [{"role": "user", "content": "Refund A-17."}]
LANGCHAIN = [{"type": "human", "data": {"content": "Hi"}}, {"type": "ai", "data": {"content": "Hello"}}]
CALL = {"part_kind": "tool-call", "tool_name": "refund", "args": {"order": "A-17"}, "tool_call_id": "c"}
PYDANTIC = [
    {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": "Refund A-17."}]},
    {"kind": "response", "parts": [CALL]},
]
CONVERSATION = {"messages": PYDANTIC, "conversation_id": "x", "deferred_tool_requests": {"approvals": [CALL]}}
ITEM = {"type": "function_call", "call_id": "c", "name": "refund", "arguments": '{"order": "A-17"}'}
APPROVAL = {"type": "tool_approval_item", "raw_item": ITEM}
RUN_STATE = {
    "$schemaVersion": "1.26",
    "original_input": "Refund A-17.",
    "generated_items": [{"type": "tool_call_item", "raw_item": ITEM}, APPROVAL],
    "current_step": {"data": {"interruptions": [APPROVAL]}},
}
CLAUDE_CODE = [
    {
        "type": "user",
        "parentUuid": None,
        "uuid": "1",
        "timestamp": "2025-06-14T10:00:00Z",
        "message": CHAT[0],
    },
    {"type": "summary", "summary": "A refund", "leafUuid": "1"},
]


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


@pytest.fixture
def store():
    return connect("memory://")


@pytest.fixture
def bring(store, tmp_path):
    async def bring(text, name="source.json"):
        (tmp_path / name).write_text(text)
        return await import_file(store, tmp_path / name)

    return bring


@pytest.mark.parametrize(("format", "messages"), [(langchain, LANGCHAIN), (pydantic_ai, PYDANTIC)])
@pytest.mark.parametrize("key", [None, "messages", "traj"])
@pytest.mark.parametrize("save", [json.dumps, lines])
async def test_lists_bare_or_wrapped(store, bring, format, messages, key, save):
    (session,) = (await bring(save([{"system": "s", key: messages}] if key else messages))).sessions
    assert format.__name__.endswith(session.format)
    assert format.encode(await store.session(session.id).messages()) == messages
    if key:
        assert (await store.session(session.id).entries())[-1].data == {"system": "s"}


@pytest.mark.parametrize("source", [CONVERSATION, RUN_STATE])
async def test_a_call_that_waits_for_approval_can_be_resumed(store, bring, source):
    (session,) = (await bring(json.dumps(source))).sessions
    (waiting,) = await store.pending()
    assert (waiting.session_id, waiting.status) == (session.id, "needs_approval")
    imported = store.session(session.id)
    await imported.approve(waiting)
    async with imported.resume() as run:
        (call,) = await run.open_calls()
        await run.call_tool(call, lambda order: f"Refunded {order}", needs_approval=True)
    assert (await imported.messages())[-1].tool_results[0].content == "Refunded A-17"


async def test_a_bad_conversation_among_good_ones_is_named(bring):
    result = await bring(lines([{"traj": CHAT}, {"messages": [7]}, {"traj": CHAT, "x": float("nan")}, CHAT]))
    assert len(result.sessions) == 2
    assert [note[:7] for note in result.skipped] == ["line 2:", "line 3:"]


async def test_claude_code_with_damaged_lines(store, bring):
    result = await bring(lines(CLAUDE_CODE[:1]) + '{"type": "us\n7\n' + lines(CLAUDE_CODE[1:]))
    assert [note[:7] for note in result.skipped] == ["line 2:", "line 3:"]
    meta, entries = await store.load(result.sessions[0].id)
    assert claude_code.encode(entries) == CLAUDE_CODE
    assert (meta.title, meta.updated_at.year) == ("A refund", 2025)


async def test_a_claude_code_message_that_cannot_be_read_is_named(bring):
    odd = CLAUDE_CODE[0] | {"message": {"role": "user", "content": [{"type": "text"}]}}
    (note,) = (await bring(lines([*CLAUDE_CODE, odd]))).skipped
    assert note.startswith("line 3: its message cannot be read")


async def test_a_renamed_and_resaved_file_adds_nothing(store, bring):
    (first,) = (await bring(json.dumps(LANGCHAIN))).sessions
    (second,) = (await bring(lines(LANGCHAIN), "other.txt")).sessions
    assert (second.id, second.created) == (first.id, False)
    await store.delete(first.id)
    assert (await bring(lines(LANGCHAIN))).sessions[0].created


async def test_a_folder_with_the_store_inside(tmp_path):
    (tmp_path / "deep").mkdir()
    files = {"a.json": "[{", "deep/b.log": lines(CHAT), ".c.json": lines(CHAT), "d.db-wal": "", "e.md": "# E"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    async with connect(tmp_path / "store") as store:
        for created in (True, False):
            progress = []
            results = await import_paths(store, tmp_path, on_progress=lambda *at, to=progress: to.append(at))
            assert [each.created for result in results for each in result.sessions] == [created]
            assert [result.file for result in results if result.error] == [str(tmp_path / "a.json")]
            assert sum(len(result.skipped) for result in results) == (3 if created else 4)
            assert progress == [(done, len(results)) for done in range(len(results) + 1)]


async def test_every_sample_imports(store, shared_data):
    pytest.importorskip("langgraph")
    folders = [shared_data / "samples" / name for name in ("frameworks", "claude-code")]
    for result in await import_paths(store, folders):
        assert result.error is None
        assert bool(result.sessions) != bool(result.skipped)
        assert result.sessions or result.file.endswith(("SOURCES.md", "LICENSE"))
    assert len(await store.pending()) == 3
