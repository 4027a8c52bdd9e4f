"""Why a job waits, or has the size that it has."""

import bisect
import heapq
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

from elastrain.base.units import count_of, format_size
from elastrain_gpu_expander.allocation.fair_share import FairShares
from elastrain_gpu_expander.model.cluster_index import ROUNDING, ClusterIndex
from elastrain_gpu_expander.model.snapshot import Change, Job
from elastrain_gpu_expander.placement.plan import Plan
from elastrain_gpu_expander.preemption.backfill import Reservation, holding_back

_MOST_NAMED = 3
# Further back, a reason names no other job. Otherwise each start would rewrite every job of a long queue.
_PLACES_IN_DETAIL = 20


def explain(
    changes: dict[str, Change],
    plan: Plan,
    shares: FairShares,
    reservations: list[Reservation],
    queue: list[Job],
    tightened_for: dict[int, Job],
) -> None:
    """Fill in each change's reason and place in the queue. No reason holds a figure that ticks."""
    explainer = _Explainer(plan, shares, reservations)
    about_to_start = []
    for job in plan.index.cluster.jobs:
        change = changes.get(job.id)
        if change is None:
            if job.max_workers:
                changes[job.id] = Change(reason=explainer.never_fits(job))
        elif change.stop:
            change.reason = explainer.freezes(job) if change.freezes else explainer.stops(job)
        elif change.regrants:
            taker = tightened_for[change.regrants[0].worker_id]
            change.reason = f"It is giving up memory that it does not need, to make room for job {taker.id}."
        elif job.is_being_tightened:
            continue
        elif job.frozen and change.start:
            change.reason = "It has been thawed, and goes on where it was."
        elif change.start or (job.staying and job.staying == job.workers):
            change.reason = explainer.runs(job, len(job.staying) + len(change.start))
        elif not job.workers and plan.planned[job.id]:
            change.reason = explainer.waits_for_stops(job)
            about_to_start.append(job)
    waiting = about_to_start + [job for job in queue if not job.workers and not plan.planned[job.id]]
    for place, job in enumerate(waiting, start=1):
        change = changes[job.id]
        change.queue_place = place
        if not change.reason:
            change.reason = (
                explainer.waits_frozen(job)
                if job.frozen
                else explainer.waits(job)
                if place <= _PLACES_IN_DETAIL
                else explainer.waits_far_back(job)
            )


class _Explainer:
    def __init__(self, plan: Plan, shares: FairShares, reservations: list[Reservation]) -> None:
        self._plan = plan
        self._index = plan.index
        self._shares = shares
        self._reservations = reservations
        self._told: dict[tuple[object, ...], str] = {}

    def never_fits(self, job: Job) -> str:
        if self._index.cluster.users[job.user].revoked:
            return "Waits, since its owner's token is revoked. An admin can add them again, or cancel it."
        if self._index.waits_for_budget(job):
            return self._index.cluster.users[job.user].budget_warning
        if job.frozen and self._index.fits_quota(job):
            return self.waits_frozen(job)
        if job.pinned_node and job.pinned_node not in self._index.open_names:
            if any(node.name == job.pinned_node for node in self._index.cluster.nodes):
                return f"It runs only on {job.pinned_node}, which is being drained."
            return f"Waits for its leased VM: {job.pinned_node}."
        quota = self._index.quota(job.user)
        if not self._index.fits_quota(job):
            return f"Needs {_need(job)}, but {job.user}'s quota is {quota}."
        if job.needs not in self._told:
            self._told[job.needs] = _too_large(job, self._index)
        return self._told[job.needs]

    def freezes(self, job: Job) -> str:
        return f"It is frozen to make room for {_urgent(self._taker_from(job))}."

    def waits_frozen(self, job: Job) -> str:
        index, devices = self._index, [each for worker in job.frozen for each in worker.device_ids]
        places = _some(devices or {worker.node for worker in job.frozen})
        holders = sorted({name for each in devices for name in index.occupancy.tenants.get(each, ())})
        if not all(each in index.device and each not in index.lost_ids for each in devices):
            cause = "which is lost or offline"
        elif holders:
            urgent = "urgent " * all(index.occupancy.jobs[name].urgent for name in holders)
            cause = f"where {urgent}job {_some(holders)} runs"
        elif job.gpus and not self._plan.is_in_quota(job, job.frozen):
            cause = f"once there is room in {job.user}'s quota of {index.quota(job.user)}"
        else:
            cause = "once there is room"
        return f"It is frozen, and goes on with nothing lost on {places}, {cause}."

    def stops(self, job: Job) -> str:
        planned = self._plan.planned[job.id]
        size, stays = count_of(len(planned), "worker"), any(worker.id for worker in planned)
        taker = self._taker_from(job)
        can_resume = self._index.as_submitted(job).resumable
        verb = "shrinking" if planned else "suspended" if can_resume else "stopped, losing its work,"
        if job.id in self._plan.evicted and not planned:
            return f"It is {verb} to make room for {_urgent(taker)}."
        if drained := self._drained_under(job):
            return f"It is leaving {drained}, which is being drained."
        if lost := self._lost_under(job):
            return f"It is leaving {lost}, which was lost."
        if len(job.staying) > job.max_workers:
            return f"It is shrinking to {size}." if stays else f"It starts again with {size}."
        if self._is_over_quota(job):
            return f"It is {verb} to meet {job.user}'s quota of {self._index.quota(job.user)}."
        if taker and len(planned) < len(job.staying):
            return f"It is {verb} to make room for job {taker.id}."
        if planned and not stays:
            return f"It starts again with {size}."
        present = self._index.utility(job).present
        if planned and present and self._is_fastest(job, present.device_type, len(planned)):
            return f"It is shrinking to {size}, since more did not make it faster."
        return f"It is {verb} to make room for other jobs."

    def runs(self, job: Job, size: int) -> str:
        if drained := self._drained_under(job):
            return f"It stays on {drained}, which is being drained, since a move would lose its work."
        asked = self._index.as_submitted(job)
        if not asked.resumable and size <= job.floor and self._is_over_quota(job):
            quota = self._index.quota(job.user)
            return f"It runs on beyond {job.user}'s quota of {quota}, since a stop would lose its work."
        if not (job.live or asked.resumable):
            return (
                f"It keeps its {count_of(size, 'worker')}, since a restart would lose its work: it has saved "
                "nothing in $ELASTRAIN_CHECKPOINT_DIR, and is not marked resumable."
            )
        if size < job.min_workers:
            limit = self._limit_on(job, job.min_workers)
            outcome = f"that is more than {limit} allows" if limit else "it grows as soon as there is room"
            return f"It has {size} of at least {job.min_workers} workers; {outcome}."
        if size < job.max_workers:
            utility, has = self._index.utility(job), f"It has {size} of up to {job.max_workers} workers"
            kind = self._index.type_under(self._plan.planned[job.id][0])
            if larger := next((rung for rung, _ in utility.ladder(kind) if rung > size), 0):
                if limit := self._limit_on(job, larger):
                    return f"{has}; the next size that is faster, {larger}, is more than {limit} allows."
                return f"{has}, and grows when there is room in its share and the gain is worth the pause."
            if job.speeds.measured:
                return f"{has}; by its measured speeds, more would not make it faster."
        return f"It has {count_of(size, 'worker')}, all that it can use now."

    def waits_for_stops(self, job: Job) -> str:
        awaited = (each for worker in self._plan.planned[job.id] for each in worker.device_ids)
        verbs = {job_id: verb for each in awaited for job_id, verb in self._giving_way(each)}
        if not verbs:
            return f"Needs {_need(job)}, and waits for workers of other jobs to stop."
        jobs = self._index.occupancy.jobs
        told = [f"{self._holding(jobs[each])}, and is {verbs[each]}" for each in list(verbs)[:_MOST_NAMED]]
        return f"Needs {_need(job)}; {'; '.join(told)}."

    def waits(self, job: Job) -> str:
        held, quota = self._plan.devices_of[job.user], self._index.quota(job.user)
        if job.gpus and held + job.min_workers * self._index.new_portion(job) > quota + ROUNDING:
            taken = f"{_devices(held)} of a quota of {quota}"
            return f"Needs {_need(job)}, and {job.user}'s jobs already take {taken}."
        key = "waits", *job.needs
        if key not in self._told:
            self._told[key] = self._shortage(job)
        for each in self._reservations:
            if each.job is job and each.is_firm:
                return f"{self._told[key]} What comes free on {_some(each.nodes)} is reserved for it."
        in_the_way = holding_back(job, self._reservations, self._plan)
        if in_the_way and self._fits_but_for_the_reservation(job):
            room, pools = self._plan.free, self._index.pools(job)
            keeper = max(
                in_the_way, key=lambda each: any(room.capacity(job, n, p) for n in each.nodes for p in pools)
            )
            return (
                f"Needs {_need(job)}; what is free is reserved for job {keeper.job.id}. "
                "A job with a short time_limit can use it meanwhile."
            )
        return self._told[key]

    def waits_far_back(self, job: Job) -> str:
        key = "far back", job.user, job.needs
        if key not in self._told:
            quota = self._index.cluster.users[job.user].quota
            within = f" or for room in {job.user}'s quota of {quota}" if quota and job.gpus else ""
            self._told[key] = f"Needs {_need(job)}, and waits for the jobs ahead of it in the queue{within}."
        return self._told[key]

    def _taker_from(self, job: Job) -> Job | None:
        given_up = (each for worker in job.staying for each in worker.device_ids or [worker.node])
        return next((other for each in given_up if (other := self._takers.get(each, job)) is not job), None)

    def _is_over_quota(self, job: Job) -> bool:
        return job.gpus > 0 and self._devices_held[job.user] > self._index.quota(job.user) + ROUNDING

    def _limit_on(self, job: Job, size: int) -> str:
        """What would keep the job below that size even on an empty cluster, if anything."""
        index = self._index
        if job.gpus and index.devices_at(job, size) > index.quota(job.user) + ROUNDING:
            return f"{job.user}'s quota of {index.quota(job.user)}"
        if not index.pools_at(job, size):
            return "its leased VM" if job.pinned_node else "the cluster"
        return ""

    def _fits_but_for_the_reservation(self, job: Job) -> bool:
        key = "fits", *job.needs
        if key not in self._told:
            fits = any(self._plan.free.find(job, job.min_workers, pool) for pool in self._index.pools(job))
            self._told[key] = "yes" if fits else ""
        return bool(self._told[key])

    def _shortage(self, job: Job) -> str:
        room = self._plan.free
        if job.shares and not job.pinned_node:  # needs differ from job to job, so count without a search
            holes = [(sizes, job.needed_bytes) for name, sizes in self._holes.items() if job.takes(name)]
            free = sum(len(sizes) - bisect.bisect_left(sizes, need) for sizes, need in holes)
        else:
            free = room.suitable_devices(job) if job.shares or room.spare_devices else 0
        if free >= job.min_workers * job.gpus:
            if job.shares and any(room.find(job, job.min_workers, pool) for pool in self._index.pools(job)):
                return f"Needs {_need(job)}, and on those that have room that would pass its owner's quota."
            both = "all that" if job.memory_bytes else "both"
            return f"Needs {_each(job)} for each worker on one node, and too few nodes have {both} free."
        holders = self._largest_holders or "other jobs come first"
        return f"Needs {_need(job)}, with {free} free; {holders}.{self._on_memory(job)}"

    def _on_memory(self, job: Job) -> str:
        if not job.needed_bytes:
            return _on_crowding(job, self._index)
        if not job.may_share:
            return " It cannot share a device while the memory controller is down."
        limit = self._index.cluster.jobs_per_card
        if any(
            job.takes(name) and job.needed_bytes <= size for name, size in self._room_on_full_cards.items()
        ):
            return f" Devices that have the memory already hold {count_of(limit, 'job')}, which is the limit."
        return " The other devices have too little memory left."

    def _drained_under(self, job: Job) -> str:
        drained = [worker.node for worker in job.staying if worker.node not in self._index.open_names]
        return min(drained) if drained else ""

    def _lost_under(self, job: Job) -> str:
        return next((each for w in job.staying for each in w.device_ids if each in self._index.lost_ids), "")

    def _giving_way(self, device_id: str) -> Iterator[tuple[str, str]]:
        """The jobs that are to hold less of the device, and how."""
        for job_id, worker in self._index.occupancy.tenants.get(device_id, {}).items():
            planned = self._plan.planned[job_id]
            successor = next((each for each in planned if each.id == worker.id), None)
            if successor is None:
                yield job_id, "shrinking" if planned else "stopping"
            elif successor.grant_bytes < worker.grant_bytes:
                yield job_id, "giving up memory that it does not need"

    def _is_fastest(self, job: Job, device_type: str, size: int) -> bool:
        utility = self._index.utility(job)
        smaller = utility.step_seconds(utility.packed(device_type, size))
        return utility.present is not None and smaller <= utility.step_seconds(utility.present)

    def _holding(self, job: Job) -> str:
        holds = f"job {job.id} holds {_devices(self._index.portion_of(job.workers))}"
        share = self._shares.devices.get(job.user)
        if share is None:
            return holds
        return f"{holds} against its owner's share of {round(share) if share >= 1 else round(share, 1):g}"

    @cached_property
    def _largest_holders(self) -> str:
        holders = [job for job in self._index.occupancy.jobs.values() if job.staying and job.gpus]
        named = heapq.nlargest(_MOST_NAMED, holders, key=lambda job: self._index.portion_of(job.staying))
        rest = len(holders) - len(named)
        return ", ".join(map(self._holding, named)) + (
            f" and {count_of(rest, 'other job')} the rest" * bool(rest)
        )

    @cached_property
    def _holes(self) -> dict[str, list[int]]:
        """By type, rising: the largest need that each device has room for."""
        room, holes = self._plan.free, dict[str, list[int]]()
        for node in room.nodes:
            for each, size in room.holes(node).items():
                device = self._index.device[each]
                is_empty = size == device.offered_bytes
                holes.setdefault(device.type, []).append(size if is_empty else size - device.overhead_bytes)
        return {name: sorted(sizes) for name, sizes in holes.items()}

    @cached_property
    def _room_on_full_cards(self) -> dict[str, int]:
        """By type: the largest need that only the limit on a card's jobs keeps out."""
        index, room = self._index, dict[str, int]()
        for each, tenants in index.occupancy.tenants.items():
            device = index.device.get(each)
            if device and len(tenants) >= index.cluster.jobs_per_card:
                left = (device.offered_bytes or 0) - sum(worker.grant_bytes for worker in tenants.values())
                room[device.type] = max(room.get(device.type, 0), left - device.overhead_bytes)
        return room

    @cached_property
    def _takers(self) -> dict[str, Job]:
        """Who is planned to get each device, or CPUs on each node."""
        planned = self._plan.planned
        new = ((job, worker) for job in self._index.jobs for worker in planned[job.id] if not worker.id)
        return {each: job for job, worker in new for each in (worker.node, *worker.device_ids)}

    @cached_property
    def _devices_held(self) -> dict[str, float]:
        held = dict.fromkeys(self._index.cluster.users, 0.0)
        for job in self._index.holders:
            held[job.user] += self._index.portion_of(job.staying)
        return held


def _too_large(job: Job, index: ClusterIndex) -> str:
    if not index.open_nodes:
        return "Every online node is drained." if index.cluster.nodes else "No node is online."
    if job.barred_nodes and index.pools(replace(job, barred_nodes=frozenset())):
        return f"Needs {_need(job)}, but {' Also, '.join(_bars(job))}"
    if job.memory_bytes and (holders := _short_by_frozen_memory(job, index)):
        return f"Needs {_need(job)}, and waits for the host memory that frozen jobs hold on {_some(holders)}."
    suitable = index.whole.suitable_devices(job)
    if suitable < job.min_workers * job.gpus:
        drained = " outside its drained nodes" if len(index.open_nodes) < len(index.cluster.nodes) else ""
        has = f"{'it' if job.pinned_node else 'the cluster'} has {f'only {suitable}' if suitable else 'none'}"
        lost = sum(job.takes(index.type_of[each]) for each in index.lost_ids)
        causes = _on_crowding(job, index) + f" The driver has lost {count_of(lost, 'device')}." * bool(lost)
        return f"Needs {_need(job)}, but {has}{drained}.{causes}"
    alike = ", all devices of one type" if job.exact and job.gpus else ""
    workers = count_of(job.min_workers, "worker")
    return f"Needs {workers}, each with {_each(job)} on one node{alike}; no nodes fit."


def _short_by_frozen_memory(job: Job, index: ClusterIndex) -> list[str]:
    """The nodes where it would have room, but for the jobs that are frozen there."""
    if not any(node.frozen_bytes for node in index.open_nodes):
        return []
    thawed = index.once_thawed
    layouts = (thawed.whole.find(job, job.min_workers, pool) for pool in thawed.pools(job))
    return [name for name in next(layouts, None) or () if thawed.whole.nodes[name].frozen_bytes]


def _bars(job: Job) -> Iterator[str]:
    """Every user can read these, so they name neither the image nor a folder."""
    if for_admins := job.barred_nodes - {name for name, _ in job.lacks}:
        yield (
            f"{_some(for_admins)} cannot keep users apart, and so only admins' jobs run there. "
            "`elastrain doctor` on the node says why; --no-isolate-users lifts this."
        )
    if names := [name for name, lack in job.lacks if lack == "containers"]:
        yield f"{_some(names)} cannot run an image. A node needs Podman, or `--containers docker`."
    if names := [name for name, lack in job.lacks if lack == "mounts"]:
        yield f"{_some(names)} cannot give its mounts. `elastrain nodes` lists what --allow-mount allows."


def _on_crowding(job: Job, index: ClusterIndex) -> str:
    """Names the devices that the job could use, but for memory that is not ours to grant."""
    kept_out = [
        device.id
        for device in index.encroached
        if job.takes(device.type) and job.needed_bytes <= device.memory_bytes and not job.fits(device)
    ]
    if not kept_out:
        return ""
    return (
        f" Processes outside the cluster, and the driver, hold too much of the memory of {_some(kept_out)}."
    )


def _urgent(taker: Job | None) -> str:
    return f"urgent job {taker.id}" if taker and taker.urgent else "an urgent job"


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)


def _devices(count: float) -> str:
    return f"{round(count, 2):g}"


def _each(job: Job) -> str:
    devices, cpus = count_of(job.gpus, "device"), count_of(job.cpus, "CPU")
    if job.memory_bytes:
        return f"{devices}, {cpus} and {format_size(job.memory_bytes)} of host memory"
    return f"{devices} and {cpus}"


def _need(job: Job) -> str:
    place = f" on {job.pinned_node}" if job.pinned_node else ""
    if not job.gpus:
        return count_of(job.min_workers * job.cpus, "CPU") + place
    types = " or ".join([job.device_type] if job.device_type else job.gpu_types)
    need = count_of(job.min_workers * job.gpus, f"{types} device".strip())
    return (f"{need} with {format_size(job.needed_bytes)}" if job.needed_bytes else need) + place
