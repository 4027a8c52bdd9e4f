"""The decision: how many workers each job gets, and where. It is a pure function of a snapshot."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from elastrain.units import count_of
from elastrain_gpu_expander import reasons
from elastrain_gpu_expander.room import Claim, Room
from elastrain_gpu_expander.shares import fair_sizes, floor_of
from elastrain_gpu_expander.snapshot import Change, Job, Snapshot


def decide(cluster: Snapshot) -> dict[str, Change]:
    """A change, with a reason, for each job that can take one."""
    draft = _draft(cluster)
    in_motion = any(change.start or change.stop for change in draft.changes.values())
    if in_motion or any(job.staying != job.workers for job in cluster.jobs):
        return draft.changes
    # A restart job has to give up all that it holds in order to grow. So look at what it would then get.
    for job in filter(draft.might_grow_by_restart, cluster.jobs):
        stopped = replace(job, workers=tuple(replace(worker, stopping=True) for worker in job.workers))
        later = _draft(
            replace(cluster, jobs=tuple(stopped if each is job else each for each in cluster.jobs))
        )
        if later.sizes.get(job.id, 0) > len(job.workers):
            reason = f"It starts again with {count_of(later.sizes[job.id], 'worker')}."
            return draft.changes | {job.id: Change(stop=[worker.id for worker in job.workers], reason=reason)}
    return draft.changes


def _draft(cluster: Snapshot) -> "_Draft":
    jobs = [job for job in cluster.jobs if job.max_workers]
    whole = Room.whole(cluster)
    hopeless = {job.id: why for job in jobs if (why := reasons.why_it_never_fits(job, cluster, whole))}
    contenders = {job.id: job for job in jobs if job.staying or job.id not in hopeless}
    due = fair_sizes(cluster, list(contenders.values()))
    in_turn = [contenders[job_id] for job_id in due]

    draft = _Draft(cluster, in_turn, due)
    for job in reversed(in_turn):
        draft.enforce_limits(job)
    for job in in_turn:
        draft.grow(job, up_to=due[job.id], reclaiming=True)
    for job in in_turn:  # what shares left idle, since they take no account of types, nodes or CPUs
        draft.grow(job, up_to=job.max_workers, reclaiming=False)
    for job in in_turn:
        draft.start_what_is_ready(job)
    for job in in_turn:
        draft.explain(job)
    for job_id, why in hopeless.items():
        draft.changes.setdefault(job_id, Change()).reason = why
    return draft


class _Draft:
    """A plan in the making. `sizes` are what the jobs will have once it has been carried out."""

    def __init__(self, cluster: Snapshot, jobs: list[Job], due: dict[str, int]) -> None:
        self._cluster = cluster
        self._jobs = jobs
        self._due = due
        self._room = Room.left_in(cluster)
        self.sizes = {job.id: len(job.staying) for job in jobs}
        self._shrunk: set[str] = set()
        self._claims: dict[str, list[Claim]] = {job.id: [] for job in jobs}
        self._held: Counter[str] = Counter()
        self._occupied: Counter[str] = Counter()
        for job in cluster.jobs:
            self._held[job.user] += len(job.staying) * job.gpus
            self._occupied[job.user] += len(job.workers) * job.gpus
        self.changes = {job.id: Change() for job in jobs}

    def enforce_limits(self, job: Job) -> None:
        """After its range was narrowed, or its owner's quota lowered."""
        if self.sizes[job.id] > job.max_workers:
            self._shrink(job, max(job.sizes()), f"It is shrinking to {count_of(max(job.sizes()), 'worker')}.")
        if self._quota_left(job) < 0 and self.sizes[job.id] > self._due[job.id]:
            self._shrink(job, self._due[job.id], f"It is giving up devices to meet {job.user}'s quota.")

    def grow(self, job: Job, *, up_to: int, reclaiming: bool) -> None:
        if job.id in self._shrunk or (job.staying and not job.live):
            return
        size, claims = self.sizes[job.id], self._claims[job.id]
        if claims:
            job = replace(job, device_type=claims[0].device_type)
        for target in reversed([each for each in job.sizes() if size < each <= up_to]):
            wanted = target - size
            claim = self._room.claim(job, wanted) if self._quota_left(job) >= wanted * job.gpus else None
            if claim := claim or (self._reclaim(job, wanted) if reclaiming else None):
                claims.append(claim)
                self._room = claim.rest
                self._resize(job, target)
                return

    def might_grow_by_restart(self, job: Job) -> bool:
        if job.live or not 0 < len(job.workers) < job.max_workers:
            return False
        return self._due[job.id] > len(job.workers) or self._room.claim(job, 1) is not None

    def start_what_is_ready(self, job: Job) -> None:
        size, change = self.sizes[job.id], self.changes[job.id]
        wanted = size - len(job.staying)
        ready = [placement for claim in self._claims[job.id] for placement in claim.ready]
        if job.gpus:  # a quota also counts the devices of workers that are still stopping
            ready = ready[: max(self._quota_left(job, self._occupied), 0) // job.gpus]
        enough_to_begin = not job.workers and len(ready) >= (job.min_workers if job.live else wanted)
        if job.staying or enough_to_begin:
            change.start = ready
            self._occupied[job.user] += len(ready) * job.gpus

    def explain(self, job: Job) -> None:
        change = self.changes[job.id]
        if change.reason:
            return
        if job.staying or change.start:
            change.reason = reasons.running_at(job, len(job.staying) + len(change.start))
        elif self.sizes[job.id]:
            leaving = [j.id for j in self._jobs if self.changes[j.id].stop]
            leaving += [j.id for j in self._cluster.jobs if j.staying != j.workers and j.id not in leaving]
            change.reason = reasons.waiting_for_stops(job, leaving)
        else:
            change.reason = reasons.why_it_waits(job, self._cluster, self._room, self._held[job.user])

    def _reclaim(self, job: Job, wanted: int) -> Claim | None:
        """Take workers from jobs that are over their due, but only if that makes room for this one."""
        cuts: dict[str, tuple[Job, int]] = {}
        for victim, size in self._possible_cuts(job):
            cuts[victim.id] = victim, size
            if self._claim_after(job, wanted, cuts):
                break
        else:
            return None
        for victim_id in list(cuts):  # spare those whose workers turned out to be of no use
            others = {key: cut for key, cut in cuts.items() if key != victim_id}
            if self._claim_after(job, wanted, others):
                cuts = others
        for victim, size in cuts.values():
            verb = "shrinking" if size else "suspended"
            self._shrink(victim, size, f"It is {verb} to make room for job {job.id}.")
        return self._room.claim(job, wanted)

    def _possible_cuts(self, job: Job) -> Iterator[tuple[Job, int]]:
        """Ever deeper cuts: every shrink comes before any suspension."""
        victims = [each for each in reversed(self._jobs) if each is not job and self._can_be_cut(each)]
        for victim in victims:
            smaller = {floor_of(victim), *victim.sizes()}
            for size in sorted(smaller, reverse=True):
                if self._due[victim.id] <= size < self.sizes[victim.id]:
                    yield victim, size
        yield from ((victim, 0) for victim in victims if not self._due[victim.id])

    def _can_be_cut(self, job: Job) -> bool:
        return len(job.staying) >= self.sizes[job.id] > self._due[job.id]

    def _claim_after(self, job: Job, wanted: int, cuts: dict[str, tuple[Job, int]]) -> Claim | None:
        room, quota_left = self._room, self._quota_left(job)
        for victim, size in cuts.values():
            room = room.after_stopping(victim, victim.staying[size : self.sizes[victim.id]])
            if victim.user == job.user:
                quota_left += (self.sizes[victim.id] - size) * victim.gpus
        return room.claim(job, wanted) if quota_left >= wanted * job.gpus else None

    def _shrink(self, job: Job, size: int, reason: str) -> None:
        given_up = job.staying[size : self.sizes[job.id]]
        self._room = self._room.after_stopping(job, given_up)
        self._shrunk.add(job.id)
        self.changes[job.id] = Change(
            stop=[w.id for w in job.staying[size if job.live else 0 :]], reason=reason
        )
        self._resize(job, size)

    def _resize(self, job: Job, size: int) -> None:
        self._held[job.user] += (size - self.sizes[job.id]) * job.gpus
        self.sizes[job.id] = size

    def _quota_left(self, job: Job, taken: Counter[str] | None = None) -> int:
        quota = self._cluster.users[job.user].quota
        taken = self._held if taken is None else taken
        return 2**31 if quota is None or not job.gpus else quota - taken[job.user]
