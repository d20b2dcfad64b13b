"""ADK's memory service, and the URI scheme by which its command line finds both services."""

import functools
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from urllib.parse import quote

from google.adk.events import Event
from google.adk.memory.base_memory_service import BaseMemoryService, SearchMemoryResponse
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session
from google.genai import types

from agentstate.builtin_stores import connect
from agentstate.integrations import checked_store
from agentstate.integrations.adk._sessions import AgentStateSessionService
from agentstate.memory.items import Items, writing
from agentstate.memory.vectors import Embed
from agentstate.stores import SessionStore

_RESULTS = 10


class AgentStateMemoryService(BaseMemoryService):
    """ADK's memory service. What was said in an event becomes an item of `store.memory(user_id)`.

    Args:
        store: Where the memories are.
        embed: As for `SessionStore.memory`, to search by meaning too.
    """

    def __init__(self, store: SessionStore, embed: Embed | None = None) -> None:
        self._store, self._embed = checked_store(store), embed

    async def add_session_to_memory(self, session: Session) -> None:
        """Remember the events of a `session`. Twice adds nothing."""
        await self.add_events_to_memory(
            app_name=session.app_name, user_id=session.user_id, events=session.events, session_id=session.id
        )

    async def add_events_to_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        events: Sequence[Event],
        session_id: str | None = None,
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        """Remember some `events` of `user_id` in `app_name`, with their `session_id` and `custom_metadata`."""
        known = {item.key for item in await self._store.memory(user_id).list(prefix=_prefix(app_name))}
        entries = []
        for event in events:
            parts = (event.content.parts or ()) if event.content else ()
            text = "\n".join(part.text for part in parts if part.text and not part.thought)
            if text.strip() and (key := _prefix(app_name) + event.id) not in known:
                said = datetime.fromtimestamp(event.timestamp, UTC).isoformat()
                value = {
                    "text": text,
                    "author": event.author,
                    "time": said,
                    "metadata": {**(custom_metadata or {})},
                }
                entries.append(writing(key, value, session_id=session_id, texts=[text]))
        if entries:
            await Items(self._store, user_id).write(entries)

    async def search_memory(self, *, app_name: str, user_id: str, query: str) -> SearchMemoryResponse:
        """The ten memories of `user_id` in `app_name` that best match a `query`."""
        prefix = _prefix(app_name)
        items = await self._store.memory(user_id, self._embed).search(query, _RESULTS, prefix=prefix)
        found = [
            MemoryEntry(
                id=item.key.removeprefix(prefix),
                author=item.value["author"],
                timestamp=item.value["time"],
                custom_metadata=item.value["metadata"],
                content=types.Content(
                    role="user" if item.value["author"] == "user" else "model",
                    parts=[types.Part(text=item.value["text"])],
                ),
            )
            for item in items
        ]
        return SearchMemoryResponse(memories=found)


def _prefix(app_name: str) -> str:
    return f"adk:memory/{quote(app_name, safe='')}/"


def register_services(**options: object) -> None:
    """Have ADK's command line take `agentstate:LOCATION` as a session or memory service's URI.

    Args:
        options: For `connect`, such as `encryption_key`.
    """
    from google.adk.cli.service_registry import get_service_registry

    @functools.cache
    def store(uri: str) -> SessionStore:
        return connect(uri.partition(":")[2].removeprefix("//"), **options)

    registry = get_service_registry()
    registry.register_session_service("agentstate", lambda uri, **_: AgentStateSessionService(store(uri)))
    registry.register_memory_service("agentstate", lambda uri, **_: AgentStateMemoryService(store(uri)))
