"""The file that lies in a cluster's folder for as long as a restore has it half old and half new."""

from pathlib import Path

from elastrain.base.errors import ConflictError

RESTORE_MARK = "restore-unfinished"


def refuse_if_half_restored(folder: Path) -> None:
    if (folder / RESTORE_MARK).exists():
        raise ConflictError(
            f"A restore into {folder} has not finished. Nothing is lost: run the same `elastrain restore` "
            "again, with --replace."
        )
