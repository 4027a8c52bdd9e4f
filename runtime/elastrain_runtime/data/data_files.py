"""The files that an input reads, so that a resumed job can name one that has changed."""

import base64
import json
import os
import stat
import time
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from elastrain_runtime.data.opened_files import is_data

READ_BYTES = 1024**3
"""So much is read for checksums, the first files first. The others are known by size and time."""

_LEAST_COST_BYTES = 64 * 1024
MAX_FOLDERS = 4


class File(NamedTuple):
    size: int
    checksum: int | None
    modified_ns: int | None
    """None in the job's own folder, which is unpacked anew for each start."""

    def is_like(self, other: "File") -> bool:
        if self.checksum is not None and other.checksum is not None:
            return self[:2] == other[:2]
        return (self.size, self.modified_ns) == (other.size, other.modified_ns)


class DataFiles:
    def __init__(self) -> None:
        self._files: dict[str, File] = {}
        """By path, which is relative for those in the job's own folder."""
        self._folder = os.path.join(os.getcwd(), "")
        self._budget = READ_BYTES
        self._encoded: str | None = None
        self.made_by_the_script = ""
        """A file that was written since this process began, where other workers may have an older one."""

    def add(self, texts: Iterable[str], *, unless_new: bool = False) -> None:
        """The files that these name, by themselves or inside a folder that another names.

        `unless_new` leaves out those that were written since this process began.
        """
        names = [text for text in dict.fromkeys(texts) if "\n" not in text and 0 < len(text) < 1024]
        others = [name for name in names if not self._add(name, unless_new)]
        folders = [name for name in others if name != "/" and os.path.isdir(name)]
        for folder in folders[:MAX_FOLDERS]:
            for name in others:
                self._add(os.path.join(folder, name.lstrip("/")), unless_new)

    def encoded(self) -> str:
        if self._encoded is None:
            self._encoded = base64.b64encode(zlib.compress(json.dumps(self._files).encode())).decode()
        return self._encoded

    def difference_from(self, encoded: str, *, is_whole: bool) -> str | None:
        """Unless `is_whole`, files that the input has not come to yet are not held against it."""
        saved = _decoded(encoded)
        if len(saved) == len(self._files) and all(map(File.is_like, saved.values(), self._files.values())):
            return None  # perhaps in a temporary folder of another name
        for path, file in saved.items():
            if is_whole:
                self._add(path)
            if (present := self._files.get(path)) is None:
                if is_whole:
                    return f"the file {path} is gone"
            elif present.size != file.size:
                return f"the file {path} has {present.size} bytes, where it had {file.size}"
            elif not present.is_like(file):
                return f"the file {path} has changed"
        added = [path for path in self._files if path not in saved]
        return f"the file {added[0]} is new" if added and is_whole else None

    def _add(self, name: str, unless_new: bool = False) -> bool:
        try:
            status = os.stat(name)
        except (OSError, ValueError):
            return False
        path = os.path.abspath(name).removeprefix(self._folder)
        if not stat.S_ISREG(status.st_mode) or not is_data(path):
            return False
        is_new = status.st_ctime > _STARTED_AT
        if path not in self._files and not (is_new and unless_new):
            checksum, cost = None, max(status.st_size, _LEAST_COST_BYTES)
            if cost <= self._budget:
                checksum, self._budget = _checksum_of(name), self._budget - cost
            modified_ns = status.st_mtime_ns if os.path.isabs(path) else None
            self._files[path], self._encoded = File(status.st_size, checksum, modified_ns), None
            if is_new and not os.path.isabs(name):
                self.made_by_the_script = name
        return True


def paths_in(encoded: str) -> list[str]:
    return list(_decoded(encoded))


def _decoded(encoded: str) -> dict[str, File]:
    return {path: File(*f) for path, f in json.loads(zlib.decompress(base64.b64decode(encoded))).items()}


def _checksum_of(path: str) -> int | None:
    checksum = 0
    try:
        with open(path, "rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    except OSError:
        return None
    return checksum


def _start_of_this_process() -> float:
    with open("/proc/self/stat") as file:
        ticks = int(file.read().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + (ticks + 2) / os.sysconf("SC_CLK_TCK")


_STARTED_AT = _start_of_this_process()
