"""SWE-agent's trajectories and demonstrations, whose `history` is Chat messages with keys of its own."""

import contextlib
import math
import re
from typing import Any

from agentstate.errors import FormatError
from agentstate.formats import openai_chat
from agentstate.formats._content import parse, without_none
from agentstate.formats._fields import Json, counts, each_of, optional
from agentstate.importing.documents import Document
from agentstate.importing.found import Found, Reading, as_title, digest_of
from agentstate.records.entries import Custom, Message, SessionEntry, Usage
from agentstate.records.meta import SessionMeta

_FORMAT = "swe_agent"
_MARKS = {"message_type", "tool_call_ids", "is_demo"}
_TASK = re.compile(r"^(?:ISSUE:|<pr_description>)\s*(\S.*)", re.MULTILINE)  # In the stock templates.


def read(documents: list[Document]) -> Reading | None:
    """A session for each run, and for each attempt of a run that was retried."""
    values = [each for value, _ in documents for each in (value if isinstance(value, list) else [value])]
    runs = [run for value in values for run in _attempts(value)]
    if not runs or not all(map(_is_run, runs)):
        return None
    reading = Reading([], [])
    for number, run in enumerate(runs, 1):
        skipped: list[str] = []
        if messages := _messages(run, skipped):
            reading.sessions.append(_found(run, messages))
        else:
            skipped.append("skipped, since this SWE-agent trajectory holds no messages")
        reading.skipped.extend(f"run {number}: {note}" if runs[1:] else note for note in skipped)
    return reading


def _attempts(value: Any) -> list[Any]:
    match value:
        case {"attempts": [_, *_] as attempts}:  # The rest of it repeats the best one.
            return [*attempts]
    return [value]


def _is_run(value: Any) -> bool:
    match value:
        case {"history": list(history)} if all(isinstance(each, dict) and "role" in each for each in history):
            return "trajectory" in value or any(
                (each.keys() & _MARKS and "agent" in each) or each.keys() >= {"thought", "action"}
                for each in history
            )
    return False


def _messages(run: Json, skipped: list[str]) -> list[Message]:
    messages = []
    for item, path in each_of(run, "history", "run"):
        try:
            sent = without_none(**{key: item.get(key) for key in ("role", "content", "tool_call_id")})
            sent |= {key: item[key] for key in ("tool_calls", "thinking_blocks") if item.get(key)}
            if ids := optional(item, "tool_call_ids", path, list):
                sent["tool_call_id"] = ids[0]
            (message,) = openai_chat.decode([sent])
        except FormatError as error:
            skipped.append(str(error).replace("data[0]", path, 1))
            continue
        if item.get("is_demo"):
            message.metadata = {"is_demo": True}
        if message.parts:
            messages.append(message)
        else:
            skipped.append(f"{path} is empty, and was skipped")
    return messages


def _found(run: Json, messages: list[Message]) -> Found:
    own = [message for message in messages if not message.metadata]
    replies = [message for message in own if message.role == "assistant"]
    config = run.get("replay_config")  # It is not kept, since it may hold an API key.
    match parse(config) if isinstance(config, str) else config:
        case {"agent": {"model": {"name": str(model)}}}:
            for reply in replies:
                reply.model = model
    match run:
        case {"info": {"model_stats": dict(stats)}} if replies:  # Only the run's totals are recorded.
            with contextlib.suppress(FormatError):
                if any(tokens := counts(stats, "model_stats", "tokens_sent", "tokens_received")):
                    replies[-1].usage = Usage(*tokens)
            with contextlib.suppress(ValueError):
                if 0 < (cost := float(str(stats.get("instance_cost")))) < math.inf:
                    replies[-1].cost = cost
    match run:  # The totals of a run that goes on replace the earlier ones. No two runs take the same time.
        case {"trajectory": [{"execution_time": float(seconds)} as first, *_]} if seconds and replies:
            replies[-1].extra = (replies[-1].extra or {}) | {"import": {"response": digest_of(first)}}
    entries: list[SessionEntry] = [*messages]
    if info := run.get("info"):
        entries.append(Custom(_FORMAT, info))
    prompt = next((message.text for message in own if message.role == "user"), "")
    title = as_title(task[1] if (task := _TASK.search(prompt)) else prompt)
    return Found(_FORMAT, entries, digest_of(run), SessionMeta("", title))
