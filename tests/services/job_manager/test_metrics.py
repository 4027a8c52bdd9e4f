"""Metrics from any program, and the history that they make."""

import csv
import io
import math
import subprocess
import sys

import pandas as pd
import pytest

import elastrain
from elastrain.base import metric_lines
from elastrain.v1.job_pb2 import JobSpec, MetricRow
from elastrain_job_manager.domain import reports
from elastrain_job_manager.domain.records import JobRecord
from tests.support.cluster import succeeded, until


def appending(*lines):
    return "; ".join(f"echo '{line}' >> $ELASTRAIN_METRICS_FILE" for line in lines)


def test_report_needs_no_grpc_and_does_nothing_outside_a_job(tmp_path):
    code = "import elastrain, sys; elastrain.report(step=1, loss=0.5); assert 'grpc' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"loss": "low"}, "loss: expected one number, found a str"),
        ({"loss": [1, 2]}, "found a list"),
        ({"step": 1.5, "loss": 1}, "not a whole number"),
        ({"step": 1}, "from 1 to 100 metrics"),
        ({"a\nb": 1}, "printable"),
    ],
)
def test_a_bad_report_is_refused(given, cause):
    with pytest.raises(elastrain.InvalidInputError, match=cause):
        elastrain.report(**given)


def test_a_null_in_a_line_counts_as_nan_and_text_is_passed_over():
    step, values = metric_lines.parse(b'{"step": 3, "loss": null, "phase": "train"}')
    assert (step, list(values), math.isnan(values["loss"])) == (3, ["loss"], True)


def test_every_report_is_a_row_that_pandas_takes(cluster):
    code = "import elastrain\nfor n in range(2500): elastrain.report({'=x': n}, step=n, val_loss=1 / (n + 1))"
    job = cluster.submit(["python", "-c", code])

    status, frame = succeeded(job), pd.DataFrame(job.history())

    assert (status.step, status.metrics["val_loss"]) == (2499, 1 / 2500)
    assert list(frame.step) == list(frame["=x"]) == list(range(2500))
    assert pd.to_datetime(frame.time).is_monotonic_increasing
    as_csv = cluster.cli("history", job.id, "--csv").stdout
    assert next(csv.reader(io.StringIO(as_csv))) == ["step", "time", "'=x", "val_loss"]
    assert pd.read_json(io.StringIO(cluster.cli("history", job.id, "--json").stdout)).shape == (2500, 4)


def test_lines_arrive_while_the_job_runs_and_a_bad_one_is_named_to_its_owner_alone(cluster):
    owner, other = cluster.new_user()[0], cluster.new_user()[0]
    job = cluster.submit(appending('{"loss": 2}', "oops", '{"loss": 1}') + "; sleep 600", owner)

    until(job, lambda status: status.metrics == {"loss": 1})

    assert [(row["step"], row["loss"]) for row in job.history()] == [(1, 2), (2, 1)]
    assert any("Line 2 of $ELASTRAIN_METRICS_FILE" in event.message for event in owner.events(job.id))
    assert not any("Line 2" in event.message for event in other.events(job.id))
    assert other.job(job.id).status().metrics == {}
    with pytest.raises(elastrain.PermissionDeniedError):
        other.job(job.id).history()


def test_steps_that_a_resumed_job_repeats_are_listed_once(cluster):
    first = appending('{"step": 1, "loss": 9}', '{"step": 2, "loss": 8}')
    second = appending('{"step": 2, "loss": 7}', '{"step": 3, "loss": 6}')
    job = cluster.submit(
        f"if [ -e saved ]; then {second}; else touch saved; {first}; sleep 600; fi", resumable=True
    )
    until(job, lambda status: status.step == 2)

    job.pause()
    job.resume()
    succeeded(job)

    assert [(row["step"], row["loss"]) for row in job.history()] == [(1, 9), (2, 7), (3, 6)]


def test_past_the_limit_of_rows_the_latest_value_is_still_right():
    job = JobRecord("ann", JobSpec(), 0, report_count=reports.MAX_ROWS - 1)
    rows = reports.take_rows(job, [MetricRow(values={"loss": value}) for value in (3, 2, 1)])
    assert (len(rows), job.latest_metrics, len(job.events)) == (1, {"loss": 1}, 1)


def test_a_trainers_evaluation_makes_a_row_and_a_reported_loss_beats_the_last_batchs():
    job = JobRecord("ann", JobSpec(), 0, metrics={"loss": "2.0", "eval_loss": "1.0"})
    assert len(reports.rows_of_fit(job, {"loss": "3.0"}, False)) == 1
    by_hand = JobRecord("ann", JobSpec(), 0, metrics={"loss": "2.0"}, reported={"loss": "0.5"})
    assert by_hand.latest_metrics == {"loss": 0.5}


@pytest.mark.parametrize("is_chief_first", [True, False])
def test_an_epoch_that_both_fit_and_a_callback_report_counts_once(is_chief_first):
    job, rows = JobRecord("ann", JobSpec(), 0), []

    def from_the_chief(value):
        before, job.metrics = job.metrics, {"val_loss": repr(value)}
        return reports.rows_of_fit(job, before, False)

    def from_the_callback(value):
        return reports.take_rows(job, [MetricRow(values={"val_loss": value})])

    for value in (0.5, 0.25):
        for report in (from_the_chief, from_the_callback)[:: 1 if is_chief_first else -1]:
            rows += report(value)
    assert [row.metrics["val_loss"] for row in rows] == ["0.5", "0.25"]
