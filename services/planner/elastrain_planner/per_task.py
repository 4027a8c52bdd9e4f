"""A fresh VM for each task: the baseline of every saving, and a plan that always exists."""

import heapq

import numpy as np

from elastrain_planner.locality import with_transfers
from elastrain_planner.tables import Floats, Ints, Schedule, Tables, make_schedule

_MAX_SPEED_UP_ROUNDS = 200


def per_task_schedule(tables: Tables, deadline: int) -> Schedule:
    """Each task on the cheapest VM that is fast enough. Waiting for a quota can make it late."""
    costs = tables.billed_seconds(tables.runtime + tables.order.boot_time) * tables.usd_per_second
    costs = tables.unless_needed(np.where(tables.runtime > 0, costs, np.inf), tables.is_own)
    vm_type = choose_vm_types(tables, costs, deadline)
    count = len(vm_type)
    return make_schedule(
        tables, np.arange(count), vm_type, np.zeros(count, np.int64), _starts(tables, vm_type)
    )


def choose_vm_types(tables: Tables, costs: Floats, deadline: int) -> Ints:
    """The cheapest type for each task, then faster ones until every chain of tasks meets the deadline."""
    tasks = np.arange(len(costs))
    span = max(deadline, tables.critical_path()) - tables.order.boot_time
    before, behind = tables.chains(tables.shortest_runtimes())
    costs = np.where(tables.runtime <= (span - before - behind)[:, None], costs, np.inf)
    costs = with_transfers(tables, costs)
    choice: Ints = costs.argmin(axis=1)
    # Each round walks the whole graph, so a large graph gets fewer and coarser rounds.
    rounds = min(_MAX_SPEED_UP_ROUNDS, 1 + 100_000 // (len(tasks) + sum(map(len, tables.predecessors))))
    batch = 1
    while True:
        runtimes = tables.runtime[tasks, choice]
        before, behind = tables.chains(runtimes)
        excess = before + runtimes + behind - span
        late = np.flatnonzero(excess > 0)
        if not len(late):
            return choice
        saved = np.minimum(runtimes[late, None] - tables.runtime[late], excess[late, None])
        extra = costs[late] - costs[late, choice[late], None]
        usd_per_second_saved = np.where(saved > 0, extra / np.maximum(saved, 1), np.inf)
        best = usd_per_second_saved.min(axis=1)
        for row in np.argsort(best, kind="stable")[: min(batch, np.isfinite(best).sum())]:
            choice[late[row]] = usd_per_second_saved[row].argmin()
        rounds -= 1
        if rounds <= 0:
            batch *= 2


def _starts(tables: Tables, vm_type: Ints) -> Ints:
    boot = tables.order.boot_time
    # When each unit of each quota is free. A quota that all the leases together fit never binds.
    needs = tables.quota_use[:, vm_type]
    free_at = {q: [0] * int(limit) for q, limit in enumerate(tables.quota_limit) if needs[q].sum() > limit}
    start, end = np.zeros((2, len(vm_type)), np.int64)
    for task, earlier in enumerate(tables.predecessors):
        units = [heapq.heappop(free_at[q]) for q in free_at for _ in range(needs[q, task])]
        free = tables.free_after[vm_type[task], tables.task_gpus[task] - 1]
        start[task] = max([max(units, default=0) + boot, free, *end[earlier]])
        end[task] = start[task] + tables.runtime[task, vm_type[task]]
        for quota, heap in free_at.items():
            for _ in range(needs[quota, task]):
                heapq.heappush(heap, int(end[task]))
    return start
