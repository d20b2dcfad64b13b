import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

# Set at import, so that fixtures of any scope and their subprocesses keep out of the user's own folder.
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="agentstate-tests-")
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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


@pytest.fixture(params=["jsonl", "sqlite"])
def location(request, tmp_path):
    """Where a new store that outlives its process can be made, once for each such backend."""
    return str(tmp_path / {"jsonl": "sessions", "sqlite": "agents.db"}[request.param])


@pytest.fixture(params=["memory", "jsonl", "sqlite"])
async def store(request, tmp_path):
    """An empty store, once for each backend."""
    from agentstate import connect

    places = {"memory": "memory://", "jsonl": tmp_path / "sessions", "sqlite": tmp_path / "agents.db"}
    async with connect(places[request.param]) as opened:
        yield opened
