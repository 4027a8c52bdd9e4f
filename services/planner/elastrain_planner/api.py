"""The planner behind its gRPC messages."""

from google.protobuf.duration_pb2 import Duration

from elastrain.v1 import planner_pb2
from elastrain_planner.messages import options_of, order_of, plan_message
from elastrain_planner.planning import make_plan


def plan_leases(request: planner_pb2.PlanLeasesRequest) -> planner_pb2.PlanLeasesResponse:
    """Blocks for up to the request's time limit. Raises InvalidInputError for a bad request."""
    answer = make_plan(order_of(request), options_of(request))
    return planner_pb2.PlanLeasesResponse(
        plan=plan_message(answer.plan),
        lower_bound_usd=answer.lower_bound,
        makespan_lower_bound=Duration(seconds=answer.makespan_lower_bound),
        per_task_cost_usd=answer.per_task_cost,
        shortfall=answer.shortfall,
        front=[plan_message(plan) for plan in answer.front],
    )
