"""Kernels for any tasks: a plan is priced by playing it out in time.

Tasks start in the order of the genes, each as soon as its GPUs, its quota and the tasks before it allow.
Then they slide as late as their lease's end allows, so that no VM is launched only to wait.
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
from elastrain_planner.tables import Ints

_NEVER = 2**62
_TIME, _AMOUNT = range(2)


class Workspace(NamedTuple):
    free_at: Ints  # [lease, GPU]
    vm_type: Ints  # [lease]; NONE while it is unused
    last_task: Ints  # [lease]
    first_start: Ints  # [lease]
    release: Ints  # [lease]
    end: Ints  # [task], when all start as soon as they can
    latest_end: Ints  # [task]
    quota_used: Ints
    returns: Ints  # [quota, place in its queue, _TIME or _AMOUNT]: what ended leases have given back
    queue_head: Ints  # [quota]
    queue_tail: Ints  # [quota]
    accepted: Ints  # the genes before the change being tried
    sent: Ints  # [task, site]: the latest pricing in which its output went there
    pricings: Ints  # [1]: their count


def new_workspace(terms: Terms) -> Workspace:
    tasks, quotas = len(terms.runtime), len(terms.quota_limit)
    vm_type, last_task, first_start, release, end, latest_end = np.zeros((6, tasks + 1), np.int64)
    used, head, tail = np.zeros((3, quotas), np.int64)
    free_at = np.zeros((tasks + 1, terms.vm_gpus.max()), np.int64)
    returns, accepted = np.zeros((quotas, tasks + 1, 2), np.int64), np.zeros((4, tasks), np.int64)
    return Workspace(
        free_at,
        vm_type,
        last_task,
        first_start,
        release,
        end,
        latest_end,
        used,
        returns,
        head,
        tail,
        accepted,
        np.zeros((tasks, len(terms.usd_per_gb)), np.int64),
        np.zeros(1, np.int64),
    )


def start_times(terms: Terms, work: Workspace, genes: Ints) -> Ints:
    """Each task as early as its lease's launch allows, which leaves the most slack for overruns."""
    _play(terms, work, genes, 1.0)
    free_at = np.repeat(work.first_start[:, None], work.free_at.shape[1], axis=1)
    free_at = np.maximum(free_at, terms.free_after[work.vm_type])
    runtime = terms.runtime[np.arange(genes.shape[1]), genes[VM_TYPE]]
    end = np.zeros_like(runtime)
    for task in genes[ORDER]:
        gpus = free_at[genes[LEASE, task], genes[GPU, task] : genes[GPU, task] + terms.task_gpus[task]]
        earlier = terms.predecessors[terms.first_predecessor[task] : terms.first_predecessor[task + 1]]
        gpus[:] = end[task] = end[earlier].max(initial=gpus.max()) + runtime[task]
    starts: Ints = end - runtime
    return starts


@kernel
def complete(terms: Terms, work: Workspace, genes: Ints, wishes: Ints, due: Ints) -> None:
    """Puts each task that has no lease where it adds least to the bill, and still ends when it is due."""
    leases = 0
    for quota in range(len(work.quota_used)):
        work.quota_used[quota] = 0
    for task in range(len(wishes)):
        leases = max(leases, genes[LEASE, task] + 1)
        work.vm_type[task] = NONE
    for task in genes[ORDER]:
        ready, width = _ready(terms, work, task), terms.task_gpus[task]
        if genes[LEASE, task] == NONE:
            _choose_place(terms, work, genes, task, leases, wishes[task], due[task])
        lease, vm_type = genes[LEASE, task], genes[VM_TYPE, task]
        leases = max(leases, lease + 1)
        if work.vm_type[lease] == NONE:
            _open(terms, work, lease, vm_type, terms.boot_time if terms.is_own[vm_type] else ready)
            for quota in range(len(work.quota_used)):
                work.quota_used[quota] += terms.quota_use[quota, vm_type]
        start = max(ready, _free_at(work, lease, genes[GPU, task], width))
        _run(terms, work, genes, task, start)


@kernel
def _choose_place(
    terms: Terms, work: Workspace, genes: Ints, task: int, leases: int, wish: int, due: int
) -> None:
    ready, width, least = _ready(terms, work, task), terms.task_gpus[task], np.inf
    excess = over_quota(terms, work.quota_used, NONE, NONE)
    for option in range(leases + len(terms.vm_gpus)):
        is_new = option >= leases
        vm_type = option - leases if is_new else work.vm_type[option]
        if vm_type == NONE or not terms.runtime[task, vm_type]:
            continue
        transfer = _cost_of_inputs(terms, genes, task, terms.site[vm_type]) if terms.moves_data else 0.0
        for gpu in range(1 if is_new else terms.vm_gpus[vm_type] - width + 1):
            free = terms.free_after[vm_type, width - 1] if is_new else _free_at(work, option, gpu, width)
            start = max(ready, free)
            end = start + terms.runtime[task, vm_type]
            launch = (start if is_new else work.first_start[option]) - terms.boot_time
            paid = 0 if is_new else billed(terms, work.release[option] - launch)
            to_pay = max(paid, billed(terms, end - launch))
            score = insertion_score(terms, task, vm_type, wish, paid, to_pay, end - due)
            score += transfer + 1e-4 * terms.task_cost * end / terms.deadline
            if is_new and over_quota(terms, work.quota_used, vm_type, NONE) > excess:
                score += 1e6 * terms.ceiling
            if score < least:
                least = score
                _place(genes, task, leases if is_new else option, vm_type, gpu)


@kernel
def walk(
    terms: Terms, work: Workspace, genes: Ints, best: Ints, steps: int, start: float, stop: float, dice: Dice
) -> float:
    """Anneals `genes` from progress `start` to `stop`. Returns the fitness of the `best` seen."""
    record, stages = np.inf, 1 + min(31, steps // 64)
    copy_genes(genes, work.accepted)
    for stage in range(stages):
        temperature, steepness = climate(terms, start + (stop - start) * (stage + 1) / stages)
        energy = np.inf
        for step in range(steps // stages + 1):
            if step and not _change(terms, work, genes, dice):
                continue
            new_energy, value = _play(terms, work, genes, steepness)
            if value < record:
                record = value
                copy_genes(genes, best)
            if new_energy <= energy or uniform(dice) < math.exp((energy - new_energy) / temperature):
                energy = new_energy
                copy_genes(genes, work.accepted)
            else:
                copy_genes(work.accepted, genes)
    return record


@kernel
def _change(terms: Terms, work: Workspace, genes: Ints, dice: Dice) -> bool:
    """Makes a random change, or returns False and makes none."""
    count, kind = genes.shape[1], uniform(dice)
    task, other = below(dice, count), below(dice, count)
    earlier = terms.first_predecessor[task + 1] - terms.first_predecessor[task]
    if earlier and uniform(dice) < 0.3:
        other = terms.predecessors[terms.first_predecessor[task] + below(dice, earlier)]
        if uniform(dice) < 0.5:
            task, other = other, task
    source, source_type, source_gpu = genes[LEASE, task], genes[VM_TYPE, task], genes[GPU, task]
    lease, vm_type, gpu = genes[LEASE, other], genes[VM_TYPE, other], genes[GPU, other]
    if kind < 0.2:
        vm_type = usable_vm_type(terms, task, dice) if uniform(dice) < 0.8 else source_type
        lease = _spare_lease(work, genes)
    if vm_type == NONE or not terms.runtime[task, vm_type]:
        return False
    if 0.1 < kind < 0.3:  # the lease, or the part of it that starts with this task, moves
        moving = uniform(dice) < 0.6
        for each in genes[ORDER]:
            moving = moving or each == task
            if moving and genes[LEASE, each] == source and terms.runtime[each, vm_type]:
                _place(genes, each, lease, vm_type, _fit(terms, each, vm_type, genes[GPU, each] + gpu))
    elif kind < 0.6:
        gpu = gpu if uniform(dice) < 0.5 else below(dice, terms.vm_gpus[vm_type])
        _place(genes, task, lease, vm_type, _fit(terms, task, vm_type, gpu))
        if uniform(dice) < 0.5:
            _reorder(terms, genes, task, other, dice)
    elif kind < 0.85 and terms.runtime[other, source_type]:
        _place(genes, task, lease, vm_type, _fit(terms, task, vm_type, gpu))
        _place(genes, other, source, source_type, _fit(terms, other, source_type, source_gpu))
    else:
        _reorder(terms, genes, task, other, dice)
    return True


@kernel
def _reorder(terms: Terms, genes: Ints, task: int, other: int, dice: Dice) -> None:
    """Moves a task in the order to just before or behind another, or as near as `after` allows."""
    order, here, there = genes[ORDER], 0, 0
    for index in range(len(order)):
        here, there = index if order[index] == task else here, index if order[index] == other else there
    way = 1 if there > here else -1
    for _ in range(abs(there - here) - below(dice, 2)):
        first, second = (task, order[here + 1]) if way > 0 else (order[here - 1], task)
        for link in range(terms.first_predecessor[second], terms.first_predecessor[second + 1]):
            if terms.predecessors[link] == first:
                return
        order[here], order[here + way] = order[here + way], task
        here += way


@kernel
def _play(terms: Terms, work: Workspace, genes: Ints, steepness: float) -> tuple[float, float]:
    """The plan's energy, which is its cost with the cliffs turned into slopes, and its fitness."""
    excess = _play_forward(terms, work, genes)
    work_cost = _slide_late(terms, work, genes)
    cost, smooth_cost, late = 0.0, 0.0, 0
    for lease in range(len(work.vm_type)):
        if work.vm_type[lease] != NONE:
            price = terms.usd_per_second[work.vm_type[lease]]
            seconds = work.release[lease] - work.first_start[lease] + terms.boot_time
            paid = billed(terms, seconds)
            cost += price * paid
            last_step = paid - terms.billing_step
            smooth_cost += price * (
                last_step + min(terms.billing_step, steepness * max(1, seconds - last_step))
            )
            late += max(0, work.release[lease] - terms.deadline)
    energy = (1 - WORK_SHARE) * smooth_cost + WORK_SHARE * work_cost
    energy += 10 * steepness * terms.late_usd_per_second * late + excess * terms.ceiling
    transfers = _cost_of_transfers(terms, work, genes) if terms.moves_data else 0.0
    return energy + transfers, fitness(terms, cost + transfers, late, excess)


@kernel
def _cost_of_inputs(terms: Terms, genes: Ints, task: int, site: int) -> float:
    cost = 0.0
    for link in range(terms.first_predecessor[task], terms.first_predecessor[task + 1]):
        earlier = terms.predecessors[link]
        cost += terms.output_gb[earlier] * terms.usd_per_gb[terms.site[genes[VM_TYPE, earlier]], site]
    return cost


@kernel
def _cost_of_transfers(terms: Terms, work: Workspace, genes: Ints) -> float:
    """An output goes once to each site that reads it."""
    cost = 0.0
    work.pricings[0] += 1
    for task in range(genes.shape[1]):
        site = terms.site[genes[VM_TYPE, task]]
        for link in range(terms.first_predecessor[task], terms.first_predecessor[task + 1]):
            earlier = terms.predecessors[link]
            if work.sent[earlier, site] != work.pricings[0]:
                work.sent[earlier, site] = work.pricings[0]
                cost += terms.output_gb[earlier] * terms.usd_per_gb[terms.site[genes[VM_TYPE, earlier]], site]
    return cost


@kernel
def _play_forward(terms: Terms, work: Workspace, genes: Ints) -> int:
    """Starts each task as soon as it can. Returns how much quota was taken before anyone gave it back."""
    excess, quotas = 0, len(terms.quota_limit)
    for lease in range(len(work.vm_type)):
        work.vm_type[lease] = NONE
    for quota in range(quotas):
        work.returns[quota, 0, _TIME], work.returns[quota, 0, _AMOUNT] = 0, terms.quota_limit[quota]
        work.queue_head[quota], work.queue_tail[quota] = 0, 1
    if quotas:
        for task in genes[ORDER]:
            work.last_task[genes[LEASE, task]] = task
    for task in genes[ORDER]:
        lease, vm_type = genes[LEASE, task], genes[VM_TYPE, task]
        if work.vm_type[lease] == NONE:
            launch = 0
            for quota in range(quotas):
                free_at, lacking = _take_quota(work, quota, terms.quota_use[quota, vm_type])
                launch, excess = max(launch, free_at), excess + lacking
            _open(terms, work, lease, vm_type, launch + terms.boot_time)
        gpus_free_at = _free_at(work, lease, genes[GPU, task], terms.task_gpus[task])
        _run(terms, work, genes, task, max(_ready(terms, work, task), gpus_free_at))
        work.latest_end[task] = _NEVER
        for quota in range(quotas):
            if work.last_task[lease] == task and terms.quota_use[quota, vm_type]:
                work.returns[quota, work.queue_tail[quota], _TIME] = work.release[lease]
                work.returns[quota, work.queue_tail[quota], _AMOUNT] = terms.quota_use[quota, vm_type]
                work.queue_tail[quota] += 1
    return excess


@kernel
def _slide_late(terms: Terms, work: Workspace, genes: Ints) -> float:
    """Finds each lease's latest first start. Returns the price of the GPU-seconds that tasks use."""
    work_cost = 0.0
    for lease in range(len(work.vm_type)):
        if work.vm_type[lease] != NONE:
            if not terms.is_own[work.vm_type[lease]]:  # where waiting is free, tasks start early
                work.first_start[lease] = work.release[lease]
            for gpu in range(terms.vm_gpus[work.vm_type[lease]]):
                work.free_at[lease, gpu] = work.release[lease]
    for index in range(genes.shape[1] - 1, -1, -1):
        task = genes[ORDER, index]
        lease, vm_type, width = genes[LEASE, task], genes[VM_TYPE, task], terms.task_gpus[task]
        end = work.latest_end[task]
        for gpu in range(genes[GPU, task], genes[GPU, task] + width):
            end = min(end, work.free_at[lease, gpu])
        start = end - terms.runtime[task, vm_type]
        for gpu in range(genes[GPU, task], genes[GPU, task] + width):
            work.free_at[lease, gpu] = start
        for link in range(terms.first_predecessor[task], terms.first_predecessor[task + 1]):
            work.latest_end[terms.predecessors[link]] = min(work.latest_end[terms.predecessors[link]], start)
        work.first_start[lease] = min(work.first_start[lease], start)
        work_cost += (end - start) * width * terms.usd_per_second[vm_type] / terms.vm_gpus[vm_type]
    return work_cost


@kernel
def _take_quota(work: Workspace, quota: int, amount: int) -> tuple[int, int]:
    """When that much is free, and how much of it is not to be had."""
    free_at = 0
    while amount and work.queue_head[quota] < work.queue_tail[quota]:
        head = work.queue_head[quota]
        taken = min(amount, work.returns[quota, head, _AMOUNT])
        free_at, amount = max(free_at, work.returns[quota, head, _TIME]), amount - taken
        work.returns[quota, head, _AMOUNT] -= taken
        work.queue_head[quota] += work.returns[quota, head, _AMOUNT] == 0
    return free_at, amount


@kernel
def _open(terms: Terms, work: Workspace, lease: int, vm_type: int, booted: int) -> None:
    work.vm_type[lease], work.first_start[lease], work.release[lease] = vm_type, booted, booted
    for gpu in range(terms.vm_gpus[vm_type]):
        work.free_at[lease, gpu] = max(booted, terms.free_after[vm_type, gpu])


@kernel
def _run(terms: Terms, work: Workspace, genes: Ints, task: int, start: int) -> None:
    lease = genes[LEASE, task]
    work.end[task] = start + terms.runtime[task, genes[VM_TYPE, task]]
    work.release[lease] = max(work.release[lease], work.end[task])
    for gpu in range(genes[GPU, task], genes[GPU, task] + terms.task_gpus[task]):
        work.free_at[lease, gpu] = work.end[task]


@kernel
def _ready(terms: Terms, work: Workspace, task: int) -> int:
    ready = terms.boot_time
    for link in range(terms.first_predecessor[task], terms.first_predecessor[task + 1]):
        ready = max(ready, work.end[terms.predecessors[link]])
    return ready


@kernel
def _free_at(work: Workspace, lease: int, gpu: int, width: int) -> int:
    latest = 0
    for each in range(gpu, gpu + width):
        latest = max(latest, work.free_at[lease, each])
    return latest


@kernel
def _spare_lease(work: Workspace, genes: Ints) -> int:
    for lease in range(len(work.vm_type)):
        work.vm_type[lease] = NONE
    for task in range(genes.shape[1]):
        work.vm_type[genes[LEASE, task]] = genes[VM_TYPE, task]
    lease = 0
    while work.vm_type[lease] != NONE:
        lease += 1
    return lease


@kernel
def _fit(terms: Terms, task: int, vm_type: int, gpu: int) -> int:
    """The nearest first GPU that leaves room for the task."""
    return int(min(gpu % terms.vm_gpus[vm_type], terms.vm_gpus[vm_type] - terms.task_gpus[task]))


@kernel
def _place(genes: Ints, task: int, lease: int, vm_type: int, gpu: int) -> None:
    genes[LEASE, task], genes[VM_TYPE, task], genes[GPU, task] = lease, vm_type, gpu
