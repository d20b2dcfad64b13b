"""The benchmarks run and notice wrong results. Nothing here is about speed."""

import re
import sys

import pytest

from benchmarks import contenders, store
from benchmarks.workloads import WrongResult

TINY = ["--rounds=2", "--appends=3", "--messages=60", "--writers=3", "--appends-per-writer=2"]


def test_every_workload_has_a_ratio_for_both_backends(tmp_path, capsys):
    pytest.importorskip("agents")
    store.main([*TINY, f"--dir={tmp_path}"])
    assert len(re.findall(r"\d\.\d\dx", capsys.readouterr().out)) == 5 * 2
    assert list(tmp_path.iterdir()) == []


def test_a_missing_peer_is_skipped(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "agents", None)
    store.main([*TINY, "--only=append", f"--dir={tmp_path}"])
    output = capsys.readouterr().out
    assert "SQLiteSession skipped: openai-agents is not installed" in output
    assert output.count(" ms ") == 2


@pytest.mark.parametrize("workload", ["append", "last"])
def test_a_store_that_loses_a_message_fails_the_run(tmp_path, monkeypatch, workload):
    class Forgetful(contenders.AgentState):
        async def load(self, session_id, last=None):
            return (await super().load(session_id, last))[1:]

    monkeypatch.setitem(sys.modules, "agents", None)
    monkeypatch.setitem(contenders.CONTENDERS, "JSONL", Forgetful)
    with pytest.raises(WrongResult):
        store.main([*TINY, f"--only={workload}", f"--dir={tmp_path}"])
