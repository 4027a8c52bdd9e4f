"""At most one process for each state folder. The kernel drops the lock when that process dies."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from elastrain.base.errors import ConflictError
from elastrain.base.home import private_folder


@contextlib.contextmanager
def locked(folder: Path, holder: str) -> Iterator[None]:
    with (private_folder(folder) / "lock").open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise ConflictError(f"Another {holder} (pid {file.read()}) is already using {folder}.") from None
        file.truncate(0)
        file.write(str(os.getpid()))
        file.flush()
        yield


def holder_pid(folder: Path) -> int | None:
    try:
        with (folder / "lock").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read())
    except (FileNotFoundError, ValueError):
        pass
    return None
