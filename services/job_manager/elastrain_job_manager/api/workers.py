"""WorkerService."""

from elastrain.base.errors import PermissionDeniedError
from elastrain.v1 import worker_service_pb2 as pb
from elastrain_job_manager.auth.access import Caller
from elastrain_job_manager.domain import lifecycle, mixing, pace, pausing, progress, reports
from elastrain_job_manager.domain.records import JobRecord, State, staying
from elastrain_job_manager.domain.stopping import warn
from elastrain_job_manager.store import checkpoints, history, metric_rows
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.job_blobs import JobBlobs
from elastrain_job_manager.store.transaction import Transaction


class WorkerApi:
    def __init__(self, database: Database, job_blobs: JobBlobs) -> None:
        self._database = database
        self._job_blobs = job_blobs

    async def GetGroup(self, request: pb.GetGroupRequest, caller: Caller) -> pb.Group:
        return await self._database.read(lambda tx: _group(tx, tx.job(caller.job_id)))

    async def ReportProgress(self, request: pb.ReportProgressRequest, caller: Caller) -> pb.Group:
        def report(tx: Transaction) -> pb.Group:
            with tx.changing(_job_led_by(tx, caller)) as job:
                nodes = filter(None, map(tx.node, {worker.node for worker in job.workers}))
                pace.measure(job, request, {d.id: d.type for node in nodes for d in node.devices}, tx.now)
                before = job.metrics, job.fit_returned
                progress.apply_report(job, request, tx.now)
                metric_rows.add(tx, job, caller.worker_id, reports.rows_of_fit(job, *before))
            history.record_point(tx, job)
            return _group(tx, job)

        return await self._database.write(report)

    async def CreateCheckpoint(self, request: pb.CreateCheckpointRequest, caller: Caller) -> pb.Checkpoint:
        digests = {request.checkpoint.manifest_digest, *request.digests}

        def create(tx: Transaction) -> set[str]:
            with tx.changing(_job_led_by(tx, caller)) as job:
                job.kills, job.checkpoint_error = 0, ""
            return checkpoints.add(tx, job, request.checkpoint, digests)

        await self._job_blobs.commit(caller.job_id, digests, create)
        return request.checkpoint

    async def HoldJob(self, request: pb.HoldJobRequest, caller: Caller) -> pb.HoldJobResponse:
        def hold(tx: Transaction) -> None:
            with tx.changing(_job_led_by(tx, caller)) as job:
                pausing.chief_holds(job, request.reason[: progress.MAX_REASON_CHARACTERS], tx.now)

        await self._database.write(hold)
        return pb.HoldJobResponse()

    async def DeclineToJoin(
        self, request: pb.DeclineToJoinRequest, caller: Caller
    ) -> pb.DeclineToJoinResponse:
        def decline(tx: Transaction) -> None:
            with tx.changing(tx.job(caller.job_id)) as job:
                worker = job.worker(caller.worker_id)
                if worker and worker.is_data_worker:
                    warn(job, worker, tx.now)
                    lifecycle.stop_adding_data_workers(job, request.reason[:1000])
                elif worker and mixing.is_on_another_type(job, worker):
                    warn(job, worker, tx.now)
                    mixing.rule_out(job, worker.device_type, request.reason[:1000])
                elif worker and not worker.is_chief:
                    warn(job, worker, tx.now)
                    lifecycle.stop_growing(job, len(staying(job.workers)), request.reason[:1000])

        await self._database.write(decline)
        return pb.DeclineToJoinResponse()


def _job_led_by(tx: Transaction, caller: Caller) -> JobRecord:
    # Checked inside the transaction: the chief may have been replaced since its token was.
    job = tx.job(caller.job_id)
    if job.chief is None or job.chief.id != caller.worker_id:
        raise PermissionDeniedError(f"Only the present chief of job {job.id} may make this call.")
    return job


def _group(tx: Transaction, job: JobRecord) -> pb.Group:
    return pb.Group(
        chief_address=job.chief_address,
        fit_index=job.fit_index,
        wanted_workers=len(staying(job.workers)),
        checkpoints=checkpoints.of_run(tx, job.id, job.run),
        may_resume_inexact=job.inexact_generation == job.generation,
        pause_requested=bool(job.pause_requested_by),
        data_workers=len(staying(job.data_workers)),
        is_ending=job.next_state in (State.CANCELLED, State.FAILED),
    )
