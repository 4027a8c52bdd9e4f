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
MAX_OUTPUT_GB = 1e7
MAX_OWN_MACHINES = 400
DEFAULT_TIME_LIMIT = 10
DEFAULT_MARGIN = 0.1
CPU = "CPU"  # stands for a GPU type where there is no GPU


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
    output_gb: float = 100.0  # what the tasks that follow it read; large, so that by default they stay near
    may_leave: bool = True  # whether it may run on a leased VM

    def runtime_on(self, gpu_type: str) -> int:
        """0 if it cannot run there. A task without a GPU takes its CPU time on any type not named."""
        runtimes = {name.casefold(): seconds for name, seconds in self.runtimes.items()}
        return runtimes.get(gpu_type.casefold(), 0 if self.gpus else runtimes.get(CPU.casefold(), 0))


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

    @property
    def lanes(self) -> int:
        """How many tasks it runs at once. One without a GPU takes the CPUs that would feed one."""
        return max(self.gpus, 1)


@dataclass(frozen=True)
class OwnMachine(VmType):
    """One machine that costs nothing. Its `instance_type` is its name."""

    free_after: tuple[int, ...] = ()  # for each GPU, soonest first


def own_machine(name: str, gpu_type: str, free_after: list[int]) -> OwnMachine:
    return OwnMachine(name, gpu_type, len(free_after), 0.0, "own", free_after=tuple(sorted(free_after)))


@dataclass(frozen=True)
class TransferPrices:
    """Dollars a GB, near the large clouds' list prices. They charge for what leaves them."""

    between_regions: float = 0.02
    between_clouds: float = 0.09

    def per_gb(self, source: VmType, target: VmType) -> float:
        if isinstance(source, OwnMachine):
            return 0.0
        if source.cloud != target.cloud:
            return self.between_clouds
        return self.between_regions if source.region != target.region else 0.0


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
        if isinstance(vm, OwnMachine):
            return False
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
    margin: float = 0.0  # everything may take this share longer, and still end by the deadline
    own: tuple[OwnMachine, ...] = ()
    transfer: TransferPrices = TransferPrices()

    @property
    def aim(self) -> int | None:
        """When a plan has to end to keep the margin."""
        return None if self.deadline is None else max(int(self.deadline / (1 + self.margin) + 1e-6), 1)

    def usable_vm_types(self) -> list[VmType]:
        """Those that are allowed, and on which some task has a runtime."""
        named = {name.casefold() for task in self.tasks for name in task.runtimes}
        takes_any = any(not task.gpus and task.runtime_on(CPU) for task in self.tasks)
        return [vm for vm in self.allowed_vm_types() if takes_any or vm.gpu_type.casefold() in named]

    def allowed_vm_types(self) -> list[VmType]:
        regions = {region.casefold() for region in self.regions}
        in_regions = (vm for vm in self.vm_types if not regions or vm.region.casefold() in regions)
        return [*self.own, *(vm for vm in in_regions if self.spot_risk or not vm.spot)]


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
    transfer_cost: float = 0.0  # a part of `cost`

    @property
    def rented(self) -> list[Lease]:
        return [lease for lease in self.leases if not isinstance(lease.vm_type, OwnMachine)]


@dataclass(frozen=True)
class Answer:
    """Its fields mean what those of `PlanLeasesResponse` do."""

    plan: Plan
    lower_bound: float
    makespan_lower_bound: int
    per_task_cost: float
    shortfall: str = ""
    front: tuple[Plan, ...] = ()
