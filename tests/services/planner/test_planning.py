import itertools
import math
from dataclasses import replace

import pytest

from elastrain_planner.checker import find_faults
from elastrain_planner.model import (
    Algorithm,
    Answer,
    Billing,
    Options,
    Order,
    Quota,
    SpotRisk,
    VmType,
    own_machine,
)
from elastrain_planner.planning import Watcher, make_plan
from tests.services.planner.builders import (
    HOUR,
    T4,
    V100,
    V100_X4,
    order,
    random_order,
    task,
    with_own_machines,
)

pytestmark = pytest.mark.slow


def solve(order: Order, **options) -> Answer:
    return make_plan(order, Options(**{"iterations": 3, **options}))


def leased(answer: Answer) -> list[str]:
    return [lease.vm_type.instance_type for lease in answer.plan.leases]


def test_short_tasks_share_a_paid_hour():
    answer = solve(order(*(task(name, T4=0.25) for name in "abcd"), billing=Billing.HOURLY, deadline=HOUR))
    assert (answer.plan.cost, answer.per_task_cost) == (1, 4)
    assert answer.lower_bound == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize(("deadline", "vm", "cost"), [(2 * HOUR, "t4-1", 2), (2 * HOUR - 1, "v100-1", 3)])
def test_the_deadline_decides_between_a_cheap_and_a_fast_gpu(deadline, vm, cost):
    answer = solve(order(task("a", T4=2, V100=1), deadline=deadline))
    assert (leased(answer), answer.plan.cost) == ([vm], pytest.approx(cost))


def test_boot_is_paid_for_and_a_minute_is_the_least():
    assert solve(order(task("a", T4=1), boot_time=1800)).plan.cost == pytest.approx(1.5)
    assert solve(order(task("a", T4=1 / HOUR))).plan.cost == pytest.approx(1 / 60)


@pytest.mark.parametrize("widths", [(2, 1, 1), (3, 1), (2, 2)])
def test_tasks_run_side_by_side_on_one_large_vm(widths):
    tasks = [task(f"t{index}", gpus, V100=1) for index, gpus in enumerate(widths)]
    answer = solve(order(*tasks, vm_types=[V100, V100_X4], deadline=HOUR))
    assert leased(answer) == ["v100-4"]
    assert sorted(gpu for run in answer.plan.runs for gpu in run.gpu_indexes) == [0, 1, 2, 3]


def test_a_vm_is_launched_just_in_time_for_a_task_that_waits():
    answer = solve(order(task("train", after="prepare", V100=1), task("prepare", T4=2), boot_time=100))
    assert [(lease.start, lease.end) for lease in answer.plan.leases] == [(0, 7300), (7200, 10900)]


def test_a_quota_pushes_work_onto_a_dearer_type():
    tasks = [task(name, T4=1, V100=1) for name in "abc"]
    answer = solve(order(*tasks, deadline=HOUR, quotas=(Quota(2, gpu_type="t4"),)))
    assert sorted(leased(answer)) == ["t4-1", "t4-1", "v100-1"]


def test_a_released_vm_frees_its_quota_for_another_type():
    tasks = [task("wide", 4, V100=1), task("long-1", V100=1.5), task("long-2", V100=1.5)]
    terms = {"quotas": (Quota(4, counts_gpus=True),), "boot_time": 360}
    answer = solve(order(*tasks, vm_types=[V100, V100_X4], **terms))
    assert answer.plan.cost == pytest.approx(1.1 * 10 + 3.1 * 3)


def test_the_cheapest_allowed_region_is_used():
    offers = [T4, replace(T4, region="west", usd_per_hour=0.5)]
    anywhere = order(task("a", T4=1), vm_types=offers)
    assert solve(anywhere).plan.leases[0].vm_type.region == "west"
    assert solve(replace(anywhere, regions=("EAST",))).plan.leases[0].vm_type.region == "east"


@pytest.mark.parametrize(
    ("risk", "spot"),
    [(None, False), (SpotRisk(12 * HOUR, 600), True), (SpotRisk(2 * HOUR, 10 * HOUR), False)],
    ids=["not allowed", "rare losses", "no checkpoints"],
)
def test_spot_is_used_only_where_it_is_allowed_and_its_losses_are_worth_it(risk, spot):
    offers = [T4, replace(T4, usd_per_hour=0.5, spot=True)]
    plan = solve(order(task("a", T4=4), vm_types=offers, spot_risk=risk)).plan
    assert plan.leases[0].vm_type.spot == spot
    assert (plan.makespan > 4 * HOUR) == spot


TWO_IN_A_ROW = (task("a", T4=2, V100=1), task("b", after="a", T4=2, V100=1))


@pytest.mark.parametrize(("budget", "hours"), [(4, 4), (5.5, 3), (6, 2), (100, 2)])
def test_a_budget_buys_the_fastest_plan(budget, hours):
    answer = solve(order(*TWO_IN_A_ROW, budget=budget))
    assert (answer.plan.makespan, answer.shortfall) == (hours * HOUR, "")
    assert answer.makespan_lower_bound <= hours * HOUR


def test_the_front_holds_every_trade_of_time_for_money():
    front = solve(order(*TWO_IN_A_ROW), front=True).front
    assert [(plan.makespan / HOUR, round(plan.cost, 6)) for plan in front] == [(2, 6), (3, 5), (4, 4)]


def test_an_impossible_deadline_gets_the_fastest_plan():
    answer = solve(order(*TWO_IN_A_ROW, task("aside", T4=1, V100=0.5), deadline=HOUR))
    assert (answer.plan.makespan, answer.plan.cost) == (2 * HOUR, pytest.approx(7))
    assert answer.shortfall == "No plan can end by the deadline of 1h. This one, the fastest found, takes 2h."


def test_a_deadline_that_a_quota_rules_out_gets_the_nearest():
    tasks = [task(f"t{index}", T4=hours) for index, hours in enumerate([3, 3, 2, 2, 2])]
    answer = solve(order(*tasks, deadline=4 * HOUR, quotas=(Quota(2),)))
    assert answer.plan.makespan == 6 * HOUR
    assert "No plan can end by the deadline of 4h" in answer.shortfall


def test_an_impossible_budget_gets_the_cheapest_plan():
    answer = solve(order(*TWO_IN_A_ROW, budget=1))
    assert (
        answer.shortfall
        == "No plan is within the budget of $1.00. This one, the cheapest found, costs $4.00."
    )


def test_where_limits_conflict_the_budget_is_kept():
    answer = solve(order(*TWO_IN_A_ROW, budget=5, deadline=2 * HOUR))
    assert (answer.plan.makespan, answer.plan.cost) == (3 * HOUR, pytest.approx(5))
    assert answer.shortfall.endswith("Meeting the deadline would cost $6.00.")


@pytest.mark.parametrize("seed", range(42))
def test_any_order_gets_a_sound_plan_and_bound_from_any_algorithm(seed):
    some_order = random_order(seed, most_tasks=8)
    answer = solve(some_order, algorithm=list(Algorithm)[seed % len(Algorithm)], iterations=1)
    plan = answer.plan
    assert find_faults(some_order, plan) == []
    assert 0 < answer.lower_bound <= plan.cost
    assert answer.makespan_lower_bound <= plan.makespan
    within = plan.makespan <= (some_order.deadline or math.inf) and plan.cost <= (
        some_order.budget or math.inf
    )
    assert within == (not answer.shortfall)


@pytest.mark.parametrize("seed", range(21))
def test_so_does_one_with_own_machines_and_free_vms(seed):
    some_order = with_own_machines(random_order(seed, most_tasks=8), seed)
    answer = solve(some_order, algorithm=list(Algorithm)[seed % len(Algorithm)], iterations=1)
    assert find_faults(some_order, answer.plan) == []
    assert 0 <= answer.lower_bound <= answer.plan.cost
    assert answer.makespan_lower_bound <= answer.plan.makespan


def test_only_what_the_own_machines_cannot_do_in_time_is_rented():
    own = (own_machine("lab", "T4", [0, 2 * HOUR]),)
    tasks = [task(name, T4=1) for name in "abcdef"]
    answer = solve(order(*tasks, own=own, deadline=3 * HOUR, quotas=(Quota(1),)))
    assert (answer.plan.cost, len(answer.plan.rented)) == (pytest.approx(2), 1)
    assert answer.lower_bound == pytest.approx(2, rel=1e-4)
    front = solve(order(*tasks, own=own), front=True).front
    assert [(plan.makespan / HOUR, round(plan.cost, 6)) for plan in front] == [(1, 5), (2, 4), (3, 2), (4, 0)]


@pytest.mark.parametrize("algorithm", [Algorithm.AUTO, Algorithm.GREEDY, Algorithm.PER_TASK])
@pytest.mark.parametrize(("output_gb", "clouds", "cost"), [(100, "xxx", 7), (10, "xyy", 5.9)])
def test_linked_tasks_stay_together_unless_the_saving_pays_for_their_data(algorithm, output_gb, clouds, cost):
    prices = [(T4, "x", 1), (V100, "x", 3), (T4, "y", 4), (V100, "y", 2)]
    offers = [replace(vm, cloud=cloud, usd_per_hour=usd) for vm, cloud, usd in prices]
    first = replace(task("a", T4=1), output_gb=output_gb)
    tasks = first, task("b", after="a", V100=1), task("c", after="a", V100=1)
    plan = solve(order(*tasks, vm_types=offers), algorithm=algorithm).plan
    cloud_of = {lease.id: lease.vm_type.cloud for lease in plan.leases}
    if algorithm is Algorithm.AUTO or output_gb == 100:  # the others charge each reader for the transfer
        assert ("".join(cloud_of[run.lease] for run in plan.runs), plan.cost) == (clouds, pytest.approx(cost))
    assert plan.cost <= 7 + 1e-9


def cheapest_by_brute_force(order: Order) -> float:
    """For tasks of one GPU with no `after` and no quotas."""

    def one_lease(tasks, vm: VmType) -> float:
        times = [each.runtimes.get(vm.gpu_type, math.inf) for each in tasks]
        seconds = order.boot_time + min(
            max(sum(time for time, on in zip(times, gpus, strict=True) if on == gpu) for gpu in set(gpus))
            for gpus in itertools.product(range(vm.gpus), repeat=len(tasks))
        )
        if seconds > order.deadline:
            return math.inf
        hours = math.ceil(seconds / HOUR) if order.billing is Billing.HOURLY else max(60, seconds) / HOUR
        return hours * vm.usd_per_hour

    def best(tasks) -> float:
        first, *rest = tasks
        return min(
            min(one_lease([first, *others], vm) for vm in order.allowed_vm_types())
            + (best([each for each in rest if each not in others]) if count < len(rest) else 0)
            for count in range(len(tasks))
            for others in itertools.combinations(rest, count)
        )

    return best(order.tasks)


@pytest.mark.parametrize("seed", range(12))
def test_small_orders_are_solved_exactly_and_the_bound_is_true(seed):
    drawn = random_order(seed)
    tasks = tuple(replace(each, gpus=1, after=()) for each in drawn.tasks[:5])
    deadline = drawn.boot_time + int(1.3 * max(min(each.runtimes.values()) for each in tasks))
    small = replace(drawn, tasks=tasks, deadline=deadline, budget=None, quotas=(), spot_risk=None)
    optimum, answer = cheapest_by_brute_force(small), solve(small)
    assert answer.plan.cost == pytest.approx(optimum)
    assert 0.7 * optimum <= answer.lower_bound <= optimum


def awkward_packing() -> Order:
    tasks = [task(f"t{i}", T4=0.2 + i * 0.377 % 1.9, V100=0.1 + i * 0.211 % 0.6) for i in range(25)]
    return order(*tasks, vm_types=[T4, V100, V100_X4], deadline=2 * HOUR, boot_time=120)


@pytest.mark.parametrize("name", ["auto", "gaacoa", "genetic", "ant-colony", "annealing"])
def test_each_search_improves_on_greedy(name):
    greedy = solve(awkward_packing(), algorithm=Algorithm.GREEDY)
    assert (
        solve(awkward_packing(), algorithm=Algorithm(name)).plan.cost
        < greedy.plan.cost
        <= greedy.per_task_cost
    )


def test_a_seed_and_an_iteration_count_repeat_a_plan():
    first, again, other = (solve(awkward_packing(), seed=seed, iterations=6) for seed in (1, 1, 2))
    assert first == again
    assert first.plan != other.plan


def test_the_time_limit_ends_a_search_that_reports_its_progress():
    ticks, reports = itertools.count(), []

    class Listener(Watcher):
        def searching(self, share_of_time, least_cost):
            reports.append((share_of_time, least_cost))

    answer = make_plan(awkward_packing(), Options(Algorithm.GAACOA, 10), Listener(), lambda: next(ticks) / 20)
    shares, costs = zip(*reports, strict=True)
    assert 0.9 < shares[-1] < 1.05
    assert list(costs) == sorted(costs, reverse=True)
    assert costs[-1] == pytest.approx(answer.plan.cost)


def test_no_time_at_all_still_gives_a_plan():
    answer = make_plan(awkward_packing(), Options(time_limit=1e-6, front=True))
    assert 0 < answer.lower_bound <= answer.plan.cost <= answer.per_task_cost
    assert not answer.shortfall
