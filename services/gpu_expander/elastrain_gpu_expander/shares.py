"""Weighted fair shares of the devices, as a size for each job."""

from collections import Counter
from collections.abc import Sequence

from elastrain_gpu_expander.snapshot import Job, Snapshot


def fair_sizes(cluster: Snapshot, jobs: Sequence[Job]) -> dict[str, int]:
    """Each job's due number of workers, in the order in which the jobs got their first.

    Devices go out one step at a time, always to the user with the fewest for their weight. So what one user
    cannot use, the others get. A user's jobs all get their minimum before any of them grows.
    """
    left = sum(len(node.devices) for node in cluster.nodes)
    given: Counter[str] = Counter()
    sizes: dict[str, int] = {}

    def give(job: Job, size: int) -> None:
        nonlocal left
        devices = (size - sizes.get(job.id, 0)) * job.gpus
        left -= devices
        given[job.user] += devices
        sizes[job.id] = size

    def next_step(user: str) -> tuple[Job, int] | None:
        quota = cluster.users[user].quota
        room = max(left if quota is None else min(left, quota - given[user]), 0)
        steps = [
            (job, size)
            for job in jobs_of[user]
            if (size := next((each for each in steps_of[job.id] if each > sizes.get(job.id, 0)), 0))
            and (size - sizes.get(job.id, 0)) * job.gpus <= room
        ]
        return min(steps, key=lambda step: _turn(step[0], sizes.get(step[0].id, 0)), default=None)

    steps_of = {job.id: [floor_of(job), *job.sizes()] for job in jobs}
    jobs_of: dict[str, list[Job]] = {}
    for job in jobs:
        jobs_of.setdefault(job.user, []).append(job)
        if job.staying and not job.resumable:  # stopping it would lose its work
            give(job, floor_of(job))

    steps = {user: step for user in jobs_of if (step := next_step(user))}
    while steps:
        # On a tie, whoever has the device keeps it.
        user = min(
            steps, key=lambda u: (given[u] / cluster.users[u].weight, len(steps[u][0].staying) < steps[u][1])
        )
        if next_step(user) == steps[user]:
            give(*steps[user])
        if step := next_step(user):
            steps[user] = step
        else:
            del steps[user]
    return sizes | {job.id: 0 for job in jobs if job.id not in sizes}


def floor_of(job: Job) -> int:
    """The least that the job runs with. It can be under its minimum after a loss, or a resize upwards."""
    return min(job.min_workers, len(job.staying)) if job.staying else job.min_workers


def _turn(job: Job, size: int) -> tuple[bool, int, int, bool]:
    return size >= job.min_workers, -job.priority, size, len(job.staying) <= size
