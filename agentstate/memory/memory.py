"""`Memory`: what the application and the model work with."""

import builtins
import heapq
import logging
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from agentstate import _tracing
from agentstate.context.agent_tool import AgentTool
from agentstate.log import checks
from agentstate.log.base import SessionLog
from agentstate.memory import vectors
from agentstate.memory.index import Held, Index, make_vectors
from agentstate.memory.items import Items, MemoryItem, Stored, deleting, writing
from agentstate.memory.vectors import Embed
from agentstate.records import json_text
from agentstate.records.base import now_utc
from agentstate.records.values import check_storable, copied, to_json_value
from agentstate.runs.run import current_session
from agentstate.runs.tools import ENCLOSING

T = TypeVar("T")

logger = logging.getLogger("agentstate")

_WORDS_SHARE = 0.3  # Of a score, where meaning counts too.
_SHOWN, _SHOWN_LENGTH = 10, 2000
_DESCRIPTION = (
    "Your memory of this user, which lasts from one conversation to the next. Remember a lasting fact or preference "
    "under a short key, which replaces what that key held. Recall by a query, or without one for the latest. "
    "Forget a key when it is wrong or the user asks."
)


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    action: Literal["remember", "recall", "forget"]
    key: Annotated[str, Meta(max_length=200, description="To remember or forget: a short name.")] = ""
    value: Annotated[str, Meta(max_length=20_000, description="To remember: the fact, in a sentence.")] = ""
    query: Annotated[str, Meta(max_length=1000, description="To recall: what to look for.")] = ""


class Memory:
    """One owner's items, by key. Get it from `SessionStore.memory`. Any call may raise the store's errors.

    Attributes:
        owner: Whose they are.
    """

    def __init__(self, log: SessionLog, owner: str, embed: Embed | None = None) -> None:
        checks.session_id(owner, "owner")
        checks.callbacks(embed=embed)
        self.owner = owner
        self._items, self._embed = Items(log, owner), embed

    def __repr__(self) -> str:
        return f"Memory({self.owner!r}, in {self._items.log!r})"

    async def put(
        self,
        key: str,
        value: Any,
        *,
        ttl: float | None = None,
        expected_version: int | None = None,
        session_id: str | None = None,
    ) -> MemoryItem:
        """Store a value durably in place of the key's last one, and return the item.

        Args:
            key: Any string of 1 to 512 characters.
            value: A JSON value, msgspec struct or dataclass.
            ttl: Seconds after which it is forgotten.
            expected_version: Write only if the item has this `version`; 0 expects none.
            session_id: Where it comes from. By default, the session whose run or tool is calling.

        Raises:
            SequenceConflict: `expected_version` is stale.
            InvalidValue: The key holds a secret that the store's redactor would take out.
        """
        return await self._traced("upsert", self._put(key, value, ttl, expected_version, session_id, None))

    def _traced(self, verb: str, work: Awaitable[T], query: str | None = None) -> Awaitable[T]:
        if not _tracing.is_on():
            return work
        name = f"{verb}_memory"
        about = {"gen_ai.operation.name": name, _tracing.SESSION: current_session()}
        about["agentstate.search.query"] = query if _tracing.wants_content() else None
        return _tracing.traced(
            _tracing.quietly(work),
            name,
            about,
            lambda found: {"agentstate.search.hits": len(found)} if isinstance(found, list) else {},
            metric="agentstate.memory.duration",
        )

    async def _put(
        self,
        key: str,
        value: Any,
        ttl: float | None,
        version: int | None,
        session_id: str | None,
        once: str | None,
    ) -> MemoryItem:
        expected = _expected(key, version)
        checks.of_type(session_id, str, "session_id")
        check_storable(value := to_json_value(value), "value")
        session_id = current_session() if session_id is None else session_id
        state = writing(key, copied(value), session_id=session_id, expires_at=checks.deadline(ttl, "ttl"))
        await self._items.write([state], expected, once)
        if redactor := (await self._items.log.capabilities()).redactor:
            state = redactor._apply(state)
        stored = Stored.of(state)
        assert stored
        if self._embed:
            await make_vectors(self._items, self._embed, [key])
        return stored.as_item(state)

    async def get(self, key: str) -> MemoryItem | None:
        """The item under `key`, or None. The cost does not depend on the number of items."""
        checks.session_id(key, "key")
        _, state, stored = await self._items.get(key)
        return stored.as_item(state) if stored and state else None

    async def delete(self, key: str, *, expected_version: int | None = None) -> bool:
        """Forget `key`, and say whether it held anything.

        Args:
            key: The item's key.
            expected_version: Delete only if the item has this `version`.

        Raises:
            SequenceConflict: `expected_version` is stale.
        """
        return await self._traced("delete", self._delete(key, expected_version))

    async def _delete(self, key: str, expected_version: int | None) -> bool:
        expected = _expected(key, expected_version)
        if (item := await self.get(key)) or expected_version:
            await self._items.write([deleting(key)], expected)
        return item is not None

    async def list(self, *, prefix: str = "", limit: int | None = None) -> builtins.list[MemoryItem]:
        """The items, last written first.

        Args:
            prefix: Only those whose keys start with this.
            limit: At most so many.
        """
        checks.number(limit, "limit")
        is_wanted = _starting(prefix)
        held = [*filter(is_wanted, reversed((await Index.of(self._items)).held(now_utc())))]
        return [each.as_item() for each in held[:limit]]

    async def search(self, query: str, limit: int = 5, *, prefix: str = "") -> builtins.list[MemoryItem]:
        """The items that best match, by the words of their keys and values, and with `embed` by meaning too.

        If the embedder fails, that is logged, and words alone count.

        Args:
            query: What a person or a model typed. No text is a syntax error.
            limit: At most so many.
            prefix: Only those whose keys start with this.
        """
        return await self._traced("search", self._search(query, limit, prefix), query)

    async def _search(self, query: str, limit: int, prefix: str) -> builtins.list[MemoryItem]:
        checks.number(limit, "limit")
        is_wanted = _starting(prefix)
        index = await Index.of(self._items)
        scored = await index.by_words(query, is_wanted)
        if self._embed and query.strip() and (held := [*filter(is_wanted, index.held(now_utc()))]):
            try:
                cosines = await index.by_meaning(self._items, self._embed, query, held)
            except Exception as error:
                logger.warning(
                    "Memories are searched by words alone, as embed failed: %s", type(error).__name__
                )
            else:
                best = max((score for score, _ in scored), default=1)
                by_words = {each.state.key: _WORDS_SHARE * score / best for score, each in scored}
                scored = [
                    ((1 - _WORDS_SHARE) * (cosine or 0) + by_words.get(each.state.key, 0), each)
                    for each, cosine in zip(held, cosines, strict=True)
                ]
        found = heapq.nlargest(
            len(scored) if limit is None else limit, scored, lambda hit: (hit[0], hit[1].state.position)
        )
        return [each.as_item(score) for score, each in found]

    def tool(self) -> AgentTool:
        """A tool with which a model remembers, recalls and forgets, for this owner alone.

        A call that is run again after a crash changes nothing twice, so `if_unknown="retry"` is safe.
        """
        return AgentTool("memory", _DESCRIPTION, _Arguments, self._use)

    async def _use(self, asked: _Arguments) -> str:
        if asked.action == "recall":
            items = await (
                self.search(asked.query, _SHOWN) if asked.query.strip() else self.list(limit=_SHOWN)
            )
            return (
                "\n".join(map(_line, items))
                or "Nothing that you remember matches. Recall without a query to see the latest."
            )
        if not asked.key or (asked.action == "remember" and not asked.value):
            return (
                f"Wrong arguments: {asked.action} needs a key{' and a value' * (asked.action == 'remember')}."
            )
        once = attempts[-1].call.key if (attempts := ENCLOSING.get()) else None
        once = once and f"{once} {vectors.digest(repr(asked))}"
        if asked.action == "remember":
            await self._traced("upsert", self._put(asked.key, asked.value, None, None, None, once))
            return f"Remembered under {asked.key!r}."
        await self._traced("delete", self._items.write([deleting(asked.key)], None, once))
        return f"Nothing is remembered under {asked.key!r} any more."


def _expected(key: str, version: int | None) -> dict[str, int] | None:
    checks.session_id(key, "key")
    checks.number(version, "expected_version")
    return None if version is None else {key: version}


def _starting(prefix: str) -> Callable[[Held], bool]:
    checks.text(prefix, "prefix")
    now = now_utc()
    return lambda each: each.state.key.startswith(prefix) and not each.stored.has_expired(now)


def _line(item: MemoryItem) -> str:
    """One line, so that a value cannot pass for another item."""
    value = item.value if isinstance(item.value, str) else json_text.dumps(item.value).decode()
    return json_text.well_formed(
        " ".join(f"{item.key} ({item.updated_at:%Y-%m-%d}): {value[:_SHOWN_LENGTH]}".split())
    )
