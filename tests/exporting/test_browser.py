"""The HTML export in Chromium."""

import os
import shutil
from importlib.util import find_spec

import pytest

from agentstate import Message, connect
from agentstate.exporting import export_folder, html
from agentstate.records.entries import Rewind, Usage
from agentstate.records.parts import Image, Thinking, ToolCall
from agentstate.records.runs import RunMark, ToolStep
from tests.exporting.page_samples import HOSTILE, PIXEL, everywhere, joined, session_of

pytestmark = pytest.mark.anyio

TOP = "document.querySelector('{}').getBoundingClientRect().top"
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program or not find_spec("playwright"):
        give_up = pytest.fail if os.environ.get("AGENTSTATE_REQUIRE_BROWSER") else pytest.skip
        give_up("needs chromium on PATH and the playwright package")
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser):
    page = await browser.new_page()
    yield page
    await page.close()


@pytest.fixture
def visit(page, tmp_path):
    """Opens a page from a file, and checks that it asks for nothing else and logs no error."""

    async def visit(text):
        path = tmp_path / "page.html"
        path.write_text(text, encoding="utf-8")
        requests, problems = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        await page.goto(path.as_uri())
        assert (requests, problems) == ([path.as_uri()], [])

    return visit


async def page_of(*entries, title=""):
    return await joined(html.session_page(await session_of(*entries, title=title)))


def exchange(number):
    return [
        Message.user(f"Question {number}?"),
        Message.assistant(
            Thinking("Pondering"), ToolCall("c", "look", {"n": number}), usage=Usage(number + 1, 9)
        ),
        Message.tool("c", f"{'filler ' * 40}needle-{number}-end"),
        Message.assistant(f"Answer **{number}**."),
    ]


async def test_hostile_text_is_inert(page, visit):
    await visit(await page_of(*everywhere(HOSTILE), title=HOSTILE))
    await page.click("#unfold")
    assert await page.evaluate("window.ran") is None
    assert await page.locator("img, iframe, [onerror], main script").count() == 0
    assert (await page.locator("#p1 .text").text_content()).startswith(HOSTILE.partition("\r")[0])


async def test_the_policy_stops_a_script_that_got_in(page, tmp_path):
    path = tmp_path / "page.html"
    text = (await page_of()).replace("<main>", "<main><script id=in>window.ran=1</script>")
    path.write_text(text, encoding="utf-8")
    await page.goto(path.as_uri())
    assert await page.locator("#in").count() == 1
    assert await page.evaluate("window.ran") is None


async def test_an_image_shows_and_folds_open(page, visit):
    await visit(await page_of(Message.user(Image(data=PIXEL, media_type="image/png")), *exchange(0)))
    assert await page.locator("img").evaluate("image => image.naturalWidth") == 1
    folded = page.locator(".thinking .text, .result pre")
    assert [await each.is_visible() for each in await folded.all()] == [False, False]
    await page.click("#unfold")
    assert [await each.is_visible() for each in await folded.all()] == [True, True]
    await page.set_viewport_size({"width": 390, "height": 700})
    await page.click(".zoom")
    assert await page.locator("dialog img").bounding_box() == {"x": 0, "y": 0, "width": 390, "height": 700}
    await page.keyboard.press("Escape")
    await page.locator("dialog").wait_for(state="detached")


async def test_five_thousand_messages_can_be_filtered(page, visit):
    await visit(await page_of(*(message for number in range(1250) for message in exchange(number))))
    assert "5,000 messages" in await page.inner_text(".totals")
    assert 50 < await page.locator("#chart a").count() <= 100
    await page.fill("#filter", "NEEDLE-1234-end look")
    assert await page.inner_text("#matches") == "2 matches"
    assert await page.locator(".item:not([hidden])").get_attribute("id") == "p4937"
    await page.locator("#p4937 .result pre").wait_for()
    assert not await page.locator("#p0").is_visible()
    await page.fill("#filter", "")
    assert await page.locator(".item[hidden], details[open]").count() == 0
    await page.goto(page.url + "#p3002")
    for _ in range(2):
        await page.wait_for_function(f"Math.abs({TOP.format('#p3002')} - 72) < 3")
        assert "needle-750-end" in await page.inner_text("#p3002 pre")
        await page.reload()


async def test_the_filter_steps_picks_and_survives_a_link_and_back(page, visit):
    failing = [
        Message.assistant(ToolCall("e", "edit"), ToolCall("f", "look")),
        Message.tool("e", "a.b", is_error=True),
    ]
    rewound = [Message.user("Lost a.b"), Rewind(14)]
    await visit(await page_of(*exchange(0), *exchange(1), *exchange(2), *failing, *rewound))
    assert not await page.is_visible("#p14")
    await page.fill("#filter", '"answer **"')
    for button, count, item in [
        ("next", 1, "p3"),
        ("next", 2, "p7"),
        ("previous", 1, "p3"),
        ("previous", 3, "p11"),
    ]:
        await page.click(f"#{button}")
        assert await page.inner_text("#matches") == f"{count} of 3"
        assert "".join(await page.locator(f"#{item} mark").all_inner_texts()) == "Answer **"
        assert await page.locator(f"#{item} mark.current").count() == 1
    await page.click("#p7 .place")
    assert await page.input_value("#filter") == '"answer **"' and await page.is_visible("#p4")
    await page.go_back()
    await page.locator("#p4").wait_for(state="hidden")
    await page.reload()
    assert await page.locator(".item:visible").count() == 3
    await page.fill("#filter", "a.b")
    assert await page.inner_text("#matches") == "2 matches" and await page.is_visible("#p14")
    await page.fill("#filter", "")
    await page.select_option("#kind", "look")
    assert await page.locator(".tool:visible .call b").all_text_contents() == ["look"] * 4
    await page.click("#next")
    assert await page.is_visible(".current .call pre") and await page.is_visible(".current .result pre")
    await page.select_option("#kind", "")
    await page.click("#failures")
    assert await page.locator(".tool:visible .call b").all_text_contents() == ["edit"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_colours_follow_the_system_and_the_switch(page, visit, scheme):
    async def is_dark():
        red = "name => parseInt(getComputedStyle(document.body)[name].slice(4))"
        paper, ink = await page.evaluate(red, "backgroundColor"), await page.evaluate(red, "color")
        assert abs(paper - ink) > 150
        return paper < ink

    await page.emulate_media(color_scheme=scheme)
    await visit(await page_of(*exchange(0)))
    assert await is_dark() == (scheme == "dark")
    await page.click("#theme")
    assert await is_dark() != (scheme == "dark")


async def test_nothing_overflows_a_phone(page, visit):
    await page.set_viewport_size({"width": 320, "height": 640})
    await visit(await page_of(*everywhere("w" * 300), title="w" * 300))
    await page.click("#unfold")
    too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.id)"
    assert await page.locator("html, .item").evaluate_all(too_wide) == []


async def test_a_phone_shows_the_time_and_the_status_of_a_tool_with_a_long_name(page, visit):
    await page.set_viewport_size({"width": 320, "height": 640})
    await visit(await page_of(Message.assistant(ToolCall("c", "w" * 90))))
    for each in (".call .badge", "time"):
        box = await page.locator(each).bounding_box()
        assert 0 < box["x"] < box["x"] + box["width"] < 310


async def test_the_filter_ignores_accents(page, visit):
    spellings = ["Café", "cafe", "CAFE\u0301"]
    await visit(await page_of(*(Message.user(f"A {each} (Straße)") for each in [*spellings, "cage"])))
    for typed in spellings:
        await page.fill("#filter", f'"{typed} (straße)"')
        assert await page.inner_text("#matches") == "3 matches"
    await page.fill("#filter", "cafe")
    await page.wait_for_selector("#p2 mark")
    assert await page.locator("mark").all_text_contents() == spellings


async def test_the_index_finds_what_was_said_and_leads_to_it(page, tmp_path):
    from playwright.async_api import expect

    store = connect("memory://")
    await store.append("a", [Message.system("gift card"), Message.user(HOSTILE)])
    said = [Message.user("line\n" * 99 + "A long way down"), Message.user("My Gift  card, <b>please</b>")]
    await store.append("b", [Message.system("gift card, down"), *exchange(0), *said])
    await store.append("c", [RunMark("started", "r", 0), Message.assistant(ToolCall("c", "pay"))])
    await store.append("c", [ToolStep("started", 1)])
    await export_folder(store, tmp_path, "html")
    await page.goto((tmp_path / "index.html").as_uri())
    await page.fill("#filter", "gift card")
    assert await page.inner_text(".snippet:visible", strict=True) == "My Gift card, <b>please</b>"
    assert "7 messages" in await page.inner_text(".session:visible")
    await page.click(".session:visible")
    assert await page.locator("#p6 mark.current").text_content() == "Gift  card"
    assert "7 messages" in await page.inner_text(".totals")
    await page.go_back()
    assert await page.inner_text("#matches") == "1 session"
    await page.fill("#filter", "down please")  # No one message has both.
    await page.click(".session:visible")
    await expect(page.locator("#p5 mark.current")).to_be_in_viewport()
    await page.goto((tmp_path / "index.html").as_uri() + "?kind=waiting")
    assert await page.locator(".item:visible .title").all_text_contents() == ["c ready waiting for a person "]
    await page.select_option("#kind", "")
    await page.fill("#filter", "onerror")
    assert await page.locator(".session:visible").count() == 1 and await page.evaluate("window.ran") is None


async def test_the_index_filters_and_links_both_ways(page, visit, tmp_path):
    sessions = {"one #1.html": await session_of(title="Refund"), "two.html": await session_of(title=HOSTILE)}
    for name, session in sessions.items():
        text = await joined(html.session_page(session, index="page.html"))
        (tmp_path / name).write_text(text, encoding="utf-8")
    await visit(html.index_page([(await session.meta(), name) for name, session in sessions.items()]))
    await page.fill("#filter", "refund")
    await page.click(".session:visible", strict=True)
    await page.wait_for_url("**/one*")
    assert await page.inner_text("h1") == "Refund"
    await page.click(".back")
    await page.wait_for_url("**/page.html")
    assert await page.locator(".session").count() == 2
