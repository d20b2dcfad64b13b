"""All of an owner's items in this process's memory, for lists and searches. One read brings them up to date."""

import logging
import secrets
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from typing import NamedTuple

import anyio.to_thread

from agentstate.errors import InvalidValue, SequenceConflict
from agentstate.log import views
from agentstate.log.kept import KEPT
from agentstate.log.views import position_of
from agentstate.memory import vectors
from agentstate.memory.items import Items, MemoryItem, Stored
from agentstate.memory.vectors import PROBE, Embed
from agentstate.records.entries import SessionEntry, State
from agentstate.records.json_text import dumps
from agentstate.records.meta import LoadedSession, LoadOptions, SessionMeta
from agentstate.records.values import copied
from agentstate.search import words
from agentstate.search.index import Found
from agentstate.search.ranking import Bm25

logger = logging.getLogger("agentstate")

_LONGEST = 20_000  # Characters of an item whose words are searched.
_BATCH = 64  # Texts in one call of an embedder.
_BYTES_AN_ITEM = 2000


class Held(NamedTuple):
    """An item as the index holds it. Nobody changes it."""

    state: State
    stored: Stored

    def as_item(self, score: float | None = None) -> MemoryItem:
        """A copy for a caller."""
        state, stored = self
        value = copied(stored.value)
        return MemoryItem(
            state.key, value, stored.version, state.timestamp, stored.session_id, stored.expires_at, score
        )


class Index:
    """Shared by tasks and threads. The words of an item are worked out by the first search that meets it."""

    def __init__(self, id: str) -> None:
        self.meta = SessionMeta(id)
        self.size = 0
        self._lock = threading.Lock()
        self._held: dict[str, Held] = {}
        self._unindexed: set[str] = set()
        self._terms: dict[str, words.Terms] = {}
        self._postings: dict[str, dict[str, int]] = defaultdict(dict)
        self._length = 0
        # By model, and the digest of the text.
        self._vectors: dict[str, dict[str, bytes]] = defaultdict(dict)

    @classmethod
    async def of(cls, items: Items) -> "Index":
        """With every acknowledged write."""
        log, id = items.log, items.id
        if index := KEPT.get(log, id, cls):
            seen = index.meta
            loaded = await views.load_or_empty(log, id, LoadOptions(after_position=seen.entry_count - 1))
            if loaded.meta == seen:
                return index
            try:
                views.check_same_log(seen, loaded.meta)
            except SequenceConflict:
                index = None
        if index is None:
            index, loaded = cls(id), await views.load_or_empty(log, id)
        await views.off_loop(len(loaded.entries), lambda: index._take_in(loaded))
        # Others may not say when a log is replaced.
        if index.meta.sequence and (await log.capabilities()).rows:
            KEPT.put(log, index)
        return index

    def _take_in(self, loaded: LoadedSession) -> None:
        with self._lock:  # Another reader may have taken in some of them already.
            for entry in loaded.entries:
                if position_of(entry) >= self.meta.entry_count:
                    self._apply(entry)
            self.meta = max(self.meta, loaded.meta, key=lambda meta: meta.sequence)

    def _apply(self, entry: SessionEntry) -> None:
        self.size += _BYTES_AN_ITEM + 3 * len(dumps(entry))
        if vectors.is_vector(entry):
            model, text, vector = vectors.read(entry)
            self._vectors[model][text] = vector
        elif isinstance(entry, State):
            stored, key = Stored.of(entry), entry.key
            self._held.pop(key, None)
            self._unindexed.discard(key)
            if terms := self._terms.pop(key, None):
                self._length -= len(terms.sequence)
                for term in {*terms.sequence, *terms.extras}:
                    del self._postings[term][key]
            if stored:
                self._held[key] = Held(entry, stored)
                self._unindexed.add(key)

    def held(self, now: datetime) -> list[Held]:
        """The items that have not expired, in the order of their last writes."""
        with self._lock:
            return [each for each in self._held.values() if not each.stored.has_expired(now)]

    async def by_words(self, query: str, is_wanted: Callable[[Held], bool]) -> list[tuple[float, Held]]:
        """The items that match, with their BM25 scores."""
        parsed = words.parse(query)
        work = (
            20 * len(self._unindexed) + sum(len(self._postings.get(term, ())) for term in parsed.terms) // 10
        )
        return await views.off_loop(work, lambda: self._by_words(parsed, is_wanted))

    def _by_words(self, query: words.Query, is_wanted: Callable[[Held], bool]) -> list[tuple[float, Held]]:
        with self._lock:
            while self._unindexed:
                self._index(self._unindexed.pop())
            postings = [self._postings.get(term, {}) for term in query.terms]
            count, terms = len(self._terms), self._terms
            bm25 = Bm25(Found([], count, self._length / (count or 1), [*map(len, postings)]))
            scores: dict[str, float] = defaultdict(float)
            for weight, holders in zip(bm25.weights, postings, strict=True):
                for key, times in holders.items():
                    scores[key] += bm25.score(weight, times, len(terms[key].sequence))
            return [
                (score, self._held[key])
                for key, score in scores.items()
                if is_wanted(self._held[key]) and (not query.required or _has_phrases(terms[key], query))
            ]

    def _index(self, key: str) -> None:
        terms = self._terms[key] = words.terms(" ".join(self._held[key].stored.searched(key))[:_LONGEST])
        self._length += len(terms.sequence)
        for term, times in Counter(terms.sequence + terms.extras).items():
            self._postings[term][key] = times

    async def by_meaning(
        self, items: Items, embed: Embed, query: str, held: Sequence[Held]
    ) -> list[float | None]:
        """For each item, the cosine of its closest text with the query. The embedder's errors pass through."""
        texts = [each.stored.searched(each.state.key) for each in held]
        probe, asked = await vectors.embedded(embed, [PROBE, query])
        known = await self.vectors_of(items, embed, probe, {text for own in texts for text in own})
        cosines = await anyio.to_thread.run_sync(vectors.cosines, asked, [*known.values()])
        scores = dict(zip(known, cosines, strict=True))
        return [max((scores[text] for text in own), default=None) for own in texts]

    async def vectors_of(
        self, items: Items, embed: Embed, probe: bytes, texts: Collection[str]
    ) -> dict[str, bytes]:
        """The texts' vectors from the embedder that gave `probe`. Those that are not stored yet are made and stored."""
        with self._lock:
            made = ((name, each.get(vectors.digest(PROBE), b"")) for name, each in self._vectors.items())
            model = next((name for name, other in made if vectors.is_same_model(probe, other)), None)
            stored = self._vectors[model] if model else {}
        found = await views.off_loop(
            len(texts), lambda: {text: stored.get(vectors.digest(text), b"") for text in texts}
        )
        missing = [text for text, vector in found.items() if len(vector) != len(probe)]
        name = model or secrets.token_hex(4)
        entries = [] if model else [vectors.entry(name, PROBE, probe)]
        for start in range(0, len(missing), _BATCH):
            batch = missing[start : start + _BATCH]
            found.update(zip(batch, await vectors.embedded(embed, batch), strict=True))
            if len(found[batch[0]]) != len(probe):
                raise InvalidValue("embed must give vectors of one size")
            await items.add_vectors(
                [*entries, *(vectors.entry(name, text, found[text]) for text in batch)], self.meta
            )
            entries = []
        return found


async def make_vectors(items: Items, embed: Embed, keys: Collection[str]) -> None:
    """Embed some items as they are stored, so that the embedder is not given what a redactor took out."""
    try:
        texts = [
            text for key in keys if (stored := (await items.get(key))[2]) for text in stored.searched(key)
        ]
        [probe] = await vectors.embedded(embed, [PROBE])
        await (await Index.of(items)).vectors_of(items, embed, probe, texts)
    except Exception as error:  # The items are stored, and the next search tries again.
        logger.warning("A memory could not be embedded: %s", type(error).__name__)


def _has_phrases(terms: words.Terms, query: words.Query) -> bool:
    text = f" {' '.join(terms.sequence)} "
    return all(
        any(
            f" {' '.join(phrase)} " in text or (len(phrase) == 1 and phrase[0] in terms.extras)
            for phrase in group
        )
        for group in query.required
    )
