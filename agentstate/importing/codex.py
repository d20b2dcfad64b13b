"""Codex CLI's rollouts: JSON Lines of Responses items, among events that change what the model is sent."""

import contextlib
import re
from collections import defaultdict
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any

from agentstate.errors import FormatError, InvalidValue
from agentstate.formats import openai_responses
from agentstate.formats._fields import (
    Json,
    counts,
    each_of,
    field,
    inclusive_usage,
    moment,
    optional,
    own_object,
    refusal,
)
from agentstate.formats._keys import RESPONSES
from agentstate.importing.documents import Document, parse_documents
from agentstate.importing.found import Found, Reading, as_title, digest_of
from agentstate.importing.text import read_text
from agentstate.records.base import brief, now_utc
from agentstate.records.entries import Compaction, Message, Rewind, SessionEntry, Stub, Usage
from agentstate.records.meta import SessionMeta
from agentstate.records.parts import Text

_FOLDERS = ("sessions", "archived_sessions")
_NEVER_SENT = ("event_msg", "world_state", "token_usage_record", "inter_agent_communication_metadata")
_TOKENS = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")
_LEGACY_PROMPT_BYTES = 80_000  # What a compaction keeps of the latest prompts, unless it lists them.
_INJECTED = re.compile(
    r"\s*(# AGENTS\.md instructions|</?(user_instructions|\w+_context|user_shell_command|user_action|turn_aborted"
    r"|subagent_notification|recommended_plugins|hook_prompt|skill|image)\b[^>]*>)",
    re.IGNORECASE,
)
_FAILED = re.compile(
    r"(?:(?:Chunk ID|Wall time): .*\n)*(?:Exit code:|Process exited with code) -?[1-9]"
    r'|\{"output":.*"metadata":\{"exit_code":-?[1-9][^{}]*\}\}\Z'
)


def read(documents: list[Document], path: Path) -> Reading | None:
    """One session. The rollouts that it continues, and its name, are looked for around `path`."""
    lines = _lines(documents)
    match lines:
        case [Document({"type": "session_meta", "payload": dict(header)} as first), *_]:
            thread = _Thread(header, moment(header.get("timestamp")) or moment(first.get("timestamp")))
        case _:
            return None
    home = next((folder.parent for folder in path.absolute().parents if folder.name in _FOLDERS), None)
    folders = [home / name for name in _FOLDERS] if home else [path.parent]
    thread.replay(lines, folders, [path.name])
    if all(isinstance(entry, Message) and entry.role == "system" for entry in thread.entries):
        return Reading([], [*thread.skipped, "skipped, since this Codex CLI rollout holds no messages"])
    key = thread.id or None
    title = (home and _name(home, thread.id)) or as_title(thread.title or thread.inherited_title)
    meta = SessionMeta(thread.id, title or "Codex CLI session", thread.started, thread.entries[-1].timestamp)
    meta.metadata = {name: header[name] for name in ("cwd", "git", "agent_nickname") if header.get(name)}
    digest = digest_of([value for value, _ in documents])
    found = Found("codex", thread.entries, digest, meta, key=key, parent_key=_parent(header))
    return Reading([found], thread.skipped)


def _lines(documents: list[Document]) -> list[Document]:
    """The lines as `{type, payload}`, also those of releases that had no such wrapper."""
    match documents:
        case [Document([{"type": "session_meta"}, *_] as values, line)]:  # As `jq --slurp` saves it.
            return [Document(value, line) for value in values]
        case [Document({"session": {"id": _, "timestamp": _} as header, "items": list(values)}, line)]:
            items = [Document(value, line) for value in values]
        case [Document({"id": _, "timestamp": _, "instructions": _} as header, line), *items] if (
            header.keys() <= {"id", "timestamp", "instructions", "git", "cwd", "model"}
        ):
            pass
        case _:
            return documents
    return [Document({"type": "session_meta", "payload": header}, line)] + [
        Document(value if "payload" in value else {"type": "response_item", "payload": value}, line)
        for value, line in items
        if isinstance(value, dict) and "record_type" not in value
    ]


def _parent(header: Json) -> str | None:
    match header:
        case (
            {"parent_thread_id": str(id)}
            | {"source": {"subagent": {"thread_spawn": {"parent_thread_id": str(id)}}}}
            | {"forked_from_id": str(id)}
        ):
            return id
    return None


def _name(home: Path, id: str) -> str:
    """The name that the person last gave the thread."""
    with contextlib.suppress(InvalidValue):
        lines = [line for line in read_text(home / "session_index.jsonl").split("\n") if id and id in line]
        match parse_documents("".join(lines[-1:]))[0]:
            case [Document({"thread_name": str(name)})]:
                return name
    return ""


class _Thread:
    """A log, made by replaying a rollout's lines as Codex does when it resumes."""

    def __init__(self, header: Json, started: datetime | None) -> None:
        self.header, self.id = header, str(header.get("id") or "")
        self.started = self.at = started or now_utc()
        self.entries: list[SessionEntry] = []
        self.skipped: list[str] = []
        self.title = self.inherited_title = ""
        self._model: str | None = None
        self._is_inherited = False  # A fork starts with its parent's turns, whose tokens the parent has.
        self._total: object = None
        self._unbilled: Message | None = None
        self._early_usage: Usage | None = None
        self._counts_come_first = False
        match header:
            case {"base_instructions": {"text": str(text)}} if text:
                self.entries.append(Message.system(text, timestamp=self.at))
        self._start = len(self.entries)

    def replay(self, lines: list[Document], folders: list[Path], seen: list[str]) -> dict[int, int]:
        """Take in a rollout after those that it continues. Gives the log's length before each `ordinal`."""
        match lines[0].value["payload"]:
            case {"history_base": {"thread_id": str(id), "end_ordinal_exclusive": int(end)}}:
                self._replay_base(id, end, folders, seen)
        lengths = {}
        for value, line in lines:
            try:
                if not isinstance(value, dict):
                    raise refusal("the line", "an object", value)
                if isinstance(ordinal := value.get("ordinal"), int):
                    lengths[ordinal] = len(self.entries)
                    if isinstance(first := self.header.get("subagent_history_start_ordinal"), int):
                        self._is_inherited = ordinal < first
                self.at = moment(value.get("timestamp")) or self.at
                self._take(field(value, "type", "line", str), field(value, "payload", "line", dict))
            except FormatError as error:
                self.skipped.append(f"line {line}{f' of {seen[-1]}' if seen[1:] else ''}: {error}")
        return lengths

    def _replay_base(self, id: str, end: int, folders: list[Path], seen: list[str]) -> None:
        """A fork's or a reverted thread's file holds only what came after a point in another file."""
        files = (file for folder in folders for file in folder.rglob("rollout-*.jsonl"))
        file = next((file for file in files if file.stem.endswith(id) and file.name not in seen), None)
        try:
            lines = parse_documents(read_text(file))[0] if file else []
        except InvalidValue:
            lines = []
        match lines:
            case [Document({"type": "session_meta", "payload": {"id": owner}}), *_] if file:
                if owner != self.id:  # What the parent did after the fork is no branch of this thread.
                    lines = [each for each in lines if _ordinal(each.value) < end] or lines[:1]
                length = self.replay(lines, folders, [*seen, file.name]).get(end, len(self.entries))
                if length < len(self.entries):
                    self.entries.append(Rewind(length, timestamp=self.at))
                if owner == self.id:
                    self.started = min(self.started, moment(lines[0].value.get("timestamp")) or self.started)
            case _:
                self.skipped.append(f"its earlier turns are in the rollout {brief(id)}, which cannot be read")

    def _take(self, kind: str, payload: Json) -> None:
        match kind, payload:
            case "response_item", _:
                if message := self._message(payload):
                    self._add(message)
            case "inter_agent_communication", {"content": str(text)}:
                self._add(Message.user(text, timestamp=self.at))
            case "turn_context", _:
                self._model = optional(payload, "model", "payload", str) or self._model
            case "compacted", _:
                self._compact(payload)
            case "event_msg", {"type": "token_count", "info": {"last_token_usage": dict(last)} as info}:
                if info.get("total_token_usage", last) != self._total:  # Each count is repeated.
                    self._total = info.get("total_token_usage", last)
                    self._bill(inclusive_usage(*counts(last, "payload.info.last_token_usage", *_TOKENS)))
            case "event_msg", {"type": "thread_rolled_back"}:
                self._roll_back(*counts(payload, "payload", "num_turns"))
            case "event_msg", {"type": "task_started", "turn_id": str(turn)} if len(turn) == len(self.id):
                # Both ids are UUIDs of version 7, which sort by time.
                self._is_inherited = bool(self.header.get("forked_from_id")) and turn < self.id
            case _ if kind not in ("session_meta", *_NEVER_SENT):
                raise FormatError(f"a line of the unknown type {brief(kind)} was skipped")

    def _message(self, payload: Json) -> Message | None:
        """The message for an item, without the fields that Codex adds for itself."""
        item = {key: value for key, value in payload.items() if value is not None}
        match item:
            case {"type": "ghost_snapshot"}:
                return None
            case {"type": "agent_message"}:  # From another agent.
                item |= {"type": "message", "role": "user"}
            case {"role": "assistant", "content": [{"text": str(text)}]} if "id" not in item:
                item["content"] = text  # The API takes output blocks only under their item's id.
            case {"type": "compaction_summary"}:
                item["type"] = "compaction"
            case {"output": dict(output)} if item.get("type") != "computer_call_output":
                item["output"] = [output] if "type" in output else output.get("content")
        if RESPONSES.of("input", item.get("type")) is None:
            raise FormatError(f"an item of the unknown type {brief(item.get('type'))} was skipped")
        item = own_object(item, "payload")
        RESPONSES.prune(item, "input")
        if "role" in item and "content" not in item:
            raise FormatError("payload.content is missing")
        (message,) = openai_responses.decode([item])
        message.timestamp = self.at
        if message.role == "assistant":
            message.model, message.provider = self._model, str(self.header.get("model_provider") or "openai")
        for result in message.tool_results:
            result.is_error = result.is_error or bool(_FAILED.match(result.text))
        is_blank = all(isinstance(part, Text) and not part.text.strip() for part in message.parts)
        return None if is_blank else message

    def _add(self, message: Message) -> None:
        self.entries.append(message)
        if _is_prompt(message):
            self._unbilled, self._early_usage, self._counts_come_first = None, None, False
            words = _words(message).rpartition("## My request for Codex:")[2]  # After an editor's open files.
            self.inherited_title = self.inherited_title or words
            self.title = self.title or ("" if self._is_inherited else words)
        elif message.role == "assistant":
            message.usage, self._early_usage = self._early_usage, None
            self._unbilled = None if self._counts_come_first else message

    def _bill(self, usage: Usage) -> None:
        """Older releases write a response's tokens before its items, and newer ones after."""
        if self._is_inherited:
            return
        if self._unbilled:
            self._unbilled.usage, self._unbilled = usage, None
        else:
            self._early_usage, self._counts_come_first = usage, True

    def _live(self) -> list[tuple[int, Message]]:
        """The messages that no rewind has abandoned, newest first, without the base instructions."""
        live, position = [], len(self.entries) - 1
        while position >= self._start:
            if isinstance(entry := self.entries[position], Message):
                live.append((position, entry))
            position = entry.to - 1 if isinstance(entry, Rewind) else position - 1
        return live

    def _roll_back(self, turns: int) -> None:
        live = self._live()
        prompts = [index for index, (_, message) in enumerate(live) if _is_prompt(message)]
        if turns > 0 and prompts:
            cut = prompts[:turns][-1]
            while cut < prompts[-1] and _is_context(live[cut + 1][1]):  # What was injected for that turn.
                cut += 1
            self.entries.append(Rewind(live[cut][0], timestamp=self.at))

    def _compact(self, payload: Json) -> None:
        """What the new history repeats is kept where it is, so that the log has nothing twice."""
        summary, live = optional(payload, "message", "payload", str) or "", self._live()
        if payload.get("replacement_history") is None:
            history, size = list[Message](), 0
            for _, message in live:
                if _is_prompt(message) and size < _LEGACY_PROMPT_BYTES:
                    history.insert(0, message)
                    size += len(message.text.encode(errors="replace"))
            summary = summary or "(no summary available)"
        else:
            items = each_of(payload, "replacement_history", "payload")
            history = [*filter(None, (self._message(item) for item, _ in items))]
            told = [each for each in history if each.role == "user" and summary and summary in each.text]
            history = [each for each in history if not told or each is not told[-1]]
            summary = told[-1].text if told else ""
        originals: dict[object, list[tuple[int, Message]]] = defaultdict(list)
        for position, message in reversed(live):
            originals[_identity(message)].append((position, message))
        kept, stubs, new = [], [], []
        for message in reversed(history):
            if not (same := originals[_identity(message)]):
                new.append(message)
                continue
            position, original = same.pop()
            kept.append(position)
            if _is_prompt(message):  # It has lost its images, and may have been cut.
                pairs = enumerate(zip_longest(original.parts, message.parts[: len(original.parts)]))
                stubs += [Stub(position, at, now or Text("")) for at, (was, now) in pairs if was != now]
        removed = len(live) - len(kept)
        kept = [*sorted(kept), *range(len(self.entries), len(self.entries) + len(new))]
        self.entries += reversed(new)
        end = len(self.entries)
        self.entries.append(
            Compaction(summary, self._start, end, removed, kept=kept, stubs=stubs, timestamp=self.at)
        )
        self._unbilled, self._early_usage, self._counts_come_first = None, None, False


def _ordinal(line: Any) -> int:
    return line["ordinal"] if isinstance(line, dict) and isinstance(line.get("ordinal"), int) else 0


def _words(message: Message) -> str:
    """The text that a person typed."""
    return "".join(
        part.text for part in message.parts if isinstance(part, Text) and not _INJECTED.match(part.text)
    )


def _is_prompt(message: Message) -> bool:
    return message.role == "user" and not all(
        isinstance(part, Text) and _INJECTED.match(part.text) for part in message.parts
    )


def _is_context(message: Message) -> bool:
    return message.role in ("system", "user") and not _is_prompt(message)


def _identity(message: Message) -> object:
    """What a message has in common with its copy in a compaction."""
    if _is_prompt(message):
        return _words(message)[:1000]
    return message.role, message.text or repr(message.parts)
