"""What a backup writes on its way. The kernel drops a killed one's locks, so the next one can clear up."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".elastrain-backup-draft-"


@contextlib.contextmanager
def partial_file(folder: Path) -> Iterator[Path]:
    """Empty and private. It is removed unless the block renames it."""
    _remove_abandoned(folder)
    descriptor, name = tempfile.mkstemp(prefix=_PREFIX, dir=folder)
    with _held(descriptor, Path(name)) as path:
        yield path


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    _remove_abandoned(Path(tempfile.gettempdir()))
    name = tempfile.mkdtemp(prefix=_PREFIX)
    with _held(os.open(name, os.O_RDONLY), Path(name)) as path:
        yield path


@contextlib.contextmanager
def _held(descriptor: int, path: Path) -> Iterator[Path]:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield path
    finally:
        _remove(path)
        os.close(descriptor)


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            access = os.O_RDONLY if path.is_dir() else os.O_RDWR  # which NFS asks of an exclusive lock
            descriptor = os.open(path, access | os.O_NOFOLLOW | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_uid == os.geteuid():
                _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
