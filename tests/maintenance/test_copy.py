import asyncio
import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

from agentstate import (
    BlockingSessionStore,
    CorruptSession,
    InvalidValue,
    Message,
    Redactor,
    RunPaused,
    SequenceConflict,
    SessionMeta,
    SessionMigrator,
    SessionNotFound,
    State,
    SyncSessionStore,
    ToolCall,
    UnknownEntry,
    Unsupported,
    VersionError,
    connect,
)
from tests.forks import PROCESSES

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["memory://", "copies", "copies.db", "postgres"])
async def target(request, tmp_path):
    place = request.param if ":" in request.param else tmp_path / request.param
    if request.param == "postgres":
        place = request.getfixturevalue("postgres_location") + "&prefix=copy_"
    async with connect(place) as opened:
        yield opened


async def say(store, text, id="s", **options):
    return await store.append(id, [Message.user(text)], **options)


async def test_a_copy_is_exact_and_follows_its_source(store, target):
    newer = Message.user("a\0\ud800")
    newer._newer = {"mood": 1}
    await store.append("s", [newer, UnknownEntry({"type": "later", "x": 1}), State(1)], idempotency_key="k")
    for change in (
        lambda: store.update("s", title="T", owner="o", metadata={"a": [1]}),
        lambda: say(store, "secret"),
        lambda: store.redact("secret"),
        lambda: store.update("s", title="U"),
        lambda: store.append("s", [], idempotency_key="empty"),
    ):
        await change()
        assert (await store.copy(target)).copied == ["s"]
        assert await target.load("s") == await store.load("s")
        assert (await store.copy(target)).unchanged == ["s"]
    assert await say(target, "again", idempotency_key="k") == await store.session("s").meta()
    assert await target.session("s").load_state() == 1


@pytest.mark.spread("target")
async def test_a_paused_run_goes_on_in_the_copy(store, target):
    call = ToolCall("c", "refund", {})
    with pytest.raises(RunPaused):
        async with store.session("s").run("Refund") as run:
            await run.add(Message.assistant(call))
            await run.call_tool(call, lambda: "done", needs_approval=True)
    await store.copy(target)
    assert [each.tool_call_id for each in await target.pending()] == ["c"]
    await target.session("s").approve("c")
    async with target.session("s").resume() as run:
        assert (await run.call_tool(call, lambda: "done", needs_approval=True)).content == "done"


@pytest.mark.parametrize("there", ["append", "title", "recreate"])
@pytest.mark.parametrize("here", ["nothing", "append", "rewrite"])
@pytest.mark.spread("target")
async def test_work_in_the_target_is_kept_unless_overwritten(target, there, here):
    source = connect("memory://")
    await say(source, "one")
    await source.copy(target)
    if there == "recreate":
        await target.delete("s")
    await (target.update("s", title="mine") if there == "title" else say(target, "mine"))
    for _ in range(0 if here == "nothing" else 3):
        await say(source, "two")
    if here == "rewrite":
        await source.redact("one")
    before = await target.load("s")
    (error,) = (await source.copy(target)).errors
    assert "different or newer" in str(error)
    assert await target.load("s") == before
    assert (await source.copy(target, overwrite=True)).copied == ["s"]
    after = await target.load("s")
    assert after.entries == await source.session("s").entries()
    assert after.meta.sequence > before.meta.sequence
    assert there == "title" or after.meta.generation != before.meta.generation
    assert (await source.copy(target)).unchanged == ["s"]


async def test_a_copy_that_went_on_can_be_copied_back(store):
    other = connect("memory://")
    await say(store, "one")
    await store.copy(other)
    await other.update("s", title="new")
    assert (await other.copy(store)).copied == ["s"]
    assert await store.load("s") == await other.load("s")


async def test_a_store_in_use_is_copied_with_the_keys_of_just_its_entries(store):
    async def write():
        for number in range(40):
            await store.append("s", [Message.user(str(number))] * 2, idempotency_key=str(number))

    await store.update("s")
    writer = asyncio.create_task(write())
    while not writer.done():
        backup = connect("memory://")
        await store.copy(backup)
        count = (await backup.session("s").meta()).entry_count
        assert count % 2 == 0
        if count:
            assert (await say(backup, "", idempotency_key=str(count // 2 - 1))).entry_count == count
        assert (await say(backup, "", idempotency_key=str(count // 2))).entry_count == count + 1
    await writer


async def test_damaged_and_missing_sessions_are_reported(tmp_path, target):
    source, errors, progress = connect(tmp_path / "source"), [], []
    for id in ("bad", "good"):
        await say(source, "hello", id)
    path = tmp_path / "source" / "bad.jsonl"
    path.write_bytes(path.read_bytes().replace(b"hello", b"jello"))
    result = await source.copy(
        target, ["bad", "none", "good"], on_error=errors.append, on_progress=lambda *at: progress.append(at)
    )
    assert [*map(type, errors)] == [CorruptSession, SessionNotFound]
    assert (result.copied, result.errors, progress[-1]) == (["good"], errors, (3, 3))
    assert [meta.id for meta in await target.list()] == ["good"]


async def test_refusals(location, tmp_path):
    async with connect(location) as source:
        await say(source, "one")
        link = tmp_path / ("link.db" if location.endswith(".db") else "link")
        link.symlink_to(location)
        for same in (source, connect(link), BlockingSessionStore(SyncSessionStore(source))):
            with pytest.raises(InvalidValue, match="onto itself"):
                await source.copy(same)
        with pytest.raises(Unsupported, match="redactor"):
            await source.copy(connect("memory://", redactor=Redactor()))
        with pytest.raises(InvalidValue, match="list of ids"):
            await source.copy(connect("memory://"), "s")


async def test_versions():
    source = connect("memory://")
    for version in (1, 3):
        await source.save(f"v{version}", SessionMeta("", version=version), [Message.user("old")])
    assert len((await source.copy(connect("memory://"))).copied) == 2
    steps = {1: lambda meta, entries: [replace(each, content="new") for each in entries]}
    target = connect("memory://", migrator=SessionMigrator(2, steps))
    assert [*map(type, (await source.copy(target)).errors)] == [VersionError]
    assert [each.text async for each in target.session("v1").iterate()] == ["new"]


async def test_through_the_five_operations_alone(store):
    wrapped, back = BlockingSessionStore(SyncSessionStore(connect("memory://"))), connect("memory://")
    for text in ("one", "two"):
        meta = await say(store, text)
        assert (await store.copy(wrapped)).copied == (await wrapped.copy(back)).copied == ["s"]
        assert (await store.copy(wrapped)).unchanged == ["s"]
    assert await back.session("s").entries() == await store.session("s").entries()
    assert (await back.session("s").meta()).sequence == meta.sequence


def test_plain_calls():
    source, target = (SyncSessionStore(connect("memory://")) for _ in range(2))
    source.append("s", [Message.user("one")])
    assert source.copy(target).copied == ["s"]
    assert [each.text for each in target.session("s").iterate()] == ["one"]


async def test_the_command_finishes_what_a_killed_one_began(any_location, tmp_path):
    source = connect(tmp_path / "source", fsync=False)
    for number in range(40):
        await source.append(str(number), [Message.user("x" * 5000)] * 20)
    command = [sys.executable, "-m", "agentstate.cli", "copy", any_location, "--store", source.path, "--json"]
    async with connect(any_location) as target:
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not await target.list():
                await asyncio.sleep(0.002)
            process.kill()
        done = {meta.id for meta in await target.list()}
        report = json.loads(PROCESSES.python(*command[1:], check=True).stdout)
        assert set(report["unchanged"]) == done
        for number in range(40):
            assert await target.load(str(number)) == await source.load(str(number))


@pytest.mark.parametrize("change", ["append", "save", "delete"])
async def test_iterating_shows_the_log_as_it_was_or_raises(store, change):
    entries = [Message.user("x" * size) for size in [1] * 100 + [900_000] * 8 + [1] * 100]
    await store.append("s", entries)
    walk = store.session("s").iterate()
    first = await anext(walk)
    if change == "append":
        await say(store, "later")
        assert [first, *[each async for each in walk]] == entries
        assert (await say(store, "last")).entry_count == len(await store.session("s").entries())
        return
    await (store.delete("s") if change == "delete" else store.save("s", *await store.load("s")))
    with pytest.raises(SequenceConflict):
        _ = [each async for each in walk]
