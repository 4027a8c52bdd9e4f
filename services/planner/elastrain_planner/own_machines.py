"""The cluster's own machines: when their GPUs come free, and which jobs wait for nothing but a quota."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime

from elastrain.base import job_spec
from elastrain.base.job_status import DeviceStatus, JobStatus, NodeStatus
from elastrain.base.units import count_of, parse_duration, parse_range
from elastrain_planner.model import MAX_GPUS_PER_VM, MAX_SECONDS, OwnMachine, own_machine
from elastrain_planner.quote import priced_type

# The ways in which the expander names a quota as the cause of a wait. A test holds the two together.
_QUOTA_REASON = re.compile(r"'s quota (is|of) \d|of a quota of \d")


def own_machines(
    nodes: Iterable[NodeStatus], jobs: Iterable[JobStatus], gpu_types: Collection[str], now: float
) -> tuple[tuple[OwnMachine, ...], list[str]]:
    """With remarks on what is left out. Each type of card gets its name among `gpu_types`, if it has one."""
    ends = {job.id: _seconds_left(job, now) for job in jobs}
    machines, endless = [], []
    for node in filter(_is_open, nodes):
        free_after: dict[str, list[int]] = {}
        for device in (device for device in node.devices if not device.lost):
            waits = [ends.get(grant.job, 0) for grant in device.grants]  # a job that is not listed has ended
            if max(waits, default=0) > MAX_SECONDS:
                endless.append(device.id)
            else:
                name = priced_type(device.type, gpu_types) or device.type
                free_after.setdefault(name, []).append(math.ceil(max(waits, default=0)))
        machines += [
            own_machine(node.name, name, sorted(each)[:MAX_GPUS_PER_VM]) for name, each in free_after.items()
        ]
    remarks = [f"Not counted: {count_of(len(endless), 'own GPU')} under jobs that have no known end."]
    return tuple(machines), remarks if endless else []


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
