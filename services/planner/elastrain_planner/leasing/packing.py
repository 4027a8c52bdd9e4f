"""Kernels for tasks that need no order: a plan is then a packing of tasks onto GPUs, priced lease by lease.

A task on w GPUs starts at a GPU whose index w divides. If each width divides the next, and wide tasks run
first, no GPU ever waits, so a lease lasts as long as its busiest GPU. Here every lease starts at time 0.
"""

import math
from typing import NamedTuple

import numpy as np

from elastrain_planner.leasing.arrays import (
    GPU,
    LEASE,
    NONE,
    ORDER,
    VM_TYPE,
    WORK_SHARE,
    Terms,
    billed,
    climate,
    copy_genes,
    fitness,
    insertion_score,
    over_quota,
    usable_vm_type,
)
from elastrain_planner.search.kernel import Dice, below, kernel, uniform
from elastrain_planner.tables import Floats, Ints

_ENERGY, _COST, _LATE = range(3)
_TASK, _FROM_LEASE, _FROM_GPU, _TO_LEASE, _TO_GPU = range(5)


class Workspace(NamedTuple):
    load: Ints  # [lease, GPU]: seconds of work
    vm_type: Ints  # [lease]
    size: Ints  # [lease]: its number of tasks
    first: Ints  # [lease, GPU]: the head of a list of the tasks that start at this GPU
    following: Ints  # [task]: the next in its list
    quota_used: Ints
    scores: Floats  # [lease, _ENERGY or _COST or _LATE]
    moves: Ints  # the change being tried, one row for each task that it moves


def new_workspace(terms: Terms) -> Workspace:
    leases, gpus = len(terms.runtime) + 1, int(terms.vm_gpus.max())
    load, first = np.zeros((2, leases, gpus), np.int64)
    vm_type, size, following = np.zeros((3, leases), np.int64)
    used, moves = np.zeros_like(terms.quota_limit), np.zeros((leases, 5), np.int64)
    return Workspace(load, vm_type, size, first, following, used, np.zeros((leases, 3)), moves)


def start_times(terms: Terms, work: Workspace, genes: Ints) -> Ints:
    free_at = np.full_like(work.load, terms.boot_time)
    start = np.zeros(genes.shape[1], np.int64)
    for task in np.argsort(-terms.task_gpus, kind="stable"):
        gpus = free_at[genes[LEASE, task], genes[GPU, task] : genes[GPU, task] + terms.task_gpus[task]]
        start[task] = gpus.max()
        gpus[:] = start[task] + terms.runtime[task, genes[VM_TYPE, task]]
    return start


@kernel
def complete(terms: Terms, work: Workspace, genes: Ints, wishes: Ints, due: Ints) -> None:
    """Puts each task that has no lease where it adds least, and among equals where it fits most snugly."""
    _load(terms, work, genes)
    leases = 0
    for task in range(len(wishes)):
        leases = max(leases, genes[LEASE, task] + 1)
    for task in genes[ORDER]:
        if genes[LEASE, task] != NONE:
            continue
        least, best_lease, best_type = np.inf, NONE, NONE
        excess = over_quota(terms, work.quota_used, NONE, NONE)
        for option in range(leases + len(terms.vm_gpus)):
            is_new = option >= leases
            vm_type = option - leases if is_new else work.vm_type[option]
            if not terms.runtime[task, vm_type] or not (is_new or work.size[option]):
                continue
            end, paid, busiest = terms.boot_time + terms.runtime[task, vm_type], 0, 0
            if not is_new:
                gpu = _emptiest_gpu(terms, work, option, terms.task_gpus[task])
                end += _busiest(work, option, gpu, terms.task_gpus[task])
                busiest = terms.boot_time + _busiest(work, option, 0, terms.vm_gpus[vm_type])
                paid = billed(terms, busiest)
            to_pay = billed(terms, max(end, busiest))
            score = insertion_score(terms, task, vm_type, wishes[task], paid, to_pay, end - due[task])
            score -= 1e-4 * terms.task_cost * end / terms.deadline
            if is_new and over_quota(terms, work.quota_used, vm_type, NONE) > excess:
                score += 1e6 * terms.ceiling
            if score < least:
                least, best_lease, best_type = score, NONE if is_new else option, vm_type
        if best_lease == NONE:
            best_lease = _spare_lease(work, best_type)
            leases = max(leases, best_lease + 1)
        gpu = _emptiest_gpu(terms, work, best_lease, terms.task_gpus[task])
        _add_load(terms, work, task, best_lease, gpu, 1)
        _link(work, genes, task, best_lease, gpu)


@kernel
def walk(
    terms: Terms, work: Workspace, genes: Ints, best: Ints, steps: int, start: float, stop: float, dice: Dice
) -> float:
    """Anneals `genes` from progress `start` to `stop`. Returns the fitness of the `best` seen."""
    _load(terms, work, genes)
    record, stages = np.inf, 1 + min(31, steps // (8 * genes.shape[1]))
    for stage in range(stages):
        temperature, steepness = climate(terms, start + (stop - start) * (stage + 1) / stages)
        cost = late = 0.0
        for lease in range(len(work.size)):
            _store_scores(work, lease, _score(terms, work, lease, steepness))
            cost, late = cost + work.scores[lease, _COST], late + work.scores[lease, _LATE]
        excess = over_quota(terms, work.quota_used, NONE, NONE)
        for _ in range(steps // stages + 1):
            value = fitness(terms, cost, int(late), excess)
            if value < record * (1 - 1e-12):
                record = value
                copy_genes(genes, best)
            count = _propose(terms, work, genes, dice) if steps else 0
            if not count:
                continue
            source, target = work.moves[0, _FROM_LEASE], work.moves[0, _TO_LEASE]
            new_source = _score(terms, work, source, steepness)
            new_target = _score(terms, work, target, steepness)
            new_excess = over_quota(terms, work.quota_used, NONE, NONE)
            rise = new_source[_ENERGY] - work.scores[source, _ENERGY] + (new_excess - excess) * terms.ceiling
            if target != source:
                rise += new_target[_ENERGY] - work.scores[target, _ENERGY]
            if rise > 0 and (rise > 15 * temperature or uniform(dice) > math.exp(-rise / temperature)):
                _undo(terms, work, count)
                continue
            for lease, scores in ((source, new_source), (target, new_target)):
                cost += scores[_COST] - work.scores[lease, _COST]
                late += scores[_LATE] - work.scores[lease, _LATE]
                _store_scores(work, lease, scores)
            excess = new_excess
            for move in work.moves[:count]:
                _unlink(work, move[_TASK], move[_FROM_LEASE], move[_FROM_GPU])
                _link(work, genes, move[_TASK], move[_TO_LEASE], move[_TO_GPU])
    return record


@kernel
def _propose(terms: Terms, work: Workspace, genes: Ints, dice: Dice) -> int:
    """Applies a random change between two leases to the loads alone. Returns how many tasks it moves."""
    task, other, kind = below(dice, genes.shape[1]), below(dice, genes.shape[1]), uniform(dice)
    source, gpu = genes[LEASE, task], genes[GPU, task]
    leaving = 1 + (kind > 0.6)
    if 0.4 < kind < 0.85:
        other = _about_as_long(terms, work, task, leaving, work.vm_type[source], dice)
    target, target_gpu = genes[LEASE, other], genes[GPU, other]
    if kind < 0.03:
        vm_type = usable_vm_type(terms, task, dice)
        if vm_type == NONE:
            return 0
        target = _spare_lease(work, vm_type)
    if kind < 0.25:
        target_gpu = NONE
    if source == target and gpu == target_gpu:
        return 0
    count, everything = 0, len(work.size)
    if 0.028 < kind < 0.032:  # a whole lease joins another, or changes its type
        if source != target:
            for each in range(terms.vm_gpus[work.vm_type[source]]):
                count = _list_moves(work, count, work.first[source, each], everything, target, NONE)
    elif kind < 0.25:  # some tasks move
        count = _list_moves(work, count, task, everything if uniform(dice) < 0.1 else 1, target, NONE)
    elif kind < 0.28:  # two GPUs exchange all their tasks
        count = _list_moves(work, count, work.first[source, gpu], everything, target, target_gpu)
        count = _list_moves(work, count, work.first[target, target_gpu], everything, source, gpu)
    else:  # or one or two each
        count = _list_moves(work, count, task, leaving, target, target_gpu)
        count = _list_moves(work, count, other, 1 + (kind > 0.85), source, gpu)
    for move in work.moves[:count]:
        if not terms.runtime[move[_TASK], work.vm_type[move[_TO_LEASE]]]:
            return 0
    for move in work.moves[:count]:
        moved, to_lease = move[_TASK], move[_TO_LEASE]
        width = terms.task_gpus[moved]
        move[_FROM_LEASE], move[_FROM_GPU] = genes[LEASE, moved], genes[GPU, moved]
        _add_load(terms, work, moved, move[_FROM_LEASE], move[_FROM_GPU], -1)
        if width > 1 and move[_TO_GPU] != NONE:
            move[_TO_GPU] -= move[_TO_GPU] % width
        if move[_TO_GPU] == NONE or move[_TO_GPU] + width > terms.vm_gpus[work.vm_type[to_lease]]:
            move[_TO_GPU] = _emptiest_gpu(terms, work, to_lease, width)
        _add_load(terms, work, moved, to_lease, move[_TO_GPU], 1)
    return count


@kernel
def _about_as_long(terms: Terms, work: Workspace, task: int, count: int, vm_type: int, dice: Dice) -> int:
    """A task that takes about as long as `count` tasks from this one on. In a tight packing no other fits."""
    seconds = terms.runtime[task, vm_type]
    if count > 1 and work.following[task] != NONE:
        seconds += terms.runtime[work.following[task], vm_type]
    low, span = 0, len(terms.runtime)
    while span > 1:
        half = span // 2
        low += half * (terms.runtime[terms.by_runtime[vm_type, low + half], vm_type] <= seconds)
        span -= half
    return int(terms.by_runtime[vm_type, min(max(low + below(dice, 9) - 4, 0), len(terms.runtime) - 1)])


@kernel
def _list_moves(work: Workspace, count: int, task: int, most: int, lease: int, gpu: int) -> int:
    """Adds the task, and those that follow it on its GPU, to the change."""
    while task != NONE and most:
        work.moves[count, _TASK], work.moves[count, _TO_LEASE], work.moves[count, _TO_GPU] = task, lease, gpu
        task, count, most = work.following[task], count + 1, most - 1
    return count


@kernel
def _undo(terms: Terms, work: Workspace, count: int) -> None:
    for move in work.moves[:count]:
        _add_load(terms, work, move[_TASK], move[_TO_LEASE], move[_TO_GPU], -1)
        _add_load(terms, work, move[_TASK], move[_FROM_LEASE], move[_FROM_GPU], 1)


@kernel
def _score(terms: Terms, work: Workspace, lease: int, steepness: float) -> tuple[float, float, float]:
    """A lease's energy, cost and seconds late. The energy is the cost with its cliffs turned into slopes."""
    if not work.size[lease]:
        return 0.0, 0.0, 0.0
    gpus, price = terms.vm_gpus[work.vm_type[lease]], terms.usd_per_second[work.vm_type[lease]]
    longest = terms.boot_time + _busiest(work, lease, 0, gpus)
    paid = billed(terms, longest)
    last_hour = paid - 3600 if terms.billing_step > 1 else 0
    total = late = in_last_hour = 0
    for gpu in range(gpus):
        end = terms.boot_time + work.load[lease, gpu]
        total += end
        late += max(0, end - terms.deadline)
        in_last_hour += max(0, end - last_hour)
    if terms.billing_step > 1:
        seconds = last_hour + min(3600.0, steepness * in_last_hour / gpus)
    else:
        # Between the GPUs' mean load and the greatest, so that relieving any GPU counts for something.
        seconds = min(float(paid), (total + steepness * (paid - total / gpus)) / gpus)
    energy = price * ((1 - WORK_SHARE) * seconds + WORK_SHARE * total / gpus)
    return energy + steepness * terms.late_usd_per_second * late, price * paid, float(late)


@kernel
def _store_scores(work: Workspace, lease: int, scores: tuple[float, float, float]) -> None:
    work.scores[lease, _ENERGY], work.scores[lease, _COST], work.scores[lease, _LATE] = scores


@kernel
def _load(terms: Terms, work: Workspace, genes: Ints) -> None:
    for lease in range(len(work.size)):
        work.size[lease] = 0
        for gpu in range(work.load.shape[1]):
            work.load[lease, gpu], work.first[lease, gpu] = 0, NONE
    for quota in range(len(work.quota_used)):
        work.quota_used[quota] = 0
    for task in range(genes.shape[1]):
        lease, gpu = genes[LEASE, task], genes[GPU, task]
        if lease != NONE:
            work.vm_type[lease] = genes[VM_TYPE, task]
            _add_load(terms, work, task, lease, gpu - gpu % terms.task_gpus[task], 1)
            _link(work, genes, task, lease, gpu - gpu % terms.task_gpus[task])


@kernel
def _add_load(terms: Terms, work: Workspace, task: int, lease: int, gpu: int, sign: int) -> None:
    vm_type = work.vm_type[lease]
    for each in range(gpu, gpu + terms.task_gpus[task]):
        work.load[lease, each] += sign * terms.runtime[task, vm_type]
    work.size[lease] += sign
    if work.size[lease] == (sign > 0):  # the lease opens or closes
        for quota in range(len(work.quota_used)):
            work.quota_used[quota] += sign * terms.quota_use[quota, vm_type]


@kernel
def _link(work: Workspace, genes: Ints, task: int, lease: int, gpu: int) -> None:
    genes[LEASE, task], genes[GPU, task], genes[VM_TYPE, task] = lease, gpu, work.vm_type[lease]
    work.following[task], work.first[lease, gpu] = work.first[lease, gpu], task


@kernel
def _unlink(work: Workspace, task: int, lease: int, gpu: int) -> None:
    before = work.first[lease, gpu]
    if before == task:
        work.first[lease, gpu] = work.following[task]
        return
    while work.following[before] != task:
        before = work.following[before]
    work.following[before] = work.following[task]


@kernel
def _spare_lease(work: Workspace, vm_type: int) -> int:
    lease = 0
    while work.size[lease]:
        lease += 1
    work.vm_type[lease] = vm_type
    return lease


@kernel
def _busiest(work: Workspace, lease: int, gpu: int, width: int) -> int:
    most = 0
    for each in range(gpu, gpu + width):
        most = max(most, work.load[lease, each])
    return most


@kernel
def _emptiest_gpu(terms: Terms, work: Workspace, lease: int, width: int) -> int:
    best, least, gpu = 0, 2**62, 0
    while gpu + width <= terms.vm_gpus[work.vm_type[lease]]:
        load = _busiest(work, lease, gpu, width)
        if load < least:
            best, least = gpu, load
        gpu += width
    return best
