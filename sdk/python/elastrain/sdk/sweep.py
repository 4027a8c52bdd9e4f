"""The SDK's handle on one sweep."""

import time

from elastrain.base.errors import NotFoundError
from elastrain.base.job_status import JobStatus
from elastrain.sdk.job import Job
from elastrain.sdk.session import Session
from elastrain.v1 import job_service_pb2


class Sweep:
    """A handle on a group of jobs. Get one from `Client.submit_sweep` or `Client.sweep`."""

    def __init__(self, session: Session, sweep_id: str) -> None:
        self.id = sweep_id
        self._session = session

    def __repr__(self) -> str:
        return f"<Sweep {self.id} at {self._session.connection.address}>"

    def jobs(self) -> list[JobStatus]:
        """In the order of their values."""
        if found := self._session.list_jobs(job_service_pb2.ListJobsRequest(sweep_id=self.id)):
            return found[::-1]
        raise NotFoundError(f'There is no sweep "{self.id[:40]}".')

    def wait(self, timeout: float | None = None) -> list[JobStatus]:
        """Until all have ended. Raises TimeoutError after `timeout` seconds."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        return [
            job if job.ended else Job(self._session, job.id).wait(deadline - time.monotonic())
            for job in self.jobs()
        ]

    def cancel(self, *, wait: bool = True) -> list[JobStatus]:
        request = job_service_pb2.CancelSweepRequest(name=f"sweeps/{self.id}")
        self._session.call(self._session.jobs.CancelSweep, request)
        return self.wait() if wait else self.jobs()

    def compare(self, by: str | None = None, *, highest_first: bool | None = None) -> list[JobStatus]:
        """Best first. By default by val_loss or loss; accuracies and scores count as better when higher."""
        from elastrain.base.ranking import rank

        return rank(self.jobs(), by, highest_first).jobs
