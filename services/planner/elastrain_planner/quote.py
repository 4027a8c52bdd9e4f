"""The cluster's waiting jobs as tasks, and what it would cost and save to lease VMs for them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from elastrain.base.units import count_of, format_duration
from elastrain.v1.lease_service_pb2 import WaitingJob
from elastrain_planner.model import MAX_SECONDS, Algorithm, Options, Order, OwnMachine, Task, VmType
from elastrain_planner.wording import money

_SLOT_TYPE = "CPU"
_SEARCH_SECONDS = 2


@dataclass
class Queue:
    tasks: list[Task] = field(default_factory=list)
    job_ids: dict[str, str] = field(default_factory=dict)  # by task name
    remarks: dict[str, list[str]] = field(default_factory=dict)  # what is guessed or left out: the jobs

    def remark_lines(self) -> list[str]:
        return [
            f"Job {', '.join(ids[:10])}{f' and {len(ids) - 10} more' if len(ids) > 10 else ''}: {remark}"
            for remark, ids in self.remarks.items()
        ]


def read_queue(
    jobs: Iterable[WaitingJob],
    vm_types: Sequence[VmType],
    assumed_seconds: int = 0,
    *,
    applying: bool = False,
    held_by_quota: Mapping[str, str] | None = None,
) -> Queue:
    """`jobs` are oldest first. `assumed_seconds` is the runtime of one of which nothing was measured."""
    for_rent = _largest(vm for vm in vm_types if not isinstance(vm, OwnMachine))
    own = _largest(vm for vm in vm_types if isinstance(vm, OwnMachine))
    queue = Queue()
    for job in jobs:
        after = tuple(f"job {job_id}" for job_id in job.after)
        runtimes, remark = _runtimes(job, for_rent, assumed_seconds)
        at_home, home_remark = _runtimes(job, own, assumed_seconds)
        may_leave = bool(runtimes) and (job.may_leave or not applying)
        if applying and not job.may_leave:
            runtimes, remark = (
                {},
                f"{'kept here' if at_home else 'left out'}, for not being submitted with --allow-cloud.",
            )
        elif at_home and not runtimes:
            remark = home_remark
        runtimes = at_home | runtimes
        if not all(name in queue.job_ids for name in after):
            runtimes, remark = {}, "left out, for following a job that is not in this plan."
        if owner := (held_by_quota or {}).get(job.id):
            runtimes, remark = (
                {},
                (
                    f"left out, since the cluster has room, and the cause of the wait is {owner}'s quota. "
                    f"`elastrain users set {owner} --quota N` raises it."
                ),
            )
        if runtimes:
            queue.tasks.append(Task(f"job {job.id}", runtimes, job.gpus, after, may_leave=may_leave))
            queue.job_ids[f"job {job.id}"] = job.id
        if remark:
            queue.remarks.setdefault(remark, []).append(job.id)
    return queue


def seconds_at_most(job: WaitingJob) -> float:
    """How long it will run, by its slowest measured speed or its time limit. Infinite if it has neither."""
    return min(max(_measured_seconds(job).values(), default=math.inf), job.time_left.seconds or math.inf)


def _largest(vm_types: Iterable[VmType]) -> dict[str, int]:
    """The most GPUs that one machine has of each type."""
    largest: dict[str, int] = {}
    spelling: dict[str, str] = {}
    for vm in vm_types:
        name = spelling.setdefault(vm.gpu_type.casefold(), vm.gpu_type)
        largest[name] = max(vm.gpus, largest.get(name, 0))
    return largest


def _runtimes(
    job: WaitingJob, largest: Mapping[str, int], assumed_seconds: int
) -> tuple[dict[str, int], str]:
    usable = [
        name
        for name, gpus in sorted(largest.items())
        if gpus >= job.gpus
        and (not job.gpu_types or any(_names(wanted, name) for wanted in job.gpu_types))
        and (job.device_type in ("", _SLOT_TYPE) or name == priced_type(job.device_type, largest))
    ]
    if not usable:
        return {}, "left out, since no VM on offer has enough GPUs of a usable type."
    measured = _measured_seconds(job)
    runtimes = {name: seconds for kind, seconds in measured.items() if (name := priced_type(kind, largest))}
    runtimes, remark = {name: runtimes[name] for name in usable if name in runtimes}, ""
    if not runtimes:
        if measured:
            kind = min(measured, key=measured.__getitem__)
            seconds, remark = (
                measured[kind],
                f"taken to be as fast on any GPU as on {kind or 'the one measured'}.",
            )
        elif assumed_seconds:
            seconds = assumed_seconds
        elif job.HasField("time_left"):
            seconds, remark = job.time_left.seconds, "never measured, so taken to run to the time limit."
        else:
            return {}, "left out, with no measured speed and no time limit. Give --runtime."
        runtimes = dict.fromkeys(usable, seconds)
    if job.device_type == _SLOT_TYPE:
        remark = "exact, and begun on CPU slots, where only the local provider can go on."
    longest = min(job.time_left.seconds or MAX_SECONDS, MAX_SECONDS)
    return {name: min(max(math.ceil(seconds), 1), longest) for name, seconds in runtimes.items()}, remark


def _measured_seconds(job: WaitingJob) -> dict[str, float]:
    """By type of device, from the measured size that is nearest to the job's least."""

    def parts_each(workers: int) -> int:
        return math.ceil(job.logical_workers / max(workers, 1))

    furthest_first = sorted(job.speeds, key=lambda speed: (-abs(speed.workers - job.workers), -speed.nodes))
    return {
        "+".join(speed.device_types): (
            job.steps_left * speed.step_seconds * parts_each(job.workers) / parts_each(speed.workers)
        )
        for speed in furthest_first
    }


def _names(name: str, device_type: str) -> bool:
    """`A100-80GB` names an `NVIDIA A100-SXM4-80GB`, and `A10` does not."""
    words, all_words = (set(re.findall(r"[a-z0-9]+", text.lower())) for text in (name, device_type))
    return words <= all_words


def priced_type(device_type: str, names: Iterable[str]) -> str:
    """The name that a price list has for a card, or "" if it has none."""
    fitting = [name for name in names if "+" not in device_type and _names(name, device_type)]
    return max(fitting, key=len, default="")


def quote(tasks: Sequence[Task], vm_types: Sequence[VmType]) -> str:
    """For the cheapest plan that ends as soon as a VM for each job would."""
    from elastrain_planner.planning import make_plan  # it loads Numba, which an idle planner can do without

    order = Order(tuple(tasks), tuple(vm_types))
    plan = one_each = make_plan(order, Options(Algorithm.PER_TASK)).plan
    if len(tasks) > 1:
        plan = make_plan(replace(order, deadline=plan.makespan), Options(time_limit=_SEARCH_SECONDS)).plan
    work = sum((run.end - run.start) * len(run.gpu_indexes) for run in plan.runs)
    saving = one_each.cost - plan.cost
    packed = f", {money(saving)} less than a VM for each" if saving >= 0.005 else ""
    return (
        f"Leasing {count_of(len(plan.leases), 'VM')} for {count_of(len(tasks), 'waiting job')} would cost "
        f"{money(plan.cost)}{packed}. That would take {format_duration(work)} of GPU time off the queue, "
        f"within {format_duration(plan.makespan)}. `elastrain plan --queue` has the details."
    )
