"""The Vercel AI SDK's messages: `UIMessage` from version 4 on, and `ModelMessage`, which was `CoreMessage`.

A `UIMessage` holds a whole reply, with each result inside its call. It is split into steps as the SDK's
`convertToModelMessages` does.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from agentstate.errors import FormatError
from agentstate.formats._content import dump, parse, split_url
from agentstate.formats._fields import (
    Json,
    counts,
    each_of,
    field,
    inclusive_usage,
    optional,
    read_role,
    role_name,
    usage_in,
)
from agentstate.importing.chats import Turns, as_text, by_chat, conversation, read_all, time_of, unread_part
from agentstate.importing.documents import Document
from agentstate.importing.found import Found, Reading
from agentstate.importing.paused import as_paused_run, unanswered
from agentstate.records.base import now_utc
from agentstate.records.entries import Custom, Message, Role, SessionEntry, Usage
from agentstate.records.parts import File, Image, Part, RedactedThinking, Text, Thinking

_DEPTH = 4  # How far into an application's wrapper conversations are looked for.
_UNIQUE_ID = 10  # A shorter id, such as a row's number, may be another file's too.
_READ_KEYS = ("messages", "system", "id", "chatId", "title", "createdAt", "updatedAt")
_FOR_THE_APP = ("source", "data-")  # How the types of the parts start that the SDK sends to no model.
_DENIED = "Tool call execution denied."
_BASE64 = re.compile(r"[\w+/=\s-]+", re.ASCII)


def read(documents: list[Document]) -> Reading | None:
    """A session for each list of messages, or None if none has a sign of the SDK."""
    values = [value for value, _ in documents]
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    if _are_messages(values):
        records: list[Any] = [*_records(values, 0)]
    else:  # An item with no messages in it gets a note.
        records = [record for value in values for record in [*_records(value, 0)] or [value]]
    lists = (record.get("messages") for record in records if isinstance(record, dict))
    if not any(_is_own(message) for each in lists if isinstance(each, list) for message in each):
        return None
    return read_all(records, _conversation)


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(each, dict) and "role" in each and each.keys() & {"parts", "content"} for each in value
    )


def _records(value: Any, depth: int) -> Iterator[Json]:
    """Each conversation in a value, as an object with `messages`."""
    if _are_messages(value):
        yield from ({"id": id, "messages": rows} for id, rows in (by_chat(value) or {"": value}).items())
    elif isinstance(value, dict) and _is_one_chat(value.get("messages")):
        yield value
    elif isinstance(value, dict | list) and depth < _DEPTH:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _records(item, depth + 1)


def _is_one_chat(messages: Any) -> bool:
    return messages == [] or (_are_messages(messages) and len([*_records(messages, 0)]) == 1)


def _is_own(message: Any) -> bool:
    """Whether a message has something that only the SDK writes."""
    if not isinstance(message, dict) or "role" not in message or "tool_calls" in message:
        return False
    for key in ("parts", "content"):
        for part in message[key] if isinstance(message.get(key), list) else ():
            match part:
                case {"type": "text", "text": _} | {"type": "step-start" | "tool-invocation"} if (
                    key == "parts"
                ):
                    return True
                case {"type": str(), "toolCallId": _} | {"type": "reasoning", "text": _}:
                    return True
                case {"type": "image", "image": str()} | {"type": "file", "mediaType": _}:
                    return True
                case {"type": "file", "mimeType": _, "data": _}:
                    return True
    return bool(message.keys() & {"toolInvocations", "experimental_attachments"})


def _conversation(record: Json, unread: list[str]) -> Found:
    start = time = time_of(record.get("createdAt")) or now_utc()
    log: list[SessionEntry] = []
    if system := as_text(record.get("system")):
        log.append(Message.system(system, timestamp=time))
    asked: set[str] = set()
    for raw, path in each_of(record, "messages", "chat", required=True):
        if messages := _Splitter(raw, path, time, asked, unread).messages():
            log += messages
            time = messages[-1].timestamp
    if rest := {key: value for key, value in record.items() if key not in _READ_KEYS}:
        log.insert(0, Custom("imported_request", rest, timestamp=log[0].timestamp if log else start))
    id, times = record.get("id") or record.get("chatId"), (record.get("createdAt"), record.get("updatedAt"))
    found = conversation("vercel_ai", log, id, record.get("title"), *times)
    if len(found.key or "") < _UNIQUE_ID:
        found = found._replace(key=None)
    if asked and asked & (waiting := unanswered(log)):
        return found._replace(entries=as_paused_run(log, needs_approval=asked, unknown=waiting - asked))
    return found


class _Splitter:
    """Reads one of the SDK's messages. The ids of calls that wait for approval are added to `asked`."""

    def __init__(self, raw: Json, path: str, time: datetime, asked: set[str], unread: list[str]) -> None:
        self.raw, self.path, self.asked, self.unread = raw, path, asked, unread
        self.metadata: Json = raw["metadata"] if isinstance(raw.get("metadata"), dict) else {}
        self.turns = Turns(path, time_of(raw.get("createdAt") or self.metadata.get("createdAt")) or time)
        model = self.metadata.get("model") or self.metadata.get("modelId")
        self.turns.model = model if isinstance(model, str) else None
        self.results: list[tuple[str, str, list[Part], bool]] = []  # Of the step at hand.
        self.kept: list[Json] = []

    def messages(self) -> list[Message]:
        name = role_name(self.raw.get("role"))
        if name == "data":
            self.unread.append("a message of the role 'data'")
            return []
        role: Role = "tool" if name == "tool" else read_role(self.raw, self.path)
        parts = self._parts()
        has_steps = any(part.get("type") == "step-start" for part, _ in parts)
        step, ends_at_text = None, False
        for part, path in parts:
            kind = field(part, "type", path, str)
            if kind == "step-start" or (ends_at_text and self.results and kind in ("text", "reasoning")):
                self._end_step()
            if kind == "tool-invocation":
                call = field(part, "toolInvocation", path, dict)
                if self.results and call.get("step") != step:
                    self._end_step()
                step, ends_at_text = call.get("step"), True
                self._tool(call, field(call, "toolName", f"{path}.toolInvocation", str))
            elif kind == "dynamic-tool" or (kind.startswith("tool-") and "state" in part):
                ends_at_text = not has_steps or part.get("providerExecuted") is True
                self._tool(part, optional(part, "toolName", path, str) or kind.removeprefix("tool-"))
            elif kind != "step-start":
                self._add(role, kind, part, path)
        self._end_step()
        messages = self.turns.messages()
        if last := next((each for each in reversed(messages) if each.role == role), None):
            storable = {key: value for key, value in self.metadata.items() if parse(dump([value]))}
            last.metadata = storable | ({"parts": self.kept} if self.kept else {}) or None
            last.usage = usage_in(
                self.metadata, "totalUsage" if "totalUsage" in self.metadata else "usage", _usage
            )
        elif self.kept:
            self.unread.append("a message with only sources or the application's data")
        return messages

    def _parts(self) -> list[tuple[Json, str]]:
        """The parts, also those that earlier versions keep in fields of the message."""
        raw, path = self.raw, self.path
        if not raw.keys() & {"parts", "content"} or raw.get("tool_calls") or "tool_call_id" in raw:
            raise FormatError(f"{path} is not a message of the Vercel AI SDK")
        parts = each_of(raw, "parts", path)
        if not parts and isinstance(optional(raw, "content", path, str, list), list):
            parts = each_of(raw, "content", path)
        elif not parts:
            calls = each_of(raw, "toolInvocations", path)
            parts = [
                ({"type": "reasoning", "text": raw.get("reasoning")}, path),
                *(({"type": "tool-invocation", "toolInvocation": call}, at) for call, at in calls),
                ({"type": "text", "text": raw.get("content") or ""}, path),
            ]
        files = each_of(raw, "experimental_attachments", path) or each_of(raw, "attachments", path)
        return parts + [(file | {"type": "file"}, at) for file, at in files]

    def _end_step(self) -> None:
        for id, name, parts, is_error in self.results:
            self.turns.result(id, name, parts, is_error=is_error)
        if self.results:
            self.turns.end_message()
        self.results = []

    def _tool(self, part: Json, name: str) -> None:
        """A call of a `UIMessage`, in any state."""
        state, approval = part.get("state"), part.get("approval")
        approval = approval if isinstance(approval, dict) else {}
        if state in ("input-streaming", "partial-call"):
            self.unread.append("a call that was still being written")
            return
        arguments: object = next(
            (part[key] for key in ("input", "args", "rawInput") if part.get(key) is not None), {}
        )
        id = self.turns.call(part.get("toolCallId"), name, arguments)
        if state == "output-error":
            self.results.append((id, name, [Text(as_text(part.get("errorText")))], True))
        elif state == "output-denied" or approval.get("approved") is False:
            self.results.append((id, name, [Text(as_text(approval.get("reason")) or _DENIED)], True))
        elif state in ("output-available", "result") or "result" in part:
            self.results.append((id, name, [Text(as_text(part.get("output", part.get("result"))))], False))
        elif state in ("approval-requested", "approval-responded"):
            self.asked.add(id)

    def _add(self, role: Role, kind: str, part: Json, path: str) -> None:
        if kind == "text":
            self.turns.say(role, Text(field(part, "text", path, str)))
        elif kind in ("reasoning", "redacted-reasoning"):
            details = each_of(part, "details", path) or [(part, path)]
            self.turns.say(role, *filter(None, (_reasoning(each) for each, _ in details)))
        elif kind in ("file", "image") and (media := _media(part)):
            self.turns.say(role, media)
        elif kind == "tool-call":
            name = field(part, "toolName", path, str)
            self.turns.call(part.get("toolCallId"), name, part.get("input", part.get("args")))
        elif kind == "tool-result":
            parts, is_error = _output(part)
            id, tool = field(part, "toolCallId", path, str), optional(part, "toolName", path, str)
            self.turns.result(id, tool, parts, is_error=is_error)
        elif kind == "tool-approval-request":
            self.asked.add(as_text(part.get("toolCallId")))
        elif kind.startswith(_FOR_THE_APP):
            self.kept.append(part)
        elif (
            kind != "tool-approval-response"
        ):  # A refusal is a result too, and an approval is asked for again.
            self.unread.append(unread_part(kind))


def _usage(raw: Json, path: str) -> Usage | None:
    keys = ("inputTokens", "outputTokens") if "inputTokens" in raw else ("promptTokens", "completionTokens")
    taken, given, cached = counts(raw, path, *keys, "cachedInputTokens")
    return inclusive_usage(taken, given, cached, 0) if taken or given else None


def _reasoning(part: Json) -> Part | None:
    text = as_text(part.get("text") or part.get("reasoning"))
    match part.get("providerMetadata") or part.get("providerOptions") or {"anthropic": part}:
        case {"anthropic": {"signature": str(signature)}}:
            return Thinking(text, signature, "anthropic")
        case {"anthropic": {"redactedData": str(data)} | {"data": str(data)}}:
            return RedactedThinking(data, "anthropic")
    return Thinking(text) if text.strip() else None


def _media(part: Json) -> Part | None:
    source = next((part[key] for key in ("url", "data", "image") if isinstance(part.get(key), str)), None)
    if source is None:
        return None
    stated = as_text(part.get("mediaType") or part.get("mimeType") or part.get("contentType")) or None
    is_base64 = "url" not in part and _BASE64.fullmatch(source)
    fields: Json = {"media_type": stated} | split_url(source, "data" if is_base64 else "url")
    if "url" in fields and not source.startswith(("http://", "https://", "gs://", "s3://", "data:")):
        fields["extra"] = {"vercel_ai": {"url": fields.pop("url")}}  # Only the application can fetch it.
    if as_text(part.get("type")).startswith("image") or (fields["media_type"] or "").startswith("image/"):
        return Image(**fields)
    return File(**fields, filename=as_text(part.get("filename") or part.get("name")) or None)


def _output(result: Json) -> tuple[list[Part], bool]:
    """The content of a `ModelMessage`'s result, and whether the call failed."""
    match result:
        case {"output": {"type": "content", "value": [*items]}} | {"experimental_content": [*items]}:
            return [*map(_item, items)], result.get("isError") is True
        case {"output": {"type": "execution-denied"} as output}:
            return [Text(as_text(output.get("reason")) or _DENIED)], True
        case {"output": {"type": "text" | "json" | "error-text" | "error-json" as kind, "value": value}}:
            return [Text(as_text(value))], kind.startswith("error")
    return [Text(as_text(result.get("output", result.get("result"))))], result.get("isError") is True


def _item(item: Any) -> Part:
    match item:
        case {"type": "text", "text": str(text)}:
            return Text(text)
        case dict() if media := _media(item):
            return media
    return Text(as_text(item))
