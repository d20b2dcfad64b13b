"""The JSON values in a text: one for a JSON file, and one a line for JSON Lines."""

import json
import re
from collections import Counter
from typing import Any, NamedTuple

from agentstate.errors import FormatError
from agentstate.records.base import brief

# Files that were joined with `cat` keep each one's byte order mark; DOS tools end a file with Ctrl-Z.
_VALUE_START = re.compile(r"[^\s\ufeff\x1a]")


class Document(NamedTuple):
    """A JSON value, and the line that it starts on."""

    value: Any
    line: int


def parse_documents(text: str) -> tuple[list[Document], list[str]]:
    """The values, and a note on each line that was skipped.

    The only line ever skipped is an unfinished last one of JSON Lines, which is what a writer leaves when
    it is killed. Any other fault raises `FormatError`, since it would leave a hole in a conversation.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    documents: list[Document] = []
    line, start, end = 1, 0, 0
    while following := _VALUE_START.search(text, end):
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if documents and _is_open_last_line(text, start):
                return documents, [f"line {line}: the last line is cut short, and was skipped"]
            raise FormatError(_syntax_problem(error)) from error
        except RecursionError as error:
            raise FormatError(f"line {line}: the JSON is nested too deeply") from error
        except ValueError as error:
            raise FormatError(f"in the JSON that starts on line {line}: {error}") from error
        documents.append(Document(value, line))
    return documents, []


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {brief(key)} twice, so one value would be lost")
    return value


def _is_open_last_line(text: str, start: int) -> bool:
    last = text[start:].rstrip()
    if re.search(r",\s*[}\]]$", last[-20:]):
        return False  # A trailing comma is a slip of the hand, not a cut.
    return last[0] in "{[" and "\n" not in last and not (text.endswith("\n") and last[-1] in "}]")


def _syntax_problem(error: json.JSONDecodeError) -> str:
    place = f"line {error.lineno}, column {error.colno}"
    if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
        return f"{place}: the file is cut short in the middle of its JSON"
    return f"{place}: not valid JSON: {_cause(error)}"


def _cause(error: json.JSONDecodeError) -> str:
    """The slips of hand-edited and pasted JSON by name, and the parser's words for the rest."""
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    if not found:
        return "the line is cut short"
    if found.startswith("```"):
        return "a Markdown code fence; remove it"
    if found.startswith(("//", "/*", "#")):
        return "a comment; remove it"
    if found[0] in "]}" and error.doc[: error.pos].rstrip().endswith(","):
        return f"a trailing comma before {found[0]!r}; remove it"
    return f"{error.msg.removesuffix(' at')}, found {found!r}"
