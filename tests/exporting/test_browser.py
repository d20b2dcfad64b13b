"""The HTML export in Chromium."""

import os
import shutil
from importlib.util import find_spec

import pytest

from agentstate import Message
from agentstate.exporting import html
from agentstate.records.entries import Usage
from agentstate.records.parts import Image, Thinking, ToolCall
from tests.exporting.page_samples import HOSTILE, PIXEL, everywhere, joined, session_of

pytestmark = pytest.mark.anyio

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


async def test_five_thousand_messages_can_be_filtered(page, visit):
    await visit(await page_of(*(message for number in range(1250) for message in exchange(number))))
    assert "5,000 messages" in await page.inner_text(".totals")
    assert 50 < await page.locator("#chart a").count() <= 100
    await page.fill("#filter", "NEEDLE-1234-end look")
    assert await page.inner_text("#matches") == "1 of 3750"
    assert await page.locator(".item:not([hidden])").get_attribute("id") == "p4937"
    assert await page.locator("#p4937 .result pre").is_visible()
    assert not await page.locator("#p0").is_visible()
    await page.fill("#filter", "")
    assert await page.locator(".item[hidden], details[open]").count() == 0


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
