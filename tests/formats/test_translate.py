from collections.abc import Iterator

import pytest
from anthropic.types import MessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

from agentstate.errors import InvalidValue
from agentstate.records.entries import Message
from agentstate.records.parts import File, Image, Text, Thinking, ToolCall, ToolResult, UnknownPart
from tests.formats.support import FORMATS, PNG

REQUEST_TYPES = {
    "openai_chat": ChatCompletionMessageParam,
    "openai_responses": ResponseInputItemParam,
    "anthropic": MessageParam,
}
PDF = File(data="JVBERg==", media_type="application/pdf", filename="a.pdf")
HISTORY = [
    Message.system("Be brief"),
    Message.user("Look", Image(data=PNG), PDF, UnknownPart({"type": "private"}, "other")),
    Message.assistant(Thinking("private", "s", "other")),
    Message.assistant("On it", ToolCall("a", "f", {"x": 1}), ToolCall("b", "f")),
    Message("tool", [ToolResult("a", "one", name="f"), ToolResult("b", [Text("two"), Image(data=PNG)])]),
    Message.assistant(Thinking("private"), "Done"),
]


def consumed(value):
    """Pydantic checks an iterable only as it is read."""
    if isinstance(value, dict):
        return {key: consumed(item) for key, item in value.items()}
    return [consumed(item) for item in value] if isinstance(value, list | Iterator) else value


@pytest.mark.parametrize("target", FORMATS)
def test_translations_are_valid_requests(target):
    adapter = TypeAdapter(REQUEST_TYPES[target])
    for messages in [HISTORY, *(source.decode(source.encode(HISTORY)) for source in FORMATS.values())]:
        items = FORMATS[target].encode(messages)
        assert [consumed(adapter.validate_python(item)) for item in items] == items
        assert "private" not in str(items)
        back = FORMATS[target].decode(items)
        assert "|".join(message.text for message in back if message.text).replace("\n", "|") == (
            "Be brief|Look|On it|one|two|Done"
        )
        assert back[1].parts[1:] == [Image(data=PNG, media_type="image/png"), PDF]
        assert [call for message in back for call in message.tool_calls] == HISTORY[3].tool_calls
        assert [result.call_id for message in back for result in message.tool_results] == ["a", "b"]


@pytest.mark.parametrize("module", FORMATS.values())
def test_only_messages_are_encoded(module):
    with pytest.raises(InvalidValue, match=r"messages\[0\] is not a Message"):
        module.encode([{"role": "user", "content": "Hi"}])
