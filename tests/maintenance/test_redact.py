"""`redact` finds a secret in any form, says where it stays, and harms nothing else."""

import base64
import json

import msgspec
import pytest

from agentstate import (
    Compaction,
    Custom,
    File,
    Message,
    Redactor,
    SessionBusy,
    SessionMigrator,
    State,
    TantivyIndex,
    ToolCall,
    Unsupported,
    WhooshIndex,
    connect,
    generate_key,
)
from agentstate.context.transcript import shorten
from agentstate.search.options import session_key
from tests.forks import PROCESSES
from tests.maintenance.test_erasure import SECRET, files_holding

pytestmark = pytest.mark.anyio

CARD = 4111111111111111


def b64(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize("secret", ['hun"ter\\2', "pä🔑ss\nword", str(CARD)])
@pytest.mark.parametrize("depth", [1, 2, 5])
def test_json_stays_json_at_any_depth(secret, depth):
    text = CARD if secret.isdigit() else secret
    for _ in range(depth):
        text = json.dumps({"a": text, "b": "é\\"})
    text = Redactor([secret]).text(text)
    for _ in range(depth):
        text, other = json.loads(text).values()
        assert other == "é\\"
    assert text == "[redacted]"


async def test_numbers_keys_files_and_packed_values(store):
    secret = str(CARD)

    def entries(value):
        packed = msgspec.msgpack.encode(msgspec.msgpack.Ext(5, msgspec.msgpack.encode({"card": value})))
        text = b64(f"card {value}".encode())
        return [
            State({"card": value}, f"key {value}"),
            Custom(f"name {value}", [["blob", ["msgpack", b64(packed)]], f"data:text/plain;base64,{text}"]),
            Message.user(File(data=text, media_type="text/plain")),
        ]

    await store.append("s", [*entries(CARD), Custom("keys", {secret: 1, "[redacted]": 2})])
    assert await store.redact(secret) == ["s"]
    *stored, keys = (await store.load("s")).entries
    for got, wanted in zip(stored, entries("[redacted]"), strict=True):
        assert got == msgspec.structs.replace(wanted, timestamp=got.timestamp)
    assert keys.data == {"[redacted]_": 1, "[redacted]": 2}


async def test_what_a_compaction_cut_in_two():
    store, text = connect("memory://"), f"{'a' * 14}{SECRET}{'b' * 300}{SECRET}{'c' * 3}"
    short = shorten(text, 30)
    assert SECRET[:6] in short and SECRET[-6:] in short and SECRET not in short
    await store.append("s", [Message.user(text), Compaction(short, 0, 1, memory={"texts": [short]})])
    await store.redact(SECRET)
    last = (await store.load("s")).entries[-1]
    assert SECRET[:3] not in last.summary and SECRET[-3:] not in last.summary
    assert last.memory == {"texts": [last.summary]}


async def test_behind_a_migrator_and_in_an_earlier_title(location, tmp_path):
    async with connect(location) as old:
        await old.append("s", [Message.user("hi"), Custom("debug", SECRET)])
        await old.update("t", title="qq7788zz")
        await old.search("qq7788zz")
        await old.update("t", title="Another")
        await old.redact("qq7788zz")
        assert files_holding(tmp_path, "qq7788zz") == []
    async with connect(location, migrator=SessionMigrator(2, {1: lambda _, all: all[:1]})) as new:
        assert await new.redact(SECRET) == ["s"]
        assert files_holding(tmp_path, SECRET) == []


async def test_it_does_the_rest_and_says_where_the_secret_stays(store):
    await store.append("call", [Message.assistant(ToolCall(SECRET, "f"))])
    await store.append("file", [Message.user(File(data=b64(b"\0" + SECRET.encode())))])
    await store.update("owned", owner=SECRET)
    await store.append(f"id-{SECRET}", [Message.user(SECRET)])
    async with store.session("live").run(SECRET):
        with pytest.raises(SessionBusy, match="still in 'live'"):
            await store.redact(SECRET)
        assert (await store.session(f"id-{SECRET}").messages())[0].text == "[redacted]"
    with pytest.raises(Unsupported) as raised:
        await store.redact(SECRET)
    for place in (
        "'call': entries[0].content.0.id",
        "'file': entries[0].content.0.data",
        "'owned': owner",
        "]': id",
    ):
        assert place in str(raised.value)
    assert SECRET not in str(raised.value)


async def test_without_a_match_no_file_changes(location, tmp_path):
    async with connect(location) as store:
        await store.append("s", [Message.user(f"words {SECRET}")])
        await store.redact(SECRET)
        await store.search("words")

        def stamps():
            files = [
                each for each in tmp_path.rglob("*") if each.is_file() and not each.name.endswith("-shm")
            ]
            return {each: (each.stat().st_size, each.stat().st_mtime_ns) for each in files}

        before = stamps()
        assert await store.redact("never-was-here") == []
        assert stamps() == before


@pytest.mark.parametrize("key", [None, generate_key()], ids=["plain", "encrypted"])
async def test_only_an_original_that_holds_it_goes(tmp_path, key):
    store = connect(tmp_path, encryption_key=key)
    for id, text in ("a", SECRET), ("b", "harmless"):
        for each in ("one", f"{text} and some more words", "three"):
            await store.append(id, [Message.user(each)])
        log = tmp_path / f"{id}.jsonl"
        line = max((each for each in log.read_bytes().splitlines() if each.startswith(b'{"type"')), key=len)
        log.write_bytes(log.read_bytes().replace(line, line[:-8] + b"AAAA" + line[-4:]))
    await store.repair()
    assert await store.redact(SECRET) == []
    assert [each.name for each in tmp_path.glob("*.damaged")] == ["b.damaged"]


async def test_an_earlier_title_goes_from_an_encrypted_log(tmp_path):
    store = connect(tmp_path, encryption_key=generate_key())
    for title in (SECRET, "Another"):
        await store.update("s", title=title)
    assert await store.redact("never-was-here") == []
    assert await store.redact(SECRET) == ["s"]
    assert await store.redact(SECRET) == []


KILLED = """
import asyncio, os, signal, sys, agentstate
store = agentstate.connect(sys.argv[1])
store._scrub = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
asyncio.run(store.redact(sys.argv[2]))
"""


async def test_the_next_one_finishes_a_killed_one(any_location, tmp_path):
    async with connect(any_location) as store:
        await store.append("s", [Message.user(SECRET)])
        await store.search(SECRET)
        assert PROCESSES.python("-c", KILLED, any_location, SECRET).returncode == -9
        assert await store.redact(Redactor(patterns=[SECRET])) == []
        assert await (await store._attached()).index.progress(None) == {}
        assert files_holding(tmp_path, SECRET) == []


@pytest.mark.parametrize(
    ("how", "engine"), [("redact", None), ("delete", TantivyIndex), ("prune", WhooshIndex)]
)
async def test_a_search_does_not_write_erased_words_back(any_location, tmp_path, how, engine):
    async with connect(any_location) as store, connect(any_location) as other:
        await store.update("s", owner="ann")
        await store.append("s", [Message.user(SECRET)])
        await store.append("kept", [Message.user("harmless")])
        if engine and "://" not in str(any_location):
            other.use_index(engine())
        index = (await other._attached()).index
        update, written = index.update, []

        async def late(updates):
            if not written:
                written.append(True)
                await (
                    store.prune(owner="ann")
                    if how == "prune"
                    else getattr(store, how)("s" if how == "delete" else SECRET)
                )
                try:
                    await update(updates)
                finally:
                    written.extend(await index.progress([session_key("s")]))
            else:
                await update(updates)

        index.update = late
        assert [hit.session_id for hit in await other.search("harmless")] == ["kept"]
        assert written == [True]
        assert files_holding(tmp_path, SECRET) == []
