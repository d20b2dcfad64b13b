"""Real processes, on each durable backend: killed, racing to make a store, or short of descriptors."""

import contextlib
import itertools
import signal
import time
from pathlib import Path
from random import Random

import pytest

from agentstate import connect
from tests.durability import LONG, programs
from tests.forks import PROCESSES

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(1800 if LONG else 120)]


class Writer:
    def __init__(self, location, name):
        self.pipe, theirs = PROCESSES.Pipe(duplex=False)
        self.process = programs.start(programs.write_until_killed, location, name, theirs)
        theirs.close()

    def kill(self, delay):
        """Kill it while it is at work, and return all that it was told had been written."""
        acknowledged = [self.pipe.recv()]
        time.sleep(delay)
        self.process.kill()
        self.process.join()
        assert self.process.exitcode == -signal.SIGKILL
        with self.pipe, contextlib.suppress(EOFError):
            while True:
                acknowledged.append(self.pipe.recv())
        return acknowledged


@pytest.mark.parametrize("seed", range(50 if LONG else 1))
async def test_killed_writers_lose_nothing_acknowledged(location, seed, record_property):
    random, kills = Random(seed), 20 if LONG else 6
    writers, acknowledged = [Writer(location, name) for name in range(3)], []
    for name in range(3, kills + 3):
        acknowledged += writers.pop(random.randrange(len(writers))).kill(random.uniform(0, 0.005))
        if name < kills:
            writers.append(Writer(location, name))
    async with connect(location) as store:
        batches = [(name, len([*run])) for name, run in itertools.groupby(await programs.texts(store))]
        assert all(size == programs.batch_size(name) for name, size in batches)
        sequences = {name: sequence for sequence, (name, _) in enumerate(batches, 1)}
        assert len(sequences) == len(batches)
        assert [(name, sequences.get(name)) for name, _ in acknowledged] == acknowledged
        await store.append("s", programs.said("repeated"), idempotency_key=batches[-1][0])
        assert (await store.append("s", programs.said("next"))).sequence == len(batches) + 1
    record_property("kills", kills)
    record_property("acknowledged_batches", len(acknowledged))


async def test_eight_processes_make_one_store_and_its_folders(location):
    path, barrier = Path(location), PROCESSES.Barrier(8)
    places = [path.parent / str(n) / "nested" / path.name for n in range(50 if LONG else 2)]
    programs.finish(*[programs.start(programs.open_together, places, barrier, name) for name in "01234567"])
    for place in places:
        async with connect(place) as store:
            assert sorted(await programs.texts(store)) == [*"01234567"]


def test_far_more_sessions_than_open_files(location):
    programs.finish(programs.start(programs.many_sessions, location, 10_000 if LONG else 600))
