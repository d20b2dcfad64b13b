import json

import pytest

from agentstate import FormatError, Message, ResumableState, Usage, VersionError
from agentstate.formats import starweaver

NEVER = ("shell_env", "approval_required_tools", "approval_required_mcp_servers")
HISTORY = [
    {
        "kind": "request",
        "timestamp": "2030-01-02T03:04:05.123456789Z",
        "novel": 1,
        "parts": [
            {"kind": "instruction", "text": "Be kind."},
            {"kind": "hologram", "depth": 3},
            {"kind": "user_prompt", "content": [{"kind": "text", "text": "Go", "x": 1}, {"kind": "smell"}]},
        ],
    },
    {
        "kind": "response",
        "finish_reason": "novel",
        "usage": {"requests": 2, "input_tokens": 9, "cache_read_tokens": 4, "output_tokens": 1},
        "parts": [
            {"kind": "tool_call", "id": "a", "name": "f", "arguments": '{"n": 1}'},
            {"kind": "tool_call", "id": "b", "name": "f"},
            {"kind": "tool_call", "id": "c", "name": "f", "arguments": [1]},
            {"kind": "dance"},
        ],
    },
    {
        "kind": "request",
        "parts": [{"kind": "tool_return", "tool_call_id": "a", "name": "f", "content": {"k": 1}}],
    },
    {"kind": "request", "parts": [{"kind": "retry_prompt", "tool_call_id": "b", "text": "Again"}]},
    {"kind": "request", "parts": []},
    {"kind": "response", "parts": []},
    {"kind": "aside"},
]


def test_messages_are_typed_and_come_back_exactly():
    messages = starweaver.decode(HISTORY)
    assert [each.role for each in messages[:6]] == ["system", "user", "user", "assistant", "tool", "tool"]
    assert messages[3].tool_calls[0].arguments == {"n": 1}
    assert messages[3].usage == Usage(5, 1, 4)
    assert starweaver.encode(messages) == HISTORY


def test_an_edit_shows():
    messages = starweaver.decode(HISTORY)
    messages[3].tool_calls[0].arguments["n"] = 2
    messages[4].tool_results[0].content = "plain"
    written = starweaver.encode(messages)
    assert written[1]["parts"][0]["arguments"] == {"n": 2}
    assert written[2]["parts"][0]["content"] == "plain"


def test_every_sample_comes_back(shared_data):
    paths = sorted((shared_data / "samples/starweaver").glob("*.json"))
    assert paths
    for path in paths:
        raw = json.loads(path.read_text())
        if "format" in raw:
            archive = starweaver.decode_archive(raw)
            assert starweaver.encode_archive(archive) == raw
            [call] = archive.waiting_calls
            assert call.status == ("unknown" if "deferred" in path.name else "needs_approval")
            assert call.arguments == archive.state.message_history[-1].tool_calls[0].arguments
        else:
            written = starweaver.encode_state(starweaver.decode_state(raw), envelope="schema" in raw)
            assert written == {key: raw[key] for key in raw if key not in NEVER}, path.name


def test_empty_and_legacy_fields_are_not_written():
    assert len([name for name in ResumableState.__struct_fields__ if name[0] != "_"]) == 34
    legacy = dict(zip(NEVER, [{"KEY": "secret"}, ["rm"], ["mcp"]], strict=True))
    state = starweaver.decode_state({"agent_id": "a", "notes": {}, "user_prompts": [], **legacy})
    assert state.shell_env == {"KEY": "secret"}
    assert "secret" not in repr(state)
    assert starweaver.encode_state(state) == {"agent_id": "a", "user_prompts": []}


def test_versioning():
    state = ResumableState(message_history=starweaver.decode(starweaver.encode([Message.user("Hi")])))
    envelope = starweaver.encode_state(state, envelope=True)
    assert starweaver.decode_state(envelope) == starweaver.decode_state(envelope["payload"]) == state
    for version in (0, 2, True):
        with pytest.raises(VersionError, match="unsupported version"):
            starweaver.decode_state(envelope | {"version": version})
    with pytest.raises(FormatError, match="wrong schema"):
        starweaver.decode_state(envelope | {"schema": "other"})
    for key in envelope:
        with pytest.raises(FormatError, match=f"{key} is missing"):
            starweaver.decode_state({name: envelope[name] for name in envelope if name != key})


@pytest.mark.parametrize(
    "bad",
    [{"notes": {"k": 1}}, {"started_at": "soon"}, {"message_history": [{}]}, {"subagent_history": {"a": 1}}],
)
def test_bad_input_is_named(bad):
    with pytest.raises(FormatError, match=next(iter(bad))):
        starweaver.decode_state({"agent_id": "a", **bad})
