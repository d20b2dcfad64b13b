"""One process stores a conversation on JSONL and on SQLite. Another reads it back, equal.

Run it with `make demo`, or `python examples/two_processes.py`.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import agentstate
from agentstate.formats import openai_chat

STORES = {"JSONL": "sessions", "SQLite": "agents.db"}
CALL = {"id": "call_1", "type": "function", "function": {"name": "find_order", "arguments": '{"order": 7}'}}
TRANSCRIPT: list[dict[str, Any]] = [
    {"role": "user", "content": "Where is order 7?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "shipped, due on Friday"},
    {"role": "assistant", "content": "It has shipped, and should reach you on Friday."},
]


async def write(folder: Path) -> None:
    """Append the messages one by one, as an agent would. Each is on disk when its call returns."""
    for backend, name in STORES.items():
        async with agentstate.connect(folder / name) as store:
            for message in openai_chat.decode(TRANSCRIPT):
                await store.session("order-7").append(message)
        print(f"Process {os.getpid()} stored {len(TRANSCRIPT)} messages on {backend}.")


async def read(folder: Path) -> None:
    """Load the messages, and compare them with what the provider's API gave."""
    for backend, name in STORES.items():
        async with agentstate.connect(folder / name) as store:
            messages = await store.session("order-7").messages()
        if openai_chat.encode(messages) != TRANSCRIPT:
            sys.exit(f"{backend} gave back a different conversation: {messages}")
        print(f"Process {os.getpid()} read {len(messages)} messages from {backend}: equal to the original.")
    print()
    for message in messages:
        calls = [f"calls {call.name} with {call.arguments}" for call in message.tool_calls]
        print(f"{message.role:>11}: {message.text or ', '.join(calls)}")


def main() -> None:
    """Run this file twice more: as the writer and, once that has exited, as the reader."""
    steps = {"write": write, "read": read}
    if len(sys.argv) == 3 and sys.argv[1] in steps:
        asyncio.run(steps[sys.argv[1]](Path(sys.argv[2])))
        return
    with tempfile.TemporaryDirectory() as folder:
        for step in steps:
            subprocess.run([sys.executable, __file__, step, folder], check=True)


if __name__ == "__main__":
    main()
