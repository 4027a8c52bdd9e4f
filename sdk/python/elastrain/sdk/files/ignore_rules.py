"""What git ignores, and what .elastrainignore files say on top of that.

Dulwich matches the patterns, and reads git's settings and index. Paths are absolute, and bytes as in git.
"""

import bisect
import codecs
import contextlib
import functools
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dulwich.config import ConfigFile, StackedConfig
from dulwich.ignore import Pattern, default_user_ignore_filter_path, read_ignore_patterns
from dulwich.wildmatch import MalformedPattern

from elastrain.base.errors import InvalidInputError
from elastrain.base.readers.text_file import decode_text, read_bytes

OWN_FILE = ".elastrainignore"
MAX_FILE_BYTES = 1024 * 1024
MAX_PATTERNS = 10_000


@dataclass(frozen=True)
class _File:
    folder: bytes  # from which its patterns count, with a "/" at the end
    patterns: Sequence[Pattern]

    @functools.cached_property
    def ways_in(self) -> list[Pattern]:
        """For `!runs/*/best.h5`, the folders `/runs` and `/runs/*`."""
        asked = [each.pattern[1:].strip(b"/").split(b"/") for each in self.patterns if not each.is_exclude]
        return _compiled([b"/" + b"/".join(names[:n]) for names in asked for n in range(1, len(names))])


class _Repository:
    def __init__(self, top: Path) -> None:
        self._top = top
        try:
            shared = _shared_git_folder(top)
            own = [ConfigFile.from_path(shared / "config")] if os.path.isfile(shared / "config") else []
            config = StackedConfig([*own, *StackedConfig.default_backends()])
            self.ignores_case = bool(config.get_boolean(b"core", b"ignorecase", False))
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"Cannot tell what git ignores in {top}: {error}.") from None
        of_the_user = top / os.path.expanduser(default_user_ignore_filter_path(config))
        self.files = _read(of_the_user, top, self) + _read(shared / "info/exclude", top, self)

    def tracks(self, path: bytes, is_folder: bool) -> bool:
        """No rule hides a file that has been added, nor the folders on the way to it."""
        wanted = path + b"/"
        following = self._tracked[(at := bisect.bisect_left(self._tracked, wanted)) : at + 1]
        return any(each.startswith(wanted) if is_folder else each == wanted for each in following)

    @functools.cached_property
    def _tracked(self) -> list[bytes]:
        from dulwich.repo import Repo

        # Dulwich has no common base for its errors. Without the index, more is left out, and that is said.
        with contextlib.suppress(Exception), Repo(self._top) as repository:
            return sorted(_with_slash(self._top) + path + b"/" for path in repository.open_index())
        return []


@dataclass(frozen=True)
class Rules:
    """Those that hold for what is directly in one folder."""

    _gits: tuple[_File, ...] = ()  # the last has the last word
    _own: tuple[_File, ...] = ()
    _repository: _Repository | None = None
    _folder_is_ignored: bool = False

    @staticmethod
    def of(root: Path) -> "Rules":
        """With those of its parents, up to the top of its repository. The folder itself always counts."""
        folders = [root, *root.parents]
        top = next((number for number, folder in enumerate(folders) if _is_repository(folder)), 0)
        return functools.reduce(Rules._with_files_of, folders[top::-1], Rules())

    def within(self, folder: Path) -> "Rules":
        """For a folder in this one."""
        path = os.fsencode(folder)
        is_ignored = not _deciding(self._own, path, True) and self._git_excludes(path, True)
        return replace(self, _folder_is_ignored=is_ignored)._with_files_of(folder)

    def ignore(self, path: bytes, is_folder: bool) -> bool:
        if pattern := _deciding(self._own, path, is_folder):
            return pattern.is_exclude
        if not self._git_excludes(path, is_folder):
            return False
        leads_to_a_wish = is_folder and any(
            way.matches(path.removeprefix(file.folder), True) for file in self._own for way in file.ways_in
        )
        return not (leads_to_a_wish or (self._repository and self._repository.tracks(path, is_folder)))

    def ask_for(self, path: bytes, is_folder: bool) -> bool:
        """Whether a `!` line of .elastrainignore names it. One that ends in a bare `*` names nothing."""
        return any(
            not pattern.is_exclude
            and pattern.pattern[1:].rstrip(b"/").rpartition(b"/")[2].strip(b"*")
            and pattern.matches(path.removeprefix(file.folder), is_folder)
            for file in self._own
            for pattern in file.patterns
        )

    def _git_excludes(self, path: bytes, is_folder: bool) -> bool:
        if self._folder_is_ignored:
            return True
        pattern = _deciding(self._gits, path, is_folder)
        return bool(pattern and pattern.is_exclude)

    def _with_files_of(self, folder: Path) -> "Rules":
        gits, repository = self._gits, self._repository
        if _is_repository(folder):  # as in a submodule, where the outer rules end
            repository = _Repository(folder)
            gits = repository.files
        gits += _read(folder / ".gitignore", folder, repository)
        own = self._own + _read(folder / OWN_FILE, folder, None)
        return replace(self, _gits=gits, _own=own, _repository=repository)


def _deciding(files: Sequence[_File], path: bytes, is_folder: bool) -> Pattern | None:
    for file in reversed(files):
        relative = path.removeprefix(file.folder)
        for pattern in reversed(file.patterns):
            if pattern.matches(relative, is_folder):
                return pattern
    return None


def _read(path: Path, folder: Path, repository: _Repository | None) -> tuple[_File, ...]:
    if not os.path.isfile(path):
        return ()
    data = read_bytes(path, MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)
    if b"\0" in data:  # UTF-16, as PowerShell's `>` writes it
        data = decode_text(data).encode()
    if b"\n" not in data:
        data = data.replace(b"\r", b"\n")
    lines = list(read_ignore_patterns(io.BytesIO(data)))
    if len(lines) > MAX_PATTERNS:
        raise InvalidInputError(f"{path} has more than the limit of {MAX_PATTERNS:,} patterns.")
    return (_File(_with_slash(folder), _compiled(lines, bool(repository and repository.ignores_case))),)


def _compiled(lines: Sequence[bytes], ignore_case: bool = False) -> list[Pattern]:
    def well_formed() -> Iterator[Pattern]:
        for line in lines:
            with contextlib.suppress(MalformedPattern):  # git passes over these in silence
                yield Pattern(line, ignore_case)

    return list(well_formed())


def _is_repository(folder: Path) -> bool:
    return os.path.isfile(folder / ".git") or os.path.isfile(folder / ".git/HEAD")


def _shared_git_folder(top: Path) -> Path:
    """In a worktree or a submodule, `.git` is a file that names it."""
    folder = top / ".git"
    if folder.is_file():
        folder = top / os.fsdecode(folder.read_bytes().removeprefix(b"gitdir:").strip())
    if os.path.isfile(folder / "commondir"):
        folder /= os.fsdecode((folder / "commondir").read_bytes().strip())
    return folder


def _with_slash(folder: Path) -> bytes:
    return os.path.join(os.fsencode(folder), b"")
