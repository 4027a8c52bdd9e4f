"""The launchers of a node, and which of them a job gets."""

from dataclasses import dataclass

from elastrain.base.errors import ElastrainError
from elastrain.v1.cluster_pb2 import Node
from elastrain.v1.job_pb2 import JobSpec
from elastrain_node_daemon.launch.containers import ContainerLauncher
from elastrain_node_daemon.launch.launcher import Launcher
from elastrain_node_daemon.launch.processes import ProcessLauncher


@dataclass(frozen=True)
class Launchers:
    processes: ProcessLauncher
    containers: ContainerLauncher | None

    def of(self, spec: JobSpec) -> Launcher:
        if not spec.image:
            return self.processes
        if not self.containers:  # its daemon has been restarted since it was placed
            raise ElastrainError("The node no longer runs containers.")
        return self.containers

    def offer(self) -> Node:
        """What the scheduler must know of them."""
        return Node(
            admins_only=bool(self.processes.isolation.obstacle),
            container_engine=self.containers.engine.name if self.containers else "",
            mounts=[str(each.mount) for each in self.processes.allowed_mounts],
            has_cgroups=self.processes.cgroups is not None,
        )
