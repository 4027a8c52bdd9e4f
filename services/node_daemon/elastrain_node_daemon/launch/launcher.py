"""What starts a user's code on this node. There are two: one for plain processes, and one for containers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from elastrain.base.errors import ElastrainError
from elastrain.v1.node_service_pb2 import Assignment, Libraries, ReportWorkerRequest, ReportWorkerResponse
from elastrain_kit.job_folders import JobFolders
from elastrain_node_daemon.devices.capacity import core_count
from elastrain_node_daemon.launch import seed_check
from elastrain_node_daemon.launch.inheritance import Inheritance
from elastrain_node_daemon.sandbox import mounts
from elastrain_node_daemon.sandbox.accounts import hand_over
from elastrain_node_daemon.sandbox.cgroups import Limits
from elastrain_node_daemon.sandbox.isolation import Isolation, Owner
from elastrain_node_daemon.sandbox.process_tree import ProcessTree

Report = Callable[[ReportWorkerRequest], ReportWorkerResponse]


class Ready(NamedTuple):
    """A worker that has all that it needs."""

    libraries: Libraries | None
    """None if the node cannot tell."""
    start: Callable[[Assignment, Sequence[str]], None]
    """It takes the latest assignment, which has the worker's peers, and the command."""


@dataclass(frozen=True)
class Launcher(ABC):
    """Either leaves its worker to a keeper, so ProcessTree stops it, and tells how it ended."""

    isolation: Isolation
    inheritance: Inheritance
    allowed_mounts: Sequence[mounts.Allowed]
    grace_seconds: float

    def make_folder(self, folder: Path, assignment: Assignment) -> None:
        """A worker's folder, with a job root that is ready for its files."""
        account = self._account_of(assignment)
        folder.mkdir(mode=0o700)
        if account is not None:
            (folder / "account").write_text(str(account))
        for name in ("", "home", "tmp"):
            (ProcessTree(folder).job_root / name).mkdir(mode=0o700)
        if account is not None:
            folder.chmod(0o711)

    @abstractmethod
    def prepare(
        self, tree: ProcessTree, assignment: Assignment, should_stop: Callable[[], bool], report: Report
    ) -> Ready:
        """Once its files are in place, this gets its packages or its image. Raises ElastrainError."""

    def _account_of(self, assignment: Assignment) -> int | None:
        return self.isolation.account_of(owner_of(assignment))

    def _hand_over(self, tree: ProcessTree, assignment: Assignment) -> None:
        if (account := self._account_of(assignment)) is not None:
            hand_over(tree.job_root, account)
        if refusal := seed_check.refusal(assignment.spec, JobFolders(tree.job_root)):
            raise ElastrainError(refusal)

    def _mounts_of(self, assignment: Assignment) -> list[mounts.Granted]:
        account = self._account_of(assignment)
        return [mounts.grant(text, self.allowed_mounts, account) for text in assignment.spec.mounts]


def owner_of(assignment: Assignment) -> Owner:
    return Owner(assignment.user, assignment.user_is_admin)


def limits_of(assignment: Assignment) -> Limits:
    """A data worker books one CPU. Engines and kernels refuse a limit above what the daemon has."""
    cpus = min(assignment.spec.cpus, 1) if assignment.data_worker else assignment.spec.cpus
    return Limits(cpus if cpus < core_count() else 0, assignment.spec.memory_bytes)
