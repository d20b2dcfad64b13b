"""A snapshot as one JSON document: a line with a checksum of the rest, a description, and an entry a line."""

import re

import msgspec
from xxhash import xxh3_64_hexdigest

from agentstate.errors import CorruptCheckpoint, VersionError
from agentstate.records import json_text
from agentstate.records.checkpoints import SessionSnapshot
from agentstate.records.codec import Codec, decode_entries, encode_entry

_FORMAT = 1
_FIRST_LINE = re.compile(rb'\{"agentstate_checkpoint":(\d{1,9}),(?:"sum":"(\w+)",\n)?')
_DESCRIPTION = Codec[SessionSnapshot](SessionSnapshot)
_KEYS = (b'"checkpoint":', b'"positions":')


def encode(snapshot: SessionSnapshot) -> bytes:
    """The content of a file, or `InvalidValue` naming the part that cannot be stored."""
    description = _DESCRIPTION.encode(msgspec.structs.replace(snapshot, entries=[]), "snapshot")
    positions = json_text.dumps([entry.position for entry in snapshot.entries])
    entries = [encode_entry(entry, f"snapshot.entries[{n}]") for n, entry in enumerate(snapshot.entries)]
    body = b'%b%b,\n%b%b,\n"entries":[\n%b\n]}\n' % (
        _KEYS[0],
        description,
        _KEYS[1],
        positions,
        b",\n".join(entries),
    )
    return b'{"agentstate_checkpoint":%d,"sum":"%b",\n%b' % (_FORMAT, xxh3_64_hexdigest(body).encode(), body)


def decode(data: bytes, path: str, *, with_entries: bool) -> SessionSnapshot:
    """The inverse of `encode`. The whole file is checked, also when only its description is wanted."""
    first = _FIRST_LINE.match(data)
    if first is None:
        raise CorruptCheckpoint(f"{path} is damaged, or is not a checkpoint file of agentstate")
    if int(first[1]) > _FORMAT:
        raise VersionError(f"{path} has format {int(first[1])}, which is newer: upgrade agentstate")
    body = data[first.end() :]
    if xxh3_64_hexdigest(body).encode() != first[2]:
        raise CorruptCheckpoint(f"{path} is damaged: its content does not match its checksum")
    try:
        description, places, _, rest = body.split(b"\n", 3)
        snapshot = _DESCRIPTION.decode(description[len(_KEYS[0]) : -1])
        if with_entries:
            positions = msgspec.json.decode(places[len(_KEYS[1]) : -1], type=list[int | None])
            lines = [line.removesuffix(b",") for line in rest.split(b"\n")[:-2] if line]
            snapshot.entries = decode_entries(range(len(lines)), lines)
            for entry, position in zip(snapshot.entries, positions, strict=True):
                entry.position = position
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpoint(f"{path} cannot be read: {error}") from error
    return snapshot
