"""SQLite files that the frameworks themselves write."""

import contextlib
import json
import sqlite3
import sys
from typing import Annotated, TypedDict

import pytest

from agentstate import FormatError, connect
from agentstate.importing import import_file

pytestmark = pytest.mark.anyio


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


async def texts(store, id):
    return [message.text for message in await store.session(id).messages()]


async def test_agents_sdk_rows_in_the_wal_are_read_and_nothing_changes(tmp_path):
    agents = pytest.importorskip("agents")
    store, path = connect("memory://"), tmp_path / "sdk.db"
    source = agents.SQLiteSession("Ann", path, messages_table="turns")
    with contextlib.closing(source), contextlib.closing(sqlite3.connect(path)) as db:
        await source.add_items([{"role": "user", "content": "one"}])
        with db:
            db.execute("INSERT INTO turns (session_id, message_data) VALUES ('Ann', '{')")
        before = contents(tmp_path)
        assert b'"one"' in before[tmp_path / "sdk.db-wal"]
        assert b'"one"' not in before[path]
        result = await import_file(store, path)
        assert contents(tmp_path) == before
        assert await texts(store, "Ann") == ["one"]
        assert [note[:14] for note in result.skipped] == ["row 2 of turns"]
        assert not (await import_file(store, path)).sessions[0].created

        await source.add_items([{"role": "user", "content": "two"}])
        (grown,) = (await import_file(store, path)).sessions
    assert (await texts(store, "Ann"), await texts(store, grown.id)) == (["one"], ["one", "two"])


async def test_agents_sdk_branches_stay_apart(tmp_path):
    memory = pytest.importorskip("agents.extensions.memory")
    store, path = connect("memory://"), tmp_path / "sdk.db"
    with contextlib.closing(
        memory.AdvancedSQLiteSession(session_id="s", db_path=path, create_tables=True)
    ) as sdk:
        await sdk.add_items([{"role": "user", "content": text} for text in "ab"])
        await sdk.create_branch_from_turn(2, "other")
        await sdk.add_items([{"role": "user", "content": "c"}])
    await import_file(store, path)
    assert (await texts(store, "s"), await texts(store, "s-other")) == (["a", "b"], ["a", "c"])
    assert (await store.load("s-other")).meta.parent_id == "s"


@pytest.mark.parametrize("snapshot_every", [None, 3, 1000])
async def test_langgraph_messages_are_those_of_the_graph(tmp_path, snapshot_every):
    saver = pytest.importorskip("langgraph.checkpoint.sqlite").SqliteSaver
    from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
    from langgraph.channels import DeltaChannel
    from langgraph.graph import StateGraph, add_messages

    def reduce(state, writes):
        for write in writes:
            state = add_messages(state, write)
        return state

    channel = DeltaChannel(reduce, snapshot_frequency=snapshot_every) if snapshot_every else add_messages

    class State(TypedDict):
        messages: Annotated[list, channel]
        turns: int

    def reply(state):
        said = state["messages"][-1].content
        removed = [RemoveMessage("b")] if said == "d" else []
        return {"messages": [*removed, AIMessage(said.upper(), id=said.upper())], "turns": ord(said)}

    store, path, config = connect("memory://"), tmp_path / "graph.db", {"configurable": {"thread_id": "t"}}
    with saver.from_conn_string(str(path)) as checkpoints:
        graph = StateGraph(State).add_node(reply).set_entry_point("reply").compile(checkpoints)
        for text in "abcd":
            state = graph.invoke({"messages": [HumanMessage(text, id=text)]}, config)
    (session,) = (await import_file(store, path)).sessions
    assert await texts(store, session.id) == [each.content for each in state["messages"]] == [*"aABcCdD"]
    assert (await store.session(session.id).entries())[0].data["values"] == {"turns": ord("d")}


async def test_langgraph_revives_no_type(tmp_path):
    saver = pytest.importorskip("langgraph.checkpoint.sqlite").SqliteSaver
    import ormsgpack

    made = tmp_path / "made"
    call = ormsgpack.Ext(0, ormsgpack.packb(["os", "mkdir", str(made)]))
    module = {"lc": 2, "type": "constructor", "id": ["this", "s"], "kwargs": {}}
    rows = [
        ("a", "msgpack", ormsgpack.packb({"channel_values": {"x": call}})),
        ("b", "json", json.dumps({"channel_values": {"x": module}})),
        ("c", "pickle", b"N."),
    ]
    store, path = connect("memory://"), tmp_path / "graph.db"
    with saver.from_conn_string(str(path)) as checkpoints, checkpoints.cursor() as cursor:
        columns = "thread_id, type, checkpoint, checkpoint_id"
        cursor.executemany(f"INSERT INTO checkpoints ({columns}) VALUES (?, ?, ?, '1')", rows)
    result = await import_file(store, path)
    values = [(await store.load(each.id)).entries[0].data["values"] for each in result.sessions]
    assert values == [{"x": str(made)}, {"x": {}}]
    assert not made.exists()
    assert "this" not in sys.modules
    assert ["'pickle'" in note for note in result.skipped] == [True]


async def test_another_database_is_refused(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE orders (id)")
    with pytest.raises(FormatError, match="tables of neither"):
        await import_file(connect("memory://"), tmp_path / "other.db")
