"""The lines of a log, and how a batch becomes lines.

A frame is a few payload lines and then a seal line that holds their checksum. A batch is one or more
frames: `{"part":...}` seals say that more follow, and a `{"seal":...}` commits the batch. Seals point back
to earlier frames by byte offset, so the latest entries of any track are found without a scan.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest, xxh32_hexdigest

from agentstate.backends.base import FORMAT_VERSION, Row
from agentstate.errors import InvalidValue
from agentstate.records.codec import META
from agentstate.records.meta import SessionMeta
from agentstate.records.tracks import COMMON_TRACK

COMMIT = b'{"seal":"'
PART = b'{"part":"'
SEALS = (COMMIT, PART)
COMMIT_END = b'Z"}'
KEY_TRACK = "#keys"  # The frames that hold idempotency keys. No entry's track has a `#`.

CHECKED_FROM = len(COMMIT) + len(b'01234567",')
_EDITED_END = re.compile(rb'Z"(?:[ ,][ -~]*)?\}\n')  # Also with a comma or a field added by hand.
FRAME_ROWS = 64
_FRAME_BYTES = 64 * 1024
_MIXED_FRAME_BYTES = 8 * 1024
_FRAME_KEYS = 1000
_FRAMES_BETWEEN_HEADS = 8
_STREAMED_FRAMES_BETWEEN_HEADS = 64  # These frames are many, and smaller than the heads.


Number = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Key = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class Damage(Exception):
    """Bytes at an offset are not what was written."""

    def __init__(self, offset: int, problem: str) -> None:
        super().__init__(problem)
        self.offset = offset
        self.problem = problem


class Seal(msgspec.Struct, omit_defaults=True, gc=False):
    """The line that closes a frame. docs/format.md describes each field."""

    sum: str
    end: Number
    size: Number
    format: int | None = None
    meta: Number = 0
    tracks: list[str] | None = None
    keys: list[_Key] | None = None
    prev: dict[str, Number] | None = None
    heads: dict[str, Number] | None = None
    seq: int = 0
    at: str = ""


_decode_seal = msgspec.json.Decoder(Seal).decode
_encode = msgspec.json.Encoder().encode


def parse_seal(line: bytes, offset: int) -> Seal:
    """A seal line, with its newline, checked against its own checksum."""
    if xxh32_hexdigest(line[CHECKED_FROM:-1]).encode() + b'",' != line[len(COMMIT) : CHECKED_FROM]:
        raise Damage(offset, "a seal line does not match its checksum")
    try:
        return _decode_seal(line)
    except (ValueError, RecursionError) as error:
        raise Damage(offset, f"a seal line cannot be read: {error}") from error


def fits(body: bytes, seal: Seal) -> bool:
    """Whether payload lines are those of a seal. Their checksum is seeded with their place in the log."""
    return xxh3_64_hexdigest(body, seal.end) == seal.sum


def check_body(body: bytes, seal: Seal, offset: int) -> None:
    """Check the payload lines that start at `offset` against their seal."""
    if not fits(body, seal):
        raise Damage(offset, f"the lines that lead up to position {seal.end} do not match their checksum")


def looks_like_commit(line: bytes) -> bool:
    """Whether a whole line is a commit, even one with a damaged start or end."""
    return line[-36:-30] == b'"at":"' or (line.startswith(COMMIT) and bool(_EDITED_END.search(line[-64:])))


class Placed(NamedTuple):
    """A seal, its line and the line's offset."""

    seal: Seal
    line: bytes
    offset: int

    @property
    def start(self) -> int:
        """Where the frame starts."""
        return self.offset - self.seal.size

    @property
    def stop(self) -> int:
        """Where the next frame starts."""
        return self.offset + len(self.line)


@dataclass
class Cursor:
    """What a writer must know to add to a log. `heads` has the offset of the latest seal on each track."""

    size: int = 0
    count: int = 0
    meta_offset: int = 0
    heads: dict[str, int] = field(default_factory=dict)
    frames_since_heads: int = 0
    last_line: bytes = b""
    format: int = FORMAT_VERSION

    def batch(
        self, meta: SessionMeta, rows: Iterable[Row], keys: Sequence[bytes] = (), *, with_meta: bool = False
    ) -> Iterator[bytes]:
        """The bytes of a batch, without its final newline. `with_meta` starts it with `meta`'s line."""
        if with_meta:
            rows = iter(rows)
            first = [*itertools.islice(rows, 1)]
            yield self._frame((), (), None if first or keys else meta, META.encode_checked(meta))
            if not first and not keys:
                return
            rows = itertools.chain(first, rows)
        while len(keys) > _FRAME_KEYS:
            yield self._frame((), keys[:_FRAME_KEYS], None)
            keys = keys[_FRAME_KEYS:]
        waiting: list[Row] = []
        size, limit = 0, _FRAME_BYTES
        for row in rows:
            if waiting and row.track != waiting[0].track:
                # A frame is read whole, also by a reader of just one of its tracks.
                limit = _MIXED_FRAME_BYTES
            if waiting and (len(waiting) == FRAME_ROWS or size + len(row.data) > limit):
                yield self._frame(waiting, (), None)
                waiting, size, limit = [], 0, _FRAME_BYTES
            waiting.append(row)
            size += len(row.data)
        yield self._frame(waiting, keys, meta)

    def _frame(
        self, rows: Sequence[Row], keys: Sequence[bytes], commit: SessionMeta | None, meta_line: bytes = b""
    ) -> bytes:
        """A frame's lines, and the move past them. A commit comes without its newline."""
        lines, tracks = [meta_line] if meta_line else [], []
        for row in rows:
            lines.append(row.data)
            tracks.append(row.track)
        lines.append(b"")
        body = b"\n".join(lines)
        self.count += len(rows)
        seal = Seal(xxh3_64_hexdigest(body, self.count), self.count, len(body))
        if meta_line:
            self.meta_offset, seal.format = self.size, self.format
        seal.meta = self.meta_offset
        if tracks.count(COMMON_TRACK) < len(tracks):
            seal.tracks = tracks.copy()
        if keys:
            seal.keys = [key.hex() for key in keys]
            tracks.append(KEY_TRACK)
        prev: dict[str, int] = {}
        for track in tracks:
            if track not in prev:
                prev[track], self.heads[track] = self.heads.get(track, 0), self.size + len(body)
        seal.prev = prev or None
        self.frames_since_heads = since = self.frames_since_heads + 1
        # With many tracks the heads are written less often, so that the log grows linearly.
        least = _STREAMED_FRAMES_BETWEEN_HEADS if tracks == ["stream"] else _FRAMES_BETWEEN_HEADS
        if not self.size or (since >= least and since >= len(self.heads)):
            seal.heads, self.frames_since_heads = self.heads, 0
        if commit:
            seal.seq, seal.at = commit.sequence, _timestamp(commit.updated_at)
        fields = _encode(seal)[1:]
        line = b'%b%b",%b' % (COMMIT if commit else PART, xxh32_hexdigest(fields).encode(), fields)
        self.last_line = line + b"\n"
        self.size += len(body) + len(self.last_line)
        return body + (line if commit else self.last_line)


def _timestamp(moment: datetime) -> str:
    """A time in UTC, always 27 characters long."""
    try:
        text = _encode(moment.astimezone(UTC))[1:-2].decode()
    except OverflowError as error:
        raise InvalidValue(f"updated_at is {moment}, which is outside the years 1 to 9999 in UTC") from error
    return f"{text}Z" if "." in text else f"{text}.000000Z"
