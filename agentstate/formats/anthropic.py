"""The `messages` of Anthropic's Messages API."""

import base64
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

from agentstate.context import links
from agentstate.context.turns import FAILED, is_plain
from agentstate.context.valid import Repair
from agentstate.formats import _attachments, _keys
from agentstate.formats._content import (
    Blocks,
    Residue,
    encode_each,
    media_type,
    speaker,
    split_url,
    without_none,
)
from agentstate.formats._fields import Json, counts, each_of, field, optional, read_items, read_role, stamp
from agentstate.formats._request import RequestBuilder
from agentstate.records.entries import Message, Usage
from agentstate.records.parts import File, Image, Part, RedactedThinking, Text, Thinking, ToolCall, ToolResult
from agentstate.records.values import copied

__all__ = ["decode", "encode", "to_request"]

_PROVIDER = "anthropic"
_RESIDUE = Residue("anthropic")
_SOURCE_KEYS = {"base64": ("media_type", "data"), "url": ("url",), "file": ("file_id",)}


def decode(data: object) -> list[Message]:
    """Decode Anthropic's messages into one `Message` each.

    `data` is a message, a list of them, a request or a response, as dicts or SDK objects. Raises
    `FormatError`, with the path of the value at fault, if it is not in this format.
    """
    return [
        _read_response(raw, path) if _is_response(raw) else _read_message(raw, path)
        for raw, path in read_items(data, "messages", "system")
    ]


def encode(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Encode `messages` as Anthropic's. System messages stay in place, with the role "system".

    What `decode` gave comes back exactly, and others are translated, less what the format lacks. Raises
    `InvalidValue` if one is not a `Message`, or has a field that cannot be encoded.
    """
    return encode_each(messages, _write_messages)


def to_request(
    messages: Iterable[Message], *, on_repair: Callable[[Repair], object] | None = None
) -> dict[str, Any]:
    """Build the arguments `messages`, and any `system`, for `messages.create`, valid whatever the history.

    Args:
        messages: A history from any format. It is not changed.
        on_repair: Called with each `Repair` that the request needed.

    Raises:
        InvalidValue: A message cannot be encoded, an upload that the model has not seen cannot be sent, the
            request is too large even without its older media, or `on_repair` is not a function.
    """
    return Builder().build(messages, on_repair)


def claims(item: Mapping[str, Any]) -> bool:
    """Whether an item has a sign of this format, apart from its blocks."""
    return item.get("type") == "message" and "usage" in item


def claims_block(kind: str) -> bool:
    """Whether no other provider has this type of content block."""
    own = ("image", "document", "thinking", "redacted_thinking", "search_result")
    return kind in own or kind.endswith(("tool_use", "tool_result"))


def _is_response(raw: Json) -> bool:
    return raw.get("type") == "message" and raw.keys() >= {"model", "usage"}


def _read_response(raw: Json, path: str) -> Message:
    message = _read_message({key: raw[key] for key in ("role", "content") if key in raw}, path)
    return stamp([message], raw, path, _PROVIDER, optional(raw, "stop_reason", path, str), _read_usage)[0]


def _read_usage(raw: Json, path: str) -> Usage:
    keys = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    # The counts at the top leave out what the server spent on compacting.
    steps = each_of(raw, "iterations", path) or [(raw, path)]
    return Usage(*map(sum, zip(*(counts(step, at, *keys) for step, at in steps), strict=True)))


def _read_message(raw: Json, path: str) -> Message:
    role = read_role(raw, path)
    message = Message(role, _BLOCKS.read(raw, "content", path, role))
    if role == "user" and 0 < len(message.tool_results) == len(message.parts):
        message.role = "tool"
    return _RESIDUE.keep(message, _write_message(message), raw)


def _write_message(message: Message) -> Json:
    return {"role": speaker(message), "content": _BLOCKS.write(message.content, speaker(message))}


def _write_messages(message: Message) -> list[Json]:
    written = _write_message(message)
    items = [_RESIDUE.restore(message, written)] if written["content"] or not message.parts else []
    if speaker(message) != "user":
        results: list[Part] = [part for part in message.tool_results if not _RESIDUE.of(part).get("verbatim")]
        if results:
            items.append(_write_message(Message("tool", results)))
    return items


def _read_block(raw: Json, path: str) -> Part | None:
    match raw["type"]:
        case "text":
            return Text(field(raw, "text", path, str))
        case "thinking":
            return Thinking(
                field(raw, "thinking", path, str), optional(raw, "signature", path, str), _PROVIDER
            )
        case "redacted_thinking":
            return RedactedThinking(field(raw, "data", path, str), _PROVIDER)
        case "tool_use":
            call_id, name = field(raw, "id", path, str), field(raw, "name", path, str)
            return ToolCall(call_id, name, field(raw, "input", path, dict))
        case "tool_result":
            content = _BLOCKS.read(raw, "content", path, "result")
            failed = raw.get("is_error") is True or raw.get("status") == "failed"
            return ToolResult(field(raw, "tool_use_id", path, str), content, failed)
        case "image" | "document":
            return _read_media(raw, path)
    return None


def _read_media(raw: Json, path: str) -> Part | None:
    source, at = field(raw, "source", path, dict), f"{path}.source"
    kind = field(source, "type", at, str)
    if kind == "text" and raw["type"] == "document":
        text = field(source, "data", at, str).encode(errors="surrogatepass")
        fields: Json = {"media_type": "text/plain", "data": base64.b64encode(text).decode()}
    elif kind in _SOURCE_KEYS:
        fields = {key: field(source, key, at, str) for key in _SOURCE_KEYS[kind]}
    else:
        return None
    is_image = raw["type"] == "image"
    part = Image(**fields) if is_image else File(**fields, filename=optional(raw, "title", path, str))
    usual = _write_source(part)
    return _RESIDUE.note(part, unusual_source=usual is None or usual["type"] != kind)


def _write_block(part: Part, place: str) -> Json | None:
    match part:
        case Text():
            return {"type": "text", "text": part.text}
        case ToolCall():
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": copied(part.arguments)}
        case ToolResult():
            content = _BLOCKS.write_result(part.content)
            block = {"type": "tool_result", "tool_use_id": part.call_id, "content": content}
            return block | {"is_error": part.is_error} if part.is_error else block
        case Thinking():
            return without_none(type="thinking", thinking=part.text, signature=part.signature)
        case RedactedThinking():
            return {"type": "redacted_thinking", "data": part.data}
        case Image() if source := _write_source(part):
            return {"type": "image", "source": source}
        case File() if source := _write_source(part):
            return without_none(type="document", source=source, title=part.filename)
    return None


def _write_source(part: Image | File) -> Json | None:
    data, kind = part.data, media_type(part)
    as_given = _RESIDUE.of(part).get("unusual_source")
    if data is None and not as_given:
        inline = split_url(part.url)
        data, kind = inline.get("data"), inline.get("media_type")
    if data is not None:
        accepted = _attachments.IMAGE_TYPES if isinstance(part, Image) else (_attachments.PDF,)
        if kind in accepted or as_given:
            return {"type": "base64", "media_type": kind, "data": data}
        return _text_source(data) if isinstance(part, File) and (kind or "").startswith("text/") else None
    if part.url is not None:
        return {"type": "url", "url": part.url}
    return None if part.file_id is None else {"type": "file", "file_id": part.file_id}


def _text_source(data: str) -> Json | None:
    try:
        text = base64.b64decode(data).decode(errors="surrogatepass")
    except ValueError:
        return None
    return {"type": "text", "media_type": "text/plain", "data": text}


def _fits(part: Part, place: str) -> bool:
    match part:
        case Text():
            return True
        case ToolCall():
            return place == "assistant"
        case ToolResult():
            return place == "user"
        case Thinking():
            return place == "assistant" and part.provider in (_PROVIDER, None) and part.signature is not None
        case RedactedThinking():
            return place == "assistant" and part.provider in (_PROVIDER, None)
    return place in ("user", "result")


_BLOCKS = Blocks(_RESIDUE, _read_block, _write_block, _fits)


# What the API asks of a request, beyond a valid view.


class Builder(RequestBuilder):
    """Builds the `system` and `messages` of one request."""

    foreign_file_ids = "file-"
    resumes_paused_turns = True
    limits = _attachments.ANTHROPIC
    needs_filenames = False
    signs_prefix = True
    blocks = _BLOCKS

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Also leaves out what a signed compaction block stands for."""
        shown = links.from_signed_summary(messages, partial(self.report, "turn"))
        self.stands_alone = shown is messages
        return super().adapt(shown)

    def carries(self, part: Part, place: str) -> bool:
        """A system prompt is text alone."""
        if isinstance(part, File) and (source := _write_source(part)) and source["type"] == "base64":
            return place in ("user", "result") and source["media_type"] == _attachments.PDF
        return place != "system" and super().carries(part, place)

    def write(self, view: list[Message]) -> Json:
        """The request, in which the user and the assistant take turns."""
        start = next(index for index, message in enumerate(view) if message.role != "system")
        toolsets: dict[str, str] = {}
        request = {"system": self._joined(view[:start], toolsets)} if start else {}
        for message in view[start:]:
            if message.role == "system":
                # Adding it to `system` would change the start of the request, and so miss the cache.
                self.report("turn", message, "gave a later system message as the user's")
        turns = groupby(view[start:], _role)
        messages = [{"role": role, "content": self._joined([*run], toolsets)} for role, run in turns]
        return request | {"messages": messages}

    def _joined(self, messages: list[Message], toolsets: dict[str, str]) -> str | list[Json]:
        """The content of one turn. `toolsets` has the toolset of each earlier call that named one."""
        if len(messages) == 1 and isinstance(messages[0].content, str):
            return messages[0].content
        blocks = []
        for message in messages:
            plain = is_plain(message)  # If so, only a toolset or a blank result can need mending.
            for block in self.blocks.write_parts(message.parts, _role(message)):
                if not plain and (removed := _keys.ANTHROPIC.prune(block, "content")):
                    self.report("content", message, f"left out keys that a request cannot have: {removed}")
                if block["type"] == "tool_use" and block.get("toolset_name"):
                    toolsets[block["id"]] = block["toolset_name"]
                elif block["type"] == "tool_result":
                    toolset = toolsets.get(block["tool_use_id"])
                    if toolset or not plain or not block["content"] or block["content"].isspace():
                        block = self._finished(block, message, toolset)
                blocks.append(block)
        return blocks

    def _finished(self, written: Json, message: Message, toolset: str | None) -> Json:
        result = without_none(**written | {"toolset_name": toolset})
        if "status" in result and "is_error" in result:  # The API refuses the two together.
            del result["status" if result["is_error"] else "is_error"]
        content = result.get("content", "")
        if not content or (isinstance(content, str) and content.isspace()):
            if result.get("is_error") or result.get("status") == "failed":
                result["content"] = FAILED
            elif content:
                result["content"] = ""
        if result != written:
            self.report("content", message, f"mended the fields of the result {result['tool_use_id']!r}")
        return result


def _role(message: Message) -> str:
    return "assistant" if message.role == "assistant" else "user"
