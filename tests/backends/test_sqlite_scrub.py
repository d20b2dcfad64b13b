"""The file is rewritten when an erasure is owed, and only then."""

import asyncio
import sqlite3

import pytest

from agentstate import Message, connect
from tests.forks import PROCESSES

pytestmark = pytest.mark.anyio

KILLED = """
import asyncio, os, signal, sqlite3, sys, agentstate
real = sqlite3.connect
def traced(*args, **options):
    db = real(*args, **options)
    db.set_trace_callback(lambda sql: sql.startswith(sys.argv[2]) and os.kill(os.getpid(), signal.SIGKILL))
    return db
sqlite3.connect = traced
asyncio.run(agentstate.connect(sys.argv[1]).delete("1"))
"""


@pytest.fixture
def steps(monkeypatch):
    """The rewrites and checkpoints so far."""
    seen, real = [], sqlite3.connect
    names = {"VACUUM": "vacuum", "PRAGMA wal_checkpoint(TRUNCATE)": "checkpoint"}

    def traced(*args, **options):
        db = real(*args, **options)
        db.set_trace_callback(lambda sql: sql in names and seen.append(names[sql]))
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    return seen


@pytest.fixture
async def path(tmp_path):
    async with connect(tmp_path / "a.db", fsync=False) as store:
        for number in range(20):
            await store.append(str(number), [Message.user(f"secret-{number}.")])
    return tmp_path / "a.db"


def is_on_disk(path, text):
    return any(text.encode() in file.read_bytes() for file in path.parent.iterdir() if file.is_file())


async def test_deleting_nothing_rewrites_nothing(path, steps):
    async with connect(path) as store:
        assert not await store.delete("never")
        assert steps == []
        assert await store.delete("0")
    async with connect(path) as store:
        await store.append("1", [Message.user("more")])
        assert not await store.delete("0")
        assert not await store.delete("never")
    assert steps == ["vacuum", "checkpoint"]


async def test_deletes_that_arrive_together_share_a_rewrite(path, steps):
    async with connect(path) as store:
        assert all(await asyncio.gather(*(store.delete(str(number)) for number in range(20))))
        assert 1 <= steps.count("vacuum") <= 2
        assert not is_on_disk(path, "secret")


@pytest.mark.parametrize(
    ("killed_at", "left"),
    [
        ("SELECT 1 FROM sqlite_master WHERE name = 'scrubs'", ["vacuum", "checkpoint"]),
        ("VACUUM", ["vacuum", "checkpoint"]),
        ("PRAGMA wal_checkpoint", ["checkpoint"]),
    ],
)
async def test_the_next_delete_finishes_a_killed_one(path, steps, killed_at, left):
    async with connect(path) as store:
        await store.delete("0")
        steps.clear()
        assert PROCESSES.python("-c", KILLED, path, killed_at).returncode == -9
        assert not await store.delete("never")
        assert steps == left
        assert not is_on_disk(path, "secret-1.")


async def test_a_rewrite_that_was_put_off_stays_owed(path, steps):
    async with connect(path, vacuum=False) as hasty, connect(path) as store:
        await hasty.redact("secret-1.")
        await hasty.delete("never")
        assert steps == ["checkpoint"]
        await store.delete("never")
        assert steps == ["checkpoint", "vacuum", "checkpoint"]
