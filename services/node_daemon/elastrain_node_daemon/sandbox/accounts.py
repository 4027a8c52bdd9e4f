"""A Unix account for each user, where the daemon is root. They are bare numbers, in no password file."""

import contextlib
import grp
import itertools
import json
import os
import pwd
import threading
import zlib
from pathlib import Path

from elastrain.base.home import home, private_folder, write_private

_IDS = range(20_000, 60_000)  # within what a container without root can map


class Accounts:
    """An account's group has the same number."""

    def __init__(self, node_folder: Path) -> None:
        self._file = node_folder / "accounts.json"
        self._lock = threading.Lock()

    def id_of(self, user: str) -> int:
        with self._lock:
            known: dict[str, int] = json.loads(self._file.read_bytes()) if self._file.exists() else {}
            if user not in known:
                first = zlib.crc32(user.encode()) % len(_IDS)  # so that nodes mostly agree
                candidates = itertools.chain(_IDS[first:], _IDS[:first])
                known[user] = next(n for n in candidates if n not in known.values() and not _is_taken(n))
                write_private(self._file, json.dumps(known))
            return known[user]


def open_passage(node_folder: Path) -> int:
    """For jobs without a view of their own: other accounts can pass through to their folders, and can read
    nothing on the way, neither now nor later. Returns the umask that this process had."""
    ends = [private_folder(node_folder / "workers"), private_folder(node_folder / "packages")]
    way = [node_folder, *(each for each in node_folder.parents if each.is_relative_to(home()))]
    umask = os.umask(0o077)
    for folder in way:
        for entry in folder.iterdir():
            # The other nodes of this home need their passage too.
            if not (entry.is_symlink() or entry in (*way, *ends) or "nodes" in (folder.name, entry.name)):
                with contextlib.suppress(FileNotFoundError):
                    entry.chmod(entry.stat().st_mode & ~0o077)
    for folder in (*way, *ends):
        folder.chmod(0o711)
    return umask


def hand_over(folder: Path, account: int) -> None:
    """The folder itself comes last, since the account can change it from then on. No link is followed."""
    pending = [str(folder)]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                os.chown(entry.path, account, account, follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    os.chown(folder, account, account)


def _is_taken(number: int) -> bool:
    for look_up in (pwd.getpwuid, grp.getgrgid):
        with contextlib.suppress(KeyError):
            look_up(number)
            return True
    return False
