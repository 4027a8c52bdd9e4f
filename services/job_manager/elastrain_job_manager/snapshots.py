"""The cluster as the expander sees it. With thousands of jobs, few change from one round to the next."""

from collections.abc import Mapping, Sequence

from elastrain.v1 import scheduling_service_pb2 as pb
from elastrain_job_manager import lifecycle, memory, views
from elastrain_job_manager.records import JobRecord, NodeRecord
from elastrain_job_manager.samples import Samples
from elastrain_job_manager.store.transaction import Transaction


class Snapshots:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._made: dict[int, tuple[JobRecord, pb.JobDemand]] = {}

    def take(self, tx: Transaction, jobs: Sequence[JobRecord]) -> pb.Snapshot:
        nodes, holding = tx.nodes(), [job for job in jobs if job.held_since]
        states = tx.states_of(job_id for job in jobs for job_id in job.spec.after)
        snapshot = pb.Snapshot(
            users=map(views.user, tx.users()), nodes=views.nodes_with_grants(nodes, holding, self._samples)
        )
        earlier, made = self._made, {}
        for job in jobs:
            known = earlier.get(job.id)
            depends_on_others = job.ran_out_at_bytes or job.spec.after
            made[job.id] = (
                known
                if known and known[0] is job and not depends_on_others
                else (job, _demand(job, states, nodes))
            )
            snapshot.jobs.append(made[job.id][1])
            if job.held_since:
                snapshot.jobs[-1].held.FromMilliseconds(
                    round((job.held_seconds + tx.now - job.held_since) * 1000)
                )
        self._made = made
        snapshot.read_time.FromMilliseconds(round(tx.now * 1000))
        return snapshot


def _demand(job: JobRecord, states: Mapping[str, str], nodes: Sequence[NodeRecord]) -> pb.JobDemand:
    low, high = (0, 0) if lifecycle.awaited_jobs(job, states) else lifecycle.usable_range(job)
    demand = pb.JobDemand(
        job=views.public_job(job),
        min_workers=low,
        max_workers=high,
        resumable=lifecycle.can_be_suspended(job),
        device_type=job.device_type,
        pinned_node=job.pinned_node,
    )
    demand.min_data_workers, demand.wanted_data_workers = lifecycle.data_worker_range(job)
    for worker in job.workers:
        if new := worker.successor:
            demand.regrants.add(
                worker_id=worker.id, grant_bytes=new["grant_bytes"], cap_bytes=new["cap_bytes"]
            )
    if job.ran_out_at_bytes:
        demand.job.memory_use.largest_device_bytes = memory.largest_device_bytes(job, nodes)
    for speed in job.speeds:
        figures = {key: speed[key] for key in ("workers", "nodes", "step_seconds")}
        demand.speeds.add(device_types=speed["types"], **figures)
    demand.held.FromMilliseconds(round(job.held_seconds * 1000))
    for timestamp, seconds in [
        (demand.wait_time, job.waiting_since or job.created_at),
        (demand.hold_time, job.held_since),
        (demand.size_time, job.sized_at),
    ]:
        if seconds:
            timestamp.FromMilliseconds(round(seconds * 1000))
    return demand
