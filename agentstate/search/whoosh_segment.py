"""A segment: one file that never changes, with whoosh's term index and postings for some documents.

whoosh's writer and searcher are left out. The one spills words into a shared temporary folder, and the other
cannot tell how often a hit has each term.
"""

import warnings
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import msgspec

from agentstate.search.index import Document, Progress
from agentstate.search.query import Phrase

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

    @classmethod
    def of_progress(cls, key: str, progress: Progress) -> Self:
        return cls(key, PROGRESS, 0, 0, 0, msgspec.msgpack.encode(progress))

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


def build(rows: Sequence[Row]) -> bytes:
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
    """An open segment. Rows go by their numbers, and `dead` has those that were replaced or deleted."""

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
        self.dead: set[int] = set()
        self.documents = len(self.turns) - self.turns.count(PROGRESS)
        self.words = sum(self.lengths)

    @property
    def weight(self) -> int:
        """About what it would take to rewrite the segment, in words."""
        return self.words + _ROW_WEIGHT * (len(self.keys) - len(self.dead))

    def kill(self, numbers: Iterable[int]) -> None:
        """Mark rows as dead."""
        for number in set(numbers) - self.dead:
            self.dead.add(number)
            self.documents -= self.turns[number] != PROGRESS
            self.words -= self.lengths[number]

    def number(self, key: str, turn: int) -> int | None:
        """The number of a live row."""
        number = self.sessions[key].get(turn) if key in self.sessions else None
        return None if number in self.dead else number

    def row(self, at: int) -> Row:
        """The row with some number."""
        return Row(
            self.keys[at],
            self.turns[at],
            self.positions[at],
            self.times[at],
            self.lengths[at],
            self._data[at],
        )

    def live_rows(self) -> list[Row]:
        """The rows that a rewrite keeps."""
        return [self.row(number) for number in range(len(self.keys)) if number not in self.dead]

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
        # The version of whoosh is pinned, and its public calls take several times as long, a row at a time.
        matcher._read_ids()
        matcher._read_weights()
        counts = dict(zip(matcher._ids, matcher._weights, strict=True))
        for number in counts.keys() & self.dead:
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

    def with_label(self, labels: frozenset[str], among: set[int]) -> set[int]:
        """Those of some rows that have any of some labels."""
        found = {number for number in among if self.keys[number] in labels}
        for label in labels & self._labels if among else ():
            found |= among.intersection(self.postings(label, "label"))
        return found
