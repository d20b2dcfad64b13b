"""Values as the SQL backends keep them."""

from datetime import datetime, timedelta

from xxhash import xxh3_64_intdigest

from agentstate.records.base import EPOCH
from agentstate.records.tracks import COMMON_TRACK

_MICROSECOND = timedelta(microseconds=1)


def blob(text: str | None) -> bytes | None:
    """Bytes, since a database's text can hold neither a surrogate nor a NUL."""
    return None if text is None else text.encode("utf-8", "surrogatepass")


def unblob(data: bytes) -> str:
    """The inverse of `blob`."""
    return data.decode("utf-8", "surrogatepass")


def micros(moment: datetime) -> int:
    """Microseconds since 1970."""
    return (moment - EPOCH) // _MICROSECOND


def from_micros(count: int) -> datetime:
    """The inverse of `micros`."""
    return EPOCH + count * _MICROSECOND


def checksum_of(data: bytes) -> int:
    """What a signed 64-bit column can hold of XXH3."""
    return xxh3_64_intdigest(data) >> 1


def type_and_track(track: str) -> tuple[str | None, str | None]:
    """The `type` and `track` columns. Both are NULL for a message, which keeps messages out of the indexes."""
    if track == COMMON_TRACK:
        return None, None
    entry_type, colon, _ = track.partition(":")
    return entry_type, track if colon else None
