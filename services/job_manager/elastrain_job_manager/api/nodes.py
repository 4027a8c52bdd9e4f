"""NodeService."""

import asyncio
import hashlib
from dataclasses import replace

from elastrain import job_spec
from elastrain.errors import ConflictError, InvalidInputError, NotFoundError
from elastrain.units import count_of
from elastrain.v1 import node_service_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager import lifecycle
from elastrain_job_manager.access import Access, Caller
from elastrain_job_manager.api import names
from elastrain_job_manager.files.blob_store import BlobStore
from elastrain_job_manager.files.log_store import LogStore
from elastrain_job_manager.records import JobRecord, NodeRecord, WorkerRecord, WorkerState
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction, job_topic, node_topic
from elastrain_job_manager.upkeep import Liveness, lose_workers


class NodeApi:
    def __init__(
        self, database: Database, access: Access, blobs: BlobStore, logs: LogStore, liveness: Liveness
    ) -> None:
        self._database = database
        self._access = access
        self._blobs = blobs
        self._logs = logs
        self._liveness = liveness

    async def RegisterNode(self, request: pb.RegisterNodeRequest, caller: Caller) -> pb.RegisterNodeResponse:
        name, devices = names.checked_name(request.node.id, "node"), list(request.node.devices)
        device_ids = {device.id for device in devices if device.id.startswith(f"{name}/")}
        if len(device_ids) < len(devices) or request.node.cpus < 0:
            raise InvalidInputError(
                f'Device ids must differ and start with "{name}/", and cpus be 0 or more.'
            )
        node = NodeRecord(
            name, request.instance_id, request.node.host, request.node.cpus, devices, online=True
        )

        def register(tx: Transaction) -> None:
            known = tx.node(name)
            is_other_machine = known is not None and known.instance_id != node.instance_id
            if known and known.online and is_other_machine:
                raise ConflictError(f"Another node is called {name}. Choose a different one with --name.")
            lose_workers(
                tx, name, lambda worker: is_other_machine or not device_ids.issuperset(worker.device_ids)
            )
            tx.save_node(replace(node, cores=request.node.cores, draining=bool(known and known.draining)))
            tx.add_event(Event.TYPE_NODE_JOINED, f"{name} joined with {count_of(len(devices), 'device')}.")

        await self._database.write(register)
        self._liveness.heard_from(name)
        token = self._access.node_token(name, node.instance_id)
        return pb.RegisterNodeResponse(token=token, cluster_id=self._access.cluster_id)

    async def WaitAssignments(
        self, request: pb.WaitAssignmentsRequest, caller: Caller
    ) -> pb.WaitAssignmentsResponse:
        def welcome_back(tx: Transaction) -> None:
            node = tx.node(caller.name)
            if node and not node.online:
                tx.save_node(replace(node, online=True))
                tx.add_event(Event.TYPE_NODE_JOINED, f"{node.name} is back.")

        if self._liveness.heard_from(caller.name):
            await self._database.write(welcome_back)
        return await self._database.read_when(
            node_topic(caller.name),
            lambda tx: self._assignments(tx, caller.name),
            lambda reply: reply.etag != request.etag,
            self._liveness.heartbeat_seconds,
        )

    def _assignments(self, tx: Transaction, name: str) -> pb.WaitAssignmentsResponse:
        reply = pb.WaitAssignmentsResponse()
        node = tx.node(name)
        devices = {device.id: device for device in node.devices} if node else {}
        for job in tx.jobs_on(name):
            peers = [pb.Peer(**worker.peer) for worker in job.workers if worker.peer]
            for worker in job.workers:
                if worker.node == name and worker.state != WorkerState.RESERVED:
                    reply.assignments.add(
                        worker_id=worker.id,
                        job_id=str(job.id),
                        user=job.user,
                        spec=job.spec,
                        rank=worker.rank,
                        devices=[devices[device_id] for device_id in worker.device_ids],
                        stop=worker.state == WorkerState.STOPPING,
                        token=self._access.worker_token(worker.id),
                        group_secret=self._access.group_secret(job.id),
                        peers=peers if len(peers) == len(job.workers) else [],
                        carried_digest=job.carried_digest,
                        traceparent=worker.traceparent,
                    )
        reply.etag = hashlib.sha256(reply.SerializeToString(deterministic=True)).hexdigest()
        return reply

    async def ReportWorker(self, request: pb.ReportWorkerRequest, caller: Caller) -> pb.ReportWorkerResponse:
        def report(tx: Transaction) -> None:
            job, worker = _own_worker(tx, caller, request.worker_id)
            with tx.changing(job):
                match request.WhichOneof("report"):
                    case "peer" if not job_spec.is_live(job.spec):
                        worker.peer = worker.peer or {
                            "host": request.peer.host,
                            "ports": list(request.peer.ports),
                        }
                    case "pid":
                        lifecycle.worker_started(job, worker, request.pid, tx.now)
                    case "exit":
                        if request.exit.files_digest:
                            self._blobs.require(f"jobs/{job.id}", [request.exit.files_digest])
                        output = self._logs.last_words(job.id, worker.id)
                        lifecycle.worker_ended(job, worker, request.exit, output, tx.now)

        await self._database.write(report)
        return pb.ReportWorkerResponse()

    async def ReportSamples(
        self, request: pb.ReportSamplesRequest, caller: Caller
    ) -> pb.ReportSamplesResponse:
        return pb.ReportSamplesResponse()

    async def AppendLog(self, request: pb.AppendLogRequest, caller: Caller) -> pb.AppendLogResponse:
        job, worker = await self._database.read(lambda tx: _own_worker(tx, caller, request.worker_id))
        size = await asyncio.to_thread(
            self._logs.append, job.id, worker.id, request.offset_bytes, request.data
        )
        self._database.notify(job_topic(job.id))
        return pb.AppendLogResponse(size_bytes=size)


def _own_worker(tx: Transaction, caller: Caller, worker_id: int) -> tuple[JobRecord, WorkerRecord]:
    if job_id := tx.job_id_of_worker(worker_id):
        job = tx.job(job_id)
        worker = job.worker(worker_id)
        if worker and worker.node == caller.name:
            return job, worker
    raise NotFoundError(f"Worker {worker_id} is not, or no longer, assigned to {caller.name}.")
