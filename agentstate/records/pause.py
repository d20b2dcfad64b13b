"""Descriptions of a run that has stopped before its end."""

from datetime import datetime
from typing import Any, Literal, TypeAlias

import msgspec

from agentstate.records.base import Record, now_utc
from agentstate.records.entries import Message

RequestSource: TypeAlias = Literal["GuiText", "GuiVoice", "CliTui", "CliBasic", "Orchestrator", "Unknown"]
CallStatus: TypeAlias = Literal["not_started", "needs_approval", "approved", "expired", "running", "unknown"]


class ModelSnapshot(Record):
    """The model that a run was using."""

    provider: str
    model: str
    settings: dict[str, Any] | None = None


class ToolCallRecord(Record):
    """A call that has its result. `arguments` is JSON text. A skipped call was answered without being run."""

    id: str
    name: str
    arguments: str
    result: str
    outcome: Literal["success", "error", "skipped"] = "success"
    duration_ms: int = 0
    extra: dict[str, Any] | None = None


class PendingToolCall(Record):
    """A call that has no result yet. It waits for a person if its `status` is `needs_approval` or `unknown`.

    `idempotency_key` tells it from every other call, also from one with the same id.
    """

    tool_call_id: str
    tool_name: str
    arguments: dict[str, Any] = {}
    status: CallStatus = "not_started"
    session_id: str | None = None
    idempotency_key: str | None = None
    since: datetime | None = None
    expires_at: datetime | None = None

    @property
    def waits_for_person(self) -> bool:
        """Whether the run cannot go on until someone approves, rejects or settles this call."""
        return self.status in ("needs_approval", "unknown")


class PausedExecutionState(Record):
    """How far a run got.

    `history` is the conversation before `original_input`. `partial_content` and `partial_thinking` are what
    the model had streamed of a message that it did not finish. `iteration` counts its finished turns.
    """

    original_input: str
    system_prompt: str | None = None
    history: list[Message] = []
    partial_content: str = ""
    partial_thinking: str | None = None
    completed_tool_calls: list[ToolCallRecord] = []
    iteration: int = 0
    source: RequestSource = "Unknown"
    session_id: str | None = None
    workspace_dir: str | None = None
    model_snapshot: ModelSnapshot | None = None
    paused_at: datetime = msgspec.field(default_factory=now_utc)
    pending_tool_calls: list[PendingToolCall] = []
    extra: dict[str, Any] | None = None

    def has_content(self) -> bool:
        """Whether any text was streamed or any call finished. Thinking alone does not count."""
        return bool(self.partial_content or self.completed_tool_calls)


class InterruptState(Record, kw_only=True):
    """The calls that an interrupted loop had yet to answer, and the context that they were made in."""

    interrupted_at: datetime = msgspec.field(default_factory=now_utc)
    pending_tool_calls: list[PendingToolCall] = []
    context_snapshot: list[Message] = []
    system_prompt: str = ""
    model: ModelSnapshot | None = None
