"""Makes a paused run of a conversation whose program was waiting."""

import uuid
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime

from msgspec.structs import replace

from agentstate.formats._content import parse
from agentstate.records.base import now_utc
from agentstate.records.entries import Message, SessionEntry
from agentstate.records.parts import Part, ToolCall
from agentstate.records.pause import ModelSnapshot, ToolCallRecord
from agentstate.records.runs import RunMark, StreamChunk, ToolStep
from agentstate.runs.journal import Journal


def unanswered(entries: list[SessionEntry]) -> set[str]:
    """The ids of the calls since the user's last prompt that have no result."""
    waiting: list[str] = []
    for message in entries:
        if isinstance(message, Message):
            if _is_prompt(message):
                waiting.clear()
            waiting += [call.id for call in message.tool_calls]
            for result in message.tool_results:
                if result.call_id in waiting:
                    waiting.remove(result.call_id)
    return set(waiting)


def as_paused_run(
    entries: Iterable[SessionEntry],
    needs_approval: Collection[str] = (),
    unknown: Collection[str] = (),
    *,
    completed: Sequence[ToolCallRecord] = (),
    partial_text: str = "",
    partial_thinking: str = "",
    model: ModelSnapshot | None = None,
    workspace_dir: str | None = None,
    source: str = "Unknown",
    paused_at: datetime | None = None,
) -> list[SessionEntry]:
    """A whole log, in which all from the user's last prompt on is a run that `session.resume()` takes up.

    `needs_approval` and `unknown` hold ids of calls without a result. A call in neither counts as not
    started, so name as `unknown` each one that may have. `completed` are calls that no message holds yet.
    """
    given = list(entries)
    at = paused_at or (given[-1].timestamp if given else now_utc())
    start = next((index for index in reversed(range(len(given))) if _is_prompt(given[index])), 0)
    mark = RunMark("started", uuid.uuid4().hex, start, None, model, workspace_dir, source)
    mark.timestamp = given[start].timestamp if given else at
    log = [entry._moved(lambda position: position + (position >= start)) for entry in given]
    log.insert(start, mark)
    added = _completed(completed, len(log))
    journal = Journal(mark)
    for position, entry in enumerate([*log[start:], *added], start):
        journal.apply(replace(entry, position=position))
    for call in journal.open_calls:
        if call.call.id in unknown:
            added.append(call.step("started", key=call.key))
        elif call.call.id in needs_approval:
            added.append(call.step("requested", digest=call.digest))
    if partial_text or partial_thinking:
        added.append(StreamChunk(partial_text, partial_thinking))
    added.append(replace(mark, event="paused", reason="imported"))
    return [*log, *(replace(entry, timestamp=at) for entry in added)]


def _is_prompt(entry: SessionEntry) -> bool:
    return isinstance(entry, Message) and entry.role == "user" and not entry.tool_results


def _completed(records: Sequence[ToolCallRecord], position: int) -> list[SessionEntry]:
    """The message at `position` that makes these calls, and their results."""
    calls: list[Part] = []
    results: list[SessionEntry] = []
    for index, record in enumerate(records):
        if isinstance(arguments := parse(record.arguments), dict):
            calls.append(ToolCall(record.id, record.name, arguments))
        else:
            calls.append(ToolCall(record.id, record.name, invalid_arguments=record.arguments))
        skipped = record.outcome == "skipped"
        results += [
            ToolStep("skipped" if skipped else "finished", position, index, duration_ms=record.duration_ms),
            Message.tool(record.id, record.result, is_error=record.outcome != "success", name=record.name),
        ]
    return [Message("assistant", calls, stop_reason="tool_use"), *results] if calls else []
