import json

import anyio
import pytest

import agentstate
from agentstate import (
    File,
    Image,
    InvalidValue,
    Message,
    RedactedThinking,
    ResumableExportOptions,
    ResumableState,
    SessionPaused,
    Thinking,
    ToolCall,
    Usage,
)
from agentstate.formats import starweaver
from tests.forks import PROCESSES

pytestmark = [pytest.mark.anyio, pytest.mark.spread("store_location")]
FULL = ResumableExportOptions.full()


async def busy(store):
    session = store.session("s")
    calls = [ToolCall("a", "add", {"n": 1}), ToolCall("b", "add", invalid_arguments="{")]
    await session.append(
        Message.system("Be kind."),
        Message.user(
            "Add",
            Image(data="iVBORw==", media_type="image/png"),
            File(url="https://example.com/a", media_type="text/plain"),
        ),
        Message.assistant(
            Thinking("Hm", "sig", "anthropic"), RedactedThinking("x"), *calls, stop_reason="tool_use"
        ),
        Message.tool("a", "2"),
        Message.tool("b", "bad", is_error=True),
        Message.assistant("Two.", model="m", provider="p", usage=Usage(5, 2, 3), cost=0.25),
    )
    await session.set_note("k", "v")
    await session.set_task("1", {"subject": "Count"})
    await session.steer("Hurry")
    await session.set_handoff("Over to you")
    child = store.session("scout")
    await child.update(parent_id="s")
    await child.append(Message.user("Look"), Message.assistant("Seen", model="m", usage=Usage(1, 1)))
    await session.fork(id="fork")
    return session


async def test_export_and_restore(store):
    state = await (await busy(store)).export_state(FULL)
    assert list(state.subagent_history) == ["scout"]
    assert (state.usage["input_tokens"], state.usage["total_tokens"]) == (8, 10)
    assert state.usage_snapshot_entries["main:m"]["estimate_pricing"] == {"amount_micros_usd": 250_000}
    assert state.usage_snapshot_entries["scout:m"]["usage"]["total_tokens"] == 2
    copy = store.session("copy")
    for _ in range(2):
        await copy.restore_state(state)
        assert await copy.export_state(FULL) == state
    assert len(await store.list(parent_id="copy")) == 1
    assert (await copy.notes(), await copy.steering(), await copy.handoff()) == (
        {"k": "v"},
        ["Hurry"],
        "Over to you",
    )
    await copy.append(Message.user("More"), Message.assistant("Three.", usage=Usage(1, 1)))
    later = await copy.export_state(FULL)
    assert (later.usage["total_tokens"], later.previous_assistant_response_reference) == (12, "Two.")


async def test_options():
    session = await busy(agentstate.connect("memory://"))
    curated = await session.export_state()
    assert curated.notes and curated.subagent_history
    assert not (curated.message_history or curated.usage or curated.usage_snapshot_entries)
    other = await session.export_state(
        ResumableExportOptions.curated().with_subagent(False).with_usage_ledger(True)
    )
    assert other.usage_snapshot_entries and not (other.subagent_history or other.agent_registry)
    await session.restore_state(curated)
    assert len(await session.messages()) == 6


async def test_restore_destroys_nothing_and_keeps_the_hosts_security(store):
    session = store.session("s")
    await session.restore_state(ResumableState(), security={"host": True})
    before = await session.append(Message.user("Old"))
    state = ResumableState(
        message_history=[Message.user("New")],
        security={"theirs": True},
        shell_env={"KEY": "secret"},
        approval_required_tools=["secret"],
    )
    await session.restore_state(state)
    assert [each.text for each in await session.messages()] == ["New"]
    assert (await session.export_state(FULL)).security == {"host": True}
    assert "secret" not in str([getattr(each, "data", "") for each in await session.entries()])
    await session.rewind(before.entry_count)
    assert [each.text for each in await session.messages()] == ["Old"]
    async with session.run("Busy") as run:
        with pytest.raises(SessionPaused):
            await session.restore_state(state)
        await run.add(Message.assistant("Done"))


async def test_a_change_is_one_small_entry():
    session = await busy(agentstate.connect("memory://"))
    await session.set_note("long", "x" * 10_000)
    count = (await session.meta()).entry_count
    await session.set_note("k", "w")
    [entry] = (await session.entries())[count:]
    assert len(json.dumps(entry.data)) < 100
    await session.set_note("long", None)
    await session.set_task("1", None)
    await session.steer(None)
    await session.set_handoff(None)
    found = await session.notes(), await session.tasks(), await session.steering(), await session.handoff()
    assert found == ({"k": "w"}, {}, [], None)
    with pytest.raises(InvalidValue, match="status"):
        await session.set_task("1", {"subject": "x", "status": "soon"})


WRITER = """
import sys, agentstate
session = agentstate.SyncSessionStore(agentstate.connect(sys.argv[1])).session("s")
for n in range(20):
    session.set_note(f"{sys.argv[2]}{n}", "v")
"""


async def test_two_processes_lose_no_note(any_location):
    def write(name):
        PROCESSES.python("-c", WRITER, any_location, name, check=True)

    async with anyio.create_task_group() as group:
        for name in "ab":
            group.start_soon(anyio.to_thread.run_sync, write, name)
    async with agentstate.connect(any_location) as store:
        assert len(await store.session("s").notes()) == 40


async def test_samples_survive_a_session(store, shared_data):
    for name in ("all_variants", "chat", "config", "notes_tasks", "pending_approval"):
        raw = json.loads((shared_data / f"samples/starweaver/{name}.full.json").read_text())
        await store.session(name).restore_state(starweaver.decode_state(raw), security=raw.get("security"))
        assert starweaver.encode_state(await store.session(name).export_state(FULL)) == raw, name


async def test_the_real_starweaver_goes_on_from_an_export():
    real = pytest.importorskip("starweaver")
    scripted = pytest.importorskip("starweaver.testing").TestModel.text("Three.")
    session = await busy(agentstate.connect("memory://"))
    agent = real.create_agent(model=scripted)
    curated = starweaver.encode_state(await session.export_state())
    assert agent.session_from_state(curated).export_state("curated")["notes"] == {"k": "v"}
    ours = starweaver.encode_state(await session.export_state(FULL))
    restored = agent.session_from_state(ours)
    theirs = restored.export_full_state()
    for key in ("notes", "steering_messages", "handoff_message", "usage", "usage_snapshot_entries"):
        assert theirs[key] == ours[key]
    assert theirs["tasks"]["1"]["subject"] == "Count"
    for side in (theirs, ours):
        assert [each.text for each in starweaver.decode(side["subagent_history"]["scout"])] == [
            "Look",
            "Seen",
        ]
    assert [each.text for each in starweaver.decode(theirs["message_history"])] == [
        each.text for each in await session.messages()
    ]
    assert (await restored.run("And one more?")).output == "Three."
    assert "Two." in str(scripted.captured_messages())
