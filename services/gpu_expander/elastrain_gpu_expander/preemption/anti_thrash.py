"""Finds the stops that the next decision would only undo.

Dues know nothing of nodes, and judge a running job a little differently from a waiting one. So a job can be
stopped for another, and then be handed the same place again, without end.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from elastrain_gpu_expander.allocation.fair_share import TURN_SECONDS
from elastrain_gpu_expander.model.cluster_index import Survey
from elastrain_gpu_expander.model.occupancy import Holdings
from elastrain_gpu_expander.model.snapshot import Job, Snapshot, Worker
from elastrain_gpu_expander.placement.plan import Draft


def stopped_in_vain(draft: Draft, plan: Callable[[Survey], Draft]) -> set[str]:
    """This costs a second plan, so it is tried only for jobs that started lately, as one in a loop has."""
    survey = draft.survey
    suspects = [
        job
        for job in survey.jobs
        if job.staying
        and survey.now - job.held_since < TURN_SECONDS
        and not any(worker.id for worker in draft.planned[job.id])
    ]
    if not suspects:
        return set()
    later = replace(survey.cluster, jobs=tuple(_after_stops(draft, job) for job in survey.cluster.jobs))
    planned = plan(Survey(later, survey.now, Holdings(later.jobs, later.jobs_per_card))).planned
    return {job.id for job in suspects if _places(survey, planned[job.id]) == _places(survey, job.staying)}


def leaving_alone(cluster: Snapshot, job_ids: set[str]) -> Snapshot:
    """The cluster in which these jobs can neither stop nor change their size."""
    jobs = (
        replace(job, resumable=False, min_workers=len(job.staying), max_workers=len(job.staying))
        if job.id in job_ids
        else job
        for job in cluster.jobs
    )
    return replace(cluster, jobs=tuple(jobs))


def _after_stops(draft: Draft, job: Job) -> Job:
    kept = tuple(worker for worker in draft.planned[job.id] if worker.id)
    if len(kept) == len(job.workers):
        return job
    if kept:
        return replace(job, workers=kept)
    return replace(job, workers=(), waiting_since=draft.survey.now, device_seconds=job.device_seconds or 1.0)


def _places(survey: Survey, workers: Sequence[Worker]) -> list[tuple[str, str, int, tuple[str, ...]]]:
    """A share that moves to another card can clear its own, while whole devices of a node are all alike."""
    return sorted(
        (w.node, survey.type_under(w), w.share_bytes, w.device_ids if w.shared else ()) for w in workers
    )
