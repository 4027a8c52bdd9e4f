import csv
import time
from datetime import datetime

import pytest

from elastrain import UsageRow
from elastrain.base.errors import InvalidInputError
from elastrain.base.periods import Period, boundaries, parse_moment
from elastrain.cli.commands.usage import _print_csv
from tests.support.cluster import succeeded

NOW = datetime.fromisoformat("2026-04-02T10:00+02:00")


@pytest.fixture
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("since", "period", "starts"),
    [
        ("2026-01-31", Period.MONTH, ["01-31T00+01", "02-01T00+01", "03-01T00+01", "04-01T00+02"]),
        ("2026-03-23", Period.WEEK, ["03-23T00+01", "03-30T00+02"]),
        ("36h", Period.DAY, ["03-31T22+02", "04-01T00+02", "04-02T00+02"]),
        ("2026-03", Period.TOTAL, ["03-01T00+01"]),
        ("2026-04-01T23:00Z", Period.DAY, ["04-02T01+02"]),
    ],
)
def test_periods_follow_the_local_calendar(in_berlin, since, period, starts):
    *found, end = boundaries(parse_moment(since, NOW), NOW, period)
    assert ([moment.isoformat(timespec="hours")[5:-3] for moment in found], end) == (starts, NOW)


@pytest.mark.parametrize(
    ("since", "cause"),
    [
        *((text, "is not a date") for text in ("yesterday", "2026-02-30", "30", "", "999999999999d")),
        ("2027-01-01", "not before the end"),
        ("2001-01-01", "over 1000 days"),
    ],
)
def test_a_bad_span_is_refused(since, cause):
    with pytest.raises(InvalidInputError, match=cause):
        boundaries(parse_moment(since, NOW), NOW, Period.DAY)


def test_csv_holds_no_formula(capsys):
    _print_csv([UsageRow("a", "b", '=1+1,"x"', 0.00001, 0.0, 1)], ["user"])
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (row["user"], row["gpu_hours"]) == ('\'=1+1,"x"', "0.000010")


def test_usage_counts_the_time_for_which_a_job_held_its_devices(cluster):
    user, _ = cluster.new_user()
    name, began = user.whoami().name, time.time()
    succeeded(cluster.submit("sleep 1", user, workers=2, resize="restart"))
    most_seconds = 2 * (time.time() - began)
    span = ["--user", name, "--until", "2999-01-01"]

    (row,) = cluster.json("usage", *span)
    (as_csv,) = csv.DictReader(cluster.cli("usage", *span, "--csv").stdout.splitlines())

    assert (row["user"], row["jobs"]) == (name, 1)
    assert 2 <= row["gpu_hours"] * 3600 <= most_seconds
    assert float(as_csv["gpu_hours"]) == row["gpu_hours"]
    assert f"{name} " in cluster.cli("usage", "--by", "month").stdout
    assert "no user" in cluster.cli("usage", "--user", "nobody", code=2).stderr
