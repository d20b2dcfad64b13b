"""What people type, as terms. No text is a syntax error: only double quotes mean anything."""

import re
from typing import NamedTuple, TypeAlias

from agentstate.errors import InvalidValue
from agentstate.records.base import brief
from agentstate.search import english, words

Phrase: TypeAlias = tuple[str, ...]

MAX_QUERY_LENGTH = 10_000
_MOST_TERMS = 64
_KEYWORDS = 3
_QUOTED = re.compile(r'["“„]([^"“”„]*)["”“]')
_KIND_OF = re.compile(r"\b(?:(?<=what )|(?<=which ))(?:kind|type|sort)s? (?=of\b)", re.IGNORECASE)


class Query(NamedTuple):
    """An entry matches if it has any of `terms`, and for each item of `required`, any of its phrases.

    A phrase of one term may be found among a text's extras. A longer one is consecutive words.
    `is_question` tells a sentence from a few keywords.
    """

    terms: tuple[str, ...]
    required: tuple[tuple[Phrase, ...], ...]
    is_question: bool


def parse(text: str, *, all_terms: bool = False) -> Query:
    """Words that only make a question of it are left out, unless they are quoted or nothing else is there."""
    if not isinstance(text, str) or len(text) > MAX_QUERY_LENGTH:
        raise InvalidValue(
            f"a query is a string of at most {MAX_QUERY_LENGTH:,} characters, not {brief(text)}"
        )
    quoted = [found for phrase in _QUOTED.findall(text) if (found := list(words.pieces(phrase)))]
    rest = _QUOTED.sub(" ", text)
    loose = list(words.pieces(rest))
    telling = _telling(rest)
    chosen = telling if telling or quoted else loose
    required: list[tuple[Phrase, ...]] = [(_in_a_row(*phrase),) for phrase in quoted]
    for piece in chosen if all_terms else ():
        whole = _in_a_row(piece)
        required += [(whole, (part,)) for part in piece.parts] or [(whole,)]
    every = [piece for phrase in quoted for piece in phrase] + chosen
    terms = dict.fromkeys(term for piece in every for term in _scored(piece))
    is_question = len(loose) > (_KEYWORDS if len(telling) < len(loose) else 2 * _KEYWORDS)
    return Query(tuple(terms)[:_MOST_TERMS], tuple(dict.fromkeys(required)), is_question)


def _telling(text: str) -> list[words.Piece]:
    """Words are judged as written, since "Doe" is not "does", nor "US" "us"."""
    text = _KIND_OF.sub("", text.lower() if text.isupper() else text)

    def is_asking(piece: words.Piece) -> bool:
        written = text[piece.words[0].start : piece.words[-1].end]
        is_acronym = len(written) > 1 and written.isupper()
        return not is_acronym and written.lower().replace("’", "'").removesuffix("'s") in english.ASKING

    return [piece for piece in words.pieces(text) if not is_asking(piece)]


def _in_a_row(*pieces: words.Piece) -> Phrase:
    return tuple(word.term for piece in pieces for word in piece.words)


def _scored(piece: words.Piece) -> list[str]:
    has_pairs = piece.is_unspaced and piece.extras  # Its single characters would match anything.
    return [word.term for word in (piece.extras if has_pairs else piece.extras + piece.words)]
