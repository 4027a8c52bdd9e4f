"""A requirements file and those that it includes, with `${NAME}` expanded as pip does it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from elastrain.base.errors import ElastrainError
from elastrain.base.readers.text_file import read_text

MAX_FILE_BYTES = 1024 * 1024
MAX_FILES = 100

_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(.+)")
_FIND_LINKS = re.compile(r"(-f|--find-links)[\s=]*(.+)")
_VARIABLE = re.compile(r"\$\{(\w+)\}")


class RequirementsFile:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() in (".yml", ".yaml"):
            raise ElastrainError("It is a conda file. List its pip packages in a requirements.txt.")
        self._path = path
        self._files: dict[Path, tuple[Path, list[str]]] = {}
        self._has_variables = False
        self.lines = list(self._read(path))
        """Each with its file's folder, less comments, and followed by the lines that it includes."""

    def for_uv(self) -> tuple[str, list[int]]:
        """A path, and the descriptors that it needs. uv expands a variable only in a URL, so it gets copies.

        They are in memory, since a value can be a secret.
        """
        if not self._has_variables:
            return os.path.join(".", os.path.relpath(self._path)), []
        copies = {path: os.memfd_create("requirements") for path in self._files}

        def moved(folder: Path, line: str) -> str:
            if included := _included(folder, line):
                is_constraint = line.startswith(("-c", "--constraint"))
                return f"{'-c' if is_constraint else '-r'} /dev/fd/{copies[included.resolve()]}"
            if (links := _FIND_LINKS.fullmatch(line)) and os.path.exists(folder / links[2]):
                return f"-f {(folder / links[2]).absolute().as_uri()}"
            return line

        for path, (folder, lines) in self._files.items():
            with open(copies[path], "w", encoding="utf-8", closefd=False) as copy:
                copy.writelines(f"{moved(folder, line)}\n" for line in lines)
        return f"/dev/fd/{copies[self._path.resolve()]}", list(copies.values())

    def _read(self, path: Path) -> Iterator[tuple[Path, str]]:
        if path.resolve() in self._files:
            return
        if len(self._files) == MAX_FILES:
            raise ElastrainError(f"It includes more than the limit of {MAX_FILES} files.")
        if not path.is_file():
            raise ElastrainError(f"There is no file {os.path.relpath(path)} in the working directory.")
        written = read_text(path, MAX_FILE_BYTES).replace("\\\n", "").split("\n")
        lines = [_VARIABLE.sub(self._value, re.sub(r"(^|\s)#.*", "", line)).strip() for line in written]
        self._files[path.resolve()] = path.parent, lines
        for line in filter(None, lines):
            yield path.parent, line
            if included := _included(path.parent, line):
                yield from self._read(included)

    def _value(self, variable: re.Match[str]) -> str:
        self._has_variables = True
        if variable[1] == "PROJECT_ROOT":  # uv's own
            return os.getenv("PROJECT_ROOT") or os.getcwd()
        if variable[1] not in os.environ:
            raise ElastrainError(f"It uses {variable[0]}, which is not set. Give it with --env or --secret.")
        return os.environ[variable[1]]


def _included(folder: Path, line: str) -> Path | None:
    include = _INCLUDE.fullmatch(line)
    return folder / include[2].strip("\"'") if include and "://" not in line else None
