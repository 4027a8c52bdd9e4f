"""Jobs, workers, nodes and users as the job manager holds them."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, TypedDict

from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.search_pb2 import Search


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED = (State.SUCCEEDED, State.FAILED, State.CANCELLED)
DATA_RANK = -1


class StopCause(StrEnum):
    """What a job's state and reason do not tell a program about its latest stop."""

    OTHER = ""
    INTERRUPTED = "interrupted"  # by the cluster, through no fault of the job's
    OUT_OF_TIME = "out_of_time"
    HELD = "held"
    STOPPED_EARLY = "stopped_early"  # by its search


class InputOrigin(TypedDict):
    job_ids: list[str]
    digest: str


class Provenance(TypedDict, total=False):
    device_types: list[str]
    libraries: str
    """The digest of a set of libraries: all that it had at its latest start."""
    node_libraries: str
    """Likewise, those of its node alone."""
    inputs: dict[str, InputOrigin]
    rerun_of: str
    from_checkpoint: bool
    image: dict[str, str]
    """The fields of an Image message."""


class Awaited(TypedDict):
    """A worker whose exit or files have not arrived."""

    worker: int
    node: str
    is_coming: bool
    """Its node is in touch."""
    unsent: str
    """Why its files could not be stored with its exit. Empty: the exit has not arrived either."""


class WorkerState(StrEnum):
    RESERVED = "reserved"
    STARTING = "starting"
    WARMING_UP = "warming_up"
    READY = "ready"
    RUNNING = "running"
    STOPPING = "stopping"
    FREEZING = "freezing"
    FROZEN = "frozen"
    ENDED = "ended"


@dataclass
class WorkerRecord:
    node: str
    device_ids: list[str]
    grant_bytes: int
    rank: int
    state: str
    created_at: float
    traceparent: str = ""
    id: int = 0  # given by the store
    pid: int = 0
    peer: dict[str, Any] | None = None
    """Where a restart job's worker listens for its peers."""
    files_digest: str = ""
    ended_at: float | None = None
    cap_bytes: int = 0
    shared: bool = False
    share: float = 1.0
    """The fraction of each device that it counts as."""
    successor: dict[str, Any] | None = None
    """The grant of the worker that takes its place once it is gone."""
    outputs_asked: int = 0
    outputs_stored: int = 0
    run: int = 1
    generation: int = 0
    is_awaited: bool = False
    late_files_digest: str = ""
    """What it had made by the time that its node returned, when its run had gone on without it."""
    metric_lines: int = 0
    """How far its file of metrics has been stored."""
    pull_progress: str = ""
    device_type: str = ""  # given by the store, since a node's cards can be replaced
    can_freeze: bool = False  # likewise
    frozen_bytes: int = 0
    """The host memory that it held when it was last frozen."""
    frozen_spans: list[list[float | None]] = field(default_factory=list)
    """The start and the end of each. The last has no end while it lasts."""

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def is_data_worker(self) -> bool:
        return self.rank == DATA_RANK

    @property
    def devices_held(self) -> float:
        return len(self.device_ids) * self.share


def staying(workers: Iterable[WorkerRecord]) -> list[WorkerRecord]:
    """Those that have not been told to stop."""
    return [worker for worker in workers if worker.state != WorkerState.STOPPING]


@dataclass
class JobRecord:
    user: str
    spec: JobSpec
    created_at: float
    request_id: str | None = None
    traceparent: str = ""
    id: int = 0  # given by the store
    version: int = 0
    state: str = State.QUEUED
    next_state: str | None = None
    """Where the job goes once its workers are gone. While it is set, the job gets no new worker."""
    reason: str = "Waits for the scheduler."
    exit_code: int | None = None
    error_output: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    held_since: float | None = None
    held_seconds: float = 0.0
    device_type: str = ""
    failures: int = 0
    kills: int = 0
    """Since its last checkpoint."""
    pinned_node: str = ""
    sweep_id: str = ""
    files_expired: bool = False
    files_removal: str = ""

    # By the job manager's steady clock, which stands still while it is down.
    counted_seconds: float = 0.0
    """Against its time limit."""
    kept_seconds: float | None = None
    """Since it ended."""

    # Runs. See `runs`.
    run: int = 1
    generation: int = 0
    has_run: bool = False
    """A process of the present run has been started."""
    unfinished_workers: int = 0
    """Of the present generation."""
    carried_digest: str = ""
    """The first stored files with something in their checkpoint folder."""
    awaited: list[Awaited] = field(default_factory=list)

    # Pauses.
    stop_cause: str = StopCause.OTHER
    hold_reason: str = ""
    """For its owner alone, since it can name their files."""
    pause_requested_by: str = ""
    inexact_generation: int | None = None
    """The one that may resume inexactly."""
    inexact_since_step: int | None = None

    # See `freezing`.
    frozen_as: str = ""
    """Its state while it is frozen: paused, or queued. It is set from the request until the thaw."""
    frozen_at: float | None = None
    freeze_requests: int = 0
    freeze_refusal: str = ""
    freeze_refused_at: float = 0.0

    # Device memory.
    memory_key: str = ""
    """Equal for runs of the same job with `gpu_memory: auto`."""
    peak_bytes: int = 0
    ran_out_at_bytes: int = 0
    idle_since: float | None = None

    # Shells and notebooks.
    idle_pause_at: float | None = None

    # What the chief reports.
    reached_fit: bool = False
    resumable: bool = False
    fit_returned: bool = False
    is_outside_fit: bool = False
    inexact_resume_reason: str = ""
    checkpoint_error: str = ""
    failed_checkpoints: int = 0
    """Of its present chief."""
    chief_address: str = ""
    fit_index: int = 0
    step: int = 0
    last_step: int = 0
    metrics: dict[str, str] = field(default_factory=dict)  # as text, since JSON has no NaN
    weights_sha256: str = ""
    worker_limit: int | None = None
    worker_limit_reason: str = ""
    resizes: list[dict[str, Any]] = field(default_factory=list)
    resizes_of_chief: int = 0
    input: dict[str, Any] | None = None
    """The fields of an Input message."""
    no_data_workers_reason: str = ""

    # What its program reports, with `elastrain.report` or in its file of metrics.
    reported: dict[str, str] = field(default_factory=dict)
    """The latest value of each."""
    reported_step: int = 0
    report_count: int = 0
    provenance: Provenance = field(default_factory=lambda: Provenance())
    # Restart mode.
    restart: dict[str, Any] | None = None

    # For the expander.
    waiting_since: float | None = None
    """None: since it was submitted."""
    sized_at: float | None = None
    queue_place: int = 0
    expected_start: float | None = None
    unknown_start: str = ""
    """Why it has none."""
    unlike_types: list[str] = field(default_factory=list)
    """The types of device that did not give its chief's bits."""
    speeds: list[dict[str, Any]] = field(default_factory=list)
    """The latest last."""
    pace_window: dict[str, Any] | None = None

    # Not columns.
    workers: list[WorkerRecord] = field(default_factory=list)
    data_workers: list[WorkerRecord] = field(default_factory=list)
    frozen_workers: list[WorkerRecord] = field(default_factory=list)
    ended_workers: list[WorkerRecord] = field(default_factory=list)
    events: list[tuple["Event.Type.ValueType", str, str]] = field(default_factory=list)

    @property
    def display_name(self) -> str:
        return self.spec.display_name

    @property
    def latest_metrics(self) -> dict[str, float]:
        """Those of a fit call count, since they are of the weights that it has kept.

        A loss by itself does not: of a loop by hand, it is only the last batch's.
        """
        is_lone = self.metrics.keys() == {"loss"}
        metrics = self.metrics | self.reported if is_lone else self.reported | self.metrics
        return {name: float(value) for name, value in metrics.items()}

    @functools.cached_property
    def follows_others(self) -> bool:
        """Kept, since it is asked of every queued job each second."""
        return bool(self.spec.after)

    @property
    def chief(self) -> WorkerRecord | None:
        return next((worker for worker in self.workers or self.frozen_workers if worker.is_chief), None)

    @property
    def everyone(self) -> list[WorkerRecord]:
        return self.workers + self.data_workers + self.frozen_workers

    def worker(self, worker_id: int) -> WorkerRecord | None:
        return next((worker for worker in self.everyone if worker.id == worker_id), None)

    def announce(self, event_type: "Event.Type.ValueType", message: str, owners_detail: str = "") -> None:
        """Every user can read the message."""
        self.events.append((event_type, message, owners_detail))


@dataclass(frozen=True)
class NodeRecord:
    name: str
    instance_id: str
    host: str
    cpus: int
    devices: list[Device]
    online: bool
    cores: int = 0
    draining: bool = False
    memory_bytes: int = 0
    leased: bool = False
    admins_only: bool = False
    drain_reason: str = ""
    removed: bool = False
    libraries_digest: str = ""
    container_engine: str = ""
    mounts: list[str] = field(default_factory=list)
    has_cgroups: bool = False


@dataclass
class SearchRecord:
    sweep_id: str
    user: str
    spec: JobSpec
    """What its trials are made from."""
    search: Search


@dataclass(frozen=True)
class UserRecord:
    name: str
    admin: bool
    quota: int | None
    weight: float
    token_hash: str | None
    """None once revoked."""
    recent_devices: float = 0.0
    recent_at: float = 0.0
    expires_at: float | None = None
    budget_hours: float | None = None
    budget_period: str = ""
    used_hours: float = 0.0
    """In the period that ends at `budget_renews_at`. Both are kept up only under a budget."""
    budget_renews_at: float = 0.0
