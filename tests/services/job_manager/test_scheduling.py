"""The job manager's side of scheduling: partial snapshots, its own checks of a plan, and unused workers."""

from dataclasses import replace

import pytest

from elastrain.base import job_spec
from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.memory_controller_pb2 import ComputeGrantsResponse
from elastrain.v1.scheduling_service_pb2 import JobChange, Placement
from elastrain.v1.worker_service_pb2 import ReportProgressRequest
from elastrain_gpu_expander.mirror import Mirror
from elastrain_job_manager.api.snapshots import Snapshots
from elastrain_job_manager.domain import late_joiners, lifecycle, plans, progress
from elastrain_job_manager.domain.records import JobRecord, NodeRecord, State, UserRecord, WorkerState
from elastrain_job_manager.domain.samples import Samples

NODE = NodeRecord("n", "", "", 8, [Device(id=f"n/{n}", type="T4") for n in range(4)], online=True)
ANN = UserRecord("ann", False, None, 1.0, "hash")


class Store:
    """What a snapshot reads of a transaction."""

    now = 10.0

    def __init__(self):
        self.states = {}

    def nodes(self):
        return [NODE]

    def users(self):
        return [ANN]

    def states_of(self, job_ids):
        return {job_id: self.states[job_id] for job_id in job_ids}


def queued(job_id=1, **fields):
    return JobRecord("ann", job_spec.complete(JobSpec(shell_command="x", **fields)), 0.0, id=job_id)


def apply(job, owner=ANN, node=NODE, **change):
    bookings = plans.Bookings([job])
    applied = plans.apply_change(job, JobChange(etag="0", **change), owner, {"n": node}, bookings, "", 1.0)
    for number, worker in enumerate(job.workers, 1):
        worker.id = worker.id or number
        lifecycle.worker_started(job, worker, 100, 1.0)
    return applied


def places(*numbers):
    return [Placement(node="n", device_ids=[f"n/{number}"]) for number in numbers]


def test_partial_snapshots_carry_only_changes_and_add_up_to_the_whole():
    store, snapshots, mirror = Store(), Snapshots(Samples()), Mirror()
    jobs = {number: queued(number) for number in range(1, 100)} | {100: queued(100, after=["1"])}

    def sent():
        records = [jobs[number] for number in sorted(jobs)]
        mirror.update(snapshot := snapshots.take(store, records, mirror.cursor))
        whole = Mirror(Snapshots(Samples()).take(store, records))
        assert mirror.cluster(ComputeGrantsResponse()) == whole.cluster(ComputeGrantsResponse())
        return [int(demand.job.id) for demand in snapshot.jobs]

    store.states["1"] = State.QUEUED
    assert len(sent()) == 100
    assert sent() == []
    paused, jobs[101] = jobs.pop(5), queued(101)
    assert sent() == [101]
    del jobs[1]
    store.states["1"], jobs[5] = State.SUCCEEDED, replace(paused)
    assert sent() == [5, 100]
    snapshots.take(store, [], mirror.cursor)  # its answer is lost
    assert len(sent()) == 100


@pytest.mark.parametrize("mode", [JobSpec.RESIZE_MODE_LIVE, JobSpec.RESIZE_MODE_RESTART])
def test_a_plan_stops_a_job_that_cannot_resume_only_for_an_urgent_one(mode):
    job = queued(resize_mode=mode)
    assert apply(job, start=places(0))
    assert not apply(job, stop_worker_ids=[1])
    assert apply(job, stop_worker_ids=[1], eviction=True)


def test_a_plan_starts_no_job_of_a_revoked_user_and_only_an_admins_on_a_node_for_admins():
    for_admins = replace(NODE, admins_only=True)
    assert not apply(queued(), replace(ANN, token_hash=None), start=places(0))
    assert not apply(queued(), ANN, for_admins, start=places(0))
    assert apply(queued(), replace(ANN, admin=True), for_admins, start=places(0))


def test_a_worker_that_never_joins_gives_its_device_back():
    job = queued(min_workers=2, max_workers=4)
    assert apply(job, start=places(0, 1))
    progress.apply_report(job, ReportProgressRequest(chief_address="n:1"), 1.0)
    assert apply(job, start=places(2, 3))
    progress.apply_report(job, ReportProgressRequest(chief_address="n:1", member_ids=[3]), 1.0)

    late_joiners.release(job, dict.fromkeys([2, 3, 4], 30.0), 31.0)
    assert lifecycle.usable_range(job) == (2, 4)
    late_joiners.release(job, dict.fromkeys([2, 3, 4], 90.0), 91.0)
    assert [worker.id for worker in job.workers if worker.state == WorkerState.STOPPING] == [2, 4]
    assert lifecycle.usable_range(job) == (2, 2)
