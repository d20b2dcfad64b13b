"""Anthropic's memory tool, beside the SDK's reference. The model is scripted."""

import asyncio
import json
import os
import random
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import pytest
from anthropic.lib.tools import ToolError
from anthropic.tools.memory import BetaLocalFilesystemMemoryTool

from agentstate import InvalidValue, Message, SyncSessionStore, ToolCall, connect
from agentstate.integrations.anthropic import AgentStateMemoryTool, SyncAgentStateMemoryTool

pytestmark = [pytest.mark.anyio, pytest.mark.spread("store_location")]
NOTES = "/memories/notes"
CREATE = {"command": "create", "path": NOTES, "file_text": "Likes tea\n"}
INSERT = {"command": "insert", "path": NOTES, "insert_line": 0, "insert_text": "top"}


async def contents(memory):
    return {item.key: item.value for item in await memory.list()}


def random_command(rng, files):
    def path():
        return "/".join(
            ["/memories", *rng.choices(["a", "b", "é c", ".d"], k=rng.choice([0, 1, 1, 2, 2, 3]))]
        )

    def text(most):
        return "".join(rng.choices(["x", "y", "ü", "\n", "\n", "\r\n"], k=rng.randint(0, most)))

    old = rng.choice(sorted(files)) if files and rng.random() < 0.6 else path()
    return rng.choice(
        [
            {"command": "view", "path": path()},
            {"command": "view", "path": old, "view_range": [rng.randint(-1, 4), rng.randint(-2, 6)]},
            {"command": "create", "path": path(), "file_text": text(8)},
            {"command": "create", "path": path(), "file_text": text(8)},
            {"command": "str_replace", "path": old, "old_str": text(2), "new_str": text(3)},
            {"command": "insert", "path": old, "insert_line": rng.randint(-1, 4), "insert_text": text(3)},
            {"command": "delete", "path": old},
            {"command": "rename", "old_path": old, "new_path": path()},
        ]
    )


def outcome(tool, command):
    """None for an error. Of a view, the rows, without the sizes of folders."""
    try:
        rows = tool.call(command).split("\n")[1:]
    except ToolError:
        return None
    if command["command"] != "view":
        return []
    if rows and not rows[0].startswith(" "):
        return sorted(row.split("\t")[1] if row.endswith("/") else row for row in rows[1:])
    return [row for row in rows if row]


@pytest.mark.parametrize("seed", range(20 if os.environ.get("AGENTSTATE_LONG_TESTS") else 2))
def test_random_commands_do_as_on_the_reference(tmp_path, seed):
    rng, files, seen = random.Random(seed), {}, Counter()
    reference, root = BetaLocalFilesystemMemoryTool(str(tmp_path)), tmp_path / "memories"
    with SyncSessionStore(connect(tmp_path / "s.db")) as store:
        tool = SyncAgentStateMemoryTool(memory := store.memory("ann"))
        while seen.total() < 200 or (len(seen) < 12 and seen.total() < 1000):
            command = random_command(rng, files)
            got = outcome(tool, command)
            assert got == outcome(reference, command), command
            seen[command["command"], got is None] += 1
            files = {}
            for each in sorted(root.rglob("*"), reverse=True):
                if each.is_file():
                    files[f"/{each.relative_to(tmp_path).as_posix()}"] = each.read_bytes().decode()
                elif not any(each.iterdir()):
                    each.rmdir()  # Our folders end with their last file.
            assert {item.key: item.value for item in memory.list()} == files, command
    assert len(seen) == 12  # Each command both worked and failed.


async def test_wrong_input_is_a_tool_error_and_changes_nothing(tmp_path):
    async with connect(tmp_path / "s.db") as store:
        tool = AgentStateMemoryTool(memory := store.memory("ann"))
        await tool.call(CREATE)
        paths = [
            "/memoriesX/a",
            "/memories/../a",
            "memories/a",
            "",
            "/",
            "/memories/a\nb",
            NOTES + "x" * 512,
            3,
        ]
        for wrong in [
            *(None, [], {}, {"command": "list"}, {"command": "view"}),
            INSERT | {"insert_line": "0"},
            INSERT | {"insert_text": "x" * 1_000_000},
            {"command": "view", "path": NOTES, "view_range": [1]},
            *(CREATE | {"path": path} for path in paths),
            *({"command": "rename", "old_path": NOTES, "new_path": path} for path in paths),
        ]:
            with pytest.raises(ToolError):
                await tool.call(wrong)
        assert await contents(memory) == {NOTES: "Likes tea\n"}
        await tool.call(INSERT | {"insert_line": 1, "insert_text": "\ntea"})
        with pytest.raises(ToolError, match="at lines 1, 3"):
            await tool(command="str_replace", path=NOTES, old_str="tea", new_str="")
        with pytest.raises(InvalidValue, match="SyncSessionStore"):
            SyncAgentStateMemoryTool(memory)


async def test_concurrent_edits_lose_nothing(store):
    tool = AgentStateMemoryTool(memory := store.memory("ann"))
    await memory.put("diet", "Is vegetarian")
    made = await asyncio.gather(*(tool.call(CREATE) for _ in range(3)), return_exceptions=True)
    assert Counter(map(type, made)) == {str: 1, ToolError: 2}
    await asyncio.gather(*(tool.call(INSERT | {"insert_text": str(n)}) for n in range(6)))
    [found] = await memory.search("tea")
    assert (found.key, sorted(found.value.splitlines())) == (NOTES, [*"012345", "Likes tea"])
    assert NOTES not in await AgentStateMemoryTool(store.memory("bob"))(command="view", path="/memories")
    await tool.clear_all_memory()
    assert await contents(memory) == {"diet": "Is vegetarian"}


class Crash(BaseException):
    pass


async def test_a_replay_gives_the_same_result_and_changes_nothing(store):
    tool, results = AgentStateMemoryTool(memory := store.memory("ann")), []

    async def crashing(**arguments):
        results.append(await tool(**arguments))
        raise Crash

    moved = "/memories/old/notes"
    for n, (command, after) in enumerate(
        [
            (CREATE, {NOTES: "Likes tea\n"}),
            (INSERT, {NOTES: "top\nLikes tea\n"}),
            ({"command": "rename", "old_path": NOTES, "new_path": moved}, {moved: "top\nLikes tea\n"}),
            (
                {"command": "str_replace", "path": moved, "old_str": "top\n", "new_str": ""},
                {moved: "Likes tea\n"},
            ),
            ({"command": "delete", "path": "/memories/old"}, {}),
        ]
    ):
        session, call = store.session(f"s{n}"), ToolCall("c", "memory", command)
        with pytest.raises(Crash):
            async with session.run() as run:
                await run.add(Message("assistant", [call]))
                await run.call_tool(call, crashing, if_unknown="retry")
        async with session.resume() as run:
            result = await run.call_tool(call, tool, if_unknown="retry")
            assert (result.content, bool(result.is_error)) == (results[-1], False)
            await run.add(
                Message("assistant", [wrong := ToolCall("d", "memory", INSERT | {"insert_line": 9})])
            )
            assert (await run.call_tool(wrong, tool)).is_error
        assert await contents(memory) == after
        assert all(item.session_id == session.id for item in await memory.list())


async def test_in_the_sdks_tool_runners(tmp_path):
    requests = []

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            is_first = len(requests[-1]["messages"]) == 1
            uses = [{"type": "tool_use", "id": "t", "name": "memory", "input": CREATE}]
            reply = {
                "role": "assistant",
                "usage": {"input_tokens": 1, "output_tokens": 1},
                "content": uses if is_first else [{"type": "text", "text": "Done"}],
            }
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(
                json.dumps(reply | {"stop_reason": "tool_use" if is_first else "end_turn"}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = {"api_key": "scripted", "base_url": f"http://127.0.0.1:{server.server_port}"}
        asked = {"model": "scripted", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
        try:
            async with connect(tmp_path / "s.db") as store, anthropic.AsyncAnthropic(**options) as client:
                tools = [AgentStateMemoryTool(store.memory("ann"))]
                await client.beta.messages.tool_runner(tools=tools, **asked).until_done()
            with (
                SyncSessionStore(connect(tmp_path / "s.db")) as store,
                anthropic.Anthropic(**options) as client,
            ):
                tools = [SyncAgentStateMemoryTool(store.memory("ann"))]
                client.beta.messages.tool_runner(tools=tools, **asked).until_done()
        finally:
            server.shutdown()
    assert requests[0]["tools"] == [{"type": "memory_20250818", "name": "memory"}]
    first, second = (each["messages"][-1]["content"][0] for each in requests[1::2])
    assert first["content"] == f"Created {NOTES}."
    assert second["is_error"]
    assert "already exists" in second["content"]
