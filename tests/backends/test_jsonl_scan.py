"""A long log of single appends is checked in bulk, and as strictly as any other."""

import pytest

from agentstate import CorruptSession, JsonlSessionStore, LoadOptions, Message, State

pytestmark = pytest.mark.anyio

ENTRIES = [Message.user(f"{n} " + "x" * 1000) if n % 9 else State(n) for n in range(400)]
AT = 2 + 2 * 200  # The line of an entry that is several chunks into the file. Its seal follows.
EDITS = {
    "an entry": lambda frames: [frames[0].replace(b"xx", b"xy", 1), *frames[1:]],
    "a seal": lambda frames: [frames[0], frames[1].replace(b'"seq":', b'"seq":1'), *frames[2:]],
    "a lost frame": lambda frames: frames[2:],
    "a repeated frame": lambda frames: frames[:2] + frames,
    "swapped frames": lambda frames: frames[2:] + frames[:2],
    "a blank seal": lambda frames: [frames[0], b"\n", *frames[2:]],
}


@pytest.fixture
async def store(tmp_path):
    async with JsonlSessionStore(tmp_path, fsync=False) as store:
        for entry in ENTRIES:
            await store.append("s", [entry])
        yield store


async def test_entries_keep_their_positions_and_tracks(store):
    assert (await store.load("s")).entries == ENTRIES
    messages = (await store.load("s", LoadOptions(entry_types=[Message]))).entries
    assert [message.position for message in messages] == [n for n in range(400) if n % 9]


@pytest.mark.parametrize("edit", EDITS)
async def test_damage_in_the_middle_is_found(store, tmp_path, edit):
    lines = (tmp_path / "s.jsonl").read_bytes().splitlines(keepends=True)
    lines[AT : AT + 4] = EDITS[edit](lines[AT : AT + 4])
    (tmp_path / "s.jsonl").write_bytes(b"".join(lines))
    with pytest.raises(CorruptSession):
        await store.load("s")


async def test_every_byte_of_a_seal_is_checked(store, tmp_path):
    log = tmp_path / "s.jsonl"
    data = log.read_bytes()
    lines = data.splitlines(keepends=True)
    start = sum(map(len, lines[: AT + 1]))
    for at in range(start, start + len(lines[AT + 1])):
        log.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(CorruptSession):
            await store.load("s")
