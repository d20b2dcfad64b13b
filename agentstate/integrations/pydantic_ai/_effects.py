"""The intent and outcome of each tool call, as entries of the conversation's session."""

import uuid
from typing import Any

from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    ToolFailed,
    ToolFailedError,
    ToolRetryError,
)
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ToolReturn,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_core import to_jsonable_python

from agentstate import AgentStateError, Custom, LoadOptions, NotPaused, SequenceConflict, SessionStore
from agentstate.integrations.pydantic_ai import _log

Step = dict[str, Any]
_NAME = "agentstate.pydantic_ai.tool"


class ToolOutcomeUnknown(AgentStateError):
    """A call was started by another run, which is still at it or has died. It was not started again."""

    def __init__(self, conversation_id: str, tool_call_id: str, tool_name: str) -> None:
        super().__init__(
            f"{tool_name!r} ({tool_call_id!r}) in conversation {conversation_id!r} was started by another run and "
            "has no outcome. If that run has died, call settle() on the conversation store, then run again"
        )
        self.conversation_id = conversation_id
        self.tool_call_id = tool_call_id
        self.tool_name = tool_name


class Journal:
    """One writer's view of the steps. A call is known by its response and its id, since models reuse ids."""

    def __init__(self, store: SessionStore, conversation_id: str) -> None:
        self._store = store
        self._session = store.session(conversation_id)
        self._position = -1
        self.writer = uuid.uuid4().hex
        self.latest: dict[tuple[str, str], Step] = {}

    async def refresh(self) -> _log.Stored:
        """Read what is new. A write at the sequence that this returns has missed no step."""
        stored = await _log.read(self._store, self._session.id)
        options = LoadOptions(entry_types=[f"custom:{_NAME}"], after_position=self._position)
        for entry in await self._session.entries(options):
            if isinstance(entry, Custom):
                self.latest[entry.data["response"], entry.data["call"]] = entry.data
                self._position = entry.position or 0
        return stored

    async def write(self, call: Step, outcome: Step, sequence: int) -> bool:
        """Append a step, unless the session has changed."""
        step = {key: call[key] for key in ("response", "call", "tool")} | outcome | {"writer": self.writer}
        try:
            await self._session.append(Custom(_NAME, step), expected_sequence=sequence)
        except SequenceConflict:
            return False
        return True

    async def finish(self, call: Step, outcome: Step) -> None:
        """Append an outcome whatever the revision, since it is a fact, but bring no deleted session back."""
        while (stored := await _log.read(self._store, self._session.id)).record:
            if await self.write(call, outcome, stored.meta.sequence):
                return

    async def settle(self, call_id: str, result: object, *, retry: bool) -> None:
        """Give the latest call with this id an outcome."""
        outcome = {"status": "open"} if retry else returned(result)
        while True:
            stored = await self.refresh()
            steps = [step for step in self.latest.values() if step["call"] == call_id]
            if not steps or steps[-1]["status"] != "started":
                raise NotPaused(
                    f"conversation {self._session.id!r} has no call {call_id!r} of unknown outcome"
                )
            if await self.write(steps[-1], outcome, stored.meta.sequence):
                return


def returned(result: Any) -> Step:
    """The outcome for a return value. It is kept as a message, in which files survive JSON."""
    whole = result if isinstance(result, ToolReturn) else ToolReturn(result)
    parts: list[ModelRequestPart] = [ToolReturnPart("", whole.return_value, "-", metadata=whole.metadata)]
    if whole.content is not None:
        parts.append(UserPromptPart(whole.content))
    return {"status": "returned", "rich": whole is result, "value": _log.dump_messages(ModelRequest(parts))}


def raised(error: Exception) -> Step | None:
    """The outcome for one of the framework's signals. After any other error, the effect is unknown."""
    match error:
        case ApprovalRequired():
            return {"status": "open"}
        case CallDeferred():
            metadata = to_jsonable_python(error.metadata, bytes_mode="base64")
            return {"status": "deferred", "metadata": metadata, "kind": error.kind}
        case ModelRetry() | ToolRetryError():
            return {"status": "retried", "message": str(error)}
        case ToolFailed() | ToolFailedError():
            return {"status": "failed", "message": str(error)}
    return None


def replay(step: Step) -> Any:
    """Return or raise what the tool did."""
    match step["status"]:
        case "deferred":
            raise CallDeferred(step["metadata"], kind=step["kind"])
        case "retried":
            raise ModelRetry(step["message"])
        case "failed":
            raise ToolFailed(step["message"])
    parts: Any = ModelMessagesTypeAdapter.validate_python(step["value"])[0].parts
    if not step["rich"]:
        return parts[0].content
    return ToolReturn(
        parts[0].content, content=parts[1].content if parts[1:] else None, metadata=parts[0].metadata
    )
