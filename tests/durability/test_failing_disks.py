"""Real failures, on each durable backend: no room, failing system calls, no right to write."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from agentstate import connect
from tests.durability import LONG, programs

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("making system calls fail needs Linux and a C compiler")
    library = tmp_path_factory.mktemp("shim") / "faults.so"
    source = Path(__file__).with_name("faults.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return str(library)


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if sys.platform != "linux" or not shutil.which("mount") or subprocess.run(command).returncode:
        pytest.skip("a small tmpfs cannot be mounted here")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_a_full_disk(location, small_disk):
    ballast = small_disk / "ballast"
    ballast.write_bytes(bytes(600_000))
    async with connect(location) as store:
        await programs.fill(store, ballast.unlink)


def test_a_limit_on_the_size_of_files(location):
    programs.finish(programs.start(programs.fill_to_size_limit, location))


CALLS = {"sync": (errno.EIO, 1, 0), "syncs": (errno.EIO, 1, 1), "writes-full": (errno.ENOSPC, 0, 1)}
CALLS |= {"write": (errno.EIO, 0, 0), "writes": (errno.EIO, 0, 1)} if LONG else {}


@pytest.mark.parametrize("calls", CALLS)
def test_failing_system_calls(location, shim, calls):
    command = [sys.executable, "-m", programs.__name__, location, *map(str, CALLS[calls])]
    subprocess.run(command, env=os.environ | {"LD_PRELOAD": shim}, cwd=Path(__file__).parents[2], check=True)


def test_a_read_only_store_reads_and_refuses_writes(location):
    with tempfile.TemporaryDirectory() as folder:  # Another user cannot enter pytest's own folder.
        programs.finish(programs.start(programs.read_only, os.path.join(folder, Path(location).name)))
