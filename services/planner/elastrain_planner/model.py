"""What the planner is asked and what it answers. Times are whole seconds, and money is US dollars."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

MAX_TASKS = 5000
MAX_VM_TYPES = 100_000
MAX_QUOTAS = 100
MAX_GPUS_PER_VM = 64
MAX_SECONDS = 366 * 86400
MAX_USD_PER_HOUR = 100_000
MAX_TIME_LIMIT = 600
DEFAULT_TIME_LIMIT = 10


class Billing(enum.Enum):
    PER_SECOND = "per-second"
    HOURLY = "hourly"

    @property
    def step_seconds(self) -> int:
        return 3600 if self is Billing.HOURLY else 1

    @property
    def minimum_seconds(self) -> int:
        return 3600 if self is Billing.HOURLY else 60


class Algorithm(enum.Enum):
    AUTO = "auto"
    GAACOA = "gaacoa"
    GENETIC = "genetic"
    ANT_COLONY = "ant-colony"
    ANNEALING = "annealing"
    GREEDY = "greedy"
    PER_TASK = "per-task"


@dataclass(frozen=True)
class Task:
    name: str
    runtimes: Mapping[str, int]  # by GPU type
    gpus: int = 1
    after: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    place: str = field(default="", compare=False)  # where it was written, for errors
    requirements: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    retries: int = 0


@dataclass(frozen=True)
class VmType:
    instance_type: str
    gpu_type: str
    gpus: int
    usd_per_hour: float
    cloud: str = ""
    region: str = ""
    zone: str = ""
    spot: bool = False


@dataclass(frozen=True)
class Quota:
    """The most VMs, or GPUs, that are leased at one time. An empty name matches all."""

    limit: int
    counts_gpus: bool = False
    cloud: str = ""
    region: str = ""
    instance_type: str = ""
    gpu_type: str = ""
    place: str = field(default="", compare=False)

    def matches(self, vm: VmType) -> bool:
        wanted = (self.cloud, self.region, self.instance_type, self.gpu_type)
        offered = (vm.cloud, vm.region, vm.instance_type, vm.gpu_type)
        return all(not a or a.casefold() == b.casefold() for a, b in zip(wanted, offered, strict=True))


@dataclass(frozen=True)
class SpotRisk:
    interruption_interval: int = 12 * 3600
    checkpoint_interval: int = 600


@dataclass(frozen=True)
class Order:
    """The tasks, what can be leased for them, and on which terms."""

    tasks: tuple[Task, ...]
    vm_types: tuple[VmType, ...]
    deadline: int | None = None
    budget: float | None = None
    billing: Billing = Billing.PER_SECOND
    boot_time: int = 180
    quotas: tuple[Quota, ...] = ()
    spot_risk: SpotRisk | None = None
    regions: tuple[str, ...] = ()  # empty for all
    workdir: str = "."  # of the tasks' commands, from the task file's folder

    def allowed_vm_types(self) -> list[VmType]:
        regions = {region.casefold() for region in self.regions}
        in_regions = (vm for vm in self.vm_types if not regions or vm.region.casefold() in regions)
        return [vm for vm in in_regions if self.spot_risk or not vm.spot]


@dataclass(frozen=True)
class Options:
    algorithm: Algorithm = Algorithm.AUTO
    time_limit: float | None = None
    iterations: int | None = None
    seed: int = 0
    front: bool = False


@dataclass(frozen=True)
class Lease:
    id: str
    vm_type: VmType
    start: int
    end: int
    cost: float


@dataclass(frozen=True)
class Run:
    """Where and when one task runs."""

    task: str
    lease: str
    start: int
    end: int
    gpu_indexes: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    leases: tuple[Lease, ...]
    runs: tuple[Run, ...]
    cost: float
    makespan: int


@dataclass(frozen=True)
class Answer:
    """Its fields mean what those of `PlanLeasesResponse` do."""

    plan: Plan
    lower_bound: float
    makespan_lower_bound: int
    per_task_cost: float
    shortfall: str = ""
    front: tuple[Plan, ...] = ()
