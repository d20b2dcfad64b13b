"""ChatGPT's export: a tree of messages for each conversation, in which a message to a tool is a call."""

from datetime import datetime
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from agentstate.formats._content import parse
from agentstate.formats._fields import Json, each_of, field, optional, refusal, role_name
from agentstate.importing.branches import Node, Step, as_log
from agentstate.importing.chats import Turns, as_text, conversation, listed, read_all, time_of, unread_part
from agentstate.importing.documents import Document
from agentstate.importing.found import Found, Reading
from agentstate.records.base import now_utc
from agentstate.records.entries import Message
from agentstate.records.parts import File, Image, Part, Text, Thinking

_FORMAT = "chatgpt"
_CONTEXT = {  # What ChatGPT tells the model about the user, under any role.
    "user_editable_context": ("user_profile", "user_instructions"),
    "model_editable_context": ("model_set_context", "repo_summary"),
}
_TEXT_KEYS = ("title", "url", "summary", "text", "result", "content")
_WITHOUT_TEXT = ("text", "multimodal_text", "code", "execution_output", "tether_browsing_display", "thoughts")
_THINKER = "a8km123"  # The tool under whose name o1's reasoning is kept.


def read(documents: list[Document]) -> Reading | None:
    """A session for each conversation, or None if this is not ChatGPT's."""
    records = listed(documents)
    return read_all(records, _conversation) if any(map(_is_conversation, records)) else None


def _is_conversation(record: Any) -> bool:
    if not (isinstance(record, dict) and isinstance(record.get("mapping"), dict)):
        return False
    for node in record["mapping"].values():
        match node:
            case {"message": {"author": {"role": _}}}:
                return True
    return "current_node" in record


def _conversation(record: Json, unread: list[str]) -> Found:
    mapping, nodes = field(record, "mapping", "conversation", dict), {}
    for id in mapping:
        node, path = field(mapping, id, "mapping", dict), f"mapping.{id}"
        raw = optional(node, "message", path, dict) or {}
        is_prompt = bool(raw) and _author(id, raw)[0] == "user"
        nodes[id] = Node(optional(node, "parent", path, str), time_of(raw.get("create_time")), is_prompt, raw)
    created, id = record.get("create_time"), record.get("conversation_id") or record.get("id")
    tip = optional(record, "current_node", "conversation", str)
    log = as_log(nodes, tip, time_of(created) or now_utc(), partial(_messages, unread))
    return conversation(_FORMAT, log, id, record.get("title"), created, record.get("update_time"))


def _author(id: str, raw: Json) -> tuple[str, str | None]:
    """Who speaks, and the tool that answers or is called."""
    path = f"mapping.{id}.message"
    author, metadata = field(raw, "author", path, dict), optional(raw, "metadata", path, dict) or {}
    role, name = role_name(author.get("role")), optional(author, "name", f"{path}.author", str)
    kind = as_text((optional(raw, "content", path, dict) or {}).get("content_type"))
    if kind in _CONTEXT or (role == "user" and metadata.get("is_visually_hidden_from_conversation")):
        return "system", None
    if role in ("tool", "function"):
        return ("thinker", None) if name == _THINKER else ("tool", name or "tool")
    if role not in ("system", "user", "assistant"):
        raise refusal(f"{path}.author.role", "system, user, assistant or tool", author.get("role"))
    recipient = as_text(raw.get("recipient"))
    return ("call", recipient) if role == "assistant" and recipient not in ("", "all", role) else (role, None)


class _Said(NamedTuple):
    role: str  # Also "call" and "thinker".
    tool: str | None
    time: datetime
    parts: list[Part]
    raw: Json


def _messages(unread: list[str], steps: list[Step], before: Message | None) -> list[Message]:
    turns = Turns(steps[0][0], steps[0][2], before)
    said = [
        _Said(*_author(id, raw), time, _parts(raw, f"mapping.{id}.message", unread), raw)
        for id, raw, time in steps
        if raw
    ]
    said = [each for each in said if each.parts or each.tool]  # The others are placeholders.
    runs = [
        list(run) for _, run in groupby(said, lambda each: each.tool if each.role == "tool" else id(each))
    ]
    # Newer exports keep few results. One that is kept may come after more words of the model.
    is_result_next, coming = False, []
    for first, *_ in reversed(runs):
        is_result_next = first.role == "tool" or (is_result_next and first.role != "call")
        coming.append(is_result_next)
    held: list[Part] = []  # A system message must not part a call from its result.
    for run in runs:
        role, tool, turns.time, parts, raw = run[0]
        text = "\n".join(part.text for part in parts if isinstance(part, Text))
        turns.model = as_text((raw.get("metadata") or {}).get("model_slug")) or turns.model
        if not coming.pop():
            turns.answer_rest()
        if role == "tool":
            _add_result(turns, run)
        elif role == "system":
            held += parts
        elif tool:
            turns.call(None, tool, _arguments(tool, text))
        else:
            turns.say(
                "user" if role == "user" else "assistant", *([Thinking(text)] if role == "thinker" else parts)
            )
        if not turns.waiting:
            turns.say("system", *held)
            held = []
    return turns.messages()


def _add_result(turns: Turns, run: list[_Said]) -> None:
    """One call may be answered in several messages, such as one for each page that was read."""
    tool, parts = run[0].tool or "tool", [part for each in run for part in each.parts]
    match run[0].raw:
        case {"metadata": {"aggregate_result": {"code": str(code)}}} if not turns.waiting:
            turns.call(None, tool, {"code": code})
    if parts or turns.waiting:
        turns.result(None, tool, parts, is_error=any(_has_failed(each.raw) for each in run))


def _arguments(tool: str, text: str) -> Json:
    if isinstance(arguments := parse(text), dict) and not tool.startswith("python"):
        return arguments
    return {"code" if tool.startswith("python") else "input": text} if text else {}


def _has_failed(raw: Json) -> bool:
    match raw:
        case {"content": {"content_type": "system_error"}}:
            return True
        case {"metadata": {"aggregate_result": {"status": str(status)}}}:
            return status.startswith("failed")
    return False


def _parts(raw: Json, path: str, unread: list[str]) -> list[Part]:
    content, metadata = raw.get("content") or {}, raw.get("metadata") or {}
    kind, at = as_text(content.get("content_type")), f"{path}.content"
    if kind == "reasoning_recap" and not content.get("parts"):
        return []  # A label, such as "Thought for 5 seconds".
    items = [content.get(key) for key in _CONTEXT.get(kind, _TEXT_KEYS)]
    items += optional(content, "parts", at, list) or []
    for thought, _ in each_of(content, "thoughts", at):
        items.append("\n\n".join(filter(None, (as_text(thought.get(key)) for key in ("summary", "content")))))
    if kind not in _CONTEXT:  # Where older exports have the custom instructions.
        items += (optional(metadata, "user_context_message_data", f"{path}.metadata", dict) or {}).values()
    parts = [part for item in items if (part := _part(item, unread))]
    if kind in ("thoughts", "reasoning_recap"):
        return [Thinking(part.text) if isinstance(part, Text) else part for part in parts]
    if not parts and content and kind not in (*_WITHOUT_TEXT, *_CONTEXT):
        unread.append(unread_part(kind))
    pointers = [as_text(item.get("asset_pointer")) for item in items if isinstance(item, dict)]
    for file, _ in each_of(metadata, "attachments", f"{path}.metadata"):
        media_type = as_text(file.get("mime_type") or file.get("mimeType")) or None
        if not any(as_text(file.get("id")) in pointer for pointer in pointers):
            parts.append(File(filename=as_text(file.get("name")) or None, media_type=media_type))
    return parts


def _part(item: Any, unread: list[str]) -> Part | None:
    match item:
        case str(text) | {"text": str(text)}:  # The second is speech, as it was transcribed.
            return Text(text) if text.strip() else None
        case {"content_type": "image_asset_pointer"}:
            # No provider can fetch what the pointer names, so it must not pass for a URL or a file's id.
            return Image(extra={_FORMAT: {"asset_pointer": item.get("asset_pointer")}})
        case {"content_type": str(kind)} if kind.endswith("asset_pointer"):
            unread.append("a recording")
        case {"content_type": kind}:
            unread.append(unread_part(kind))
        case _ if item is not None:
            return Text(as_text(item))
    return None
