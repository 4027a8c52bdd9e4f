"""WorkerService."""

import asyncio

from elastrain.errors import PermissionDeniedError
from elastrain.rpc.wire import join_address, split_address
from elastrain.v1 import worker_service_pb2 as pb
from elastrain_job_manager import lifecycle, pace, progress
from elastrain_job_manager.access import Caller
from elastrain_job_manager.files.blob_store import BlobStore
from elastrain_job_manager.records import JobRecord, WorkerState, staying
from elastrain_job_manager.stopping import warn
from elastrain_job_manager.store import history
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction


class WorkerApi:
    def __init__(self, database: Database, blobs: BlobStore) -> None:
        self._database = database
        self._blobs = blobs

    async def GetGroup(self, request: pb.GetGroupRequest, caller: Caller) -> pb.Group:
        return await self._database.read(lambda tx: _group(tx, tx.job(caller.job_id)))

    async def ReportProgress(self, request: pb.ReportProgressRequest, caller: Caller) -> pb.Group:
        def report(tx: Transaction) -> pb.Group:
            with tx.changing(_job_led_by(tx, caller)) as job:
                nodes = filter(None, map(tx.node, {worker.node for worker in job.workers}))
                pace.measure(job, request, {d.id: d.type for node in nodes for d in node.devices}, tx.now)
                progress.apply_report(job, request, tx.now)
            history.record_point(tx, job)
            return _group(tx, job)

        return await self._database.write(report)

    async def CreateCheckpoint(self, request: pb.CreateCheckpointRequest, caller: Caller) -> pb.Checkpoint:
        parent = f"jobs/{caller.job_id}"
        digests = {request.checkpoint.manifest_digest, *request.digests}

        def create(tx: Transaction) -> tuple[set[str], list[str]]:
            with tx.changing(_job_led_by(tx, caller)) as job:
                self._blobs.require(parent, digests)
                job.kills = 0
            left_by_chiefs = [chief.files_digest for chief in tx.chiefs_of(job.id) if chief.files_digest]
            return tx.add_checkpoint(job.id, request.checkpoint, digests), left_by_chiefs

        def delete_unless_output(unneeded: set[str], folders: list[str]) -> None:
            outputs = {entry.digest for folder in folders for entry in self._blobs.entries(parent, folder)}
            self._blobs.delete(parent, unneeded - outputs - set(folders))

        await asyncio.to_thread(delete_unless_output, *await self._database.write(create))
        return request.checkpoint

    async def HoldJob(self, request: pb.HoldJobRequest, caller: Caller) -> pb.HoldJobResponse:
        def hold(tx: Transaction) -> None:
            with tx.changing(_job_led_by(tx, caller)) as job:
                lifecycle.pause(job, "its chief", tx.now)

        await self._database.write(hold)
        return pb.HoldJobResponse()

    async def OfferBatches(self, request: pb.OfferBatchesRequest, caller: Caller) -> pb.OfferBatchesResponse:
        port = split_address(request.address)[1]

        def offer(tx: Transaction) -> None:
            with tx.changing(tx.job(caller.job_id)) as job:
                worker = job.worker(caller.worker_id)
                if worker is None or not worker.is_data_worker:
                    raise PermissionDeniedError("Only a data worker may make this call.")
                node = tx.node(worker.node)
                assert node is not None
                worker.peer = {"address": join_address(node.host, port), "fit_index": request.fit_index}
                if worker.state != WorkerState.STOPPING:
                    worker.state = WorkerState.RUNNING

        await self._database.write(offer)
        return pb.OfferBatchesResponse()

    async def DeclineToJoin(
        self, request: pb.DeclineToJoinRequest, caller: Caller
    ) -> pb.DeclineToJoinResponse:
        def decline(tx: Transaction) -> None:
            with tx.changing(tx.job(caller.job_id)) as job:
                worker = job.worker(caller.worker_id)
                if worker and worker.is_data_worker:
                    warn(job, worker, tx.now)
                    lifecycle.stop_adding_data_workers(job, request.reason[:1000])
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
    data_workers = staying(job.data_workers)
    servers = [
        pb.DataServer(worker_id=worker.id, address=worker.peer["address"])
        for worker in data_workers
        if worker.peer and worker.peer["fit_index"] == job.fit_index
    ]
    return pb.Group(
        data_servers=servers,
        starting_data_workers=len(data_workers) - len(servers),
        chief_address=job.chief_address,
        fit_index=job.fit_index,
        wanted_workers=len(staying(job.workers)),
        checkpoints=tx.checkpoints_of(job.id),
    )
