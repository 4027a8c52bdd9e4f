"""What a decision is made from, and what it yields."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from elastrain.base import job_spec
from elastrain_gpu_expander.model.throughput import Speeds

# Until a job has shown its own.
START_SECONDS = 30.0
PAUSE_SECONDS = 1.0


def _derived() -> Any:
    """A field that follows from the others, and is asked for too often to be a property."""
    return field(init=False, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Device:
    id: str
    type: str
    offered_bytes: int | None = None
    """All that may be granted on it. This can fall below what is."""
    overhead_bytes: int = 0
    """What a process takes outside its allocator."""
    memory_bytes: int = 0
    """0 where it is not known apart from the offer."""
    lost: bool = False
    size_bytes: int = _derived()
    is_crowded_out: bool = _derived()
    """Processes that are not ours have most of it, so it is no use to a job that counts on all of it."""

    def __post_init__(self) -> None:
        offer = self.offered_bytes
        object.__setattr__(self, "size_bytes", self.memory_bytes or offer or 1)
        object.__setattr__(self, "is_crowded_out", offer is not None and 2 * offer < self.memory_bytes)


@dataclass(frozen=True)
class Node:
    name: str
    cpus: int
    devices: tuple[Device, ...]
    draining: bool = False
    memory_bytes: int = 0
    """Less what frozen jobs hold. 0: not counted."""
    leased: bool = False
    frozen_bytes: int = 0

    @cached_property
    def sound_devices(self) -> tuple[Device, ...]:
        return tuple(device for device in self.devices if not device.lost)

    @cached_property
    def overhead_bytes(self) -> int:
        return max((device.overhead_bytes for device in self.sound_devices), default=0)


@dataclass(frozen=True)
class User:
    weight: float = 1.0
    quota: int | None = None
    recent_devices: float = 0.0
    """How many devices the user has held on average, with older use counting less."""
    revoked: bool = False
    budget_warning: str = ""
    """Set once their budget is used up."""


@dataclass(frozen=True, slots=True)
class Worker:
    id: int
    node: str
    device_ids: tuple[str, ...]
    stopping: bool = False
    grant_bytes: int = 0
    """On each of its devices."""
    shared: bool = False
    next_grant_bytes: int = 0
    """That of its successor, while it is being replaced by one with a smaller grant."""
    frozen_bytes: int = 0
    """The host memory that it would hold if it were frozen."""
    freezing: bool = False
    """It is stopping, but will keep that memory."""

    @property
    def share_bytes(self) -> int:
        """0 if it has its devices to itself."""
        return self.grant_bytes if self.shared else 0


@dataclass(frozen=True, slots=True)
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
    cpus: int = 1
    memory_bytes: int = 0
    """Host memory. Like `gpus` and `cpus`, for each worker."""
    gpu_types: tuple[str, ...] = ()
    needed_bytes: int = 0
    """The cap on each device. 0: it takes whole devices."""
    may_share: bool = True
    """False while the memory controller is down, since nobody then knows what else is on a card."""
    auto: bool = False
    """Its need is learnt."""
    pinned_node: str = ""
    barred_nodes: frozenset[str] = frozenset()
    """Those that take only admins' jobs, unless its owner is one, and those that have a `lack`."""
    lacks: frozenset[tuple[str, str]] = frozenset()
    """Nodes, each with what it lacks for this job: "containers" or "mounts"."""
    exact: bool = True
    device_type: str = ""
    other_types: tuple[str, ...] = ()
    """Those on which an exact job may add workers, though not its chief."""
    can_freeze: bool = False
    frozen: tuple[Worker, ...] = ()
    """The only places where it can go on. They have the id 0, like all workers that are yet to start."""
    workers: tuple[Worker, ...] = ()
    """The chief first, and last the one that is least missed."""
    speeds: Speeds = field(default_factory=Speeds, compare=False)
    steps_done: float = 0.0
    steps_left: float | None = None
    step_seconds: float = 0.0
    """At its latest size. It tells when the job ends, even where `speeds` are not to be compared."""
    device_seconds: float = 0.0
    """What it has used so far."""
    seconds_allowed: float | None = None
    """What is left of its time limit."""
    start_seconds: float = START_SECONDS
    """From the start of a worker to its first step."""
    pause_seconds: float = PAUSE_SECONDS
    """How long all stand still for a live resize."""
    submitted_at: float | None = None
    waiting_since: float = 0.0
    """When its latest wait for workers began."""
    claim: int = 0
    """Its number in the line for reservations, as the last decision left it. 0: it has none."""
    held_since: float = 0.0
    """When that wait ended, if it has workers."""
    sized_at: float = 0.0
    """When it last got workers. 0 if its owner has asked for another size since."""
    data_workers: tuple[Worker, ...] = ()
    min_data_workers: int = 0
    wanted_data_workers: int = 0
    wait_fraction: float = 0.0
    """The share of recent time that its trainers waited for input."""
    shares: bool = _derived()
    """Whether its new workers get shares of devices."""
    staying: tuple[Worker, ...] = _derived()
    floor: int = _derived()
    """The least that it runs with. That is under its minimum after a loss, or a resize upwards."""
    needs: tuple[object, ...] = _derived()
    """Equal for jobs whose minimums fit in the same places."""

    def __post_init__(self) -> None:
        staying = tuple([worker for worker in self.workers if not worker.stopping])
        devices = self.gpus, self.gpu_types, self.device_type, self.other_types, self.may_share, self.auto
        nodes = self.cpus, self.memory_bytes, self.pinned_node, self.barred_nodes, self.lacks
        needs = self.min_workers, self.needed_bytes, self.exact, self.frozen, *devices, *nodes
        object.__setattr__(self, "shares", self.needed_bytes > 0 and self.gpus > 0 and self.may_share)
        object.__setattr__(self, "staying", staying)
        object.__setattr__(self, "floor", min(self.min_workers, len(staying) or self.min_workers))
        object.__setattr__(self, "needs", needs)

    @property
    def is_being_tightened(self) -> bool:
        return bool(self.workers) and any(worker.next_grant_bytes for worker in self.workers)

    @property
    def kept_when_frozen(self) -> tuple[Worker, ...]:
        """A live job's chief lets the others go."""
        return self.staying[: 1 if self.live else None]

    @property
    def most_data_workers(self) -> int:
        return max(self.min_data_workers, self.wanted_data_workers)

    @property
    def staying_data_workers(self) -> tuple[Worker, ...]:
        return tuple(worker for worker in self.data_workers if not worker.stopping)

    @property
    def needs_but_for_size(self) -> tuple[object, ...]:
        """Without the number of workers, or their memory on a device."""
        return self.needs[2:]

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for waiting jobs of which the older always starts first."""
        backfill = self.resumable, self.seconds_allowed, self.device_seconds > 0, not self.workers
        return self.user, self.priority, self.urgent, backfill, self.needs

    def may_use(self, node: str) -> bool:
        return (not self.pinned_node or node == self.pinned_node) and node not in self.barred_nodes

    def takes(self, device_type: str) -> bool:
        if self.device_type and device_type != self.device_type and device_type not in self.other_types:
            return False
        return not self.gpu_types or job_spec.names_type(self.gpu_types, device_type)

    def fits(self, device: Device) -> bool:
        """Whether the device would have the memory, were it empty."""
        if device.offered_bytes is None:
            return self.auto or not self.needed_bytes
        return self.needed_bytes <= device.offered_bytes if self.needed_bytes else not device.is_crowded_out


@dataclass(frozen=True)
class Snapshot:
    users: dict[str, User]
    nodes: tuple[Node, ...]
    """Only those that are online."""
    jobs: tuple[Job, ...]
    """Oldest first."""
    pack: bool = False
    """Shares go on as few cards as can hold them, even while others are idle."""
    jobs_per_card: int = 4


@dataclass(frozen=True, slots=True)
class Placement:
    node: str
    devices: tuple[Device, ...]
    grant_bytes: int = 0
    cap_bytes: int = 0
    shared: bool = False


@dataclass(frozen=True)
class Regrant:
    worker_id: int
    grant_bytes: int
    cap_bytes: int


@dataclass(slots=True)
class Change:
    start: list[Placement] = field(default_factory=list)
    stop: list[int] = field(default_factory=list)
    reason: str = ""
    """Empty: the last one still holds."""
    queue_place: int = 0
    """From 1, for a job that waits and could run here."""
    regrants: list[Regrant] = field(default_factory=list)
    start_data_workers: list[str] = field(default_factory=list)
    """The node of each."""
    stop_data_workers: list[int] = field(default_factory=list)
    is_eviction: bool = False
    """The stop is for an urgent job, and so holds even if it loses work."""
    freezes: bool = False
    """The eviction freezes the job, which loses nothing."""
    claim: int = 0
    """To be handed back with the job in the next snapshot."""

    @property
    def acts(self) -> bool:
        return bool(
            self.start or self.stop or self.regrants or self.start_data_workers or self.stop_data_workers
        )
