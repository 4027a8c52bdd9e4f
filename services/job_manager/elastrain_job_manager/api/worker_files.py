"""The calls of NodeService about what a worker is given, and about the metrics that it writes."""

from elastrain.base import metric_lines
from elastrain.base.errors import InvalidInputError, NotFoundError
from elastrain.v1 import node_service_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.api.inputs import inputs_of
from elastrain_job_manager.auth.access import Caller
from elastrain_job_manager.domain import reports
from elastrain_job_manager.domain.progress import MAX_REASON_CHARACTERS
from elastrain_job_manager.domain.records import InputOrigin, JobRecord, WorkerRecord
from elastrain_job_manager.store import metric_rows
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.transaction import Transaction


class WorkerFileCalls:
    def __init__(self, database: Database, blobs: BlobStore) -> None:
        self._database, self._blobs = database, blobs

    async def GetInputs(self, request: pb.GetInputsRequest, caller: Caller) -> pb.Inputs:
        def read(tx: Transaction) -> tuple[JobRecord, pb.Inputs, dict[str, InputOrigin]]:
            job, _ = own_worker(tx, caller, request.worker_id)
            return job, *inputs_of(tx, self._blobs, job)

        job, files, origins = await self._database.read(read)

        def settle(tx: Transaction) -> None:
            with tx.changing(tx.job(job.id)) as present:
                present.provenance["inputs"] = origins

        if origins != job.provenance.get("inputs"):
            await self._database.write(settle)
        return files

    async def AppendMetrics(
        self, request: pb.AppendMetricsRequest, caller: Caller
    ) -> pb.AppendMetricsResponse:
        if len(request.rows) != len(request.line_numbers):
            raise InvalidInputError("Each row needs the number of its line.")
        for row in request.rows:
            metric_lines.checked(row.step, row.values)

        def append(tx: Transaction) -> None:
            job, worker = own_worker(tx, caller, request.worker_id)
            if worker.generation != job.generation:  # the job has gone on without it
                return
            numbered = zip(request.line_numbers, request.rows, strict=True)
            with tx.changing(job):
                new = reports.take_rows(job, [row for line, row in numbered if line > worker.metric_lines])
                if request.problem:
                    detail = request.problem[:MAX_REASON_CHARACTERS]
                    job.announce(Event.TYPE_JOB_CHANGED, "A line of its metrics was left out.", detail)
            metric_rows.add(tx, job, worker.id, new)
            metric_rows.note_lines_read(tx, worker.id, max([worker.metric_lines, *request.line_numbers]))

        await self._database.write(append)
        return pb.AppendMetricsResponse()


def own_worker(tx: Transaction, caller: Caller, worker_id: int) -> tuple[JobRecord, WorkerRecord]:
    """Present or awaited."""
    if job_id := tx.job_id_of_worker(worker_id):
        job = tx.job(job_id)
        worker = job.worker(worker_id)
        if worker and worker.node == caller.name:
            return job, worker
    for job_id, awaited in tx.awaited_on(caller.name).items():
        for worker in awaited:
            if worker.id == worker_id:
                return tx.job(job_id), worker
    raise NotFoundError(f"Worker {worker_id} is not, or no longer, assigned to {caller.name}.")
