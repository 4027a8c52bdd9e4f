"""The number of data workers, against a modelled job whose steps and input take known times."""

import itertools
import math
import random

import pytest

from elastrain_runtime.data.scaling import Meter, Reading, Scaler

START_SECONDS = 8


def run(batch_seconds, *, step_seconds=0.01, seconds=600, most=16, limit=math.inf, spare=99, trainers=1):
    """The wish in each half second, and the last wait. Beyond `limit` processes, more of them add nothing."""
    noise, meter, scaler = random.Random(0), Meter(), Scaler(most, 0)
    started, wishes = [], []
    for now in (tick / 2 for tick in range(1, 2 * seconds)):
        granted = min(scaler.wish.data_workers, spare)
        started = (started + [now] * granted)[:granted]
        serving = sum(now - each > START_SECONDS for each in started)
        makers = trainers + serving
        making = batch_seconds(now) * noise.uniform(0.9, 1.1) * max(makers / limit, 1)
        period = max(step_seconds, making / makers)
        _, batches, waited, work = meter.reading
        made = 0.5 / period
        meter.reading = Reading(now, batches + made, waited + 0.5 - made * step_seconds, work + made * making)
        scaler.observe(meter, trainers, serving, granted - serving, may_change=True)
        wishes.append(scaler.wish.data_workers)
    return wishes, scaler.wait_fraction


def changes(wishes):
    return [wish for wish, _ in itertools.groupby(wishes)]


def test_a_job_whose_input_keeps_up_asks_for_none():
    assert changes(run(lambda now: 0.008)[0]) == [0]


@pytest.mark.parametrize("trainers", [1, 4])
@pytest.mark.parametrize("processes_needed", [4.5, 6, 12])
def test_a_starved_job_soon_has_enough_and_then_stays_still(processes_needed, trainers):
    wishes, wait = run(lambda now: 0.01 * processes_needed, trainers=trainers)

    assert wait < 0.05
    assert 0 <= wishes[-1] - math.ceil(processes_needed - trainers) <= 1
    assert len(changes(wishes[2 * 60 :])) == 1


def test_they_are_given_back_when_the_input_gets_lighter():
    wishes, wait = run(lambda now: 0.08 if now < 100 else 0.025 if now < 200 else 0.002)
    assert (wishes[2 * 130], wishes[2 * 230], wait) == (2, 0, 0)


@pytest.mark.parametrize(("limit", "kept"), [(1, {0}), (2, {1, 2})])
def test_those_that_do_not_help_are_given_back_and_tried_ever_more_rarely(limit, kept):
    wishes, _ = run(lambda now: 0.1, limit=limit, seconds=3600)

    assert sum(wish in kept for wish in wishes) > 0.95 * len(wishes)
    assert len(changes(wishes)) <= 15


def test_the_top_of_the_range_holds():
    assert changes(run(lambda now: 0.5, most=3)[0]) == [0, 3]


def test_a_wish_that_the_cluster_cannot_meet_stands():
    wishes, wait = run(lambda now: 0.1, spare=1)
    assert wait > 0.7
    assert len(changes(wishes)) == 2
