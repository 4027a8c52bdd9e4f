"""From a folder on disk to entries."""

import contextlib
import hashlib
import io
import os
import re
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from elastrain.v1.folder_pb2 import FolderEntry

PERMISSIONS = 0o777  # setuid and the like are never carried to another account

_ESCAPE, _SURROGATE = 0xEF00, 0xDC00
_ESCAPED = re.compile("[\uef80-\uefff]")
_NEEDS_ESCAPE = re.compile("[\uef80-\uefff\udc80-\udcff]")


class Openable(Protocol):
    def open(self, mode: Literal["rb"], /) -> io.BufferedReader: ...


Source = Openable | bytes
"""Where a blob's content is."""


def in_entry(name: str) -> str:
    """A path as a FolderEntry holds it. A name on Linux is any bytes, but a proto's text is UTF-8."""
    if name.isascii():
        return name
    text = os.fsencode(name).decode(errors="surrogateescape")
    return _NEEDS_ESCAPE.sub(
        lambda found: "".join(chr(_ESCAPE + byte) for byte in found[0].encode(errors="surrogateescape")), text
    )


def on_disk(path: str) -> str:
    """An entry's path or link target, as the `os` module takes it."""
    if path.isascii():
        return path
    text = _ESCAPED.sub(lambda found: chr(_SURROGATE + ord(found[0]) - _ESCAPE), path)
    return os.fsdecode(text.encode(errors="surrogateescape"))


def digest_of(source: Source) -> str:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class Listing:
    """Entries without digests, so that nothing large has been read yet. Paths are as in the entries."""

    entries: list[FolderEntry] = field(default_factory=list)
    files: dict[str, os.stat_result] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # path -> why
    special: list[str] = field(default_factory=list)  # pipes, sockets and devices

    def add_file(self, path: str, status: os.stat_result) -> None:
        executable, mode = bool(status.st_mode & stat.S_IXUSR), status.st_mode & PERMISSIONS
        self.entries.append(
            FolderEntry(path=path, size_bytes=status.st_size, executable=executable, mode=mode)
        )
        self.files[path] = status


def list_folder(root: Path, skip: Callable[[str, bool], bool] = lambda path, is_folder: False) -> Listing:
    """Files, folders and links. No link is followed. `skip` is told each path, and whether it is a folder."""
    listing, root = Listing(), root.resolve()
    for path, status in _walk(root, skip, listing.unreadable):
        if stat.S_ISDIR(status.st_mode):
            listing.entries.append(FolderEntry(path=path, mode=status.st_mode & PERMISSIONS))
        elif stat.S_ISREG(status.st_mode):
            listing.add_file(path, status)
        elif stat.S_ISLNK(status.st_mode):
            with contextlib.suppress(FileNotFoundError):
                target = _portable_target(root / on_disk(path), root)
                listing.entries.append(FolderEntry(path=path, link_target=in_entry(target)))
        else:
            listing.special.append(path)
    return listing


def _portable_target(link: Path, root: Path) -> str:
    """A link to something in `root` must work wherever that is unpacked. Any other keeps its text."""
    if os.path.exists(link) and (target := link.resolve()).is_relative_to(root):
        return os.path.relpath(target, link.parent)
    return os.readlink(link)


def _walk(
    root: Path, skip: Callable[[str, bool], bool], unreadable: dict[str, str]
) -> Iterator[tuple[str, os.stat_result]]:
    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            with os.scandir(root / on_disk(prefix)) as scan:
                found = sorted(scan, key=lambda each: each.name)
        except OSError as error:
            unreadable[prefix.rstrip("/") or "."] = str(error.strerror).lower()
            continue
        for each in found:
            path = prefix + in_entry(each.name)
            try:
                if skip(path, each.is_dir(follow_symlinks=False)):
                    continue
                status = os.lstat(each.path)
            except FileNotFoundError:
                continue
            except OSError as error:
                unreadable[path] = str(error.strerror).lower()
                continue
            yield path, status
            if stat.S_ISDIR(status.st_mode):
                pending.append(path + "/")
