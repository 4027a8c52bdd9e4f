"""A live job on fast and slow cards."""

from dataclasses import replace

import pytest

from elastrain_gpu_expander.model.throughput import Shape, Speeds
from elastrain_gpu_expander.policy import decide
from elastrain_gpu_expander.simulation.replay import replay
from elastrain_gpu_expander.simulation.rules import LIVE
from elastrain_gpu_expander.simulation.trace import Profile, TraceJob, uniform_nodes
from tests.services.gpu_expander.builders import NOON, cluster, devices_of, job, node


def machine(*kinds):
    made = node(gpus=len(kinds))
    return replace(
        made, devices=tuple(replace(d, type=kind) for d, kind in zip(made.devices, kinds, strict=True))
    )


def trains(parts=12, holds=("n/0",), mixed=None, **fields):
    alone = {Shape(kind, 1, 1): seconds for kind, seconds in {"fast": 1, "half": 2, "snail": 30}.items()}
    speeds = Speeds(alone | ({Shape("fast+half", 2, 1): mixed} if mixed else {}))
    return job("a", "ann", 1, parts, holds=holds, speeds=speeds, steps_left=1e5, **{"exact": False} | fields)


@pytest.mark.parametrize(
    ("kinds", "parts", "devices"),
    [
        (("fast", "half"), 12, ["n/0", "n/1"]),
        (("fast", "half"), 2, ["n/0"]),
        (("fast", "snail"), 12, ["n/0"]),
        (("fast", "snail", "half"), 12, ["n/0", "n/2"]),
    ],
)
def test_it_takes_a_slow_card_only_if_that_makes_it_faster(kinds, parts, devices):
    assert devices_of(cluster(machine(*kinds), trains(parts)))["a"] == devices


def test_a_slow_card_that_turns_out_not_to_help_is_given_back_for_good():
    snapshot = cluster(machine("fast", "half"), trains(holds=["n/0", "n/1"], mixed=1.3))
    assert decide(snapshot, NOON)["a"].stop == [snapshot.jobs[0].workers[1].id]
    assert devices_of(snapshot)["a"] == ["n/0"]


def test_an_exact_job_adds_only_types_that_it_may_try_and_its_chief_stays_on_its_own():
    exact = {"exact": True, "device_type": "half", "holds": ["n/1"]}
    assert devices_of(cluster(machine("fast", "half"), trains(**exact)))["a"] == ["n/1"]
    snapshot = cluster(machine("fast", "half"), trains(**exact, other_types=("fast",)))
    change = decide(snapshot, NOON)["a"]
    assert not change.stop and [place.devices[0].id for place in change.start] == ["n/0"]


def test_a_newcomer_gets_the_borrowed_card_and_not_the_chiefs():
    holder = trains(holds=["n/1", "n/0"], exact=True, device_type="half", other_types=("fast",))
    snapshot = cluster(machine("fast", "half"), holder, job("b", "bob"))
    assert decide(snapshot, NOON)["a"].stop == [holder.workers[1].id]


def test_in_the_simulator_a_half_speed_card_adds_half():
    times = {Shape(kind, n, n): step / n for kind, step in [("fast", 1), ("half", 2)] for n in (1, 2)}

    def seconds_on(*kinds):
        nodes = [uniform_nodes(1, 1, kind)[0] for kind in kinds]
        return replay([TraceJob("a", 0, 1, Profile(1e4, times))], nodes, decide, LIVE, rigid=False)[
            0
        ].end_seconds

    assert seconds_on("fast") / seconds_on("fast", "half") == pytest.approx(1.5, rel=0.02)
