"""A Unix account for each user, where the daemon is root. They are bare numbers, in no password file."""

import contextlib
import ctypes
import grp
import itertools
import json
import logging
import os
import pwd
import subprocess
import sys
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

from elastrain.errors import InvalidInputError
from elastrain.home import home, private_folder, write_private

log = logging.getLogger(__name__)

_IDS = range(20_000, 60_000)  # within what a container without root can map
_NOBODY = 65534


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


def accounts_if_isolating(node_folder: Path, wanted: bool | None) -> Accounts | None:
    """With no wish either way, a daemon isolates users wherever their jobs would still run."""
    if wanted and os.geteuid() != 0:
        raise InvalidInputError("--isolate-users: only a daemon that runs as root can do that.")
    if wanted is False or os.geteuid() != 0:
        return None
    if not _nobody_can(sys.executable, "-c", "import elastrain"):
        problem = f"Other accounts cannot run {sys.executable}. Install Elastrain where all can read it."
        log.warning("%s%s", "" if wanted else "Every user's jobs run as root here. ", problem)
        if not wanted:
            return None
    ours = [private_folder(node_folder / "workers"), private_folder(node_folder / "packages"), node_folder]
    for folder in [*ours, *(each for each in node_folder.parents if each.is_relative_to(home()))]:
        folder.chmod(folder.stat().st_mode | 0o011)
    if _nobody_can("/bin/sh", "-c", 'cd "$0"', str(node_folder / "workers")):
        return Accounts(node_folder)
    problem = f"Other accounts cannot pass through the folders above {home()}. Set ELASTRAIN_HOME elsewhere."
    if wanted:
        raise InvalidInputError(f"--isolate-users: {problem}")
    log.warning("Every user's jobs run as root here. %s", problem)
    return None


def hand_over(folder: Path, account: int) -> None:
    """The folder itself comes last, since the account can change it from then on."""
    for parent, folders, files in os.walk(folder):
        for name in [*folders, *files]:
            os.chown(Path(parent, name), account, account, follow_symlinks=False)
    os.chown(folder, account, account)


@contextlib.contextmanager
def with_rights_of(account: int | None) -> Iterator[None]:
    """For this thread alone. A link in the job's folder then leads nowhere that the job could not go."""
    libc = ctypes.CDLL(None)
    if account is not None:
        libc.setfsgid(account)
        libc.setfsuid(account)
    try:
        yield
    finally:
        if account is not None:
            libc.setfsuid(os.geteuid())
            libc.setfsgid(os.getegid())


def _nobody_can(*command: str) -> bool:
    try:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return not subprocess.call(command, user=_NOBODY, group=_NOBODY, extra_groups=[], cwd="/", **quiet)  # type: ignore[arg-type]
    except OSError:
        return False


def _is_taken(number: int) -> bool:
    for look_up in (pwd.getpwuid, grp.getgrgid):
        with contextlib.suppress(KeyError):
            look_up(number)
            return True
    return False
