"""Gemini CLI's chats: one object with the messages, or JSON Lines that add, rewrite and remove them."""

import contextlib
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from agentstate.errors import FormatError
from agentstate.formats import gemini
from agentstate.formats._fields import (
    Json,
    counts,
    each_of,
    field,
    inclusive_usage,
    moment,
    optional,
    refusal,
    role_name,
)
from agentstate.importing.documents import Document
from agentstate.importing.found import Found, Reading, as_title, digest_of
from agentstate.records.base import brief, now_utc
from agentstate.records.entries import Compaction, Custom, Message, Rewind, SessionEntry, Stub
from agentstate.records.meta import SessionMeta
from agentstate.records.parts import Media, Part, Text, Thinking, ToolResult

_FORMAT = "gemini_cli"
_NOTICES = ("info", "warning", "error")
_SAVED = {"history", "authType"}  # The keys of what `/chat save` writes.
_NOT_RESENT = re.compile(r"\s*(<session_context>|<hook_context>|/[\w:-]+(\s|$)|\?\s*$)")
_AFTER_SUMMARY = "Got it. Thanks for the additional context!"


def read(documents: list[Document], path: Path) -> Reading | None:
    """One session. Only the name of a subagent's folder, in `path`, tells its parent."""
    match documents:
        case [Document([{"sessionId": _, "messageId": _, "message": _}, *_])]:
            return Reading([], ["skipped, since it is Gemini CLI's list of past prompts, and no chat"])
        case [
            Document([{"sessionId": _, "projectHash": _}, *_] as values, line)
        ]:  # As `jq --slurp` saves it.
            documents = [Document(value, line) for value in values]
        case [Document({"history": [{"role": _, "parts": _}, *_]} as saved, line)] if saved.keys() <= _SAVED:
            contents = each_of(saved, "history", "checkpoint")
            records = [{"type": each.get("role"), "content": each.get("parts")} for each, _ in contents]
            documents = [Document({"sessionId": "", "projectHash": "", "messages": records}, line)]
    headers = [at for at, (value, _) in enumerate(documents) if _is_header(value)]
    if headers[:1] != [0]:
        return None
    # Files that were joined have a header each. A resumed chat may repeat its own.
    ids = [documents[at].value["sessionId"] for at in headers]
    starts = [at for at, id, before in zip(headers, ids, [None, *ids], strict=False) if id != before]
    whole = Reading([], [])
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        chat = _Chat(documents[start:stop])
        whole.skipped.extend(chat.skipped)
        if any(isinstance(entry, Message) for entry in chat.entries):
            whole.sessions.append(_found(chat, documents[start:stop], path.absolute()))
        else:
            whole.skipped.append("skipped, since this Gemini CLI chat holds no messages")
    return whole


def _is_header(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("sessionId"), str) and "projectHash" in value


def _found(chat: "_Chat", documents: list[Document], path: Path) -> Found:
    id, is_subagent = documents[0].value["sessionId"], chat.header.get("kind") == "subagent"
    # A subagent's summary is its result.
    title = as_title(str((not is_subagent and chat.header.get("summary")) or chat.first_prompt))
    meta = SessionMeta(id, title, chat.started, moment(chat.header.get("lastUpdated")) or chat.at)
    parent = path.parent.name if is_subagent and path.parent.parent.name == "chats" else None
    digest = digest_of([value for value, _ in documents])
    return Found(_FORMAT, chat.entries, digest, meta, key=id or None, parent_key=parent)


class _Chat:
    """A log, made by replaying the lines on the records as Gemini CLI does, and noting what that changes."""

    def __init__(self, documents: list[Document]) -> None:
        self.header: Json = {}
        self.started = self.at = moment(documents[0].value.get("startTime")) or now_utc()
        self.entries: list[SessionEntry] = []
        self.skipped: dict[str, None] = {}
        self.first_prompt = ""
        self._records: dict[str, Json] = {}
        self._unmasked: dict[str, Json] = {}  # What records were before a patch, until that is logged.
        self._noted: set[str] = set()
        self._view: list[tuple[int, Message]] = []  # What is sent after the summary, with the positions.
        self._compaction, self._compacted_at = Compaction(), -1
        for (value, line), before in zip(documents, [documents[0], *documents], strict=False):
            try:
                self._take(value, _is_header(before.value))
            except FormatError as error:
                self.skipped[f"line {line}: {error}"] = None
        self._rewrite(self._records)

    def _take(self, line: Any, follows_header: bool) -> None:
        match line:
            case {"$rewindTo": str(id)}:
                ids = [*self._records]
                self._rewrite(
                    {each: self._records[each] for each in ids[: ids.index(id) if id in ids else 0]}
                )
            case {"$patch": dict(patch)}:
                self._patch(_patched(self._records, patch))
            case {"$set": {"messages": [_]} as fields} if follows_header:
                # On resuming, some releases start with the session context alone, then write the history again.
                self._records = _by_id(fields, "$set") | self._records
            case {"$set": dict(fields)}:
                self.header |= fields
                if "messages" in fields:
                    self._rewrite(_by_id(fields, "$set"))
            case _ if _is_header(line):
                self.header |= line
                self._records |= _by_id(line, "chat")
            case {"id": str(id)}:  # A message is written again each time that it gains a call or a result.
                self._records[id] = line
            case _:
                raise refusal("the line", "a message or a change to the chat", line)

    def _patch(self, records: dict[str, Json]) -> None:
        """A rewrite reads the whole history, so patches that only mask outputs wait for the next one."""
        changed = {id: old for id, old in self._records.items() if records.get(id) is not old}
        if [*records] == [*self._records] and all(
            self._identities(old) == self._identities(records[id]) for id, old in changed.items()
        ):
            self._records, self._unmasked = records, changed | self._unmasked
        else:
            self._rewrite(records)

    def _identities(self, record: Json) -> list[object]:
        return [_identity(each) for each in self._read([record]) if isinstance(each, Message)]

    def _rewrite(self, records: dict[str, Json]) -> None:
        """What is changed or removed goes in the log first. The records after it may be its replacement."""
        old = [*(self._records | self._unmasked).items()]
        if changed := [at for at, (id, record) in enumerate(old) if records.get(id) != record]:
            self._log([record for _, record in old[: changed[-1] + 1]], is_whole=False)
        self._records, self._unmasked = records, {}
        self._log([*records.values()])

    def _log(self, records: list[Json], is_whole: bool = True) -> None:
        """Add the entries after which the log's view is the history in these records."""
        history, summary = [*self._read(records)], ""
        messages = [entry for entry in history if isinstance(entry, Message)]
        if messages[1:] and messages[1].text == _AFTER_SUMMARY:
            summary, folded, messages = messages[0].text, messages[:2], messages[2:]
            history = [entry for entry in history if not any(entry is each for each in folded)]
        if messages and messages[-1].tool_calls:
            # A history that is rewritten in mid-turn lacks the results that are about to be sent.
            ids = {call.id for call in messages[-1].tool_calls}
            results = [each for _, each in self._view[-len(ids) :] if each.tool_results]
            results = [each for each in results if each.tool_results[0].call_id in ids]
            messages, history = messages + results, [*history, *results]
        old, new = [_identity(each) for _, each in self._view], [*map(_identity, messages)]
        if summary != self._compaction.summary:
            cut = next(at for at in range(len(old) + 1) if old[at:] == new[: len(old) - at])
            self._view, old = self._view[cut:], old[cut:]
            end = self._view[0][0] if self._view else len(self.entries)
            self._compact(Compaction(summary, 0, end, self._compaction.removed_count + cut))
        same = next(
            (at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]),
            min(len(old), len(new)),
        )
        if same == len(new) < len(old) and not is_whole:
            return
        abandoned = {(each.timestamp, _identity(each)) for _, each in self._view[same:]}
        if abandoned:
            to, self._view = self._view[same][0], self._view[:same]
            self.entries.append(Rewind(to, timestamp=self.at))
            if self._compacted_at > to:  # The program's summary outlives the rewind.
                stubs = [stub for stub in self._compaction.stubs if stub.position < to]
                self._compact(replace(self._compaction, stubs=stubs))
        stubs = [
            Stub(position, 0, now.parts[0])
            for (position, was), now in zip(self._view, messages, strict=False)
            if was.role == "tool" and was.text != now.text  # A long output that was masked or cut.
        ]
        if stubs != self._compaction.stubs:
            self._compact(replace(self._compaction, stubs=stubs))
        for entry in history:
            if isinstance(entry, Message):
                if (same := same - 1) >= 0:
                    continue
                if (entry.timestamp, _identity(entry)) in abandoned:
                    entry.usage = None  # The first copy has it.
                self._view.append((len(self.entries), entry))
            elif (id := str(entry.data.get("id") or entry.data)) in self._noted:
                continue
            else:
                self._noted.add(id)
            self.entries.append(entry)
            self.at = entry.timestamp

    def _compact(self, compaction: Compaction) -> None:
        self._compaction, self._compacted_at = replace(compaction, timestamp=self.at), len(self.entries)
        self.entries.append(self._compaction)

    def _read(self, records: list[Json]) -> Iterator[Message | Custom]:
        waiting: set[str] = set()
        at = self.started
        for record in records:
            at = moment(record.get("timestamp")) or at
            try:
                yield from self._entries(record, at, waiting)
            except FormatError as error:
                self.skipped[f"the message {brief(record.get('id'))}: {error}"] = None

    def _entries(self, record: Json, at: datetime, waiting: set[str]) -> Iterator[Message | Custom]:
        kind = role_name(field(record, "type", "message", str))
        if kind in ("gemini", "model"):
            if (reply := _reply(record, at)).parts:
                yield reply
            waiting.update(call.id for call in reply.tool_calls)
            for call, path in each_of(record, "toolCalls", "message"):
                yield from _results(_outcome(call, path), moment(call.get("timestamp")) or at, waiting, call)
        elif kind == "user":
            parts = _parts(record.get("content"), "user")
            if any(isinstance(part, ToolResult) for part in parts):
                yield from _results(parts, at, waiting, {})
                parts = [part for part in parts if isinstance(part, Text)]
            if _NOT_RESENT.match((prompt := Message("user", parts, timestamp=at)).text):
                yield Custom(_FORMAT, record, timestamp=at)
            elif parts:
                typed = Message("user", _parts(record.get("displayContent"), "user")).text
                self.first_prompt = self.first_prompt or typed or prompt.text
                yield prompt
        elif kind in _NOTICES:
            yield Custom(_FORMAT, record, timestamp=at)
        else:
            raise refusal("message.type", "user, gemini, info, warning or error", kind)


def _by_id(holder: Json, path: str) -> dict[str, Json]:
    return {str(each.get("id") or at): each for each, at in each_of(holder, "messages", path)}


def _patched(records: dict[str, Json], patch: Json) -> dict[str, Json]:
    removed, order = (
        [*map(str, optional(patch, key, "$patch", list) or [])] for key in ("removeIds", "orderIds")
    )
    records = {id: record for id, record in records.items() if id not in removed}
    for update, path in [(patch, "$patch"), *each_of(patch, "updates", "$patch")]:
        if record := records.get(id := str(update.get("id"))):
            results = {str(call.get("id")): call for call, _ in each_of(update, "toolCalls", path)}
            calls = [
                call | results.get(str(call.get("id")), {}) for call, _ in each_of(record, "toolCalls", path)
            ]
            records[id] = record | {
                "content": update.get("content", record.get("content")),
                "toolCalls": calls,
            }
    for id in order:
        if id in records:
            records[id] = records.pop(id)
    return records


def _parts(content: Any, role: str) -> list[Part]:
    """The parts of what may be a string, a part, or a list of either."""
    listed = content if isinstance(content, list) else [content]
    blocks = [{"text": each} if isinstance(each, str) else each for each in listed]
    blocks = [each for each in blocks if each not in (None, {"text": ""})]
    return gemini.decode({"role": role, "parts": blocks})[0].parts if blocks else []


def _reply(record: Json, at: datetime) -> Message:
    """Thoughts and calls are in the content, or in fields of their own, or in both."""
    reply = Message("assistant", _parts(record.get("content"), "model"), timestamp=at, provider="gemini")
    reply.model, parts = optional(record, "model", "message", str), reply.parts
    if not any(isinstance(part, Thinking) for part in parts):
        thoughts = [
            (f"**{each['subject']}** " if each.get("subject") else "")
            + str(each.get("description") or each.get("summary") or "")
            for each, _ in each_of(record, "thoughts", "message")
        ]
        parts[:0] = [Thinking(text, provider="gemini") for text in thoughts if text]
    if not reply.tool_calls:
        for call, _ in each_of(record, "toolCalls", "message"):
            parts += _parts({"functionCall": {key: call.get(key) for key in ("id", "name", "args")}}, "model")
    with contextlib.suppress(FormatError):
        if tokens := optional(record, "tokens", "message", dict):
            prompt, tool, said, thought, cached = counts(
                tokens, "tokens", "input", "tool", "output", "thoughts", "cached"
            )
            reply.usage = inclusive_usage(prompt + tool, said + thought, cached, 0)
            if id := record.get("id"):
                reply.extra = {"import": {"response": f"{id} {at.isoformat()}"}}
    return reply


def _outcome(call: Json, path: str) -> list[Part]:
    """A call's result and the media after it. Its record may also hold the results of the other calls."""
    name = field(call, "name", path, str)
    id, parts = str(call.get("id") or name), _parts(call.get("result"), "user")
    results = [at for at, part in enumerate(parts) if isinstance(part, ToolResult)]
    for start, stop in zip(results, [*results[1:], None], strict=False):
        if isinstance(result := parts[start], ToolResult) and (result.call_id == id or len(results) == 1):
            return [replace(result, call_id=id), *parts[start + 1 : stop]]
    if parts and not results:
        return [ToolResult(id, parts, name=name)]
    if call.get("status") in ("error", "cancelled"):
        return [ToolResult(id, str(call.get("resultDisplay") or call["status"]), name=name)]
    return []


def _results(parts: list[Part], at: datetime, waiting: set[str], call: Json) -> list[Message]:
    """A message for each result that is still `waiting`: newer releases record a result twice."""
    results: list[ToolResult] = []
    for part in parts:
        if isinstance(part, ToolResult):
            results.append(part)
            part.is_error = part.is_error or call.get("status") in ("error", "cancelled")
        elif results and (call or isinstance(part, Media)):
            results[-1].content = [*results[-1].parts, part]
    messages = [Message("tool", [result], timestamp=at) for result in results if result.call_id in waiting]
    waiting.difference_update(result.call_id for result in results)
    return messages


def _identity(message: Message) -> object:
    """What stays the same when the program writes a message again, perhaps under another id."""
    ids = [call.id for call in message.tool_calls] + [result.call_id for result in message.tool_results]
    return message.role, *(ids or message.text.split())
