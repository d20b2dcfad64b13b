"""The records, as users build, print and convert them."""

import dataclasses
import pickle
import re
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import pytest

import agentstate as api
from agentstate import Custom, InvalidValue, Message, State, Text, ToolCall


class Ticket(msgspec.Struct):
    due: datetime
    scores: dict[int, bytes]


@dataclasses.dataclass
class Plan:
    steps: tuple[str, ...]
    anything: Any = None


def test_constructors_set_the_role_and_the_parts():
    call = ToolCall("c1", "search", {"q": "x"})
    reply = Message.assistant(api.Thinking("private"), "One", call, "Two", model="m")
    assert (reply.role, reply.text, reply.tool_calls, reply.model) == ("assistant", "One\nTwo", [call], "m")
    result = Message.tool("c1", "failed", is_error=True)
    assert (result.role, result.text) == ("tool", "failed")
    assert result.tool_results == [api.ToolResult("c1", "failed", is_error=True)]
    assert (Message.user("hi").parts, Message.system("").parts) == ([Text("hi")], [])


def test_repr_is_short_and_safe_to_print():
    assert repr(Message.user("hi")) == "Message.user('hi')"
    assert repr(Message.assistant("a", ToolCall("c", "f"), model="m")) == (
        "Message.assistant('a', ToolCall(id='c', name='f'), model='m')"
    )
    shown = repr(Message.user("\x1b[2J\ud83d" * 1000, api.Image(data="A" * 100_000)))
    assert len(shown) < 400
    assert shown.isprintable()


def test_position_does_not_count_in_comparisons():
    message = Message.user("a")
    assert message == msgspec.structs.replace(message, position=3)
    assert message != msgspec.structs.replace(message, position=3, content="b")
    assert message != "a"


@pytest.mark.anyio
@pytest.mark.parametrize("value", [Ticket(datetime(2030, 1, 1, tzinfo=UTC), {1: b"\xff"}), Plan(("a", "b"))])
async def test_own_types_come_back_from_a_store(store, value):
    await store.append("s", [Custom.of(value), State.of(value)])
    custom, state = (await store.load("s")).entries
    assert custom.name == type(value).__name__
    assert custom.decode(type(value)) == state.decode(type(value)) == value


@pytest.mark.parametrize("lossy", [b"bytes", float("nan"), {1: 2}, Plan(())])
def test_an_own_type_that_would_come_back_changed_is_refused(lossy):
    with pytest.raises(InvalidValue, match="anything"):
        State.of(Plan((), lossy))


@pytest.mark.parametrize(
    "error",
    [
        api.SessionNotFound("s"),
        api.SequenceConflict("s", 1, 2),
        api.CorruptSession("s", "agents.db", "byte 7", "bad checksum"),
        api.StoreBusy("locked"),
        InvalidValue("refused"),
    ],
    ids=repr,
)
def test_errors_survive_pickling(error):
    back = pickle.loads(pickle.dumps(error))
    assert (type(back), str(back), vars(back)) == (type(error), str(error), vars(error))


def test_records_survive_pickling():
    records = [Message.assistant("a", ToolCall("c", "f"), position=1), api.SessionMeta("s")]
    assert pickle.loads(pickle.dumps(records)) == records


def test_session_ids_hold_the_time_in_utc_and_do_not_repeat():
    before = api.now_utc()
    ids = {api.format_session_id() for _ in range(100)}
    assert (len(ids), before.utcoffset()) == (100, timedelta(0))
    for id in ids:
        assert re.fullmatch(r"\d{8}_\d{6}_[0-9a-f]{32}", id)
        made = datetime.strptime(id[:15], "%Y%m%d_%H%M%S").replace(tzinfo=UTC)
        assert before.replace(microsecond=0) <= made <= api.now_utc()
