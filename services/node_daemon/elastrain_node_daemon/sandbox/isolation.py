"""How this node keeps users apart, and the walls that each job gets."""

import enum
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from elastrain.base import home
from elastrain.base.errors import ElastrainError, InvalidInputError
from elastrain_node_daemon.sandbox import walls
from elastrain_node_daemon.sandbox.accounts import Accounts, open_passage
from elastrain_node_daemon.sandbox.mounts import Granted
from elastrain_node_daemon.sandbox.process_tree import ProcessTree
from elastrain_node_daemon.sandbox.walls import Mount, Walls

_NOBODY = 65534
_SHARED_MEMORY = Path("/dev/shm")
_PLACES_OF_SOCKETS = [Path(each) for each in ("/tmp", "/var/tmp", "/run", "/run/user")]


class Method(enum.Enum):
    ACCOUNTS_AND_NAMESPACES = "Each user has an account, and each worker its own view of files and processes."
    NAMESPACES = "Each worker has its own view of files and processes."
    ACCOUNTS = "Each user has an account."
    NONE = "Every job can reach all that the daemon can."


@dataclass(frozen=True)
class Owner:
    name: str
    is_admin: bool


@dataclass(frozen=True)
class Isolation:
    method: Method
    accounts: Accounts | None = None
    state: Sequence[Path] = ()
    """The cluster's files, which no job sees."""
    install: Sequence[Path] = ()
    shared: Sequence[Path] = ()
    """What the admin shows to jobs although it lies in a hidden folder."""
    trusts_admins: bool = True
    """An admin's job keeps the daemon's account and home, like a program that they start themselves."""
    umask: int | None = None
    obstacle: str = ""
    """Why users cannot be kept apart, unless the admin has declined that."""

    def warnings(self) -> list[str]:
        if self.obstacle:
            return [
                f"This node takes only admins' jobs. {self.obstacle} --no-isolate-users lets in everyone's."
            ]
        return []

    def is_trusted(self, owner: Owner) -> bool:
        return self.method is Method.NONE or (owner.is_admin and self.trusts_admins)

    def account_of(self, owner: Owner) -> int | None:
        return self.accounts.id_of(owner.name) if self.accounts and not self.is_trusted(owner) else None

    @property
    def temporary_folder(self) -> Path | None:
        """Where jobs that share an account each see their own `tmp`. Sockets need a path as short as this."""
        return home.own_folder_in(home.HOMES_PLACE) if self.method is Method.NAMESPACES else None

    @property
    def gives_own_views(self) -> bool:
        return self.method not in (Method.NONE, Method.ACCOUNTS)

    def require_open_to(self, owner: Owner) -> None:
        if self.obstacle and not owner.is_admin:
            raise ElastrainError(f"It takes only admins' jobs. {self.obstacle}")

    def walls_for(
        self, owner: Owner, job_root: Path, *also_writable: Path, folders: Sequence[Granted] = ()
    ) -> Walls:
        """Of an allowed folder that it has a mount in, a job sees only its mounts, as a container would.

        So each lands in a new and empty folder, in which nobody can have put a link.
        """
        self.require_open_to(owner)
        if folders and not self.gives_own_views:
            raise ElastrainError(
                "It gives jobs no view of their own, so only one with an image can have mounts."
            )
        planned = self._walls(owner, self.account_of(owner), job_root, also_writable, folders)
        shown = [
            Mount("write" if each.is_writable else "read", str(each.real_path), str(each.source))
            for each in folders
        ]
        return replace(planned, mounts=walls.in_order({*planned.mounts, *shown}))

    def _walls(
        self,
        owner: Owner,
        account: int | None,
        job_root: Path,
        more: Sequence[Path],
        folders: Sequence[Granted] = (),
    ) -> Walls:
        plain = Walls(account, umask=self.umask if account is None else 0o077)
        if not self.gives_own_views:
            return plain
        allowed = [Path(each.within.mount.path) for each in folders]
        # One that is mounted whole gets no cover, since its mount would bring that along.
        covered = [root for root, each in zip(allowed, folders, strict=True) if root != each.path]
        hidden, writable = [*self.state, *covered], {path: path for path in (job_root, *more)}
        if temporary := self.temporary_folder:
            writable[temporary] = job_root / "tmp"
            hidden.append(home.own_folder_in(str(_SHARED_MEMORY)))
            hidden += home.noted_homes()
        if self.is_trusted(owner):
            own = [path for path in self.install if any(map(path.is_relative_to, hidden))]
            return replace(plain, mounts=walls.plan_mounts(hidden, own, writable))
        hidden += walls.personal_folders()
        writable |= {path: path for path in self.shared}
        pinned: set[Path] = set()
        if account is not None:
            hidden += walls.closed_folders([*self.install, *writable, *allowed])
        else:
            pinned = walls.movable_folders([*hidden, *self.install])
            hidden += [
                Path("/tmp/.X11-unix"),
                *walls.private_entries({*_PLACES_OF_SOCKETS, *home.home().parents}),
            ]
            # For each user and not each worker, since NCCL joins a job's workers through it.
            memory = home.own_folder_in(str(_SHARED_MEMORY))
            writable[_SHARED_MEMORY] = home.private_folder(memory / f"user-{owner.name}")
        mounts = walls.plan_mounts(hidden, [*self.install, *allowed], writable, pinned)
        return replace(plain, mounts=mounts, own_processes=True)

    def try_out(self, node_folder: Path) -> str:
        """Starts Python as a user's job would. Returns what went wrong, if anything did."""
        account = _NOBODY if self.accounts else None
        with tempfile.TemporaryDirectory(prefix="trial-", dir=node_folder) as folder:
            tree = ProcessTree(Path(folder))
            Path(folder).chmod(0o711)
            tree.job_root.mkdir(mode=0o755)
            tree.job_root.chmod(0o755)
            (tree.job_root / "tmp").mkdir()
            try:
                its_walls = self._walls(Owner("", False), account, tree.job_root, ())
            except (ElastrainError, OSError) as error:
                return str(error)
            env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONPATH") if name in os.environ}
            check = "import importlib.util as u; assert u.find_spec('elastrain'), 'Elastrain cannot be read'"
            tree.start([sys.executable, "-c", check], env, tree.job_root, 0, its_walls)
            tree.wait()
            end = tree.outcome()
            if not (end.code or end.node_error or end.lost):
                return ""
            said = end.node_error or tree.log.read_text(errors="replace").strip() or "Python was killed"
            return said.splitlines()[-1].split(": ", 1)[-1]


def state_of(node_folder: Path, hidden: Sequence[Path]) -> list[Path]:
    return [home.home(), node_folder, Path("~/.elastrain").expanduser(), *hidden]


def choose_isolation(
    node_folder: Path,
    wanted: bool | None,
    variables: Mapping[str, str],
    *,
    hidden: Sequence[Path] = (),
    shared: Sequence[Path] = (),
    is_embedded: bool = False,
) -> Isolation:
    """The strongest method that works here. `wanted` is what --isolate-users or its opposite says."""
    if wanted is False:
        return Isolation(Method.NONE)
    state = state_of(node_folder, hidden)
    for path in shared:
        if not path.exists():
            raise InvalidInputError(f"--share: there is no {path}.")
        if path.resolve().is_relative_to(home.home().resolve()):
            raise InvalidInputError(f"--share: {path} holds the cluster's own files.")
    install = walls.outermost(walls.install_paths(variables))
    is_root = os.geteuid() == 0
    # Root's daemon is somebody's own if it is their whole cluster, or lies in their private folders.
    is_personal = not is_root or is_embedded or bool(walls.closed_folders([*install, home.home()]))
    best = Isolation(
        Method.ACCOUNTS_AND_NAMESPACES if is_root else Method.NAMESPACES,
        Accounts(node_folder) if is_root else None,
        state,
        install,
        shared,
        trusts_admins=is_personal and not wanted,
    )
    if not (problem := best.try_out(node_folder)):
        return best
    obstacle = f"This account cannot use namespaces ({problem}). Allow user namespaces, or run as root."
    if is_root:  # as in a container, which may not mount
        obstacle = (
            f"Jobs cannot have namespaces ({problem}), and other accounts cannot run {sys.executable} or "
            f"pass through the folders above {home.home()}. Move both to where they can."
        )
        if not walls.closed_folders([*install, home.home()]):
            fallback = replace(best, method=Method.ACCOUNTS, umask=open_passage(node_folder))
            if not (problem := fallback.try_out(node_folder)):
                return fallback
            obstacle = f"Jobs cannot run under accounts of their own ({problem})."
    if wanted:
        raise InvalidInputError(f"--isolate-users: {obstacle}")
    return Isolation(Method.NONE, obstacle=obstacle)
