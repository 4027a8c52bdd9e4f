"""When waiting jobs are told that they will start."""

from dataclasses import replace

import pytest

from elastrain_gpu_expander import forecast
from elastrain_gpu_expander.forecast import NO_KNOWN_END, Forecast, foretell
from elastrain_gpu_expander.model.snapshot import User, Worker
from elastrain_gpu_expander.policy import decide
from elastrain_kit.forecasts import TOO_FAR_BACK
from tests.services.gpu_expander.builders import NOON, cluster, job, measured, node


def rigid(name, size=1, limit=None, user="ann", **fields):
    return job(name, user, size, resumable=False, seconds_allowed=limit, **fields)


def forecasts(*things, **users):
    snapshot = cluster(*things, **users)
    return foretell(snapshot, decide(snapshot, NOON), NOON)


def waits(*things, **users):
    return {
        name: each.start and round(each.start - NOON) for name, each in forecasts(*things, **users).items()
    }


def test_limits_add_up_along_the_queue_until_a_job_has_none():
    queue = [rigid("b", limit=50), rigid("c"), rigid("d", limit=5)]
    found = forecasts(node(gpus=1), rigid("a", limit=100, holds=["n/0"]), *queue)
    assert found == {"b": Forecast(NOON + 100), "c": Forecast(NOON + 150), "d": Forecast(None, NO_KNOWN_END)}


@pytest.mark.parametrize("speed", [{"speeds": measured({1: 0.5})}, {"step_seconds": 0.5}])
def test_a_measured_speed_ends_a_job_before_its_limit(speed):
    holder = rigid("a", limit=9000, holds=["n/0"], steps_left=400, **speed)
    assert waits(node(gpus=1), holder, rigid("b")) == {"b": 200}


def test_a_large_job_waits_for_the_last_in_its_way_and_a_short_one_slips_in():
    holders = rigid("a", limit=100, holds=["n/0"]), rigid("b", limit=900, holds=["n/1"])
    large = rigid("large", 2, limit=60, user="bob", waiting_since=NOON - 60)
    assert waits(node(gpus=2), *holders, large, rigid("long", limit=5000), rigid("short", limit=300)) == {
        "large": 900,
        "long": 960,
        "short": 100,
    }


def test_a_quota_and_the_end_of_a_turn_count_too():
    assert waits(node(), rigid("a", limit=70, holds=["n/0"]), rigid("b"), ann=User(quota=1)) == {"b": 70}
    on_turn = job("a", "ann", holds=["n/0"], waiting_since=NOON - 900, held_since=NOON - 800, claim=1)
    assert waits(node(gpus=1), on_turn, job("b", "bob")) == {"b": 1000}


def test_a_forecast_is_bounded_and_leaves_out_what_can_never_start(monkeypatch):
    monkeypatch.setattr(forecast, "_MOST_WORK", 200)
    queue = [rigid(str(n), limit=10) for n in range(30)]
    found = forecasts(node(gpus=1), rigid("a", limit=10, holds=["n/0"]), rigid("huge", 9), *queue)
    assert (
        found["0"].start == NOON + 10 and found["29"] == Forecast(None, TOO_FAR_BACK) and "huge" not in found
    )


def test_a_frozen_jobs_host_memory_comes_free_when_it_ends():
    place = Worker(0, "n", ("n/0",), frozen_bytes=5)
    frozen = replace(rigid("a", limit=100, device_seconds=9), frozen=(place,))
    holders = rigid("u", limit=50, holds=["n/0"]), rigid("endless", holds=["n/1"], memory_bytes=3)
    machine = node(memory_bytes=5, frozen_bytes=5)
    assert waits(machine, frozen, *holders, rigid("b", memory_bytes=4)) == {"a": 50, "b": 150}


def test_a_job_that_will_be_frozen_keeps_its_host_memory_until_it_ends():
    holder = rigid("a", limit=100, holds=["n/0"], memory_bytes=5, can_freeze=True)
    holder = replace(holder, workers=(replace(holder.workers[0], frozen_bytes=5),))
    urgent, other = rigid("u", limit=50, urgent=True), rigid("b", gpus=0, memory_bytes=6)
    assert waits(node(gpus=1, memory_bytes=10), holder, urgent, other) == {"u": 0, "b": 150}
