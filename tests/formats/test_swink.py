import json

import pytest

from agentstate.errors import FormatError
from agentstate.formats import swink
from agentstate.records.entries import Custom, Label, Message, ModelChange, State, Usage
from agentstate.records.meta import SessionMeta
from agentstate.records.parts import File, Image, RedactedThinking, Thinking, ToolCall, ToolResult
from agentstate.records.runs import StreamChunk

HEADER = swink.encode_header(SessionMeta("s", "A title"))
BEGIN, COMMIT = {"_append": True}, {"_meta": True, "data": HEADER | {"title": "Renamed"}}


def user(text):
    return {"role": "user", "content": [{"type": "text", "text": text}], "timestamp": 5}


def decode(*records):
    return swink.decode_session("\n".join(map(json.dumps, [HEADER, *records])))


def encode(entries):
    return [record for entry in entries for record in swink.encode_entry(entry)]


def test_only_committed_batches_and_the_first_state_count():
    states = [{"_state": True, "data": number} for number in (1, 2)]
    meta, entries, skipped = decode(BEGIN, user("a"), BEGIN, user("b"), COMMIT, *states, 7, BEGIN, user("c"))
    assert meta.title == "Renamed"
    assert encode(entries) == [user("b"), states[0]]
    assert [note.split(":")[0] for note in skipped] == ["line 3", "line 8", "line 9", "line 11"]


@pytest.mark.parametrize(
    "change",
    [{"role": "system"}, {"timestamp": -1}, {"timestamp": 2**60}, {"content": [{"type": "video"}]}],
)
def test_a_bad_record_is_skipped_and_named(change):
    _, entries, (note,) = decode(user("a") | change)
    assert entries == []
    assert note.startswith(f"line 2: skipped: record.{next(iter(change))}")


def test_a_label_names_its_message_and_goes_back_with_its_index():
    label = {"entry_type": "label", "data": {"text": "here", "message_index": 1, "timestamp": 6}}
    entries = decode(user("a"), {"_custom": True, "type": "n", "data": 1}, user("b"), label).entries
    assert entries[-1].target == 2
    assert swink.encode_entry(entries[-1]) == [label]
    assert swink.encode_entry(Label("x", 9), message_index=4)[0]["data"]["message_index"] == 4


@pytest.mark.parametrize(("arguments", "partial"), [(None, None), ([1], "["), ({}, '{"a'), ({"a": 1}, "{")])
def test_odd_arguments_go_back_equal(arguments, partial):
    (reply,) = swink.encode_entry(Message.assistant(ToolCall("c", "f")))
    reply["content"][0] |= {"arguments": arguments, "partial_json": partial}
    assert encode(decode(reply).entries) == [reply]


def test_entries_of_any_origin_give_records_that_read_back():
    reply = [Thinking("hm"), RedactedThinking("x"), ToolCall("a", "f", {"k": 1}), ToolCall("b", "f")]
    entries = [
        Message.system("Be kind."),
        Message.user("Look", Image(url="https://example.com/a.jpg"), File(data="AA==")),
        Message.assistant(*reply, stop_reason="tool_calls", usage=Usage(1, 2, 3, 4), cost=0.5),
        Message("user", [ToolResult("a", "one"), ToolResult("b", "two", True)]),
        ModelChange("m", settings={"seed": 1}),
        StreamChunk("left out"),
        State({"k": 1}, "plan"),
        Custom("audit", [1]),
    ]
    records = encode(entries)
    _, back, skipped = decode(*records)
    assert skipped == []
    assert encode(back) == records
    assert [each.role for each in back[:5]] == ["system", "user", "assistant", "tool", "tool"]
    assert back[1].parts[1].media_type == "image/jpeg"
    assert (back[2].stop_reason, back[2].usage, back[2].cost) == ("tool_use", Usage(1, 2, 3, 4), 0.5)
    assert (len(back), back[-2].key, back[-1].name) == (8, "plan", "audit")


def test_the_header_has_an_id_that_swink_takes():
    assert swink.encode_header(SessionMeta("../a:b"))["id"] == "__a_b"


def test_the_samples_read_as_swink_reads_them_and_go_back_equal(shared_data):
    folder = shared_data / "samples/swink"
    causes = {"early_header": "earliest header", "version_0": "version 0", "version_2": "version 2"}
    for name, expected in json.loads((folder / "expected/load.json").read_text()).items():
        text = (folder / name).read_bytes().decode(errors="surrogateescape")
        if "error" in expected["meta"]:
            with pytest.raises(FormatError, match=causes[(folder / name).stem]):
                swink.decode_session(text)
            continue
        meta, entries, skipped = swink.decode_session(text)
        header, wanted = swink.encode_header(meta), expected["meta"]["ok"]
        assert header.pop("updated_at")[:26] == wanted.pop("updated_at")[:26]
        assert header == wanted
        records = encode(entries)
        said = [each["data"] if each.get("entry_type") == "message" else each for each in records]
        kinds = [each.get("role", "custom") for each in said if each.keys() & {"role", "_custom"}]
        assert kinds == expected["load_kinds"]["ok"]
        types = [
            each.get("entry_type", "message") for each in records if each.keys() & {"role", "entry_type"}
        ]
        assert types == expected["entry_types"]["ok"]
        state = next((entry.data for entry in entries if isinstance(entry, State)), None)
        assert state == expected["load_state"].get("ok")
        gone = {int(note.split(":")[0].split()[1]) for note in skipped}
        lines = [line for at, line in enumerate(text.split("\n"), 1) if at > 1 and line and at not in gone]
        assert records == [each for each in map(json.loads, lines) if not each.keys() & {"_append", "_meta"}]
