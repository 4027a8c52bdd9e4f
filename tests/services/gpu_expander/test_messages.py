"""From the API's snapshot and the memory controller's answer to the API's plan."""

import pytest

from elastrain.base import job_spec
from elastrain.v1 import scheduling_service_pb2 as pb
from elastrain.v1.cluster_pb2 import Device, Node
from elastrain.v1.job_pb2 import Input, Job, JobSpec, MemoryUse, Worker
from elastrain.v1.memory_controller_pb2 import ComputeGrantsResponse
from elastrain_gpu_expander.mirror import Mirror
from elastrain_gpu_expander.model.snapshot import Change
from elastrain_gpu_expander.policy import decide


def demand(job_id, **spec):
    job = Job(id=job_id, user="ann", spec=job_spec.complete(JobSpec(shell_command="true", **spec)))
    return pb.JobDemand(job=job, min_workers=1, max_workers=1, resumable=True)


def snapshot_of(cards, *jobs):
    devices = [Device(id=f"n/{n}", type="T4", memory_bytes=16) for n in range(cards)]
    return pb.Snapshot(nodes=[Node(id="n", cpus=4, devices=devices, online=True)], jobs=jobs)


def planned(snapshot, grants):
    mirror = Mirror(snapshot)
    return {change.job_id: change for change in mirror.plan(decide(mirror.cluster(grants), 0)).changes}


def test_without_the_controller_jobs_get_whole_cards_and_a_fixed_request_is_the_cap():
    snapshot = snapshot_of(2, demand("1", gpu_memory_bytes=4), demand("2", auto_gpu_memory=True))
    starts = [change.start[0] for change in planned(snapshot, ComputeGrantsResponse()).values()]
    assert [(each.grant_bytes, each.cap_bytes, each.shared) for each in starts] == [
        (16, 4, False),
        (16, 0, False),
    ]


def test_what_was_learnt_goes_to_the_controller_and_comes_back_as_a_regrant():
    auto = demand("1", auto_gpu_memory=True)
    auto.job.memory_use.peak_bytes = 2
    auto.job.workers.add(id=7, node="n", device_ids=["n/0"], state=Worker.STATE_RUNNING, grant_bytes=15)
    snapshot = snapshot_of(1, auto, demand("2", gpu_memory_bytes=8))
    grants = ComputeGrantsResponse(
        offered_bytes={"n/0": 15}, overhead_bytes={"n/0": 1}, needed_bytes={"1": 3, "2": 8}
    )

    assert dict(Mirror(snapshot).grants_request().learnt) == {"1": MemoryUse(peak_bytes=2)}
    assert list(planned(snapshot, grants)["1"].regrants) == [
        pb.Regrant(worker_id=7, grant_bytes=4, cap_bytes=3)
    ]


def test_data_workers_get_the_cpus_that_a_trainer_does_not_book():
    hungry = demand("1", cpus=2)
    hungry.wanted_data_workers = 8
    hungry.job.input.CopyFrom(Input(wait_fraction=0.9))
    hungry.job.workers.add(id=7, node="n", device_ids=["n/0"], state=Worker.STATE_RUNNING)
    hungry.job.data_workers.add(id=8, node="n", state=Worker.STATE_RUNNING)
    assert planned(snapshot_of(1, hungry), ComputeGrantsResponse())["1"].start_data_workers == ["n"]


def test_a_worker_that_is_being_replaced_is_read_with_its_successors_grant():
    auto = demand("1", auto_gpu_memory=True)
    auto.regrants.add(worker_id=7, grant_bytes=3, cap_bytes=3)
    auto.job.workers.add(id=7, node="n", device_ids=["n/0"], state=Worker.STATE_STOPPING, grant_bytes=16)
    (read,) = Mirror(snapshot_of(1, auto)).cluster(ComputeGrantsResponse()).jobs
    assert [(worker.grant_bytes, worker.next_grant_bytes) for worker in read.workers] == [(16, 3)]


@pytest.mark.parametrize(
    ("told", "place", "is_sent"),
    [(49, 48, True), (110, 100, False), (111, 100, True), (0, 100, True), (100, 0, True)],
)
def test_only_a_place_far_back_in_the_queue_may_lag(told, place, is_sent):
    waiting = demand("1")
    waiting.job.queue_place = told
    assert bool(Mirror(snapshot_of(0, waiting)).plan({"1": Change(queue_place=place)}).changes) == is_sent


@pytest.mark.parametrize(
    ("step", "last_step", "speed"),
    [
        (-(10**9), 0, {}),
        (-61, -1, {}),
        (2**63 - 1, 0, {}),
        (5, 9, {"workers": 0, "nodes": 0}),
        (5, 0, {"step_seconds": 0}),
    ],
)
def test_no_report_of_one_job_stops_the_decision_for_all(step, last_step, speed):
    odd = demand("1", max_workers=2)
    odd.max_workers, odd.job.step, odd.job.last_step = 2, step, last_step
    odd.job.create_time.seconds = 1
    odd.speeds.add(**{"device_types": ["T4"], "workers": 1, "nodes": 1, "step_seconds": 1} | speed)
    changes = planned(snapshot_of(3, odd, demand("2")), ComputeGrantsResponse())
    assert changes["1"].start and changes["2"].start


def test_a_freeze_under_way_and_the_memory_of_frozen_jobs_are_read():
    holder = demand("1")
    holder.job.workers.add(id=7, node="n", state=Worker.STATE_FREEZING)
    holder.job.workers.add(id=8, node="n", state=Worker.STATE_STOPPING)
    snapshot = snapshot_of(1, holder)
    snapshot.nodes[0].memory_bytes, snapshot.nodes[0].frozen_memory_bytes = 10, 4
    read = Mirror(snapshot).cluster(ComputeGrantsResponse())
    assert [worker.freezing for worker in read.jobs[0].workers] == [True, False]
    assert (read.nodes[0].memory_bytes, read.nodes[0].frozen_bytes) == (6, 4)
