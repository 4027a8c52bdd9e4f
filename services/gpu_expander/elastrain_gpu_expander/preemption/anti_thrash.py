"""Finds the stops that the next decision would only undo.

Targets know nothing of nodes, and judge a running job a little differently from a waiting one. So a job can
be stopped for another, and then be handed the same place again, without end.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from elastrain_gpu_expander.allocation.fair_share import TURN_SECONDS
from elastrain_gpu_expander.model.cluster_index import ClusterIndex
from elastrain_gpu_expander.model.occupancy import Occupancy
from elastrain_gpu_expander.model.snapshot import Job, Snapshot, Worker
from elastrain_gpu_expander.placement.plan import Plan


def stopped_in_vain(plan: Plan, replan: Callable[[ClusterIndex], Plan]) -> set[str]:
    """This costs a second plan, so it is tried only for jobs that started lately, as one in a loop has."""
    index = plan.index
    suspects = [
        job
        for job in index.jobs
        if job.staying
        and index.now - job.held_since < TURN_SECONDS
        and not any(worker.id for worker in plan.planned[job.id])
    ]
    if not suspects:
        return set()
    later = replace(index.cluster, jobs=tuple(_after_stops(plan, job) for job in index.cluster.jobs))
    planned = replan(ClusterIndex(later, index.now, Occupancy(later.jobs, later.jobs_per_card))).planned
    starts_nobody = not any(plan.planned[job.id] for job in index.jobs if not job.staying)

    def is_in_vain(job: Job) -> bool:
        # Shares that all start again at other sizes can crowd one of them out, which then comes back.
        is_left_out = job.shares and starts_nobody and plan.planned[job.id] and not planned[job.id]
        return bool(is_left_out) or _places(index, planned[job.id]) == _places(index, job.staying)

    return {job.id for job in suspects if is_in_vain(job)}


def leaving_alone(cluster: Snapshot, job_ids: set[str]) -> Snapshot:
    """The cluster in which these jobs can neither stop nor change their size."""
    jobs = (
        replace(job, resumable=False, min_workers=len(job.staying), max_workers=len(job.staying))
        if job.id in job_ids
        else job
        for job in cluster.jobs
    )
    return replace(cluster, jobs=tuple(jobs))


def _after_stops(plan: Plan, job: Job) -> Job:
    kept = tuple(worker for worker in plan.planned[job.id] if worker.id)
    if len(kept) == len(job.workers):
        return job
    if kept:
        return replace(job, workers=kept)
    return replace(job, workers=(), waiting_since=plan.index.now, device_seconds=job.device_seconds or 1.0)


def _places(index: ClusterIndex, workers: Sequence[Worker]) -> list[tuple[str, str, int, tuple[str, ...]]]:
    """A share that moves to another card can clear its own, while whole devices of a node are all alike."""
    return sorted(
        (w.node, index.type_under(w), w.share_bytes, w.device_ids if w.shared else ()) for w in workers
    )
