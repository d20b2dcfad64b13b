"""What the golden stores hold. `python -m tests.release.golden FOLDER` writes a set for a new format.

Never write over the set of a format that has been released: it stands for what users have stored.
"""

import asyncio
import contextlib
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

import agentstate
from agentstate import (
    Checkpoint,
    Compaction,
    Custom,
    File,
    Image,
    Interrupt,
    InterruptState,
    Label,
    Lost,
    Message,
    ModelChange,
    ModelSnapshot,
    RedactedThinking,
    Rewind,
    RunMark,
    State,
    StreamChunk,
    Stub,
    Text,
    Thinking,
    ThinkingLevelChange,
    ToolCall,
    ToolResult,
    ToolStep,
    UnknownEntry,
    UnknownPart,
    Usage,
)
from agentstate.exporting import export_file
from tests.postgres_server import program, running_server

TIME = datetime(2026, 12, 25, 9, 0, 0, 123456, UTC)
ODD = "Odd/é \0 \u2028 \ud83d 😀"
DESCRIPTION = {"title": "Every kind", "owner": "owner-1", "metadata": {"tags": ["a", 1]}}
ENTRIES = [
    replace(entry, timestamp=TIME)
    for entry in [
        Message.system("Be brief."),
        RunMark("started", "run-1", 1, "0" * 32, ModelSnapshot("anthropic", "m1"), "/srv", "CliTui"),
        Message.user(ODD, Image(data="AAAA", media_type="image/png"), File(file_id="f1", filename="a.pdf")),
        StreamChunk("Look", "hm"),
        Message.assistant(
            Thinking("hm", "signature", "anthropic"),
            RedactedThinking("opaque", "anthropic"),
            Text("Looking.", extra={"anthropic": {"add": {"citations": None}}}),
            ToolCall("c1", "find", {"order": 7}),
            UnknownPart({"type": "server_thing"}, "anthropic"),
            model="m1",
            provider="anthropic",
            usage=Usage(100, 20, 5, 2),
            cost=0.25,
            stop_reason="tool_use",
            metadata={"a": None},
        ),
        ToolStep("finished", 4, digest="d", key="k", expires_at=TIME, by="support", duration_ms=3),
        Message.tool("c1", [Text("In Leeds")], is_error=True, name="find"),
        RunMark("finished", "run-1", 1),
        ModelChange("m2", "openai", "m1", "anthropic", {"temperature": 0.5}),
        ThinkingLevelChange("high", "low"),
        Label("the question", 2),
        State({"step": 1}, "plan"),
        Custom("Ticket", {"id": 2**70}),
        Checkpoint("before", {"score": 1}),
        Message.user("A wrong turn"),
        Rewind(14),
        Compaction("They asked.", 2, 3, 1, 90, 40, [], [Stub(6, 0, ToolResult("c1", "[cut]"))], {"seen": []}),
        Interrupt(InterruptState(interrupted_at=TIME, system_prompt="Be brief.")),
        Lost(),
    ]
] + [UnknownEntry({"type": "newer", "timestamp": "2026-12-25T09:00:00.123456Z"}, timestamp=TIME)]


async def fill(location):
    async with agentstate.connect(location) as store:
        await store.append("every-kind", ENTRIES[:8], idempotency_key="first")
        await store.update("every-kind", **DESCRIPTION)
        for entry in ENTRIES[8:]:
            await store.append("every-kind", [entry])
        await store.session("every-kind").fork(3, id=ODD)
        await store.append("deleted", [])
        await store.delete("deleted")
        with contextlib.suppress(agentstate.RunPaused):
            async with store.session("paused").run("Refund order 7") as run:
                await run.add(Message.assistant(ToolCall("c", "find"), ToolCall("c", "refund", {"order": 7})))
                find, refund = await run.open_calls()
                await run.call_tool(find, lambda: "found")
                await run.call_tool(refund, print, needs_approval=True)


async def write_files(folder):
    session = agentstate.connect(folder / "sessions").session("every-kind")
    await export_file(session, folder / "export.jsonl")
    await agentstate.FileCheckpointStore(folder / "checkpoints").save(
        await session.snapshot("before", id="before")
    )


def main(folder):
    folder.mkdir(parents=True)
    for name in ("sessions", "agents.db"):
        asyncio.run(fill(folder / name))
    asyncio.run(write_files(folder))
    shutil.rmtree(folder / "sessions" / ".agentstate" / "locks")
    (folder / "checkpoints" / ".lock").unlink()
    with running_server() as server:
        asyncio.run(fill(f"{server.url}?schema=golden_store"))
        dump = subprocess.check_output([program("pg_dump"), "--inserts", "--no-owner", server.url], text=True)
    # Without comments and psql's own commands, any driver can run it.
    (folder / "postgres.sql").write_text(
        re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m)^(--|\\).*", "", dump)).lstrip()
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
