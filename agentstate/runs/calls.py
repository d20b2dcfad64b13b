"""What the journal knows about one tool call."""

import json
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from agentstate.backends.base import key_digest
from agentstate.context.turns import TWIN
from agentstate.records import json_text
from agentstate.records.base import now_utc
from agentstate.records.entries import Message, SessionEntry
from agentstate.records.parts import Part, ToolCall, ToolResult
from agentstate.records.pause import CallStatus, PendingToolCall, ToolCallRecord
from agentstate.records.runs import ToolEvent, ToolStep


def digest(name: str, arguments: dict[str, Any]) -> str:
    """Stands for a call's name and arguments, whatever the order of the keys."""
    return key_digest(json.dumps([name, arguments], sort_keys=True, default=repr)).hex()


@dataclass(eq=False)
class Call:
    """A call, known by where it stands in the log. `twin` counts the earlier calls of its turn with its id."""

    call: ToolCall
    message: int
    index: int
    twin: int
    key: str
    since: datetime
    request: ToolStep | None = None
    approval: ToolStep | None = None
    starts: int = 0
    may_retry: bool = False
    ending: ToolStep | None = None
    result: ToolResult | None = None
    _might_retry: bool = False  # What `may_retry` was before the latest start.

    @property
    def started(self) -> bool:
        """Whether the tool may have run."""
        return self.starts > 0

    @cached_property
    def digest(self) -> str:
        """What an approval must name to count."""
        return digest(self.call.name, self.call.arguments)

    def apply(self, step: ToolStep) -> None:
        """Take in one more step."""
        self.since, self.key = step.timestamp, step.key or self.key
        match step.event:
            case "requested":
                self.request, self.approval = step, None
            case "approved":
                self.approval = step
            case "started":
                self.starts, self._might_retry, self.may_retry = self.starts + 1, self.may_retry, False
            case "retry" if step.key:
                self.starts, self.may_retry = self.starts - 1, self._might_retry
            case "retry":
                self.may_retry = True
            case "finished" | "skipped":
                self.ending = step

    def status(self) -> CallStatus:
        """Where a call without a result stands, if nobody is running it."""
        if self.started:
            return "approved" if self.may_retry else "unknown"
        if self.request is None:
            return "not_started"
        if self.approval and self.approval.digest == self.digest and not _has_expired(self.approval):
            return "approved"
        return "expired" if _has_expired(self.request) else "needs_approval"

    def step(self, event: ToolEvent, **fields: Any) -> ToolStep:
        """A step of this call."""
        return ToolStep(event, self.message, self.index, **fields)

    def withdrawal(self) -> ToolStep:
        """The step that takes back the latest start, from a holder that knows that the tool was not called."""
        return self.step("retry", key=self.key)

    def answer(
        self, event: ToolEvent, content: str | list[Part], *, is_error: bool, **fields: Any
    ) -> list[SessionEntry]:
        """The entries that end this call. They go in one batch."""
        result = ToolResult(self.call.id, content, is_error, extra={TWIN: self.twin} if self.twin else None)
        return [self.step(event, **fields), Message("tool", [result])]

    def as_pending(self, session_id: str, *, live: bool) -> PendingToolCall:
        """The public description of a call without a result. In a `live` run, a started call is under way."""
        status = self.status()
        deadline = self.approval if status == "approved" else self.request
        return PendingToolCall(
            self.call.id,
            self.call.name,
            deepcopy(self.call.arguments),
            "running" if live and status == "unknown" else status,
            session_id,
            self.key,
            self.since,
            deadline.expires_at if deadline and not self.started else None,
        )

    def as_record(self, result: ToolResult) -> ToolCallRecord:
        """The public description of a call with its result."""
        skipped = self.ending and self.ending.event == "skipped"
        return ToolCallRecord(
            self.call.id,
            self.call.name,
            self.call.invalid_arguments or json_text.dumps(self.call.arguments).decode(),
            result.text,
            "skipped" if skipped else "error" if result.is_error else "success",
            self.ending.duration_ms if self.ending else 0,
        )


def _has_expired(step: ToolStep) -> bool:
    return step.expires_at is not None and step.expires_at <= now_utc()
