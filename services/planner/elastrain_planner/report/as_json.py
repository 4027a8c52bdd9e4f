"""What `elastrain plan --json` prints."""

from typing import Any

from elastrain_planner.checker import keeps_margin
from elastrain_planner.model import Answer, Order, OwnMachine, Plan


def answer_json(order: Order, answer: Answer) -> dict[str, Any]:
    return {
        "cost": _dollars(answer.plan.cost),
        "lower_bound": _dollars(answer.lower_bound),
        "per_task_cost": _dollars(answer.per_task_cost),
        "makespan_seconds": answer.plan.makespan,
        "makespan_lower_bound_seconds": answer.makespan_lower_bound,
        "deadline_seconds": order.deadline,
        "margin": order.margin,
        "keeps_margin": keeps_margin(order, answer.plan),
        "budget": order.budget,
        "feasible": not answer.shortfall,
        "shortfall": answer.shortfall or None,
        **_plan_json(answer.plan),
        "front": [_plan_json(plan) for plan in answer.front],
    }


def _plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "cost": _dollars(plan.cost),
        "transfer_cost": _dollars(plan.transfer_cost),
        "makespan_seconds": plan.makespan,
        "leases": [
            {
                "id": lease.id,
                **vars(lease.vm_type),
                "own": isinstance(lease.vm_type, OwnMachine),
                "start_seconds": lease.start,
                "end_seconds": lease.end,
                "cost": _dollars(lease.cost),
            }
            for lease in plan.leases
        ],
        "tasks": [
            {
                "name": run.task,
                "lease": run.lease,
                "start_seconds": run.start,
                "end_seconds": run.end,
                "gpu_indexes": list(run.gpu_indexes),
            }
            for run in plan.runs
        ],
    }


def _dollars(amount: float) -> float:
    return round(amount, 9)
