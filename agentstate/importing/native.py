"""Reading agentstate's own export."""

from pathlib import Path

from agentstate.formats import native
from agentstate.importing.found import Found, Reading, digest_of

NAME = "agentstate"


def read(path: Path, text: str) -> Reading | None:
    """Sessions keep their ids."""
    if not native.is_export(text):
        return None
    found = [
        Found(NAME, entries, digest_of(native.header_line(meta)), meta, keep_id=True)
        for meta, entries in native.decode(text)
    ]
    return Reading(found, [])
