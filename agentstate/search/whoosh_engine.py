"""The whoosh engine: immutable segments, each one file with whoosh's term index and postings.

This uses whoosh's codec, and merges segments itself. whoosh's writer spills the words of an index in memory into
the shared temporary folder, and its searcher cannot tell how often a hit has each term. The search benchmark runs
the two as "plain-whoosh", which indexes half as fast. The codec is no stable interface, so whoosh is pinned, and
tests/search/test_whoosh.py checks what is assumed of it.
"""

import hashlib
import heapq
import os
import warnings
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

import msgspec

from agentstate._io import disk
from agentstate.search.file_index import Engine
from agentstate.search.index import TITLE, Candidate, Document, Filters, Found, Progress, Turn, Update
from agentstate.search.ranking import Bm25
from agentstate.search.words import Phrase, Query

with warnings.catch_warnings():  # Compiling whoosh warns of its own syntax.
    warnings.simplefilter("ignore")
    from whoosh.codec.whoosh3 import W3Codec, W3Segment
    from whoosh.fields import KEYWORD
    from whoosh.filedb.filestore import RamStorage
    from whoosh.reading import TermNotFound

PROGRESS = -2
"""The turn of the row that holds a session's progress."""

_CODEC = W3Codec(blocklimit=2**31, compression=0)  # One block for each term, since postings are read whole.
_NAMES = W3Segment(_CODEC, "index", segid="segment")
_FIELD = KEYWORD()
_ROW_WEIGHT = 10
_MERGED_AT_ONCE = 4
_SMALLEST_TIER = 2**9
_FULL_WEIGHT = 2**17  # A segment this heavy is merged no more, which bounds the cost of a merge or erasure.
# A document with so many distinct terms has a segment to itself, and is never rewritten.
_DENSE_TERMS = 2_500


class Row(NamedTuple):
    """A document with its words, extras and labels packed in `data`, or a session's progress."""

    key: str
    turn: int
    position: int
    time: int
    length: int
    data: bytes

    @classmethod
    def of_document(cls, key: str, document: Document) -> Self:
        position, turn, time, labels, (sequence, extras) = document
        text = f" {' '.join(sequence)} \n{' '.join(extras)}\n{' '.join(labels)}"
        return cls(key, turn, position, time, len(sequence), zlib.compress(text.encode(), 1))

    def texts(self) -> list[str]:
        """The words, the extras and the labels, each joined by spaces."""
        return zlib.decompress(self.data).decode().split("\n")


class _File(msgspec.Struct, array_like=True):
    """Rows are kept by column, which takes far less memory."""

    whoosh: dict[str, bytes]
    labels: frozenset[str]
    keys: list[str]
    numbers: bytes
    data: list[bytes]


def _build(rows: Sequence[Row]) -> bytes:
    """The content of a segment's file."""
    postings: dict[str, dict[str, list[int]]] = {"label": defaultdict(list), "term": defaultdict(list)}
    for number, row in enumerate(rows):
        if row.turn != PROGRESS:
            sequence, extras, labels = row.texts()
            for field, text in ("label", labels), ("term", f"{sequence} {extras}"):
                holders = postings[field]
                for term in text.split():
                    holders[term].append(number)
    keys, data = [row.key for row in rows], [row.data for row in rows]
    for key in set(keys):  # The column of keys answers for these labels.
        postings["label"].pop(key, None)
    storage = RamStorage()
    writer = _CODEC.field_writer(storage, _NAMES)
    for field, holders in postings.items():
        writer.start_field(field, _FIELD)
        for term in sorted(holders):
            writer.start_term(term.encode())
            for number, count in Counter(holders[term]).items():
                writer.add(number, count, b"", 0)
            writer.finish_term()
        writer.finish_field()
    writer.close()
    numbers = array("q", [each for row in rows for each in (row.turn, row.position, row.time, row.length)])
    file = _File(storage.files, frozenset(postings["label"]), keys, numbers.tobytes(), data)
    return msgspec.msgpack.encode(file)


class Segment:
    """An open segment. Rows go by their numbers, and `deleted` has those that are no longer in use."""

    def __init__(self, content: bytes) -> None:
        file = msgspec.msgpack.decode(content, type=_File)
        storage = RamStorage()
        storage.files = file.whoosh
        self._terms = _CODEC.terms_reader(storage, _NAMES)
        self._labels = file.labels
        numbers = array("q", file.numbers)
        self.turns, self.positions, self.times, self.lengths = (numbers[at::4] for at in range(4))
        self.sessions: dict[str, dict[int, int]] = {}
        for number, (key, turn) in enumerate(zip(file.keys, self.turns, strict=True)):
            self.sessions.setdefault(key, {})[turn] = number
        shared = {key: key for key in self.sessions}
        self.keys, self._data = [shared[key] for key in file.keys], file.data
        self.deleted: set[int] = set()
        self.documents = len(self.turns) - self.turns.count(PROGRESS)
        self.words = sum(self.lengths)

    @property
    def weight(self) -> int:
        """About what it would take to rewrite the segment, in words."""
        return self.words + _ROW_WEIGHT * (len(self.keys) - len(self.deleted))

    @property
    def is_dense(self) -> bool:
        """Whether it is one large document. A term takes more than two bytes, even compressed."""
        return len(self._data) == 1 and len(self._data[0]) > 2 * _DENSE_TERMS

    def delete(self, numbers: Iterable[int]) -> None:
        for number in set(numbers) - self.deleted:
            self.deleted.add(number)
            self.documents -= self.turns[number] != PROGRESS
            self.words -= self.lengths[number]

    def number(self, key: str, turn: int) -> int | None:
        """The number of a live row."""
        number = self.sessions[key].get(turn) if key in self.sessions else None
        return None if number in self.deleted else number

    def row(self, at: int) -> Row:
        numbers = self.turns[at], self.positions[at], self.times[at], self.lengths[at]
        return Row(self.keys[at], *numbers, self._data[at])

    def live_rows(self) -> list[Row]:
        """The rows that a rewrite keeps."""
        return [self.row(number) for number in range(len(self.keys)) if number not in self.deleted]

    def progress(self, key: str) -> Progress | None:
        """A session's progress, if this is the segment that holds it."""
        number = self.number(key, PROGRESS)
        return None if number is None else msgspec.msgpack.decode(self._data[number], type=Progress)

    def postings(self, term: str, field: str = "term") -> dict[int, float]:
        """How often each live row has a term."""
        try:
            matcher = self._terms.matcher(field, term.encode(), _FIELD.format)
        except TermNotFound:
            return {}
        # Private calls: the public ones go a row at a time, which makes a search of 100,000 entries 13% slower.
        matcher._read_ids()
        matcher._read_weights()
        counts = dict(zip(matcher._ids, matcher._weights, strict=True))
        for number in counts.keys() & self.deleted:
            del counts[number]
        return counts

    def with_phrase(self, phrase: Phrase, among: set[int]) -> set[int]:
        """Those of some rows that have a phrase."""
        for term in set(phrase):
            among = among and among & self.postings(term).keys()
        if len(phrase) == 1:
            return among
        wanted = f" {' '.join(phrase)} "
        return {number for number in among if wanted in self.row(number).texts()[0]}

    def passing(self, among: set[int], filters: Filters) -> set[int]:
        """Those of some rows that pass the filters."""
        for labels in filters.labels:
            found = {number for number in among if self.keys[number] in labels}
            for label in labels & self._labels if among else ():
                found |= among.intersection(self.postings(label, "label"))
            among = found
        if filters.start is not None:
            among = {number for number in among if self.times[number] >= filters.start}
        if filters.end is not None:
            among = {number for number in among if self.times[number] <= filters.end}
        return among


class WhooshEngine(Engine):
    """Segments go by the SHA-256 of their content, so the bytes that are unpickled are those that were signed."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._segments: dict[str, Segment] = {}

    def load(self, state: bytes) -> None:
        segments = {}
        for name, deleted in msgspec.msgpack.decode(state, type=dict[str, set[int]]).items():
            known = self._segments.get(name)
            segments[name] = known if known and known.deleted <= deleted else self._read(name)
            segments[name].delete(deleted)
        self._segments = segments

    def _read(self, name: str) -> Segment:
        with open(os.path.join(self._folder or "", name), "rb") as file:
            content = file.read()
        if hashlib.sha256(content).hexdigest() != name:
            raise ValueError(f"the segment {name} has changed")
        return Segment(content)

    def snapshot(self) -> tuple[Collection[str], bytes]:
        deleted = {name: segment.deleted for name, segment in self._segments.items()}
        return deleted.keys(), msgspec.msgpack.encode(deleted)

    def progress(self, keys: Collection[str] | None) -> dict[str, Progress]:
        return {
            key: progress
            for segment in self._segments.values()
            for key in (segment.sessions if keys is None else segment.sessions.keys() & keys)
            if (progress := segment.progress(key))
        }

    def write(self, updates: Sequence[Update]) -> None:
        rows: list[Row] = []
        for key, _, after, reset, documents in updates:
            for segment in self._segments.values():
                if turns := segment.sessions.get(key):
                    replaced = turns if reset or not after else turns.keys() & {TITLE, PROGRESS}
                    segment.delete(turns[turn] for turn in replaced)
            if after:
                rows.append(Row(key, PROGRESS, 0, 0, 0, msgspec.msgpack.encode(after)))
                for document in documents:
                    row, (sequence, extras) = Row.of_document(key, document), document.terms
                    if row.turn != TITLE and len({*sequence, *extras}) >= _DENSE_TERMS:
                        self._rewrite([], [row])
                    else:
                        rows.append(row)
        self._rewrite(
            [name for name, each in self._segments.items() if 2 * len(each.deleted) > len(each.keys)]
        )
        self._rewrite([], rows)
        while crowded := self._crowded_tier():
            self._rewrite(crowded)

    def holds(self, keys: Collection[str]) -> bool:
        return any(segment.sessions.keys() & keys for segment in self._segments.values())

    def erase(self, keys: Collection[str]) -> bool:
        for name, segment in list(self._segments.items()):
            if held := segment.sessions.keys() & keys:
                segment.delete(number for key in held for number in segment.sessions[key].values())
                self._rewrite([name])
        return True

    def _crowded_tier(self) -> list[str]:
        tiers = defaultdict(list)
        for name, segment in self._segments.items():
            if segment.weight < _FULL_WEIGHT and not segment.is_dense:
                tiers[((segment.weight // _SMALLEST_TIER).bit_length() + 1) // 2].append(name)
        return next(
            (names[:_MERGED_AT_ONCE] for names in tiers.values() if len(names) >= _MERGED_AT_ONCE), []
        )

    def _rewrite(self, names: Sequence[str], new: Sequence[Row] = ()) -> None:
        """Put the live rows of some segments, and new rows, in one segment."""
        if rows := [*(row for name in names for row in self._segments.pop(name).live_rows()), *new]:
            content = _build(rows)
            name = hashlib.sha256(content).hexdigest()
            if self._folder:
                path = os.path.join(self._folder, name)
                disk.replace_file(path, [content], f"{path}.{os.urandom(8).hex()}", durable=False)
            self._segments[name] = Segment(content)

    def find(self, query: Query, filters: Filters, limit: int) -> Found:
        segments = list(self._segments.values())
        postings = [[segment.postings(term) for term in query.terms] for segment in segments]
        documents = sum(segment.documents for segment in segments)
        average = sum(segment.words for segment in segments) / max(documents, 1)
        holding = [sum(len(each[at]) for each in postings) for at in range(len(query.terms))]
        found = Found([], documents, average, holding)
        bm25 = Bm25(found)
        best: list[tuple[float, int, int]] = []
        for place, (segment, counts) in enumerate(zip(segments, postings, strict=True)):
            scores: dict[int, float] = {}
            lengths, so_far, score = segment.lengths, scores.get, bm25.score
            for weight, holders in zip(bm25.weights, counts, strict=True):
                for number, count in holders.items():
                    scores[number] = so_far(number, 0.0) + score(weight, count, lengths[number])
            floor = best[-1][0] if best and len(best) == limit else 0.0  # Saves 8% at 100,000 entries.
            passing = segment.passing({number for number, total in scores.items() if total >= floor}, filters)
            for ways in query.required:
                passing = set().union(*(segment.with_phrase(phrase, passing) for phrase in ways))
            best = heapq.nlargest(limit, [*best, *((scores[number], place, number) for number in passing)])
        for _, place, number in best:
            row = segments[place].row(number)
            had = [int(holders.get(number, 0)) for holders in postings[place]]
            found.candidates.append(Candidate(row.key, row.position, row.turn, row.length, had))
        return found

    def locate(self, turns: Collection[Turn], filters: Filters) -> dict[Turn, int]:
        found = {}
        for segment in self._segments.values():
            held = (segment.number(*turn) for turn in turns if turn[0] in segment.sessions)
            documents = {each for each in held if each is not None and segment.turns[each] != PROGRESS}
            for number in segment.passing(documents, filters):
                found[segment.keys[number], segment.turns[number]] = segment.positions[number]
        return found
