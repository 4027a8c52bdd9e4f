"""What a job sees of its node. This plans it, and `confinement.py` builds it."""

import os
import pwd
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

_MAX_LINKS = 40  # as in the kernel


class Mount(NamedTuple):
    kind: Literal["hide", "link", "read", "write"]
    path: str
    source: str = ""


@dataclass(frozen=True)
class Walls:
    account: int | None = None
    """None keeps the daemon's."""
    mounts: Sequence[Mount] = ()
    own_processes: bool = False
    """It sees no process but its own. This needs mounts."""
    umask: int | None = None

    def showing(self, folder: Path) -> "Walls":
        """With a hidden folder made readable, if it exists. Without mounts, its modes have to do."""
        if not (self.mounts and folder.exists()):
            return self
        return replace(self, mounts=[*self.mounts, Mount("read", str(folder), str(_real(folder)))])


NO_WALLS = Walls()


def plan_mounts(
    hidden: Iterable[Path],
    readable: Iterable[Path],
    writable: Mapping[Path, Path],
    pinned: Iterable[Path] = (),
) -> list[Mount]:
    """The deepest rule for a path counts. `writable` maps where the job sees a folder to where it is.

    A `pinned` folder stays as it is, but cannot be renamed.
    """
    covers = {_real(path) for path in hidden} - {Path("/")}
    mounts = {Mount("hide", str(path)) for path in covers}
    for path in readable:
        # A script's folder is on sys.path, and may be the very home that is to be hidden.
        if (real := _real(path)) not in covers and (_is_inside(real, covers) or _may_change(real)):
            mounts.add(Mount("read", str(real), str(real)))
        mounts.update(link for link in _links_on_the_way(path) if _is_inside(Path(link.path), covers))
    for path, source in writable.items():
        mounts.add(Mount("write", str(_real(path)), str(_real(source))))
        mounts.update(link for link in _links_on_the_way(path) if _is_inside(Path(link.path), covers))
    ruled = {Path(mount.path) for mount in mounts}
    mounts.update(Mount("write", str(path), str(path)) for path in pinned if not _is_inside(path, ruled))
    return in_order(mounts)


def in_order(mounts: Iterable[Mount]) -> list[Mount]:
    return sorted(mounts, key=lambda mount: (mount.path.count("/"), mount))


def install_paths(variables: Mapping[str, str]) -> list[Path]:
    """What a job needs in order to run this Python, and the libraries and certificates that it is told of."""
    searched = sys.path if sys.flags.safe_path else sys.path[1:]
    named = [
        path
        for name, value in variables.items()
        if name in ("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "PIP_FIND_LINKS")
        or name.endswith(("_CERT_FILE", "_CERT_DIR", "_CA_BUNDLE"))
        for path in value.split(":")
    ]
    paths = {
        sys.executable,
        sys.prefix,
        sys.base_prefix,
        *searched,
        os.path.dirname(os.path.dirname(__file__)),
        *named,
    }
    return sorted(Path(path) for path in paths if os.path.isabs(path) and os.path.exists(path))


def outermost(paths: Collection[Path]) -> list[Path]:
    """Less those that lie in another and lead nowhere else, since each costs a mount."""
    return [path for path in paths if path != _real(path) or not set(path.parents).intersection(paths)]


def personal_folders() -> list[Path]:
    """Where the daemon's account keeps its keys, and the files that its shell runs."""
    homes = [os.path.expanduser("~")]
    with suppress(KeyError):
        homes.append(pwd.getpwuid(os.geteuid()).pw_dir)
    own = [
        Path(path)
        for path in homes
        if os.path.isdir(path) and not os.stat(path).st_mode & stat.S_ISVTX  # HOME=/tmp is no home
    ]
    return own + [Path(os.environ[name]) for name in ("XDG_RUNTIME_DIR", "SSH_AUTH_SOCK") if os.getenv(name)]


def private_entries(folders: Iterable[Path]) -> Iterator[Path]:
    """What only this account may use: its agents' and terminals' sockets, its tickets and its own files."""
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
                    if is_private or (stat.S_ISSOCK(status.st_mode) and not status.st_mode & stat.S_IWOTH):
                        yield Path(entry.path)


def closed_folders(paths: Iterable[Path]) -> set[Path]:
    """The folders above these that other accounts cannot pass through."""
    ways = {way for path in paths for way in (path, _real(path))}
    above = {parent for way in ways for parent in way.parents}
    return {folder for folder in above if os.path.exists(folder) and not folder.stat().st_mode & stat.S_IXOTH}


def movable_folders(paths: Iterable[Path]) -> set[Path]:
    """The folders above these that this account could rename, and so put others in their place."""
    above = {parent for path in paths for parent in _real(path).parents[:-1]}
    return {folder for folder in above if os.access(folder.parent, os.W_OK)}


def _may_change(path: Path) -> bool:
    """Under root, jobs have accounts that own nothing of the install."""
    return os.geteuid() != 0 and os.access(path, os.W_OK)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_inside(path: Path, folders: Collection[Path]) -> bool:
    return path in folders or any(parent in folders for parent in path.parents)


def _links_on_the_way(path: Path) -> Iterator[Mount]:
    for _ in range(_MAX_LINKS):
        link = next((part for part in [*reversed(path.parents), path] if os.path.islink(part)), None)
        if link is None:
            return
        target = os.readlink(link)
        yield Mount("link", str(link), target)
        path = Path(os.path.normpath(link.parent / target), path.relative_to(link))
