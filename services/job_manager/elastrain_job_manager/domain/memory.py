"""What it means that a worker lacked device memory."""

import hashlib
import json
from collections.abc import Iterable

from elastrain.base import job_spec
from elastrain.base.units import format_size
from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain_job_manager.domain.records import JobRecord, NodeRecord, WorkerRecord

_NEARLY_ALL = 0.9  # another try with a few percent more is not worth a restart


def memory_key(user: str, spec: JobSpec) -> str:
    """Equal for runs of the same job. Its files may differ: a wrong figure only costs a restart."""
    if not spec.auto_gpu_memory:
        return ""
    same = [user, spec.display_name, spec.shell_command, list(spec.argv), sorted(spec.env.items())]
    return hashlib.sha256(json.dumps([*same, spec.logical_workers, spec.gpus]).encode()).hexdigest()


def usable_devices(job: JobRecord, nodes: Iterable[NodeRecord]) -> list[Device]:
    """Of any type that its spec allows, whichever it has run on."""
    return [
        device
        for node in nodes
        if node.online and (node.name == job.pinned_node if job.pinned_node else not node.leased)
        for device in node.devices
        if not device.lost
        and (not job.spec.gpu_types or job_spec.names_type(tuple(job.spec.gpu_types), device.type))
    ]


def largest_device_bytes(job: JobRecord, nodes: Iterable[NodeRecord]) -> int:
    """Among those that the job may use."""
    devices = [device for device in usable_devices(job, nodes) if job.device_type in ("", device.type)]
    return max((device.memory_bytes - device.reserved_memory_bytes for device in devices), default=0)


def lacked_memory(end: WorkerExit) -> bool:
    return bool(end.overrun_bytes or (end.out_of_memory and not (end.stopped or end.lost)))


def too_little(worker: WorkerRecord) -> int:
    """The need that is now known to be too low. A whole device may have been granted for any that fits it."""
    return worker.cap_bytes if worker.shared else worker.grant_bytes


def could_get_more(worker: WorkerRecord, largest_bytes: int) -> bool:
    return 0 < too_little(worker) <= _NEARLY_ALL * largest_bytes


def describe_lack(worker: WorkerRecord, end: WorkerExit) -> str:
    where, grant = ", ".join(worker.device_ids) or worker.node, format_size(worker.grant_bytes)
    if end.overrun_bytes:
        used = format_size(end.overrun_bytes)
        parts = f" ({format_size(worker.cap_bytes)}, and the process's overhead)" if worker.shared else ""
        return f"It was stopped for using {used} of {where}, where its grant is {grant}{parts}."
    if worker.shared:
        return f"It ran out of memory under its cap of {format_size(worker.cap_bytes)} on {where}."
    return f"It ran out of memory with all of {where}" + (f" ({grant})." if worker.grant_bytes else ".")


def way_out(spec: JobSpec, worker: WorkerRecord, end: WorkerExit) -> str:
    smaller = "a smaller batch"
    if job_spec.is_live(spec):
        smaller = (
            f"more logical_workers than {spec.logical_workers}, which makes the parts of a batch smaller"
        )
    if spec.auto_gpu_memory:
        return f"No device that it may use has more. Try {smaller}."
    if worker.shared:
        return f"Try a larger gpu_memory, gpu_memory: auto, or {smaller}."
    return f"Try a larger type of device, or {smaller}."
