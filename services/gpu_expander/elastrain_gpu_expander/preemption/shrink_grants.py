"""Grants that are larger than their `auto` jobs turned out to need, and which are in someone's way."""

from collections import defaultdict
from dataclasses import replace

from elastrain_gpu_expander.model.cluster_index import ROUNDING
from elastrain_gpu_expander.model.occupancy import Occupancy
from elastrain_gpu_expander.model.snapshot import Job, Snapshot, Worker
from elastrain_gpu_expander.placement.plan import Plan

Grants = dict[int, int]
"""Smaller grants, by worker id."""


def under_way(cluster: Snapshot) -> Grants:
    return {w.id: w.next_grant_bytes for job in cluster.jobs for w in job.workers if w.next_grant_bytes}


def possible(cluster: Snapshot) -> Grants:
    """For each worker that could be replaced by one with less. None while no job waits."""
    jobs = [job for job in cluster.jobs if job.auto and job.shares and job.live and job.resumable]
    if not jobs or not any(job.max_workers and job.gpus and not job.workers for job in cluster.jobs):
        return {}
    devices = {d.id: d for node in cluster.nodes if not node.draining for d in node.sound_devices}
    grants = {}
    for job in jobs:
        for worker in job.staying if job.max_workers else ():
            if all(each in devices for each in worker.device_ids):
                own = [devices[each] for each in worker.device_ids]
                grant = job.needed_bytes + max(device.overhead_bytes for device in own)
                if grant < worker.grant_bytes and all(grant <= (d.offered_bytes or 0) for d in own):
                    grants[worker.id] = grant
    return grants


def once_tightened(cluster: Snapshot, grants: Grants) -> Snapshot:
    """The cluster with these workers already replaced."""

    def successor(worker: Worker) -> Worker:
        if worker.id not in grants:
            return worker
        return replace(worker, stopping=False, shared=True, grant_bytes=grants[worker.id])

    def tightened(job: Job) -> Job:
        is_affected = any(worker.id in grants for worker in job.workers)
        return replace(job, workers=tuple(map(successor, job.workers))) if is_affected else job

    return replace(cluster, jobs=tuple(map(tightened, cluster.jobs))) if grants else cluster


def needed(plan: Plan, grants: Grants) -> dict[int, Job]:
    """The workers that must give up memory for the plan's waiting jobs to start, each with such a job.

    The plan was made as if all of `grants` were in force.
    """
    if not grants:
        return {}
    index = plan.index
    # What would be held if the plan's stops were made, and none of `grants`.
    loose = {w.id: w for job in index.occupancy.jobs.values() for w in job.workers if w.id in grants}
    occupancy, held = Occupancy((), index.cluster.jobs_per_card), defaultdict[str, float](float)
    candidates: dict[str, list[tuple[Job, Worker]]] = {}
    for job in index.cluster.jobs:
        for worker in (worker for worker in plan.planned[job.id] if worker.id):
            occupancy.add(job, loose.get(worker.id, worker))
            held[job.user] += index.portion(loose.get(worker.id, worker))
            for key in (job.user, *worker.device_ids) if worker.id in loose else ():
                candidates.setdefault(key, []).append((job, worker))
    for each in candidates.values():  # the largest saving last, to be taken first
        each.sort(key=lambda pair: loose[pair[1].id].grant_bytes - pair[1].grant_bytes)
    takers: dict[int, Job] = {}

    def tighten_one(key: str, taker: Job) -> bool:
        while candidates.get(key):
            job, worker = candidates[key].pop()
            if worker.id not in takers:
                takers[worker.id] = taker
                occupancy.remove(job, loose[worker.id])
                occupancy.add(job, worker)
                held[job.user] -= index.portion(loose[worker.id]) - index.portion(worker)
                return True
        return False

    for job in (job for job in index.jobs if not job.staying):
        for worker in plan.planned[job.id]:
            for device in map(index.device.__getitem__, worker.device_ids):
                while not occupancy.admits(job, device, worker.share_bytes) and tighten_one(device.id, job):
                    pass
            occupancy.add(job, worker)
            held[job.user] += index.portion(worker)
            while held[job.user] > index.quota(job.user) + ROUNDING and tighten_one(job.user, job):
                pass
    return takers
