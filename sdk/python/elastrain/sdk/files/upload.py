"""Which files of a working directory go to the cluster."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from elastrain.base.blobs.listing import PERMISSIONS, Listing, Source, digest_of, list_folder, on_disk
from elastrain.base.errors import InvalidInputError
from elastrain.base.home import home
from elastrain.base.units import format_excess, format_size
from elastrain.sdk.files.credentials import is_credential
from elastrain.sdk.files.ignore_rules import OWN_FILE, Rules
from elastrain.v1.folder_pb2 import Folder, FolderEntry

MAX_UPLOAD_BYTES = 1024**3
MAX_UPLOAD_ENTRIES = 50_000

_NEVER_SENT = {".git", ".venv", "__pycache__", ".ipynb_checkpoints", "elastrain-outputs"}


@dataclass(frozen=True)
class Upload:
    root: Path
    listing: Listing = field(default_factory=Listing)
    ignored: list[str] = field(default_factory=list)
    credentials: list[str] = field(default_factory=list)
    broken_links: list[str] = field(default_factory=list)

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self.listing.entries)

    @property
    def file_count(self) -> int:
        return len(self.listing.files)

    def remarks(self) -> list[str]:
        """What was left out, as sentences."""
        how = f" A line `!PATH` in {OWN_FILE} sends one."
        kinds = [
            ("since they hold keys or passwords", self.credentials, 20, f" Use --secret for a value.{how}"),
            ("as ignored", self.ignored, 5, how),
            ("as links to nothing", self.broken_links, 5, ""),
            ("as pipes, sockets or devices", self.listing.special, 5, ""),
        ]
        return [f"Left out {why}: {_some(paths, most)}.{hint}" for why, paths, most, hint in kinds if paths]

    def blobs(self) -> tuple[str, dict[str, Source]]:
        """The Folder's digest, and the content of it and of each file."""
        folder = Folder(entries=self.listing.entries)
        sources: dict[str, Source] = {}
        for entry in folder.entries:
            if entry.path in self.listing.files:
                path = self.root / on_disk(entry.path)
                try:
                    entry.digest = digest_of(path)
                except OSError as error:
                    raise InvalidInputError(f"{path}: {error.strerror}.") from None
                entry.mode |= 0o600  # the copy is the job's own, to change
                sources[entry.digest] = path
        content = folder.SerializeToString(deterministic=True)
        return digest_of(content), sources | {digest_of(content): content}


def select_upload(root: Path) -> Upload:
    """Refuses, rather than let a job run without a file that the user may count on."""
    upload = _Selection(root.resolve()).made()
    for path, why in upload.listing.unreadable.items():
        raise InvalidInputError(
            f"Cannot read {upload.root / on_disk(path)}: {why}. If the job does not need it, "
            f"write `{_as_pattern(path)}` in {OWN_FILE}."
        )
    if upload.size_bytes > MAX_UPLOAD_BYTES:
        sizes: Counter[str] = Counter()
        for entry in upload.listing.entries:
            sizes[entry.path.split("/")[0]] += entry.size_bytes
        largest = [(path, format_size(size)) for path, size in sizes.most_common(3)]
        raise _too_large(upload.root, format_excess(upload.size_bytes, MAX_UPLOAD_BYTES), largest)
    return upload


class _Selection:
    """One walk through the folder, and through each folder outside that the user has asked for."""

    def __init__(self, root: Path) -> None:
        self._upload = Upload(root)
        self._root = root
        self._home = home().resolve()
        self._rules = {"": Rules.of(root)}  # by folder
        self._kept: Counter[str] = Counter()  # by the first name in the path
        self._count = 0

    def made(self) -> Upload:
        listing = self._upload.listing
        links, stranded = self._add_folder(""), []
        listed = {"."} | {entry.path for entry in listing.entries}
        while links:
            link = links.pop()
            place = self._root / on_disk(link.path)
            target = posixpath.normpath(posixpath.join(posixpath.dirname(link.path), link.link_target))
            if target in listed:
                listing.entries.append(link)
            elif not os.path.exists(place) and Path(os.path.realpath(place)).is_relative_to(self._root):
                self._upload.broken_links.append(link.path)  # such as an editor's lock
            elif os.path.isdir(place) and self._rules_for(link.path).ignore(os.fsencode(place), True):
                self._upload.ignored.append(link.path)  # `data/` is meant for a link to a folder too
            elif not (self._is_asked_for(link.path) and self._can_follow(place)):
                stranded.append(link)
            elif place.is_dir():
                self._rules[link.path] = self._rules_for(link.path).within(place)
                listing.entries.append(FolderEntry(path=link.path, mode=place.stat().st_mode & PERMISSIONS))
                known = len(listing.entries)
                links += self._add_folder(f"{link.path}/")
                listed |= {link.path, *(entry.path for entry in listing.entries[known:])}
            else:
                listing.add_file(link.path, place.stat())
        if stranded:
            raise self._refusal(stranded[::-1])
        return self._upload

    def _add_folder(self, prefix: str) -> list[FolderEntry]:
        """Returns its links, which are not added yet."""
        found = list_folder(
            self._root / on_disk(prefix), lambda path, is_folder: self._skip(prefix + path, is_folder)
        )
        for entry in found.entries:
            entry.path = prefix + entry.path
        listing = self._upload.listing
        listing.entries += [entry for entry in found.entries if not entry.link_target]
        listing.files |= {prefix + path: status for path, status in found.files.items()}
        listing.unreadable |= {prefix + path: why for path, why in found.unreadable.items()}
        listing.special += [prefix + path for path in found.special]
        return [entry for entry in found.entries if entry.link_target]

    def _skip(self, path: str, is_folder: bool) -> bool:
        place, rules = self._root / on_disk(path), self._rules_for(path)
        if place.name in _NEVER_SENT or (is_folder and self._is_never_sent(place)):
            return True
        shown = path + "/" if is_folder else path
        if rules.ignore(os.fsencode(place), is_folder):
            self._upload.ignored.append(shown)
            return True
        if is_credential(place, is_folder) and not rules.ask_for(os.fsencode(place), is_folder):
            self._upload.credentials.append(shown)
            return True
        if is_folder:
            self._rules[path] = rules.within(place)
        self._kept[path.partition("/")[0]] += 1
        self._count += 1
        if self._count > MAX_UPLOAD_ENTRIES:
            amount = f"more than the limit of {MAX_UPLOAD_ENTRIES:,} files and folders"
            raise _too_large(self._root, amount, self._kept.most_common(3))
        return False

    def _rules_for(self, path: str) -> Rules:
        return self._rules[posixpath.dirname(path)]

    def _is_never_sent(self, folder: Path) -> bool:
        is_environment = os.path.exists(folder / "pyvenv.cfg") or os.path.isdir(folder / "conda-meta")
        return is_environment or folder.resolve() == self._home

    def _is_asked_for(self, link: str) -> bool:
        """By its own name or by a folder's that it is in."""
        paths = [link.rsplit("/", up)[0] for up in range(link.count("/") + 1)]
        places = {path: self._root / on_disk(path) for path in paths}
        return any(
            self._rules_for(path).ask_for(os.fsencode(place), os.path.isdir(place))
            for path, place in places.items()
        )

    def _can_follow(self, link: Path) -> bool:
        target = Path(os.path.realpath(link))
        is_endless = link.parent.resolve().is_relative_to(target)
        is_there = os.path.isfile(target) or os.path.isdir(target)
        return is_there and not is_endless and not target.is_relative_to(self._home)

    def _refusal(self, links: Sequence[FolderEntry]) -> InvalidInputError:
        first, line = links[0], _as_pattern(links[0].path)
        more = f" The same holds for {_some([each.path for each in links[1:]], 5)}." if links[1:] else ""
        can_follow = self._can_follow(self._root / on_disk(first.path))
        send = f"`!{line}` to send what it leads to, or " if can_follow else ""
        return InvalidInputError(
            f"{on_disk(first.path)} is a link to {on_disk(first.link_target)}, which is not among the files "
            f"to upload. In {self._root / OWN_FILE}, write {send}`{line}` to leave it out. "
            f"A job can read a shared disk by its full path.{more}"
        )


def _as_pattern(path: str) -> str:
    return re.sub(r"[*?\[\\]|^[#!]| $", r"\\\g<0>", on_disk(path))


def _some(paths: Sequence[str], most: int) -> str:
    more = f" and {len(paths) - most:,} more" if len(paths) > most else ""
    return ", ".join(map(on_disk, paths[:most])) + more


def _too_large(root: Path, amount: str, largest: Sequence[tuple[str, object]]) -> InvalidInputError:
    names = ", ".join(f"{on_disk(path)} ({size})" for path, size in largest)
    return InvalidInputError(
        f"{root} holds {amount}. The largest: {names}. Name what the job does not need in {OWN_FILE}."
    )
