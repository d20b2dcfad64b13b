"""Claude.ai's export. One of its messages holds a whole reply, with the calls and their results among the blocks."""

from functools import partial
from typing import Any

from agentstate.formats._fields import Json, each_of, optional, refusal, role_name
from agentstate.importing.branches import Node, Step, as_log
from agentstate.importing.chats import Turns, as_text, conversation, listed, read_all, time_of, unread_part
from agentstate.importing.documents import Document
from agentstate.importing.found import Found, Reading
from agentstate.records.base import now_utc
from agentstate.records.entries import Message, Role
from agentstate.records.parts import File, Image, Part, Text, Thinking

_FORMAT = "claude_ai"
_SENDERS: dict[str, Role] = {"human": "user", "user": "user", "assistant": "assistant", "system": "system"}
_UNSAID = ("token_budget", "flag")


def read(documents: list[Document]) -> Reading | None:
    """A session for each conversation, or None if this is not Claude.ai's."""
    records = listed(documents)
    return read_all(records, _conversation) if any(map(_is_conversation, records)) else None


def _is_conversation(record: Any) -> bool:
    match record:
        case {"chat_messages": [{"sender": _}, *_]} | {"uuid": _, "chat_messages": []}:
            return True
    return False


def _conversation(record: Json, unread: list[str]) -> Found:
    nodes: dict[str, Node] = {}
    last = None
    for raw, path in each_of(record, "chat_messages", "conversation", required=True):
        if (sender := role_name(raw.get("sender"))) not in _SENDERS:
            raise refusal(f"{path}.sender", "human or assistant", raw.get("sender"))
        id = optional(raw, "uuid", path, str)
        id = id if id and id not in nodes else path
        # Older exports name no parents. A first message names one that does not exist.
        parent = optional(raw, "parent_message_uuid", path, str) or last
        is_prompt = _SENDERS[sender] == "user" and not _has_results(raw)
        nodes[id], last = Node(parent, time_of(raw.get("created_at")), is_prompt, raw), id
    created, tip = (
        record.get("created_at"),
        optional(record, "current_leaf_message_uuid", "conversation", str),
    )
    log = as_log(nodes, tip, time_of(created) or now_utc(), partial(_messages, record.get("model"), unread))
    return conversation(
        _FORMAT, log, record.get("uuid"), record.get("name"), created, record.get("updated_at")
    )


def _has_results(raw: Json) -> bool:
    match raw:
        case {"content": [{"type": "tool_result"}, *_]}:
            return True
    return False


def _messages(model: object, unread: list[str], steps: list[Step], before: Message | None) -> list[Message]:
    turns = Turns(steps[0][0], steps[0][2], before)
    turns.model = as_text(model) or None
    for id, raw, turns.time in steps:
        role, path = _SENDERS[role_name(raw["sender"])], f"message {id}"
        blocks = _objects(raw, "content", path, "text")
        turns.end_message()
        turns.say("system", *(Text(as_text(each.get("prompt"))) for each in blocks if _is_injected(each)))
        # Beside blocks, `text` only repeats them, with a placeholder for each call.
        if not any(_part(each) or each.get("type") in ("thinking", "tool_use") for each in blocks):
            blocks.append({"type": "text", "text": as_text(raw.get("text"))})
        has_results = any(each.get("type") == "tool_result" for each in blocks)
        for block in blocks:
            if block.get("text") and not has_results:
                turns.answer_rest()  # Older exports have no result for an artifact.
            turns.time = time_of(block.get("start_timestamp")) or turns.time
            _add(turns, role, block, unread)
        turns.say(role, *_uploads(raw, path))
    return turns.messages()


def _objects(raw: Json, key: str, path: str, name: str) -> list[Json]:
    """The objects under a key. Anything else there is taken as the value of `name` in one."""
    value = optional(raw, key, path, list, str) or []
    items = [value] if isinstance(value, str) else value
    return [item if isinstance(item, dict) else {name: as_text(item)} for item in items]


def _is_injected(block: Json) -> bool:
    return block.get("type") == "injected_prompt_block"


def _add(turns: Turns, role: Role, block: Json, unread: list[str]) -> None:
    match block:
        case {"type": "tool_use", "name": str(name)}:
            turns.call(block.get("id"), name, block.get("input"))
        case {"type": "tool_result"}:
            content, name = block.get("content"), as_text(block.get("name"))
            items = content if isinstance(content, list) else [content]
            parts = [_part(item) or Text(as_text(item)) for item in items]
            turns.result(
                block.get("tool_use_id"), name or None, parts, is_error=block.get("is_error") is True
            )
        case {"type": "thinking"}:
            summaries = block.get("summaries") or []
            if text := as_text(block.get("thinking")) or _summarised(summaries):
                turns.say(role, Thinking(text))  # Its signature covers a prompt that the export lacks.
        case _ if part := _part(block):
            turns.say(role, part)
        case _ if block.get("type") not in _UNSAID and not _is_injected(block):
            unread.append(unread_part(block.get("type")))


def _summarised(summaries: object) -> str:
    items = summaries if isinstance(summaries, list) else []
    return "\n".join(as_text(each.get("summary") if isinstance(each, dict) else each) for each in items)


def _part(block: Any) -> Part | None:
    match block:
        case {"type": "knowledge"}:
            return Text(
                "\n".join(filter(None, (as_text(block.get(key)) for key in ("title", "url", "text"))))
            )
        case {"text": str(text)} | {"type": "voice_note", "transcript": str(text)}:
            return Text(text)
        case {"type": "image", "source": {"data": str(data), "media_type": str(media_type)}}:
            return Image(data=data, media_type=media_type)
        case {"type": "image"}:
            return Image(extra={_FORMAT: {"file_uuid": block.get("file_uuid")}})
    return None


def _uploads(raw: Json, path: str) -> list[Part]:
    """The text that was extracted from each attachment. Of any other file, the export has only the name."""
    parts: list[Part] = []
    extracted = set()
    for file in _objects(raw, "attachments", path, "file_name") + _objects(raw, "files", path, "file_name"):
        name = as_text(file.get("file_name"))
        if text := as_text(file.get("extracted_content")):
            parts.append(Text(f"[Attachment: {name or 'pasted text'}]\n{text}"))
            extracted.add(name)
        elif not name or name not in extracted:
            parts.append(File(filename=name or None))
    return parts
