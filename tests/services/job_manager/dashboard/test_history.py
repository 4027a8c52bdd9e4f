"""Curves, the timeline, usage and searches, on a database with a clock of the test's own."""

import asyncio
import dataclasses
import itertools
import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastrain.base import job_spec
from elastrain.v1 import history_service_pb2 as pb
from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.job_pb2 import Job, JobSpec
from elastrain_job_manager.api import history as api
from elastrain_job_manager.api import summaries
from elastrain_job_manager.auth.access import Caller, Kind
from elastrain_job_manager.domain.records import (
    DATA_RANK,
    JobRecord,
    NodeRecord,
    State,
    UserRecord,
    WorkerRecord,
)
from elastrain_job_manager.domain.size_limit import size_limit
from elastrain_job_manager.store import history
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.engines import open_engine
from elastrain_job_manager.store.transaction import Transaction

HOUR = 3600


class Store:
    def __init__(self, path):
        self.path = path
        self.connection = open_engine(path).connect()
        self.tx = Transaction(self.connection, 0.0, "")
        self.tx.save_node(NodeRecord("n", "", "", 8, [], True))
        for name in ("ann", "bob"):
            self.tx.save_user(UserRecord(name, False, None, 1.0, name))

    def add(self, user, *workers, name="job", **fields):
        job = JobRecord(user, JobSpec(display_name=name), 0.0, **fields)
        self.tx.add_job(job)
        with self.tx.changing(job):
            job.workers.extend(workers)
        return job

    def report(self, job, at, step, **metrics):
        self.tx.now = at
        with self.tx.changing(job):
            job.step, job.metrics = step, {name: repr(value) for name, value in metrics.items()}
        history.record_point(self.tx, job)

    def ask(self, method, **fields):
        async def run():
            database = Database(self.path)
            request = getattr(pb, f"{method}Request")(**fields)
            try:
                return await getattr(api.HistoryApi(database, None), method)(
                    request, Caller(Kind.USER, "ann")
                )
            finally:
                await database.close()

        self.connection.commit()
        return asyncio.run(run())


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "db")
    yield store
    store.connection.close()


def worker(start, end=None, devices=("n/gpu0",), rank=0, share=1.0):
    state = "running" if end is None else "ended"
    return WorkerRecord("n", list(devices), 0, rank, state, start, ended_at=end, share=share)


def at(seconds):
    return {"seconds": int(seconds)}


def test_a_long_job_keeps_few_points_spread_over_its_whole_life(store, monkeypatch):
    monkeypatch.setattr(history, "MAX_POINTS", 20)
    job = store.add("ann", worker(0))
    for step in range(1, 602):
        store.report(job, step / 2, step, loss=1 / step)

    curves = store.ask("GetCurves", name="jobs/1")

    steps, values = curves.metrics["loss"].steps, curves.metrics["loss"].values
    assert (steps[0], steps[-1]) == (1, 601)
    assert 10 <= len(steps) <= 21
    assert max(later - earlier for earlier, later in itertools.pairwise(steps)) < 601 / 9
    assert list(values) == [1 / step for step in steps]
    assert set(curves.step_seconds.values) == {0.5}


def test_a_job_that_goes_back_to_a_checkpoint_keeps_its_curve_and_its_speed(store):
    job = store.add("ann", worker(0))
    for second, step in [(1, 10), (2, 20), (3, 30)]:
        store.report(job, second, step, loss=step)
    job.workers[0].id += 1
    for second, step in [(100, 0), (101, 20), (102, 40), (104, 50)]:
        store.report(job, second, step, loss=step if step < 50 else math.nan)

    curves = store.ask("GetCurves", name="jobs/1")

    assert str(curves.metrics["loss"].values) == "[10.0, 20.0, 30.0, 40.0, nan]"
    assert dict(zip(curves.step_seconds.steps, curves.step_seconds.values, strict=True)) == {
        20: 0.1,
        30: 0.1,
        50: 0.2,
    }


def test_a_new_run_draws_curves_of_its_own(store):
    job = store.add("ann", worker(0))
    for second, step in [(1, 10), (2, 20), (3, 30)]:
        store.report(job, second, step, loss=1.0)
    with store.tx.changing(job):
        job.run, job.step, job.metrics = 2, 0, {}
        job.workers[:] = [dataclasses.replace(worker(4), run=2)]
    assert not store.ask("GetCurves", name="jobs/1").metrics

    for second, step in [(5, 10), (6, 20)]:
        store.report(job, second, step, loss=2.0)

    assert list(store.ask("GetCurves", name="jobs/1").metrics["loss"].values) == [2.0, 2.0]


def test_of_too_many_metrics_the_losses_are_kept(store):
    job = store.add("ann", worker(0))
    store.report(job, 1, 1, **{f"a{index}": 0.0 for index in range(90)}, loss=1.0, val_loss=2.0)

    kept = store.ask("GetCurves", name="jobs/1").metrics

    assert len(kept) == history.MAX_CURVES
    assert {"loss", "val_loss"} <= set(kept)


def test_usage_is_cut_at_the_periods_and_counts_shares_cards_and_data_workers(store):
    store.add("ann", worker(0, 5 * HOUR, devices=["n/gpu0", "n/gpu1"]))
    store.add("ann", worker(HOUR, 2 * HOUR, share=0.25))
    store.add("bob", worker(3 * HOUR), worker(3 * HOUR, 3.5 * HOUR, devices=[], rank=DATA_RANK))

    usage = store.ask("GetUsage", boundaries=[at(HOUR), at(2 * HOUR), at(4 * HOUR)])

    assert [
        (row.period, row.user, row.device_seconds / HOUR, row.data_worker_seconds / HOUR, row.job_count)
        for row in usage.rows
    ] == [(0, "ann", 2.25, 0, 2), (1, "ann", 4, 0, 1), (1, "bob", 1, 0.5, 1)]


def test_a_running_job_is_not_charged_for_the_future(store):
    began = int(time.time()) - HOUR
    store.add("ann", worker(began))

    (row,) = store.ask("GetUsage", boundaries=[at(began + hours * HOUR) for hours in (0, 5, 9)]).rows

    assert HOUR <= row.device_seconds <= time.time() - began
    assert not store.ask("GetUsage", boundaries=[at(began + 5 * HOUR), at(began + 9 * HOUR)]).rows


def test_the_timeline_is_cut_to_its_span_and_joins_what_is_too_short_to_draw(store, monkeypatch):
    store.add("ann", worker(0, 500), name="before")
    store.add("ann", worker(0, 2000), name="long")
    store.add("ann", worker(2000, 2001), name="blink")
    store.add("bob", worker(2001, 2004), name="wink")
    store.add("bob", worker(3000, devices=["n/gpu0", "n/gpu1"]), name="open")

    def holds():
        timeline = store.ask("GetTimeline", start_time=at(1000), end_time=at(3400))
        return timeline.truncated, [
            (
                hold.device_id,
                hold.display_name,
                hold.job_count,
                hold.start_time.seconds,
                hold.end_time.seconds,
            )
            for hold in timeline.holds
        ]

    still_open = [("n/gpu0", "open", 1, 3000, 3400), ("n/gpu1", "open", 1, 3000, 3400)]
    assert holds() == (
        False,
        [("n/gpu0", "long", 1, 1000, 2000), ("n/gpu0", "wink", 2, 2000, 2004), *still_open],
    )
    monkeypatch.setattr(api, "MAX_TIMELINE_WORKERS", 2)
    assert holds() == (True, [("n/gpu0", "wink", 1, 2001, 2004), *still_open])


@given(st.lists(st.tuples(st.floats(0, 999), st.floats(0, 50), st.sampled_from("ab")), max_size=40))
def test_every_stay_lies_in_a_bar_of_its_device(spans):
    stays = [
        history.Stay(job_id, "ann", [device], 1.0, 0, start, start + length)
        for job_id, (start, length, device) in enumerate(spans)
    ]
    bars = summaries.bars(stays, 0, 1049)
    for stay in stays:
        (bar,) = (bar for bar in bars if stay.job_id in bar.job_ids)
        assert [bar.device_id] == stay.device_ids
        assert bar.start <= stay.start <= stay.end <= bar.end


def test_what_a_quota_cuts_off_a_share_goes_to_the_others():
    users = [UserRecord(name, False, quota, weight, "") for name, quota, weight in
             [("a", None, 1), ("b", 1, 4), ("c", 50, 2)]]  # fmt: skip
    assert summaries.shares(users, 10) == {"a": 3, "b": 1, "c": 6}


def test_the_queue_is_in_order_of_place_and_ends_with_jobs_that_have_none(store):
    for place in (0, 2, 1):
        store.add("bob", queue_place=place)
    store.add("ann", worker(0, share=0.5), state=State.RUNNING)

    overview = store.ask("GetOverview")

    assert [job.id for job in overview.queue] == ["3", "2", "1"]
    assert [(u.user, u.held_devices, u.running_jobs, u.queued_jobs) for u in overview.users] == [
        ("ann", 0.5, 1, 0),
        ("bob", 0, 0, 3),
    ]


def test_a_search_narrows_and_pages(store):
    for number in range(1, 8):
        state = State.FAILED if number == 3 else State.SUCCEEDED
        name = "Größe 100%" if number % 2 else "other"
        store.add("bob" if number == 5 else "ann", name=name, state=state, sweep_id="9" * (number > 5))

    def found(**fields):
        page = store.ask("SearchJobs", **fields)
        return "".join(job.id for job in page.jobs), page.next_page_token

    assert found(query="GRÖSSE", page_size=3) == ("753", "3")
    assert found(query="GRÖSSE", page_size=3, page_token="3") == ("1", "")
    assert found(query="%", user="ann", state=Job.STATE_SUCCEEDED) == ("71", "")
    assert found(query="4") == ("4", "")
    assert found(sweep_id="9") == ("76", "")


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ("#2", "2"),
        ("2", "32"),
        ("job 2", "2"),
        ("jobs/2", "2"),
        ("#2 resnet sweep-2", "2"),
        ("#1 resnet", ""),
        ("SWEEP-2", "2"),
        ("[sweep-20]", "3"),
        ("sweep-", "32"),
        ("bob", "3"),
    ],
)
def test_a_search_finds_a_job_by_whatever_its_row_prints(store, query, ids):
    store.add("ann", name="bert")
    store.add("ann", name="ResNet", sweep_id="sweep-2")
    store.add("bob", name="gpt2", sweep_id="sweep-20")
    assert "".join(job.id for job in store.ask("SearchJobs", query=query).jobs) == ids


def test_the_oldest_wait_counts_from_the_return_to_the_queue_and_over_all_jobs(store, monkeypatch):
    monkeypatch.setattr(api, "OVERVIEW_JOBS", 1)
    assert not store.ask("GetOverview").HasField("oldest_queue_time")
    store.add("ann", queue_place=1, waiting_since=900.0)
    store.add("ann", queue_place=2, waiting_since=700.0)
    store.add("ann", state=State.PAUSED, waiting_since=5.0)

    assert store.ask("GetOverview").oldest_queue_time.seconds == 700


def test_a_ranking_shows_a_stranger_neither_metrics_nor_their_order(store):
    for user in ("ann", "bob"):
        for loss in ("2", "1"):
            store.add(user, sweep_id=user, state=State.SUCCEEDED, metrics={"loss": loss})

    own, other = (store.ask("RankSweep", name=f"sweeps/{user}") for user in ("ann", "bob"))

    assert ([job.id for job in own.jobs], own.best_job_id) == (["2", "1"], "2")
    assert ([job.id for job in other.jobs], other.best_job_id) == (["3", "4"], "")
    assert "loss" not in str(other)


@pytest.mark.parametrize(
    ("keys", "quota", "workers", "cause"),
    [
        ({}, None, 6, "room for 6"),
        ({"gpus": 2}, None, 2, "room for 2"),
        ({"gpu_types": ["A10"]}, None, 3, "room for 3"),
        ({"gpus": 0, "cpus": 2}, 1, 8, "room for 8"),
        ({}, 2, 2, "quota is 2"),
        ({"resize_mode": JobSpec.RESIZE_MODE_LIVE, "logical_workers": 4}, None, 4, "4 logical workers"),
    ],
)
def test_the_limit_of_a_size_is_the_tightest_one(keys, quota, workers, cause):
    def node(kind, online=True):
        return NodeRecord("n", "", "", 8, [Device(type=kind)] * 3 + [Device(type=kind, lost=True)], online)

    spec = job_spec.complete(JobSpec(shell_command="true", **{"resize_mode": "RESIZE_MODE_RESTART"} | keys))
    limit = size_limit(spec, quota, [node("A10"), node("A100"), node("A10", online=False)])

    assert (limit.max_workers, cause in limit.cause) == (workers, True)
