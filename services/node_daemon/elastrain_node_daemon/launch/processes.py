"""Starts a user's code as plain processes: behind its walls, with its variables and its packages."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from elastrain.base import tracing
from elastrain.base.home import private_folder
from elastrain.v1.node_service_pb2 import Assignment
from elastrain_kit.job_folders import JobFolders
from elastrain_node_daemon.launch.environment import environment_of, with_own_variables
from elastrain_node_daemon.launch.launcher import Launcher, Ready, Report, limits_of, owner_of
from elastrain_node_daemon.packages import environments
from elastrain_node_daemon.packages.inventory import libraries, libraries_of
from elastrain_node_daemon.packages.pip_settings import uv_variables
from elastrain_node_daemon.sandbox import cgroups
from elastrain_node_daemon.sandbox.accounts import hand_over
from elastrain_node_daemon.sandbox.isolation import Owner
from elastrain_node_daemon.sandbox.process_tree import ProcessTree
from elastrain_node_daemon.sandbox.walls import Walls


@dataclass(frozen=True)
class ProcessLauncher(Launcher):
    package_caches: Path
    cgroups: cgroups.Cgroups | None

    def prepare(
        self, tree: ProcessTree, assignment: Assignment, should_stop: Callable[[], bool], report: Report
    ) -> Ready:
        self._hand_over(tree, assignment)
        installed = self._install(tree, assignment, should_stop) if assignment.spec.requirements else None
        found = libraries_of(python) if (python := assignment.spec.python) else libraries(installed)
        return Ready(found, functools.partial(self._start, tree, installed))

    def _install(self, tree: ProcessTree, assignment: Assignment, should_stop: Callable[[], bool]) -> Path:
        """Returns the environment that holds its packages."""
        owner, spec = owner_of(assignment), assignment.spec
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
            walls=self._walls(tree, assignment, cache),
            secrets=list(spec.secrets.values()),
        )

    def _start(
        self, tree: ProcessTree, installed: Path | None, assignment: Assignment, command: Sequence[str]
    ) -> None:
        owner, folders = owner_of(assignment), JobFolders(tree.job_root)
        inherited = self.inheritance.for_jobs() | self._of_its_account(owner, tree)
        env = environment_of(assignment, inherited, folders, tracing.current_traceparent(), installed)
        caches = [self._cache_of(owner)] if installed else []
        walls = self._walls(tree, assignment, *caches).showing(tree.inputs)
        limits, counter = limits_of(assignment), None
        if self.cgroups and any(limits):
            tree.make_cgroups(self.cgroups.plan(tree.name, limits))
            counter = cgroups.kill_counter(self.cgroups.memory / tree.name) if limits.memory_bytes else None
        tree.start(command, env, folders.work, self.grace_seconds, walls, kill_counter=counter)

    def _walls(self, tree: ProcessTree, assignment: Assignment, *caches: Path) -> Walls:
        """Under the daemon's account, a job could lift its own limits, or kill another through its cgroup."""
        owner, mounts = owner_of(assignment), self._mounts_of(assignment)
        walls = self.isolation.walls_for(owner, tree.job_root, *caches, folders=mounts)
        is_a_stranger = walls.account is None and not self.isolation.is_trusted(owner)
        must_guard = self.cgroups and (is_a_stranger or any(limits_of(assignment)))
        return walls.showing(Path("/sys/fs/cgroup")) if must_guard else walls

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
