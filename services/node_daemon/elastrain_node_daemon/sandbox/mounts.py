"""The folders that a node's admin lets jobs mount, and the checks that keep a mount inside them."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from elastrain.base.errors import ElastrainError, InvalidInputError
from elastrain.base.mounts import Mount, parse_mount
from elastrain_node_daemon.sandbox import confinement


class Allowed(NamedTuple):
    mount: Mount
    real: Path
    """Where it led when the daemon started."""


@dataclass(frozen=True)
class Granted:
    """A mount that has passed the checks."""

    within: Allowed
    path: Path
    """Where the job sees it."""
    source: Path
    """It has no link in it."""
    is_writable: bool

    @property
    def real_path(self) -> Path:
        """`path`, with the admin's own links followed."""
        return self.within.real / self.path.relative_to(self.within.mount.path)


def allowed_folders(
    mounts: Iterable[Mount], state: Sequence[Path], personal: Sequence[Path]
) -> list[Allowed]:
    """None may overlap the cluster's `state`, or hold one of the daemon's `personal` folders."""
    allowed = [Allowed(mount, Path(mount.path).resolve()) for mount in mounts]
    for mount, real in allowed:
        if not real.is_dir():
            raise InvalidInputError(f"--allow-mount: {mount.path} is not a folder.")
        for private in (each.resolve() for each in (*state, *personal)):
            if private.is_relative_to(real):
                raise InvalidInputError(
                    f"--allow-mount: {mount.path} holds {private}, which jobs must not see."
                )
        if any(real.is_relative_to(each.resolve()) for each in state):
            raise InvalidInputError(f"--allow-mount: {mount.path} lies among files that jobs must not see.")
    return allowed


def grant(text: str, allowed: Sequence[Allowed], account: int | None) -> Granted:
    asked = parse_mount(text)
    problem = "is not among the folders that the node's admin allows"
    for within in (each for each in allowed if each.mount.allows(asked)):
        source = Path(os.path.realpath(within.real / asked.path.relative_to(within.mount.path)))
        above = [folder for folder in source.parents if folder.is_relative_to(within.real)]
        if not source.is_relative_to(within.real):
            problem = f"leads out of {within.mount.path} through a link"
        elif source == within.real and asked.path != within.mount.path:
            problem = f"is a link to {within.mount.path}. Mount that"
        elif not all(_may_enter(folder, account) for folder in above):  # a mount would pass them by
            problem = "lies in a folder that the job's account may not enter"
        elif not os.path.isdir(source):
            problem = "is not a folder on the node"
        else:
            return Granted(within, Path(asked.path), source, asked.is_writable)
    raise ElastrainError(f"Its mount {asked.path} {problem}.")


@contextlib.contextmanager
def held_in_place(granted: Granted) -> Iterator[Path]:
    """A path that leads to the folder for as long as an engine needs it, whatever is renamed. It takes root.

    An engine follows links, and another job could swap one in after the check.
    """
    # Not in the node's folder, whose deletion would take the admin's files along after a crash in here.
    private = Path(tempfile.mkdtemp(prefix="elastrain-mount-", dir="/run"))
    with contextlib.ExitStack() as stack:
        stack.callback(private.rmdir)
        (place := private / "folder").mkdir()
        stack.callback(place.rmdir)
        stack.callback(os.close, source := confinement.open_without_links(str(granted.source)))
        stack.callback(confinement.unbind, str(place))
        confinement.bind(f"/proc/self/fd/{source}", str(place), is_writable=granted.is_writable)
        yield place


def _may_enter(folder: Path, account: int | None) -> bool:
    if account is None or not os.path.isdir(folder):
        return True
    status = folder.stat()
    owners = stat.S_IXUSR if status.st_uid == account else stat.S_IXGRP if status.st_gid == account else 0
    return bool(status.st_mode & (owners or stat.S_IXOTH))
