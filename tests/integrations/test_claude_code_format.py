import json

import pytest

from agentstate import Custom, Message, UsageTotals
from agentstate.formats import claude_code


def reply(block, output_tokens):
    usage = {"input_tokens": 5, "output_tokens": output_tokens}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m1", "usage": usage}
    return {
        "type": "assistant",
        "timestamp": "2025-01-02T03:04:05Z",
        "message": message | {"content": [block]},
    }


@pytest.mark.anyio
async def test_lines_come_back_exactly_and_a_response_is_billed_once(store):
    result = {"type": "tool_result", "tool_use_id": "t", "content": "ok"}
    lines = [
        reply({"type": "thinking", "thinking": "Hm", "signature": "s"}, 1),
        reply({"type": "tool_use", "id": "t", "name": "ls", "input": {}}, 9),
        {"type": "user", "message": {"role": "user", "content": [result]}, "timestamp": 7},
        {"type": "user", "message": {"role": "user", "content": 7}, "timestamp": "soon"},
        {"type": "summary", "summary": "\x00\ud800"},
    ]
    await store.append("s", [*claude_code.decode(lines), Message.user("From elsewhere")])
    entries = await store.session("s").entries()
    assert claude_code.encode(entries) == lines
    assert [type(entry) for entry in entries[:5]] == [Message] * 3 + [Custom] * 2
    assert UsageTotals.of(entries[:3]).total_tokens == 14
    assert entries[0].timestamp.year == 2025


def test_samples(shared_data):
    paths = list((shared_data / "samples/claude-code").glob("*.jsonl"))
    assert paths
    for path in paths:
        lines = [json.loads(text) for text in path.read_text().splitlines() if text.strip()]
        entries = claude_code.decode(lines)
        assert claude_code.encode(entries) == lines
        assert [isinstance(entry, Message) for entry in entries] == ["message" in line for line in lines]
