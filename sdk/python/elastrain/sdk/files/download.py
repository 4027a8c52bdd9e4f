"""Writing a job's files into a folder of the user's, without harm to what the user keeps there.

A record in ELASTRAIN_HOME says what earlier downloads wrote into each folder. Only such a file is replaced,
and only while it is as the download left it.
"""

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from elastrain.base.blobs.listing import PERMISSIONS, digest_of, on_disk
from elastrain.base.blobs.transfer import CHUNK_BYTES, mode_of
from elastrain.base.errors import ConflictError, ElastrainError
from elastrain.base.home import home, write_private
from elastrain.v1.folder_pb2 import FolderEntry

RECORD_FORMAT = 1
EARLIER_RUNS = "earlier-runs"

_FOLDER, _SPECIAL = "a folder", "a special file"
_STAGING = ".elastrain-download-"

Fetch = Callable[[Sequence[FolderEntry], Path], None]
"""Writes files into an empty folder."""


class Origin(NamedTuple):
    source: str
    """What tells this job's outputs from any other's, and from its checkpoint or its code."""
    run: int


class _Written(NamedTuple):
    content: str
    source: str
    run: int


def download(
    entries: Sequence[FolderEntry], root: Path, fetch: Fetch, origin: Origin, *, overwrite: bool = False
) -> list[Path]:
    """Returns the paths of the files. None of them is touched until all have arrived whole."""
    if not entries:
        return []
    root.mkdir(parents=True, exist_ok=True)
    with _record_of(root) as record:
        folder = _Folder(root, record, origin)
        folder.set_other_runs_apart()
        wanted = _with_their_folders(entries)
        stale = folder.differing(wanted, overwrite)
        with _staging(root) as staging:
            # Under numbers, or TensorBoard would find the event files here too.
            files = [
                FolderEntry(
                    path=str(n), digest=entry.digest, size_bytes=entry.size_bytes, mode=mode_of(entry)
                )
                for n, entry in enumerate(stale)
                if entry.digest
            ]
            if files:
                fetch(files, staging)
            for number, entry in enumerate(stale):
                folder.put(entry, staging / str(number))
    return [root / on_disk(entry.path) for entry in entries if entry.digest or entry.link_target]


class _Folder:
    def __init__(self, root: Path, record: dict[str, _Written], origin: Origin) -> None:
        self._root, self._record, self._origin = root, record, origin

    def set_other_runs_apart(self) -> None:
        """What was fetched before the job started again goes where the cluster keeps that run's files."""
        for path, written in list(self._record.items()):
            is_of_another_run = written.source == self._origin.source and written.run != self._origin.run
            if is_of_another_run and not path.startswith(f"{EARLIER_RUNS}/") and self._is_ours(path):
                apart = f"{EARLIER_RUNS}/{written.run}/{path}"
                if not os.path.lexists(self._place(apart)) or self._is_ours(apart):
                    self._place(apart).parent.mkdir(parents=True, exist_ok=True)
                    self._place(path).replace(self._place(apart))
                    self._record[apart] = self._record.pop(path)
                    with contextlib.suppress(OSError):  # it stops at the first folder that is not empty
                        os.removedirs(self._place(path).parent)

    def differing(self, entries: Sequence[FolderEntry], overwrite: bool) -> list[FolderEntry]:
        """Those that are still to be written. It refuses if one would replace something of the user's."""
        stale, in_the_way, new_folders = [], [], set()
        for entry in entries:
            is_in_new_folder = entry.path.rpartition("/")[0] in new_folders
            there = None if is_in_new_folder else _content_at(self._place(entry.path))
            is_ours = entry.path in self._record and self._record[entry.path].content == there
            if there == _content_of(entry):
                if is_ours:
                    self._note(entry)
                continue
            stale.append(entry)
            new_folders.add(entry.path)
            if there == _FOLDER and os.listdir(self._place(entry.path)):
                raise ConflictError(
                    f"{self._place(entry.path)} is a folder, where the job has a file. Name another folder."
                )
            if there not in (None, _FOLDER) and not is_ours and not overwrite:
                in_the_way.append(on_disk(entry.path))
        if in_the_way:
            more = f" and {len(in_the_way) - 5} more" if len(in_the_way) > 5 else ""
            raise ConflictError(
                f"Refused to replace {', '.join(in_the_way[:5])}{more} in {self._root}: no download left "
                "that there. Name another folder, or give --overwrite."
            )
        return stale

    def put(self, entry: FolderEntry, fetched: Path) -> None:
        place = self._place(entry.path)
        if _content_of(entry) == _FOLDER:
            place.unlink(missing_ok=True)
            place.mkdir(mode_of(entry))
            self._record.pop(entry.path, None)
            return
        if entry.link_target:
            fetched.symlink_to(on_disk(entry.link_target))
        if os.path.isdir(place) and not place.is_symlink():
            place.rmdir()
        if entry.digest and entry.path in self._record and _has_grown(place, fetched):
            _extend(place, fetched)
        else:
            fetched.replace(place)
        self._note(entry)

    def _note(self, entry: FolderEntry) -> None:
        self._record[entry.path] = _Written(_content_of(entry), *self._origin)

    def _is_ours(self, path: str) -> bool:
        return path in self._record and self._record[path].content == _content_at(self._place(path))

    def _place(self, path: str) -> Path:
        return self._root / on_disk(path)


def _with_their_folders(entries: Sequence[FolderEntry]) -> list[FolderEntry]:
    """Each after its folder. Since every folder is an entry, no path can lead through a link."""
    by_path = {entry.path: entry for entry in entries}
    for path in list(by_path):
        if {"", ".", ".."} & set(path.split("/")):
            raise ElastrainError(f"Refused to write {on_disk(path)}, which leads out of its folder.")
        while (path := path.rpartition("/")[0]) and path not in by_path:
            by_path[path] = FolderEntry(path=path)
        if path and _content_of(by_path[path]) != _FOLDER:
            raise ElastrainError(f"Refused to write into {on_disk(path)}, which the job left as no folder.")
    return [by_path[path] for path in sorted(by_path)]


def _content_of(entry: FolderEntry) -> str:
    return entry.digest or (f"a link to {on_disk(entry.link_target)}" if entry.link_target else _FOLDER)


def _content_at(place: Path) -> str | None:
    try:
        mode = place.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISLNK(mode):
        return f"a link to {os.readlink(place)}"
    return digest_of(place) if stat.S_ISREG(mode) else _FOLDER if stat.S_ISDIR(mode) else _SPECIAL


def _has_grown(place: Path, fetched: Path) -> bool:
    """A file with a second name is not changed in place: that name may be the user's copy."""
    if (
        place.is_symlink()
        or not place.is_file()
        or place.stat().st_nlink > 1
        or not os.access(place, os.W_OK)
    ):
        return False
    with place.open("rb") as old, fetched.open("rb") as new:
        return all(chunk == new.read(len(chunk)) for chunk in iter(lambda: old.read(CHUNK_BYTES), b""))


def _extend(place: Path, fetched: Path) -> None:
    """TensorBoard and `tail -f` keep a file open, and would never see one that replaces it."""
    size = place.stat().st_size
    place.chmod(fetched.stat().st_mode & PERMISSIONS | stat.S_IWUSR)
    try:
        with place.open("ab") as old, fetched.open("rb") as new:
            new.seek(size)
            shutil.copyfileobj(new, old)
    except BaseException:
        os.truncate(place, size)
        raise
    shutil.copymode(fetched, place)
    fetched.unlink()


@contextlib.contextmanager
def _staging(root: Path) -> Iterator[Path]:
    """On the same disk, so that a file is put in its place in one step."""
    import psutil

    for left in root.glob(f"{_STAGING}*"):
        pid = left.name.removeprefix(_STAGING)
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):  # a download was killed
            shutil.rmtree(left, ignore_errors=True)
    staging = root / f"{_STAGING}{os.getpid()}"
    staging.mkdir(0o700, exist_ok=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _place_of_record(root: Path) -> Path:
    return home() / "downloads" / f"{digest_of(os.fsencode(root.resolve()))}.json"


@contextlib.contextmanager
def _record_of(root: Path) -> Iterator[dict[str, _Written]]:
    """Without a record nothing is lost: the next download only refuses more."""
    path = _place_of_record(root)
    record: dict[str, _Written] = {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if (saved := json.loads(path.read_bytes()))["format"] == RECORD_FORMAT:
            record = {name: _Written(*written) for name, written in saved["files"].items()}
    try:
        yield record
    finally:
        with contextlib.suppress(OSError, ElastrainError):
            write_private(path, json.dumps({"format": RECORD_FORMAT, "files": record}), durable=False)
