"""Budgets of GPU hours. One that is used up holds back new jobs, and stops none."""

from datetime import datetime, timedelta

from elastrain.base.periods import Period, boundaries
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.domain.records import JobRecord, UserRecord

_WARNING_SHARE = 0.8


def period_around(moment: float, period: str) -> tuple[float, float]:
    """The same periods as those of `usage`."""
    around = datetime.fromtimestamp(moment).astimezone()
    longest = timedelta(days=32)
    starts = [each.timestamp() for each in boundaries(around - longest, around + longest, Period(period))]
    return max(each for each in starts if each <= moment), min(each for each in starts if each > moment)


def is_used_up(user: UserRecord) -> bool:
    return user.budget_hours is not None and user.used_hours >= user.budget_hours


def is_nearly_used_up(user: UserRecord) -> bool:
    return user.budget_hours is not None and user.used_hours >= _WARNING_SHARE * user.budget_hours


def holds_back(user: UserRecord, job: JobRecord) -> bool:
    """What an admin has made urgent, or has leased a VM for, goes ahead."""
    is_exempt = job.spec.priority == JobSpec.PRIORITY_URGENT or job.pinned_node or not job.spec.gpus
    return is_used_up(user) and not (is_exempt or job.workers or job.held_seconds)


def bars_a_session(user: UserRecord, job: JobRecord) -> bool:
    """What a paused shell or notebook does next is new work."""
    return bool(is_used_up(user) and job.spec.interactive and job.spec.gpus and not job.workers)


def warning(user: UserRecord) -> str:
    if not is_nearly_used_up(user):
        return ""
    budget = f"their budget of {user.budget_hours:g} GPU hours a {user.budget_period}"
    renewal = f"{datetime.fromtimestamp(user.budget_renews_at):%F}"
    if is_used_up(user):
        return f"{user.name} has used up {budget}, so new jobs wait until {renewal}. An admin can raise it."
    return (
        f"{user.name} has used over {_WARNING_SHARE:.0%} of {budget}. Once it is used up, new jobs wait "
        f"until {renewal}."
    )
