"""The cluster as the expander sees it. With thousands of jobs, few change from one round to the next."""

import secrets
from collections.abc import Mapping, Sequence

from elastrain.v1 import scheduling_service_pb2 as pb
from elastrain_job_manager.domain import freezing, lifecycle, memory, mixing, views
from elastrain_job_manager.domain.records import JobRecord, NodeRecord
from elastrain_job_manager.domain.samples import Samples
from elastrain_job_manager.store.transaction import Transaction

_UNCOUNTED_SECONDS = 10.0  # time against a limit is stored this often


class Snapshots:
    """Remembers the last snapshot, so that its reader is sent only what has changed. One caller at a time."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._cursor = ""
        self._sent: dict[int, JobRecord] = {}
        self._restless: dict[int, JobRecord] = {}
        """The jobs whose demand changes with the time or the nodes, though their record does not."""
        self._followers: dict[int, JobRecord] = {}
        self._states: Mapping[str, str] = {}
        """Of the jobs that the followers follow."""

    def take(self, tx: Transaction, jobs: Sequence[JobRecord], since: str = "") -> pb.Snapshot:
        """`jobs` are all that wait, run or are frozen. An unchanged one is the same object as before."""
        snapshot = pb.Snapshot(cursor=secrets.token_hex(8), partial=bool(since) and since == self._cursor)
        self._cursor = ""  # until this one is whole
        if not snapshot.partial:
            self._sent, self._restless, self._followers = {}, {}, {}
        changed = self._note_changes(jobs)
        snapshot.gone_job_ids.extend(map(str, self._forget_all_but(jobs)))
        states = tx.states_of({job_id for job in self._followers.values() for job_id in job.spec.after})
        if news := {job_id for job_id, _ in states.items() - self._states.items()}:
            changed |= {job.id: job for job in self._followers.values() if news.intersection(job.spec.after)}
        changed |= self._restless

        nodes, holding = tx.nodes(), [job for job in self._restless.values() if job.everyone]
        snapshot.users.extend(map(views.user, tx.users()))
        snapshot.nodes.extend(views.nodes_with_grants(nodes, holding, self._samples))
        types = mixing.types_of(nodes)
        snapshot.jobs.extend(_demand(changed[each], states, nodes, types, tx.now) for each in sorted(changed))
        snapshot.read_time.FromMilliseconds(round(tx.now * 1000))
        self._states, self._cursor = states, snapshot.cursor
        return snapshot

    def _note_changes(self, jobs: Sequence[JobRecord]) -> dict[int, JobRecord]:
        sent = self._sent
        changed = {job.id: job for job in jobs if sent.get(job.id) is not job}
        for job in changed.values():
            self._forget(job.id)
            sent[job.id] = job
            if job.everyone or job.ran_out_at_bytes:
                self._restless[job.id] = job
            if job.spec.after:
                self._followers[job.id] = job
        return changed

    def _forget_all_but(self, jobs: Sequence[JobRecord]) -> set[int]:
        gone = self._sent.keys() - [job.id for job in jobs] if len(self._sent) > len(jobs) else set()
        for job_id in gone:
            self._forget(job_id)
        return gone

    def _forget(self, job_id: int) -> None:
        for index in (self._sent, self._restless, self._followers):
            index.pop(job_id, None)


def _demand(
    job: JobRecord, states: Mapping[str, str], nodes: Sequence[NodeRecord], types: set[str], now: float
) -> pb.JobDemand:
    is_on_a_silent_node = any(worker.is_awaited for worker in job.workers)
    low, high = (
        (0, 0) if is_on_a_silent_node or lifecycle.awaited_jobs(job, states) else lifecycle.usable_range(job)
    )
    demand = pb.JobDemand(
        job=views.public_job(job),
        min_workers=low,
        max_workers=high,
        resumable=lifecycle.can_be_suspended(job),
        device_type=job.device_type,
        pinned_node=job.pinned_node,
        needs_containers=bool(job.spec.image),
        mounts=job.spec.mounts,
        can_freeze=freezing.is_worth_asking(job, now),
        other_device_types=mixing.other_types(job, types) if mixing.may_mix(job) else (),
        unknown_start=views.unknown_start(job),
    )
    demand.job.reason = demand.job.reason.removesuffix(demand.unknown_start).rstrip()
    for shown in demand.job.workers:
        on_cards = shown.grant_bytes * len(shown.device_ids) * (job.workers[0].device_type != "CPU")
        shown.frozen_bytes = shown.frozen_bytes or job.spec.memory_bytes + on_cards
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
    held = job.held_seconds + (max(now - job.held_since, 0) if job.held_since else 0)
    if job.spec.HasField(
        "time_limit"
    ):  # backfill relies on what is left of it, which no change of date affects
        held = min(max(held, job.counted_seconds), job.counted_seconds + _UNCOUNTED_SECONDS)
    demand.held.FromMilliseconds(round(held * 1000))
    for timestamp, seconds in [
        (demand.wait_time, job.waiting_since or job.created_at),
        (demand.hold_time, job.held_since),
        (demand.size_time, job.sized_at),
    ]:
        if seconds:
            timestamp.FromMilliseconds(round(seconds * 1000))
    return demand
