"""From a folder on disk to entries."""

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

_ESCAPE, _SURROGATE = 0xEF00, 0xDC00
_ESCAPED = re.compile("[\uef80-\uefff]")
_NEEDS_ESCAPE = re.compile("[\uef80-\uefff\udc80-\udcff]")


class Openable(Protocol):
    def open(self, mode: Literal["rb"], /) -> io.BufferedReader: ...


Source = Openable | bytes
"""Where a blob's content is."""


def in_entry(name: str) -> str:
    """A path of this machine as a FolderEntry holds it. A name on Linux is any bytes, and a field is UTF-8."""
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
    """Entries without digests, so that nothing large has been read yet."""

    entries: list[FolderEntry] = field(default_factory=list)
    files: dict[str, os.stat_result] = field(default_factory=dict)
    unusable: dict[str, str] = field(default_factory=dict)  # path -> why


def list_folder(root: Path, skip: Callable[[str, bool], bool] = lambda path, is_folder: False) -> Listing:
    """Files, folders and the links that stay inside `root`. No link is followed."""
    listing = Listing()
    for path, status in _walk(root, skip, listing.unusable):
        if stat.S_ISDIR(status.st_mode):
            listing.entries.append(FolderEntry(path=path))
        elif stat.S_ISREG(status.st_mode):
            executable = bool(status.st_mode & stat.S_IXUSR)
            listing.entries.append(FolderEntry(path=path, size_bytes=status.st_size, executable=executable))
            listing.files[path] = status
        elif stat.S_ISLNK(status.st_mode):
            link, target = root.resolve() / path, Path(os.path.realpath(root / path))
            if not os.path.exists(link):
                listing.unusable[path] = "a link to nothing"
            elif not target.is_relative_to(root.resolve()):
                listing.unusable[path] = "a link out of the folder"
            else:
                listing.entries.append(
                    FolderEntry(path=path, link_target=os.path.relpath(target, link.parent))
                )
        else:
            listing.unusable[path] = "not a file"
    return listing


def _walk(
    root: Path, skip: Callable[[str, bool], bool], unusable: dict[str, str]
) -> Iterator[tuple[str, os.stat_result]]:
    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            names = sorted(os.listdir(root / prefix))
        except OSError as error:
            unusable[prefix or "."] = str(error.strerror).lower()
            continue
        for name in names:
            path = prefix + name
            try:
                path.encode()
                status = (root / path).lstat()
            except UnicodeError:
                unusable[os.fsencode(path).decode(errors="replace")] = "a name that is not UTF-8"
                continue
            except OSError as error:
                unusable[path] = str(error.strerror).lower()
                continue
            is_folder = stat.S_ISDIR(status.st_mode)
            if not skip(path, is_folder):
                yield path, status
                if is_folder:
                    pending.append(path + "/")
