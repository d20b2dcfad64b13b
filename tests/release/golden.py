"""What the golden stores hold. `python -m tests.release.golden FOLDER` writes the set of a new release.

Never write over the set of a release: it stands for what users have stored.
"""

import asyncio
import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from functools import partial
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
from tests.integrations.shop import Shop
from tests.integrations.test_guarantees import go, labels
from tests.postgres_server import program, running_server

TIME = datetime(2026, 12, 25, 9, 0, 0, 123456, UTC)
ODD = "Odd/é \0 \u2028 \ud83d 😀"
KEY = "A" * 43 + "="  # Of the encrypted stores, which hold nothing private.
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


async def fill(location, key=None):
    async with agentstate.connect(location, encryption_key=key) as store:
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

        await fill_service(store)


async def fill_service(store):
    """What the set of 0.1.0 lacks: an edited approval, a subagent's question, an unread message and a memory."""
    session = store.session("service")
    with contextlib.suppress(agentstate.RunPaused):
        async with session.turn("Refund and ask") as run:
            await run.add(Message.assistant(ToolCall("r", "refund", {"order": 7}), ToolCall("h", "helper")))
            await serve(run, print)
    await session.approve("r", arguments={"order": 8}, by="support")
    await session.send("Thanks")
    await store.memory("owner-2").put("diet", {"is": "vegetarian"})


async def serve(run, refund):
    """The calls of the session "service". Both wait, until they are decided."""

    async def ask(call):
        async with (child := await run.child(call)).turn("Which colour?") as inner:
            if len(await child.messages()) == 1:
                await inner.add(Message.assistant(ToolCall("q", "ask")))
            for question in await inner.open_calls():
                await inner.defer(question)
            await inner.add(reply := Message.assistant((await child.messages())[-1].text))
        return reply.text

    for call in await run.open_calls():
        with contextlib.suppress(agentstate.RunPaused):
            if call.name == "refund":
                await run.call_tool(call, refund, needs_approval=True)
            else:
                await run.call_tool(call, partial(ask, call))


async def write_files(folder):
    session = agentstate.connect(folder / "sessions").session("every-kind")
    await export_file(session, folder / "export.jsonl")
    snapshot = await session.snapshot("before", id="before")
    await agentstate.FileCheckpointStore(folder / "checkpoints").save(snapshot)
    await agentstate.FileCheckpointStore(folder / "encrypted-checkpoints", encryption_key=KEY).save(snapshot)


def dump(key):
    with running_server() as server:
        asyncio.run(fill(f"{server.url}?schema=golden_store", key))
        text = subprocess.check_output([program("pg_dump"), "--inserts", "--no-owner", server.url], text=True)
    # Without comments and psql's own commands, any driver can run it.
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m)^(--|\\).*", "", text)).lstrip()


def main(folder):
    folder.mkdir(parents=True)
    for prefix, key in (("", None), ("encrypted-", KEY)):
        for name in ("sessions", "agents.db"):
            asyncio.run(fill(folder / f"{prefix}{name}", key))
        (folder / f"{prefix}postgres.sql").write_text(dump(key))
    asyncio.run(write_files(folder))
    with (
        tempfile.TemporaryDirectory() as scratch
    ):  # Each framework's records, of a turn that waits for an approval.
        for (driver,) in (each.values for each in labels()):
            shop = Shop(Path(scratch, driver[1]))
            for prompt in ("charge 1", "refund 100"):
                asyncio.run(go(driver, folder / "frameworks" / driver[1], shop, prompt, "pause"))
    for path in [*folder.rglob("*lock*")]:
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name == ".lock":
            path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
