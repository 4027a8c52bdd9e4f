"""What the user is told when a script fails, or cannot use more workers."""

import pytest

from tests.support.cluster import log_of, succeeded, until
from tests.support.gate import GatedJob, copy_scripts

pytestmark = pytest.mark.slow


def holds_one_device(status):
    return len(status.workers) == 1 and not status.standby_workers


def test_a_failed_script_shows_its_own_traceback_once(cluster):
    copy_scripts(cluster)

    result = cluster.cli("run", "--workers", "2", "--", "python", "small.py", "broken", code=1)

    shown = result.stdout + result.stderr
    assert shown.count("Traceback") == shown.count("ValueError: the user's own mistake") == 1
    assert "in on_epoch_end" in shown
    assert "elastrain/runtime" not in shown
    assert "sitecustomize" not in shown


@pytest.mark.parametrize(
    ("twist", "why"),
    [
        ("dice", "is not linear in a sum over the whole batch"),
        ("eager", "plain Keras"),
    ],
)
def test_a_job_that_cannot_grow_says_why_and_gives_its_devices_back(cluster, twist, why):
    gated = GatedJob(cluster, "small.py", twist, workers=2)

    until(gated.job, lambda status: why in status.reason and holds_one_device(status))

    gated.release()
    status = succeeded(gated.job)
    assert why in status.reason
    assert status.weights_sha256
    assert not status.resizes


def test_batch_norm_limits_the_workers_of_a_job_that_sets_no_logical_ones(cluster):
    gated = GatedJob(cluster, "small.py", "batch-norm", workers="1..4", logical_workers=None)

    def has_one_more(status):
        return "BatchNorm" in status.reason and [each.state for each in status.standby_workers] == ["ready"]

    assert "2 logical workers" in until(gated.job, has_one_more).reason
    gated.release()
    assert [resize.to_workers for resize in succeeded(gated.job).resizes] == [2]


def test_a_script_that_differs_from_its_checkpoint_does_not_resume(cluster):
    gated = GatedJob(cluster, "small.py", "unrepeatable-data", workers=1)
    gated.run_to(3)
    gated.job.pause(wait=False)
    gated.creep_until(lambda status: status.state == "paused")

    gated.job.resume()

    assert "the training input differs" in until(gated.job, lambda status: status.held).reason
    gated.release()
    cluster.cli("resume", gated.job.id, "--inexact")
    assert succeeded(gated.job).inexact_since_step >= 3
    assert "The weights differ" in cluster.cli("verify", gated.job.id, code=1).stderr


def test_a_second_user_suspends_a_job_that_can_resume_and_both_finish(machine):
    machine.up("--slots", "2")
    bob, _ = machine.new_user()
    first = machine.submit("sleep 600")
    gated = GatedJob(machine, "small.py", "chatty", workers=1, piped=True)
    gated.run_to(2)

    newcomer = machine.submit("echo hi", client=bob)
    until(gated.job, lambda status: f"make room for job {newcomer.id}" in status.reason)
    gated.creep_until(lambda status: newcomer.status().ended)

    gated.release()
    assert succeeded(gated.job).step == 30
    assert "resuming at step" in log_of(gated.job)
    assert first.status().state == "running"
