"""What a quota or a budget means for a user's jobs."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from elastrain import ElastrainError
from elastrain.base.units import count_of
from elastrain.cli.output import say

if TYPE_CHECKING:
    from elastrain import Client, JobStatus

_SCHEDULER_SECONDS = 5.0


def warn_of_budget(client: "Client") -> None:
    with contextlib.suppress(ElastrainError):  # the job has been submitted, and its id must still be printed
        if warning := client.whoami().budget_warning:
            say(f"warning: {warning}")


def running_jobs(client: "Client", user: str) -> list["JobStatus"]:
    """Those that count in the quota."""
    devices = (device for node in client.nodes() if not node.leased for device in node.devices)
    job_ids = {grant.job for device in devices for grant in device.grants if grant.user == user}
    return [client.job(job_id).status() for job_id in sorted(job_ids, key=int)]


def consequences(client: "Client", before: list["JobStatus"], quota: int) -> Iterator[str]:
    """A line for each job that gives way or stays beyond the quota, once the scheduler has decided."""
    sizes = {device.id: device.memory_bytes for node in client.nodes() for device in node.devices}

    def is_met(jobs: list["JobStatus"]) -> bool:
        held = sum(job.spec["gpus"] * fraction for job in jobs for fraction in _holdings(job, sizes))
        return round(held, 6) <= quota

    after, deadline = before, time.monotonic() + _SCHEDULER_SECONDS
    while not is_met(after) and time.monotonic() < deadline:
        time.sleep(0.2)
        after = [client.job(job.id).status() for job in before]
    for old, new in zip(before, after, strict=True):
        had, has = len(_holdings(old, sizes)), len(_holdings(new, sizes))
        if 0 < has < had:
            yield f"Job {new.id} shrinks from {had} to {count_of(has, 'worker')}."
        elif had and not has and not new.ended:
            yield f"Job {new.id} is suspended, and resumes when the quota has room."
        if has and not is_met(after):
            yield f"Job {new.id}: {new.reason}"


def _holdings(job: "JobStatus", sizes: dict[str, int | None]) -> list[float]:
    """For each worker that stays, the fraction of a device that it counts as."""
    return [
        (worker.grant_bytes or 0) / size
        if worker.shared and (size := sizes.get((worker.device or "").split(",")[0]))
        else 1
        for worker in job.workers + job.standby_workers
        if worker.state != "stopping"
    ]
