"""Swaps a restored state into the job manager's folder, so that a crash at any point loses neither.

A mark keeps the job manager from starting meanwhile. The name of the new state's folder says how far the swap
has come, and the next restore goes on from there.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from elastrain.base.home import private_folder, write_private
from elastrain_job_manager.backup.archive import DATABASE, FILES, FOLDERS
from elastrain_kit.restore_mark import RESTORE_MARK

_STATE = (DATABASE, f"{DATABASE}-wal", f"{DATABASE}-shm", *FOLDERS, *FILES)
_UNPACKING, _WHOLE, _MOVING_IN = "restoring", "restoring.whole", "restoring.moving-in"


def present_state(folder: Path) -> list[str]:
    return [name for name in _STATE if os.path.lexists(folder / name)]


@contextlib.contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    staging = folder / _UNPACKING
    shutil.rmtree(staging, ignore_errors=True)  # left by a restore that was killed
    try:
        yield private_folder(staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def swapping(folder: Path, aside: str) -> Iterator[None]:
    """The block changes what lies outside the folder. Then the staged files follow."""
    for parent, _, _ in os.walk(folder / _UNPACKING):
        _make_durable(parent)
    write_private(folder / RESTORE_MARK, aside)
    _make_durable(folder)
    yield
    _advance(folder, _UNPACKING, _WHOLE)
    finish_swap(folder)


def finish_swap(folder: Path) -> None:
    if (folder / _WHOLE).exists():
        aside = folder / (folder / RESTORE_MARK).read_text()
        for name in present_state(folder):
            (folder / name).rename(private_folder(aside) / name)
            _make_durable(aside)
        _advance(folder, _WHOLE, _MOVING_IN)
    if (folder / _MOVING_IN).exists():
        for path in list((folder / _MOVING_IN).iterdir()):
            path.rename(folder / path.name)
        (folder / _MOVING_IN).rmdir()
        _make_durable(folder)
        (folder / RESTORE_MARK).unlink(missing_ok=True)
        _make_durable(folder)


def _advance(folder: Path, stage: str, next_stage: str) -> None:
    (folder / stage).rename(folder / next_stage)
    _make_durable(folder)


def _make_durable(folder: Path | str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
