"""Behind the real PgBouncer, in transaction mode. The model is scripted."""

import pytest

from agentstate import SyncSessionStore, connect
from agentstate.testing import SessionStoreContract
from tests.postgres.faults import new_store, own_pooler, own_server  # noqa: F401
from tests.runs.agent import ANSWER, EFFECTS, PAUSED, exit_code, recorded, run_one_turn, run_to_end, start


class TestBehindPgBouncer(SessionStoreContract):
    @pytest.fixture
    async def store(self, pooler):
        async with connect(new_store(pooler, lease=15), fsync=False) as store:
            yield store


def test_workers_make_the_schema_at_once_and_others_resume_their_runs(pooler, tmp_path):
    location = new_store(pooler, lease=15)
    for target, code in ((run_one_turn, PAUSED), (run_to_end, 0)):
        workers = [start(target, location, id, tmp_path / id) for id in "abcde"]
        assert [*map(exit_code, workers)] == [code] * 5
    with SyncSessionStore(connect(location)) as store:
        for id in "abcde":
            assert store.session(id).messages()[-1].text == ANSWER
            assert sorted(line.split()[0] for line in recorded(tmp_path / id)) == EFFECTS
