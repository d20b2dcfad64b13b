"""What Gestura's paused state and its session file share: messages."""

from datetime import datetime

from agentstate.formats._arguments import dump
from agentstate.formats._reading import ROLES, Json, field, optional
from agentstate.records.entries import Message
from agentstate.records.json_text import well_formed
from agentstate.records.parts import Media, Part, Text, Thinking, ToolCall, ToolResult, as_parts


def present(**fields: object) -> Json:
    """The fields that are not None. Gestura's parser refuses lone surrogates, so text is mended."""
    return {key: well_formed(v) if isinstance(v, str) else v for key, v in fields.items() if v is not None}


def arguments_text(call: ToolCall) -> str:
    """A call's arguments as JSON text."""
    return dump(call.arguments) if call.invalid_arguments is None else call.invalid_arguments


def read_message(raw: Json, path: str, timestamp: datetime) -> Message:
    """The typed fields of a message. Gestura's roles are free text; one that we lack is read as `user`."""
    role, content = field(raw, "role", path, str), field(raw, "content", path, str)
    call_id, thinking = optional(raw, "tool_call_id", path, str), optional(raw, "thinking", path, str)
    if role == "tool":
        return Message.tool(call_id or "", content, timestamp=timestamp)
    parts: str | list[Part] = [Thinking(thinking), *as_parts(content)] if thinking else content
    return Message(ROLES.get(role, "user"), parts, timestamp=timestamp)


def write_messages(message: Message) -> list[Json]:
    """One message for each tool result, and one for all else. Absent fields are left out."""
    written = [
        present(role="tool", content=_text(result.parts), tool_call_id=result.call_id or None)
        for result in message.tool_results
    ]
    rest: list[Part] = [part for part in message.parts if not isinstance(part, ToolResult)]
    if rest or not written:
        thinking = "\n".join(part.text for part in rest if isinstance(part, Thinking))
        written.append(present(role=message.role, content=_text(rest), thinking=thinking or None))
    return written


def _text(parts: list[Part]) -> str:
    """Gestura's messages hold only text, so calls and media are named in it."""
    lines = []
    for part in parts:
        if isinstance(part, Text):
            lines.append(part.text)
        elif isinstance(part, ToolCall):
            lines.append(f"[Call {part.id}: {part.name} {arguments_text(part)}]")
        elif isinstance(part, Media):
            lines.append(f"[{type(part).__name__} left out]")
    return "\n".join(lines)
