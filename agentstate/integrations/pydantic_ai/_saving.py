"""Saves one run's messages as they come, each under the revision that the one before left."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.conversation_store import ConversationConflict, ConversationEntry, ConversationRecord
from pydantic_ai.messages import ModelMessage, ModelResponse

from agentstate.integrations.pydantic_ai import _log
from agentstate.integrations.pydantic_ai._conversations import AgentStateConversations


class RunSaver(AgentStateConversations):
    """To the framework's `save`, it shows the conversation as the run found it, and skips what is written since.

    So the framework decides what a finished run adds, also where a capability has trimmed the history, and its
    result carries the new revision.
    """

    def __init__(self, conversations: AgentStateConversations, id: str, scope: str | None) -> None:
        super().__init__(conversations.store)
        self._conversations = conversations
        self._found = self._record = ConversationRecord(conversation_id=id, head_id=None, scope=scope)
        self._written: list[ConversationEntry] = []
        self._waiting: list[ModelMessage] = []
        self._seen: set[object] = set()
        self.revision: str | None = None

    async def start(self, history: Sequence[ModelMessage]) -> None:
        """Refuse a history that does not end where the stored one does, new requests aside."""
        id, scope = self._found.conversation_id, self._found.scope
        if record := await self._conversations.read_record(id):
            if scope not in (None, record.scope):
                raise ConversationConflict(id)
            self._found = self._record = record
            self.revision = record.revision
            self._remember(id, record.head_id)
        head = [entry.message for entry in await self.read_history(self._found.head_id, limit=1)]
        rest = list(history)
        while rest and [_log.as_stored(rest[-1])] != head and not isinstance(rest[-1], ModelResponse):
            self._waiting.insert(0, rest.pop())
        if [_log.as_stored(message) for message in rest[-1:]] != head:
            advice = "Load it again, or save it first if it is new."
            raise ConversationConflict(
                id, message=f"The run's history is not that of conversation {id!r}. {advice}"
            )
        self._seen = {_identity(message) for message in history}

    async def flush(self, ctx: RunContext[Any]) -> None:
        """Save the messages that the run has added since the last time."""
        own = [
            each for each in ctx.messages if each.run_id == ctx.run_id and _identity(each) not in self._seen
        ]
        entries, head = [], self._record.head_id
        for message in [*self._waiting, *own]:
            entries.append(ConversationEntry(parent_id=head, message=_log.as_stored(message)))
            head = entries[-1].id
        if entries:
            new = ConversationRecord(conversation_id="", head_id=None)
            changes: dict[str, Any] = {
                "revision": new.revision,
                "updated_at": new.updated_at,
                "usage": ctx.usage,
            }
            await self._write(
                replace(self._record, head_id=head, deferred_tool_requests=None, **changes), entries
            )
            self._waiting = []
            self._seen.update(map(_identity, own))

    async def finish(self, result: AgentRunResult[Any]) -> None:
        """Save the result. `start` has checked its history, so the revision that it came with no longer matters."""
        given: Any = result.conversation.revision
        self._found = replace(self._found, revision=given)
        await self.save(result)

    async def read_record(self, conversation_id: str) -> ConversationRecord:
        return self._found

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        head = new_entries[0].parent_id if new_entries else record.head_id
        written = {entry.parent_id: entry for entry in self._written}
        entries = []
        for entry in new_entries:
            if head in written and written[head].message == _log.as_stored(entry.message):
                head = written[head].id
            else:
                entries.append(replace(entry, parent_id=head))
                head = entry.id
        await self._write(replace(record, head_id=head), entries)

    async def _write(self, record: ConversationRecord, entries: list[ConversationEntry]) -> None:
        await self._conversations.write_record(record, new_entries=entries, expected_revision=self.revision)
        self._record, self.revision = record, record.revision
        self._written += entries


def _identity(message: ModelMessage) -> object:
    """What stays the same when the framework copies a message or stamps a request again."""
    if isinstance(message, ModelResponse):
        return message.timestamp, tuple(call.tool_call_id for call in message.tool_calls)
    times = [
        (getattr(part, "timestamp", None), getattr(part, "tool_call_id", None)) for part in message.parts
    ]
    return frozenset(each for each in times if each[0]) or message.timestamp
