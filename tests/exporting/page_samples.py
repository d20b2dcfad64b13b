"""Sessions for the tests of the pages that people read."""

import agentstate
from agentstate import Message
from agentstate.records.entries import Compaction, Custom, Label, ModelChange, State
from agentstate.records.parts import File, Image, Thinking, ToolCall, UnknownPart
from agentstate.records.runs import Checkpoint, RunMark, StreamChunk, ToolStep

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
HOSTILE = (
    "</title></pre></div>\"'><script>window.ran=1</script><img src=fetched.png onerror=window.ran=1>\n"
    "# Heading\nHeading\n===\n```\n![x](fetched.png)\n````\n<iframe src=fetched.html></iframe>\r## Two\n"
    "{{ 7 * 7 }} \x00 \x1b[2J \ud800"
)


def everywhere(text):
    """Entries that have the text in every field that a page shows."""
    media = [Image(url=text), Image(data=text, media_type=text), File(filename=text), UnknownPart(text, text)]
    return [
        Message.system(text * 4),
        Message.user(text, *media),
        RunMark("started", "run", 2),
        Message.assistant(Thinking(text), ToolCall(text, text, {text: text}), model=text),
        ToolStep("approved", 3, by=text),
        Message.tool(text, text),
        Message.tool("stray", media, name=text),
        StreamChunk(text, text),
        RunMark("paused", "run", 2, reason=text),
        Compaction(text, 0, 2),
        Label(text, 0),
        Checkpoint(text),
        ModelChange(text, text),
        State(text, text),
        Custom(text, text),
    ]


async def session_of(*entries, title=""):
    session = agentstate.connect("memory://").session("sample")
    await session.update(title=title)
    if entries:
        await session.append(*entries)
    return session


async def joined(pieces):
    """A page's text, with proof that each piece can be written as UTF-8."""
    return b"".join([piece.encode() async for piece in pieces]).decode()
