"""What a decision is made from, and what it yields."""

import math
import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Device:
    id: str
    type: str
    offered_bytes: int | None = None


@dataclass(frozen=True)
class Node:
    name: str
    cpus: int
    devices: tuple[Device, ...]


@dataclass(frozen=True)
class User:
    weight: float = 1.0
    quota: int | None = None


@dataclass(frozen=True)
class Worker:
    id: int
    node: str
    device_ids: tuple[str, ...]
    stopping: bool = False


@dataclass(frozen=True)
class Job:
    id: str
    user: str
    min_workers: int = 1
    max_workers: int = 1
    """0 for a job that only holds what it has until that is gone."""
    logical_workers: int = 1
    live: bool = True
    resumable: bool = False
    priority: int = 0
    gpus: int = 1
    threads: int = 1
    gpu_types: tuple[str, ...] = ()
    needed_bytes: int = 0
    exact: bool = True
    device_type: str = ""
    workers: tuple[Worker, ...] = ()
    """The chief first, and last the one that is least missed."""

    @property
    def staying(self) -> tuple[Worker, ...]:
        return tuple(worker for worker in self.workers if not worker.stopping)

    def suits(self, device: Device) -> bool:
        if self.device_type and device.type != self.device_type:
            return False
        if self.needed_bytes > (device.offered_bytes or 0):
            return False
        # "A10" names an "NVIDIA A10", but not an "NVIDIA A100-SXM4-80GB".
        return not self.gpu_types or any(
            re.search(rf"(?<![a-z0-9]){re.escape(name.lower())}(?![a-z0-9])", device.type.lower())
            for name in self.gpu_types
        )

    def sizes(self) -> list[int]:
        """The sizes worth having. A live step is as slow as the worker with the most parts."""
        return [
            size
            for size in range(max(self.min_workers, 1), self.max_workers + 1)
            if size == self.min_workers
            or not self.live
            or math.ceil(self.logical_workers / size) < math.ceil(self.logical_workers / (size - 1))
        ]


@dataclass(frozen=True)
class Snapshot:
    users: dict[str, User]
    nodes: tuple[Node, ...]
    """Only those that are online."""
    jobs: tuple[Job, ...]
    """Oldest first."""


@dataclass(frozen=True)
class Placement:
    node: str
    devices: tuple[Device, ...]


@dataclass
class Change:
    start: list[Placement] = field(default_factory=list)
    stop: list[int] = field(default_factory=list)
    reason: str = ""
