import pytest

from elastrain.base import job_spec
from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.job_pb2 import JobSpec, Resize
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain.v1.scheduling_service_pb2 import JobChange, Placement
from elastrain.v1.worker_service_pb2 import ReportProgressRequest
from elastrain_job_manager.domain import exits, lifecycle, pausing, plans, progress
from elastrain_job_manager.domain.records import JobRecord, NodeRecord, UserRecord

NODES = {
    "n": NodeRecord("n", "", "", 3, [Device(id=f"n/{index}", type="T4") for index in range(4)], online=True)
}
KILLED = WorkerExit(code=-9)


def places(*indexes):
    return [Placement(node="n", device_ids=[f"n/{index}"]) for index in indexes]


def queued(workers=1, **fields):
    return JobRecord("u", job_spec.complete(JobSpec(shell_command="x", min_workers=workers, **fields)), 0.0)


def started(workers=1, in_fit=False, **fields):
    job = queued(workers, **fields)
    lifecycle.add_workers(job, places(*range(workers)), "", 1.0)
    if in_fit:
        progress.apply_report(job, ReportProgressRequest(resumable=True), 1.0)
    for number, worker in enumerate(job.workers, 1):
        worker.id = number
        if worker.state == "starting":
            lifecycle.worker_started(job, worker, 100 + number, 1.0)
    return job


def end(job, index, how):
    exits.worker_ended(job, job.workers[index], how, "output", 2.0)


def test_a_live_job_holds_its_minimum_but_grows_only_inside_fit():
    assert [worker.state for worker in started(2, max_workers=4).workers] == ["running", "reserved"]
    assert lifecycle.usable_range(started(2, max_workers=4)) == (2, 2)
    assert lifecycle.usable_range(started(2, max_workers=4, in_fit=True)) == (2, 4)


def test_a_job_ends_only_when_its_last_process_is_gone():
    job = started(2, in_fit=True)
    end(job, 0, WorkerExit(code=0))
    assert (job.state, job.workers[0].state) == ("running", "stopping")
    end(job, 0, WorkerExit(code=143, stopped=True))
    assert (job.state, job.exit_code) == ("succeeded", 0)


@pytest.mark.parametrize(("stopped", "state"), [(True, "paused"), (False, "succeeded")])
def test_exiting_with_zero_is_success_only_if_no_signal_caused_it(stopped, state):
    job = started()
    pausing.pause(job, "u", 1.5, force=True)
    end(job, 0, WorkerExit(code=0, stopped=stopped))
    assert job.state == state


def test_a_job_is_not_suspended_in_the_code_after_a_fit_but_a_kill_there_is_made_good():
    job = started(in_fit=True)
    assert lifecycle.can_be_suspended(job)
    progress.apply_report(job, ReportProgressRequest(resumable=True, fit_returned=True), 1.5)
    assert not lifecycle.can_be_suspended(job)
    end(job, 0, KILLED)
    assert job.chief.state == "starting"


def test_a_lost_node_costs_a_job_that_can_resume_no_retry():
    job = started(in_fit=True)
    end(job, 0, WorkerExit(lost=True))
    assert (job.state, job.failures) == ("queued", 0)


def test_a_killed_job_that_cannot_resume_fails():
    job = started()
    end(job, 0, KILLED)
    assert (job.state, job.exit_code) == ("failed", 137)
    assert "SIGKILL" in job.reason


def test_a_chief_that_is_killed_again_and_again_without_progress_fails_at_last():
    job = started(2, in_fit=True)
    for _ in range(exits.MAX_KILLS):
        end(job, 0, KILLED)
        progress.apply_report(job, ReportProgressRequest(resumable=True, member_ids=[2]), 2.0)
        assert (job.next_state, job.chief.device_ids) == (None, ["n/0"])
    end(job, 0, KILLED)
    assert job.next_state == "failed"


def test_an_added_worker_that_leaves_before_it_joins_is_not_tried_for_ever():
    job = started(2, in_fit=True)
    end(job, 1, WorkerExit(code=0))
    assert (lifecycle.usable_range(job), job.error_output) == ((1, 1), "output")


def test_a_time_limit_also_ends_a_worker_that_outlives_the_others():
    job = started(2, resize_mode=JobSpec.RESIZE_MODE_RESTART, time_limit={"seconds": 5})
    end(job, 0, WorkerExit(code=0))
    assert job.reason == "It waits for worker 1 to end."
    job.counted_seconds = 9.0
    lifecycle.enforce_time_limit(job, 10.0)
    end(job, 0, WorkerExit(code=-15, stopped=True))
    assert (job.state, job.exit_code) == ("failed", None)


def test_in_restart_mode_the_first_failure_is_the_cause_even_after_a_success():
    job = started(3, resize_mode=JobSpec.RESIZE_MODE_RESTART)
    end(job, 0, WorkerExit(code=0))
    end(job, 1, WorkerExit(code=5))
    end(job, 0, WorkerExit(code=1))
    assert (job.state, job.exit_code, job.reason) == ("failed", 5, "Worker 2 exited with code 5.")


def test_a_repeated_report_records_each_resize_once():
    job = started(in_fit=True)
    first, second = Resize(from_workers=1, to_workers=2), Resize(from_workers=2, to_workers=1)
    for report in [([first], 0), ([first, second], 0), ([second], 1)]:
        progress.apply_report(job, ReportProgressRequest(resizes=report[0], first_resize=report[1]), 2.0)
    assert [resize["to_workers"] for resize in job.resizes] == [2, 1]


@pytest.mark.parametrize(
    ("change", "quota", "applies"),
    [
        (JobChange(etag="0", start=places(1, 2)), 3, True),
        (JobChange(etag="stale", start=places(1, 2)), None, False),
        (JobChange(etag="0", start=places(0, 1)), None, False),  # a device that is held
        (JobChange(etag="0", start=places(1, 1)), None, False),
        (JobChange(etag="0", start=places(1, 9)), None, False),
        (JobChange(etag="0", start=places(1)), None, False),  # under its minimum
        (JobChange(etag="0", start=places(1, 2, 3)), None, False),  # too few CPUs
        (JobChange(etag="0", start=places(1, 2)), 2, False),
    ],
)
def test_a_change_is_applied_whole_if_it_still_holds_or_not_at_all(change, quota, applies):
    job = queued(2, max_workers=4, resize_mode=JobSpec.RESIZE_MODE_RESTART)
    owner, bookings = UserRecord("u", False, quota, 1.0, ""), plans.Bookings([started()])

    assert plans.apply_change(job, change, owner, NODES, bookings, "", 1.0) == applies
    assert len(job.workers) == (2 if applies else 0)
