"""Grants, running out of memory and data workers, as pure changes to a record."""

import pytest

from elastrain.base import job_spec
from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.job_pb2 import Input, JobSpec
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain.v1.scheduling_service_pb2 import JobChange, Placement, Regrant
from elastrain.v1.worker_service_pb2 import ReportProgressRequest
from elastrain_job_manager.domain import exits, lifecycle, pausing, plans, progress, views
from elastrain_job_manager.domain.records import JobRecord, NodeRecord, UserRecord

GIB = 2**30
CARD = Device(id="n/0", type="T4", memory_bytes=16 * GIB, reserved_memory_bytes=GIB)
NODES = {"n": NodeRecord("n", "", "", 6, [CARD], online=True, memory_bytes=10 * GIB)}
OUT_OF_MEMORY = WorkerExit(code=1, out_of_memory=True)


def queued(**fields):
    return JobRecord("u", job_spec.complete(JobSpec(shell_command="x", **fields)), 0.0)


def apply(job, others=(), quota=None, **change):
    owner, bookings = UserRecord("u", False, quota, 1.0, ""), plans.Bookings([job, *others])
    applied = plans.apply_change(job, JobChange(etag="0", **change), owner, NODES, bookings, "", 1.0)
    for number, worker in enumerate(job.everyone, 1):
        worker.id = worker.id or number
        lifecycle.worker_started(job, worker, 100, 1.0)
    return applied


def start(job, gib, others=(), shared=True, **more):
    place = Placement(
        node="n", device_ids=["n/0"], grant_bytes=gib * GIB, cap_bytes=(gib - 1) * GIB, shared=shared
    )
    return apply(job, others, start=[place], **more)


def in_fit(gib=4, shared=True, wants=None, **fields):
    job = queued(**fields)
    assert start(job, gib, shared=shared)
    wish = None if wants is None else Input(can_use_data_workers=True, wanted_data_workers=wants)
    progress.apply_report(job, ReportProgressRequest(resumable=True, input=wish), 1.0)
    return job


def test_no_more_is_granted_than_a_card_has():
    holders = [in_fit(8), in_fit(4)]
    assert not start(queued(), 4, holders)
    assert not start(queued(), 3, holders, shared=False)
    assert not start(queued(), 1, [in_fit(4, shared=False)])
    assert start(queued(), 3, holders)


def test_a_quota_counts_a_share_as_its_fraction():
    assert start(queued(), 4, [in_fit(8)], quota=1)
    assert not start(queued(), 4, quota=0)


def test_cpus_and_host_memory_are_booked():
    holder = in_fit(cpus=4, memory_bytes=6 * GIB)
    assert not start(queued(cpus=3), 2, [holder])
    assert not start(queued(memory_bytes=5 * GIB), 2, [holder])
    assert start(queued(cpus=2, memory_bytes=4 * GIB), 2, [holder])


def test_a_smaller_grant_frees_nothing_until_the_old_process_is_gone():
    job = in_fit(15, shared=False, auto_gpu_memory=True)
    assert apply(job, regrants=[Regrant(worker_id=1, grant_bytes=4 * GIB, cap_bytes=3 * GIB)])
    assert not start(queued(), 4, [job])

    exits.worker_ended(job, job.chief, WorkerExit(code=143, stopped=True), "", 2.0)

    assert (job.state, job.chief.cap_bytes, job.chief.share, job.chief.state) == (
        "running",
        3 * GIB,
        0.25,
        "starting",
    )
    assert start(queued(), 4, [job])


def test_a_cancel_during_a_regrant_starts_no_successor():
    job = in_fit(15, shared=False, auto_gpu_memory=True)
    apply(job, regrants=[Regrant(worker_id=1, grant_bytes=4 * GIB, cap_bytes=3 * GIB)])
    pausing.pause(job, "u", 1.5, force=True)
    exits.worker_ended(job, job.chief, WorkerExit(code=143, stopped=True), "", 2.0)
    assert (job.state, job.workers) == ("paused", [])


@pytest.mark.parametrize("end", [OUT_OF_MEMORY, WorkerExit(code=-9, stopped=True, overrun_bytes=5 * GIB)])
def test_an_auto_job_that_runs_out_is_queued_for_more_at_no_cost_in_retries(end):
    job = in_fit(4, auto_gpu_memory=True)
    exits.worker_ended(job, job.chief, end, "", 2.0, 15 * GIB)
    assert (job.state, job.failures, job.ran_out_at_bytes) == ("queued", 0, 3 * GIB)


def test_one_that_had_a_whole_card_moves_to_a_larger_one_or_fails_with_the_figures():
    moves, fails = (in_fit(15, shared=False, auto_gpu_memory=True) for _ in range(2))
    exits.worker_ended(moves, moves.chief, OUT_OF_MEMORY, "", 2.0, 40 * GIB)
    exits.worker_ended(fails, fails.chief, OUT_OF_MEMORY, "", 2.0, 15 * GIB)

    assert (moves.state, moves.ran_out_at_bytes, fails.state) == ("queued", 15 * GIB, "failed")
    assert "all of n/0 (15GiB). No device that it may use has more. Try more logical_workers" in fails.reason


def test_a_fixed_grant_that_runs_out_fails_with_a_way_out():
    job = in_fit(4, gpu_memory_bytes=3 * GIB)
    exits.worker_ended(job, job.chief, OUT_OF_MEMORY, "", 2.0)
    assert job.state == "failed"
    assert "under its cap of 3GiB on n/0. Try a larger gpu_memory" in job.reason


@pytest.mark.parametrize(("wants", "given"), [(None, (0, 0)), (0, (1, 1)), (2, (1, 2)), (9, (1, 3))])
def test_data_workers_follow_the_wish_within_the_range(wants, given):
    job = in_fit(wants=wants, min_data_workers=1, max_data_workers=3)
    apply(job, start_data_workers=["n"] * 9)
    assert (lifecycle.data_worker_range(job), len(job.data_workers)) == (given, given[1])


def test_a_job_ends_only_when_its_data_workers_are_gone():
    job = in_fit(wants=1, max_data_workers=3)
    apply(job, start_data_workers=["n"])
    exits.worker_ended(job, job.chief, WorkerExit(code=0), "", 2.0)
    assert (job.state, job.data_workers[0].state) == ("running", "stopping")
    exits.worker_ended(job, job.data_workers[0], WorkerExit(code=143, stopped=True), "", 2.0)
    assert job.state == "succeeded"


@pytest.mark.parametrize(("code", "wanted"), [(-9, 2), (1, 1)])
def test_a_killed_data_worker_is_replaced_but_not_one_that_fails_by_itself(code, wanted):
    job = in_fit(wants=2, max_data_workers=3)
    apply(job, start_data_workers=["n", "n"])
    exits.worker_ended(job, job.data_workers[0], WorkerExit(code=code), "", 2.0)
    assert (job.state, job.failures, lifecycle.data_worker_range(job)[1]) == ("running", 0, wanted)


def test_a_node_that_is_lost_during_a_regrant_gets_no_successor():
    job = in_fit(15, shared=False, auto_gpu_memory=True)
    apply(job, regrants=[Regrant(worker_id=1, grant_bytes=4 * GIB, cap_bytes=3 * GIB)])
    exits.worker_ended(job, job.chief, WorkerExit(lost=True), "", 2.0)
    assert (job.state, job.workers) == ("queued", [])


def test_why_a_node_could_not_run_a_job_is_for_its_owner_alone():
    job = in_fit()
    exits.worker_ended(job, job.chief, WorkerExit(node_error="No such package:\n  hush"), "", 2.0)
    assert views.owners_job(job).reason == "No such package: hush"
    assert "hush" not in str(views.public_job(job)) + str(job.events)
