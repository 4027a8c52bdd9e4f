"""The hard stop. Each VM's timer is set so that the limit holds even if every VM runs until its timer."""

import math
from collections.abc import Iterable, Sequence

from elastrain.v1.lease_service_pb2 import Lease
from elastrain_planner.model import Billing, Order, Plan

_OVERRUN_FACTOR = 2
_OVERRUN_SECONDS = 1800
ROUNDING = 1e-9


def cost_of(seconds: int, usd_per_hour: float, billing: Billing) -> float:
    billed = math.ceil(seconds / billing.step_seconds) * billing.step_seconds
    return max(billed, billing.minimum_seconds) * usd_per_hour / 3600


def seconds_for(dollars: float, usd_per_hour: float, billing: Billing) -> int:
    """The longest lease that costs no more. 0 if there is none."""
    seconds = int((dollars + ROUNDING) / usd_per_hour * 3600 // billing.step_seconds) * billing.step_seconds
    return seconds if seconds >= billing.minimum_seconds else 0


def longest_life(planned_seconds: int) -> int:
    """However much money there is."""
    return _OVERRUN_FACTOR * planned_seconds + _OVERRUN_SECONDS


def limit_of(order: Order, plan: Plan) -> float:
    """For VMs: what the budget leaves, or else enough for the longest life of each and a second such plan."""
    if order.budget:
        return order.budget - plan.transfer_cost
    return (
        plan.cost
        - plan.transfer_cost
        + sum(
            cost_of(longest_life(lease.end - lease.start), lease.vm_type.usd_per_hour, order.billing)
            for lease in plan.leases
        )
    )


def most_owed(leases: Iterable[Lease], billing: Billing) -> float:
    """What the leases that were launched have cost, or can still come to."""
    total = 0.0
    for lease in leases:
        if lease.state == Lease.STATE_RELEASED:
            total += lease.cost_usd
        elif lease.state != Lease.STATE_PLANNED:
            life = lease.shutdown_time.seconds - lease.launch_time.seconds
            total += max(lease.cost_usd, cost_of(life, lease.vm_type.usd_per_hour, billing))
    return total


def spare_wanted(lease: Lease, billing: Billing) -> float:
    longest = longest_life(lease.planned_duration.seconds)
    return cost_of(longest, lease.vm_type.usd_per_hour, billing) - lease.planned_cost_usd


def spare_granted(planned: Sequence[Lease], free_usd: float, billing: Billing) -> float:
    """The part of `spare_wanted` that each lease still to come can have, from 0 to 1."""
    wanted = sum(spare_wanted(lease, billing) for lease in planned)
    spare = free_usd - sum(lease.planned_cost_usd for lease in planned)
    return min(max(spare / wanted, 0), 1) if wanted > ROUNDING else 0


def life_of(lease: Lease, free_usd: float, granted: float, billing: Billing) -> int:
    """Seconds from its launch to its timer."""
    if not lease.vm_type.usd_per_hour:
        return longest_life(lease.planned_duration.seconds)
    share = lease.planned_cost_usd + granted * spare_wanted(lease, billing)
    return seconds_for(min(share, free_usd), lease.vm_type.usd_per_hour, billing)
