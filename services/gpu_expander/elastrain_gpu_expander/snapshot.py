"""What a decision is made from, and what it yields."""

import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from elastrain_gpu_expander.speeds import Speeds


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
    draining: bool = False


@dataclass(frozen=True)
class User:
    weight: float = 1.0
    quota: int | None = None
    recent_devices: float = 0.0
    """How many devices the user has held on average, with older use counting less."""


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
    urgent: bool = False
    """Granted by an admin: its minimum comes before everyone's share."""
    gpus: int = 1
    threads: int = 1
    gpu_types: tuple[str, ...] = ()
    needed_bytes: int = 0
    exact: bool = True
    device_type: str = ""
    workers: tuple[Worker, ...] = ()
    """The chief first, and last the one that is least missed."""
    speeds: Speeds = field(default_factory=Speeds, compare=False)
    steps_done: float = 0.0
    steps_left: float | None = None
    device_seconds: float = 0.0
    """What it has used so far."""
    seconds_allowed: float | None = None
    """What is left of its time limit."""
    start_seconds: float = 30.0
    """From the start of a worker to its first step."""
    pause_seconds: float = 1.0
    """How long all stand still for a live resize."""
    waiting_since: float = 0.0
    """When its latest wait for workers began."""
    held_since: float = 0.0
    """When that wait ended, if it has workers."""
    sized_at: float = 0.0
    """When it last got workers. 0 if its owner has asked for another size since."""

    @cached_property
    def staying(self) -> tuple[Worker, ...]:
        return tuple(worker for worker in self.workers if not worker.stopping)

    @cached_property
    def floor(self) -> int:
        """The least that it runs with. That is under its minimum after a loss, or a resize upwards."""
        return min(self.min_workers, len(self.staying)) if self.staying else self.min_workers

    @property
    def needs(self) -> tuple[object, ...]:
        """Equal for jobs whose minimums fit in the same places."""
        devices = self.gpus, self.gpu_types, self.device_type, self.needed_bytes, self.exact
        return self.min_workers, self.threads, *devices

    def takes(self, device_type: str) -> bool:
        if self.device_type and device_type != self.device_type:
            return False
        return not self.gpu_types or _is_named(device_type, self.gpu_types)

    def suits(self, device: Device) -> bool:
        return self.needed_bytes <= (device.offered_bytes or 0) and self.takes(device.type)


@lru_cache(maxsize=4096)
def _is_named(device_type: str, names: tuple[str, ...]) -> bool:
    # "A10" names an "NVIDIA A10", but not an "NVIDIA A100-SXM4-80GB".
    return any(
        re.search(rf"(?<![a-z0-9]){re.escape(name.lower())}(?![a-z0-9])", device_type.lower())
        for name in names
    )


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
    """Empty: the last one still holds."""
    queue_place: int = 0
    """From 1, for a job that waits and could run here."""
