"""What `elastrain plan --json` prints."""

from typing import Any

from elastrain_planner.model import Answer, Order, Plan


def answer_json(order: Order, answer: Answer) -> dict[str, Any]:
    return {
        "cost": _dollars(answer.plan.cost),
        "lower_bound": _dollars(answer.lower_bound),
        "per_task_cost": _dollars(answer.per_task_cost),
        "makespan_seconds": answer.plan.makespan,
        "makespan_lower_bound_seconds": answer.makespan_lower_bound,
        "deadline_seconds": order.deadline,
        "budget": order.budget,
        "feasible": not answer.shortfall,
        "shortfall": answer.shortfall or None,
        **_plan_json(answer.plan),
        "front": [_plan_json(plan) for plan in answer.front],
    }


def _plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "cost": _dollars(plan.cost),
        "makespan_seconds": plan.makespan,
        "leases": [
            {
                "id": lease.id,
                **vars(lease.vm_type),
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
