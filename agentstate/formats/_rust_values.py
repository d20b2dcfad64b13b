"""Times and numbers as Gestura and Swink, both written in Rust, keep them."""

import re
from datetime import UTC, datetime

import msgspec

from agentstate.formats._reading import Json, field, refusal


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
