"""What is found, and what a hit holds."""

import base64
import random
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentstate import (
    Compaction,
    Custom,
    File,
    Image,
    InvalidValue,
    Label,
    Message,
    ModelChange,
    RedactedThinking,
    SessionSearchOptions,
    State,
    StreamChunk,
    SyncSessionStore,
    Thinking,
    ThinkingLevelChange,
    ToolCall,
    connect,
)
from tests.search.conftest import ENGINES, new_index, new_store, places, say
from tests.spread import LONG

pytestmark = pytest.mark.anyio

NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)


async def test_a_hit(any_store):
    await say(any_store, "Trip/1 ü", "Hello", "The deadline is Friday", "Bye")
    await any_store.update("Trip/1 ü", title="Lisbon plans")
    (hit,) = await any_store.search("deadlines")
    assert (hit.session_id, hit.session_title, hit.position) == ("Trip/1 ü", "Lisbon plans", 1)
    assert (hit.entry.text, hit.snippet, hit.matches) == ("The deadline is Friday",) * 2 + (((4, 12),),)
    assert hit.score > 0
    assert [each.text for each in await hit.neighbours()] == ["Hello", "The deadline is Friday", "Bye"]
    (title,) = await any_store.search("lisbon")
    assert (title.position, title.entry, title.snippet) == (None, None, "Lisbon plans")
    await any_store.update("Trip/1 ü", title="Porto plans")
    assert await places(any_store, "lisbon") == []
    assert await places(any_store, "porto") == [("Trip/1 ü", None)]


async def test_every_option(searched):
    hour = timedelta(hours=1)
    await searched.append(
        "a",
        [
            Message.user("red apple", timestamp=NOON - hour),
            Message.assistant("green apple", timestamp=NOON),
            Label("apple", timestamp=NOON + hour),
            Custom("Fruit", "apple", timestamp=NOON + hour),
        ],
    )
    await searched.update("b", owner="bo", title="apple")
    await say(searched, "b", "apple")
    a, b = [("a", at) for at in range(4)], [("b", 0), ("b", None)]
    for options, expected in [
        ({}, a + b),
        ({"session_ids": ["a", "missing"]}, a),
        ({"owner": "bo"}, b),
        ({"owner": ""}, []),
        ({"owner": "bo", "session_ids": ["a"]}, []),
        ({"entry_types": [Label, "custom:Fruit"]}, a[2:]),
        ({"entry_types": ["custom"]}, a[3:]),
        ({"entry_types": ["custom:Other"]}, []),
        ({"entry_types": ["title"]}, b[1:]),
        ({"roles": ["assistant"]}, a[1:2]),
        ({"end_time": NOON}, a[:2]),
        ({"start_time": NOON, "end_time": NOON}, a[1:2]),
        ({"start_time": NOON + timedelta(microseconds=1)}, a[2:] + b),
        ({"max_results": 0}, []),
        *(({name: []}, []) for name in ("session_ids", "entry_types", "roles")),
    ]:
        assert await places(searched, "apple", **options) == expected, options
    assert len(await places(searched, "apple", max_results=2)) == 2
    assert await places(searched, "red green") == a[:2]
    assert await places(searched, "red apple", all_terms=True) == a[:1]


@pytest.mark.parametrize(
    "options",
    [
        {"session_ids": "a"},
        {"owner": 1},
        {"roles": ["robot"]},
        {"entry_types": "message"},
        {"max_results": -1},
        {"max_results": None},
        {"start_time": "today"},
        {"all_terms": "no"},
    ],
)
async def test_a_bad_option_is_named(options):
    with pytest.raises(InvalidValue, match=next(iter(options))):
        await places(connect("memory://"), "apple", **options)


async def test_filters_apply_before_the_limit(searched):
    await say(searched, "loud", *["apple apple"] * 300)
    await searched.update("quiet", owner="q")
    await searched.append("quiet", [Message.assistant("an apple among many other words", timestamp=NOON)])
    for options in ({"owner": "q"}, {"session_ids": ["quiet"]}, {"roles": ["assistant"]}, {"end_time": NOON}):
        assert await places(searched, "apple", max_results=1, **options) == [("quiet", 0)]


async def test_an_owner_never_sees_anothers(any_store):
    for owner in ("ann", "Ann", "ann b"):
        await any_store.update(owner, owner=owner)
        await say(any_store, owner, "before", "the secret recipe", "after")
    question = await places(any_store, "what did we say of the secret recipe then?", owner="ann")
    assert {id for id, _ in question} == {"ann"}
    (hit,) = await any_store.search("secret", SessionSearchOptions(owner="ann"))
    await any_store.update("ann", owner="cy")
    assert await hit.neighbours() == []
    assert await places(any_store, "secret", owner="ann") == []
    assert await places(any_store, "secret", owner="cy") == [("ann", 1)]


async def test_neighbours_are_counted_in_messages(store):
    await store.append(
        "s", [each for n in range(7) for each in (Message.user(f"m{n}"), *[Label(f"l{n}")] * 9)]
    )

    async def around(query, count):
        hit = (await store.search(query))[0]
        return " ".join(each.text for each in await hit.neighbours(count))

    assert await around("m3", 0) == "m3"
    assert await around("m3", 2) == "m1 m2 m3 m4 m5"
    assert await around("m0", 1) == "m0 m1"
    assert await around("m6", 1) == "m5 m6"
    assert await around("l3", 1) == "m3 m4"
    assert await around("l3", 0) == ""
    with pytest.raises(InvalidValue, match="count"):
        await around("m3", -1)
    (hit,) = await store.search("m3")
    await store.save("s", *await store.load("s"))
    assert await hit.neighbours() == []


async def test_each_kind_of_text(searched):
    entries = {
        "aardvark": Message.system("aardvark"),
        "badger": Message.assistant(Thinking("badger", signature="hidden")),
        "camel": Message.assistant(ToolCall("hidden", "camel")),
        "dingo": Message.assistant(
            ToolCall("c", "tool", {"q": ["line\ndingo"], "thoughtSignature": "hidden"})
        ),
        "eagle": Message.tool("c", "eagle"),
        "ferret": Message.tool("c", "fine", name="ferret"),
        "gecko": Label("gecko"),
        "heron": Compaction("heron", 0, 5),  # The messages that it stands for are still found.
        "ibis": Custom("Ticket", {"bird": {"name": "ibis"}}),
        "jackal": ModelChange("jackal"),
        "koala": ThinkingLevelChange("koala"),
        "lemur": Message.user(File(data="hidden00", filename="lemur.pdf", media_type="application/pdf")),
    }
    unsearched = [
        Message.assistant(RedactedThinking("hidden"), metadata={"note": "hidden"}),
        Message.user(Image(url="data:image/png;base64,hidden")),
        Message.tool("c", "see data:image/png;base64,hidden/hidden=="),
        *(
            Message.tool("c", f"got {encode(random.Random(1).randbytes(300)).decode()}{mark}hidden{mark}Ab0")
            for encode, mark in ((base64.b64encode, "/"), (base64.urlsafe_b64encode, "_"))
        ),
        State({"note": "hidden"}),
        StreamChunk("hidden"),
        Custom("agentstate.notes", "hidden"),
    ]
    await searched.append("s", [*entries.values(), *unsearched])
    for position, word in enumerate(entries):
        assert await places(searched, word) == [("s", position)], word
    assert await places(searched, "hidden") == []


async def test_streamed_text_shows_once(searched):
    async with searched.session("s").run("Hi") as run:
        await run.stream_text("A walrus")
        await searched.append("s", [StreamChunk("A walrus")])
        await run.add(Message.assistant("A walrus"))
    assert [hit.entry.text for hit in await searched.search("walrus")] == ["A walrus"]


async def test_a_snippet_is_the_stretch_with_most_words(searched):
    await say(searched, "s", "needle " + "😀 straße " * 200 + "Needles and thread " + "hay " * 200)
    (hit,) = await searched.search("needle thread")
    assert [hit.snippet[start:end] for start, end in hit.matches] == ["Needles", "thread"]
    assert hit.snippet[0] == hit.snippet[-1] == "…"
    assert len(hit.snippet) <= 202


async def test_what_people_type(searched):
    cases = {
        "When is the deadline for the report?": "The report's deadline is Friday",
        '"blue whale"': "a blue whale",
        "C++": "written in C++",
        "main.py": "open src/main.py now",
        "profile": "call load_user_profile",
        "response": "in parseHttpResponse",
        "/etc/nginx/nginx.conf": "edit /etc/nginx/nginx.conf",
        "48213": "order ORD-48213 shipped",
        "cafe": "at the Café",
        "résumé": "my resume",
        "北京": "我明天去北京开会",
        "ラーメン": "昨日はラーメンを食べました",
    }
    for index, text in enumerate([*cases.values(), "whale blue", "plain C", "京都の北"]):
        await say(searched, f"s{index}", text)
    for query, text in cases.items():
        hit = (await searched.search(query))[0]
        assert (hit.entry.text, bool(hit.matches)) == (text, True), query
    assert await places(searched, '"blue whale"') == [("s1", 0)]


async def test_keywords_come_before_neighbours(searched):
    await say(searched, "s", "zebra zebra zebra", "nothing", "a zebra " + "filler " * 200)
    assert [hit.position for hit in await searched.search("zebra")][:2] == [0, 2]


@pytest.mark.parametrize("pair", ["memory-whoosh", "memory-tantivy", "postgres-own"])
def test_no_text_is_an_error(pair, request):
    syntax = st.sampled_from([*'"*?:()[]{}^~\\/+-\0\ud800 ', " AND ", " NOT ", "é", "北", "a", "title:"])
    texts = st.text(max_size=30) | st.lists(syntax, max_size=12).map("".join)
    with SyncSessionStore(new_store(pair, request)) as store:

        @settings(max_examples=40 if LONG else 20)
        @given(texts, st.booleans())
        def check(text, all_terms):
            store.append("s", [Message.user(text)])
            for hit in store.search(text, SessionSearchOptions(all_terms=all_terms)):
                assert all(0 <= start < end <= len(hit.snippet) for start, end in hit.matches)

        check()


async def test_both_engines_give_the_same_order():
    dice, words = random.Random(5), [f"word{letter}" for letter in "abcdefghijklmnopqrst"]
    store, orders = connect("memory://"), []
    for id in "abc":
        await say(store, id, *(" ".join(dice.choices(words, k=dice.randint(2, 12))) for _ in range(15)))
    queries = ["worda", "wordb wordc", "what did wordd say of worde and wordf?", '"worda wordb" wordg']
    for engine in ENGINES:
        async with store.use_index(new_index(engine)):
            found = [hit for query in queries for hit in await store.search(query)]
            orders.append([(hit.session_id, hit.position) for hit in found])
    assert orders[0] == orders[1] != []
