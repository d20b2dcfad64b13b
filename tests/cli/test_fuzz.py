"""Valid input, mutated by seed: reading it gives a result or an `AgentStateError`."""

import copy
import json
import os
import random

import pytest

from agentstate import AgentStateError, connect
from agentstate.formats import anthropic, gestura, openai_chat, openai_responses, starweaver
from agentstate.importing import import_file
from tests.formats.support import PNG, PNG_URL, chat_call
from tests.formats.test_gestura import PAUSED
from tests.formats.test_starweaver import HISTORY
from tests.importing.test_frameworks import CLAUDE_CODE, CONVERSATION, LANGCHAIN, RUN_STATE

pytestmark = pytest.mark.anyio

ROUNDS = 10_000 if os.environ.get("AGENTSTATE_LONG_TESTS") == "1" else 200
CHAT = [
    {
        "role": "user",
        "content": [{"type": "text", "text": "é"}, {"type": "image_url", "image_url": {"url": PNG_URL}}],
    },
    chat_call('{"a": 1}'),
    {"role": "tool", "tool_call_id": "c", "content": "ok"},
]
RESPONSES = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]},
    {
        "type": "reasoning",
        "id": "r",
        "summary": [{"type": "summary_text", "text": "so"}],
        "encrypted_content": "e",
    },
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {
        "type": "function_call_output",
        "call_id": "c",
        "output": [{"type": "input_image", "image_url": PNG_URL}],
    },
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
THOUGHT = {"type": "thinking", "thinking": "so", "signature": "s"}
USAGE = {"input_tokens": 1, "output_tokens": 2}
ANTHROPIC = [
    {"role": "user", "content": "hi"},
    {
        "role": "assistant",
        "content": [THOUGHT, {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [IMAGE]}]},
    {"type": "message", "role": "assistant", "model": "m", "content": [], "usage": USAGE},
]
FILES = {
    "chat": {"model": "m", "messages": CHAT},
    "completion": {"model": "m", "choices": [{"message": CHAT[1], "finish_reason": "stop"}], "usage": {}},
    "responses": {"instructions": "Be brief", "input": RESPONSES},
    "anthropic": {"system": "Be brief", "messages": ANTHROPIC},
    "lines": ANTHROPIC,
    "many": [CHAT, RESPONSES],
    "records": [{"task": 1, "traj": CHAT}],
    "langchain": LANGCHAIN,
    "pydantic_ai": CONVERSATION,
    "claude_code": CLAUDE_CODE,
    "run state": RUN_STATE,
}
STATE = starweaver.encode_state(starweaver.decode_state({"agent_id": "main", "message_history": HISTORY}))
DECODERS = {
    "chat": (openai_chat.decode, CHAT),
    "responses": (openai_responses.decode, RESPONSES),
    "anthropic": (anthropic.decode, ANTHROPIC),
    "starweaver": (starweaver.decode, HISTORY),
    "starweaver state": (starweaver.decode_state, STATE),
    "gestura": (gestura.decode_paused, PAUSED),
}
ODD = [
    None,
    True,
    -1,
    2**70,
    1.5,
    float("nan"),
    "",
    "\ud800",
    "data:",
    "{",
    "data[9]",
    [],
    {},
    [[]],
    [None],
    {"": {}},
]
SLIPS = [
    b"",
    b"\0",
    b"\xff",
    b"\xef\xbb\xbf",
    b'"',
    b"\\",
    b"\n",
    b"\r",
    b"[",
    b"}",
    b",",
    b"1e999",
    b"9" * 5000,
]


def places(value):
    """Each container within a value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(value, rng):
    root = [json.loads(json.dumps(value))]
    for _ in range(rng.randint(1, 3)):
        found = [*places(root)]
        (holder, key), (other, name) = rng.choices(found, k=2)
        action = rng.randrange(4)
        if action == 0 and holder is not root:
            del holder[key]
        elif action == 1 and isinstance(holder, dict):
            holder[str(name)] = copy.deepcopy(other[name])
        else:
            holder[key] = copy.deepcopy(other[name] if action == 2 else rng.choice(ODD))
    return root[0]


def mutated_file(value, rng):
    value = mutated(value, rng) if rng.random() < 0.7 else value
    lines = value if isinstance(value, list) and rng.random() < 0.7 else [value]
    data = bytearray(
        "\n".join(map(json.dumps, lines)).encode(rng.choice(["utf-8"] * 6 + ["utf-16", "utf-32-be"]))
    )
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.randint(0, len(data))
        data[at : at + rng.choice([0, 1, 8, len(data)])] = rng.choice(SLIPS)
    return data


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(name):
    decode, valid = DECODERS[name]
    assert decode(valid)
    refused = 0
    for seed in range(ROUNDS):
        try:
            decode(mutated(valid, random.Random(seed)))
        except AgentStateError:
            refused += 1
    assert 0 < refused < ROUNDS


@pytest.mark.parametrize("name", FILES)
async def test_import(name, tmp_path):
    path, refused = tmp_path / "chat.json", 0
    for seed in range(ROUNDS):
        path.write_bytes(mutated_file(FILES[name], random.Random(seed)))
        store = connect("memory://")
        try:
            result = await import_file(store, path)
        except AgentStateError:
            refused += 1
            assert await store.list() == [], seed
        else:
            for session in result.sessions:
                assert len(await store.session(session.id).messages()) == session.message_count, seed
    assert 0 < refused < ROUNDS
