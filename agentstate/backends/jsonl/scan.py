"""Reading frames forwards and checking them, which is where a load spends its time."""

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest, xxh32_hexdigest

from agentstate.backends.jsonl.frames import (
    CHECKED_FROM,
    COMMIT,
    SEALS,
    Damage,
    Number,
    check_body,
    parse_seal,
)
from agentstate.backends.jsonl.reader import LogFile


class Run(NamedTuple):
    """Consecutive entries. `tracks` has the track at each position, but may leave out the common one."""

    position: int
    entries: list[bytes]
    tracks: dict[int, str]


class _Bounds(msgspec.Struct, gc=False, kw_only=True):
    """As much of a seal as a scan needs. Decoding is quickest with the fields in the line's order."""

    seal: str = ""
    sum: str
    end: Number
    tracks: list[str] | None = None
    part: str = ""
    meta: int = 0


_decode_bounds = msgspec.json.Decoder(_Bounds).decode
_COMMIT_START = ['{"seal":"', "0" * 8, '","sum":"', "0" * 16]
_start_of = itemgetter(slice(len("".join(_COMMIT_START))))
_checked_part = itemgetter(slice(CHECKED_FROM, -1))


def runs(log: LogFile, start: int, stop: int, position: int) -> Iterator[Run]:
    """Checked entries, a chunk at a time, from the frame at offset `start`, which begins at `position`."""
    waiting: list[bytes] = []  # The lines of a frame whose seal is in a later chunk.
    for lines, end in log.chunks(start, stop - 1):
        if end == stop - 1:  # The last commit may lack its newline.
            lines[-1] += b"\n"
        whole = len(lines)
        while whole and not lines[whole - 1].startswith(SEALS):
            whole -= 1
        rest = lines[whole:]
        if whole:
            sealed, waiting = waiting + lines[:whole], []
            run = _single_entries(sealed, position) or _any_frames(sealed, start, position)
            start = end + (end == stop - 1) - sum(map(len, rest))
            position += len(run.entries)
            yield run
        waiting += rest
    if start != stop:
        raise Damage(start, "these lines have no seal")


def _single_entries(lines: list[bytes], position: int) -> Run | None:
    """The run, if each frame is one intact entry. These are the checks of `_any_frames`, without a loop.

    A seal starts with its own checksum and its entry's, which depends on the position. So comparing the starts
    of the seals with what they must be checks every byte and the order, and most seals need no parsing.
    """
    entries, seals = lines[::2], lines[1::2]
    if len(entries) != len(seals) or not seals[0].startswith(COMMIT):
        return None
    expected = _COMMIT_START * len(seals)
    expected[1::4] = map(xxh32_hexdigest, map(_checked_part, seals))
    expected[3::4] = map(xxh3_64_hexdigest, entries, range(position + 1, position + 1 + len(seals)))
    if "".join(expected).encode() != b"".join(map(_start_of, seals)):
        return None
    run = Run(position, entries, {})
    if b"[" in b"".join(seals):  # Only `tracks` and `keys` are lists.
        try:
            for at, line in enumerate(seals, position):
                if b"[" in line and (tracks := _decode_bounds(line).tracks):
                    run.tracks[at] = tracks[0]
        except (ValueError, RecursionError):
            return None
    return run


def _any_frames(lines: list[bytes], start: int, position: int) -> Run:
    run = Run(position, [], {})
    body: list[bytes] = []
    for line in lines:
        if line[:9] not in SEALS:
            body.append(line)
            continue
        data = b"".join(body)
        try:
            seal = _decode_bounds(line)
        except (ValueError, RecursionError) as error:
            raise Damage(start + len(data), "a seal line cannot be read") from error
        if (
            xxh32_hexdigest(line[CHECKED_FROM:-1]) != (seal.seal or seal.part)
            or xxh3_64_hexdigest(data, seal.end) != seal.sum
        ):
            check_body(data, parse_seal(line, start + len(data)), start)
        if start != seal.meta:
            if seal.tracks:
                run.tracks.update(enumerate(seal.tracks, position))
            run.entries.extend(body)
            position += len(body)
        if position != seal.end:
            raise Damage(start, f"lines are missing or repeated before position {seal.end}")
        start += len(data) + len(line)
        body = []
    return run
