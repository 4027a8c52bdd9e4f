"""The SDK's handle on one job."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elastrain.base import job_spec
from elastrain.base.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
    explained,
)
from elastrain.base.job_status import JobStatus, job_status, refusal_to_pause
from elastrain.sdk.session import Session
from elastrain.v1 import history_service_pb2, job_pb2, job_service_pb2

if TYPE_CHECKING:
    from datetime import timedelta

    from elastrain.sdk.files.download import Origin
    from elastrain.sdk.tunnels.forward import Forward
    from elastrain.sdk.tunnels.stacks import WorkerStacks
    from elastrain.sdk.tunnels.streams import Input, Output
    from elastrain.v1.folder_pb2 import FolderEntry

_Path = str | os.PathLike[str]


class Job:
    """A handle on one job. Get one from `Client.submit` or `Client.job`."""

    def __init__(self, session: Session, job_id: str) -> None:
        self.id = job_id
        self._name = f"jobs/{job_id}"
        self._session = session
        self._stub = session.jobs

    def __repr__(self) -> str:
        return f"<Job {self.id} at {self._session.connection.address}>"

    def status(self) -> JobStatus:
        return job_status(self._get())

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait until the job has ended, whichever way. Raises TimeoutError after `timeout` seconds.

        Raises ConflictError if the cluster has paused the job, since it then needs someone to resume it.
        """
        return _unless_held(self.wait_until(lambda status: status.ended or _is_held(status), timeout))

    def wait_until(self, done: Callable[[JobStatus], bool], timeout: float | None = None) -> JobStatus:
        """Wait until `done` holds for the job's status. Raises TimeoutError after `timeout` seconds."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        job = self._next_version("", 0)
        while not done(status := job_status(job)):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {self.id} is still {status.state}: {status.reason}")
            job = self._next_version(job.etag, min(deadline - time.monotonic(), 10))
        return status

    def cancel(self, *, wait: bool = True) -> JobStatus:
        job = self._session.call(self._stub.CancelJob, job_service_pb2.CancelJobRequest(name=self._name))
        return self.wait_until(lambda status: status.ended) if wait else job_status(job)

    def pause(self, *, wait: bool = True, force: bool = False) -> JobStatus:
        """Stop the job and free its devices. A job inside `fit` saves a checkpoint first.

        One that could not resume is frozen. Raises ConflictError if it cannot be, unless `force` is given.
        """
        request = job_service_pb2.PauseJobRequest(name=self._name, force=force)
        job = self._session.call(self._stub.PauseJob, request)
        if not wait:
            return job_status(job)
        stopping = {worker.id for worker in job.workers if worker.state != job_pb2.Worker.STATE_FREEZING}
        while job.pause_requested:
            job = self._next_version(job.etag, 10)
        is_stopping = any(worker.state == job_pb2.Worker.STATE_STOPPING for worker in job.workers)
        if job.checkpoint_error and job.state == job_pb2.Job.STATE_RUNNING and not is_stopping:
            raise ConflictError(
                f"Job {self.id} was not paused, and runs on: its checkpoint failed. {job.checkpoint_error}"
            )
        if job.freeze_refusal and job.state == job_pb2.Job.STATE_RUNNING and not is_stopping:
            raise ConflictError(refusal_to_pause(self.id, job.freeze_refusal))
        while stopping & {worker.id for worker in job.workers}:
            job = self._next_version(job.etag, 10)
        return job_status(job)

    def resume(self, *, inexact: bool = False, time_limit: "str | timedelta | None" = None) -> JobStatus:
        """`inexact` goes on although libraries, the type of device or data have changed.

        `time_limit`, such as `"8h"`, counts over all of its starts, and revives a job that ran out of time.
        """
        request = job_service_pb2.ResumeJobRequest(name=self._name, inexact=inexact)
        if time_limit is not None:
            from elastrain.sdk.job_file import as_value, read_duration

            request.time_limit.CopyFrom(read_duration(as_value(time_limit, "time_limit")))
        return _unless_held(job_status(self._session.call(self._stub.ResumeJob, request)))

    def resize(self, workers: int | str) -> JobStatus:
        """Set the job's size, or its range such as `"1..4"`. The change follows in the background."""
        from elastrain.base.readers.yaml_file import Value
        from elastrain.sdk.job_file import read_workers

        low, high = read_workers(Value(str(workers), "workers"))
        request = job_service_pb2.ResizeJobRequest(name=self._name, min_workers=low, max_workers=high)
        return job_status(self._session.call(self._stub.ResizeJob, request))

    def run_again(self, workers: int | str) -> "Job":
        """A new job of yours with the same files, settings and seed, at another size."""
        return self.rerun(workers=workers)

    def rerun(self, *, from_checkpoint: bool = False, request_id: str | None = None, **keys: object) -> "Job":
        """A new job with the same files, seed, settings and inputs, but for the job file's `keys` given here.

        With `from_checkpoint` it goes on from this job's last checkpoint. The client's `on_remark` is first
        told of all that could lead to another result.
        """
        request = self._rerun_request(from_checkpoint, keys, upload=True)
        for sentence in self._session.call(self._stub.RerunJob, request).warnings:
            self._session.remark(f"The result may differ. {sentence}")
        request.validate_only, request.request_id = False, request_id or os.urandom(16).hex()
        return Job(self._session, self._session.call(self._stub.RerunJob, request).job.id)

    def check_rerun(self, *, from_checkpoint: bool = False, **keys: object) -> list[str]:
        """Why such a rerun might end on another result, as sentences. It makes no job."""
        request = self._rerun_request(from_checkpoint, keys, upload=False)
        warnings = list(self._session.call(self._stub.RerunJob, request).warnings)
        return warnings + ["It would get the files of workdir, which may differ."] * bool(keys.get("workdir"))

    def _rerun_request(
        self, from_checkpoint: bool, keys: dict[str, object], *, upload: bool
    ) -> job_service_pb2.RerunJobRequest:
        from elastrain.sdk import naming
        from elastrain.sdk.job_file import as_values, change_spec

        original = self._get()
        if original.user != self._session.describe_cluster().user.id:
            raise PermissionDeniedError(f"Job {self.id} belongs to {original.user}, and so do its files.")
        request = job_service_pb2.RerunJobRequest(
            name=self._name, spec=original.spec, from_checkpoint=from_checkpoint, validate_only=True
        )
        del request.spec.after[:]
        workdir = change_spec(request.spec, as_values(naming.with_ids(keys)))
        naming.resolve_earlier_jobs(self._session, request.spec)
        if workdir and upload:
            self._session.give_files(request.spec, workdir)
        return request

    def tag(self, *tags: str, remove: Sequence[str] = ()) -> JobStatus:
        """Add tags, or remove some. It works after the job has ended too."""
        unwanted = [remove] if isinstance(remove, str) else remove
        request = job_service_pb2.TagJobRequest(name=self._name, add=tags, remove=unwanted)
        return job_status(self._session.call(self._stub.TagJob, request))

    def history(self) -> list[dict[str, Any]]:
        """A row for each report, with `step`, `time` and the metrics. `pandas.DataFrame` takes the list.

        A metric that is itself called `time` keeps that name, and the row's time is then `report_time`.
        """
        request = history_service_pb2.ListMetricRowsRequest(name=self._name, page_size=1000)
        rows = [
            row
            for page in self._session.pages(self._session.history.ListMetricRows, request)
            for row in page.rows
        ]
        time_key = "report_time" if any("time" in row.values for row in rows) else "time"
        return [
            {"step": row.step, time_key: row.create_time.ToDatetime(UTC).isoformat(timespec="milliseconds")}
            | dict(sorted(row.values.items()))
            for row in rows
        ]

    def set_priority(self, priority: str) -> JobStatus:
        """`low`, `normal`, `high` or, from an admin, `urgent`."""
        if (value := job_spec.PRIORITIES.get(priority.strip().lower())) is None:
            raise InvalidInputError(f'"{priority}" is not a priority. Write low, normal, high or urgent.')
        request = job_service_pb2.PrioritizeJobRequest(name=self._name, priority=value)
        return job_status(self._session.call(self._stub.PrioritizeJob, request))

    def logs(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        worker: int = 0,
        data_worker: int = 0,
        run: int = 0,
    ) -> Iterator[bytes]:
        """The job's output in chunks. `follow` goes on until the job ends, and `tail` counts lines.

        `worker` is a rank, and `data_worker` counts from 1. Without them it is the chief's.
        `run` counts from 1, and picks one of the times that the job started from the top.
        """
        request = job_service_pb2.ReadLogRequest(
            name=self._name,
            follow=follow,
            tail_lines=tail,
            worker_rank=worker,
            data_worker=data_worker,
            run=run,
        )
        while True:
            self.status()  # waits for a job manager that is restarting
            try:
                for reply in self._stub.ReadLog(request):
                    request.offset_bytes = reply.next_offset_bytes
                    request.ClearField("tail_lines")
                    yield reply.data
                return
            except UnavailableError:
                continue

    def attach(
        self, *, stdin: "Input" = None, stdout: "Output" = None, stderr: "Output" = None
    ) -> int | None:
        """Join a shell, once it runs, and return its exit code. None: the user has left it running.

        The streams are this process's, or else files. `stdin` can be bytes. A paused shell is resumed.
        """
        from elastrain.sdk.tunnels import entering, streams

        return entering.attach(self._session, self, streams.Streams(stdin, stdout, stderr))

    def notebook_url(self) -> str:
        """A secret link to a notebook, once it runs. A paused one is resumed."""
        from elastrain.sdk.tunnels import entering

        return entering.notebook_url(self._session, self)

    def exec(
        self,
        command: str | Sequence[str] | None = None,
        *,
        worker: int = 0,
        stdin: "Input" = None,
        stdout: "Output" = None,
        stderr: "Output" = None,
    ) -> int:
        """Run a command, or else a shell, beside a worker, and return its code. See `attach` for streams."""
        from elastrain.sdk.tunnels import entering, streams

        return entering.execute(self._session, self, command, worker, streams.Streams(stdin, stdout, stderr))

    def stacks(self) -> "list[WorkerStacks]":
        """What each Python process of each worker is doing."""
        from elastrain.sdk.tunnels import stacks

        return stacks.fetch(self._session, self._name)

    def forward(self, port: int, *, local_port: int | None = None, worker: int = 0) -> "Forward":
        """Make a port of a worker reachable on 127.0.0.1: by default as the same port, if that is free."""
        from elastrain.sdk.tunnels import entering

        return entering.forward(self._session, self, port, local_port, worker)

    def clean(self) -> JobStatus:
        """Delete the log, outputs and checkpoints of a job that has ended."""
        return job_status(
            self._session.call(self._stub.CleanJob, job_service_pb2.CleanJobRequest(name=self._name))
        )

    def download_outputs(self, folder: _Path, *, run: int = 0, overwrite: bool = False) -> list[Path]:
        """Write the job's outputs under `folder`, and return the files' paths. It works while it runs.

        Raises ConflictError rather than replace a file that no download wrote, unless `overwrite` is given.
        """
        request = job_service_pb2.GetOutputsRequest(name=self._name, run=run)
        entries = self._session.call(self._stub.GetOutputs, request).entries
        job = self._get()
        return self._download(entries, self._name, folder, _origin(job, "outputs", run or job.run), overwrite)

    def download_checkpoint(self, folder: _Path, *, run: int = 0, overwrite: bool = False) -> list[Path]:
        """Likewise, the job's last checkpoint. The list is empty if it has saved none.

        From an elastic `fit` it has `weights.npz`, whose arrays are those of `model.get_weights()`.
        From PyTorch it has `weights.safetensors`, by the names of `state_dict()`.
        """
        request = job_service_pb2.GetCheckpointRequest(name=self._name, run=run)
        saved = self._session.call(self._stub.GetCheckpoint, request)
        job = self._get()
        origin = _origin(job, "checkpoint", run or job.run)
        if not saved.manifest_digests:
            return self._download(saved.files.entries, self._name, folder, origin, overwrite)
        import tempfile

        from elastrain.sdk.files.saved_weights import fetch_weights

        with tempfile.TemporaryDirectory() as made:
            blobs = self._session.blobs(self._name)
            weights = self._session.call(
                lambda to: fetch_weights(blobs, saved.manifest_digests, to), Path(made)
            )
            at_hand, own = {weights.digest: Path(made, weights.path)}, list(saved.files.entries)
            if any(each.path == weights.path for each in own):
                weights.path = f"elastrain-{weights.path}"
            return self._download([weights, *own], self._name, folder, origin, overwrite, at_hand)

    def download_code(self, folder: _Path, *, overwrite: bool = False) -> list[Path]:
        """Likewise, the files that the job was given. Only its owner can read those."""
        job = self._get()
        if job.user != self._session.describe_cluster().user.id:
            raise PermissionDeniedError(f"Job {self.id} belongs to {job.user}, and so do its files.")
        if job.files_expired:
            raise NotFoundError(f"The files of job {self.id} have been deleted. {job.files_removal}".strip())
        uploads = f"users/{job.user}"
        entries = self._session.call(self._session.blobs(uploads).read_folder, job.spec.workdir_digest)
        return self._download(entries, uploads, folder, _origin(job, "code", 0), overwrite)

    def _download(
        self,
        entries: "Sequence[FolderEntry]",
        parent: str,
        folder: _Path,
        origin: "Origin",
        overwrite: bool,
        at_hand: dict[str, Path] | None = None,
    ) -> list[Path]:
        """`at_hand` are files that are not the cluster's, by digest."""
        import shutil

        from elastrain.sdk.files.download import download

        def fetch(files: "Sequence[FolderEntry]", place: Path) -> None:
            local = at_hand or {}
            for file in (each for each in files if each.digest in local):
                shutil.copyfile(local[file.digest], place / file.path)
            stored = [each for each in files if each.digest not in local]
            self._session.call(lambda root: self._session.blobs(parent).unpack(stored, root), place)

        try:
            return download(entries, Path(folder), fetch, origin, overwrite=overwrite)
        except OSError as error:
            raise InvalidInputError(f"Cannot write {explained(error, folder)}") from None

    def _get(self) -> job_pb2.Job:
        return self._session.call(self._stub.GetJob, job_service_pb2.GetJobRequest(name=self._name))

    def _next_version(self, etag: str, seconds: float) -> job_pb2.Job:
        request = job_service_pb2.WaitJobRequest(name=self._name, etag=etag)
        request.timeout.FromMilliseconds(round(seconds * 1000))
        return self._session.call(self._stub.WaitJob, request)


def _is_held(job: JobStatus) -> bool:
    return job.held and job.state == "paused"


def _unless_held(job: JobStatus) -> JobStatus:
    if _is_held(job):
        raise ConflictError(f"Job {job.id} is paused until someone resumes it. {job.reason}")
    return job


def _origin(job: job_pb2.Job, part: str, run: int) -> "Origin":
    """With the time, since every cluster has a job 1."""
    from elastrain.sdk.files.download import Origin

    return Origin(f"{part} of job {job.id} at {job.create_time.ToJsonString()}", run)
