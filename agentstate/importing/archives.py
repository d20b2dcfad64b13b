"""The zip that ChatGPT and Claude.ai send as an export. Only its conversations are read, and only into memory."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from agentstate.errors import FormatError, InvalidValue

SIGNATURE = b"PK\x03\x04"
_CONVERSATIONS = re.compile(r"(^|[/\\])conversations(-\d+)?\.json$", re.IGNORECASE)
_COMPANIONS = re.compile(
    r"(users?|user_settings|export_manifest|message_feedback|model_comparisons|shared_conversations"
    r"|group_chats|shopping|sora|projects|memories)\.json"
)
_BOMB_RATIO, _BOMB_BYTES = 250, 1 << 25  # Conversations shrink about tenfold.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError)


def is_export(path: Path) -> bool:
    """Whether this is a zip with conversations in it."""
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(_conversations(archive))
    except _DAMAGE:
        return False


def is_companion(path: Path) -> bool:
    """Whether this is one of the files about the account that an unpacked export has beside its conversations."""
    return bool(_COMPANIONS.fullmatch(path.name)) and any(
        path.with_name(name).exists() for name in ("conversations.json", "conversations-000.json")
    )


def members(path: Path, limit: int) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file of conversations, which together may have `limit` bytes."""
    try:
        with zipfile.ZipFile(path) as archive:
            found = _conversations(archive)
            _check(found, path.stat().st_size, limit)
            for member in found:
                with archive.open(member) as file:
                    # One `read()` would unpack all before it finds that the stated size was false.
                    data = b"".join(iter(lambda: file.read(1 << 20), b""))
                yield member.filename, data
    except InvalidValue:
        raise
    except _DAMAGE as error:
        raise FormatError(f"it is a zip archive that is damaged or cut short: {error}") from error


def _conversations(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    found = (member for member in archive.infolist() if _CONVERSATIONS.search(member.filename))
    return sorted(found, key=lambda member: member.filename)


def _check(found: list[zipfile.ZipInfo], archive_size: int, limit: int) -> None:
    if not found:
        raise FormatError("it is a zip archive with no conversations.json of ChatGPT or Claude.ai; unzip it")
    for member in found:
        # `zipfile` puts no bound on what it unpacks at once by the other methods.
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError("it is a zip archive that is encrypted, or not packed with Deflate; unzip it")
    size = sum(member.file_size for member in found)
    if size > limit:
        raise InvalidValue(f"its conversations are larger than the limit of {limit >> 30} GiB; unzip it")
    packed = min(archive_size, sum(member.compress_size for member in found))  # Members may overlap.
    if size > max(_BOMB_BYTES, packed * _BOMB_RATIO):
        raise InvalidValue(f"it looks like a zip bomb: {packed:,} bytes would unpack to {size:,}")
