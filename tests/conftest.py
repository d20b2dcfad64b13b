import atexit
import gc
import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from agentstate import connect
from tests import spread
from tests.postgres.sql import sql
from tests.postgres_server import running_server

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

# Set at import, so that fixtures of any scope and their subprocesses keep out of the user's own folder.
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="agentstate-tests-")
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

FIRST = (
    "tests/integrations/",
    "tests/runs/test_examples.py",
    "tests/test_docs.py",
    "tests/test_benchmarks.py",
)
ON_DISK = (
    "tests/backends/",
    "tests/checkpoints/",
    "tests/durability/test_processes.py",
    "tests/log/test_contract.py::TestOwnBackends",
    "tests/log/test_model.py",
    "tests/log/test_processes.py",
    "tests/log/test_sqlite.py",
    "tests/search/test_index_files.py",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks and the collected tests are many lasting objects, which no collection need walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before -k, which must not change whose turn it is.
def pytest_collection_modifyitems(config, items):
    left_out = spread.left_out(items)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    # Side by side, these go to one worker, so that only one imports the frameworks for a fork server.
    items.sort(key=lambda item: not item.nodeid.startswith(FIRST))


@pytest.fixture(scope="session")
def memory_folder():
    """A folder on a file system in memory, if there is a roomy one that can also hold programs."""
    status = os.statvfs("/dev/shm") if os.access("/dev/shm", os.W_OK) else None
    if not status or status.f_bavail * status.f_frsize < 2 << 30 or status.f_flag & os.ST_NOEXEC:
        yield None
    else:
        with tempfile.TemporaryDirectory(prefix="agentstate-tests-", dir="/dev/shm") as folder:
            yield Path(folder).resolve()


@pytest.fixture
def tmp_path(request, tmp_path_factory, memory_folder):
    """In memory, where a sync waits for no disk, except in the long form and for tests of how files are kept."""
    name = re.sub(r"\W", "_", request.node.name)[:30]
    if spread.LONG or not memory_folder or request.node.nodeid.startswith(ON_DISK):
        yield tmp_path_factory.mktemp(name)
    else:
        yield (folder := Path(tempfile.mkdtemp(prefix=name, dir=memory_folder)))
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets and samples, which are not part of the repository."""
    folder = os.environ.get("AGENTSTATE_TEST_DATA")
    if not folder:
        pytest.skip("AGENTSTATE_TEST_DATA does not name the folder of data sets and samples")
    return Path(folder)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the package as it was released in 0.1.0, for a subprocess's working folder and PYTHONPATH."""
    command = ["git", "archive", "e2cb4d6", "agentstate"]
    try:
        archive = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("the code of 0.1.0 comes from the git history, which is not here")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for member in files:
            if member.isfile():
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(files.extractfile(member).read())
    return folder


@pytest.fixture(scope="session")
def postgres_url():
    """A server that all tests share: the one that AGENTSTATE_TEST_POSTGRES names, or a throwaway one."""
    pytest.importorskip("asyncpg")
    if url := os.environ.get("AGENTSTATE_TEST_POSTGRES"):
        yield url
    else:
        with running_server("fsync=off") as server:
            yield server.url


@pytest.fixture
def postgres_location(postgres_url):
    """A store in a new schema of that server."""
    schema = f"test_{uuid.uuid4().hex}"
    yield f"{postgres_url}{'&' if '?' in postgres_url else '?'}schema={schema}"
    if os.environ.get("AGENTSTATE_TEST_POSTGRES"):
        sql(postgres_url, f"DROP SCHEMA IF EXISTS {schema} CASCADE")


def new_location(backend, request):
    if backend == "postgres":
        return request.getfixturevalue("postgres_location")
    name = {"jsonl": "sessions", "sqlite": "agents.db"}.get(backend)
    return str(request.getfixturevalue("tmp_path") / name) if name else "memory://"


@pytest.fixture(params=["jsonl", "sqlite"])
def location(request):
    """Where a new store of files can be made, once for each such backend."""
    return new_location(request.param, request)


@pytest.fixture(params=["jsonl", "sqlite", "postgres"])
def any_location(request):
    """Where a new store that outlives its process can be made, once for each such backend."""
    return new_location(request.param, request)


@pytest.fixture(params=["memory", "jsonl", "sqlite", "postgres"])
def store_location(request):
    return new_location(request.param, request)


@pytest.fixture
async def store(store_location):
    """An empty store, once for each backend."""
    async with connect(store_location) as opened:
        yield opened
