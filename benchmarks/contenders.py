"""The stores that are compared, behind one small interface. All of them sync each write to disk."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import agentstate

PEER = "SQLiteSession"
_SYNCHRONOUS_FULL = 2


class Skipped(Exception):
    """A contender cannot take part here. The message says why."""


class Contender(ABC):
    """An open store. Messages are in the store's own type, so that no conversion is timed."""

    @abstractmethod
    def message(self, text: str) -> Any:
        """A user's message."""

    @abstractmethod
    def text(self, message: Any) -> str:
        """The text of a loaded message."""

    @abstractmethod
    async def append(self, session_id: str, messages: Sequence[Any]) -> None:
        """One durable write."""

    @abstractmethod
    async def load(self, session_id: str, last: int | None = None) -> Sequence[Any]:
        """A session's messages, or the last of them."""

    @abstractmethod
    async def close(self) -> None:
        """Let go of the files."""


class AgentState(Contender):
    """agentstate with its default settings."""

    def __init__(self, location: str | Path, **options: Any) -> None:
        self._store = agentstate.connect(location, **options)

    def message(self, text: str) -> agentstate.Message:
        return agentstate.Message.user(text)

    def text(self, message: agentstate.Message) -> str:
        return message.text

    async def append(self, session_id: str, messages: Sequence[Any]) -> None:
        await self._store.session(session_id).append(*messages)

    async def load(self, session_id: str, last: int | None = None) -> Sequence[Any]:
        return await self._store.session(session_id).messages(last)

    async def close(self) -> None:
        await self._store.close()


class OpenAIAgents(Contender):
    """The OpenAI Agents SDK's `SQLiteSession` on a file, with its default settings."""

    def __init__(self, folder: Path) -> None:
        try:
            from agents import SQLiteSession
        except ImportError as error:
            raise Skipped("openai-agents is not installed; it is in the `bench` extra") from error
        self._open = partial(SQLiteSession, db_path=folder / "peer.db")
        self._sessions: dict[str, SQLiteSession] = {}
        self._check_durability()

    def _check_durability(self) -> None:
        # The SDK leaves this setting to the SQLite build, and some builds do not sync each WAL commit.
        probe = self._open("probe")
        try:
            (level,) = probe._get_connection().execute("PRAGMA synchronous").fetchone()
        finally:
            probe.close()
        if level < _SYNCHRONOUS_FULL:
            raise Skipped(f"its PRAGMA synchronous is {level} here, so it does not sync each commit")

    def _session(self, session_id: str) -> Any:
        if session_id not in self._sessions:
            self._sessions[session_id] = self._open(session_id)
        return self._sessions[session_id]

    def message(self, text: str) -> dict[str, str]:
        return {"role": "user", "content": text}

    def text(self, message: dict[str, str]) -> str:
        return message["content"]

    async def append(self, session_id: str, messages: Sequence[Any]) -> None:
        await self._session(session_id).add_items(messages)

    async def load(self, session_id: str, last: int | None = None) -> Sequence[Any]:
        items: list[Any] = await self._session(session_id).get_items(last)
        return items

    async def close(self) -> None:
        for session in self._sessions.values():
            session.close()


CONTENDERS: dict[str, Callable[[Path], Contender]] = {
    PEER: OpenAIAgents,
    "JSONL": lambda folder: AgentState(folder / "sessions"),
    "SQLite": lambda folder: AgentState(folder / "agents.db"),
}
