"""The `messages` of Amazon Bedrock's Converse API."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

from agentstate.context.turns import FAILED
from agentstate.context.valid import Repair
from agentstate.formats import _attachments
from agentstate.formats._content import (
    KeyedBlocks,
    Residue,
    as_json,
    dump,
    encode_each,
    media_type,
    parse,
    speaker,
    split_url,
    with_bytes,
    without_none,
)
from agentstate.formats._fields import Json, counts, field, optional, read_items, read_role, usage_in
from agentstate.formats._keys import MAX_CACHE_MARKS
from agentstate.formats._request import RequestBuilder
from agentstate.records.entries import Message, Usage
from agentstate.records.parts import (
    File,
    Image,
    Part,
    RedactedThinking,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    UnknownPart,
)
from agentstate.records.values import copied

__all__ = ["decode", "encode", "to_request"]

_PROVIDER = "bedrock"
_RESIDUE = Residue("bedrock")
_BINARY = ("bytes", "redactedContent")
_USAGE = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheWriteInputTokens")
_OFFICE = "application/vnd.openxmlformats-officedocument"
_DOCUMENTS = {
    "pdf": "application/pdf",
    "csv": "text/csv",
    "doc": "application/msword",
    "docx": f"{_OFFICE}.wordprocessingml.document",
    "xls": "application/vnd.ms-excel",
    "xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    "html": "text/html",
    "txt": "text/plain",
    "md": "text/markdown",
}
_DOCUMENT_FORMATS = {kind: name for name, kind in _DOCUMENTS.items()}
# The blocks that have no type of part here, and the places that take each.
_OPAQUE = {
    "cachePoint": ("system", "user", "assistant"),
    "guardContent": ("system", "user"),
    "citationsContent": ("assistant",),
    "audio": ("user",),
    **dict.fromkeys(("image", "document", "video", "searchResult"), ("user", "result")),
}
_TYPED = ("text", "toolUse", "toolResult", "reasoningContent")
_MOST_DOCUMENTS, _DOCUMENT_CHARACTERS = 5, 6_000_000  # In one turn, and of one document's base64.
_ILLEGAL_IN_NAME = re.compile(r"[^A-Za-z0-9()\[\]-]+")


def decode(data: object) -> list[Message]:
    """Decode Converse messages into one `Message` each.

    `data` is a message, a list of them, a request or a response. Binary fields may be bytes, as boto3 has them, or
    base64. Raises `FormatError`, with the path of the value at fault, if it is not in this format.
    """
    binary: set[str] = set()
    messages = [_read(raw, path) for raw, path in read_items(as_json(data, binary), "messages", "system")]
    return [_RESIDUE.note(each, base64=not binary and _has_binary(each)) for each in messages]


def encode(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Encode `messages` as Converse's, with raw bytes. System messages stay in place, with the role "system".

    What `decode` gave comes back exactly, and others are translated, less what the format lacks. Raises
    `InvalidValue` if one is not a `Message`, or has a field that cannot be encoded.
    """

    def write(message: Message) -> list[Json]:
        written = _write_message(message)
        if message.parts and not written["content"]:
            return []
        written = _RESIDUE.restore(message, written)
        return [written if _RESIDUE.of(message).get("base64") else with_bytes(written, _BINARY)]

    return encode_each(messages, write)


def to_request(
    messages: Iterable[Message], *, on_repair: Callable[[Repair], object] | None = None
) -> dict[str, Any]:
    """Build the arguments `messages`, and any `system`, for boto3's `converse`, valid whatever the history.

    `messages`, `on_repair` and the errors are as in `anthropic.to_request`. A history with calls needs your
    `toolConfig` beside it.
    """
    return Builder().build(messages, on_repair)


def claims(item: Mapping[str, Any]) -> bool:
    """Whether an item is a message whose blocks are named by their keys, or a response."""
    blocks = item.get("content")
    if "role" not in item or not (isinstance(blocks, list) and blocks):
        return "stopReason" in item and "output" in item
    keyed = all(isinstance(block, Mapping) and "type" not in block for block in blocks)
    return keyed and any(block.keys() & {*_TYPED, *_OPAQUE} for block in blocks)


def _has_binary(message: Message) -> bool:
    written = _write_message(message)
    return bool(with_bytes(copied(written), _BINARY) != written)


def _read(raw: Json, path: str) -> Message:
    if "role" in raw or "output" not in raw:
        return _read_message(raw, path)
    at = f"{path}.output"
    message = _read_message(field(field(raw, "output", path, dict), "message", at, dict), f"{at}.message")
    message.provider, message.stop_reason = _PROVIDER, optional(raw, "stopReason", path, str)
    message.usage = usage_in(raw, "usage", lambda usage, at: Usage(*counts(usage, at, *_USAGE)))
    return message


def _read_message(raw: Json, path: str) -> Message:
    role = read_role(raw, path)
    field(raw, "content", path, list)
    message = Message(role, _BLOCKS.read(raw, "content", path, role))
    if role == "user" and 0 < len(message.tool_results) == len(message.parts):
        message.role = "tool"
    return _RESIDUE.keep(message, _write_message(message), raw)


def _write_message(message: Message) -> Json:
    return {"role": speaker(message), "content": _BLOCKS.write_parts(message.parts, speaker(message))}


def _read_block(raw: Json, path: str) -> Part | None:
    match raw:
        case {"text": _}:
            return Text(field(raw, "text", path, str))
        case {"json": value}:
            return _RESIDUE.note(Text(dump(value)), json=True)
        case {"toolUse": {"input": dict(arguments)} as call}:
            at = f"{path}.toolUse"
            return ToolCall(field(call, "toolUseId", at, str), field(call, "name", at, str), arguments)
        case {"toolResult": dict(result)}:
            at = f"{path}.toolResult"
            field(result, "content", at, list)
            content = _BLOCKS.read(result, "content", at, "result")
            return ToolResult(field(result, "toolUseId", at, str), content, result.get("status") == "error")
        case {"reasoningContent": {"reasoningText": {"text": str(text)} as thought}}:
            return Thinking(text, optional(thought, "signature", path, str), _PROVIDER)
        case {"reasoningContent": {"redactedContent": str(data)}}:
            return RedactedThinking(data, _PROVIDER)
        case {"image": {"format": str(kind), "source": {"bytes": str(data)}}}:
            return Image(data=data, media_type=f"image/{kind}")
        case {"document": {"format": str(kind), "name": str(name), "source": {"bytes": str(data)}}} if (
            kind in _DOCUMENTS
        ):
            return File(data=data, media_type=_DOCUMENTS[kind], filename=name)
    return None


def _write_block(part: Part, place: str) -> Json | None:
    match part:
        case Text():  # A stub or a redaction may have left something that is no longer JSON.
            value = parse(part.text) if _RESIDUE.of(part).get("json") else None
            return {"json": value} if value is not None and place == "result" else {"text": part.text}
        case ToolCall():
            return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": copied(part.arguments)}}
        case ToolResult():
            content, status = _BLOCKS.write_parts(part.parts, "result"), "error" if part.is_error else None
            return {"toolResult": without_none(toolUseId=part.call_id, content=content, status=status)}
        case Thinking():
            return {
                "reasoningContent": {"reasoningText": without_none(text=part.text, signature=part.signature)}
            }
        case RedactedThinking():
            return {"reasoningContent": {"redactedContent": part.data}}
        case Image() | File() if data := _attachments.inline(part):
            kind = media_type(part) or split_url(part.url).get("media_type") or ""
            if isinstance(part, Image) and kind in _attachments.IMAGE_TYPES:
                return {"image": {"format": kind.removeprefix("image/"), "source": {"bytes": data}}}
            if isinstance(part, File) and (
                name := _DOCUMENT_FORMATS.get(kind, kind.startswith("text/") and "txt")
            ):
                return {
                    "document": {
                        "format": name,
                        "name": part.filename or "document",
                        "source": {"bytes": data},
                    }
                }
    return None


def _fits(part: Part, place: str) -> bool:
    match part:
        case Text():
            return True
        case ToolCall():
            return place == "assistant"
        case ToolResult():
            return place == "user"
        case Thinking() | RedactedThinking():
            return place == "assistant" and part.provider == _PROVIDER
        case UnknownPart():
            return len(part.data) == 1 and place in _OPAQUE.get(next(iter(part.data)), ())
    return place in ("user", "result")


_BLOCKS = KeyedBlocks(_RESIDUE, _read_block, _write_block, _fits)


# What the API asks of a request, beyond a valid view.


class Builder(RequestBuilder):
    """Builds the `system` and `messages` of one request."""

    foreign_file_ids = ""
    limits = _attachments.Limits(19_000_000, 5_000_000, 20, 8000)
    needs_filenames = False
    signs_prefix = True
    blocks = _BLOCKS

    def carries(self, part: Part, place: str) -> bool:
        """A document has a limit of its own."""
        is_large = isinstance(part, File) and len(part.data or "") > _DOCUMENT_CHARACTERS
        return not is_large and super().carries(part, place)

    def write(self, view: list[Message]) -> Json:
        """The request, in which the user and the assistant take turns."""
        start = next(index for index, message in enumerate(view) if message.role != "system")
        for message in view[start:]:
            if message.role == "system":
                self.report("turn", message, "gave a later system message as the user's")
        request = {"system": self._joined(view[:start], "system")} if start else {}
        turns = groupby(view[start:], lambda message: "assistant" if message.role == "assistant" else "user")
        return request | {
            "messages": [{"role": role, "content": self._joined([*run], role)} for role, run in turns]
        }

    def _joined(self, messages: list[Message], place: str) -> list[Json]:
        documents: list[Json] = []
        blocks = [self._sent(part, place, documents) for message in messages for part in message.parts]
        for block in documents[:-_MOST_DOCUMENTS]:
            self.report("content", messages[0], f"left out a document, as a turn can have {_MOST_DOCUMENTS}")
            block.clear()
            block["text"] = "[Left out: a file that no longer fits in the request.]"
        if all("cachePoint" in block for block in blocks):
            return [{"text": "[Empty]"}]
        if any("document" in block for block in blocks) and not any("text" in block for block in blocks):
            blocks.append({"text": "[See the attached.]"})
        return blocks

    def _sent(self, part: Part, place: str, documents: list[Json]) -> Json:
        """A part's block, with none of the keys that Strands and others add."""
        if isinstance(part, ToolResult):
            inner = [each for each in part.parts if not isinstance(each, Text) or each.text.strip()]
            content = [
                self._sent(each, "result", documents) for each in inner or [Text(FAILED)] * part.is_error
            ]
            status = "error" if part.is_error else None
            return {"toolResult": without_none(toolUseId=part.call_id, content=content, status=status)}
        block: Any = copied(part.data) if isinstance(part, UnknownPart) else _write_block(part, place)
        if "cachePoint" in block:
            self.seen["marks"].add("")
        elif "toolUse" in block:
            block["toolUse"]["input"].pop("", None)
        elif isinstance(block.get("document"), dict):
            block["document"]["name"] = self._unique(str(block["document"].get("name", "")))
            documents.append(block)
        return dict(with_bytes(block, _BINARY)) if "text" not in block else block

    def _unique(self, name: str) -> str:
        stem = found = _ILLEGAL_IN_NAME.sub(" ", name)[:180].strip() or "document"
        while found in (taken := self.seen["documents"]):
            found = f"{stem} ({len(taken) + len(found)})" if found == stem else f"{found}0"
        taken.add(found)
        return found

    def _request(self, arguments: Json, items: list[Json]) -> Json:
        """With the first cache point, which other sessions share, and the latest."""
        if self.seen.get("marks"):
            turns = [arguments.get("system", []), *(item["content"] for item in items)]
            marks = [(turn, block) for turn in turns for block in turn if "cachePoint" in block]
            for turn, block in marks[1 : 1 - MAX_CACHE_MARKS]:
                self.report(
                    "content", None, f"left out a cache point, as a request can have {MAX_CACHE_MARKS}"
                )
                turn[:] = [each for each in turn if each is not block]
        return arguments | {self.key: items}
