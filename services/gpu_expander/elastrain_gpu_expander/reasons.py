"""Why a job waits, or has the size that it has."""

import heapq
from functools import cached_property

from elastrain.units import count_of, format_size
from elastrain_gpu_expander.draft import Draft
from elastrain_gpu_expander.reservation import Reservation
from elastrain_gpu_expander.shares import Shares
from elastrain_gpu_expander.snapshot import Change, Job
from elastrain_gpu_expander.survey import Survey

_MOST_NAMED = 3


def explain(
    changes: dict[str, Change],
    draft: Draft,
    shares: Shares,
    reservation: Reservation | None,
    queue: list[Job],
) -> None:
    """Fill in each change's reason and place in the queue. No reason holds a figure that ticks."""
    teller = _Teller(draft, shares, reservation)
    about_to_start = []
    for job in draft.survey.cluster.jobs:
        change = changes.get(job.id)
        if change is None:
            if job.max_workers:
                changes[job.id] = Change(reason=teller.never_fits(job))
        elif change.stop:
            change.reason = teller.stops(job)
        elif change.start or (job.staying and job.staying == job.workers):
            change.reason = teller.runs(job, len(job.staying) + len(change.start))
        elif not job.workers and draft.planned[job.id]:
            change.reason = teller.waits_for_stops(job)
            about_to_start.append(job)
        elif not job.workers:
            change.reason = teller.waits(job)
    waiting = about_to_start + [job for job in queue if not job.workers and not draft.planned[job.id]]
    for place, job in enumerate(waiting, start=1):
        changes[job.id].queue_place = place


class _Teller:
    def __init__(self, draft: Draft, shares: Shares, reservation: Reservation | None) -> None:
        self._draft = draft
        self._survey = draft.survey
        self._shares = shares
        self._reservation = reservation
        self._told: dict[tuple[object, ...], str] = {}

    def never_fits(self, job: Job) -> str:
        quota = self._survey.quota(job.user)
        if job.min_workers * job.gpus > quota:
            return f"Needs {_need(job)}, but {job.user}'s quota is {quota}."
        if job.needs not in self._told:
            self._told[job.needs] = _too_large(job, self._survey)
        return self._told[job.needs]

    def stops(self, job: Job) -> str:
        planned = self._draft.planned[job.id]
        size, stays = count_of(len(planned), "worker"), any(worker.id for worker in planned)
        if drained := sorted({worker.node for worker in job.staying} - self._survey.open_names):
            return f"It is leaving {drained[0]}, which is being drained."
        if len(job.staying) > job.max_workers:
            return f"It is shrinking to {size}." if stays else f"It starts again with {size}."
        given_up = (each for worker in job.staying for each in worker.device_ids or [worker.node])
        taker = next((other for each in given_up if (other := self._takers.get(each, job)) is not job), None)
        if taker and len(planned) < len(job.staying):
            verb = "shrinking" if planned else "suspended" if job.resumable else "stopped, losing its work,"
            return f"It is {verb} to make room for job {taker.id}."
        if self._devices_held[job.user] > self._survey.quota(job.user):
            return f"It is giving up devices to meet {job.user}'s quota."
        if planned and not stays:
            return f"It starts again with {size}."
        present = self._survey.outlook(job).present
        if planned and present and self._is_fastest(job, present.device_type, len(planned)):
            return f"It is shrinking to {size}, since more did not make it faster."
        return f"It is {'shrinking' if planned else 'suspended'} to make room for other jobs."

    def runs(self, job: Job, size: int) -> str:
        outlook, has = self._survey.outlook(job), f"It has {size} of up to {job.max_workers} workers"
        if drained := sorted({worker.node for worker in job.staying} - self._survey.open_names):
            return f"It stays on {drained[0]}, which is being drained, since a move would lose its work."
        if size < job.max_workers:
            kind = self._survey.type_under(self._draft.planned[job.id][0])
            if size < outlook.ladder(kind)[-1][0]:
                return f"{has}, and grows when there is room in its share and the gain is worth the pause."
            if job.speeds.measured:
                return f"{has}; by its measured speeds, more would not make it faster."
        return f"It has {count_of(size, 'worker')}, all that it can use now."

    def waits_for_stops(self, job: Job) -> str:
        awaited = (each for worker in self._draft.planned[job.id] for each in worker.device_ids)
        holders = {other.id: other for each in awaited if (other := self._holders.get(each))}
        if not holders:
            return f"Needs {_need(job)}, and waits for workers of other jobs to stop."
        told = []
        for other in list(holders.values())[:_MOST_NAMED]:
            verb = "shrinking" if self._draft.planned[other.id] else "stopping"
            told.append(f"{self._holding(other)}, and is {verb}")
        return f"Needs {_need(job)}; {'; '.join(told)}."

    def waits(self, job: Job) -> str:
        held, quota = self._draft.devices_of[job.user], self._survey.quota(job.user)
        if job.gpus and held + job.min_workers * job.gpus > quota:
            return f"Needs {_need(job)}, and {job.user}'s jobs already take {held} of a quota of {quota}."
        key = "waits", *job.needs
        if key not in self._told:
            self._told[key] = self._shortage(job)
        if reservation := self._reservation:
            nodes = ", ".join(sorted(reservation.nodes)[:_MOST_NAMED])
            nodes += " and more" if len(reservation.nodes) > _MOST_NAMED else ""
            if job is reservation.job:
                return f"{self._told[key]} What comes free on {nodes} is reserved for it."
            if not reservation.lets_in(job) and self._fits_but_for_the_reservation(job):
                return (
                    f"Needs {_need(job)}; what is free is reserved for job {reservation.job.id}. "
                    "A job with a short time_limit can use it meanwhile."
                )
        return self._told[key]

    def _fits_but_for_the_reservation(self, job: Job) -> bool:
        key = "fits", *job.needs
        if key not in self._told:
            fits = any(self._draft.room.find(job, job.min_workers, pool) for pool in self._survey.pools(job))
            self._told[key] = "yes" if fits else ""
        return bool(self._told[key])

    def _shortage(self, job: Job) -> str:
        room = self._draft.room
        free = room.suitable_devices(job) if room.spare_by_type.total() else 0
        if free >= job.min_workers * job.gpus:
            return f"Needs {_each(job)} for each worker on one node, and too few nodes have both free."
        return f"Needs {_need(job)}, with {free} free; {self._largest_holders or 'other jobs come first'}."

    def _is_fastest(self, job: Job, device_type: str, size: int) -> bool:
        outlook = self._survey.outlook(job)
        smaller = outlook.step_seconds(outlook.packed(device_type, size))
        return outlook.present is not None and smaller <= outlook.step_seconds(outlook.present)

    def _holding(self, job: Job) -> str:
        holds = f"job {job.id} holds {len(job.workers) * job.gpus}"
        share = self._shares.devices.get(job.user)
        return holds if share is None else f"{holds} against its owner's share of {share:.0f}"

    @cached_property
    def _largest_holders(self) -> str:
        holders = [job for job in self._survey.cluster.jobs if job.staying and job.gpus]
        named = heapq.nlargest(_MOST_NAMED, holders, key=lambda job: len(job.staying) * job.gpus)
        rest = len(holders) - len(named)
        return ", ".join(map(self._holding, named)) + (
            f" and {count_of(rest, 'other job')} the rest" * bool(rest)
        )

    @cached_property
    def _holders(self) -> dict[str, Job]:
        jobs = self._survey.cluster.jobs
        return {each: job for job in jobs for worker in job.workers for each in worker.device_ids}

    @cached_property
    def _takers(self) -> dict[str, Job]:
        """Who is planned to get each device, or CPUs on each node."""
        planned = self._draft.planned
        new = ((job, worker) for job in self._survey.jobs for worker in planned[job.id] if not worker.id)
        return {each: job for job, worker in new for each in (worker.node, *worker.device_ids)}

    @cached_property
    def _devices_held(self) -> dict[str, int]:
        held = dict.fromkeys(self._survey.cluster.users, 0)
        for job in self._survey.cluster.jobs:
            held[job.user] += len(job.staying) * job.gpus
        return held


def _too_large(job: Job, survey: Survey) -> str:
    if not survey.open_nodes:
        return "Every online node is drained." if survey.cluster.nodes else "No node is online."
    suitable = survey.whole.suitable_devices(job)
    if suitable < job.min_workers * job.gpus:
        drained = " outside its drained nodes" if len(survey.open_nodes) < len(survey.cluster.nodes) else ""
        return (
            f"Needs {_need(job)}, but the cluster has {f'only {suitable}' if suitable else 'none'}{drained}."
        )
    alike = ", all devices of one type" if job.exact and job.gpus else ""
    workers = count_of(job.min_workers, "worker")
    return f"Needs {workers}, each with {_each(job)} on one node{alike}; no nodes fit."


def _each(job: Job) -> str:
    return f"{count_of(job.gpus, 'device')} and {count_of(job.threads, 'CPU')}"


def _need(job: Job) -> str:
    if not job.gpus:
        return count_of(job.min_workers * job.threads, "CPU")
    types = " or ".join([job.device_type] if job.device_type else job.gpu_types)
    need = count_of(job.min_workers * job.gpus, f"{types} device".strip())
    return f"{need} with {format_size(job.needed_bytes)}" if job.needed_bytes else need
