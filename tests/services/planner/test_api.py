import pytest

from elastrain.base.errors import InvalidInputError
from elastrain.v1 import planner_pb2
from elastrain_planner.api import plan_leases

T4 = {"instance_type": "t4-1", "gpu_type": "T4", "gpus": 1, "usd_per_hour": 1, "region": "east", "cloud": "c"}


def task(name: str, seconds: int = 600, **fields) -> dict:
    return {"name": name, "runtimes": {"t4": {"seconds": seconds}}, **fields}


def request(**fields) -> planner_pb2.PlanLeasesRequest:
    usual = {"tasks": [task("a"), task("b")], "vm_types": [T4], "algorithm": "PLAN_ALGORITHM_PER_TASK"}
    return planner_pb2.PlanLeasesRequest(**usual | fields)


def test_one_vm_a_task_waits_for_its_quota_and_says_that_it_is_late():
    response = plan_leases(request(quotas=[{"max_vms": 1}], deadline={"seconds": 1400}))
    assert [(each.start.seconds, each.end.seconds) for each in response.plan.leases] == [
        (0, 780),
        (780, 1560),
    ]
    assert [(each.name, each.lease) for each in response.plan.tasks] == [("a", "lease-1"), ("b", "lease-2")]
    assert response.plan.leases[0].vm_type == planner_pb2.VmType(**T4)
    assert response.shortfall.startswith("No plan was found that ends by the deadline of 23m20s.")


@pytest.mark.slow
def test_by_default_tasks_are_packed():
    response = plan_leases(request(algorithm=0, billing="BILLING_HOURLY", include_front=True, iterations=1))
    assert (response.plan.cost_usd, response.per_task_cost_usd, response.shortfall) == (1, 2, "")
    assert [(plan.makespan.seconds, plan.cost_usd) for plan in response.front] == [(780, 2), (1380, 1)]


def test_spot_needs_a_stated_risk():
    offers = [T4, T4 | {"spot": True, "usd_per_hour": 0.3}]
    assert not plan_leases(request(vm_types=offers)).plan.leases[0].vm_type.spot
    risk = {"checkpoint_interval": {"seconds": 60}}
    assert plan_leases(request(vm_types=offers, spot_risk=risk)).plan.leases[0].vm_type.spot


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tasks": []}, "There are no tasks"),
        ({"tasks": [task(f"t{index}") for index in range(5001)]}, "5001 tasks, and the limit is 5000"),
        ({"tasks": [task("a"), task("a")]}, 'task "a" is named twice'),
        ({"tasks": [task(" ")]}, "has no name"),
        ({"tasks": [{"name": "a"}]}, 'task "a" has no runtime'),
        ({"tasks": [task("a", -5)]}, 'task "a" runs -5s on t4'),
        ({"tasks": [task("a", gpus=-1)]}, "asks for -1 GPUs"),
        ({"tasks": [task("a", gpus=2)]}, "needs 2 GPUs on one VM, and the largest with t4 has 1 GPU"),
        (
            {"tasks": [task("train"), task("b", after=["trian"])]},
            '"trian", which is no task. Did you mean train',
        ),
        ({"tasks": [task("a", after=["a"])]}, "in a cycle: a after a"),
        (
            {"tasks": [task("a", after=["b"]), task("b", after=["c"]), task("c", after=["a"])]},
            "in a cycle: a after b after c after a",
        ),
        ({"vm_types": []}, "runs on t4, and there is no price for such a GPU"),
        ({"vm_types": [T4 | {"spot": True}]}, "Allow T4 as spot in east"),
        ({"vm_types": [T4 | {"usd_per_hour": float("nan")}]}, "costs nan dollars an hour"),
        ({"vm_types": [T4 | {"gpus": 0}]}, "has 0 GPUs"),
        ({"regions": ["eest"]}, 'region "eest". Did you mean east'),
        ({"quotas": [{"gpu_type": "T5", "max_gpus": 1}]}, r'quotas\[0\]: no price is for gpu_type "T5"'),
        ({"quotas": [{"gpu_type": "T4"}]}, "has no limit"),
        ({"quotas": [{"max_vms": -1}]}, "the limit is -1"),
        ({"deadline": {"seconds": 0}}, "The deadline is 0s"),
        ({"budget_usd": float("inf")}, "The budget is inf"),
        ({"time_limit": {"seconds": 601}}, "at most 10m"),
        ({"iterations": -1}, "must be 1 or more"),
        ({"algorithm": 99}, "no known algorithm"),
        ({"billing": 99}, "no known way of billing"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(fields, message):
    with pytest.raises(InvalidInputError, match=message):
        plan_leases(request(**fields))
