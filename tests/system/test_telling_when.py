"""Expected starts and budgets, through the commands."""

from datetime import datetime, timedelta

import pytest

from elastrain import ConflictError, InvalidInputError, PermissionDeniedError
from elastrain_job_manager.domain.budgets import period_around
from tests.support.cluster import running, succeeded, until
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def seconds(stamp):
    return datetime.fromisoformat(stamp).timestamp()


@pytest.fixture
def within_one_day():
    """Budgets are renewed at midnight, so a test of one does not start just before it."""
    wait_for(lambda: (now := datetime.now()).date() == (now + timedelta(minutes=2)).date(), 180)


def test_a_waiting_job_is_told_when_it_starts_or_why_that_is_not_known(cluster):
    holder = cluster.submit("sleep 600", gpus=4, time_limit="1h")
    began = seconds(running(holder).started_at)
    second, third, huge = (cluster.submit("sleep 600", gpus=gpus) for gpus in (4, 1, 9))

    start = until(second, lambda status: status.expected_start).expected_start
    assert seconds(start) == pytest.approx(began + 3600, abs=15)
    assert cluster.json("status", second.id)["expected_start"] == start
    assert f"it should start at {start[:16]}" in cluster.cli("status", second.id).stdout
    assert f"Should start at {start[:16]}" in " ".join(cluster.cli("jobs").stdout.split())
    assert until(third, lambda status: "have no time_limit" in status.reason).expected_start is None
    assert until(huge, lambda status: "has only 4" in status.reason).expected_start is None

    second.pause()
    assert second.status().expected_start is None
    assert "time_limit" not in until(third, lambda status: status.expected_start).reason
    holder.cancel()
    assert running(third).expected_start is None


def test_a_budget_warns_and_then_holds_back_new_jobs_but_none_that_has_begun(cluster, within_one_day):
    def warnings():
        return [
            each.message for each in cluster.admin.events() if each.message.startswith(f"{name} has used")
        ]

    user, token = cluster.new_user()
    name, as_user = user.whoami().name, {"ELASTRAIN_TOKEN": token, "ELASTRAIN_ADDRESS": cluster.address}
    assert cluster.json("users", "set", name, "--gpu-hours", "500/month")["budget_period"] == "month"
    begun = cluster.submit("sleep 600", user, resumable=True)
    running(begun)
    wait_for(lambda: user.whoami().used_gpu_hours)
    begun.pause()
    used = cluster.admin.set_budget(name, 500).used_gpu_hours
    assert 0 < used < 0.1 and not warnings()
    cluster.admin.set_budget(name, 1.1 * used)
    begun.resume()
    running(begun)
    wait_for(lambda: len(warnings()) == 2)
    assert "over 80%" in warnings()[0] and "used up" in warnings()[1]

    submitted = cluster.cli("submit", "--", "true", env=as_user)
    assert "warning:" in submitted.stderr and "GPU hours a month" in submitted.stderr
    new = user.job(submitted.stdout.strip())
    assert until(new, lambda status: "used up their budget" in status.reason).expected_start is None
    assert begun.status().state == "running"
    begun.pause()
    begun.resume()
    running(begun)
    succeeded(cluster.submit("true", user, gpus=0))
    assert new.status().state == "queued"

    with pytest.raises(PermissionDeniedError):
        user.set_budget(name, None)
    assert "of 500/week" in cluster.cli("users", "set", name, "--gpu-hours", "500/week").stdout
    succeeded(new)
    assert cluster.json("users", "set", name, "--gpu-hours", "none")["gpu_hours"] is None


def test_a_paused_shell_is_no_way_past_a_budget_and_cannot_be_rerun(cluster, within_one_day):
    user = cluster.new_user()[0]
    cluster.admin.set_budget(name := user.whoami().name, 500)
    running(shell := user.shell(workdir=cluster.workdir))
    wait_for(lambda: user.whoami().used_gpu_hours)
    shell.pause(force=True)
    cluster.admin.set_budget(name, user.whoami().used_gpu_hours / 2)

    with pytest.raises(ConflictError, match="used up"):
        shell.resume()
    with pytest.raises(ConflictError, match="is a shell"):
        shell.rerun()


def test_a_bad_budget_is_refused(cluster):
    for text in ("500", "-1/month", "5/year", "nan/day"):
        assert "500/month" in cluster.cli("users", "set", "admin", f"--gpu-hours={text}", code=2).stderr
    for hours, period in [(float("nan"), "month"), (-1, "day"), (1, "total")]:
        with pytest.raises(InvalidInputError):
            cluster.admin.set_budget("admin", hours, period)


@pytest.mark.parametrize(("period", "first", "last"), [("month", (3, 1), (4, 1)), ("week", (3, 29), (4, 5))])
def test_a_period_is_the_calendars(period, first, last):
    expected = tuple(datetime(2027, *day).timestamp() for day in (first, last))
    assert period_around(datetime(2027, 3, 31, 23, 59).timestamp(), period) == expected
    assert period_around(expected[0], period) == expected
