"""The most workers that a job could have, were the cluster otherwise idle."""

from collections.abc import Iterable

from elastrain.base import job_spec
from elastrain.base.units import count_of
from elastrain.v1.history_service_pb2 import SizeLimit
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.domain.records import NodeRecord


def size_limit(spec: JobSpec, quota: int | None, nodes: Iterable[NodeRecord]) -> SizeLimit:
    """It leaves memory out, so it may be too high, but is never too low."""
    room = sum(_workers_on(node, spec) for node in nodes if node.online)
    limits = [(room, f"the cluster has room for {count_of(room, 'such worker')}")]
    if job_spec.is_live(spec):
        parts = count_of(spec.logical_workers, "logical worker")
        limits.append((spec.logical_workers, f"it was submitted with {parts}"))
    shares_devices = spec.gpu_memory_bytes or spec.auto_gpu_memory  # a quota counts only the fraction
    if quota is not None and spec.gpus and not shares_devices:
        limits.append((quota // spec.gpus, f"its owner's quota is {count_of(quota, 'device')}"))
    workers, cause = min(limits, key=lambda limit: limit[0])
    return SizeLimit(max_workers=workers, cause=cause)


def _workers_on(node: NodeRecord, spec: JobSpec) -> int:
    by_cpus = node.cpus // job_spec.cpus_of_worker(spec)
    if not spec.gpus:
        return by_cpus
    types = tuple(spec.gpu_types)
    devices = sum(
        not device.lost and (not types or job_spec.names_type(types, device.type)) for device in node.devices
    )
    return min(devices // spec.gpus, by_cpus)
