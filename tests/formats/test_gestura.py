import json

import pytest

from agentstate import (
    FormatError,
    Image,
    Message,
    PausedExecutionState,
    RunPaused,
    Thinking,
    ToolCall,
    ToolResult,
)
from agentstate.formats import gestura

pytestmark = pytest.mark.anyio

CALL = {"id": "c", "name": "ls", "arguments": "{", "result": {"Skipped": "no"}, "duration_ms": 1, "new": 1}
PAUSED = {
    "original_input": "Go",
    "system_prompt": None,
    "history": [{"role": "critic", "content": "", "thinking": ""}, {"role": "tool", "content": "\ud800"}],
    "partial_content": "",
    "completed_tool_calls": [CALL],
    "iteration": 1,
    "source": "CliTui",
    "model_snapshot": {"provider": "p", "model": "m", "new": 1},
    "paused_at": "2026-01-01T10:00:00.999999999+01:00",
}


def test_odd_input_comes_back_and_edits_show():
    state = gestura.decode_paused(PAUSED)
    assert gestura.encode_paused(state) == PAUSED
    state.system_prompt, state.model_snapshot = "New", None
    written = gestura.encode_paused(state)
    assert (written["system_prompt"], written.get("model_snapshot")) == ("New", None)


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ({"source": "cli"}, "data.source"),
        ({"iteration": True}, "data.iteration"),
        ({"iteration": 2**32}, "data.iteration"),
        ({"paused_at": "2026-01-01T10:00:00"}, "data.paused_at"),
        ({"paused_at": "\ud800"}, "data.paused_at"),
        ({"history": [{"role": "user"}]}, "data.history[0].content"),
        ({"model_snapshot": {}}, "data.model_snapshot.provider"),
        (
            {"completed_tool_calls": [CALL | {"result": {"success": ""}}]},
            "data.completed_tool_calls[0].result",
        ),
    ],
)
def test_bad_input_names_its_path(change, path):
    with pytest.raises(FormatError) as caught:
        gestura.decode_paused(PAUSED | change)
    assert str(caught.value).startswith(path)


def test_paused_samples(shared_data):
    folder = shared_data / "samples/gestura"
    expected = json.loads((folder / "expected/resume.json").read_bytes())
    assert expected
    for name, resume in expected.items():
        raw = json.loads((folder / name).read_bytes())
        state = gestura.decode_paused(raw)
        assert gestura.encode_paused(state) == raw
        assert (state.has_content(), state.system_prompt) == (resume["has_content"], resume["system_prompt"])


@pytest.mark.parametrize("name", ["session_current.json", "session_older.json"])
async def test_session_samples_survive_a_store(shared_data, store, name):
    raw = json.loads((shared_data / "samples/gestura" / name).read_bytes())
    meta, entries = gestura.decode_session(raw)
    await store.save(meta.id, meta, entries)
    assert gestura.encode_session(await store.load(meta.id)) == raw
    paused = await store.session(meta.id).load_state(PausedExecutionState, key=gestura.PAUSED_KEY)
    assert paused.partial_content == raw["state"]["paused_execution"]["partial_content"]


@pytest.mark.parametrize(
    "rest", [{}, {"state": {}}, {"state": None}, {"state": {"paused_execution": PAUSED}}]
)
def test_sparse_sessions_come_back(rest):
    raw = {
        "id": "s",
        "title": "",
        "created_at": "2026-01-01T00:00:00Z",
        "last_active": "2026-01-01T00:00:00Z",
    }
    assert gestura.encode_session(gestura.decode_session(raw | rest)) == raw | rest


async def test_our_own_run_encodes(store):
    session = store.session("s")
    await session.append(
        Message.user("Look \ud800", Image(url="https://example.com/a.png")),
        Message.assistant(Thinking("Hm"), ToolCall("a", "ls", {"n": 1}), ToolCall("b", "ls")),
        Message.user(ToolResult("a", "1"), ToolResult("b", "2", is_error=True)),
    )
    with pytest.raises(RunPaused):
        async with session.run("Refund") as run:
            await run.add(Message.assistant(ToolCall("c", "find"), ToolCall("d", "refund")))
            for call in await run.open_calls():
                await run.call_tool(call, lambda: "ok", needs_approval=call.name == "refund")
    written = gestura.encode_session(await store.load("s"), await session.paused())
    paused = written["state"]["paused_execution"]
    assert [tuple(message.values()) for message in paused["history"]] == [
        ("user", "Look \ufffd\n[Image left out]", None, None),
        ("assistant", '[Call a: ls {"n":1}]\n[Call b: ls {}]', None, "Hm"),
        ("tool", "1", "a", None),
        ("tool", "2", "b", None),
    ]
    assert [call["result"] for call in paused["completed_tool_calls"]] == [{"Success": "ok"}]
    assert [call["success"] for call in written["state"]["tool_calls"]] == [True, False, True]
    assert gestura.decode_paused(paused).extra is None
    assert gestura.encode_session(gestura.decode_session(written)) == written
