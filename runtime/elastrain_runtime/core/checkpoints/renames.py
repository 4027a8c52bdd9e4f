"""A resumed script has another worker folder, and may name its own by the time.

Its files go with the names.
"""

import os
import re
from collections.abc import Iterable, Mapping

_MAX_TEXT = 4096
_MIN_STAMP = 6


def may_be_a_path(text: str) -> bool:
    return 0 < len(text) < _MAX_TEXT and "\n" not in text and "\0" not in text


def naming_files(texts: Mapping[str, str], root: str, files: Iterable[str]) -> dict[str, str]:
    """Those that these files' paths may have been made from. Any other could be a password."""
    paths = "\n".join(os.path.join(root, each) for each in files)
    stems = {place: os.path.normpath(text.partition("{")[0] or "\0") for place, text in texts.items()}
    return {place: texts[place] for place, stem in stems.items() if stem in paths}


class Renames:
    def __init__(self, root: str) -> None:
        self._root = root
        self._prefixes: dict[str, str] = {}
        self._stamps: dict[str, str] = {}
        """Such as a time, which can stand anywhere in a path."""

    def learn(self, old_root: str, then: Mapping[str, str], now: Mapping[str, str]) -> None:
        """From the texts that the same objects held then and hold now."""
        if old_root:
            self._prefixes[old_root] = self._root
        for place in then.keys() & now.keys():
            if self.of(then[place]) != now[place]:
                old, new = _differing_prefixes(then[place], now[place])
                if "/" not in old and len(old) >= _MIN_STAMP and not new.startswith(old):
                    self._stamps[old] = new
                if old and new:
                    self._prefixes[old] = new
                    if not os.path.isabs(old):
                        work = os.getcwd().replace(self._root, old_root or self._root, 1)
                        self._prefixes[os.path.normpath(os.path.join(work, old))] = os.path.abspath(new)

    def of(self, text: str) -> str:
        text = self._under_its_new_prefix(text)
        for old, new in self._stamps.items():
            text = text.replace(old, new)
        return text

    def _under_its_new_prefix(self, text: str) -> str:
        for old in sorted(self._prefixes, key=len, reverse=True):
            if text.startswith(old) and (
                len(text) == len(old) or text[len(old)] in "-_./" or old[-1] in "-_./"
            ):
                return self._prefixes[old] + text[len(old) :]
        return text


def _differing_prefixes(old: str, new: str) -> tuple[str, str]:
    """Up to the end of the last name that differs, or to a field such as `{epoch}` in that name."""
    shared_end = os.path.commonprefix([old[::-1], new[::-1]])[::-1]  # noqa: RUF071
    rest = len(shared_end) - len(re.split("[/{]", shared_end)[0])
    return old[: len(old) - rest], new[: len(new) - rest]
