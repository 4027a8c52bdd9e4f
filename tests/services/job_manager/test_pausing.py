"""Pauses, holds and resumes, through the job manager's own API. The test plays the node and the chief."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastrain import ConflictError, InvalidInputError
from elastrain.base.blobs.listing import digest_of
from elastrain.base.blobs.transfer import Blobs
from elastrain.base.rpc.connection import Connection
from elastrain.v1 import blob_service_pb2, job_service_pb2
from elastrain.v1 import node_service_pb2 as node_pb
from elastrain.v1 import scheduling_service_pb2 as plan_pb
from elastrain.v1 import worker_service_pb2 as pb
from elastrain.v1.blob_service_pb2_grpc import BlobServiceStub
from elastrain.v1.cluster_pb2 import Device, Node
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain.v1.scheduling_service_pb2_grpc import SchedulingServiceStub
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub
from tests.support.cluster import Cluster, until

pytestmark = pytest.mark.slow


class Stage:
    def __init__(self, cluster, stack):
        self.cluster, self._stack = cluster, stack
        self.scheduling = SchedulingServiceStub(self.connect(cluster.token("service")).channel)
        self.register("T4")

    def connect(self, token):
        return self._stack.enter_context(contextlib.closing(Connection(self.cluster.address, token)))

    def register(self, device_type):
        devices = [Device(id=f"n/{index}", type=device_type) for index in range(2)]
        request = node_pb.RegisterNodeRequest(node=Node(id="n", cpus=4, devices=devices), instance_id="n")
        token = NodeServiceStub(self.connect(self.cluster.token("join")).channel).RegisterNode(request).token
        self.node = NodeServiceStub(self.connect(token).channel)

    def demand(self):
        (demand,) = self.scheduling.GetSnapshot(plan_pb.GetSnapshotRequest()).jobs
        return demand

    def assignments(self):
        return self.node.WaitAssignments(node_pb.WaitAssignmentsRequest()).assignments

    def start(self, job, workers=1, **report):
        start = [plan_pb.Placement(node="n", device_ids=[f"n/{index}"]) for index in range(workers)]
        change = plan_pb.JobChange(job_id=job.id, etag=self.demand().job.etag, start=start)
        assert not self.scheduling.ApplyPlan(
            plan_pb.ApplyPlanRequest(plan={"changes": [change]})
        ).skipped_job_ids
        (chief,) = self.assignments()
        self.node.ReportWorker(node_pb.ReportWorkerRequest(worker_id=chief.worker_id, pid=7))
        self.connection = self.connect(chief.token)
        self.chief = WorkerServiceStub(self.connection.channel)
        return self.report(**report)

    def report(self, **fields):
        return self.chief.ReportProgress(pb.ReportProgressRequest(resumable=True, **fields))

    def checkpoint(self, job, content):
        Blobs(self.connection, f"jobs/{job.id}").send({digest_of(content): content})
        self.chief.CreateCheckpoint(
            pb.CreateCheckpointRequest(checkpoint={"manifest_digest": digest_of(content)})
        )
        return digest_of(content)

    def obey_stops(self):
        for each in (each for each in self.assignments() if each.stop):
            stopped = node_pb.WorkerExit(code=-15, stopped=True)
            self.node.ReportWorker(node_pb.ReportWorkerRequest(worker_id=each.worker_id, exit=stopped))


@pytest.fixture(scope="module")
def _job_manager(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pausing")) as cluster:
        cluster.serve(nats=False, node_timeout="1h")
        yield cluster


@pytest.fixture
def stage(_job_manager):
    with contextlib.ExitStack() as stack:
        yield (stage := Stage(_job_manager, stack))
        for job in _job_manager.admin.jobs(active=True):
            _job_manager.admin.job(job.id).cancel(wait=False)
        stage.obey_stops()


def test_a_pause_inside_fit_stops_nothing_before_the_checkpoint_is_saved(stage):
    stage.start(job := stage.cluster.submit("train"))

    assert job.pause(wait=False).pause_requested
    assert stage.report().pause_requested and not stage.assignments()[0].stop
    stage.chief.HoldJob(pb.HoldJobRequest())
    assert not stage.chief.GetGroup(pb.GetGroupRequest()).is_ending
    stage.obey_stops()

    assert (job.status().state, job.status().held) == ("paused", False)


def test_a_pause_whose_checkpoint_fails_leaves_the_job_running(stage):
    stage.start(job := stage.cluster.submit("train"), failed_checkpoints=1, checkpoint_error="Long ago.")
    with ThreadPoolExecutor() as pool:
        pause = pool.submit(stage.cluster.cli, "pause", job.id, code=1)
        until(job, lambda status: status.pause_requested)
        assert stage.report(failed_checkpoints=1, checkpoint_error="Long ago.").pause_requested

        assert not stage.report(failed_checkpoints=2, checkpoint_error="The disk is full.").pause_requested

        assert "The disk is full." in pause.result().stderr
    stage.chief.HoldJob(pb.HoldJobRequest())
    assert job.status().state == "running" and not stage.assignments()[0].stop


def test_a_held_job_names_the_cause_to_its_owner_and_goes_on_inexactly_once(stage):
    (owner, _), (stranger, _) = stage.cluster.new_user(), stage.cluster.new_user()
    job = stage.cluster.submit("train", owner)
    assert not stage.start(job).may_resume_inexact
    stage.chief.HoldJob(pb.HoldJobRequest(reason="patients.csv has changed."))
    stage.obey_stops()

    with pytest.raises(ConflictError, match=r"patients\.csv has changed.*--inexact"):
        job.wait(60)
    assert any("patients.csv" in event.message for event in owner.events(job.id))
    assert "patients" not in f"{stranger.events(job.id)} {stranger.job(job.id).status()}"
    assert job.status().inexact_since_step is None

    stage.cluster.cli("resume", job.id, "--inexact")
    assert stage.start(job, inexact_since_step=0).may_resume_inexact
    job.pause(wait=False, force=True)
    stage.obey_stops()
    job.resume()
    assert not stage.start(job).may_resume_inexact
    assert stage.cluster.json("status", job.id)["inexact_since_step"] == 0


def test_a_job_whose_state_cannot_be_kept_is_not_suspended_and_resumes_only_inexactly(stage):
    stage.start(job := stage.cluster.submit("train"), inexact_resume_reason="A callback holds a socket.")
    assert not stage.demand().resumable

    job.pause(wait=False)
    stage.chief.HoldJob(pb.HoldJobRequest())
    stage.obey_stops()

    assert "--inexact" in job.status().reason
    assert "holds a socket" in stage.cluster.cli("resume", job.id, code=1).stderr
    assert job.resume(inexact=True).state == "queued"


def test_an_exact_job_stays_paused_where_there_is_only_another_type_of_device(stage):
    stage.start(job := stage.cluster.submit("train"), step=40)
    job.pause(wait=False, force=True)
    stage.obey_stops()
    stage.register("A100")

    with pytest.raises(ConflictError, match=r"T4.*A100"):
        job.resume()
    assert job.status().state == "paused"

    assert job.resume(inexact=True).inexact_since_step == 40
    assert stage.start(job).may_resume_inexact


def test_a_job_out_of_time_keeps_its_checkpoint_and_secrets_and_goes_on(stage, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    stage.start(job := stage.cluster.submit("train", time_limit="1s", secrets=["KEY"]))
    until(job, lambda status: not status.workers)
    assert stage.chief.GetGroup(pb.GetGroupRequest()).is_ending
    digest = stage.checkpoint(job, b"weights")
    stage.obey_stops()

    request = job_service_pb2.GetCheckpointRequest(name=f"jobs/{job.id}")
    assert stage.cluster.admin._session.jobs.GetCheckpoint(request).manifest_digests == [digest]
    with pytest.raises(ConflictError, match="--time-limit"):
        job.resume()
    with pytest.raises(InvalidInputError, match="has used"):
        job.resume(time_limit="1s")
    stage.cluster.cli("resume", job.id, "--time-limit", "8h")

    assert [each.manifest_digest for each in stage.start(job).checkpoints] == [digest]
    assert stage.assignments()[0].spec.secrets == {"KEY": "hunter2"}
    assert (job.status().run, job.status().ended_at) == (1, None)


def test_outside_fit_a_job_keeps_one_device_and_grows_at_the_next(stage):
    stage.start(job := stage.cluster.submit("train", workers=2), workers=2)

    stage.report(fit_returned=True, is_outside_fit=True)
    stage.obey_stops()
    assert (stage.demand().max_workers, len(stage.assignments())) == (1, 1)
    assert "is not training" in job.status().reason

    stage.report(fit_index=1)
    assert (stage.demand().min_workers, stage.demand().max_workers) == (2, 2)


def test_a_chief_can_learn_which_of_its_stored_files_are_damaged(stage):
    stage.start(job := stage.cluster.submit("train"))
    whole, damaged = stage.checkpoint(job, b"first"), stage.checkpoint(job, b"second")
    (stage.cluster.home / f"cluster/blobs/jobs/{job.id}/{damaged}").write_bytes(b"secund")

    request = blob_service_pb2.FindMissingBlobsRequest(
        parent=f"jobs/{job.id}", digests=[whole, damaged], verify=True
    )
    assert BlobServiceStub(stage.connection.channel).FindMissingBlobs(request).digests == [damaged]
