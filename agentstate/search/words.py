"""What counts as a word, for every engine.

Text becomes a sequence of words, on which phrases are matched, and extras: whole compound names, the parts of
camelCase, numbers inside codes, and pairs of Chinese, Japanese or Korean characters. The sequence does not depend
on case. A term has 1 to 250 bytes of UTF-8, and no white space or NUL.
"""

import functools
import hashlib
import operator
import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from agentstate.search import english

VERSION = 2
"""Raise this with any change to the terms of a text, so that indexes are rebuilt."""

_UNSPACED = (
    "\u0e00-\u0eff\u1100-\u11ff\u3005\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U000323af"
)
_MARK = "[\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff]"
_LETTERS = rf"(?:[^\W_{_UNSPACED}]++|{_MARK})++"
_PIECE = re.compile(
    rf"(?P<unspaced>[{_UNSPACED}]+)"
    rf"|(?P<name>{_LETTERS}(?:[-_./\\:@'’]++{_LETTERS}){{0,32}}+(?:\+\+(?![+A-Za-z])|#(?![#A-Za-z0-9]))?)"
    r"|[\u2600-\u27bf\U0001f300-\U0001faff]"
)
# Hangul and voiced kana may be written decomposed, as in file names on macOS.
_CHARACTER = re.compile("[\u1100-\u1112][\u1161-\u1175][\u11a8-\u11c2]?|.[\u3099\u309a\uff9e\uff9f]?")
_WORD = re.compile(rf"({_LETTERS}(?:['’]{_LETTERS})*+)[+#]*")
_JOINT = re.compile(
    r"(?<=[0-9])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=['’])(?=\w{3})"
)
_SEGMENT = re.compile(r"[^/\\:]+")
_NUMBER = re.compile(r"\d{3,}")
_PLAIN = re.compile(r"""[("'`*]*+([A-Z]?[a-z]++)[)"'`*.,:;!?]*+""")
_CHUNK = re.compile(r"\S+")
_FOLDED = dict.fromkeys(range(0x300, 0x370), "") | {
    ord(letter): plain for letter, plain in zip("’øłđıæœ", [*"'oldi", "ae", "oe"], strict=True)
}
_LONGEST_TERM = 60
_LONGEST_WORD = 240
_LONGEST_REMEMBERED = 80


class Word(NamedTuple):
    """A term, and the characters of the text that it stands for."""

    term: str
    start: int
    end: int


class Piece(NamedTuple):
    """A name, or a run of unspaced script. If a name has camelCase, `parts` are the terms that it comes to."""

    words: list[Word]
    extras: list[Word]
    parts: tuple[str, ...] = ()
    is_unspaced: bool = False


class Terms(NamedTuple):
    """A text's words in order, and its extras."""

    sequence: list[str]
    extras: list[str]


def _digest(word: str) -> str:
    """Cutting a long word short would make one term of all the paths in a deep folder."""
    return hashlib.blake2b(word.casefold().encode(), digest_size=12).hexdigest()


@functools.lru_cache(50_000)
def _short_term(word: str) -> str:
    if not word.isascii():
        plain = unicodedata.normalize("NFKD", word).casefold().translate(_FOLDED)
        word = "".join(unicodedata.normalize("NFC", plain).split())
    word = word.lower().removesuffix("'s").removesuffix("'")
    if len(word) > _LONGEST_TERM:
        return _digest(word)
    return english.stem(word) if word.isascii() and word.isalpha() else word or "'"


def _term(word: str) -> str:
    # Normalising takes quadratic time on a long run of accents.
    return _short_term(word) if len(word) <= _LONGEST_WORD else _digest(word)


def pieces(text: str) -> Iterator[Piece]:
    """The pieces of a text, in order."""
    for found in _PIECE.finditer(text):
        start, end = found.span()
        if found.lastgroup == "unspaced":
            words = [Word(_term(each[0]), *each.span()) for each in _CHARACTER.finditer(text, start, end)]
            pairs = [Word(one.term + two.term, one.start, two.end) for one, two in pairwise(words)]
            yield Piece(words, pairs, is_unspaced=True)
        elif found.lastgroup == "name" and not _PLAIN.fullmatch(found[0]):
            yield _name(text, start, end)
        else:
            yield Piece([Word(_term(found[0]), start, end)], [])


def _name(text: str, start: int, end: int) -> Piece:
    def word(start: int, end: int) -> Word:
        return Word(_term(text[start:end]), start, end)

    spans: list[tuple[int, int]] = []
    parts: list[tuple[int, int]] = []
    extras = [(start, end), *(found.span() for found in _SEGMENT.finditer(text, start, end))]
    for found in _WORD.finditer(text, start, end):
        left, right = found.span()
        spans.append((left, right))
        joints = _JOINT.finditer(found[0], 0, _LONGEST_WORD)
        parts += pairwise([left, *(left + joint.start() for joint in joints), right])
        extras += (number.span() for number in _NUMBER.finditer(text, left, right))
        if found.end(1) - left > 1:  # "count++" has the word "count", but "C++" is not "C".
            extras.append(found.span(1))
    return Piece(
        [word(*span) for span in spans],
        [word(*span) for span in sorted({*extras, *parts}.difference(spans))],
        tuple(word(*span).term for span in parts) if len(parts) > len(spans) else (),
    )


def _chunk_terms(chunk: str) -> Terms:
    """The terms of `pieces`, sooner, because their places are not worked out."""
    if plain := _PLAIN.fullmatch(chunk):
        return Terms([_term(plain[1])], [])
    sequence: list[str] = []
    extras: list[str] = []
    for found in _PIECE.finditer(chunk):
        if found.lastgroup == "unspaced":
            characters = list(map(_short_term, _CHARACTER.findall(found[0])))
            sequence += characters
            extras += map(operator.add, characters, characters[1:])
        elif len(found[0]) < len(chunk):
            inner = _terms_of_chunk(found[0])
            sequence += inner.sequence
            extras += inner.extras
        else:
            piece = next(pieces(chunk))
            return Terms([word.term for word in piece.words], [word.term for word in piece.extras])
    return Terms(sequence, extras)


_remembered_terms = functools.lru_cache(50_000)(_chunk_terms)


def _terms_of_chunk(chunk: str) -> Terms:
    return _remembered_terms(chunk) if len(chunk) <= _LONGEST_REMEMBERED else _chunk_terms(chunk)


def terms(text: str) -> Terms:
    """What an index holds for a text."""
    sequence: list[str] = []
    extras: list[str] = []
    for found in map(_terms_of_chunk, text.split()):
        sequence += found.sequence
        extras += found.extras
    return Terms(sequence, extras)


def occurrences(text: str, wanted: frozenset[str]) -> Iterator[Word]:
    """The places in a text that have one of some terms, in order."""
    for chunk in _CHUNK.finditer(text):
        sequence, extras = _terms_of_chunk(chunk[0])
        if not (wanted.isdisjoint(sequence) and wanted.isdisjoint(extras)):
            for piece in pieces(chunk[0]):
                for term, start, end in sorted(piece.words + piece.extras, key=lambda word: word.start):
                    if term in wanted:
                        yield Word(term, chunk.start() + start, chunk.start() + end)
