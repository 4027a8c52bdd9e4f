"""Files and logs leave the last of the disk to the database, without which no job could even be cancelled."""

import errno
import os
import shutil
from pathlib import Path

_RESERVE_BYTES = 4 * 1024**2


def has_room(folder: Path, size_bytes: int = 0) -> bool:
    return shutil.disk_usage(folder).free - size_bytes >= _RESERVE_BYTES


def require_room(folder: Path, size_bytes: int) -> None:
    if not has_room(folder, size_bytes):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def describe_failure(what: str, error: OSError, folder: Path) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return describe_full_disk(what, folder)
    return f"The job manager cannot store {what}: {error.strerror}."


def describe_full_disk(what: str, folder: Path) -> str:
    return (
        f"The job manager cannot store {what}: the disk that holds {folder} is full. Free some space there, "
        "as with `elastrain clean ID`."
    )
