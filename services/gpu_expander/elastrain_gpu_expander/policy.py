"""The decision: how many workers each job gets, and where. It is a pure function of a snapshot."""

from collections import Counter
from collections.abc import Iterator

from elastrain.units import count_of
from elastrain_gpu_expander import reasons
from elastrain_gpu_expander.room import Claim, Room
from elastrain_gpu_expander.shares import fair_sizes, floor_of
from elastrain_gpu_expander.snapshot import Change, Job, Snapshot


def decide(cluster: Snapshot) -> dict[str, Change]:
    """A change, with a reason, for each job that can take one."""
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
        draft.explain(job)
    for job_id, why in hopeless.items():
        draft.changes.setdefault(job_id, Change()).reason = why
    return draft.changes


class _Draft:
    """A plan in the making. `sizes` are what the jobs will have once it has been carried out."""

    def __init__(self, cluster: Snapshot, jobs: list[Job], due: dict[str, int]) -> None:
        self._cluster = cluster
        self._jobs = jobs
        self._due = due
        self._room = Room.left_in(cluster)
        self._sizes = {job.id: len(job.staying) for job in jobs}
        self._settled: set[str] = set()
        self._held: Counter[str] = Counter()
        self._leaving: Counter[str] = Counter()
        for job in cluster.jobs:
            self._held[job.user] += len(job.staying) * job.gpus
            self._leaving[job.user] += (len(job.workers) - len(job.staying)) * job.gpus
        self.changes = {job.id: Change() for job in jobs}

    def enforce_limits(self, job: Job) -> None:
        """After its range was narrowed, or its owner's quota lowered."""
        if self._sizes[job.id] > job.max_workers:
            self._shrink(job, max(job.sizes()), f"It is shrinking to {count_of(max(job.sizes()), 'worker')}.")
        if self._quota_left(job) < 0 and self._sizes[job.id] > self._due[job.id]:
            self._shrink(job, self._due[job.id], f"It is giving up devices to meet {job.user}'s quota.")

    def grow(self, job: Job, *, up_to: int, reclaiming: bool) -> None:
        if job.id in self._settled:
            return None
        size = self._sizes[job.id]
        for target in reversed([each for each in job.sizes() if size < each <= up_to]):
            wanted = target - size
            if self._quota_left(job) >= wanted * job.gpus and (claim := self._room.claim(job, wanted)):
                return self._take(job, target, claim)
            if reclaiming and (claim := self._reclaim(job, wanted)):
                return self._take(job, target, claim)

    def explain(self, job: Job) -> None:
        change = self.changes[job.id]
        if change.reason:
            return
        if job.staying or change.start:
            change.reason = reasons.running_at(job, len(job.staying) + len(change.start))
        elif self._sizes[job.id]:
            leaving = [j.id for j in self._jobs if self.changes[j.id].stop]
            leaving += [j.id for j in self._cluster.jobs if j.staying != j.workers and j.id not in leaving]
            change.reason = reasons.waiting_for_stops(job, leaving)
        else:
            change.reason = reasons.why_it_waits(job, self._cluster, self._room, self._held[job.user])

    def _take(self, job: Job, target: int, claim: Claim) -> None:
        wanted = target - self._sizes[job.id]
        ready = claim.ready
        if job.gpus:  # a quota also counts the devices of workers that are still stopping
            ready = ready[: max(self._quota_left(job) - self._leaving[job.user], 0) // job.gpus]
        change = self.changes[job.id]
        if job.staying and not job.live:
            if len(ready) == wanted:
                change.stop = [worker.id for worker in job.staying]
                change.reason = f"It starts again with {count_of(target, 'worker')}."
        elif job.staying or (not job.workers and len(ready) >= (job.min_workers if job.live else wanted)):
            change.start = ready
        self._room = claim.rest
        self._resize(job, target)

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
                if self._due[victim.id] <= size < self._sizes[victim.id]:
                    yield victim, size
        yield from ((victim, 0) for victim in victims if not self._due[victim.id])

    def _can_be_cut(self, job: Job) -> bool:
        return (
            bool(job.staying) and not self.changes[job.id].start and self._sizes[job.id] > self._due[job.id]
        )

    def _claim_after(self, job: Job, wanted: int, cuts: dict[str, tuple[Job, int]]) -> Claim | None:
        room, quota_left = self._room, self._quota_left(job)
        for victim, size in cuts.values():
            room = room.after_stopping(victim, victim.staying[size : self._sizes[victim.id]])
            if victim.user == job.user:
                quota_left += (self._sizes[victim.id] - size) * victim.gpus
        return room.claim(job, wanted) if quota_left >= wanted * job.gpus else None

    def _shrink(self, job: Job, size: int, reason: str) -> None:
        given_up = job.staying[size : self._sizes[job.id]]
        self._room = self._room.after_stopping(job, given_up)
        self._leaving[job.user] += len(given_up) * job.gpus
        self.changes[job.id] = Change(
            stop=[w.id for w in job.staying[size if job.live else 0 :]], reason=reason
        )
        self._resize(job, size)

    def _resize(self, job: Job, size: int) -> None:
        self._held[job.user] += (size - self._sizes[job.id]) * job.gpus
        self._sizes[job.id] = size
        self._settled.add(job.id)

    def _quota_left(self, job: Job) -> int:
        quota = self._cluster.users[job.user].quota
        return 2**31 if quota is None or not job.gpus else quota - self._held[job.user]
