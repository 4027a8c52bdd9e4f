"""A home for each group of linked tasks, so that a search starts with them together.

Moving one task at a time cannot find it: each move alone pays for a transfer.
"""

import numpy as np

from elastrain_planner.tables import Floats, Ints, Tables


def with_transfers(tables: Tables, costs: Floats) -> Floats:
    """[task, VM type]: the costs, plus that of moving the task's data were all its neighbours at home."""
    if not tables.moves_data:
        return costs
    earlier, later = tables.links
    count = len(costs)
    read = np.bincount(later, tables.output_gb[earlier], count)
    written = tables.output_gb * (np.bincount(earlier, minlength=count) > 0)
    group = _groups(tables)
    best, least = costs.copy(), np.full(count, np.inf)
    for home in range(len(tables.usd_per_gb)):
        away = np.outer(read, tables.usd_per_gb[home, tables.site])
        away = away + np.outer(written, tables.usd_per_gb[tables.site, home])
        totals = np.bincount(group, (costs + away).min(axis=1), count)[group]
        better = totals < least
        best[better], least[better] = (costs + away)[better], totals[better]
    return best


def _groups(tables: Tables) -> Ints:
    """For each task, a number that it shares with all that it is linked to, however indirectly."""
    leader = list(range(len(tables.tasks)))

    def find(task: int) -> int:
        while leader[task] != task:
            leader[task] = leader[leader[task]]
            task = leader[task]
        return task

    for earlier, later in tables.links.T.tolist():
        leader[find(later)] = find(earlier)
    return np.array([find(task) for task in range(len(leader))])
