"""On which other types of device an exact job may add workers.

Bits can differ between types. So a newcomer computes one of the chief's parts first, and leaves if it gets
other bits. The job then never tries that type again.
"""

from collections.abc import Iterable

from elastrain.base import job_spec
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.domain.records import JobRecord, NodeRecord, WorkerRecord

_SLOT_TYPE = "CPU"


def may_mix(job: JobRecord) -> bool:
    is_elastic = job_spec.is_live(job.spec) and job.spec.max_workers > 1 and job.spec.gpus == 1
    return bool(job.spec.exact and is_elastic and job.workers and job.reached_fit and job.device_type)


def may_add(job: JobRecord, device_type: str) -> bool:
    """A slot and a card never give the same bits."""
    if device_type == job.device_type:
        return True
    return (
        may_mix(job)
        and _SLOT_TYPE not in (device_type, job.device_type)
        and device_type not in job.unlike_types
    )


def other_types(job: JobRecord, types: Iterable[str]) -> list[str]:
    return sorted(each for each in types if each != job.device_type and may_add(job, each))


def types_of(nodes: Iterable[NodeRecord]) -> set[str]:
    return {device.type for node in nodes for device in node.devices}


def is_on_another_type(job: JobRecord, worker: WorkerRecord) -> bool:
    return bool(job.device_type and worker.device_type) and worker.device_type != job.device_type


def rule_out(job: JobRecord, device_type: str, reason: str) -> None:
    if device_type not in job.unlike_types:
        job.unlike_types = [*job.unlike_types, device_type]
        news = f"It gets no more workers on {device_type}, where one could not do as its chief does."
        job.announce(Event.TYPE_JOB_CHANGED, news, reason)
