"""When an idle shell is warned and paused, and what else never stops or restarts one."""

from elastrain.base import job_spec
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain.v1.scheduling_service_pb2 import Placement
from elastrain_job_manager.domain import exits, idle_pause, lifecycle
from elastrain_job_manager.domain.records import JobRecord, State
from elastrain_node_daemon.tunnels.idleness import Use

HOUR = 3600.0


def running_job(**fields):
    job = JobRecord("ann", job_spec.complete(JobSpec(**fields or {"interactive": "INTERACTIVE_SHELL"})), 0.0)
    lifecycle.add_workers(job, [Placement(node="one", device_ids=["one/0"])], "", 0.0)
    lifecycle.worker_started(job, job.chief, 7, 0.0)
    return job


def after(job, *idle_at, limit=HOUR):
    for idle_seconds, now in idle_at:
        idle_pause.review(job, idle_seconds, limit, now)
    return job.idle_pause_at, job.next_state


def test_it_is_warned_ten_minutes_ahead():
    job = running_job()
    assert after(job, (2999, 2999)) == (None, None)
    assert after(job, (3000, 3000), (3599, 3599)) == (HOUR, None)
    assert after(job, (HOUR, HOUR)) == (None, State.PAUSED)


def test_use_takes_the_warning_back():
    assert after(running_job(), (3000, 3000), (1, 3599), (2, HOUR)) == (None, None)


def test_neither_an_outage_nor_a_jump_of_the_date_cuts_the_warning_short():
    assert after(running_job(), (9000, 9000), (9599, 9599)) == (9600, None)
    assert after(running_job(), (3000, 3000), (3001, 10**6)) == (HOUR, None)


def test_other_jobs_and_a_limit_of_never_are_left_alone():
    idle = [(9000, 9000), (20_000, 20_000)]
    assert after(running_job(argv=["train"]), *idle) == after(running_job(), *idle, limit=0) == (None, None)


def test_a_shell_never_starts_again_unasked():
    killed, lost = running_job(), running_job()
    assert not lifecycle.can_be_suspended(killed)
    exits.worker_ended(killed, killed.chief, WorkerExit(code=137), "", 1.0)
    exits.worker_ended(lost, lost.chief, WorkerExit(lost=True), "", 1.0)
    assert (killed.state, lost.state) == (State.FAILED, State.PAUSED)


def test_a_fiftieth_of_a_core_is_use_and_a_timers_ticks_are_not():
    def idle_seconds(cores):
        use = Use(0, 0, 0.0, 0)
        for second in range(1, 601):
            use.observe(second, round(second * cores, 2), 0)
        return 600 - use.used_at

    assert idle_seconds(0.003) == 600
    assert idle_seconds(0.02) < 15
