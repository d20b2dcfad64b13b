"""Rows that are fetched and checked together are treated as strictly as single ones."""

import pytest

from agentstate import CorruptSession, LoadOptions, Message, SqliteSessionStore, State
from tests.backends.test_sqlite_layout import execute

pytestmark = pytest.mark.anyio

LONG = (300, 310, 450)
ENTRIES = [
    Message.user(f"{n} " + "x" * (20_000 if n in LONG else 100)) if n % 9 and n < 800 else State(n, "a, b")
    for n in range(1000)
]
MESSAGES = [entry for entry in ENTRIES if isinstance(entry, Message)]
EDITS = {
    "a letter": "UPDATE entries SET data = CAST(replace(data, 'xx', 'xy') AS BLOB) WHERE slot = {0}",
    "a line break": "UPDATE entries SET data = CAST(data || x'0a' AS BLOB) WHERE slot = {0}",
    "no data": "UPDATE entries SET data = x'' WHERE slot = {0}",
    "a checksum": "UPDATE entries SET checksum = checksum + 1 WHERE slot = {0}",
    "a lost row": "DELETE FROM entries WHERE slot = {0}",
    "a row's neighbour": "UPDATE entries SET (checksum, data) = "
    "(SELECT checksum, data FROM entries WHERE slot = {0} + 1) WHERE slot = {0}",
}


@pytest.fixture
async def store(tmp_path):
    async with SqliteSessionStore(tmp_path / "a.db", fsync=False) as store:
        await store.append("s", ENTRIES)
        yield store


async def test_entries_keep_their_positions_and_tracks(store):
    assert (await store.load("s")).entries == ENTRIES
    messages = await store.session("s").messages()
    assert [message.position for message in messages] == [n for n in range(800) if n % 9]
    assert (await store.load("s", LoadOptions(entry_types=[Message, "state:a, b"]))).entries == ENTRIES


@pytest.mark.parametrize("last", [1, 50, 129, 500, 2000])
async def test_the_last_messages_are_found_behind_other_entries(store, last):
    assert await store.session("s").messages(last) == MESSAGES[-last:]


@pytest.mark.parametrize("position", [127, 128, 200, 300, 400])
@pytest.mark.parametrize("edit", EDITS)
async def test_damage_is_found_at_its_position(store, tmp_path, edit, position):
    execute(tmp_path / "a.db", EDITS[edit].format((1 << 32) + position))
    with pytest.raises(CorruptSession, match=f"position {position}"):
        await store.load("s")
