"""From a chief's reports to the speeds, the use and the times that the expander decides by."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from elastrain.base import job_spec
from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.memory_controller_pb2 import ComputeGrantsResponse
from elastrain.v1.worker_service_pb2 import ReportProgressRequest
from elastrain_gpu_expander.mirror import Mirror
from elastrain_gpu_expander.policy import decide
from elastrain_job_manager.api.snapshots import Snapshots
from elastrain_job_manager.domain import pace, progress, views
from elastrain_job_manager.domain.records import (
    JobRecord,
    NodeRecord,
    State,
    UserRecord,
    WorkerRecord,
    WorkerState,
)
from elastrain_job_manager.domain.samples import Samples
from elastrain_job_manager.loops import upkeep

START = 1e9


def job_on_two_slots():
    spec = job_spec.complete(JobSpec(shell_command="true", min_workers=1, max_workers=2))
    workers = [WorkerRecord("n", [f"n/{n}"], 0, n, WorkerState.RUNNING, START, id=n + 1) for n in range(2)]
    return JobRecord("ann", spec, START, id=1, state=State.RUNNING, held_since=START, workers=workers)


def train(job, since, seconds, step_seconds, member_ids=(), fit_index=0):
    """Reports twice a second, as a chief does."""
    first = job.step
    for tick in range(2 * seconds):
        step = first + int(tick / 2 / step_seconds)
        report = ReportProgressRequest(
            step=step, last_step=100_000, member_ids=member_ids, fit_index=fit_index, resumable=True
        )
        pace.measure(job, report, {"n/0": "CPU", "n/1": "CPU"}, START + since + tick / 2)
        progress.apply_report(job, report, START + since + tick / 2)


def speeds_of(job):
    return {speed["workers"]: round(speed["step_seconds"], 3) for speed in job.speeds}


def test_speeds_are_kept_by_size_leave_out_the_pause_and_give_the_expected_end():
    job = job_on_two_slots()
    train(job, 0, 30, 0.25)
    train(job, 30, 8, 1000, member_ids=[2])  # the resize stands still
    assert not views.public_job(job).HasField("expected_end_time")
    train(job, 38, 30, 0.125, member_ids=[2])

    assert speeds_of(job) == {1: 0.25, 2: 0.125}
    expected = START + 67.5 + (100_000 - job.step) * 0.125
    assert views.public_job(job).expected_end_time.seconds == pytest.approx(expected, abs=1)


def test_steps_longer_than_a_report_are_timed_and_another_fit_call_is_measured_anew():
    job = job_on_two_slots()
    train(job, 0, 60, 7)
    assert speeds_of(job) == {1: 7}
    train(job, 60, 5, 0.25, fit_index=1)
    assert speeds_of(job) == {}


@pytest.mark.parametrize(("cores", "stopped"), [(2, [2]), (1, [])])
def test_a_slower_size_is_undone_unless_slots_outnumber_cores(cores, stopped):
    job = job_on_two_slots()
    train(job, 0, 30, 0.125)
    train(job, 30, 30, 0.25, member_ids=[2])
    node = NodeRecord("n", "", "", 4, [Device(id=f"n/{n}", type="CPU") for n in range(2)], True, cores)
    store = SimpleNamespace(now=START + 60, states_of=lambda _: {}, users=list, nodes=lambda: [node])

    snapshot = Snapshots(Samples()).take(store, [job])

    mirror = Mirror(snapshot)
    assert decide(mirror.cluster(ComputeGrantsResponse()), mirror.now)["1"].stop == stopped


def test_a_day_on_two_devices_counts_as_one_and_fades():
    users = {"ann": UserRecord("ann", False, None, 1.0, None, recent_at=START)}

    def save(name, recent):
        users[name] = replace(users[name], recent_devices=recent, recent_at=store.now)

    store = SimpleNamespace(now=START, users=lambda: list(users.values()), save_recent_use=save)

    def after_a_day(jobs):
        for _ in range(8640):
            store.now += 10
            upkeep._sample_use(store, jobs)
        return users["ann"].recent_devices

    assert after_a_day([job_on_two_slots()]) == pytest.approx(1)
    assert after_a_day([]) == pytest.approx(0.5, rel=0.01)
