"""What goes in comes back equal, or is refused."""

import functools
import re
from datetime import UTC, datetime, timedelta, timezone
from typing import Any

import msgspec
import pytest

import agentstate as api
from agentstate import Custom, InvalidValue, LoadOptions, Message, SessionMeta, SessionStore, State
from agentstate.testing.base import ContractPart, said, texts_of

TEXTS = [
    *("", " \t", "a\0b", "a\nb\r\nc\r", "\u2028\u2029\x85", "\ufeffBOM", "e\u0301 é 部署 😀"),
    *("\ud83d x", "\ude00", "\ud83d\ude00", "\\ud83d \ud83d 😀", '"\\', '"_newer":{', "'; DROP TABLE x; --"),
]
IDS = [
    *("a:b", "a_b", "a%3Ab", "a/b", "a\\b", "../x", "/x", ".", "..", " ", "a", "A", "a.", "a ", "a.jsonl"),
    *("CON", "nul.txt", "a\0", "a\0b", "a\nb", "é", "e\u0301", "\ud83d", "\ud83e", "\ufffd", "😀"),
    *("\ud83d\ude00", "1", "01", "1.0", "%", "' OR ''='", "x" * 512, "x" * 511 + "y", "😀" * 512),
]
UNSTORABLE = {
    "nan": float("nan"),
    "infinity": float("-inf"),
    "bytes": b"\xff\xfe",
    "set": {1},
    "object": object(),
    "datetime": datetime(2020, 1, 1, tzinfo=UTC),
    "numeric key": {1: "a", "1": "b"},
    "deep": functools.reduce(lambda inner, _: [inner], range(2000), list[Any]()),
}


def _one_of_each_kind() -> list[api.SessionEntry]:
    image = api.Image(data="aGk=", media_type="image/png")
    return [
        Message.system("Be brief", timestamp=datetime(2020, 1, 1, 0, 0, 0, 1, timezone(timedelta(hours=9)))),
        Message.user("Look", image, api.File(url="file:a", filename="a.pdf"), metadata={"tag": None}),
        Message.assistant(
            api.Thinking("Hm", "signature", "provider", extra={"format": {"odd": 1}}),
            api.RedactedThinking("opaque"),
            api.Text(""),
            api.ToolCall("c", "find", {"q": [1, {"deep": True}]}),
            api.UnknownPart({"type": "video"}, "format"),
            model="m",
            usage=api.Usage(1, 2, 3, 4),
            cost=0.1,
            stop_reason="tool_use",
        ),
        Message.tool("c", [api.Text("No"), image], is_error=True, name="find"),
        api.ModelChange("m2", settings={"temperature": 0.5}),
        api.ThinkingLevelChange("high"),
        api.Compaction("Summary", 0, 2),
        api.Label("here", 1),
        State({"big": 2**80, "small": 5e-324, "none": None}, "plan"),
        Custom("note", [[], {}]),
        api.Rewind(3),
    ]


class ValueTests(ContractPart):
    async def test_every_kind_of_entry_comes_back_equal(self, store: SessionStore) -> None:
        entries = [*_one_of_each_kind(), Message.user("long " * 100_000)]
        await store.append("appended", entries)
        await store.save("saved", SessionMeta("saved"), entries)
        assert (await store.load("appended")).entries == entries
        assert (await store.load("saved")).entries == entries

    async def test_text_is_kept_exactly_wherever_it_stands(self, store: SessionStore) -> None:
        for index, text in enumerate(TEXTS):
            id, owner = f"s{index}", f"u{text}"
            entries = [Message.user(text), State({text: [text]}, text), Custom(text, text)]
            await store.save(id, SessionMeta(id, text, owner=owner, metadata={text: text}), entries)
            await store.append(id, entries)
            meta, loaded = await store.load(id)
            assert loaded == entries * 2
            assert (meta.title, meta.owner, meta.metadata) == (text, owner, {text: text})
            assert await store.session(id).load_state(key=text) == {text: [text]}
            assert await store.list(owner=owner, metadata={text: text}) == [meta]

    async def test_equal_values_keep_their_types_and_order(self, store: SessionStore) -> None:
        await store.append("s", [State({"z": (1, 1.0, True, -0.0, "1"), "a": None})])
        state = await store.session("s").load_state()
        assert [*state] == ["z", "a"]
        assert repr([*state["z"]]) == "[1, 1.0, True, -0.0, '1']"

    @pytest.mark.parametrize("kind", UNSTORABLE)
    async def test_a_refusal_names_the_path_and_writes_nothing(self, store: SessionStore, kind: str) -> None:
        self.needs("checks_input")
        meta = await store.append("s", said("a"))
        batch = [Message.user("fine"), State({"outer": [0, UNSTORABLE[kind]]})]
        path = re.escape("entries[1].data['outer'][1]")
        for id in ("s", "new"):
            with pytest.raises(InvalidValue, match=path):
                await store.append(id, batch)
        with pytest.raises(InvalidValue, match=path):
            await store.save("s", meta, batch)
        with pytest.raises(InvalidValue, match=re.escape("metadata['key']")):
            await store.update("s", metadata={"key": UNSTORABLE[kind]})
        assert await store.list() == [meta]
        assert await texts_of(store) == ["a"]

    async def test_malformed_entries_are_refused(self, store: SessionStore) -> None:
        self.needs("checks_input")
        wrong: Any = 7
        cases: list[tuple[Any, str]] = [
            ({"role": "user"}, "entries[0]"),
            (Message(wrong, "hi"), "entries[0].role"),
            (Message.assistant(api.ToolCall(wrong, "f")), "entries[0].content[0].id"),
            (Message.user("hi", timestamp=datetime(2020, 1, 1)), "entries[0].timestamp"),
        ]
        for entry, path in cases:
            with pytest.raises(InvalidValue, match=re.escape(path)):
                await store.append("s", [entry])
        assert await store.list() == []

    async def test_bad_ids_and_options_are_refused(self, store: SessionStore) -> None:
        self.needs("checks_input")
        ids: list[Any] = ["", "x" * 513, None, 7, b"s"]
        for id in ids:
            calls = (
                store.append(id, []),
                store.save(id, SessionMeta("s"), []),
                store.load(id),
                store.delete(id),
            )
            for call in calls:
                with pytest.raises(InvalidValue, match="id"):
                    await call
        await store.append("s", said("a"))
        for options in (LoadOptions(last_n_entries=-1), LoadOptions(after_timestamp=datetime(2020, 1, 1))):
            with pytest.raises(InvalidValue):
                await store.load("s", options)
        with pytest.raises(InvalidValue, match="limit"):
            await store.list(limit=-1)

    async def test_two_ids_never_share_storage(self, store: SessionStore) -> None:
        for id in IDS:
            await store.append(id, said(id))
        assert sorted(meta.id for meta in await store.list()) == sorted(IDS)
        for id in IDS:
            assert await texts_of(store, id) == [id]
            assert await store.delete(id) is True
        assert await store.list() == []

    async def test_what_a_newer_release_wrote_survives_a_rewrite(self, store: SessionStore) -> None:
        message = {"type": "message", "timestamp": "2030-01-01T00:00:00Z", "role": "user"}
        newer: list[dict[str, Any]] = [
            {"type": "hologram", "depth": ["novel"]},
            {**message, "content": "hi", "mood": "novel"},
            {**message, "content": [{"type": "text", "text": "hi", "font": "novel"}]},
            {**message, "content": [{"type": "smell", "of": "novel"}]},
            {**message, "role": "novel"},
        ]
        await store.append("s", [api.UnknownEntry(data) for data in newer])
        before = await store.load("s")
        await store.save("s", *before)
        after = (await store.load("s")).entries
        assert after == before.entries
        assert [b"novel" in msgspec.json.encode(entry) for entry in after] == [True] * len(newer)

    async def test_the_store_shares_no_object_with_its_caller(self, store: SessionStore) -> None:
        given, description = State({"list": [1]}), SessionMeta("s", metadata={"list": [1]})
        metas = [description, await store.save("s", description, [given]), await store.append("s", [given])]
        assert (given.position, description.sequence) == (None, 0)
        loaded = await store.load("s")
        for meta in (*metas, loaded.meta, *await store.list()):
            meta.metadata["list"].append(2)
            meta.title = "changed"
        for entry in (given, *loaded.entries):
            assert isinstance(entry, State)
            entry.data["list"].append(2)
        loaded.entries.clear()
        meta, entries = await store.load("s")
        assert (meta.title, meta.metadata) == ("", {"list": [1]})
        assert entries == [State({"list": [1]}, timestamp=given.timestamp)] * 2
        assert await store.list() == [meta]
