"""The cluster's own machines: when their GPUs come free, and which jobs wait for nothing but a quota."""

import heapq
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from elastrain.base import job_spec
from elastrain.base.job_status import DeviceStatus, JobStatus, NodeStatus
from elastrain.base.units import count_of, parse_duration, parse_range
from elastrain.v1.lease_service_pb2 import WaitingJob
from elastrain_planner.model import MAX_GPUS_PER_VM, MAX_SECONDS, Order, OwnMachine, own_machine
from elastrain_planner.quote import priced_type, seconds_at_most

# The ways in which the expander names a quota as the cause of a wait. A test holds the two together.
_QUOTA_REASON = re.compile(r"'s quota (is|of) \d|of a quota of \d")


@dataclass(frozen=True)
class Owner:
    """Whose tasks are planned for."""

    name: str
    admin: bool = False
    quota: int | None = None


@dataclass(eq=False)
class _Gpu:
    node: str
    type: str
    free_after: float


def own_machines(
    nodes: Iterable[NodeStatus],
    jobs: Iterable[JobStatus],
    gpu_types: Collection[str],
    now: float,
    owner: Owner,
    ahead: Sequence[WaitingJob] = (),
) -> tuple[tuple[OwnMachine, ...], list[str]]:
    """With remarks on what is left out. Each type of card gets its name among `gpu_types`, if it has one.

    The jobs `ahead` wait now, and take their GPUs first.
    """
    ends = {job.id: _seconds_left(job, now) for job in jobs}
    nodes = list(filter(_is_open, nodes))
    gpus = [
        # A job that is not listed has ended.
        _Gpu(node.name, device.type, max((ends.get(grant.job, 0) for grant in device.grants), default=0))
        for node in nodes
        for device in node.devices
        if not device.lost
    ]
    for job in ahead:
        _book(job, gpus)
    closed = {node.name for node in nodes if node.admins_only and not owner.admin}
    allowed = [gpu for gpu in gpus if gpu.node not in closed]
    ending = [gpu for gpu in allowed if gpu.free_after <= MAX_SECONDS]
    names = {kind: priced_type(kind, gpu_types) for kind in {gpu.type for gpu in ending}}
    groups: dict[tuple[str, str], list[int]] = {}
    for gpu in sorted(ending, key=lambda gpu: gpu.free_after):
        groups.setdefault((gpu.node, names[gpu.type] or gpu.type), []).append(math.ceil(gpu.free_after))
    machines = [own_machine(node, name, each[:MAX_GPUS_PER_VM]) for (node, name), each in groups.items()]
    kept = machines
    if owner.quota is not None:
        grants = (grant for node in nodes for device in node.devices for grant in device.grants)
        in_use = [ends.get(grant.job, 0) for grant in grants if grant.user == owner.name]
        unused = min(owner.quota - len(in_use), len(gpus))
        kept = _within_quota(sorted([0] * unused + in_use)[max(0, -unused) :], machines, gpu_types)
    left_out = {
        "on nodes that run only admins' jobs": len(gpus) - len(allowed),
        "under jobs that have no known end": len(allowed) - len(ending),
        f"beyond your quota of {owner.quota}": sum(m.gpus for m in machines) - sum(m.gpus for m in kept),
    }
    return tuple(kept), [f"Not counted: {count_of(n, 'own GPU')} {why}." for why, n in left_out.items() if n]


def unused_types(order: Order) -> list[str]:
    """A remark on each type of own GPU that no task names, as after a slip in either name."""
    named = {name.casefold() for task in order.tasks for name in task.runtimes}
    unused = {each.gpu_type for each in order.own if each.gpu_type.casefold() not in named}
    return [
        f'No task has a runtime on your own "{name}" GPUs. To use them, add one under that name.'
        for name in sorted(unused)
        if any(task.gpus for task in order.tasks)
    ]


def _book(job: WaitingJob, gpus: Sequence[_Gpu]) -> None:
    """Gives a waiting job the GPUs that come free first."""
    usable = (gpu for gpu in gpus if not job.gpu_types or job_spec.names_type(tuple(job.gpu_types), gpu.type))
    taken = heapq.nsmallest(job.gpus, usable, key=lambda gpu: gpu.free_after)
    if taken and len(taken) == job.gpus and math.isfinite(start := taken[-1].free_after):
        for gpu in taken:
            gpu.free_after = start + seconds_at_most(job)


def _within_quota(
    quota_free_after: Sequence[float], machines: Iterable[OwnMachine], gpu_types: Collection[str]
) -> list[OwnMachine]:
    """A GPU counts once it and one unit of the quota are both free.

    Machines stay whole where they can, for wide tasks. Those of a wanted type come first, soonest free first.
    """
    units = [math.ceil(seconds) for seconds in quota_free_after if seconds <= MAX_SECONDS]
    kept = []
    for each in sorted(
        machines, key=lambda m: (m.gpu_type not in gpu_types, sum(m.free_after) / m.gpus, -m.gpus)
    ):
        if units:
            kept.append(
                own_machine(each.instance_type, each.gpu_type, list(map(max, each.free_after, units)))
            )
            del units[: each.gpus]
    return kept


def held_by_quota(nodes: Iterable[NodeStatus], jobs: Sequence[JobStatus]) -> dict[str, str]:
    """The jobs that idle devices could hold but for their owners' quotas, each with its owner."""
    idle = [
        device
        for node in filter(_is_open, nodes)
        for device in node.devices
        if not (device.grants or device.lost)
    ]
    return {
        job.id: job.user
        for job in jobs
        if job.state == "queued" and _QUOTA_REASON.search(job.reason) and _fits(job, idle)
    }


def _fits(job: JobStatus, devices: Iterable[DeviceStatus]) -> bool:
    types = job.spec["gpu_types"]
    usable = sum(not types or job_spec.names_type(types, device.type) for device in devices)
    return bool(usable >= parse_range(job.spec["workers"])[0] * job.spec["gpus"])


def _is_open(node: NodeStatus) -> bool:
    return node.online and not (node.draining or node.leased)


def _seconds_left(job: JobStatus, now: float) -> float:
    ends = [math.inf]
    if job.expected_end_at:
        ends.append(datetime.fromisoformat(job.expected_end_at).timestamp() - now)
    if limit := parse_duration(job.spec["time_limit"] or "0"):
        ran = now - datetime.fromisoformat(job.started_at).timestamp() if job.started_at else 0
        ends.append(limit - ran if ran < limit else limit)  # else it was stopped for a time that is not known
    return max(min(ends), 0)
