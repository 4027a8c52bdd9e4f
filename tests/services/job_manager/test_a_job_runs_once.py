"""A job runs once, unless its owner allowed a retry or it can resume. Here, in the state machine alone."""

import contextlib
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastrain.base.errors import ConflictError
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import FreezeResult, WorkerExit
from elastrain.v1.worker_service_pb2 import ReportProgressRequest
from elastrain_job_manager.domain import (
    exits,
    freezing,
    late_results,
    lifecycle,
    pausing,
    progress,
    runs,
    views,
)
from elastrain_job_manager.domain.records import ENDED, State
from tests.services.job_manager.test_lifecycle import end, places, queued, started

RESTART = JobSpec.RESIZE_MODE_RESTART
LOST, STOPPED = WorkerExit(lost=True), WorkerExit(code=-15, stopped=True)


def lose(job, index=0):
    worker = job.workers[index]
    late_results.fell_silent(job, worker)
    end(job, index, LOST)
    return worker


@pytest.mark.parametrize("how", [LOST, STOPPED])
def test_a_job_that_cannot_resume_starts_again_only_within_its_retries(how):
    job = started(retries=1)
    end(job, 0, how)
    assert job.state == "queued"

    lifecycle.add_workers(job, places(0), "", 3.0)
    lifecycle.worker_started(job, job.chief, 7, 3.0)
    end(job, 0, how)

    assert (job.state, job.run) == ("failed", 2)
    assert "does not run again" in job.reason


def test_a_job_that_never_began_loses_nothing_with_its_node():
    job = queued()
    lifecycle.add_workers(job, places(0), "", 1.0)
    end(job, 0, LOST)
    lifecycle.add_workers(job, places(0), "", 3.0)
    assert (job.run, job.failures) == (1, 0)


def test_files_saved_on_the_way_out_make_a_stop_a_suspension():
    job = started(resize_mode=RESTART)
    lifecycle.stop_workers(job, [1], "An urgent job needs its devices.", 2.0)
    lifecycle.files_stored(job, job.chief, "digest", has_saved=True)
    end(job, 0, STOPPED)
    lifecycle.add_workers(job, places(0), "", 3.0)
    assert (job.run, job.failures) == (1, 0)


def test_a_restart_job_keeps_its_size_until_it_has_saved_something():
    job = started(2, max_workers=4, resize_mode=RESTART)
    assert (lifecycle.usable_range(job), lifecycle.can_be_suspended(job)) == ((2, 2), False)
    with pytest.raises(ConflictError, match="lose its work"):
        lifecycle.resize(job, 1, 1)

    lifecycle.files_stored(job, job.chief, "digest", has_saved=True)
    assert (lifecycle.usable_range(job), lifecycle.can_be_suspended(job)) == ((2, 4), True)


@pytest.mark.parametrize("retries", [0, 1])
def test_a_late_success_counts_while_no_new_run_has_begun(retries):
    job = started(retries=retries)
    worker = lose(job)
    late_results.node_is_back(job, "n")
    assert lifecycle.usable_range(job) == (0, 0)

    late_results.worker_reported(job, worker, WorkerExit(files_digest="late"), False, 5.0)

    assert (job.state, job.exit_code, worker.files_digest, job.awaited) == ("succeeded", 0, "late", [])


@pytest.mark.parametrize(
    ("fields", "kept"), [({"retries": 1}, ("late", "")), ({"resumable": True}, ("", "late"))]
)
def test_a_late_success_after_a_new_start_only_leaves_its_files(fields, kept):
    job = started(**fields)
    worker = lose(job)
    lifecycle.add_workers(job, places(1), "", 3.0)

    late_results.worker_reported(job, worker, WorkerExit(files_digest="late"), False, 5.0)

    assert job.next_state is None and job.state not in ENDED
    assert (worker.files_digest, worker.late_files_digest) == kept


def test_cancel_says_that_a_copy_may_survive():
    job = started(retries=1)
    lose(job)
    lifecycle.cancel(job, "u", 3.0)
    assert "A copy may still run on n" in views.owners_job(job).reason


def test_work_that_is_done_as_the_time_limit_comes_has_succeeded():
    job = started(2, resize_mode=RESTART, time_limit={"seconds": 5})
    job.counted_seconds = 6.0
    lifecycle.enforce_time_limit(job, 1.5)
    end(job, 0, WorkerExit(code=0))
    end(job, 0, WorkerExit(code=0))
    assert job.state == "succeeded"


def test_a_script_that_dies_for_want_of_rank_gets_a_hint():
    job = started(2)
    exits.worker_ended(job, job.chief, WorkerExit(code=1), "KeyError: 'RANK'", 2.0)
    assert "--resize restart" in job.reason


class History:
    """Applies whatever can happen to a job, and keeps its own account of what the program has done."""

    def __init__(self, job):
        self.job, self.ids, self.lost = job, itertools.count(1), []
        self.launches = []  # the run of each start, and whether the job had anything to resume from
        self.has_saved, self.forced_pauses = job.spec.resumable, 0

    def schedule(self, _):
        low, high = lifecycle.usable_range(self.job)
        if high and self.job.frozen_workers:
            freezing.thaw(self.job, 1.0)
        elif high and not self.job.workers and self.job.next_state is None:
            lifecycle.add_workers(self.job, places(*range(low)), "", 1.0)

    def launch(self, _):
        for worker in [each for each in self.job.workers if each.state == "starting"]:
            if worker.is_chief:
                self.launches.append((worker.run, self.has_saved))
            lifecycle.worker_started(self.job, worker, 100, 1.0)

    def save(self, worker):
        if worker and worker.pid and runs.keeps_files(self.job, worker):
            self.has_saved = True
            lifecycle.files_stored(self.job, worker, "digest", has_saved=True)

    def enter_fit(self, _):
        if self.job.spec.resize_mode != RESTART and self.job.chief and self.job.chief.pid:
            self.has_saved = True
            progress.apply_report(self.job, ReportProgressRequest(resumable=True), 1.0)

    def finish(self, worker):
        self._end(worker and worker.pid and worker, WorkerExit(code=0))

    def crash(self, worker):
        self._end(worker and worker.pid and worker, WorkerExit(code=1))

    def kill(self, worker):
        self._end(worker and worker.pid and worker, WorkerExit(code=-9))

    def stop(self, worker):
        self._end(worker, STOPPED)

    def lose(self, worker):
        if worker:
            late_results.fell_silent(self.job, worker)
            self.lost += [worker] * worker.is_awaited
            self._end(worker, LOST)

    def come_back(self, worker):
        if self.lost:
            late_results.node_is_back(self.job, "n")
            how = STOPPED if worker or not self.lost[-1].pid else WorkerExit(code=0)
            late_results.worker_reported(self.job, self.lost.pop(), how, False, 1.0)

    def preempt(self, worker):
        if worker and self.job.next_state is None:
            lifecycle.stop_workers(self.job, [worker.id], "An urgent job needs its devices.", 1.0)

    def pause(self, _):
        would_lose_work = self.launches and not self.has_saved and self.job.has_run
        is_at_work = any(worker.state != "stopping" for worker in self.job.everyone)
        with contextlib.suppress(ConflictError):
            pausing.pause(self.job, "u", 1.0)
            assert not (would_lose_work and is_at_work and self.job.next_state)
            self.forced_pauses += not is_at_work  # it was on its way out, and its owner has the next word

    def freeze(self, _):
        if freezing.is_worth_asking(self.job, 1.0):
            freezing.freeze(self.job, State.QUEUED, "An urgent job needs its devices.", 1.0)

    def stand_still(self, _):
        for worker in list(self.job.workers):
            freezing.node_reported(self.job, worker, FreezeResult(request=self.job.freeze_requests), 1.0)

    def refuse_to_freeze(self, worker):
        if worker:
            result = FreezeResult(request=self.job.freeze_requests, refusal="it cannot")
            freezing.node_reported(self.job, worker, result, 1.0)

    def freeze_wholly(self, _):
        self.freeze(None)
        self.stand_still(None)

    def force_pause(self, _):
        with contextlib.suppress(ConflictError):
            pausing.pause(self.job, "u", 1.0, force=True)
            self.forced_pauses += 1

    def answer_pause(self, _):
        if self.job.chief:
            pausing.chief_holds(self.job, "", 1.0)

    def resume(self, _):
        with contextlib.suppress(ConflictError):
            pausing.resume(self.job, "u", {"T4"}, 1.0)

    def _end(self, worker, how):
        if worker and worker.state != "reserved":
            exits.worker_ended(self.job, worker, how, "", 1.0)


STEPS = [name for name in vars(History) if not name.startswith("_")]


@settings(max_examples=600)
@given(
    st.fixed_dictionaries(
        {
            "workers": st.integers(1, 2),
            "retries": st.integers(0, 2),
            "resumable": st.sampled_from([False, False, True]),
            "resize_mode": st.sampled_from([JobSpec.RESIZE_MODE_LIVE, RESTART]),
        }
    ),
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2), st.booleans()), min_size=8, max_size=30),
)
def test_no_history_runs_a_job_from_the_top_more_often_than_its_owner_allowed(fields, steps):
    history = History(job := queued(**fields))
    for step, index, then_start in [("resume", 0, True), *steps]:
        had_succeeded = job.state == "succeeded"
        for name in [step, *["schedule", "launch"] * then_start]:
            getattr(history, name)(job.everyone[index] if index < len(job.everyone) else None)
            for worker in job.workers:
                worker.id, worker.can_freeze = worker.id or next(history.ids), True

        from_the_top = [run for run, had_saved in history.launches if not had_saved]
        assert len(from_the_top) <= 1 + job.spec.retries + history.forced_pauses
        assert len(set(from_the_top)) == len(from_the_top), "two runs share their folders"
        assert sum(worker.is_chief for worker in job.workers) <= 1
        assert not had_succeeded or (job.state == "succeeded" and not job.workers)
        assert job.everyone or job.next_state is None, "it is stuck between two states"
        assert not (job.frozen_workers and (job.workers or job.held_since or job.state == "running"))
        assert bool(job.frozen_workers) == (job.frozen_at is not None)
        assert job.everyone or not job.frozen_as, "it is frozen without a process"
