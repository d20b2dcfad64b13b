"""A session store for the Claude Agent SDK."""

import functools
import hashlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any, cast
from urllib.parse import quote

from agentstate import (
    InvalidValue,
    LoadOptions,
    SequenceConflict,
    SessionEntry,
    SessionMeta,
    SessionStore,
    State,
)
from agentstate.errors import WrongType
from agentstate.formats import claude_code
from agentstate.formats._claude_chain import Chain
from agentstate.integrations import checked_store, requires
from agentstate.log.views import load_or_empty
from agentstate.records.base import brief
from agentstate.records.meta import MAX_ID_LENGTH

with requires("claude"):
    import claude_agent_sdk as sdk

__all__ = ["AgentStateTranscripts"]

_SUMMARY = "agentstate.claude.summary"
_PROJECT, _SESSION, _SUBPATH = (f"agentstate.claude.{name}" for name in ("project", "session", "subpath"))
_LATEST_SUMMARY = LoadOptions(entry_types=[f"state:{_SUMMARY}"], last_n_entries=1)
_REMEMBERED_TRANSCRIPTS = 256


class AgentStateTranscripts(sdk.SessionStore):
    """A store for `ClaudeAgentOptions(session_store=...)`. A key has `project_key`, `session_id` and maybe
    `subpath`.

    Args:
        store: Where to keep the transcripts. Each is a session.

    Raises:
        InvalidValue: `store` is not a `SessionStore`.
    """

    def __init__(self, store: SessionStore) -> None:
        self._store = checked_store(store)
        self._chains = functools.lru_cache(_REMEMBERED_TRANSCRIPTS)(_spare_chains)

    @staticmethod
    def session_id(key: sdk.SessionKey) -> str:
        """The id, in the store, of the session that holds the transcript with this `key`.

        Raises:
            InvalidValue: The key is malformed.
        """
        if not isinstance(key, Mapping):
            raise WrongType(f"a key must be a dict, not {brief(key)}")
        names = [key.get("project_key"), key.get("session_id")]
        if (subpath := key.get("subpath")) is not None:
            names.append(subpath)
        if not all(isinstance(name, str) for name in names):
            raise InvalidValue(
                f"a key's project_key, session_id and any subpath must be strings: {brief(key)}"
            )
        id = ":".join(["claude", *(quote(str(name), errors="surrogatepass") for name in names)])
        return id if len(id) <= MAX_ID_LENGTH else f"claude:{hashlib.sha256(id.encode()).hexdigest()}"

    async def append(self, key: sdk.SessionKey, entries: list[sdk.SessionStoreEntry]) -> None:
        """Store lines and the new summary as one batch.

        Args:
            key: Names the transcript.
            entries: The lines. One whose `uuid` is there already is left out.

        Raises:
            InvalidValue: The key is malformed, or a line cannot be stored.
        """
        id, decoded = self.session_id(key), claude_code.decode(entries)
        while decoded:
            meta, summaries = await load_or_empty(self._store, id, _LATEST_SUMMARY)
            chain = await self._chain(meta, is_subagent=key.get("subpath") is not None)
            if fresh := _unseen(chain, decoded):
                batch = chain.entries(fresh)
                for state in _new_summary(key, summaries, fresh) if key.get("subpath") is None else ():
                    batch.append(state)
                    chain.hear(state)
                try:
                    if meta.sequence:
                        meta = await self._store.append(id, batch, meta.sequence)
                    else:
                        meta = await self._store.save(id, self._new_meta(key), batch)
                except SequenceConflict:
                    continue
            self._chains(id, meta.generation, meta.created_at)[:] = [chain]
            return

    async def load(self, key: sdk.SessionKey) -> list[sdk.SessionStoreEntry] | None:
        """The lines as they were appended, or None for an unknown `key`.

        Raises:
            InvalidValue: The key is malformed.
        """
        meta, entries = await load_or_empty(self._store, self.session_id(key), LoadOptions())
        return cast(list[sdk.SessionStoreEntry], claude_code.encode(entries)) if meta.sequence else None

    async def list_sessions(self, project_key: str) -> list[sdk.SessionStoreListEntry]:
        """The main transcripts of the project `project_key`, newest first."""
        metas = await self._list({_PROJECT: project_key, _SUBPATH: None})
        return [{"session_id": meta.metadata[_SESSION], "mtime": _mtime(meta)} for meta in metas]

    async def list_session_summaries(self, project_key: str) -> list[sdk.SessionSummaryEntry]:
        """The SDK's summary of each main transcript of the project `project_key`, without reading its lines."""
        found: list[sdk.SessionSummaryEntry] = []
        for listed in await self._list({_PROJECT: project_key, _SUBPATH: None}):
            meta, summaries = await load_or_empty(self._store, listed.id, _LATEST_SUMMARY)
            found += [
                {"session_id": listed.metadata[_SESSION], "mtime": _mtime(meta), "data": summary.data}
                for summary in summaries
                if isinstance(summary, State)
            ]
        return found

    async def list_subkeys(self, key: sdk.SessionListSubkeysKey) -> list[str]:
        """The subpaths under the main transcript with this `key`.

        Raises:
            InvalidValue: The key is malformed.
        """
        self.session_id(cast(sdk.SessionKey, key))  # Refuses a malformed key.
        metas = await self._list({_PROJECT: key["project_key"], _SESSION: key["session_id"]})
        return sorted(meta.metadata[_SUBPATH] for meta in metas if meta.metadata[_SUBPATH] is not None)

    async def delete(self, key: sdk.SessionKey) -> None:
        """Remove the transcript with this `key` for good. A main one goes after its subpaths, so a kill leaves
        no orphans.

        Raises:
            InvalidValue: The key is malformed.
        """
        id = self.session_id(key)
        if key.get("subpath") is None:
            for subpath in await self.list_subkeys(key):
                await self._store.delete(self.session_id({**key, "subpath": subpath}))
        await self._store.delete(id)

    def _new_meta(self, key: sdk.SessionKey) -> SessionMeta:
        project, session, subpath = key["project_key"], key["session_id"], key.get("subpath")
        main = self.session_id({"project_key": project, "session_id": session})
        return SessionMeta(
            self.session_id(key),
            metadata={_PROJECT: project, _SESSION: session, _SUBPATH: subpath},
            parent_id=None if subpath is None else main,
        )

    async def _list(self, metadata: dict[str, Any]) -> list[SessionMeta]:
        # A fork made with agentstate has its parent's metadata, but is not that transcript.
        return [meta for meta in await self._store.list(metadata=metadata) if meta.parent_position is None]

    async def _chain(self, meta: SessionMeta, *, is_subagent: bool) -> Chain:
        """The log as of `meta`, for one caller. It reads only what was stored since this object last looked."""
        spare = self._chains(meta.id, meta.generation, meta.created_at)
        chain = (
            spare.pop() if spare and spare[0].count <= meta.entry_count else Chain(is_subagent=is_subagent)
        )
        if chain.count < meta.entry_count:
            options = LoadOptions(after_position=chain.count - 1, before_position=meta.entry_count)
            async for entry in self._store.session(meta.id).iterate(options):
                chain.hear(entry)
        return chain


def _spare_chains(id: str, generation: int, created_at: datetime) -> list[Chain]:
    """The arguments name one log for as long as it only grows, and so key the cache."""
    return []


def _unseen(chain: Chain, entries: list[SessionEntry]) -> list[SessionEntry]:
    fresh: dict[str | int, SessionEntry] = {}
    for index, entry in enumerate(entries):
        if (uuid := claude_code.line_id(entry)) not in chain.turns:
            fresh.setdefault(uuid or index, entry)
    return list(fresh.values())


def _new_summary(key: sdk.SessionKey, stored: list[SessionEntry], batch: list[SessionEntry]) -> list[State]:
    before: dict[str, Any] = next((entry.data for entry in stored if isinstance(entry, State)), {})
    lines = cast(list[sdk.SessionStoreEntry], claude_code.encode(batch))
    after = sdk.fold_session_summary(
        {"session_id": key["session_id"], "mtime": 0, "data": before}, key, lines
    )
    return [] if after["data"] == before else [State(after["data"], _SUMMARY)]


def _mtime(meta: SessionMeta) -> int:
    return int(meta.updated_at.timestamp() * 1000)
