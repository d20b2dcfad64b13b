"""The readers of other systems' own files, which see a text before it is parsed as strict JSON.

Each gives None for a text that is not its own, and raises `FormatError` for a broken one that is.
"""

from collections.abc import Callable
from pathlib import Path

from agentstate.importing import gestura, native, starweaver, swink
from agentstate.importing.found import Reading

READERS: tuple[Callable[[Path, str], Reading | None], ...] = (
    native.read,
    swink.read,
    starweaver.read,
    gestura.read,
)
