"""The decision: how many workers each job gets, and where. It is a pure function of a snapshot and a time."""

from collections import Counter
from collections.abc import Collection

from elastrain_gpu_expander import reasons
from elastrain_gpu_expander.draft import Draft
from elastrain_gpu_expander.dues import Due, due_sizes
from elastrain_gpu_expander.repacking import repack
from elastrain_gpu_expander.reservation import Reservation, clear_room, reserve
from elastrain_gpu_expander.shares import Shares, fair_shares
from elastrain_gpu_expander.snapshot import Change, Job, Snapshot
from elastrain_gpu_expander.survey import Survey

_MOST_CLEARINGS = 8  # each looks at every job; the rest follow in the next decision


def decide(cluster: Snapshot, now: float) -> dict[str, Change]:
    """A change, with a reason, for each job that can take one. `now` is on the clock of the jobs' times."""
    survey = Survey(cluster, now)
    shares = fair_shares(survey)
    dues = due_sizes(survey, shares)
    draft = Draft(survey)
    for job in survey.jobs:
        if job.staying:
            draft.cut_to(job, dues[job.id])
    reservation = _serve_first(draft, shares)
    placer = _Placer(draft, reservation)
    placer.place_dues(dues)
    _undo_needless_cuts(draft)
    placer.fill_idle_devices(queue := _queue(draft, shares))
    changes = _changes(draft)
    reasons.explain(changes, draft, shares, reservation, queue)
    return changes


def _undo_needless_cuts(draft: Draft) -> None:
    """Suspensions first, and again last: a job that goes back to where it was leaves other devices free."""
    holders = [job for job in draft.survey.jobs if job.staying]
    suspended = [job for job in holders if not draft.planned[job.id]]
    for job in [*suspended, *(job for job in holders if draft.planned[job.id]), *suspended]:
        draft.put_back(job)


def _serve_first(draft: Draft, shares: Shares) -> Reservation | None:
    urgent = [job for job in draft.survey.jobs if job.urgent and not job.staying][:_MOST_CLEARINGS]
    for job in urgent:
        clear_room(draft, job, shares.on_turn)
    overdue = shares.reserved
    if overdue is None or draft.planned[overdue.id] or clear_room(draft, overdue, shares.on_turn):
        return None
    return reserve(draft, overdue)


class _Placer:
    def __init__(self, draft: Draft, reservation: Reservation | None) -> None:
        self._draft = draft
        self._survey = draft.survey
        self._reservation = reservation
        self._no_room_for: set[tuple[object, ...]] = set()

    def place_dues(self, dues: dict[str, Due]) -> None:
        """Starts before growth; jobs of one type before mixed ones; large first, while nodes are whole."""
        planned = self._draft.planned
        jobs = [job for job in self._survey.jobs if dues[job.id].workers]

        def place_again(job: Job) -> None:
            self._no_room_for.clear()
            self._improve(job, dues[job.id].workers, [dues[job.id].pool])

        def turn(job: Job) -> tuple[bool, bool, int]:
            return bool(planned[job.id]), len(dues[job.id].pool) > 1, -dues[job.id].workers * job.gpus

        for job in sorted(jobs, key=turn):
            self._improve(job, dues[job.id].workers, [dues[job.id].pool])
        if not self._reservation:
            repack(self._draft, dues, place_again)

    def fill_idle_devices(self, queue: list[Job]) -> None:
        """With what the dues left over, since they take no account of nodes."""
        self._no_room_for.clear()
        planned = self._draft.planned
        holders = [job for job in self._survey.jobs if planned[job.id]]
        for job in queue:
            self._improve(job, job.min_workers, self._survey.pools(job))
        for job in holders + [job for job in queue if planned[job.id]]:
            if self._draft.room.spare_by_type.total() or not job.gpus:
                self._improve(job, job.max_workers, self._survey.pools(job))
        for job in queue:  # a job that moved has left a gap
            if not planned[job.id]:
                self._improve(job, job.min_workers, self._survey.pools(job))

    def _improve(self, job: Job, most: int, pools: list[tuple[str, ...]]) -> None:
        draft, reservation = self._draft, self._reservation
        before = draft.planned[job.id]
        if before and job.max_workers == 1 and len(pools) == 1:
            return
        closed: Collection[str] = ()
        if reservation and not job.staying and job is not reservation.job and not reservation.lets_in(job):
            closed = reservation.nodes
            if job.user == reservation.job.user and job.gpus:  # keep its room in the quota too
                quota_left = self._survey.quota(job.user) - draft.devices_of[job.user]
                quota_left -= reservation.job.min_workers * reservation.job.gpus
                most = min(most, len(before) + quota_left // job.gpus)
        key = job.needs, bool(closed), *pools
        if min(most, draft.most_by_quota(job)) < job.min_workers or (not before and key in self._no_room_for):
            return
        had = list(before)
        draft.improve(job, most, pools, closed)
        if not draft.planned[job.id]:
            self._no_room_for.add(key)
        elif had and draft.planned[job.id][: len(had)] != had:
            self._no_room_for.clear()


def _queue(draft: Draft, shares: Shares) -> list[Job]:
    """The jobs without workers, in the order in which devices would reach them."""
    level = Counter(draft.devices_of)
    turns = []
    waiting = (job for job in draft.survey.jobs if not draft.planned[job.id])
    for job in sorted(waiting, key=lambda job: -job.priority):
        level[job.user] += job.min_workers * job.gpus
        turns.append(
            ((not job.urgent, job is not shares.reserved, level[job.user] / shares.weights[job.user]), job)
        )
    return [job for _, job in sorted(turns, key=lambda turn: turn[0])]


def _changes(draft: Draft) -> dict[str, Change]:
    """Stops, and those starts whose devices, CPUs and quota no stopping worker still holds."""
    survey = draft.survey
    cpus = {node.name: node.cpus for node in survey.cluster.nodes}
    occupied: Counter[str] = Counter()
    for job in survey.cluster.jobs:
        occupied[job.user] += len(job.workers) * job.gpus
        for worker in job.workers:
            cpus[worker.node] = cpus.get(worker.node, 0) - job.threads
    changes = {}
    for job in survey.jobs:
        planned = draft.planned[job.id]
        kept = {worker.id for worker in planned}
        change = changes[job.id] = Change(stop=[worker.id for worker in job.staying if worker.id not in kept])
        if 0 not in kept or change.stop or (job.workers and not job.staying):
            continue
        ready = []
        for worker in planned[len(job.staying) :]:
            in_quota = not job.gpus or occupied[job.user] + job.gpus <= survey.quota(job.user)
            if (
                in_quota
                and cpus[worker.node] >= job.threads
                and draft.room.busy.isdisjoint(worker.device_ids)
            ):
                ready.append(worker)
                cpus[worker.node] -= job.threads
                occupied[job.user] += job.gpus
        if job.staying or len(ready) >= (job.min_workers if job.live else len(planned)):
            change.start = [draft.room.placement(worker) for worker in ready]
        else:
            for worker in ready:
                cpus[worker.node] += job.threads
                occupied[job.user] -= job.gpus
    return changes
