"""The newest items of a history, cut only where nothing is parted."""

from agentstate import Message, Session, Thinking

_MARGIN = 16


async def newest(session: Session, limit: int) -> list[Message]:
    """The last `limit` messages, and the earlier calls and reasoning that they cannot do without."""
    count = limit + _MARGIN
    while True:
        messages = await session.messages(last=count)
        start, is_certain = _start(messages, max(len(messages) - limit, 0))
        if is_certain or len(messages) < count:
            return messages[start:]
        count *= 2


def _start(messages: list[Message], cut: int) -> tuple[int, bool]:
    """Where the window starts, and whether older messages could not change that."""
    start = cut
    lacking: set[str] = set()
    for index in reversed(range(len(messages))):
        message = messages[index]
        if index < cut:
            same_reply = message.role == messages[index + 1].role == "assistant"
            if message.role == "user" or not (lacking or same_reply):
                return start, True
            calls = {call.id for call in message.tool_calls}
            if calls & lacking or (same_reply and any(isinstance(part, Thinking) for part in message.parts)):
                start = index
        lacking |= {result.call_id for result in message.tool_results}
        lacking -= {call.id for call in message.tool_calls}
    return start, False
