"""The files that Python has opened during training, whose names a dataset may make only as it reads a row."""

import os
from collections.abc import Collection

from elastrain_runtime.data import opened_files
from elastrain_runtime.data.data_files import DataFiles, paths_in
from elastrain_runtime.data.opened_files import MAX_FILES


class ReadFiles:
    """Of one training call."""

    def __init__(self, known: set[str]) -> None:
        """`known` is shared by a job's calls, so that only the first to read a file keeps it."""
        self._known, self._files = known, DataFiles()
        opened_files.take()

    def saved(self) -> str:
        self._add(opened_files.take())
        return self._files.encoded()

    def difference_from(self, saved: str, written_by_the_job: Collection[str]) -> str:
        """As a clause."""
        self._add([path for path in paths_in(saved) if path not in written_by_the_job])
        changed = self._files.difference_from(saved, is_whole=False)
        return f"its data has changed: {changed}" if changed else ""

    def _add(self, names: list[str]) -> None:
        unknown = [path for path in map(os.path.abspath, names) if path not in self._known]
        unknown = unknown[: MAX_FILES - len(self._known)]
        self._known.update(unknown)
        self._files.add(unknown, unless_new=True)
