"""Starts a user's code on this node: behind its walls, with its variables and its packages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from elastrain.base import tracing
from elastrain.base.errors import ElastrainError
from elastrain.base.home import private_folder
from elastrain.v1.node_service_pb2 import Assignment
from elastrain_kit.job_folders import JobFolders
from elastrain_node_daemon.launch import seed_check
from elastrain_node_daemon.launch.environment import environment_of, with_own_variables
from elastrain_node_daemon.launch.inheritance import Inheritance
from elastrain_node_daemon.packages import environments
from elastrain_node_daemon.packages.pip_settings import uv_variables
from elastrain_node_daemon.sandbox.accounts import hand_over
from elastrain_node_daemon.sandbox.isolation import Isolation, Owner
from elastrain_node_daemon.sandbox.process_tree import ProcessTree


@dataclass(frozen=True)
class Launcher:
    isolation: Isolation
    inheritance: Inheritance
    package_caches: Path
    grace_seconds: float

    def make_folder(self, folder: Path, assignment: Assignment) -> None:
        """A worker's folder, with a job root that is ready for its files."""
        account = self.isolation.account_of(_owner_of(assignment))
        folder.mkdir(mode=0o700)
        if account is not None:
            (folder / "account").write_text(str(account))
        for name in ("", "home", "tmp"):
            (ProcessTree(folder).job_root / name).mkdir(mode=0o700)
        if account is not None:
            folder.chmod(0o711)

    def prepare(
        self, tree: ProcessTree, assignment: Assignment, should_stop: Callable[[], bool]
    ) -> Path | None:
        """Once its files are in place. Returns the environment that holds its packages, if it has any."""
        owner, spec = _owner_of(assignment), assignment.spec
        if (account := self.isolation.account_of(owner)) is not None:
            hand_over(tree.job_root, account)
        if refusal := seed_check.refusal(spec, JobFolders(tree.job_root)):
            raise ElastrainError(refusal)
        if not spec.requirements:
            return None
        cache, work = self._cache_of(owner), JobFolders(tree.job_root).work
        inherited = self.inheritance.for_installs() | self._of_its_account(owner, tree)
        pip_settings = uv_variables({**spec.env, **spec.secrets, "PIP_CONFIG_FILE": "/dev/null"})
        env = with_own_variables(inherited | pip_settings, spec)
        # The installer must see the node's packages, and not the modules that the job adds.
        env = {name: value for name, value in env.items() if not name.startswith("PYTHON")}
        env |= {name: value for name, value in inherited.items() if name.startswith("PYTHON")}
        return environments.environment_for(
            work / spec.requirements,
            cache,
            should_stop,
            env,
            workdir=work,
            walls=self.isolation.walls_for(owner, tree.job_root, cache),
            secrets=list(spec.secrets.values()),
        )

    def start(
        self, tree: ProcessTree, assignment: Assignment, command: Sequence[str], installed: Path | None
    ) -> None:
        owner, folders = _owner_of(assignment), JobFolders(tree.job_root)
        inherited = self.inheritance.for_jobs() | self._of_its_account(owner, tree)
        env = environment_of(assignment, inherited, folders, tracing.current_traceparent(), installed)
        caches = [self._cache_of(owner)] if installed else []
        walls = self.isolation.walls_for(owner, tree.job_root, *caches).showing(tree.inputs)
        tree.start(command, env, folders.work, self.grace_seconds, walls)

    def _of_its_account(self, owner: Owner, tree: ProcessTree) -> dict[str, str]:
        if self.isolation.is_trusted(owner):
            env = self.inheritance.of_the_account()
        else:
            env = {"HOME": str(tree.job_root / "home"), "USER": owner.name, "LOGNAME": owner.name}
        if temporary := self.isolation.temporary_folder:
            env["TMPDIR"] = str(temporary)
        return env

    def _cache_of(self, owner: Owner) -> Path:
        """One for each user, since their code can change it and their packages may be private."""
        account = self.isolation.account_of(owner)
        name = f"user-{owner.name}" if account is None else f"account-{account}"
        cache = private_folder(private_folder(self.package_caches) / name)
        if account is not None and cache.stat().st_uid != account:
            hand_over(cache, account)
        return cache


def _owner_of(assignment: Assignment) -> Owner:
    return Owner(assignment.user, assignment.user_is_admin)
