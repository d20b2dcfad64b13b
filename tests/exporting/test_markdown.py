import random

import pytest
from markdown_it import MarkdownIt

from agentstate import Message
from agentstate.exporting import markdown
from agentstate.records.entries import Rewind, Usage
from agentstate.records.parts import ToolCall
from tests.exporting.page_samples import HOSTILE, everywhere, joined, session_of

pytestmark = pytest.mark.anyio

PIECES = [
    *"\n\n\n\r\t #=-+*_`~\\<>&|a",
    *[
        "```",
        "```\n",
        "\n```\n",
        "~~~",
        "    ",
        "- ",
        "1. ",
        "# ",
        "---",
        "<b>",
        "<!--",
        "![a](b)",
        "[a]: b",
        "[a]",
    ],
]


async def parsed(*entries, title=""):
    page = await joined(markdown.session_page(await session_of(*entries, title=title)))
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(page)


def words(inline):
    return "".join("\n" if child.type == "hardbreak" else child.content for child in inline.children)


def headings(tokens):
    return [words(tokens[at + 1]) for at, token in enumerate(tokens) if token.type == "heading_open"]


async def test_a_conversation_reads_in_order():
    tokens = await parsed(
        Message.user("Fix it:\n```python\nx = 1\n```"),
        Message.assistant(ToolCall("c", "edit_file", {"line": 1}), usage=Usage(12, 3)),
        Message.tool("c", "done"),
        Message.assistant("Fixed"),
        Rewind(3),
        title="A fix",
    )
    assert headings(tokens) == ["A fix", "User", "Assistant", "Assistant (rewound)"]
    code = [(token.info, token.content) for token in tokens if token.type == "fence"]
    assert code == [("python", "x = 1\n"), ("json", '{\n  "line": 1\n}\n'), ("", "done\n")]
    assert words(tokens[-2]) == "In all: 4 messages · 12 tokens in · 3 out"


async def test_text_reads_as_it_was_written():
    text = "<b>a</b> &amp; *b* _c_ snake_case ~~d~~ `e` \\ [f](g)\n# h\n===\n---"
    assert text in [words(token) for token in await parsed(Message.user(text)) if token.children]


async def test_a_diagram_is_not_handed_to_the_viewer_to_draw():
    tokens = await parsed(Message.user("```mermaid\ngraph\n```"))
    assert [(token.info, token.content) for token in tokens if token.type == "fence"] == [("", "graph\n")]


async def test_text_never_becomes_html_an_image_or_a_heading():
    chance = random.Random(9)
    for text in [HOSTILE, *("".join(chance.choices(PIECES, k=20)) for _ in range(150))]:
        tokens = await parsed(*everywhere(text), title=text)
        kinds = {each.type for token in tokens for each in [token, *(token.children or [])]}
        assert not kinds & {"html_block", "html_inline", "image", "link_open", "table_open"}, text
        roles = ["System (compacted)", "User (compacted)", "Assistant", "Tool", "Assistant (interrupted)"]
        assert headings(tokens)[1:] == roles, text
        assert words(tokens[-2]) == "In all: 5 messages", text
