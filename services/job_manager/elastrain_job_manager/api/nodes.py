"""NodeService."""

import asyncio
import contextlib
from dataclasses import replace

from elastrain.base import job_spec, mounts
from elastrain.base.errors import ConflictError, InvalidInputError, NotFoundError, UnavailableError
from elastrain.base.units import count_of
from elastrain.v1 import node_service_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.api import names
from elastrain_job_manager.api.assignments import assignments_of
from elastrain_job_manager.api.worker_files import WorkerFileCalls, own_worker
from elastrain_job_manager.auth.access import Access, Caller
from elastrain_job_manager.auth.limits import Storage
from elastrain_job_manager.domain import exits, freezing, images, late_results, lifecycle, memory, pausing
from elastrain_job_manager.domain.progress import MAX_REASON_CHARACTERS
from elastrain_job_manager.domain.records import JobRecord, NodeRecord, WorkerRecord
from elastrain_job_manager.domain.samples import Samples
from elastrain_job_manager.loops.upkeep import Liveness, expect_results, lose_workers
from elastrain_job_manager.settings import Settings
from elastrain_job_manager.store import checkpoints, leases, libraries
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.files.disk_space import describe_failure
from elastrain_job_manager.store.files.job_blobs import JobBlobs
from elastrain_job_manager.store.files.log_store import LogStore
from elastrain_job_manager.store.topics import job_topic, node_topic
from elastrain_job_manager.store.transaction import Transaction
from elastrain_kit.bus import Bus
from elastrain_kit.carried import has_checkpoint

_SHORT_LOG_BYTES = 32 * 1024**2  # never cut, so its owner's storage need not be counted


class NodeApi(WorkerFileCalls):
    def __init__(
        self,
        database: Database,
        access: Access,
        blobs: BlobStore,
        job_blobs: JobBlobs,
        logs: LogStore,
        storage: Storage,
        liveness: Liveness,
        samples: Samples,
        bus: Bus,
        settings: Settings,
    ) -> None:
        super().__init__(database, blobs)
        self._access = access
        self._job_blobs = job_blobs
        self._logs = logs
        self._storage = storage
        self._liveness = liveness
        self._samples = samples
        self._bus = bus
        self._settings = settings
        self._told: dict[str, tuple[int, str]] = {}
        """For each node, the etag of its assignments at a version of its topic."""
        self._lost_devices: dict[str, set[str]] = {}

    async def RegisterNode(self, request: pb.RegisterNodeRequest, caller: Caller) -> pb.RegisterNodeResponse:
        name, devices = names.checked_name(request.node.id, "node"), list(request.node.devices)
        caller.require_may_join_as(name)
        device_ids = {device.id for device in devices if device.id.startswith(f"{name}/")}
        if len(device_ids) < len(devices) or request.node.cpus < 0:
            raise InvalidInputError(
                f'Device ids must differ and start with "{name}/", and cpus be 0 or more.'
            )
        node = NodeRecord(
            name,
            request.instance_id,
            request.node.host,
            request.node.cpus,
            devices,
            online=True,
            cores=request.node.cores,
            memory_bytes=max(request.node.memory_bytes, 0),
            admins_only=request.node.admins_only,
            container_engine=request.node.container_engine,
            mounts=[str(mounts.parse_mount(text)) for text in request.node.mounts],
            has_cgroups=request.node.has_cgroups,
        )

        def register(tx: Transaction) -> None:
            known = tx.node(name)
            is_other_machine = known is not None and known.instance_id != node.instance_id
            if known and known.online and is_other_machine:
                raise ConflictError(f"Another node is called {name}. Choose a different one with --name.")
            lose_workers(
                tx, name, lambda worker: is_other_machine or not device_ids.issuperset(worker.device_ids)
            )
            expect_results(tx, name)
            tx.save_node(
                replace(
                    node,
                    libraries_digest=known.libraries_digest if known else "",
                    draining=bool(known and known.draining),
                    drain_reason=known.drain_reason if known else "",
                    leased=leases.is_leased(tx, name),
                )
            )
            tx.add_event(Event.TYPE_NODE_JOINED, f"{name} joined with {count_of(len(devices), 'device')}.")

        await self._database.write(register)
        self._lost_devices[name] = set()
        self._samples.record(name, [sample for sample in request.samples if sample.device_id in device_ids])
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
                expect_results(tx, node.name)
                tx.add_event(Event.TYPE_NODE_JOINED, f"{node.name} is back.")

        if self._liveness.heard_from(caller.name):
            try:
                await self._database.write(welcome_back)
            except Exception:
                self._liveness.forget(caller.name)  # so that its next call tries again
                raise
        topic, seconds = node_topic(caller.name), self._liveness.heartbeat_seconds
        with self._database.watching(topic) as changed:
            if self._told.get(caller.name) == (self._database.version_of(topic), request.etag):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await changed.wait()
                if not changed.is_set():
                    return pb.WaitAssignmentsResponse(etag=request.etag, unchanged=True)
                seconds = 0
        version = self._database.version_of(topic)
        reply = await self._database.read_when(
            topic,
            lambda tx: assignments_of(tx, caller.name, self._access, self._settings),
            lambda reply: reply.etag != request.etag,
            seconds,
        )
        self._told[caller.name] = version, reply.etag
        return reply

    async def ReportWorker(self, request: pb.ReportWorkerRequest, caller: Caller) -> pb.ReportWorkerResponse:
        if digest := request.exit.files_digest or request.outputs.files_digest:
            await self._report_with_files(request, caller, digest)
        else:
            job = await self._database.write(lambda tx: self._apply(tx, request, caller, has_saved=False))
            return pb.ReportWorkerResponse(image=images.image_of(job))
        return pb.ReportWorkerResponse()

    async def _report_with_files(self, request: pb.ReportWorkerRequest, caller: Caller, digest: str) -> None:
        job, worker = await self._database.read(lambda tx: own_worker(tx, caller, request.worker_id))
        entries = (await asyncio.to_thread(self._job_blobs.read, job.id, digest)).entries
        digests = {digest, *(entry.digest for entry in entries if entry.digest)}

        def report(tx: Transaction) -> set[str]:
            now = self._apply(tx, request, caller, has_saved=has_checkpoint(entries))
            replaced = checkpoints.drop_files(tx, job.id, worker.id)
            if request.HasField("outputs"):
                checkpoints.add_files(tx, now, worker.id, digest, digests)
            return replaced

        await self._job_blobs.commit(job.id, digests, report)

    def _apply(
        self, tx: Transaction, request: pb.ReportWorkerRequest, caller: Caller, *, has_saved: bool
    ) -> JobRecord:
        job, worker = own_worker(tx, caller, request.worker_id)
        with tx.changing(job):
            match request.WhichOneof("report"):
                case "exit" if worker.ended_at and not request.exit.unsent:
                    late_results.worker_reported(job, worker, request.exit, has_saved, tx.now)
                case _ if worker.ended_at:
                    raise NotFoundError(f"Worker {worker.id} has ended.")
                case "peer" if not job_spec.is_live(job.spec):
                    worker.peer = worker.peer or {
                        "host": request.peer.host,
                        "ports": list(request.peer.ports),
                    }
                case "launching":
                    job.has_run = True
                    _record_provenance(tx, job, worker, request.libraries)
                case "pull_progress":
                    worker.pull_progress = request.pull_progress[:MAX_REASON_CHARACTERS]
                case "found_image":
                    images.image_found(job, worker, request.found_image)
                case "left_out":
                    pausing.mark_inexact(job, job.step, request.left_out[:MAX_REASON_CHARACTERS])
                case "pid":
                    lifecycle.worker_started(job, worker, request.pid, tx.now)
                case "freeze":
                    freezing.node_reported(job, worker, request.freeze, tx.now)
                case "outputs":
                    lifecycle.files_stored(job, worker, request.outputs.files_digest, has_saved)
                    worker.outputs_stored = max(worker.outputs_stored, request.outputs.request)
                case "exit":
                    lifecycle.files_stored(job, worker, request.exit.files_digest, has_saved)
                    self._worker_ended(tx, job, worker, request.exit)
        return job

    def _worker_ended(
        self, tx: Transaction, job: JobRecord, worker: WorkerRecord, end: pb.WorkerExit
    ) -> None:
        largest = 0
        if memory.lacked_memory(end) and job.spec.auto_gpu_memory:
            if job_spec.is_live(job.spec) and not checkpoints.of_run(tx, job.id, job.run):
                job.device_type = ""  # it starts again from the top, so any type keeps it exact
            largest = memory.largest_device_bytes(job, tx.nodes())
        exits.worker_ended(job, worker, end, self._logs.last_words(job.id, worker.id), tx.now, largest)

    async def ReportSamples(
        self, request: pb.ReportSamplesRequest, caller: Caller
    ) -> pb.ReportSamplesResponse:
        if not all(sample.device_id.startswith(f"{caller.name}/") for sample in request.samples):
            raise InvalidInputError(f"A sample is of a device that is not on {caller.name}.")
        if self._samples.record(caller.name, request.samples):
            event = Event(type=Event.TYPE_DEVICES_SAMPLED, samples=request.samples)
            event.create_time.GetCurrentTime()
            with contextlib.suppress(UnavailableError):
                await self._bus.publish(event, f"{caller.name}-{event.create_time.ToNanoseconds()}")
        lost = {sample.device_id for sample in request.samples if sample.lost}
        if lost != self._lost_devices.get(caller.name):
            await self._database.write(lambda tx: _mark_lost_devices(tx, caller.name, lost))
            self._lost_devices[caller.name] = lost
        return pb.ReportSamplesResponse()

    async def ReportLibraries(
        self, request: pb.ReportLibrariesRequest, caller: Caller
    ) -> pb.ReportLibrariesResponse:
        await self._database.write(lambda tx: _note_libraries(tx, caller.name, request.libraries))
        return pb.ReportLibrariesResponse()

    async def AppendLog(self, request: pb.AppendLogRequest, caller: Caller) -> pb.AppendLogResponse:
        job, worker = await self._database.read(lambda tx: own_worker(tx, caller, request.worker_id))
        offset, data = request.offset_bytes, request.data
        may_grow = offset < _SHORT_LOG_BYTES or await self._storage.has_room(job.user, len(data))
        try:
            size = await asyncio.to_thread(
                self._logs.append, job.id, worker.id, offset, data, request.after_gap, may_grow
            )
        except OSError as error:
            raise UnavailableError(
                describe_failure("logs", error, self._logs.folder(job.id).parent)
            ) from None
        self._database.notify(job_topic(job.id))
        return pb.AppendLogResponse(size_bytes=size)


def _record_provenance(tx: Transaction, job: JobRecord, worker: WorkerRecord, found: pb.Libraries) -> None:
    known = job.provenance
    known["device_types"] = sorted({*known.get("device_types", []), worker.device_type} - {""})
    if found.of_node:
        known["libraries"] = libraries.save(tx, {**found.of_node, **found.of_job})
        known["node_libraries"] = libraries.save(tx, found.of_node)


def _note_libraries(tx: Transaction, name: str, found: pb.Libraries) -> None:
    digest, node = libraries.save(tx, found.of_node), tx.node(name)
    if node and node.libraries_digest != digest:
        tx.save_node(replace(node, libraries_digest=digest))


def _mark_lost_devices(tx: Transaction, name: str, lost: set[str]) -> None:
    node = tx.node(name)
    if node is None or lost == {device.id for device in node.devices if device.lost}:
        return
    for device in node.devices:
        if device.lost != (device.id in lost):
            device.lost = device.id in lost
            news = "is lost: its driver no longer reaches it" if device.lost else "is back"
            tx.add_event(Event.TYPE_DEVICE_CHANGED, f"{device.id} {news}.")
    tx.save_node(node)
    for job in tx.jobs_on(name):
        hit = [worker for worker in job.workers if lost.intersection(worker.device_ids)]
        if hit and job.next_state is None:
            with tx.changing(job):
                reason = f"Its device on {name} was lost, so it moves to another."
                lifecycle.stop_workers(job, [worker.id for worker in hit], reason, tx.now)
