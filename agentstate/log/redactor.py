"""Taking secrets out of records before they are stored."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar, get_args

import msgspec
from msgspec.structs import replace

from agentstate.errors import InvalidValue
from agentstate.log.encoded_text import Span, edit_base64, edit_text_file, replaced, spans_in
from agentstate.records.base import Record, brief
from agentstate.records.entries import Custom, State
from agentstate.records.meta import ITEM_VERSION, VECTOR
from agentstate.records.parts import Media, RedactedThinking, Thinking, ToolCall
from agentstate.records.pause import RequestSource
from agentstate.records.values import MAX_DEPTH

T = TypeVar("T")

REDACTED = "[redacted]"
"""Stands for a secret. In a call's `extra`, this key says that its arguments held one."""

_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"  # In JSON text, a line can start after the letter of an escape.
_COMMON = (
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?s:.*?)(?:-----END [A-Z ]{0,40}-----|\Z)",
    _START
    + "(?:"
    + "|".join(
        (
            r"sk-[A-Za-z0-9_-]{20,}",  # OpenAI, Anthropic
            r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",  # Stripe
            r"(?:gh[pousr]|github_pat|hf|npm|gsk|whsec)_[A-Za-z0-9_]{30,}",
            r"(?:glpat|xox[abeprs]|xapp|xai)-[A-Za-z0-9_-]{18,}|pypi-AgE[A-Za-z0-9_-]{30,}",
            r"A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])",  # AWS
            r"AIza[A-Za-z0-9_-]{35}",  # Google
            r"eyJ[A-Za-z0-9_-]{8,2000}+\.eyJ[A-Za-z0-9_-]++\.[A-Za-z0-9_-]+",  # JSON Web Tokens
        )
    )
    + ")",
    r"Bearer (?P<secret>[A-Za-z0-9._~+/=-]{20,})",
    r"://[^\s/:@]{0,100}:(?P<secret>[^\s/@]{1,200})@",
    r"(?:API_?KEY|ACCESS_KEY|SECRET_KEY|SECRET|TOKEN|PASSWORD|access_key)(?:=| = )[\"']?(?P<secret>[^\s\"'\\]{8,})",
)
# Fields that link entries or are the product's own, and that a short secret could match by chance.
NAMES = frozenset({"id", "call_id", "owner", "parent_id", "format", "media_type"})
_STRUCTURE = NAMES | {"role", "event", "run_id", "holder", "digest", "key"}
# Fields whose numbers are the user's. Those of any other field are positions and counts.
_FREE_FORM = frozenset({"data", "arguments", "metadata", "extra", "settings"})
_OF_AN_ITEM = frozenset({ITEM_VERSION, "expires_at", "ttl"})  # What a memory cannot be read without.
_OWN_SOURCES = get_args(RequestSource)
_WORD_CHARACTERS = "".join(map(chr, range(33, 127)))


class Redactor:
    """Replaces secrets by `[redacted]`. Give one to a store, or to `SessionStore.redact`.

    It finds them in texts, keys and numbers, behind JSON's escapes, and in text files in base64.

    Args:
        secrets: Exact texts to take out.
        patterns: Regular expressions. One with a group named `secret` loses only that group.
        common: Also take out well-known API keys, tokens and private keys.
        hold_back: While text streams, its last word and so many characters before it wait for what follows,
            so that a secret split across pieces is seen whole.

    Raises:
        InvalidValue: A secret is empty, or a pattern is no regular expression.
    """

    def __init__(
        self,
        secrets: Iterable[str] = (),
        patterns: Iterable[str | re.Pattern[str]] = (),
        *,
        common: bool = True,
        hold_back: int = 64,
    ) -> None:
        if any(isinstance(each, str) or not isinstance(each, Iterable) for each in (secrets, patterns)):
            raise InvalidValue("secrets and patterns are lists, not single strings")
        literals = list(secrets)
        if not all(isinstance(each, str) and each and each not in REDACTED for each in literals):
            raise InvalidValue(
                f"each secret must be a string (a number as its digits) that is not empty and no part of {REDACTED!r}"
            )
        try:
            sources = [*map(re.escape, literals), *patterns, *(_COMMON if common else ())]
            self._patterns = [re.compile(each) for each in sources]
        except (re.error, TypeError, RecursionError) as error:
            raise InvalidValue(f"a pattern is not a regular expression: {error}") from error
        if type(hold_back) is not int or hold_back < 0:
            raise InvalidValue(f"hold_back must be a number of characters, not {brief(hold_back)}")
        self._hold_back = max([hold_back, *(len(json.dumps(each)) - 2 for each in literals)])
        self._literals = literals
        self._seen: set[str] | None = None  # If it is a set, it collects the secrets that are found.

    def text(self, text: str) -> str:
        """Return `text` without its secrets. JSON stays JSON."""
        if not isinstance(text, str):
            raise InvalidValue(f"text must be a string, not {brief(text)}")
        spans = spans_in(text, self._spans)
        return new if spans and (new := replaced(text, spans, REDACTED)) != text else text

    def _spans(self, text: str) -> list[Span]:
        spans = [each.span("secret" if each.groupdict().get("secret") else 0) for each in self._matches(text)]
        # What lies within an earlier redaction's mark is no secret.
        size = len(REDACTED)
        spans = [
            (start, end) for start, end in spans if REDACTED not in text[max(end - size, 0) : start + size]
        ]
        if self._seen is not None:
            self._seen.update(text[start:end] for start, end in spans)
        return spans

    def _matches(self, text: str) -> list[re.Match[str]]:
        return [found for pattern in self._patterns for found in pattern.finditer(text) if found[0]]

    def _settled(self, text: str) -> int:
        """How much of a growing text can be redacted already, whatever follows."""
        cut = max(len(text.rstrip(_WORD_CHARACTERS)) - self._hold_back, 0)
        cut = len(text[:cut].rstrip(_WORD_CHARACTERS))
        spans = spans_in(text, lambda layer: [found.span() for found in self._matches(layer)])
        for start, end in sorted(spans, reverse=True):
            if start < cut < end:
                cut = start
        return cut

    def _apply(self, value: T) -> T:
        """A record or JSON value without its secrets. Signed reasoning that holds one is left out whole."""
        redacted: T = self._walk(value, 0)
        return redacted

    def _walk(self, value: Any, depth: int, numbers: bool = True) -> Any:
        if isinstance(value, str):
            return self.text(edit_base64(value, self._file))
        if isinstance(value, int | float) and numbers and not isinstance(value, bool):
            return value if self.text(digits := str(value)) == digits else REDACTED
        if depth > 2 * MAX_DEPTH:  # The store refuses it next.
            return value
        if isinstance(value, dict):
            walked: dict[Any, Any] = {}
            for key, item in value.items():
                name = self._walk(key, depth)
                # No value may take another's place.
                while name is not key and (name in walked or name in value):
                    name += "_"
                walked[name] = self._walk(item, depth + 1, numbers)
            return value if _same([*value, *value.values()], [*walked, *walked.values()]) else walked
        if isinstance(value, list | tuple):
            match value:  # As the LangGraph saver packs values.
                case ["msgpack", str(blob)]:
                    new = edit_base64(blob, lambda data: self._msgpack(data, depth))
                    return value if new is blob else ["msgpack", new]
                case ["message", int()] | ["run", int(), int()]:
                    return value
            items = [self._walk(item, depth + 1, numbers) for item in value if not self._drops(item)]
            return value if _same(value, items) else items
        if isinstance(value, bytes):
            return value if (data := self._file(value)) == value else data
        if isinstance(value, msgspec.msgpack.Ext):
            data = self._msgpack(old := bytes(value.data), depth)
            return value if data is old else msgspec.msgpack.Ext(value.code, data)
        return self._record(value, depth) if isinstance(value, Record) else value

    def _file(self, data: bytes) -> bytes:
        return edit_text_file(data, self.text)

    def _msgpack(self, data: bytes, depth: int) -> bytes:
        with suppress(ValueError, TypeError, RecursionError):
            old = msgspec.msgpack.decode(data)
            if (new := self._walk(old, depth + 1)) is not old:
                return msgspec.msgpack.encode(new)
        return data

    def _drops(self, part: object) -> bool:
        if isinstance(part, Thinking) and part.signature:
            return self._walk(shown := [part.text, part.extra], 0) is not shown
        return False

    def _record(self, record: Record, depth: int) -> Record:
        if isinstance(record, RedactedThinking) or (isinstance(record, Thinking) and record.signature):
            return record
        if isinstance(record, Custom) and record.name == VECTOR:
            return record
        changes = {}
        for name in record.__struct_fields__:
            old = getattr(record, name)
            if name in _STRUCTURE and not isinstance(record, State):
                continue
            if name == "source" and old in _OWN_SOURCES:
                continue
            if name == "data" and isinstance(record, Media):
                new = old and edit_base64(old, self._file)
            elif isinstance(record, State) and isinstance(old, dict) and ITEM_VERSION in old:
                new = {k: v if k in _OF_AN_ITEM else self._walk(v, depth + 2) for k, v in old.items()}
                new = old if _same([*old.values()], [*new.values()]) else new
            else:
                new = self._walk(old, depth + 1, name in _FREE_FORM)
            if new is not old:
                changes[name] = new
        extra: Any = changes.get("extra", getattr(record, "extra", None))
        if changes and isinstance(extra, dict):
            extra = changes["extra"] = _without_echoes(extra)
        if isinstance(record, ToolCall) and "arguments" in changes:
            changes["extra"] = {**(extra or {}), REDACTED: True}
        return replace(record, **changes) if changes else record


def _same(one: list[Any] | tuple[Any, ...], other: list[Any]) -> bool:
    return len(one) == len(other) and all(a is b for a, b in zip(one, other, strict=True))


def _without_echoes(extra: dict[str, Any]) -> dict[str, Any]:
    """Without what repeats a text in a form that no pattern would match: escaped, or token by token."""
    return {
        key: _without_echoes(value) if isinstance(value, dict) else value
        for key, value in extra.items()
        if key not in ("arguments", "logprobs")
    }
