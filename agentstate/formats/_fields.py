"""Reads the fields of outside JSON: checked copies, with the path of the value in every error."""

import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeAlias

import msgspec

from agentstate.errors import FormatError, InvalidValue, VersionError
from agentstate.records.base import brief
from agentstate.records.entries import Message, Role, Usage
from agentstate.records.values import MAX_DEPTH, check_storable

Json: TypeAlias = dict[str, Any]

ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_ANY_ROLE = {*ROLES, "tool", "function", "model", "tool_result"}
_A_COUNT = re.compile(r"\.usage\w*\.[\w.]*(tokens|token_?count)$", re.IGNORECASE)
_WHOLE = re.compile(r"\s*([0-9]{1,18})(\.0*)?\s*")
_MAX_DEPTH = MAX_DEPTH - 10  # Leaves room for the levels that a record puts around what it keeps.
_NAMES = {str: "a string", list: "a list", dict: "an object", int: "an integer", type(None): "null"}


class UnsupportedVersion(FormatError, VersionError):
    """Data that is refused, and that a newer release may read."""


def refusal(path: str, expected: str, value: object) -> FormatError:
    """The error for a value of the wrong shape."""
    return FormatError(f"{path} must be {expected}, not {brief(value)}")


def field(raw: Json, key: str, path: str, *kinds: type) -> Any:
    """The value under `key`, which must be of one of these types."""
    if key not in raw:
        raise FormatError(f"{path}.{key} is missing")
    if not isinstance(raw[key], kinds):
        raise refusal(f"{path}.{key}", " or ".join(_NAMES[kind] for kind in kinds), raw[key])
    return raw[key]


def optional(raw: Json, key: str, path: str, *kinds: type) -> Any:
    """Like `field`, but None if the value is null or absent."""
    return None if raw.get(key) is None else field(raw, key, path, *kinds)


def objects(items: list[Any], path: str) -> list[tuple[Json, str]]:
    """Each object of a list, with its path."""
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise refusal(f"{path}[{index}]", "an object", item)
    return [(item, f"{path}[{index}]") for index, item in enumerate(items)]


def each_of(raw: Json, key: str, path: str, *, required: bool = False) -> list[tuple[Json, str]]:
    """Each object of the list under `key`, with its path."""
    return objects((field if required else optional)(raw, key, path, list) or [], f"{path}.{key}")


def read_role(raw: Json, path: str) -> Role:
    """The role of a system, user or assistant message."""
    role = role_name(field(raw, "role", path, str))
    if role not in ROLES:
        raise FormatError(f"{path}.role is not a role of this format: {brief(raw['role'])}")
    return ROLES[role]


def role_name(role: object) -> str:
    """A role as formats spell it, however it was typed. Empty if it is no text."""
    return role.strip().lower() if isinstance(role, str) else ""


def has_methods(value: object, *names: str) -> bool:
    """Whether an object can stand in for a store or a session. A proxy need not be of their class."""
    return all(callable(getattr(value, name, None)) for name in names)


def dumped(value: Any) -> Any:
    """An SDK object as the SDK would send it: set fields only, under their wire names. Else the value."""
    if isinstance(value, type) or not callable(getattr(value, "model_dump", None)):
        return value
    try:
        if not hasattr(value, "model_fields_set"):
            return value.model_dump(exclude_unset=True)
        exclude = getattr(value, "__api_exclude__", None)
        return value.model_dump(
            mode="json", by_alias=True, exclude_unset=True, exclude=exclude, warnings=False
        )
    except Exception as error:
        raise FormatError(f"a {type(value).__name__} cannot be turned into JSON: {error}") from error


def mappings(values: object) -> list[Mapping[str, Any]]:
    """The objects in what may be a list, for a first look before anything is checked."""
    items = map(dumped, values) if isinstance(values, list | tuple) else ()
    return [item for item in items if isinstance(item, Mapping)]


def _copy(value: Any, path: str, depth: int) -> Any:
    if value is None or type(value) in (str, int, bool):
        return value
    if type(value) is float:  # A table's empty cell is often saved as NaN, which cannot be stored.
        return value if math.isfinite(value) or not _A_COUNT.search(path) else str(value)
    if isinstance(value, str):
        return str.__str__(value)
    if depth > _MAX_DEPTH:
        raise FormatError(f"{path[:80]}… is nested deeper than {_MAX_DEPTH} levels, or holds itself")
    value = dumped(value)
    if isinstance(value, Mapping):
        return {key: _copy(item, f"{path}.{key}", depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
    raise refusal(path, "a JSON value", value)


def own_object(value: object, path: str) -> Json:
    """A checked copy of a JSON object."""
    raw = _copy(value, path, 1)
    if not isinstance(raw, dict):
        raise refusal(path, "an object", raw)
    if role_name(raw.get("role")) in _ANY_ROLE:
        raw["role"] = role_name(raw["role"])
    try:
        check_storable(raw, path)
    except InvalidValue as error:
        raise FormatError(str(error)) from error
    return raw


def read_items(data: object, history_key: str, system_key: str | None = None) -> list[tuple[Json, str]]:
    """Copies of the items of a list, a request or a single item, each with its path."""
    data, path = dumped(data), "data"
    items = []
    if isinstance(data, Mapping) and history_key in data and not data.keys() & {"role", "type"}:
        # The SDKs' markers for an omitted argument are falsy.
        if system_key and (system := data.get(system_key)):
            items.append(({"role": "system", "content": system}, system_key))
        data, path = data[history_key], history_key
        if isinstance(data, str) and history_key == "input":
            data = {"role": "user", "content": data}
    if isinstance(data, list | tuple):
        items += [(item, f"{path}[{index}]") for index, item in enumerate(data)]
    else:
        items.append((data, path))
    return [(own_object(item, place), place) for item, place in items]


def _count(value: object) -> int | None:
    """A number of tokens, also where a spreadsheet or a script has made it `25.0` or `"25"`."""
    if type(value) is int:
        return value
    found = _WHOLE.fullmatch(str(value)) if isinstance(value, float | str) else None
    return int(found[1]) if found else None


def counts(raw: Json, path: str, *keys: str) -> list[int]:
    """The number of tokens under each key, 0 if it was not reported. One that is unreadable is a `FormatError`."""
    for key in keys:
        if raw.get(key) is not None and _count(raw[key]) is None:
            raise refusal(f"{path}.{key}", "an integer", raw[key])
    return [_count(raw.get(key)) or 0 for key in keys]


def first_count(raw: Json, *keys: str) -> int:
    """The first number of tokens above 0 among keys that mean the same, or else 0."""
    return next((count for key in keys if (count := _count(raw.get(key)) or 0) > 0), 0)


def usage_in(raw: Json, key: str, read: Callable[[Json, str], Usage | None]) -> Usage | None:
    """The usage under `key`, if it can be read. A message is worth more than its count of tokens."""
    try:
        return read(raw[key], key) if isinstance(raw.get(key), dict) else None
    except FormatError:
        return None


def inclusive_usage(taken: int, output: int, cached: int, written: int) -> Usage:
    """The usage of a format whose input count includes the cached tokens."""
    return Usage(max(0, taken - cached - written), output, cached, written)


def openai_usage(input_key: str, output_key: str) -> Callable[[Json, str], Usage]:
    """A reader of OpenAI's usage, and of the names that compatible servers have for the cache's share."""

    def read(raw: Json, path: str) -> Usage:
        key = f"{input_key}_details"
        details, at = optional(raw, key, path, dict) or {}, f"{path}.{key}"
        cached, written = counts(details, at, "cached_tokens", "cache_write_tokens")
        others = raw | details
        cached = cached or first_count(
            others, "cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens"
        )
        written = written or first_count(others, "cache_creation_input_tokens", "cache_creation_tokens")
        taken, output = counts(raw, path, input_key, output_key)
        return inclusive_usage(taken, output, cached, written)

    return read


def stamp(
    messages: list[Message],
    response: Json,
    path: str,
    provider: str,
    stop_reason: str | None,
    read_usage: Callable[[Json, str], Usage],
) -> list[Message]:
    """Record where a response's messages came from. Only the last has the usage, so that it counts once."""
    for message in messages:
        message.model, message.provider = optional(response, "model", path, str), provider
    messages[-1].usage = usage_in(response, "usage", read_usage)
    messages[-1].stop_reason = stop_reason
    return messages


def read_time(raw: Json, key: str, path: str) -> datetime:
    """An RFC 3339 time, cut to the microseconds that Python has."""
    text = field(raw, key, path, str)
    try:
        moment = msgspec.convert(re.sub(r"(\.\d{6})\d+", r"\1", text), datetime)
        if moment.tzinfo:
            return moment.astimezone(UTC)
    except (ValueError, OverflowError):
        pass
    raise refusal(f"{path}.{key}", "an RFC 3339 time with a zone", text)


def write_time(moment: datetime) -> str:
    """In UTC, with 0, 3 or 6 fractional digits."""
    digits = (
        "microseconds" if moment.microsecond % 1000 else "milliseconds" if moment.microsecond else "seconds"
    )
    return moment.astimezone(UTC).replace(tzinfo=None).isoformat(timespec=digits) + "Z"


def unsigned(value: object, path: str, bits: int = 64) -> int:
    """A number that fits an unsigned integer of so many bits."""
    if type(value) is not int or not 0 <= value < 2**bits:
        raise refusal(path, f"an integer from 0 to 2**{bits} - 1", value)
    return value


def moment(value: object) -> datetime | None:
    """A stored time, which is in UTC unless it says otherwise. None if it is no time."""
    try:
        time = datetime.fromisoformat(str(value))
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
