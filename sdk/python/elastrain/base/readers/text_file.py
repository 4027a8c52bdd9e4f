"""Text files in whichever encoding an editor or a spreadsheet saved them."""

import json
from pathlib import Path

from elastrain.base.errors import InvalidInputError
from elastrain.base.units import format_size


def decode_text(data: bytes) -> str:
    """Unicode, told apart by its first bytes as JSON and YAML specify. Lines end in `\\n`."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:  # Excel's plain CSV. A statistical detector would misread short UTF-8 files.
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidInputError(f"{path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InvalidInputError(f"{path} is larger than the limit of {format_size(max_bytes)}.")
    return data


def read_text(path: Path, max_bytes: int) -> str:
    return decode_text(read_bytes(path, max_bytes))
