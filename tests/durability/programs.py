"""What the tests run in other processes. A failed assertion there gives an exit code of 1."""

import asyncio
import ctypes
import itertools
import os
import resource
import subprocess
import sys
from pathlib import Path

from agentstate import Message, SessionMeta, SessionNotFound, StorageError, connect
from tests.forks import PROCESSES


def _main(program, args):
    asyncio.run(program(*args))


def start(program, *args):
    process = PROCESSES.Process(target=_main, args=(program, args), daemon=True)
    process.start()
    return process


def finish(*started):
    for process in started:
        process.join()
    assert [process.exitcode for process in started] == [0] * len(started)


def said(text, count=1):
    return [Message.user(text)] * count


async def texts(store, id="s"):
    try:
        return [entry.content for entry in (await store.load(id)).entries]
    except SessionNotFound:
        return []


async def refused(call):
    try:
        await call
    except StorageError as error:
        return str(error)
    return None


def batch_size(name):
    """Some batches take one frame, and others two."""
    return (1, 3, 70)[int(name.split()[-1]) % 3]


async def write_until_killed(location, writer, pipe):
    store = connect(location)

    async def write(task):
        for number in itertools.count():
            name = f"{writer} {task} {number}"
            meta = await store.append("s", said(name, batch_size(name)), idempotency_key=name)
            pipe.send((name, meta.sequence))

    await asyncio.gather(write(0), write(1))


async def open_together(locations, barrier, name):
    for location in locations:
        barrier.wait(60)
        async with connect(location) as store:
            await store.list()
            await store.append("s", said(name))


async def many_sessions(location, count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    ids = [f"s{n}" for n in range(count)]
    async with connect(location) as store:
        await asyncio.gather(*(store.append(id, said(id), idempotency_key=id) for id in ids))
        assert await asyncio.gather(*(texts(store, id) for id in ids)) == [[id] for id in ids]
        assert {meta.id for meta in await store.list()} == set(ids)


async def read_only(location):
    async with connect(location) as store:
        await store.append("s", said("kept"))
        meta, _ = await store.load("s")
    folder = Path(location).parent
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)
    if os.geteuid() == 0:  # Permissions do not bind root.
        os.setgid(65534)
        os.setuid(65534)
    assert not os.access(folder, os.W_OK)
    async with connect(location) as store, connect(folder / "new" / Path(location).name) as new:
        for write in (
            store.append("s", said("more")),
            store.append("other", said("new")),
            store.update("s", title="title"),
            store.save("s", meta, said("replaced")),
            store.delete("s"),
            new.append("s", said("new")),
        ):
            assert str(folder) in await refused(write)
            assert (await texts(store), await store.list()) == (["kept"], [meta])


async def fill(store, make_room):
    """Append until there is no room, then make some."""
    written = []
    for number in range(1000):
        text = f"{number:05}" * 1000
        if await refused(store.append("s", said(text, 5), idempotency_key=str(number))):
            break
        written += [text] * 5
    assert 0 < number < 999
    assert await refused(store.save("s", (await store.load("s")).meta, said(text, 1000)))
    assert await refused(store.append("new", said(text, 1000)))
    assert (await texts(store), len(await store.list())) == (written, 1)
    make_room()
    await store.append("s", said(text, 5), idempotency_key=str(number))
    assert await texts(store) == written + [text] * 5


async def fill_to_size_limit(location):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, usual[1]))
    async with connect(location) as store:
        await fill(store, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, usual))


async def fail_each_call(location, error, of_syncs, lasting):
    """With faults.c preloaded: fail each write or sync in turn, of a first append, a later one and a save."""
    arm = ctypes.CDLL(os.environ["LD_PRELOAD"]).arm
    base, name = Path(location).parent, Path(location).name
    for kind in ("first", "append", "save"):
        for nth in itertools.count(1):
            folder = base / f"{kind}{nth}"
            folder.mkdir()
            async with connect(folder / name) as store:
                before = [] if kind == "first" else ["old"]
                meta = await store.append("s", said("old")) if before else SessionMeta("s")
                arm(nth, error, of_syncs, lasting)
                new = said("new", 70)
                failed = await refused(
                    store.save("s", meta, new) if kind == "save" else store.append("s", new)
                )
                if not arm(0, 0, 0, 0):
                    assert nth > 1 and not failed
                    break
                after = before * (kind != "save") + ["new"] * 70
                # SQLite ignores a failed sync of a folder, and JSONL a failed write of the final newline.
                assert failed or kind == "first" or not of_syncs, "a failed sync was acknowledged"
                allowed = [before if failed else after]
                if kind == "save" and of_syncs and nth == 2 and not name.endswith(".db"):
                    allowed = [after]  # The folder's sync, which comes once the old log is gone.
                # A copy is what a kill would leave now. Copying in this process would drop SQLite's locks.
                subprocess.run(["cp", "-r", folder, f"{folder}-killed"], check=True)
                async with connect(f"{folder}-killed/{name}") as copy:
                    for each in (copy, store):
                        found = await texts(each)
                        assert found in allowed, (kind, nth, failed, each is copy, found)
                        await each.append("s", said("next"))
                        assert await texts(each) == [*found, "next"]


if __name__ == "__main__":
    asyncio.run(fail_each_call(sys.argv[1], *map(int, sys.argv[2:])))
