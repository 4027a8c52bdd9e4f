"""From an order to a plan."""

from elastrain_planner.model import Answer, Options, Order
from elastrain_planner.per_task import per_task_schedule
from elastrain_planner.tables import tabulate, to_plan
from elastrain_planner.validation import validate


def make_plan(order: Order, options: Options) -> Answer:
    validate(order, options)
    tables = tabulate(order)
    plan = to_plan(tables, per_task_schedule(tables, order.deadline or tables.horizon()))
    missed = plan.makespan > (order.deadline or plan.makespan) or plan.cost > (order.budget or plan.cost)
    shortfall = "One VM a task misses the deadline or the budget." if missed else ""
    bound = float(tables.work_costs().min(axis=1).sum())
    return Answer(plan, bound, tables.critical_path(), plan.cost, shortfall)
