"""Reads a file as text, however it was saved."""

import codecs
import contextlib
import json
from pathlib import Path

from agentstate.errors import FormatError, InvalidValue
from agentstate.importing import archives

MAX_FILE_BYTES = 1 << 30
SQLITE_SIGNATURE = b"SQLite format 3\0"
_NOT_TEXT = {
    SQLITE_SIGNATURE: "an SQLite database",
    b"\x1f\x8b": "a gzip archive",
    archives.SIGNATURE: "a zip archive",
}


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with no byte order mark and with LF line ends."""
    return decode_text(read_bytes(path))


def decode_text(data: bytes) -> str:
    """Like `read_text`, for a file's content."""
    for signature, kind in _NOT_TEXT.items():
        if data.startswith(signature):
            raise FormatError(f"it is {kind}, not JSON or JSON Lines")
    encoding = json.detect_encoding(data)
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        text = decoder.decode(data)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        name = encoding.removesuffix("-sig").upper()
        raise FormatError(f"line {line}: the text is not valid {name}; save the file as UTF-8") from error
    if decoder.getstate()[0]:
        text += "\ufffd"  # The file ends inside a character, so its last line must not pass for whole.
    # JSON has no raw line end inside a string, so this changes no value.
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path) -> bytes:
    """A file's content, or an `InvalidValue` that says why it cannot be read."""
    try:
        if path.is_dir():
            raise InvalidValue("it is a folder, which `import_paths` takes")
        _check_size(path.stat().st_size)
        data = bytearray()
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                data += chunk
                _check_size(len(data))  # A pipe reports no size beforehand.
    except OSError as error:
        raise InvalidValue(f"it cannot be read: {error.strerror or error}") from error
    return bytes(data)


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InvalidValue(f"it is larger than the limit of {MAX_FILE_BYTES >> 30} GiB; split it")


def starts_with(path: Path, signature: bytes) -> bool:
    """Whether a file starts with these bytes. A pipe is not read, since that would use it up."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(signature)) == signature
    return False
