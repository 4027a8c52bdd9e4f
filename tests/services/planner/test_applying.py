import itertools
import math
from dataclasses import replace

import pytest

from elastrain.base.errors import ConflictError, InvalidInputError, PermissionDeniedError
from elastrain.base.rpc.wire import StaleEtagError
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.lease_service_pb2 import AppliedPlan, Lease
from elastrain_job_manager.api import lease_changes
from elastrain_job_manager.domain.records import JobRecord, UserRecord
from elastrain_job_manager.store import leases as store
from elastrain_planner.applying.replanning import MAX_FAILED_ROUNDS
from elastrain_planner.model import Billing, Order, Quota, Task
from tests.services.planner.builders import T4, V100
from tests.services.planner.world import PREFIX, PROVIDER, START, Vm, World, one_vm_plan

FIRST, SECOND = f"{PREFIX}1-1", f"{PREFIX}1-2"


def task(name, seconds=100, after="", retries=9):
    return Task(name, {"T4": seconds, "V100": seconds}, after=tuple(after.split()), retries=retries)


def order(*tasks, vm_types=(T4, V100), **terms):
    return Order(tasks, vm_types, boot_time=20, **terms)


@pytest.fixture
def world():
    world = World()
    yield world
    assert len(set(world.launches)) == len(world.launches)


def test_a_vm_runs_its_tasks_in_the_planned_order_and_is_released(world):
    two = order(task("a"), task("b"))
    world.apply(two, one_vm_plan(two, T4))
    plan = world.run()

    assert (plan.state, plan.revisions, world.vms_up) == (AppliedPlan.STATE_SUCCEEDED, 0, [])
    (_, node_a, start_a), (_, node_b, start_b) = world.starts
    assert (node_a, node_b) == (FIRST, FIRST)
    assert start_b >= start_a + 100
    lease = plan.leases[0]
    assert plan.planned_cost_usd == pytest.approx(220 / 3600)
    assert plan.cost_usd == pytest.approx((lease.end_time.seconds - lease.launch_time.seconds) / 3600)
    assert store.is_leased(world.tx, FIRST) and not store.is_leased(world.tx, SECOND)


def test_a_later_vm_waits_for_its_time_but_not_once_all_before_it_has_ended(world):
    world.runtimes["a"] = 100
    world.apply(order(task("a", 1000), task("b", after="a")))
    world.run()
    assert world.vms[FIRST].ended_at <= world.vms[SECOND].launched_at < START + 200


def test_a_crash_at_any_point_leaks_no_vm_and_launches_none_twice():
    for moment in itertools.count(1):
        world = World()
        world.moments_to_crash, world.sold_out = moment, {"t4-1"}
        world.apply(order(task("a", 30)))
        plan = world.run()

        assert (plan.state, world.vms_up) == (AppliedPlan.STATE_SUCCEEDED, []), moment
        assert len(set(world.launches)) == len(world.launches)
        assert [vm.ended_at < vm.timer for vm in world.vms.values()] == [True]
        if world.moments_to_crash > 0:
            break
    assert moment > 15


def test_of_two_planners_that_read_the_same_plan_one_launches(world):
    world.apply(order(task("a")))
    world.planners.append(world.new_planner())
    world.run(until=lambda: world.now > START)
    polled = world.PollAppliedPlans(None)
    world.PollAppliedPlans = lambda request: polled
    world.run(until=lambda: world.launches)
    assert world.launches == [FIRST]


def test_a_sold_out_vm_type_is_replaced_and_costs_nothing(world):
    world.sold_out = {"t4-1"}
    world.apply(order(task("a")))
    plan = world.run()

    assert [(lease.vm_type.instance_type, lease.cost_usd > 0) for lease in plan.leases] == [
        ("t4-1", False),
        ("v100-1", True),
    ]
    assert (plan.state, plan.revisions) == (AppliedPlan.STATE_SUCCEEDED, 1)
    assert "could not be launched: launch is refused" in world.events


def test_a_vm_that_never_joins_is_released_paid_for_and_replaced(world):
    world.never_join = {"t4-1"}
    world.apply(order(task("a")))
    plan = world.run()
    assert (plan.state, world.vms_up) == (AppliedPlan.STATE_SUCCEEDED, [])
    assert (plan.leases[0].reason, plan.leases[0].cost_usd > 0) == ("It did not join within 2m.", True)


def test_launches_that_keep_failing_end_the_plan(world):
    world.broken_commands = {"launch"}
    world.apply(order(task("a")))
    plan = world.run()
    assert (plan.state, plan.cost_usd, len(world.launches)) == (
        AppliedPlan.STATE_FAILED,
        0,
        MAX_FAILED_ROUNDS,
    )
    assert "launch is refused" in plan.reason
    assert world.job_states() == {"a": "cancelled"}


@pytest.mark.parametrize("retries", [0, 1])
def test_the_task_of_a_vm_that_was_taken_back_runs_on_another_within_its_retries(world, retries):
    world.apply(order(task("a", retries=retries)))
    world.run(until=lambda: world.starts)
    world.end_vm(FIRST)
    assert world.run().state == (AppliedPlan.STATE_SUCCEEDED if retries else AppliedPlan.STATE_FAILED)
    assert [node for _, node, _ in world.starts] == [FIRST, SECOND][: 1 + retries]


@pytest.mark.parametrize(("deadline", "node"), [(360, SECOND), (3600, FIRST)])
def test_an_overrun_moves_the_next_task_only_if_the_deadline_needs_it(world, deadline, node):
    world.runtimes["a"] = 400
    two = order(task("a"), task("b", 200), deadline=deadline)
    world.apply(two, one_vm_plan(two, T4))
    assert world.run().state == AppliedPlan.STATE_SUCCEEDED
    assert [start[:2] for start in world.starts] == [("a", FIRST), ("b", node)]
    assert 'Task "a" runs past its planned end' in world.events


def test_after_an_overrun_the_vm_that_follows_is_not_paid_to_wait(world):
    world.runtimes["a"] = 800
    world.apply(order(task("a", 200), task("b", after="a")))
    plan = world.run()

    assert plan.state == AppliedPlan.STATE_SUCCEEDED
    assert plan.revisions > 0
    a_ended = START + world.starts[0][2] + 800
    waits = [min(vm.ended_at, a_ended) - vm.launched_at for vm in list(world.vms.values())[1:]]
    assert sum(wait for wait in waits if wait > 0) < 150


@pytest.mark.parametrize("planner_lives", [True, False])
@pytest.mark.parametrize(("billing", "budget"), [(Billing.PER_SECOND, 0.2), (Billing.HOURLY, 2.5)])
def test_the_budget_holds_against_tasks_that_never_end(world, billing, budget, planner_lives):
    world.runtimes = {"a": math.inf, "b": math.inf}
    world.apply(order(task("a"), task("b"), vm_types=(T4,), budget=budget, billing=billing))
    world.run(until=lambda: len(world.starts) == 2)
    if not planner_lives:
        world.planners = []
        world.run(until=lambda: not world.vms_up)
        world.now += 10_000
        world.planners = [world.new_planner()]
    plan = world.run()

    lives = [vm.ended_at - vm.launched_at for vm in world.vms.values()]
    bill = sum(math.ceil(life / billing.step_seconds) * billing.step_seconds for life in lives) / 3600
    assert 0.5 * budget < bill <= plan.cost_usd + 1e-9 <= budget + 2e-9
    assert (plan.state, world.job_states()) == (
        AppliedPlan.STATE_FAILED,
        {"a": "cancelled", "b": "cancelled"},
    )
    assert "the rest buys no further task" in plan.reason


def test_a_quota_holds_even_while_a_release_fails(world):
    world.broken_commands = {"release"}
    world.apply(order(task("a"), task("b"), quotas=(Quota(1),)))
    world.run(until=lambda: world.now > START + 400)
    assert world.vms_up == [FIRST]

    world.broken_commands = set()
    assert (world.run().state, world.vms_up) == (AppliedPlan.STATE_SUCCEEDED, [])


def test_nothing_is_launched_while_vms_cannot_be_listed(world):
    world.broken_commands = {"list"}
    world.apply(order(task("a")))
    plan = world.run(until=lambda: world.now > START + 100)
    assert (world.launches, "list is refused" in plan.reason) == ([], True)

    world.broken_commands = set()
    assert world.run().state == AppliedPlan.STATE_SUCCEEDED


def test_a_stray_vm_of_this_cluster_is_released_and_no_other(world):
    others = ["lease-theirs-1-1", f"{PREFIX}notes", "database"]
    world.vms = {name: Vm("t4-1", START, 2 * START) for name in [f"{PREFIX}7-1", *others]}
    world.apply(order(task("a")))
    world.run()
    assert world.vms_up == others


def test_a_trial_is_not_carried_out_by_another_provider(world):
    world.apply(order(task("a")))
    world.planners = [world.new_planner(replace(PROVIDER, kind="local"))]
    world.run(until=lambda: world.now > START + 50)
    assert world.launches == []


def test_a_failed_task_fails_its_followers_whose_vm_is_never_launched(world):
    world.exit_codes["a"], world.runtimes["a"] = 1, 30
    world.apply(order(task("a", 300), task("b", after="a"), task("c")))
    plan = world.run()
    assert world.job_states() == {"a": "failed", "b": "failed", "c": "succeeded"}
    assert (plan.state, len(world.launches)) == (AppliedPlan.STATE_FAILED, 2)


def test_a_job_that_cannot_start_on_its_vm_goes_back_to_the_queue(world):
    job = world.add_job(JobSpec(display_name="a", argv=["x"]))
    world.never_start = {"a"}
    world.apply(order(task("a", 3000)), job_ids={"a": str(job.id)})
    plan = world.run(seconds=500)
    assert (world.tx.job(job.id).pinned_node, world.job_states()) == ("", {"a": "queued"})
    assert "did not start" in plan.reason


def test_cancelling_releases_the_vms_and_launches_no_more(world):
    world.apply(order(task("a"), task("b", after="a")))
    world.run(until=lambda: world.starts)
    lease_changes.cancel(world.tx, world.plan, "admin")
    assert (world.run().state, world.launches, world.vms_up) == (AppliedPlan.STATE_CANCELLED, [FIRST], [])
    assert world.job_states()["a"] == "cancelled"


def test_a_job_cannot_be_in_two_plans(world):
    job_ids = {"a": str(world.add_job(JobSpec(argv=["x"])).id)}
    world.apply(order(task("a")), job_ids=job_ids)
    with pytest.raises(ConflictError, match="no longer waits"):
        world.apply(order(task("a")), job_ids=job_ids)


def test_another_users_job_goes_to_a_cloud_only_if_they_allow_it(world):
    world.tx.save_user(UserRecord("alice", False, None, 1.0, "hash"))
    world.tx.add_job(job := JobRecord("alice", JobSpec(argv=["x"], gpus=1), world.now))
    with pytest.raises(PermissionDeniedError, match="--allow-cloud"):
        world.apply(order(task("a")), job_ids={"a": str(job.id)})


def test_an_update_cannot_be_stale_take_a_launch_back_or_raise_the_limit(world):
    first = world.apply(order(task("a")))
    world.run(until=lambda: world.launches)
    taken_back, raised = world.plan, world.plan
    taken_back.leases[0].state = Lease.STATE_PLANNED
    raised.limit_usd *= 2
    for plan, error in [
        (first, StaleEtagError),
        (taken_back, InvalidInputError),
        (raised, InvalidInputError),
    ]:
        with pytest.raises(error):
            lease_changes.update(world.tx, world.plan, plan, [])
