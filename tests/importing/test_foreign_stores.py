"""Another program's folder or database, opened as a store."""

import json
import subprocess
import sys

import pytest

from agentstate import Message, StorageError, connect
from tests.importing.test_databases import contents
from tests.importing.test_frameworks import CHAT, CLAUDE_CODE, lines

pytestmark = pytest.mark.anyio

SWINK = [{"id": "s", "title": "", "version": 1, "sequence": 1}, {"role": "user", "content": []}]
CALLS = [
    lambda store: store.list(),
    lambda store: store.load("s"),
    lambda store: store.append("s", [Message.user("hi")]),
    lambda store: store.append("new", [Message.user("hi")]),
    lambda store: store.delete("s"),
    lambda store: store.search("hi"),
    lambda store: store.pending(),
    lambda store: store.verify(),
    lambda store: store.repair("s"),
]
# The writer ends without closing, so that its WAL stays.
WRITER = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
db.executescript(sys.argv[2])
os._exit(0)
"""


async def assert_refused(location):
    for call in CALLS:
        async with connect(location) as store:
            with pytest.raises(StorageError, match="agentstate import"):
                await call(store)


@pytest.mark.parametrize(
    ("name", "text"),
    [("s.jsonl", lines(SWINK)), ("project/s.jsonl", lines(CLAUDE_CODE)), ("chat.json", json.dumps(CHAT))],
    ids=["swink", "claude_code", "loose"],
)
async def test_a_folder(tmp_path, name, text):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    await assert_refused(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("first", ["", "CREATE TABLE a (x);"])
async def test_a_database_with_a_wal(tmp_path, first):
    script = f"{first} PRAGMA journal_mode = wal; CREATE TABLE b (x)"
    subprocess.run([sys.executable, "-c", WRITER, tmp_path / "other.db", script], check=True)
    before = contents(tmp_path)
    await assert_refused(tmp_path / "other.db")
    after = contents(tmp_path)
    if not first:  # To see tables that are only in the WAL, SQLite rebuilds its index of it.
        del before[tmp_path / "other.db-shm"], after[tmp_path / "other.db-shm"]
    assert after == before


async def test_a_store_may_have_a_transcript_beside_its_logs(tmp_path):
    await connect(tmp_path / "first").append("s", [Message.user("hi")])
    (tmp_path / "s.jsonl").write_bytes((tmp_path / "first" / "s.jsonl").read_bytes())
    (tmp_path / "chat.json").write_text(json.dumps(CHAT))
    assert [meta.id for meta in await connect(tmp_path).list()] == ["s"]
