"""Text files in whichever encoding an editor or a spreadsheet saved them."""

import codecs
from pathlib import Path

from elastrain.errors import InvalidInputError
from elastrain.units import format_size


def decode_text(data: bytes) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark, or else Windows-1252. Lines end in `\\n`."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    elif b"\0" in data[:2]:
        text = data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidInputError(f"{path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InvalidInputError(f"{path} is larger than the limit of {format_size(max_bytes)}.")
    return decode_text(data)
