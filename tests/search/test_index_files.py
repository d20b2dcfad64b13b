import asyncio
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

from agentstate.errors import InvalidValue, Unsupported
from agentstate.search import words
from agentstate.search.file_index import TantivyIndex, WhooshIndex, erase_indexes
from agentstate.search.index import TITLE, Document, Filters, Progress, Update
from agentstate.search.words import parse
from tests.forks import PROCESSES

pytestmark = pytest.mark.anyio

A, B = "a" * 32, "b" * 32


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(params=[WhooshIndex, TantivyIndex])
def engine(request):
    return request.param


@pytest.fixture
def root(tmp_path):
    return tmp_path / "index"


async def add(index, key, *texts, title=None, reset=False):
    before = (await index.progress([key])).get(key)
    start = before.turns if before and not reset else 0
    numbered = [*enumerate(texts, start), *([(TITLE, title)] if title else [])]
    documents = [Document(at, at, at, (key, f"r{at % 2}"), words.terms(text)) for at, text in numbered]
    end = start + len(texts)
    await index.update(
        [Update(key, before, Progress(f"id-{key}", "log", str(end), end, end), reset, documents)]
    )


async def find(index, text):
    found = await index.find(parse(text), Filters(), 1000)
    return sorted((each.key, each.position) for each in found.candidates)


def files(root):
    return sorted(path for path in root.glob("*/*") if path.stat().st_size)


PRELUDE = "import asyncio, os, sys\nfrom tests.search.test_index_files import *\n"


def script(code, *arguments):
    command = [sys.executable, "-c", PRELUDE + code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)


def output(code, *arguments):
    return PROCESSES.python(
        "-c", PRELUDE + code, *arguments, cwd=Path(__file__).parents[2], check=True
    ).stdout


async def test_the_engines_agree():
    chance = random.Random(5)
    vocabulary = ["red", "green", "blue", "main.py", "getUserName", "北京大学", "cat", "dog"]
    indexes = WhooshIndex(), TantivyIndex()
    for step in range(30):
        texts = [" ".join(chance.choices(vocabulary, k=chance.randint(1, 9))) for _ in range(5)]
        key, reset = chance.choice([A, B]), step in (5, 8)
        for index in indexes:
            await add(index, key, *texts[1:], title=texts[0], reset=reset)
    for filters in Filters(), Filters((frozenset([A]), frozenset(["r1"]))), Filters((), 2, 40):
        for text in "red cat", '"red green" dog', '"getUserName"', "北京 main.py":
            one, two = [await index.find(parse(text), filters, 1000) for index in indexes]
            assert one.candidates
            assert (sorted(one.candidates), *one[1:3]) == (sorted(two.candidates), *two[1:3])
        one, two = [await index.locate([(A, at) for at in range(200)], filters) for index in indexes]
        assert one == two != {}
    assert await indexes[0].progress(None) == await indexes[1].progress(None)


async def test_an_index_is_shared_private_and_lasting(engine, root):
    one, two = engine(root), engine(root)
    await add(one, A, "apple")
    identity = await one.identity()
    for turn in range(12):
        await add([two, one][turn % 2], B, "apple")
    await one.close()
    for index in one, two, engine(root):
        assert len(await find(index, "apple")) == 13
        assert await index.identity() == identity
    assert not any(path.stat().st_mode & 0o077 for path in [root, *root.rglob("*")])


async def test_an_update_from_stale_progress_is_skipped(engine, root):
    index = engine(root)
    await add(index, A, "apple")
    await index.update([Update(A, None, Progress("a", "log", "", 0, 0), True, [])])
    assert await find(index, "apple") == [(A, 0)]


async def test_an_empty_index_creates_nothing(engine, root, tmp_path):
    index = engine(root)
    assert await index.identity() == await index.identity()
    assert await find(index, "apple") == []
    await index.update([])
    await index.erase([A])
    erase_indexes(str(root), lambda engine: True)
    assert list(tmp_path.iterdir()) == []


async def test_a_folder_that_cannot_be_made_means_memory(engine, root):
    root.write_text("a file")
    index = engine(root / "inside")
    await add(index, A, "apple")
    assert await find(index, "apple") == [(A, 0)]


def test_a_full_disk_means_memory(engine, root):
    code = f"""
import resource
from agentstate.search.index import IndexLost
async def main(index):
    await add(index, A, "apple")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    try:
        await add(index, B, "apple")
    except IndexLost:
        await add(index, A, "apple")
        print(len(await find(index, "apple")))
asyncio.run(main({engine.__name__}(sys.argv[1])))
"""
    assert output(code, root) == "1\n"


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1])),
        lambda path: path.write_bytes(b"garbage" * 99),
    ],
)
async def test_damage_to_any_file_empties_the_index(engine, root, damage):
    index = engine(root)
    await add(index, A, "apple")
    for at in range(len(files(root))):
        identity = await index.identity()
        damage(files(root)[at])
        assert await engine(root).progress(None) == {}
        assert await index.identity() != identity
        await add(index, A, "apple")
        assert await find(index, "apple") == [(A, 0)]


async def test_files_cut_short_under_an_open_index_are_noticed(engine, root):
    index = engine(root)
    await add(index, A, "apple")
    identity = await index.identity()
    for path in files(root):
        if path.name != "manifest":
            path.write_bytes(b"")
    assert await find(index, "apple") == []
    assert await index.identity() != identity


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("signer", ["this user", "another user"])
async def test_only_an_index_signed_by_this_user_is_unpickled(root, tmp_path, monkeypatch, signer):
    from whoosh.filedb.filetables import HashWriter

    marker = tmp_path / "marker"
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / signer))
        patch.setattr(
            HashWriter,
            "_write_extras",
            lambda self: self.dbfile.write(pickle.dumps({**self.extras, "extra": Marker(marker)})),
        )
        await add(WhooshIndex(root), A, "apple")
    marker.rmdir()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "this user"))
    assert bool(await find(WhooshIndex(root), "apple")) == marker.exists() == (signer == "this user")


async def test_a_swapped_segment_is_not_unpickled(root, tmp_path):
    await add(WhooshIndex(root), A, "apple")
    files(root)[0].write_bytes(pickle.dumps(Marker(tmp_path / "marker")))
    assert await find(WhooshIndex(root), "apple") == []
    assert not (tmp_path / "marker").exists()


async def test_a_copy_is_not_opened(engine, root, tmp_path):
    await add(engine(root), A, "apple")
    shutil.copytree(root, tmp_path / "copy")
    assert await engine(tmp_path / "copy").progress(None) == {}
    assert await find(engine(root), "apple") == [(A, 0)]


async def test_emptying_follows_no_link_and_spares_other_folders(engine, root, tmp_path):
    await add(engine(root), A, "apple")
    folder = files(root)[0].parent
    kept = folder.rename(root / "mine")
    before = sorted(kept.iterdir())
    folder.symlink_to(kept)
    outdated = root / f"{engine._engine_name}-0.1-words0-layout0"
    outdated.mkdir()
    (outdated / "link").symlink_to(kept)
    await add(engine(root), B, "apple")
    assert await find(engine(root), "apple") == [(B, 0)]
    assert sorted(kept.iterdir()) == before
    assert not outdated.exists()


async def test_erasing_leaves_no_word_or_id(engine, root):
    index = engine(root)
    await add(index, B, "apple")
    await add(index, A, "zanzibar")
    await add(index, A, "quokka", reset=True)
    for _ in range(5):
        await add(index, B, "apple")
    identity = await index.identity()
    assert b"quokka" in b"".join(path.read_bytes() for path in files(root))
    await engine(root).erase([A])
    content = b"".join(path.read_bytes() for path in files(root))
    assert not any(word in content for word in (b"zanzibar", b"quokka", A.encode()))
    assert await index.identity() != identity
    assert await find(index, "quokka") == []
    assert len(await find(index, "apple")) == (6 if engine is WhooshIndex else 0)


async def test_erasing_indexes_can_keep_one_engine(root):
    whoosh, tantivy = WhooshIndex(root), TantivyIndex(root)
    for index in whoosh, tantivy:
        await add(index, A, "apple")
    erase_indexes(str(root), lambda engine: engine != "whoosh")
    assert not list(root.glob("tantivy*"))
    assert (await find(whoosh, "apple"), await find(tantivy, "apple")) == ([(A, 0)], [])


async def test_small_segments_are_merged(root):
    index = WhooshIndex(root)
    for _ in range(150):
        await add(index, A, "apple pie", title="fruit")
    assert len(files(root)) < 12
    assert len(await find(index, "apple fruit")) == 151


async def test_a_killed_writer_leaves_a_usable_index(engine, root):
    code = f"""
async def main(index):
    while True:
        await add(index, A, *["apple"] * 5)
        print(flush=True)
asyncio.run(main({engine.__name__}(sys.argv[1])))
"""
    with script(code, root) as child:
        for _ in range(5):
            assert child.stdout.readline()
        await anyio.sleep(0.005)
        child.send_signal(signal.SIGKILL)
    index = engine(root)
    await add(index, A, "apple")
    turns = (await index.progress([A]))[A].turns
    assert await find(index, "apple") == [(A, at) for at in range(turns)]


def test_threads_loops_and_trio(engine, root):
    indexes = engine(root), engine(root)

    def work(at):
        anyio.run(add, indexes[at % 2], f"{at:032x}", "apple", backend=["asyncio", "trio"][at // 4])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(asyncio.run(find(indexes[0], "apple"))) == 8


def test_a_forked_child_can_write(engine, root):
    code = f"""
index = {engine.__name__}(sys.argv[1])
asyncio.run(add(index, A, "apple"))
if not os.fork():
    asyncio.run(add(index, B, "apple"))
    os._exit(0)
os.wait()
print(len(asyncio.run(find(index, "apple"))))
"""
    assert output(code, root) == "2\n"


def test_importing_loads_no_engine():
    code = (
        "import sys; from agentstate import *; sys.exit('whoosh' in sys.modules or 'tantivy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_misuse_is_named(engine, monkeypatch):
    with pytest.raises(InvalidValue, match="must name a folder"):
        engine(5)
    index = engine()
    index.attach(None)
    with pytest.raises(InvalidValue, match="one for each store"):
        index.attach(None)
    monkeypatch.setitem(sys.modules, "tantivy", None)
    with pytest.raises(Unsupported, match=r"pip install .*\[tantivy\]"):
        TantivyIndex()


async def test_processes_update_and_search_at_once(engine, root):
    code = f"""
async def main(index, key):
    for turn in range(10):
        await add(index, key, "apple " + key, title="fruit")
        assert len(await find(index, key)) == turn + 1
asyncio.run(main({engine.__name__}(sys.argv[1]), sys.argv[2]))
"""
    await asyncio.gather(*(asyncio.to_thread(output, code, root, key) for key in (A, B)))
    assert len(await find(engine(root), "apple fruit")) == 22
