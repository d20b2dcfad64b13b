"""The benchmarks run, notice wrong results and leave users' stores alone. Nothing here is about speed."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import agentstate
from agentstate import JsonlSessionStore, Message, SyncSessionStore
from benchmarks import peers, targets, workloads
from benchmarks.__main__ import main
from benchmarks.measuring import Stalls, paired_ratio
from benchmarks.results import Figures, Growth, Memory, Race, Results
from benchmarks.workloads import Sizes

TINY = (
    "--rounds=1 --appends=3 --messages=4 --writers=2 --appends-per-writer=2"
    " --entries=60 --sessions=4 --session-length=2 --memory-appends=20 --steps=1 --step-messages=2"
)
OWN_STORES = """
import agentstate

class Shared(agentstate.JsonlSessionStore):
    def __init__(self):
        super().__init__({path!r})

class Forgetful(agentstate.JsonlSessionStore):
    def __init__(self, path):
        super().__init__(path)

    async def append(self, id, entries, *args):
        return await super().append(id, [each for each in entries if not each.text.startswith("0.2 ")], *args)

def blocking(path):
    return agentstate.SyncSessionStore(agentstate.connect(path))
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the harness at a tiny size, checks that it left nothing behind, and returns its JSON."""
    (tmp_path / "disk").mkdir()
    (tmp_path / "own_stores.py").write_text(OWN_STORES.format(path=str(tmp_path / "theirs")))
    monkeypatch.syspath_prepend(tmp_path)

    def run(*options):
        try:
            main([*TINY.split(), f"--dir={tmp_path / 'disk'}", f"--output={tmp_path / 'out'}", *options])
        finally:
            assert list((tmp_path / "disk").iterdir()) == []
        return json.loads((tmp_path / "out/results.json").read_bytes())

    yield run
    sys.modules.pop("own_stores", None)


def test_every_target_is_measured_and_written_out(bench, tmp_path, capsys):
    for module in ("agents", "langgraph.checkpoint.sqlite", "pydantic_ai_harness"):
        pytest.importorskip(module)
    results = bench("--only", *workloads.NAMES, "growth", "listing", "memory")
    assert len(results["targets"]) == 14 + 16
    assert [race["workload"] for race in results["races"][:2]] == ["step", "step-long"]
    assert all(each["met"] is not None and not each["full_size"] for each in results["targets"])
    (batch,) = (race["figures"] for race in results["races"] if race["workload"] == "load-batch")
    assert set(batch) == {"JSONL", "SQLite", "Bare limit", *(peer.name for peer in peers.PEERS.values())}
    assert batch["JSONL"]["speed"] == batch["SQLiteSession"]["median"] / batch["JSONL"]["median"]
    assert batch["JSONL"]["disk"] > 1
    assert batch["JSONL"]["longest_stall"] > 0
    assert "| Speed: durable append, one writer | JSONL |" in (tmp_path / "out/results.md").read_text()
    assert len([ElementTree.parse(chart) for chart in (tmp_path / "out").glob("*.svg")]) == 4
    assert "[15/15]" in capsys.readouterr().err


@pytest.mark.skipif(not os.environ.get("AGENTSTATE_LONG_TESTS"), reason="starts DBOS and many processes")
def test_the_rest_of_an_agents_work_is_measured(bench):
    for module in ("agents", "dbos", "langgraph.checkpoint.sqlite", "pydantic_ai_harness"):
        pytest.importorskip(module)
    only = ("tool", "frameworks", "start", "stalls", "stream", "tenfold")
    results = bench("--only", *only, "--message-bytes=40", f"--baseline={Path(__file__).parents[1]}")
    ran = [race["workload"] for race in results["races"]]
    assert ran == ["tool", *["frameworks"] * 5, "first", "list", "import", "first", "list"]
    assert sum(each["met"] is not None for each in results["targets"]) == 12 + 4


def test_encryption_is_measured_against_its_target(bench):
    results = bench("--only=encrypted")
    assert [each["bound"] for each in results["targets"] if each["measured"]] == ["at most 1.3x"] * 8


def test_a_missing_peer_is_skipped(bench, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "agents", None)
    results = bench("--only=append", "--peers=agents")
    assert "SQLiteSession skipped: cannot import agents" in capsys.readouterr().out
    assert set(results["races"][0]["figures"]) == {"JSONL", "SQLite", "Bare limit"}
    assert {each["met"] for each in results["targets"]} == {None}


def test_a_peer_that_does_not_sync_is_skipped(bench, monkeypatch):
    pytest.importorskip("agents")
    monkeypatch.setattr(peers.AgentsSqlite, "synchronous", lambda self: asyncio.sleep(0, 1))
    assert "its PRAGMA synchronous is 1" in bench("--only=append", "--peers=agents")["notes"][0]


@pytest.mark.parametrize("workload", ["append", "last"])
def test_a_store_that_loses_a_message_fails_the_run(bench, workload):
    with pytest.raises(SystemExit, match=r"Forgetful, .* did not give back"):
        bench(f"--only={workload}", "--peers", "--store-class=own_stores:Forgetful")


def test_a_request_that_lacks_an_exchange_fails_the_run(bench, monkeypatch):
    monkeypatch.setattr("benchmarks.contenders.exchanges", lambda results: [])
    with pytest.raises(SystemExit, match="did not give back the whole history"):
        bench("--only=step-long", "--peers")


def test_sessions_at_a_location_are_left_alone(bench, any_location):
    with SyncSessionStore(agentstate.connect(any_location)) as store:
        before = [store.append(id, [Message.user("mine")]) for id in ("history", "s")]
    results = bench("--only=load", "--peers", f"--store={any_location}", "--store=memory://")
    assert len(results["races"][0]["figures"]) == 3
    assert "Memory keeps nothing once closed" in results["notes"][0]
    with SyncSessionStore(agentstate.connect(any_location)) as store:
        assert sorted(store.list(), key=lambda meta: meta.id) == before
    assert not list(Path(any_location).parent.rglob("agentstate-bench-*"))


def test_a_class_of_your_own_keeps_its_sessions_and_none_of_ours(bench, tmp_path):
    with SyncSessionStore(JsonlSessionStore(tmp_path / "theirs")) as store:
        before = store.append("history", [Message.user("mine")])
        classes = ["--store-class=own_stores:Shared", "--store-class=own_stores:blocking"]
        assert {"Shared", "blocking"} < set(bench("--only=load", "--peers", *classes)["races"][0]["figures"])
        assert store.list() == [before]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--store-class=own_stores:Nope", "cannot load the class"),
        ("--store=redis://x", "no store for"),
        ("--baseline=nowhere", "not a checkout"),
    ],
)
def test_bad_options_name_the_cause(bench, option, cause):
    with pytest.raises(SystemExit, match=cause):
        bench(option)


def test_verdicts_follow_the_figures():
    def figures(role, median):
        return Figures(role, [median], median, 0, median, median, speed=6 / median, disk=1.4)

    race = {"JSONL": figures("store", 3), "SQLite": figures("store", 3), "Quick": figures("peer", 4)}
    results = Results({}, {}, races=[Race("load", "", False, race)])
    results.growth = [Growth("append", "", "JSONL", 1, 1.6, 1.6), Growth("append", "", "SQLite", 1, 1, 1)]
    results.memory = [Memory("JSONL", 1, 1, [], 50), Memory("SQLite", 1, 1, [], 1)]
    found = targets.verdicts(results, Sizes(), {"JSONL": "JSONL", "SQLite": "SQLite"})
    found = [each for each in found if each.met is not None]
    assert [(each.store, each.met) for each in found] == [("JSONL", False), ("SQLite", True)] * 4
    assert found[0].faster_peer == "1.33x Quick"
    assert [each.full_size for each in found] == [True] * 6 + [False] * 2


@pytest.mark.anyio
async def test_a_blocked_loop_shows_as_a_stall():
    stalls = Stalls()
    with stalls:
        await asyncio.sleep(0.002)
        time.sleep(0.03)
    assert stalls.longest >= 0.03


def test_a_slow_spell_that_starts_within_a_round_favours_nobody():
    assert paired_ratio([2, 2, 6, 6, 6], [1, 1, 1, 3, 3]) == 2


def test_the_service_suite_measures_each_figure(tmp_path, capsys):
    sizes = ["--sessions=10", "--sends=1", "--rounds=1", "--readers=3", "--idle=0.2"]
    main(["service", "--only=jsonl", *sizes, f"--dir={tmp_path}"])
    titles = [line[:26].strip() for line in capsys.readouterr().out.splitlines()]
    assert titles == ["JSONL", "runs", "pending", "send to loop", "idle worker", "3 idle readers"]
    assert list(tmp_path.iterdir()) == []
