"""The SDK's handle on one sweep, or one search."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from elastrain.base.errors import NotFoundError
from elastrain.base.job_status import JobStatus
from elastrain.sdk.job import Job
from elastrain.sdk.session import Session
from elastrain.v1 import job_service_pb2

if TYPE_CHECKING:
    from elastrain.base.ranking import Ranking

_NEXT_TRIAL_SECONDS = 0.1


@dataclass(frozen=True)
class SearchStatus:
    trials: int
    made_trials: int
    at_once: int
    metric: str | None
    highest_is_best: bool
    stop_early: bool
    closed: bool
    """It makes no more trials. The last ones may still run."""
    reason: str | None
    """Why it closed before its time."""


class Sweep:
    """A handle on a group of jobs. Get one from `Client.submit_sweep`, `submit_search` or `sweep`."""

    def __init__(self, session: Session, sweep_id: str) -> None:
        self.id = sweep_id
        self._session = session

    def __repr__(self) -> str:
        return f"<Sweep {self.id} at {self._session.connection.address}>"

    def jobs(self) -> list[JobStatus]:
        """In the order of their values. Of a search, the trials that it has made so far."""
        if found := self._session.list_jobs(job_service_pb2.ListJobsRequest(sweep_id=self.id)):
            return found[::-1]
        raise NotFoundError(f'There is no sweep "{self.id[:40]}".')

    def search(self) -> SearchStatus | None:
        """None if it is no search."""
        if not (sweep := self._get()).HasField("search"):
            return None
        search = sweep.search
        return SearchStatus(
            trials=search.trials,
            made_trials=search.made_trials,
            at_once=search.at_once,
            metric=search.metric or None,
            highest_is_best=search.highest_is_best,
            stop_early=search.stop_early,
            closed=search.closed,
            reason=search.reason or None,
        )

    def wait(self, timeout: float | None = None) -> list[JobStatus]:
        """Until all have ended, a search's later trials too. Raises TimeoutError after `timeout` seconds."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        ended = {job.id: job for job in self.jobs() if job.ended}
        while True:
            sweep = self._get()
            new = [job_id for job_id in sweep.job_ids if job_id not in ended]
            for job_id in new:
                ended[job_id] = Job(self._session, job_id).wait(deadline - time.monotonic())
            if sweep.search.closed or not sweep.HasField("search"):
                return [ended[job_id] for job_id in sweep.job_ids]
            if not new:
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"{self.id} has made {len(ended)} of {sweep.search.trials} trials.")
                time.sleep(_NEXT_TRIAL_SECONDS)

    def cancel(self, *, wait: bool = True) -> list[JobStatus]:
        """A search makes no more trials."""
        request = job_service_pb2.CancelSweepRequest(name=f"sweeps/{self.id}")
        self._session.call(self._session.jobs.CancelSweep, request)
        return self.wait() if wait else self.jobs()

    def compare(self, by: str | None = None, *, highest_first: bool | None = None) -> list[JobStatus]:
        """Best first. By default by a search's metric, val_loss or loss, in the way that its name tells."""
        return self.ranking(by, highest_first=highest_first).jobs

    def ranking(self, by: str | None = None, *, highest_first: bool | None = None) -> "Ranking":
        """The `jobs` in that order, with the `best` so far if there is one, and a `summary`."""
        from elastrain.base.ranking import rank_trials

        return rank_trials(self.jobs(), self._get().search, by, highest_first)

    def _get(self) -> job_service_pb2.Sweep:
        request = job_service_pb2.GetSweepRequest(name=f"sweeps/{self.id}")
        return self._session.call(self._session.jobs.GetSweep, request)
