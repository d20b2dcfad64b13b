"""LangGraph's long-term store. An item lies in the memory of the owner that its namespace names."""

import contextlib
import heapq
import logging
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    ensure_embeddings,
    get_text_at_path,
    validate_op_namespace,
)
from msgspec.structs import replace

from agentstate import InvalidValue, SequenceConflict, SessionStore
from agentstate._io import portal
from agentstate.integrations import checked_store
from agentstate.log import checks, views
from agentstate.memory import vectors
from agentstate.memory.index import Held, Index, make_vectors
from agentstate.memory.items import Items, deleting, writing
from agentstate.memory.vectors import PROBE, Embed
from agentstate.records.base import brief, now_utc
from agentstate.records.entries import State
from agentstate.records.meta import MAX_ID_LENGTH
from agentstate.records.values import check_storable, copied

logger = logging.getLogger("agentstate")

_NOT_OWNERS = {"memories", "users"}
_NOBODY = "langgraph.shared"  # No label has a period, so this is no person's.
# An item's name is "langgraph:label.label..key". One that is too long for a key is stored beside the value.
_NAMED, _DIGESTED = "langgraph:", "langgraph#"
_WORTH_RENEWING = 0.01  # The share of its life that an item must gain for a read to cost a write.
_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


class _Embedder(NamedTuple):
    documents: Embed
    query: Embed


class _Scope(NamedTuple):
    """One owner's items under a prefix."""

    items: Items
    memory: Index
    held: list[Held]


class AgentStateStore(BaseStore):
    """LangGraph's `BaseStore` on any store, for sync and async graphs. A write is durable when it returns.

    Args:
        store: Where the items are kept, each in the memory of its owner.
        owner: The position of the label that names a namespace's owner, from 0. By default, it is the first
            label other than "memories" and "users". Items are found only with the setting that wrote them.
        index: LangGraph's `embed` and `fields`, for search by meaning. Without it, a query ranks by words.
        ttl: LangGraph's `default_ttl`, in minutes, and `refresh_on_read`.

    Raises:
        InvalidValue: An argument is of the wrong kind.

    Attributes:
        store: The store.
    """

    supports_ttl = True

    def __init__(
        self,
        store: SessionStore,
        *,
        owner: int | None = None,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
    ) -> None:
        checks.number(owner, "owner")
        checks.of_type(index, dict, "index")
        checks.of_type(ttl, dict, "ttl")
        if index and not index.get("embed"):
            raise InvalidValue("index needs an 'embed'")
        self.store, self.ttl_config, self._position = checked_store(store), ttl, owner
        self._fields = (index.get("fields") or ["$"]) if index else None
        self._blocking = self._async = None
        if index:
            model = ensure_embeddings(index["embed"])

            async def query(texts: list[str]) -> list[list[float]]:
                return [await model.aembed_query(text) for text in texts]

            self._async = _Embedder(model.aembed_documents, query)
            self._blocking = _Embedder(model.embed_documents, lambda texts: map(model.embed_query, texts))

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """`abatch`, for code that is not async.

        Args:
            ops: The gets, puts, searches and listings.
        """
        return portal.call(partial(self._batch, [*ops], self._blocking))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """The result of each operation. Reads come first, and then each owner's writes are one atomic batch.

        Args:
            ops: The gets, puts, searches and listings.

        Raises:
            InvalidValue: A value is not JSON, or a filter, limit or TTL is wrong. No put is stored.
        """
        return await self._batch([*ops], self._async)

    async def _batch(self, ops: list[Op], embedder: _Embedder | None) -> list[Result]:
        results: list[Result] = []
        writes: dict[str, dict[str, State]] = defaultdict(dict)
        for op in ops:
            validate_op_namespace(op)
            if isinstance(op, GetOp):
                results.append(await self._get(op))
            elif isinstance(op, SearchOp):
                results.append(await self._search(op, embedder))
            elif isinstance(op, ListNamespacesOp):
                results.append(await self._namespaces(op))
            elif isinstance(op, PutOp):
                state = self._entry(op)
                writes[self._owner(op.namespace) or _NOBODY][state.key] = state
                results.append(None)
            else:
                raise InvalidValue(f"{brief(op)} is not an operation of a LangGraph store")
        for owner, states in writes.items():
            await _write(Items(self.store, owner), states, embedder)
        return results

    def _owner(self, labels: Sequence[str]) -> str | None:
        """Who owns every namespace that starts with these labels, if they say."""
        if self._position is None:
            label = next((each for each in labels if each not in _NOT_OWNERS), None)
        else:
            label = labels[self._position] if self._position < len(labels) else None
        return vectors.digest(label) if label and len(label) > MAX_ID_LENGTH else label

    def _entry(self, op: PutOp) -> State:
        name = _name(op.namespace, op.key)
        key = _key(name)
        if op.value is None:
            return deleting(key)
        checks.of_type(op.value, Mapping, "value")
        check_storable(value := dict(op.value), "value")
        value = copied(value)
        fields = self._fields if op.index is None else op.index or []
        texts = (
            None if fields is None else [text for path in fields for text in get_text_at_path(value, path)]
        )
        if op.ttl is not None and not (isinstance(op.ttl, int | float) and op.ttl >= 0):
            raise InvalidValue(f"ttl must be a number of minutes, not {brief(op.ttl)}")
        ttl = None if op.ttl is None else op.ttl * 60
        data = value if key == name else {"name": name, "value": value}
        return writing(key, data, texts=texts, ttl=ttl, expires_at=checks.deadline(ttl, "ttl"))

    async def _get(self, op: GetOp) -> Item | None:
        items = Items(self.store, self._owner(op.namespace) or _NOBODY)
        _, state, stored = await items.get(_key(_name(op.namespace, op.key)))
        if not (state and stored):
            return None
        if op.refresh_ttl:
            await _renew(items, Held(state, stored))
        return Item(**_fields(Held(state, stored)))

    async def _scopes(self, prefix: Sequence[str]) -> list[_Scope]:
        """A prefix that names an owner reads that owner's memory and no other."""
        if owner := self._owner(prefix):
            owners = [owner]
        else:
            owners = [meta.owner for meta in await views.list_memories(self.store) if meta.owner]
        start = _NAMED + "".join(f"{label}." for label in prefix)
        scopes = []
        for owner in owners:
            index = await Index.of(items := Items(self.store, owner))
            held = [each for each in index.held(now_utc()) if _name_of(each).startswith(start)]
            scopes.append(_Scope(items, index, held))
        return scopes

    async def _search(self, op: SearchOp, embedder: _Embedder | None) -> list[SearchItem]:
        end = _end(op)
        scopes = await self._scopes(op.namespace_prefix)
        if op.filter:
            tests = [(field, _test(wanted)) for field, wanted in op.filter.items()]
            for scope in scopes:
                scope.held[:] = [
                    each for each in scope.held if all(test(_value(each).get(field)) for field, test in tests)
                ]
        scores = await _scores(scopes, op.query, embedder) if op.query else {}

        def rank(found: tuple[Items, Held]) -> tuple[object, ...]:
            state = found[1].state
            return state.key in scores, scores.get(state.key), state.timestamp, state.key

        found = [(scope.items, each) for scope in scopes for each in reversed(scope.held)]
        page = (await views.off_loop(len(found) // 10, lambda: heapq.nlargest(end, found, rank)))[op.offset :]
        if op.refresh_ttl:
            for items, each in page:
                await _renew(items, each)
        return [SearchItem(**_fields(each), score=scores.get(each.state.key)) for _, each in page]

    async def _namespaces(self, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        end, conditions = _end(op), op.match_conditions or ()
        prefix = next((each.path for each in conditions if each.match_type == "prefix"), ())
        scopes = await self._scopes(prefix[: prefix.index("*")] if "*" in prefix else prefix)
        found = {_address(each)[0] for scope in scopes for each in scope.held}
        cut = {labels[: op.max_depth] for labels in found if all(_fits(labels, each) for each in conditions)}
        return sorted(cut)[op.offset : end]


async def _write(items: Items, states: dict[str, State], embedder: _Embedder | None) -> None:
    # To delete what is not there must not start a memory for someone who has been erased.
    entries = [each for key, each in states.items() if each.data is not None or (await items.get(key))[1]]
    if not entries:
        return
    await items.write(entries)
    if embedder and any(each.data and each.data.get("texts") for each in entries):
        await make_vectors(items, embedder.documents, states)


async def _renew(items: Items, held: Held) -> None:
    """Start an item's time to live again, unless it has been replaced or deleted since it was read."""
    state, stored = held
    until = checks.deadline(stored.ttl, "ttl")
    if not (stored.ttl and until and stored.expires_at):
        return
    if (until - stored.expires_at).total_seconds() > stored.ttl * _WORTH_RENEWING:
        renewed = State(state.data | {"expires_at": until.isoformat()}, state.key)
        with contextlib.suppress(SequenceConflict):
            await items.write([replace(renewed, timestamp=state.timestamp)], {state.key: stored.version})


async def _scores(scopes: list[_Scope], query: str, embedder: _Embedder | None) -> dict[str, float]:
    """By key: the cosine of an item's closest text, or else the score of its words."""
    scopes = [scope for scope in scopes if scope.held]
    if embedder and scopes:
        try:
            return await _cosines(scopes, query, embedder)
        except Exception as error:
            logger.warning("Memories are searched by words alone, as embed failed: %s", type(error).__name__)
    return {
        each.state.key: score for scope in scopes for score, each in await scope.memory.by_words(query, bool)
    }


async def _cosines(scopes: list[_Scope], query: str, embedder: _Embedder) -> dict[str, float]:
    """Unlike `Index.by_meaning`, this embeds the query as a query, and once for all owners."""
    [probe] = await vectors.embedded(embedder.documents, [PROBE])
    [asked] = await vectors.embedded(embedder.query, [query])
    scores: dict[str, float] = {}
    for items, index, held in scopes:
        texts = {each.state.key: each.stored.searched(each.state.key) for each in held}
        known = await index.vectors_of(items, embedder.documents, probe, set[str]().union(*texts.values()))
        cosines = await views.off_loop(len(known), partial(vectors.cosines, asked, [*known.values()]))
        by_text = dict(zip(known, cosines, strict=True))
        scores |= {key: max(by_text[text] for text in own) for key, own in texts.items() if own}
    return scores


def _name(namespace: Sequence[str], key: str) -> str:
    """A label is never empty and has no period, so the first two periods end the namespace."""
    return f"{_NAMED}{'.'.join(namespace)}..{key}"


def _key(name: str) -> str:
    return name if len(name) <= MAX_ID_LENGTH else _DIGESTED + vectors.digest(name)


def _name_of(held: Held) -> str:
    return held.stored.value["name"] if held.state.key.startswith(_DIGESTED) else held.state.key


def _value(held: Held) -> Any:
    return held.stored.value["value"] if held.state.key.startswith(_DIGESTED) else held.stored.value


def _address(held: Held) -> tuple[tuple[str, ...], str]:
    labels, _, key = _name_of(held).removeprefix(_NAMED).partition("..")
    return tuple(labels.split(".")) if labels else (), key


def _fields(held: Held) -> dict[str, Any]:
    (namespace, key), written = _address(held), held.state.timestamp
    value = copied(_value(held))
    return {"namespace": namespace, "key": key, "value": value, "created_at": written, "updated_at": written}


def _end(op: SearchOp | ListNamespacesOp) -> int:
    checks.number(op.limit, "limit")
    checks.number(op.offset, "offset")
    return op.offset + op.limit


def _fits(labels: tuple[str, ...], condition: MatchCondition) -> bool:
    path = condition.path
    part = labels[: len(path)] if condition.match_type == "prefix" else labels[len(labels) - len(path) :]
    return len(labels) >= len(path) and all(
        want in ("*", label) for want, label in zip(path, part, strict=True)
    )


def _test(wanted: Any) -> Callable[[Any], bool]:
    """A filter on one value, as a function."""
    if isinstance(wanted, dict) and any(key.startswith("$") for key in wanted):
        tests = [_comparison(name, other) for name, other in wanted.items()]
        return lambda value: all(test(value) for test in tests)
    if isinstance(wanted, dict):
        fields = {key: _test(each) for key, each in wanted.items()}
        return lambda value: (
            isinstance(value, dict) and all(test(value.get(key)) for key, test in fields.items())
        )
    if isinstance(wanted, list | tuple):
        tests = [*map(_test, wanted)]
        return lambda value: (
            isinstance(value, list) and len(value) == len(tests) and all(map(operator.call, tests, value))
        )
    return partial(operator.eq, wanted)


def _comparison(name: str, other: Any) -> Callable[[Any], bool]:
    if name in ("$eq", "$ne"):
        return partial(operator.eq if name == "$eq" else operator.ne, other)
    if name not in _ORDERS:
        raise InvalidValue(f"a filter's operator is $eq, $ne, {', '.join(_ORDERS)}, not {brief(name)}")

    def test(value: Any) -> bool:
        try:
            return bool(_ORDERS[name](float(value), float(other)))
        except (TypeError, ValueError, OverflowError):  # Such as dates, or a field that is missing.
            return isinstance(value, str) and isinstance(other, str) and _ORDERS[name](value, other)

    return test
