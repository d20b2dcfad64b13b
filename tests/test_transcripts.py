"""Transcripts go in through one process and come out equal in another."""

import json

import pytest

import agentstate
from agentstate import formats
from tests.forks import PROCESSES

pytestmark = pytest.mark.anyio

WRITER = """
import asyncio, json, sys
import agentstate
from agentstate import formats

async def write(session, format, items):
    for message in getattr(formats, format).decode(items):
        await session.append(message)

async def main():
    async with agentstate.connect(sys.argv[1]) as store:
        await asyncio.gather(*(write(store.session(id), *each) for id, each in json.load(sys.stdin).items()))

asyncio.run(main())
"""
ODD = "nul \0, separator \u2028, half an emoji \ud83d, 部署 🚀"
CHAT_CALL = {"id": "c0", "type": "function", "function": {"name": "tide", "arguments": '{ "port":"Brest" }'}}
OWN = {
    "openai_chat": [
        {"role": "user", "content": ODD, "x_trace": {"hops": [1, 2.0, None]}},
        *[
            {"role": "assistant", "content": None, "tool_calls": [CHAT_CALL]},
            {"role": "tool", "tool_call_id": "c0", "name": "tide", "content": ""},
        ]
        * 2,
    ],
    "openai_responses": [
        {"role": "user", "content": [{"type": "input_text", "text": ODD}]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2VhbGVk"},
        {"type": "function_call", "call_id": "c0", "name": "tide", "arguments": '{"port": '},
        {"type": "function_call_output", "call_id": "c0", "output": "bad arguments"},
    ],
    "anthropic": [
        {"role": "user", "content": [{"type": "text", "text": ODD, "cache_control": {"type": "ephemeral"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look it up.", "signature": "c2ln"},
                {"type": "tool_use", "id": "t0", "name": "tide", "input": {"port": "Brest"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t0", "content": "06:12"}]},
    ],
}


async def assert_round_trip(location, transcripts):
    """`transcripts` maps a session id to a format's name and a list of that format's messages."""
    PROCESSES.python("-c", WRITER, location, input=json.dumps(transcripts), check=True)
    async with agentstate.connect(location) as store:
        assert {meta.id for meta in await store.list()} == set(transcripts)
        for id, (format, items) in transcripts.items():
            back = getattr(formats, format).encode(await store.session(id).messages())
            assert back == items, id
            # Equality alone takes 1, 1.0 and True for the same.
            assert json.dumps(back, sort_keys=True) == json.dumps(items, sort_keys=True), id


async def test_awkward_transcripts(any_location):
    await assert_round_trip(any_location, {format: (format, items) for format, items in OWN.items()})


@pytest.mark.spread("any_location")
async def test_tau_bench_runs(any_location, shared_data):
    runs = json.loads((shared_data / "data" / "tau-bench" / "airline.json").read_bytes())
    transcripts = {f"{run['task_id']}/{run['trial']}": ("openai_chat", run["traj"]) for run in runs}
    assert len(transcripts) == 100
    await assert_round_trip(any_location, transcripts)


async def test_provider_samples(any_location, shared_data):
    transcripts = {
        path.name: (format, json.loads(path.read_bytes()))
        for format in OWN
        for path in (shared_data / "samples" / "frameworks").glob(f"{format}_*.json")
    }
    assert {format for format, _ in transcripts.values()} == set(OWN)
    await assert_round_trip(any_location, transcripts)
