import re
import tracemalloc
from contextlib import suppress

import pytest

from agentstate import Message, RunPaused, SessionMeta, connect
from agentstate.exporting import digests, export_folder, html
from agentstate.records.damage import Lost
from agentstate.records.entries import Compaction, Custom, Label, Rewind, State, Usage
from agentstate.records.parts import Image, Thinking, ToolCall, ToolResult
from agentstate.records.runs import Checkpoint, RunMark, StreamChunk, ToolStep
from tests.exporting.page_samples import PIXEL, joined, session_of

pytestmark = pytest.mark.anyio


async def body(session):
    page = await joined(html.session_page(session))
    return page[page.index("<main>") : page.index("<script>")]


async def shown(*entries):
    return await body(await session_of(*entries))


def tools(page):
    return [
        " ".join(re.sub("<time>.*?</time>|<a .*?</a>|<.*?>", " ", each).split())
        for each in re.findall(r'(?s)<section class="tool".*?</section>', page)
    ]


def marked(page, mark):
    return [int(each) for each in re.findall(rf'class="item [^"]*\b{mark}" id="p(\d+)"', page)]


async def test_results_stand_beside_their_calls_when_ids_repeat(store):
    session = store.session("s")
    await session.append(
        Message.assistant(ToolCall("c", "first"), ToolCall("c", "second"), ToolCall("d", "third")),
        Message.tool("nobody", "stray"),
        Message.tool("d", "three", is_error=True),
        Message.tool("c", "one"),
        Message.tool("c", "two"),
        Message.assistant(ToolCall("c", "fourth")),
        Message.user("Never mind"),
        Message.assistant(ToolCall("c", "fifth")),
        Message.user(ToolResult("c", "five"), "And a word"),
    )
    page = await body(session)
    assert tools(page) == [
        "first No arguments Result one one",
        "second No arguments Result two two",
        "third error No arguments Result three three",
        "Result of nobody stray stray",
        "fourth no result No arguments",
        "fifth No arguments Result five five",
    ]
    assert "And a word" in page


@pytest.mark.parametrize(
    ("decision", "said"), [("approve", "Approved by desk"), ("reject", "Rejected by desk")]
)
async def test_a_pause_and_its_decision(decision, said):
    session = await session_of()

    async def work(run):
        for call in await run.open_calls():
            await run.call_tool(call, lambda: "refunded", needs_approval=True)

    with suppress(RunPaused):
        async with session.run("Refund") as run:
            await run.add(Message.assistant(ToolCall("c", "refund")))
            await work(run)
    page = await body(session)
    assert "needs approval" in page
    assert "Run paused" in page
    await session.append(Message.user("Any news?"))
    await getattr(session, decision)("c", by="desk")
    async with session.resume() as run:
        await work(run)
    (tool,) = tools(await body(session))
    assert said in tool
    assert ("refunded" in tool) == (decision == "approve")
    assert "needs approval" not in tool


async def test_an_unknown_outcome_stays_on_record_once_settled():
    died = [RunMark("started", "r", 0), Message.assistant(ToolCall("c", "pay")), ToolStep("started", 1)]
    assert tools(await shown(*died)) == ["pay outcome unknown No arguments"]
    settled = [RunMark("resumed", "r", 0), ToolStep("finished", 1, by="desk"), Message.tool("c", "paid")]
    assert "outcome unknown → Settled by desk" in await shown(*died, *settled)


@pytest.mark.parametrize("ending", ["none", "abandon", "same reply", "other reply", "streamed reply"])
async def test_text_streamed_before_a_pause_shows_once(ending):
    session = await session_of()
    with suppress(ConnectionError):
        async with session.run("Go") as run:
            await run.stream_text("Half a thought")
            raise ConnectionError
    if ending == "abandon":
        await session.abandon()
    elif ending != "none":
        async with session.resume() as run:
            reply = "Half a thought. Anew" if ending == "same reply" else "Anew"
            await run.stream_text(reply)
            if ending != "streamed reply":
                await run.add(Message.assistant(reply))
    page = await body(session)
    assert page.count("Half a thought") == 1
    assert page.count("Anew") == ending.count("reply")


async def test_chunks_at_the_end_of_the_log_are_joined():
    assert "Hello" in await shown(RunMark("started", "r", 0), StreamChunk("Hel"), StreamChunk("lo"))


async def test_rewound_turns_are_marked_and_an_undone_rewind_marks_nothing():
    said = [Message.user("a"), Message.user("b"), Message.user("c"), Rewind(1), Message.user("d")]
    assert marked(await shown(*said), "rewound") == [1, 2]
    assert marked(await shown(*said, Rewind(3)), "rewound") == [3, 4]
    assert marked(await shown(*said, Rewind(4)), "rewound") == [1, 2, 4]


async def test_what_a_redaction_appends_is_not_shown_as_a_compaction():
    store = connect("memory://")
    await store.append("s", [Message.user("open sesame"), Message.assistant(Thinking("Hm", "signed"), "No.")])
    await store.redact("sesame")
    page = await joined(html.session_page(store.session("s")))
    assert "Earlier reasoning is no longer sent" in page
    assert "<b>Compaction" not in page and "latest compaction" not in page


async def test_only_the_compaction_in_force_marks_turns():
    said = [
        *(Message.user(text) for text in "abcd"),
        Compaction("Short", 0, 3, kept=[1]),
        Compaction("", 0, 4),
    ]
    page = await shown(*said, Rewind(5))
    assert marked(page, "compacted") == [0, 2]
    assert "covers #0 to #2 · 1 message kept" in page
    assert "Short" in page


async def test_notes_show_and_bookkeeping_does_not():
    page = await shown(
        Lost(),
        Label("Look here", 0),
        Checkpoint("before-pay"),
        State({"step": 41}, "plan"),
        Custom("agentstate.own", "internal"),
        State("internal", "agentstate.own"),
    )
    assert all(text in page for text in ("Lost entry", "Look here", "before-pay", "41"))
    assert "internal" not in page


async def test_tokens_by_turn_and_in_all():
    page = await shown(*[Message.assistant("Hi", usage=Usage(1200, 30, 5), cost=0.25)] * 2)
    assert page.count("1,200 tokens in · 30 out · 5 from cache") == 2
    assert "2 messages · 2,400 tokens in · 60 out · 10 from cache · cost 0.5000" in page


async def test_only_raster_bytes_become_images():
    source = f"data:image/png;base64,{PIXEL}"
    safe = Image(data=PIXEL, media_type="image/png"), Image(url=source)
    page = await shown(
        Message.user(*safe, Image(data=PIXEL, media_type="image/svg+xml"), Image(url="cat.png"))
    )
    assert re.findall('<img src="(.*?)"', page) == [source, source]
    assert "Image · cat.png" in page


async def test_each_result_has_a_link_and_edits_have_line_breaks():
    edit = {"edits": [{"old_string": "a\nb", "new_string": "<c>"}], "n": 1}
    results = ToolResult("c", '{"output": "x\\ny", "took": 1.50}'), ToolResult("d", "C:\\new")
    page = await shown(
        Message.assistant(ToolCall("c", "edit", edit), ToolCall("d", "ls")), Message.user(*results)
    )
    links = re.findall(r'class="result" id="(.*?)".*?href="#(.*?)"', page)
    assert links == [("p1-0", "p1-0"), ("p1", "p1")]
    for text in (
        '"old">\na\nb</pre>',
        '"new">\n&lt;c&gt;</pre>',
        "\nx\ny</pre>",
        "</b> 1.50",
        "C:\\new</pre>",
    ):
        assert text in page
    assert page.count("\\n") == 2  # The path, and its preview.


async def test_the_index_stays_small_and_says_what_it_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MOST_CHARACTERS", 3000)
    store = connect("memory://")
    await store.append("short", [Message.user("A whole phrase")])
    await store.append("wordy", [Message.user("again and " * 900), Message.assistant("needle")])
    await store.append("varied", [Message.user(f"word{number}") for number in range(2000)])
    page = (await export_folder(store, tmp_path, "html"))[-1].read_text()
    said = "".join(re.findall(r'(?s)class="said"[^>]*>(.*?)</p>', page))
    assert len(said) < 3010 and all(each in said for each in ("A whole phrase", "needle", "word0"))
    assert "text of 2 long sessions" in page and "only at the start of 1 session" in page


def test_a_file_name_is_only_ever_a_relative_link():
    page = html.index_page([(SessionMeta("a"), "javascript:x"), (SessionMeta("b"), "50% #1.html")])
    assert re.findall('<a [^>]*href="(.*?)"', page) == ["javascript%3Ax", "50%25%20%231.html"]


async def test_memory_is_bounded_even_behind_a_call_that_is_never_answered():
    session = await session_of(Message.assistant(ToolCall("c", "wait")))
    for _ in range(50):
        await session.append(*[Message.assistant("x" * 250_000)] * 4)
    tracemalloc.start()
    try:
        size = sum([len(piece) async for piece in html.session_page(session)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 50_000_000
    assert peak < size, "holding every message back would take at least the size of the page"
