"""The loop that makes this machine's workers match its assignments."""

import itertools
import logging
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from elastrain.base.errors import AuthenticationError, ElastrainError
from elastrain.base.home import private_folder
from elastrain.base.rpc import tls
from elastrain.base.rpc.connection import Connection
from elastrain.v1 import node_service_pb2 as pb
from elastrain.v1.cluster_pb2 import Node
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain_kit.cluster_tokens import kept_secret
from elastrain_node_daemon.devices.meters import nvml_for
from elastrain_node_daemon.devices.watchdog import SAMPLE_SECONDS, Watchdog
from elastrain_node_daemon.fence import Contact
from elastrain_node_daemon.files.input_cache import InputCache
from elastrain_node_daemon.launch.launchers import Launchers
from elastrain_node_daemon.packages.inventory import libraries
from elastrain_node_daemon.tunnels.calls import Calls
from elastrain_node_daemon.worker import NodeContext, Worker
from elastrain_runtime.core.collectives.choice import NcclOffer

log = logging.getLogger(__name__)

_REPEAT_SAMPLES_SECONDS = 10.0  # a restarted job manager has none
_HOUSEKEEPING_SECONDS, _ROUNDS_TO_AN_EVICTION = 5.0, 60


@dataclass(frozen=True)
class DaemonSettings:
    folder: Path
    job_manager: str
    join_token: str
    node: Node
    launchers: Launchers
    nccl: NcclOffer


class Daemon:
    def __init__(self, settings: DaemonSettings) -> None:
        self._settings = settings
        self._folder = private_folder(settings.folder / "workers").resolve()
        self._connection = Connection(settings.job_manager, "", tls.authority_for(settings.join_token))
        self._context = NodeContext(
            self._connection,
            settings.node.host,
            settings.nccl,
            threading.Event(),
            settings.launchers,
            self._has_lost_any,
            Contact(self._connection),
            InputCache(settings.folder / "inputs"),
        )
        self._cluster_id = ""
        self._workers: dict[str, Worker] = {}
        self._watchdog = Watchdog(
            settings.node.devices, lambda: [each.watched for each in list(self._workers.values())]
        )
        self.calls = Calls(
            self._connection,
            lambda: [inside for each in list(self._workers.values()) if (inside := each.inside)],
            self._context.detaching,
        )
        self._accepting = True
        self._told_libraries: pb.Libraries | None = None
        self._changing_workers = threading.Lock()

    def register(self) -> None:
        settings = self._settings
        request = pb.RegisterNodeRequest(
            node=settings.node, instance_id=kept_secret(settings.folder / "instance")
        )
        with nvml_for(settings.node.devices):  # so that not even the first job lands on a stranger's memory
            request.samples.extend(self._watchdog.look() if not any(self._folder.iterdir()) else [])
        with closing(Connection(settings.job_manager, settings.join_token)) as joining:
            reply = NodeServiceStub(joining.channel).RegisterNode(request)
        self._connection.token, self._cluster_id = reply.token, reply.cluster_id
        self._told_libraries = None

    def run(self) -> None:
        """Until `detach`."""
        stub = NodeServiceStub(self._connection.channel)
        etag, last_error = "", ""
        while not self._context.detaching.is_set():
            try:
                try:
                    asked_at = time.monotonic()
                    reply = stub.WaitAssignments(pb.WaitAssignmentsRequest(etag=etag))
                except AuthenticationError:  # the job manager has a new database
                    self.register()
                    continue
                with suppress(OSError):
                    (self._settings.folder / "heard").touch()  # for `elastrain health`
                if reply.unchanged:
                    self._renew_leases(reply, asked_at)
                is_done = reply.unchanged or self._reconcile(reply, asked_at)
                etag, last_error = reply.etag if is_done else "", ""
            except (ElastrainError, ValueError) as error:  # gRPC raises ValueError once the channel is closed
                if str(error) != last_error and not self._context.detaching.is_set():
                    log.warning("%s Workers go on meanwhile.", error)
                etag, last_error = "", str(error)
            if not etag:
                self._context.detaching.wait(0.3)

    def keep_leases(self) -> None:
        """For when the job manager does not answer."""
        contact = self._context.contact
        while not self._context.detaching.wait(min(contact.timeout_seconds / 8, 1.0)):
            if contact.probe():
                for worker in list(self._workers.values()):
                    worker.renew_lease()

    def _renew_leases(self, reply: pb.WaitAssignmentsResponse, asked_at: float) -> None:
        """Only once the reply's unwanted workers have been killed, since a new lease thaws a worker."""
        self._context.contact.heard(asked_at, reply.node_timeout.ToMilliseconds() / 1000)
        for worker in list(self._workers.values()):
            worker.renew_lease()

    def watch_devices(self) -> None:
        self._watchdog.run(self._context.detaching)

    def report_samples(self) -> None:
        """Apart from the watchdog, which must not wait for the job manager."""
        stub, sent, sent_at = NodeServiceStub(self._connection.channel), pb.ReportSamplesRequest(), 0.0
        while self._settings.node.devices and not self._context.detaching.is_set():
            request = pb.ReportSamplesRequest(samples=self._watchdog.latest)
            if request != sent or time.monotonic() - sent_at > _REPEAT_SAMPLES_SECONDS:
                with suppress(ElastrainError, ValueError):
                    stub.ReportSamples(request)
                    sent, sent_at = request, time.monotonic()
            self._context.detaching.wait(SAMPLE_SECONDS)

    def keep_house(self) -> None:
        """Tells of libraries that its admin has changed, so that `rerun` can warn, and drops old inputs."""
        stub = NodeServiceStub(self._connection.channel)
        for round_number in itertools.count():
            with suppress(ElastrainError, ValueError, OSError):
                if (found := libraries()) != self._told_libraries:
                    stub.ReportLibraries(pb.ReportLibrariesRequest(libraries=found))
                    self._told_libraries = found
                if round_number % _ROUNDS_TO_AN_EVICTION == 0:
                    self._context.input_cache.evict()
            if self._context.detaching.wait(_HOUSEKEEPING_SECONDS):
                return

    def _has_lost_any(self, device_ids: Collection[str]) -> bool:
        return any(sample.lost and sample.device_id in device_ids for sample in self._watchdog.look())

    def _reconcile(self, reply: pb.WaitAssignmentsResponse, asked_at: float) -> bool:
        """False if some assignments have to wait, because stale workers may still hold their devices."""
        wanted = {
            f"{self._cluster_id}-{assignment.worker_id}": assignment for assignment in reply.assignments
        }
        with self._changing_workers:
            for name, worker in list(self._workers.items()):
                if name not in wanted and not worker.thread.is_alive():
                    del self._workers[name]
                else:
                    worker.update(wanted.get(name))
            for folder in self._folder.iterdir():
                if folder.name not in self._workers:
                    self._adopt(folder.name, wanted.get(folder.name))
            self._renew_leases(reply, asked_at)  # before any new worker takes its first
            if any(worker.is_in_the_way for worker in self._workers.values()):
                return False
            for name, assignment in wanted.items():
                if name not in self._workers:
                    self._adopt(name, assignment)
        return True

    def _adopt(self, name: str, assignment: pb.Assignment | None) -> None:
        worker = self._workers[name] = Worker(self._folder / name, assignment, self._context)
        worker.update(assignment)
        if not self._accepting:
            worker.stop()
        worker.thread.start()

    def stop_workers(self) -> None:
        """Warn every worker, and wait until each has ended and been reported."""
        with self._changing_workers:
            self._accepting = False
            workers = list(self._workers.values())
            for worker in workers:
                worker.stop()
        deadline = time.monotonic() + self._settings.launchers.processes.grace_seconds + 60
        for worker in workers:
            worker.has_reported.wait(max(deadline - time.monotonic(), 0))

    def detach(self) -> None:
        """Leave the workers running, for the next daemon in this folder to find."""
        self._context.detaching.set()
        self._connection.close()
