from dataclasses import replace

import pytest

from elastrain_planner.checker import find_faults
from elastrain_planner.model import Billing, Lease, Plan, Quota, Run, SpotRisk
from tests.services.planner.builders import T4, V100_X4, order, task

ORDER = order(
    task("a", T4=0.5),
    task("b", 2, after="a", V100=0.5),
    task("c", V100=0.25),
    vm_types=[T4, V100_X4],
    boot_time=360,
)
LEASES = (Lease("small", T4, 0, 2160, 0.6), Lease("large", V100_X4, 1800, 3960, 6))
RUNS = (
    Run("a", "small", 360, 2160, (0,)),
    Run("b", "large", 2160, 3960, (0, 1)),
    Run("c", "large", 2160, 3060, (2,)),
)
PLAN = Plan(LEASES, RUNS, 6.6, 3960)


def with_run(name: str, **changes) -> Plan:
    return replace(PLAN, runs=tuple(replace(run, **changes) if run.task == name else run for run in RUNS))


def with_small_lease(**changes) -> Plan:
    return replace(PLAN, leases=(replace(LEASES[0], **changes), LEASES[1]))


def test_a_sound_plan_has_no_faults():
    assert find_faults(ORDER, PLAN) == []


@pytest.mark.parametrize(
    ("plan", "fault"),
    [
        (replace(PLAN, runs=RUNS[:2]), "the plan does not run each task exactly once"),
        (replace(PLAN, runs=(*RUNS, RUNS[0])), "the plan does not run each task exactly once"),
        (with_run("a", lease="other"), "the leases are not exactly those that the tasks name"),
        (replace(PLAN, cost=6), "the cost is not the sum of the leases' costs"),
        (replace(PLAN, makespan=3000), "the makespan is not the end of the last task"),
        (with_small_lease(cost=0.5), "small is billed wrongly"),
        (with_small_lease(start=-1), "small starts in the past"),
        (with_small_lease(start=1), "a runs while small is not up"),
        (with_small_lease(end=2159), "a runs while small is not up"),
        (with_small_lease(vm_type=replace(T4, usd_per_hour=0.1)), "small is of a type that is not on offer"),
        (with_small_lease(vm_type=V100_X4), "a cannot run on the GPUs of small"),
        (with_run("c", end=3059), "c is given too little time"),
        (with_run("b", gpu_indexes=(0, 0)), "b is not given its number of GPUs"),
        (with_run("c", gpu_indexes=(4,)), "c is not given its number of GPUs"),
        (with_run("c", gpu_indexes=(1,)), "b and c hold the same GPU at once"),
        (with_run("b", start=2159), "b starts before a ends"),
    ],
)
def test_each_fault_in_a_plan_is_found(plan, fault):
    assert fault in find_faults(ORDER, plan)


@pytest.mark.parametrize(
    ("terms", "fault"),
    [
        ({"quotas": (Quota(1),)}, "quota 1 is passed"),
        ({"quotas": (Quota(2), Quota(3, counts_gpus=True, gpu_type="v100"))}, "quota 2 is passed"),
        ({"billing": Billing.HOURLY}, "small is billed wrongly"),
        ({"regions": ("west",)}, "small is of a type that is not on offer"),
    ],
)
def test_a_plan_is_held_to_the_terms(terms, fault):
    assert fault in find_faults(replace(ORDER, **terms), PLAN)


def test_a_spot_vm_must_leave_time_for_interruptions():
    spot = replace(T4, spot=True)
    risky = replace(ORDER, vm_types=(spot, V100_X4), spot_risk=SpotRisk())
    assert find_faults(risky, with_small_lease(vm_type=spot)) == ["a is given too little time"]
