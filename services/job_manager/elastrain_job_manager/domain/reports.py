"""What a job's reports of metrics change in its record, and which rows they add to its history."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from elastrain.base.metric_lines import MAX_METRICS
from elastrain.base.ranking import is_held_out
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_pb2 import MetricRow
from elastrain_job_manager.domain.records import JobRecord

MAX_ROWS = 100_000


class Row(NamedTuple):
    step: int
    metrics: dict[str, str]


def take_rows(job: JobRecord, given: Iterable[MetricRow]) -> list[Row]:
    """From its program. Past the limit of rows, its latest values are still kept up."""
    rows = []
    for each in given:
        metrics = {name: repr(value) for name, value in sorted(each.values.items())}
        # The first time that a callback reports a validation, its chief's report may have come sooner.
        news = {
            name: value
            for name, value in metrics.items()
            if name in job.reported or not is_held_out(name) or value != job.metrics.get(name)
        }
        job.reported_step = each.step if each.HasField("step") else max(job.step, job.reported_step + 1)
        for name, value in metrics.items():
            if name in job.reported or len(job.reported) < MAX_METRICS:
                job.reported[name] = value
        rows += _counted(job, Row(job.reported_step, news)) if news else []
    return rows


def rows_of_fit(job: JobRecord, metrics_before: Mapping[str, str], had_returned: bool) -> list[Row]:
    """After a report of its chief: a row for each new validation, and one when the fit call returns.

    What the program reports by itself is left out, or a search would count each epoch twice.
    """
    metrics = {name: value for name, value in job.metrics.items() if name not in job.reported}
    changed = [name for name, value in metrics.items() if value != metrics_before.get(name)]
    has_returned = job.fit_returned and not had_returned
    is_news = any(has_returned or is_held_out(name) for name in changed)
    return _counted(job, Row(job.step, metrics)) if is_news else []


def _counted(job: JobRecord, row: Row) -> list[Row]:
    job.report_count += 1
    if job.report_count == MAX_ROWS + 1:
        news = (
            f"Its history has reached the limit of {MAX_ROWS:,} rows. Only its latest metrics are kept now."
        )
        job.announce(Event.TYPE_JOB_CHANGED, news)
    return [row] if job.report_count <= MAX_ROWS else []
