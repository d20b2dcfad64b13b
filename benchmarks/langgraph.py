"""An unchanged `MessagesState` graph, two 1 KB messages a turn, beside LangGraph's own SQLite saver."""

import argparse
import contextlib
import os
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

import agentstate
from agentstate.integrations.langgraph import AgentStateSaver
from benchmarks.measuring import BACKENDS, disk_bytes, scratch

_OFFICIAL = "SqliteSaver"
_TIMED_TURNS = 20


def main(argv: Sequence[str]) -> None:
    """Run the suite and print its table."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks langgraph", description=__doc__)
    parser.add_argument("--turns", type=int, default=400)
    turns = parser.parse_args(argv).turns
    os.environ["LANGSMITH_TRACING"] = "false"
    with scratch() as root:
        folders = {name: root / name for name in (_OFFICIAL, *BACKENDS)}
        times: dict[str, list[float]] = {name: [] for name in folders}
        sizes: dict[str, list[float]] = {name: [] for name in folders}
        for half in (turns // 2, turns - turns // 2):
            _run(folders, half, times)
            for name, folder in folders.items():
                sizes[name].append(disk_bytes(folder) / 1e6)
    last = {name: statistics.median(each[-_TIMED_TURNS:]) for name, each in times.items()}
    print(f"{'':12}{'MB halfway':>12}{'MB at end':>12}{'ms a turn':>12}  (median of the last {_TIMED_TURNS})")
    for name, (halfway, end) in sizes.items():
        print(
            f"{name:12}{halfway:12.2f}{end:12.2f}{last[name] * 1e3:12.1f}{last[name] / last[_OFFICIAL]:8.2f}x"
        )


def _run(folders: dict[str, Path], turns: int, times: dict[str, list[float]]) -> None:
    """The savers take turns, so that they share whatever else the machine does. All are closed at the end."""
    chance = random.Random(turns)

    def text() -> str:
        return chance.randbytes(512).hex()

    builder = StateGraph(MessagesState)
    builder.add_node("scripted_model", lambda state: {"messages": [AIMessage(text())]})
    builder.add_edge(START, "scripted_model")
    with contextlib.ExitStack() as stack:
        graphs: dict[str, Any] = {}
        for name, folder in folders.items():
            folder.mkdir(exist_ok=True)
            if name == _OFFICIAL:
                saver: Any = stack.enter_context(SqliteSaver.from_conn_string(str(folder / "official.db")))
            else:
                saver = AgentStateSaver(agentstate.connect(folder / BACKENDS[name]))
                stack.enter_context(agentstate.SyncSessionStore(saver.store))
            graphs[name] = builder.compile(checkpointer=saver)
        for _ in range(turns):
            for name, graph in graphs.items():
                start = time.perf_counter()
                graph.invoke({"messages": [HumanMessage(text())]}, {"configurable": {"thread_id": "t"}})
                times[name].append(time.perf_counter() - start)
