"""Jobs that run through faults, two at once, and what must hold after each pair.

A Keras job trains throughout. Some short jobs run when the faults strike, and others, one of them large,
are submitted while they last.
"""

import contextlib
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from elastrain import ElastrainError
from elastrain.base.blobs.listing import digest_of
from elastrain.base.blobs.transfer import Blobs
from elastrain.base.errors import AuthenticationError
from elastrain.base.rpc.connection import Connection, patiently
from elastrain.v1 import worker_service_pb2 as pb
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub
from tests.support.cluster import log_of
from tests.support.faults import KINDS
from tests.support.rig import NODES, SLOTS
from tests.support.tools import ROOT
from tests.support.witnesses import Witness

_FAULT_SECONDS = (0.3, 1.2)  # the longest spans a round of the job manager's upkeep
_OVERLAP_SECONDS = 3  # enough for a lost node's jobs to start again on the other, while its link is still cut


class Ordeal:
    def __init__(self, rig, workers, seed=0):
        """With no `workers`, there is no Keras job."""
        self._rig, self._rng = rig, random.Random(seed)
        rig.admin.set_weight("admin", 100)  # so that no fair share suspends the training
        self._ann, self._bob = (rig.new_user()[0] for _ in range(2))
        self.training = Training(rig, workers, seed) if workers else None
        self.witnesses = []
        self.refused_workers = 0
        self._round = 0

    def suffer(self, *faults):
        rig, rng = self._rig, self._rng
        self._round += 1
        gate = rig.folder / f"gate-{self._round}"

        def submit(label, kind, client, gpus):
            name = f"{self._round}-{label}"

            def unless_the_disk_is_full():
                try:
                    return patiently(
                        lambda: Witness.submit(rig, client, name, kind, gpus, gate), rig.patience
                    )
                except ElastrainError as error:
                    if "is full" not in str(error):
                        raise

            return rig.wait_for(unless_the_disk_is_full, self._describe)

        jobs = [submit(kind, kind, self._ann, 1) for kind in ("once", "retried")]
        jobs.append(submit("resumable", "resumable", self._ann, 2))
        rig.wait_for(lambda: all(job.noted("start") for job in jobs), self._describe)
        workers = rig.workers()
        self._check_that_tokens_work(workers)
        with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as unless_undone:
            undo = {}
            for fault in faults:
                undo[fault] = unless_undone.enter_context(contextlib.ExitStack())
                undo[fault].enter_context(fault.strike(rig, rng))
            late = [
                pool.submit(submit, "large", "once", self._bob, SLOTS - 1),
                pool.submit(submit, "small", rng.choice(["once", "retried"]), self._ann, 1),
            ]
            if rng.random() < 0.5:  # the jobs end while the faults last
                gate.touch()
            time.sleep(rng.uniform(*_FAULT_SECONDS))
            for fault in sorted(faults, key=lambda each: KINDS.index(each.kind)):
                if fault.kind == "cut a node off":
                    self._await_loss_of(fault.node, gate)
                undo[fault].close()
            rig.heal()
            jobs += [each.result() for each in late]
        gate.touch()
        self.witnesses += jobs
        self._check(jobs, workers, was_restored=any(each.kind == "kill a restore" for each in faults))

    def move_to_postgres(self):
        """By a backup of the running cluster, whose workers are then stale."""
        workers = self._rig.workers()
        self._rig.move_to_postgres()
        self._rig.wait_for(lambda: not set(workers) & set(self._rig.workers()), self._describe)
        self._check([], workers, was_restored=True)

    def finish(self):
        """The Keras job's digest, and that of an undisturbed run to the same step."""
        rig = self._rig
        listed = {job.id: job.name for job in rig.admin.jobs() if job.name != "training"}
        assert listed == {each.job.id: each.name for each in self.witnesses}
        for witness in self.witnesses:  # no clock and no restore has taken any files since
            if witness.result:
                witness.check_outputs(rig.folder / "outputs at the end")
        digests = self.training.finish() if self.training else None
        self._check_that_no_device_is_leaked()
        self._check_that_no_device_was_given_twice()  # at any time, since it reads the whole history
        return digests

    def _await_loss_of(self, node, gate):
        """Its jobs then end, with files that the job manager no longer expects."""
        rig = self._rig

        def is_lost():
            rig.revive("job-manager")
            return not next(each for each in rig.admin.nodes() if each.name == node).online

        rig.wait_for(is_lost, self._describe)
        time.sleep(self._rng.uniform(0, _OVERLAP_SECONDS))
        gate.touch()

    # What must hold

    def _check(self, jobs, earlier_workers, was_restored):
        rig = self._rig
        for job in jobs:  # every job starts, and none is lost
            rig.wait_for(lambda job=job: job.job.status().ended, self._describe)
        if self.training:
            self.training.await_a_step(self._describe)
        self._check_that_no_device_is_leaked()
        events = rig.admin.events(last=500)
        began = next((n for n, each in enumerate(events) if jobs and each.job == jobs[0].job.id), 0)
        # A restore gives up every worker, as the loss of a node does its own.
        lost_workers = was_restored or any(each.type == "node_lost" for each in events[began:])
        for job in jobs:
            job.check(rig.folder / "outputs", lost_workers)
        for worker in set(earlier_workers) - set(rig.workers()):
            self._check_that_it_cannot_write(worker)

    def _check_that_tokens_work(self, workers):
        """Or their refusal later on would prove nothing."""
        with contextlib.closing(
            Connection(self._rig.address, self._rig.worker_token(workers[-1]))
        ) as connection:
            patiently(lambda: WorkerServiceStub(connection.channel).GetGroup(pb.GetGroupRequest()), 120)

    def _check_that_it_cannot_write(self, worker):
        with contextlib.closing(Connection(self._rig.address, self._rig.worker_token(worker))) as connection:
            stub = WorkerServiceStub(connection.channel)
            for write in (
                lambda: stub.ReportProgress(pb.ReportProgressRequest(step=10**9)),
                lambda: stub.CreateCheckpoint(pb.CreateCheckpointRequest(checkpoint=pb.Checkpoint(step=1))),
                lambda: Blobs(connection, f"jobs/{worker.job_id}").send({digest_of(b"stale"): b"stale"}),
            ):
                with pytest.raises(AuthenticationError):
                    patiently(write, 120)
        self.refused_workers += 1

    def _check_that_no_device_was_given_twice(self):
        holders = {}
        for event in self._rig.admin.events():
            for device in (word.rstrip(".,") for word in event.message.split() if "/slot" in word):
                if event.type == "worker_assigned":
                    assert device not in holders, f"{device} went to jobs {holders[device]} and {event.job}"
                    holders[device] = event.job
                elif event.type == "worker_ended":
                    assert holders.pop(device) == event.job

    def _check_that_no_device_is_leaked(self):
        """Nor does a stale process live on."""

        def only_training_holds_any():
            nodes = self._rig.admin.nodes()
            workers = self.training.workers() if self.training else []
            granted = [device.id for node in nodes for device in node.devices for _ in device.grants]
            return (
                [node.name for node in nodes if node.online] == list(NODES)
                and sorted(granted) == sorted(worker.device for worker in workers)
                and {each.pid for each in self._rig.workers()} == {worker.pid for worker in workers}
            )

        self._rig.wait_for(only_training_holds_any, self._describe)

    def _describe(self):
        jobs = [(job.id, job.name, job.state, job.reason) for job in self._rig.admin.jobs(active=True)]
        log = " ".join(log_of(self.training.job).split())[-1000:] if self.training else ""
        return f"{jobs}\n{self._rig.workers()}\n{log}"


class Training:
    def __init__(self, rig, workers, seed):
        self._rig = rig
        self._steps, self._stop = rig.folder / "steps", rig.folder / "stop"
        self._steps.touch()
        (workdir := rig.folder / "training").mkdir()
        shutil.copy(ROOT / "benchmarks/workload/chaos.py", workdir)
        self._command = ["python", "chaos.py", str(self._steps), str(self._stop)]
        self._keys = {"name": "training", "logical_workers": 2, "seed": seed, "workdir": workdir}
        self.job = rig.admin.submit(self._command, workers=workers, checkpoint_interval="1s", **self._keys)
        self.await_a_step(lambda: log_of(self.job)[-3000:])

    @property
    def chiefs_node(self):
        return self._rig.wait_for(lambda: self.job.status().workers)[0].node

    def workers(self):
        status = self.job.status()
        return status.workers + status.standby_workers

    def await_a_step(self, describe):
        """The job manager hears of steps that the present chief has made since this call."""
        size = self._steps.stat().st_size

        def has_moved():
            status = self.job.status()
            assert status.state in ("queued", "running") and status.run == 1, f"{status}\n{describe()}"
            with self._steps.open() as file:
                file.seek(size)
                made = {tuple(map(int, line.split())) for line in file if line.endswith("\n")}
            return status.workers and (status.workers[0].pid, status.step) in made

        self._rig.wait_for(has_moved, describe)

    def finish(self):
        self._stop.touch()
        disturbed = self._succeeded(self.job)
        chiefs = [pid for pid, _ in groupby(line.split()[0] for line in self._steps.read_text().splitlines())]
        assert len(chiefs) == len(set(chiefs)), f"a chief trained beside a later one: {chiefs}"
        self._stop.write_text(str(disturbed.step))
        reference = self._succeeded(self._rig.admin.submit(self._command, **self._keys))
        assert reference.step == disturbed.step
        return disturbed.weights_sha256, reference.weights_sha256

    def _succeeded(self, job):
        self._rig.wait_for(lambda: job.status().ended, job.status)
        status = job.status()
        assert status.state == "succeeded", f"{status}\n{log_of(job)[-3000:]}"
        return status
