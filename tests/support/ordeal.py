"""One Keras job that trains through faults while others are submitted, and what must hold after each."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastrain import ElastrainError
from elastrain.errors import AuthenticationError
from elastrain.files.listing import digest_of
from elastrain.files.transfer import Blobs
from elastrain.rpc.connection import Connection, patiently
from elastrain.v1 import worker_service_pb2 as pb
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub
from tests.support.cluster import log_of
from tests.support.rig import NODES, SERVICES, SLOTS
from tests.support.tools import ROOT

KILLS = {f"kill {name}": name for name in (*SERVICES, "nats")}
FAULTS = (
    *KILLS,
    "kill postgres",
    "kill a daemon",
    "cut a node off",
    "fill the head's disk",
    "fill a node's disk",
)

# It writes nothing until its gate opens, and then says which worker it is.
_SHORT_JOB = 'until [ -e "$GATE" ]; do sleep 0.2; done; echo "${ELASTRAIN_WORKER_DIR##*-}" | tee worker'


class Ordeal:
    def __init__(self, rig, workers, seed=0):
        self._rig = rig
        self._steps, self._stop = rig.folder / "steps", rig.folder / "stop"
        self._steps.touch()
        shutil.copy(ROOT / "benchmarks/workload/chaos.py", rig.workdir)
        self._command = ["python", "chaos.py", str(self._steps), str(self._stop)]
        self._keys = {"name": "training", "logical_workers": 2, "seed": seed}
        self.training = rig.submit(self._command, workers=workers, checkpoint_interval="1s", **self._keys)
        self.acknowledged = {self.training.id: "training"}
        self.refused_workers = 0
        self._round = 0
        self._seen = set()
        self._given_up = set()
        self._await_training()

    @property
    def chiefs_node(self):
        return self._rig.wait_for(lambda: self.training.status().workers)[0].node

    def suffer(self, fault, node):
        """`node` is the one that a fault of a node strikes."""
        self._round += 1
        self._gate, self._submits = self._rig.folder / f"gate-{self._round}", []
        with ThreadPoolExecutor(2) as self._submitting:
            self._submit(SLOTS if fault == "cut a node off" else 1)
            self._await_short_jobs_running()
            self._strike(fault, node)
        self._gate.touch()
        jobs = [submit.result() for submit in self._submits]
        self._check_that_no_job_is_lost(jobs)
        self._await_training()
        self._check_that_stale_workers_wrote_nothing(jobs)
        self._check_that_no_device_is_leaked()

    def finish(self):
        """The job's digest, and that of an undisturbed run to the same step."""
        self._stop.touch()
        disturbed = self._succeeded(self.training)
        self._stop.write_text(str(disturbed.step))
        reference = self._succeeded(self._rig.submit(self._command, **self._keys))
        assert reference.step == disturbed.step
        self._check_that_no_device_is_leaked()
        self._check_that_no_device_was_given_twice()  # at any time, since it reads the whole history
        return disturbed.weights_sha256, reference.weights_sha256

    # Faults

    def _strike(self, fault, node):
        rig = self._rig
        if fault in KILLS or fault == "kill a daemon":
            rig.kill(name := KILLS.get(fault, node))
            self._go_on()
            rig.restart(name)
        elif fault == "kill postgres":
            rig.postgres.kill()
            self._go_on()
            rig.postgres.start()
        elif fault == "cut a node off":
            self._cut_off(node)
        elif fault == "fill the head's disk":
            with rig.disks["head"].full():
                with pytest.raises(ElastrainError, match="No space left"):
                    self._store(rig.token("admin"), "users/me", os.urandom(2**20))
                self._go_on(steps=10)  # time for a checkpoint, and for the log, to find no room
        elif fault == "fill a node's disk":
            failures = rig.log(node).count("cannot start")
            with rig.disks[node].full():
                self._submit(2 * SLOTS - 2)  # more than the other node can take
                self._go_on(steps=10)
                rig.wait_for(lambda: rig.log(node).count("cannot start") > failures, lambda: rig.log(node))
        else:
            assert fault == "restore a backup"
            self._given_up |= set(rig.workers())
            rig.move_to_postgres()
            rig.wait_for(lambda: not self._given_up & set(rig.workers()))
            self._submit(1)

    def _cut_off(self, node):
        rig = self._rig
        with rig.links[node].cut():
            stranded = {worker for worker in rig.workers() if worker.node == node}
            self._submit(1)
            rig.wait_for(lambda: not next(each for each in rig.admin.nodes() if each.name == node).online)
            self._given_up |= stranded
            self._gate.touch()  # its short jobs now end, with logs and files that nobody may take
            for worker in stranded:
                self._write_as(worker)
            self._await_training()  # on the other node, beside the stale chief if there is one

    def _go_on(self, steps=2):
        """Jobs are submitted during the fault, and training does not wait for its end."""
        self._submit(1)
        size = self._steps.stat().st_size
        self._rig.wait_for(lambda: self._steps_since(size) >= steps, self._describe)

    def _steps_since(self, size):
        with self._steps.open("rb") as file:
            file.seek(size)
            return len(file.readlines())

    def _submit(self, count):
        def submit(name):
            keys = {"name": name, "request_id": name, "env": {"GATE": self._gate}}
            job = patiently(lambda: self._rig.submit(_SHORT_JOB, **keys), 600)
            self.acknowledged[job.id] = name
            return job

        for _ in range(count):
            self._submits.append(self._submitting.submit(submit, f"{self._round}-{len(self._submits)}"))

    def _await_short_jobs_running(self):
        ids = {submit.result().id for submit in self._submits}
        self._rig.wait_for(lambda: ids <= {worker.job_id for worker in self._rig.workers()}, self._describe)
        self._seen |= set(self._rig.workers())

    # What must hold

    def _check_that_no_job_is_lost(self, newest):
        assert {job.id: job.name for job in self._rig.admin.jobs()} == self.acknowledged
        for job in newest:
            self._succeeded(job)

    def _await_training(self):
        """The job manager hears of steps that the present chief has made since this call."""
        size = self._steps.stat().st_size

        def has_moved():
            status = self.training.status()
            assert not status.ended, self._describe()
            with self._steps.open() as file:
                file.seek(size)
                made = {tuple(map(int, line.split())) for line in file if line.endswith("\n")}
            return status.workers and (status.workers[0].pid, status.step) in made

        self._rig.wait_for(has_moved, self._describe)

    def _check_that_stale_workers_wrote_nothing(self, newest):
        stale = {str(worker.worker_id) for worker in self._given_up}
        for job in newest:
            (output,) = job.download_outputs(self._rig.folder / "outputs")
            writers = {output.read_text().strip(), *log_of(job).split()}
            assert not writers & stale, f"job {job.id} has the work of {writers}"
        for worker in self._seen - set(self._rig.workers()):
            if worker.job_id != self.training.id or worker in self._given_up:
                self._write_as(worker)
        self._seen.clear()

    def _write_as(self, worker):
        with contextlib.closing(Connection(self._rig.address, worker.token)) as connection:
            stub = WorkerServiceStub(connection.channel)
            for write in (
                lambda: stub.ReportProgress(pb.ReportProgressRequest(step=10**9)),
                lambda: stub.CreateCheckpoint(pb.CreateCheckpointRequest(checkpoint=pb.Checkpoint(step=1))),
                lambda: self._store(worker.token, f"jobs/{worker.job_id}", b"stale"),
            ):
                with pytest.raises(AuthenticationError):
                    patiently(write, 120)
        self.refused_workers += 1

    def _check_that_no_device_was_given_twice(self):
        holders = {}
        for event in self._rig.admin.events():
            device = event.message.split()[-1].rstrip(".")
            if event.type == "worker_assigned":
                assert device not in holders, f"{device} went to jobs {holders[device]} and {event.job}"
                holders[device] = event.job
            elif event.type == "worker_ended":
                assert holders.pop(device) == event.job

    def _check_that_no_device_is_leaked(self):
        def only_training_holds_any():
            nodes, status = self._rig.admin.nodes(), self.training.status()
            workers = status.workers + status.standby_workers
            granted = [device.id for node in nodes for device in node.devices for _ in device.grants]
            return (
                [node.name for node in nodes if node.online] == list(NODES)
                and sorted(granted) == sorted(worker.device for worker in workers)
                and {each.pid for each in self._rig.workers()} == {worker.pid for worker in workers}
            )

        self._rig.wait_for(only_training_holds_any, self._describe)

    def _store(self, token, parent, content):
        with contextlib.closing(Connection(self._rig.address, token)) as connection:
            Blobs(connection, parent).send({digest_of(content): content})

    def _succeeded(self, job):
        self._rig.wait_for(lambda: job.status().ended, self._describe)
        status = job.status()
        assert status.state == "succeeded", f"{status}\n{log_of(job)[-3000:]}"
        return status

    def _describe(self):
        jobs = [(job.id, job.state, job.reason) for job in self._rig.admin.jobs(active=True)]
        log = " ".join(log_of(self.training).split())[-1000:]
        return f"{jobs}\n{self.training.status().reason}\n{[each[:3] for each in self._rig.workers()]}\n{log}"
