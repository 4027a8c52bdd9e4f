"""The SDK's handles on one job and on one sweep."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from elastrain import job_spec
from elastrain.errors import InvalidInputError, NotFoundError, PermissionDeniedError, UnavailableError
from elastrain.job_status import JobStatus, job_status
from elastrain.v1 import job_pb2, job_service_pb2

if TYPE_CHECKING:
    from elastrain.client import Client

_RISING_METRICS = ("acc", "auc", "precision", "recall", "f1", "iou", "r2", "score", "similarity")


class Job:
    """A handle on one job. Get one from `Client.submit` or `Client.job`."""

    def __init__(self, client: "Client", job_id: str) -> None:
        self.id = job_id
        self._name = f"jobs/{job_id}"
        self._client = client
        self._stub = client._jobs

    def __repr__(self) -> str:
        return f"<Job {self.id} at {self._client.address}>"

    def status(self) -> JobStatus:
        return job_status(
            self._client._call(self._stub.GetJob, job_service_pb2.GetJobRequest(name=self._name))
        )

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait until the job has ended, whichever way. Raises TimeoutError after `timeout` seconds."""
        return self._wait_until(lambda status: status.ended, timeout)

    def cancel(self, *, wait: bool = True) -> JobStatus:
        job = self._client._call(self._stub.CancelJob, job_service_pb2.CancelJobRequest(name=self._name))
        return self.wait() if wait else job_status(job)

    def pause(self, *, wait: bool = True) -> JobStatus:
        """Stop the job and free its devices. A job inside `fit` saves a checkpoint first."""
        job = self._client._call(self._stub.PauseJob, job_service_pb2.PauseJobRequest(name=self._name))
        if not wait:
            return job_status(job)
        stopping = {worker.id for worker in job.workers}
        while stopping & {worker.id for worker in job.workers}:
            job = self._next_version(job.etag, 10)
        return job_status(job)

    def resume(self) -> JobStatus:
        request = job_service_pb2.ResumeJobRequest(name=self._name)
        return job_status(self._client._call(self._stub.ResumeJob, request))

    def resize(self, workers: int | str) -> JobStatus:
        """Set the job's size, or its range such as `"1..4"`. The change follows in the background."""
        from elastrain.job_file import read_workers
        from elastrain.yaml_file import Value

        low, high = read_workers(Value(str(workers), "workers"))
        request = job_service_pb2.ResizeJobRequest(name=self._name, min_workers=low, max_workers=high)
        return job_status(self._client._call(self._stub.ResizeJob, request))

    def run_again(self, workers: int | str) -> "Job":
        """A new job of yours with the same files, settings and seed, at another size."""
        from elastrain.job_file import read_workers
        from elastrain.yaml_file import Value

        original = self._client._call(self._stub.GetJob, job_service_pb2.GetJobRequest(name=self._name))
        if original.user != self._client.whoami().name:
            raise PermissionDeniedError(f"Job {self.id} belongs to {original.user}, and so do its files.")
        request = job_service_pb2.CreateJobRequest(job=original, request_id=os.urandom(16).hex())
        spec = request.job.spec
        spec.min_workers, spec.max_workers = read_workers(Value(str(workers), "workers"))
        del spec.after[:]
        for name in spec.secrets:  # the cluster gives no secret back
            spec.secrets[name] = os.getenv(name, "")
            if not spec.secrets[name]:
                raise InvalidInputError(f"Job {self.id} had the secret {name}. Export it first.")
        return Job(self._client, self._client._call(self._stub.CreateJob, request).id)

    def set_priority(self, priority: str) -> JobStatus:
        """`low`, `normal`, `high` or, from an admin, `urgent`."""
        if (value := job_spec.PRIORITIES.get(priority.strip().lower())) is None:
            raise InvalidInputError(f'"{priority}" is not a priority. Write low, normal, high or urgent.')
        request = job_service_pb2.PrioritizeJobRequest(name=self._name, priority=value)
        return job_status(self._client._call(self._stub.PrioritizeJob, request))

    def logs(
        self, *, follow: bool = False, tail: int | None = None, worker: int = 0, data_worker: int = 0
    ) -> Iterator[bytes]:
        """The job's output in chunks. `follow` goes on until the job ends, and `tail` counts lines.

        `worker` is a rank, and `data_worker` counts from 1. Without them it is the chief's.
        """
        request = job_service_pb2.ReadLogRequest(
            name=self._name, follow=follow, tail_lines=tail, worker_rank=worker, data_worker=data_worker
        )
        while True:
            self.status()  # waits for a job manager that is restarting
            try:
                for reply in self._stub.ReadLog(request):
                    request.offset_bytes = reply.next_offset_bytes or request.offset_bytes + len(reply.data)
                    request.ClearField("tail_lines")
                    yield reply.data
                return
            except UnavailableError:
                continue

    def clean(self) -> JobStatus:
        """Delete the log, outputs and checkpoints of a job that has ended."""
        return job_status(
            self._client._call(self._stub.CleanJob, job_service_pb2.CleanJobRequest(name=self._name))
        )

    def download_outputs(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write the job's outputs under `folder`, and return the files' paths. It works while it runs."""
        from elastrain.files.transfer import Blobs

        request = job_service_pb2.GetOutputsRequest(name=self._name)
        entries = self._client._call(self._stub.GetOutputs, request).entries
        blobs = Blobs(self._client._connection, self._name, self._client._on_transfer)
        try:
            if entries:
                self._client._call(lambda root: blobs.unpack(entries, root), Path(folder))
        except OSError as error:
            raise InvalidInputError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None
        return [Path(folder, entry.path) for entry in entries if entry.digest]

    def _wait_until(self, done: Callable[[JobStatus], bool], timeout: float | None) -> JobStatus:
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        job = self._next_version("", 0)
        while not done(status := job_status(job)):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {self.id} is still {status.state}: {status.reason}")
            job = self._next_version(job.etag, min(deadline - time.monotonic(), 10))
        return status

    def _next_version(self, etag: str, seconds: float) -> job_pb2.Job:
        request = job_service_pb2.WaitJobRequest(name=self._name, etag=etag)
        request.timeout.FromMilliseconds(round(seconds * 1000))
        return self._client._call(self._stub.WaitJob, request)


class Sweep:
    """A handle on a group of jobs. Get one from `Client.submit_sweep` or `Client.sweep`."""

    def __init__(self, client: "Client", sweep_id: str) -> None:
        self.id = sweep_id
        self._client = client

    def __repr__(self) -> str:
        return f"<Sweep {self.id} at {self._client.address}>"

    def jobs(self) -> list[JobStatus]:
        """In the order of their values."""
        if found := self._client.jobs(sweep=self.id):
            return found[::-1]
        raise NotFoundError(f'There is no sweep "{self.id[:40]}".')

    def wait(self, timeout: float | None = None) -> list[JobStatus]:
        """Until all have ended. Raises TimeoutError after `timeout` seconds."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        return [
            job if job.ended else self._client.job(job.id).wait(deadline - time.monotonic())
            for job in self.jobs()
        ]

    def cancel(self, *, wait: bool = True) -> list[JobStatus]:
        request = job_service_pb2.CancelSweepRequest(name=f"sweeps/{self.id}")
        self._client._call(self._client._jobs.CancelSweep, request)
        return self.wait() if wait else self.jobs()

    def compare(self, by: str | None = None, *, highest_first: bool | None = None) -> list[JobStatus]:
        """Best first. By default by val_loss or loss; accuracies and scores count as better when higher."""
        return ranked(self.jobs(), by, highest_first)


def ranked(jobs: list[JobStatus], by: str | None, highest_first: bool | None) -> list[JobStatus]:
    known = sorted({name for job in jobs for name in job.metrics})
    if by and known and by not in known:
        raise InvalidInputError(f'No job has a metric "{by}". They have: {", ".join(known)}.')
    metric = by or ("val_loss" if "val_loss" in known else "loss")
    if highest_first is None:
        highest_first = "loss" not in metric and any(word in metric.lower() for word in _RISING_METRICS)

    def place(job: JobStatus) -> tuple[bool, bool, float]:
        value = job.metrics.get(metric, float("nan"))
        return (
            value != value,
            job.state != "succeeded",
            0 if value != value else -value if highest_first else value,
        )

    return sorted(jobs, key=place)


def choose_by_name(text: str, candidates: list[JobStatus]) -> JobStatus:
    """Among jobs whose names start with `text`, newest first. It never guesses between active ones."""
    named = [job for job in candidates if job.name == text] or candidates
    if not named:
        raise NotFoundError(f'There is no job "{text[:40]}". Give an id, or the name of one of your jobs.')
    if len(names := sorted({job.name for job in named})) > 1:
        raise InvalidInputError(f'"{text}" could be {", ".join(names[:5])}. Type more of the name, or an id.')
    if len(active := [job for job in named if not job.ended]) > 1:
        ids = ", ".join(job.id for job in active[:10])
        raise InvalidInputError(f'Several active jobs are called "{names[0]}": {ids}. Give an id.')
    return (active or named)[0]
