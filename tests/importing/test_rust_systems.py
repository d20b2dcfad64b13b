import json

import pytest

import agentstate
from agentstate.errors import FormatError, RunPaused
from agentstate.formats import gestura, starweaver, swink
from agentstate.importing import import_file, import_paths
from agentstate.importing.paused import as_paused_run
from agentstate.importing.swink import read_torn
from agentstate.records.checkpoints import ResumableExportOptions, ResumableState
from agentstate.records.entries import Label, Message
from agentstate.records.meta import SessionMeta
from agentstate.records.parts import ToolCall
from agentstate.records.pause import PausedExecutionState, ToolCallRecord
from tests.context.validators import check_all

pytestmark = pytest.mark.anyio

CALLS = [ToolCall(id, "deploy", {"to": id}) for id in "abc"]
TURN = [Message.user("Ship it"), Message.assistant(*CALLS), Message.tool("a", "done")]


@pytest.fixture
async def store(tmp_path):
    async with agentstate.connect(tmp_path / "store.db") as opened:
        yield opened


def write(path, *values):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, values)))
    return path


async def imported(store, path):
    return store.session((await import_file(store, path)).sessions[0].id)


async def statuses(session):
    return {call.tool_call_id: call.status for call in (await session.paused()).pending_tool_calls}


async def finish(session):
    """Resume with a scripted model. Gives the arguments of the calls that ran."""
    ran = []
    for id, status in (await statuses(session)).items():
        if status == "needs_approval":
            await session.approve(id)
    async with session.resume() as run:
        for call in await run.open_calls():
            await run.call_tool(call, lambda **given: ran.append(given), if_unknown="report")
        check_all(await run.context())
        await run.add(Message.assistant("Finished."))
    assert await session.paused() is None
    check_all(await session.context())
    return ran


async def test_the_last_turn_becomes_a_run_and_positions_stay_right(store):
    log = [Message.user("Hi"), Message.assistant("Hello"), *TURN, Label("old", 1), Label("new", 2)]
    entries = as_paused_run(log, needs_approval=["b"], unknown=["c"])
    assert [entries[each.target].text for each in entries if isinstance(each, Label)] == ["Hello", "Ship it"]
    await store.save("s", SessionMeta("s"), entries)
    session = store.session("s")
    assert await statuses(session) == {"b": "needs_approval", "c": "unknown"}
    with pytest.raises(RunPaused):
        async with session.resume() as run:
            await run.call_tool((await run.open_calls())[0], lambda to: to)
    assert await finish(session) == [{"to": "b"}]


async def test_a_swink_interrupt_joins_its_session_once(store, tmp_path):
    records = [record for message in TURN for record in swink.encode_entry(message)]
    write(tmp_path / "in/s.jsonl", swink.encode_header(SessionMeta("other")), records[0])
    interrupt = {
        "interrupted_at": records[-1]["timestamp"],
        "pending_tool_calls": [{"tool_call_id": id, "tool_name": "deploy", "arguments": {}} for id in "bcd"],
        "context_snapshot": records,
        "system_prompt": "Take care.",
        "model": {"provider": "p", "model_id": "m"},
    }
    write(tmp_path / "in/s.interrupt.json", interrupt)
    await import_paths(store, tmp_path / "in")
    assert [meta.id for meta in await store.list()] == ["s"]
    session = store.session("s")
    paused = await session.paused()
    assert (paused.system_prompt, paused.model_snapshot.model) == ("Take care.", "m")
    assert await statuses(session) == dict.fromkeys("bcd", "unknown")
    assert len((await session.load_interrupt()).context_snapshot) == 3
    assert await finish(session) == []

    write(tmp_path / "in/s.interrupt.json", interrupt | {"interrupted_at": 1})
    assert await (await imported(store, tmp_path / "in/s.jsonl")).paused() is None  # It went on since.
    write(tmp_path / "in/s.interrupt.json", {})
    assert "s.interrupt.json: skipped" in (await import_file(store, tmp_path / "in/s.jsonl")).skipped[0]


async def test_a_starweaver_archive_keeps_results_approvals_and_subagents(store, tmp_path):
    state = ResumableState(message_history=TURN[:2], subagent_history={"scout": [Message.user("Look")]})
    a, b = ({"tool_call_id": id, "name": "deploy", "content": "text"} for id in "ab")
    run = {"pending_tool_returns": [a], "pending_approval_tool_returns": [b]}
    archive = starweaver.encode_archive(starweaver.Archive(state, {"last_run_state": run}))
    session = await imported(store, write(tmp_path / "a.json", archive))
    assert [meta.title for meta in await store.list(parent_id=session.id)] == ["scout"]
    assert await statuses(session) == {"b": "needs_approval", "c": "unknown"}
    assert await finish(session) == [{"to": "b"}]


async def test_gestura_states_one_a_line(store, tmp_path):
    call = ToolCallRecord("a", "f", "{}", "no", "skipped", 7)
    state = PausedExecutionState("Go", completed_tool_calls=[call], partial_content="So", source="CliTui")
    good = gestura.encode_paused(state)
    with pytest.raises(FormatError, match=r"line 2: data\.source"):
        await import_file(store, write(tmp_path / "g.json", good, good | {"source": "Phone"}))
    session = await imported(store, write(tmp_path / "g.json", good))
    paused = await session.paused()
    assert (paused.completed_tool_calls, paused.partial_content, paused.source) == ([call], "So", "CliTui")
    assert await finish(session) == []


async def test_the_swink_samples(store, shared_data):
    folder = shared_data / "samples/swink"
    files = [*folder.glob("sessions/*.jsonl"), *folder.glob("checkpoints/*"), folder / "loop_checkpoint.json"]
    torn = folder / "sessions/corrupt_lines.jsonl"
    assert len(read_torn(torn).skipped) == 4
    for path in set(files) - {torn}:
        session = await imported(store, path)
        assert not (await import_file(store, path)).sessions[0].created
        assert bool(await session.paused()) == (path.stem in ("interrupted", "loop_checkpoint"))
        if await session.paused():
            assert await finish(session) == []
        check_all(await session.context())
    for path in folder.glob("rejected/*"):
        with pytest.raises(FormatError, match="Swink"):
            await import_file(store, path)


async def test_the_gestura_samples(store, shared_data):
    for path in (shared_data / "samples/gestura").glob("*.json"):
        raw = json.loads(path.read_bytes())
        given = gestura.decode_paused(raw["state"]["paused_execution"] if "state" in raw else raw)
        session = await imported(store, path)
        paused = await session.paused()
        for name in set(given.__struct_fields__) - {"history", "iteration", "session_id", "extra"}:
            assert getattr(paused, name) == getattr(given, name), (path.name, name)
        history = [message.text for message in paused.history if message.text != given.system_prompt]
        assert history == [message.text for message in given.history]
        assert await finish(session) == []


async def test_the_starweaver_samples(store, shared_data):
    for path in (shared_data / "samples/starweaver").rglob("*.json"):
        if "unknown-version" in path.name or "wrong-schema" in path.name:
            with pytest.raises(FormatError, match=r"unsupported version|wrong schema"):
                await import_file(store, path)
            continue
        raw = json.loads(path.read_bytes())
        given = starweaver.encode_state(starweaver.decode_state(raw["state"] if "format" in raw else raw))
        session = await imported(store, path)
        back = starweaver.encode_state(await session.export_state(ResumableExportOptions.full()))
        assert {key: back.get(key) for key in given} == given, path.name
        if "archive" in path.name:
            assert len(await finish(session)) == ("approval" in path.name)
