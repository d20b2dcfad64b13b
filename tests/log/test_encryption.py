"""Encrypted stores: wrong keys, 0.1.0 beside them, tampering, repair and rotation."""

import asyncio
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from agentstate import (
    CorruptSession,
    EncryptionError,
    InvalidValue,
    LoadOptions,
    Message,
    SessionMeta,
    State,
    connect,
)
from agentstate.backends.base import KEYRING_HEADER, Append, Row, Selection, key_digest
from tests.forks import PROCESSES

pytestmark = pytest.mark.anyio

OLD, NEW = "A" * 43 + "=", "B" * 42 + "A="  # Fixed, since they are in the names of tests.


def files(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and not p.name.endswith("-shm")}


def inner(store):
    return store._log.backend._inner


async def fill(location, ids=("a",), key=OLD):
    async with connect(location, encryption_key=key, fsync=False) as store:
        for id in ids:
            await store.append(id, [Message.user(f"Hi {id}")])


@pytest.mark.parametrize("key", ["", [], "hunter2", b"hunter2", [OLD, None], OLD + "hunter2", 7])
def test_a_bad_key_is_refused_and_not_shown(key):
    with pytest.raises(InvalidValue, match="encryption_key") as caught:
        connect("memory://", encryption_key=key)
    assert "hunter2" not in str(caught.value) and OLD not in str(caught.value)


@pytest.mark.parametrize(
    ("key", "message"), [(None, "pass encryption_key"), (NEW, "another key")], ids=["no", "wrong"]
)
async def test_a_missing_or_wrong_key_writes_nothing(any_location, tmp_path, key, message):
    await fill(any_location)
    before = files(tmp_path)
    async with connect(any_location, encryption_key=key) as store:
        for call in (
            lambda: store.append("a", [Message.user("x")]),
            lambda: store.append("b", [Message.user("x")]),
            lambda: store.save("b", SessionMeta("b"), []),
            lambda: store.update("a", title="x"),
            lambda: store.load("a"),
            lambda: store.delete("a"),
            lambda: store.repair("a"),
            store.repair,
            store.list,
            store.pending,
        ):
            with pytest.raises(EncryptionError, match=message):
                await call()
    assert files(tmp_path) == before
    async with connect(any_location) as keyless, connect(any_location, encryption_key=OLD) as store:
        result = await keyless.verify()
        assert (result.checked, result.damaged, result.faults) == (1, [], [])
        assert [(meta.id, meta.sequence) for meta in await store.list()] == [("a", 1)]


async def test_a_key_on_a_plain_store_points_to_copy(any_location):
    await fill(any_location, key=None)
    async with connect(any_location, encryption_key=OLD) as store:
        for id in "ab":
            with pytest.raises(EncryptionError, match=r"is not encrypted.*copy"):
                await store.append(id, [Message.user("x")])
    async with connect(any_location) as store:
        assert [meta.sequence for meta in await store.list()] == [1]


FIRST_RELEASE = """
import asyncio, sys
from agentstate import AgentStateError, Message, connect

async def main():
    early = connect(sys.argv[1])
    print(await early.list(), flush=True)
    input()
    for store in (early, connect(sys.argv[1])):
        for call in (store.append("a", [Message.user("x")]), store.append("b", []), store.load("a"), store.delete("a")):
            try:
                await call
            except AgentStateError as error:
                print(type(error).__name__)

asyncio.run(main())
"""


async def test_the_first_release_is_refused_even_if_it_was_there_first(any_location, released):
    command, environment = (
        [sys.executable, "-c", FIRST_RELEASE, any_location],
        os.environ | {"PYTHONPATH": str(released)},
    )
    with subprocess.Popen(
        command, cwd=released, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as old:
        assert old.stdout.readline() == "[]\n"
        await fill(any_location)
        errors = old.communicate("\n")[0].split()
    assert len(errors) == 8 and set(errors) <= {"VersionError", "StorageError"}
    async with connect(any_location, encryption_key=OLD) as store:
        assert [(meta.id, meta.sequence) for meta in await store.list()] == [("a", 1)]


async def test_logs_that_left_their_keyring_behind_are_not_misread(tmp_path):
    await fill(tmp_path / "old")
    (tmp_path / "new").mkdir()
    (tmp_path / "old/a.jsonl").rename(tmp_path / "new/a.jsonl")
    for key in (OLD, None):
        with pytest.raises(EncryptionError):
            await connect(tmp_path / "new", encryption_key=key).append("a", [Message.user("x")])


async def test_a_moved_row_is_noticed_and_never_repaired_away(any_location):
    await fill(any_location, "ab")
    async with connect(any_location, encryption_key=OLD) as store:
        rows = []
        await inner(store).read("a", Selection(), lambda positions, payloads: rows.extend(payloads))
        await inner(store).append(Append("b", [Row("message", rows[0].rstrip())], 1))
        for call in (store.load, store.repair, store.salvage):
            with pytest.raises(EncryptionError, match="position 1 of session 'b' fails authentication"):
                await call("b")
        assert [report.session_id for report in (await store.verify()).damaged] == ["b"]
        assert [meta.entry_count for meta in await store.list()] == [2, 1]


@pytest.mark.parametrize("loss", ["missing", "damaged"])
async def test_a_session_that_lost_its_key_gets_no_other(tmp_path, loss):
    await fill(tmp_path, "ab")
    path = tmp_path / ".agentstate/keyring" / key_digest("a").hex()
    path.unlink() if loss == "missing" else path.write_bytes(path.read_bytes()[::-1])
    store = connect(tmp_path, encryption_key=OLD)
    with pytest.raises(EncryptionError, match="damaged or missing"):
        await store.append("a", [Message.user("x")])
    assert [report.session_id for report in (await connect(tmp_path).verify()).damaged] == ["a"]
    assert await store.delete("a")
    await store.append("a", [Message.user("Again")])
    assert (await connect(tmp_path, encryption_key=OLD).load("a")).entries[0].content == "Again"


async def test_a_cached_key_is_stored_again_in_a_store_that_was_removed(tmp_path):
    store = connect(tmp_path / "s", encryption_key=OLD)
    await store.append("a", [Message.user("One")])
    (tmp_path / "s").rename(tmp_path / "gone")
    await store.append("a", [Message.user("Two")])
    assert (await connect(tmp_path / "s", encryption_key=OLD).load("a")).entries[0].content == "Two"


async def test_repair_keeps_a_session_encrypted(location, tmp_path):
    async with connect(location, encryption_key=OLD) as store:
        await store.update("a", title="zebra")
        for entry in (Message.user("One"), State({"zebra": 1}, key="zebra")):
            await store.append("a", [entry])
    if location.endswith(".db"):
        with closing(sqlite3.connect(location)) as db, db:
            db.execute("UPDATE entries SET checksum = 0 WHERE type IS NULL")
    else:
        log = Path(location, "a.jsonl")
        log.write_bytes(log.read_bytes().replace(b'"nonce"', b'"nonze"', 1))
    async with connect(location) as keyless, connect(location, encryption_key=OLD) as store:
        assert (await keyless.verify()).damaged[0].lost == [(0, 1)]
        with pytest.raises(CorruptSession):
            await store.load("a")
        assert len(await store.repair()) == 1
        meta, entries = await store.load("a", LoadOptions(entry_types=["state:zebra"]))
        assert (meta.title, entries[0].data) == ("zebra", {"zebra": 1})
    assert not any(b"zebra" in data for data in files(tmp_path).values())


async def test_metadata_filters_page_past_many_other_sessions():
    store = connect("memory://", encryption_key=OLD)
    for number in range(600):
        await store.update(f"{number:03}", metadata={"hit": number % 100 == 0})
    page = await store.list(metadata={"hit": True}, offset=1, limit=3)
    assert [meta.id for meta in page] == ["400", "300", "200"]
    assert [meta.id for meta in await store.list(metadata={"hit": True}, after=page[-1], limit=3)] == [
        "100",
        "000",
    ]


async def test_rotation_beside_writers_changes_no_session_and_leaves_no_old_key(any_location, tmp_path):
    ids = [f"s{number}" for number in range(70)]
    await fill(any_location, ids)
    async with (
        connect(any_location, encryption_key=[NEW, OLD], fsync=False) as store,
        connect(any_location, encryption_key=OLD) as outdated,
    ):
        await outdated.load("s0")
        wrapped = (await inner(store).keyring.get([*map(key_digest, ids)])).values()
        before = await store.list()
        writers = (fill(any_location, [f"{who}{n}" for n in range(8)], [NEW, OLD]) for who in "xxy")
        count, *_ = await asyncio.gather(store.rotate_key(), *writers)
        assert count >= len(wrapped) == 70
        assert not any(each in data for data in files(tmp_path).values() for each in wrapped)
        with pytest.raises(EncryptionError, match="another key"):
            await outdated.append("late", [Message.user("x")])
    async with connect(any_location, encryption_key=NEW) as store:
        assert (await store.list())[16:] == before
        result = await store.verify()
        assert (result.checked, result.damaged, await store.rotate_key()) == (86, [], 0)


KILLED = """
import asyncio, os, signal, sys
from agentstate import connect

store = connect(sys.argv[1], encryption_key=[input(), input()])
keyring = store._log.backend._inner.keyring
put, calls = keyring.put, []

async def put_until_killed(*args, **kwargs):
    calls.append(await put(*args, **kwargs))
    if len(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return calls[-1]

keyring.put = put_until_killed
asyncio.run(store.rotate_key())
"""


@pytest.mark.spread("any_location")
@pytest.mark.parametrize(("steps", "left"), [(1, 70), (2, 6), (3, 0)])
async def test_a_rotation_that_was_killed_loses_nothing_and_can_be_finished(
    any_location, tmp_path, steps, left
):
    ids = [f"s{number}" for number in range(70)]
    await fill(any_location, ids)
    async with connect(any_location, encryption_key=[NEW, OLD]) as store:
        old = await inner(store).keyring.get([KEYRING_HEADER, *map(key_digest, ids)])
        killed = PROCESSES.python("-c", KILLED, any_location, steps, input=f"{NEW}\n{OLD}\n")
        assert killed.returncode == -signal.SIGKILL
        assert (await store.verify()).damaged == []
        if left:
            async with connect(any_location, encryption_key=NEW) as hasty:
                with pytest.raises(EncryptionError, match=f"{left} of the sessions .* need an older key"):
                    await hasty.rotate_key()
        assert await store.rotate_key() == left
        assert not any(each in data for data in files(tmp_path).values() for each in old.values())
    async with connect(any_location, encryption_key=NEW) as store:
        assert [(await store.load(id)).entries[0].content for id in ids] == [f"Hi {id}" for id in ids]
