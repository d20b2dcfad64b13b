"""A session's rows on their way from one store to another."""

import tempfile
from collections.abc import Iterator, Sequence

import msgspec
from xxhash import xxh3_128

from agentstate.backends import disk
from agentstate.backends.base import Row
from agentstate.records.codec import decode_entries
from agentstate.records.runs import leaves_run_open
from agentstate.records.tracks import track_of

_IN_MEMORY = 1024 * 1024
_LENGTH = 8
_decode_rows = msgspec.msgpack.Decoder(list[Row]).decode


class Fingerprint:
    """A digest of a log's first `count` payloads, or of all of them."""

    def __init__(self, count: int | None = None) -> None:
        self._count = count
        self.hash = xxh3_128()

    def add(self, positions: Sequence[int], payloads: Sequence[bytes]) -> None:
        """A `Sink`."""
        for position, payload in zip(positions, payloads, strict=True):
            if self._count is None or position < self._count:
                self.hash.update(payload)
                self.hash.update(b"" if payload.endswith(b"\n") else b"\n")


class Spool:
    """Rows in a private file without a name, so that nothing of them outlives the process."""

    def __init__(self, prefix: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (closed by `close`)
        self.prefix = Fingerprint(prefix)

    def add(self, positions: Sequence[int], payloads: Sequence[bytes]) -> None:
        """A `Sink`."""
        self.prefix.add(positions, payloads)
        rows = [
            Row(track_of(entry), payload.rstrip(b"\r\n"), leaves_run_open(entry))
            for entry, payload in zip(decode_entries(positions, payloads), payloads, strict=True)
        ]
        data = msgspec.msgpack.encode(rows)
        with disk.translating("write to", "a temporary file (TMPDIR names its folder)"):
            self._file.write(len(data).to_bytes(_LENGTH))
            self._file.write(data)
            self._file.flush()

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(0)
        while length := self._file.read(_LENGTH):
            yield from _decode_rows(self._file.read(int.from_bytes(length)))

    def close(self) -> None:
        """Give the space back."""
        with disk.translating("close", "a temporary file"):
            self._file.close()
