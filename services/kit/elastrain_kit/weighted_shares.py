"""Weighted max-min fairness, by which the expander schedules and the dashboard shows shares."""

from collections.abc import Mapping


def weighted_shares(
    wanted: Mapping[str, float], weights: Mapping[str, float], capacity: float
) -> dict[str, float]:
    """In proportion to weight, with what one user does not want going to the others."""
    shares, weight_left = {}, sum(weights.values())
    for name in sorted(wanted, key=lambda name: wanted[name] / weights[name]):
        shares[name] = min(wanted[name], capacity * weights[name] / max(weight_left, weights[name]))
        capacity -= shares[name]
        weight_left -= weights[name]
    return shares
