"""The registry of message formats. Import detects each of them, and export and the command line offer each.

To add one, write a module with `decode`, `encode` and `claims`, and give it a line in `FORMATS`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from agentstate.errors import FormatError
from agentstate.formats import (
    anthropic,
    bedrock,
    gemini,
    langchain,
    openai_chat,
    openai_responses,
    pydantic_ai,
)
from agentstate.formats._content import as_json
from agentstate.formats._fields import Json, dumped, mappings
from agentstate.records.entries import Message


class MessageFormat(NamedTuple):
    """A format whose files are JSON lists of messages.

    Attributes:
        decode: Reads a message, a list of them, or an object with that list under "messages".
        encode: Writes messages as JSON objects. An export gives it one message at a time.
        claims: Whether an item of a list is in this format.
        claims_block: Only for the providers, whose plain turns look alike: whether a type of content block is
            this one's alone. A format without it has a shape of its own, and is asked first.
    """

    decode: Callable[[object], list[Message]]
    encode: Callable[[Iterable[Message]], list[Json]]
    claims: Callable[[Mapping[str, Any]], bool]
    claims_block: Callable[[str], bool] | None = None

    @classmethod
    def of(cls, module: Any) -> "MessageFormat":
        """The format whose functions a module has."""
        return cls(module.decode, module.encode, module.claims, getattr(module, "claims_block", None))


FORMATS = {
    "openai_chat": MessageFormat.of(openai_chat),
    "openai_responses": MessageFormat.of(openai_responses),
    "anthropic": MessageFormat.of(anthropic),
    # A file has base64 where boto3 and Gemini's SDK have bytes.
    "gemini": MessageFormat.of(gemini)._replace(encode=lambda messages: as_json(gemini.encode(messages))),
    "bedrock": MessageFormat.of(bedrock)._replace(encode=lambda messages: as_json(bedrock.encode(messages))),
    "langchain": MessageFormat.of(langchain),
    "pydantic_ai": MessageFormat.of(pydantic_ai),
}


class Unrecognised(FormatError):
    """Data that is not wholly in one of the known formats."""


def decode_any(value: object) -> tuple[str, list[Message]]:
    """The name of the format of `value`, and its messages. With no sign of any, it is `openai_chat`."""
    found = sorted(set(_signs(dumped(value))))
    if len(found) > 1:
        raise Unrecognised(f"the data mixes formats: it has signs of {' and '.join(found)}")
    name = found[0] if found else "openai_chat"
    try:
        return name, FORMATS[name].decode(value)
    except FormatError as error:
        verdict = f"looks like {name}" if found else "is in none of the formats"
        raise Unrecognised(f"the data {verdict}: {error}") from error


def is_message(value: object) -> bool:
    """Whether a value is one message of any format, as opposed to a record that holds some."""
    if not isinstance(value, Mapping):
        return False
    return "role" in value or _by_shape(value) is not None or openai_responses.is_item(value)


def _by_shape(item: Mapping[str, Any]) -> str | None:
    return next((name for name, each in FORMATS.items() if not each.claims_block and each.claims(item)), None)


def _signs(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping) and not value.keys() & {"role", "type"}:
        if "messages" in value:
            system, value = value.get("system"), value["messages"]
            if system and not any(map(_by_shape, mappings(value))):
                yield "anthropic"
        elif "contents" in value:
            yield "gemini"
            return
        elif "input" in value:
            yield "openai_responses"
            return
    providers = {name: each.claims_block for name, each in FORMATS.items() if each.claims_block}
    for item in mappings(value if isinstance(value, list | tuple) else [value]):
        if shape := _by_shape(item):
            yield shape
            continue
        yield from [name for name in providers if FORMATS[name].claims(item)][:1]
        for block in mappings(item.get("content")):
            yield from (name for name, claims in providers.items() if claims(str(block.get("type"))))
