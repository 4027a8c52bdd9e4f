"""The files that the chief has made or changed, as part of a checkpoint.

Within the worker's folder that is all of them. Elsewhere it is what the script wrote during a call to `fit`:
a resumed script begins again, and may well begin by emptying its folder on a shared disk.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from elastrain_runtime.core.checkpoints import written_files
from elastrain_runtime.core.checkpoints.staging import Staging

_FOLDERS = ("work", "output", "checkpoint")
_UNSEEN = re.compile(r"^events\.out\.tfevents\.|\.index$|\.data-\d+-of-\d+$")
"""A framework's native code writes these. They count as the job's own in a folder that it has made."""

Stamp = list[int]


class JobFiles:
    def __init__(self, root: Path, staging: Staging) -> None:
        self._root, self._staging = str(root), staging
        self._uploaded: dict[str, Stamp] = json.loads((root / "uploaded.json").read_bytes() or b"{}")
        self._digests: dict[str, tuple[Stamp, str]] = {}
        self._before_fit: dict[str, Stamp] = {}
        self._outside: set[str] = set()

    def begin_fit(self) -> None:
        self._before_fit = {path: _stamp(status) for path, status in self._written_outside()}

    def capture(self) -> list[dict[str, Any]]:
        """Copies each file that has changed since the last capture, as training may soon write it again."""
        found = {}
        for folder in _FOLDERS:
            for path, status in _walk(os.path.join(self._root, folder)):
                name = path.removeprefix(self._root + "/")
                uploaded = self._uploaded.get(name)
                if uploaded is None or (stat.S_ISREG(status.st_mode) and uploaded != _stamp(status)):
                    found[name] = status
        for path, status in self._written_outside():
            if path in self._outside or self._before_fit.get(path) != _stamp(status):
                self._outside.add(path)
                found[path] = status
        entries = []
        for name, status in sorted(found.items()):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                entries.append(self._entry_of(name, status))
        return entries

    def restore(self, entries: list[dict[str, Any]], renamed: Callable[[str], str], old_root: str) -> None:
        self._staging.fetch([entry["digest"] for entry in entries if entry["digest"]])
        rewritten = set()
        for entry in entries:
            path = renamed(os.path.join(old_root or self._root, entry["path"]))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if entry["link_target"]:
                if not os.path.lexists(path):
                    os.symlink(renamed(entry["link_target"]), path)
            elif not entry["digest"]:
                os.makedirs(path, exist_ok=True)
            elif (
                entry.get("may_be_shared")
                and os.path.exists(path)
                and os.path.getsize(path) >= entry["size_bytes"]
            ):
                self._outside.add(path)
            else:
                # In place, since the script may have it open.
                shutil.copyfile(self._staging.path_of(entry["digest"]), path)
                os.chmod(path, entry.get("mode") or (0o755 if entry.get("executable") else 0o644))
                rewritten.add(os.path.realpath(path))
                if not path.startswith(self._root + "/"):
                    self._outside.add(path)
                    written_files.files[path] = not entry.get("may_be_shared")
        _move_writers_to_the_end(rewritten)

    def _entry_of(self, name: str, status: os.stat_result) -> dict[str, Any]:
        path, digest = os.path.join(self._root, name), ""
        if stat.S_ISREG(status.st_mode):
            stamp, digest = self._digests.get(name, ([], ""))
            if stamp != _stamp(status) or not self._staging.has(digest):
                digest = self._staging.add_file(path)
                self._digests[name] = _stamp(status), digest
        target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
        mode = stat.S_IMODE(status.st_mode) | stat.S_IWUSR
        entry = {
            "path": name,
            "digest": digest,
            "link_target": target,
            "mode": mode,
            "size_bytes": status.st_size,
        }
        return entry | (
            {"may_be_shared": True} if os.path.isabs(name) and not written_files.files.get(name) else {}
        )

    def _written_outside(self) -> Iterator[tuple[str, os.stat_result]]:
        paths = {*written_files.files.copy(), *self._outside}
        for folder in written_files.folders.copy():
            with contextlib.suppress(OSError):
                paths.update(
                    os.path.join(folder, name) for name in os.listdir(folder) if _UNSEEN.search(name)
                )
        for path in paths:
            with contextlib.suppress(OSError):
                if not path.startswith(self._root + "/") and stat.S_ISREG((status := os.stat(path)).st_mode):
                    yield path, status


def _stamp(status: os.stat_result) -> Stamp:
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Files, folders and links."""
    pending = [top]
    while pending:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for entry in list(os.scandir(pending.pop())):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    is_kept = stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
                    if is_kept and entry.name != "__pycache__":
                        yield entry.path, status
                        pending += [entry.path] * stat.S_ISDIR(status.st_mode)


def _move_writers_to_the_end(paths: set[str]) -> None:
    for descriptor in map(int, os.listdir("/proc/self/fd") if paths else []):
        with contextlib.suppress(OSError):
            is_writer = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if is_writer and os.readlink(f"/proc/self/fd/{descriptor}") in paths:
                os.lseek(descriptor, 0, os.SEEK_END)
