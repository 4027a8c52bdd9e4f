"""The planner's types as gRPC messages, and back."""

import math

from google.protobuf.duration_pb2 import Duration

from elastrain.base.errors import InvalidInputError
from elastrain.v1 import planner_pb2
from elastrain_planner import model


def _seconds(duration: Duration) -> int:
    return math.ceil(duration.seconds + duration.nanos / 1e9)


def order_of(request: planner_pb2.PlanLeasesRequest) -> model.Order:
    if request.billing not in planner_pb2.Billing.values():
        raise InvalidInputError(f"billing: {request.billing} is no known way of billing.")
    hourly = request.billing == planner_pb2.BILLING_HOURLY
    return model.Order(
        tasks=tuple(map(task_of, request.tasks)),
        vm_types=tuple(map(vm_type_of, request.vm_types)),
        deadline=request.deadline.seconds if request.HasField("deadline") else None,
        budget=request.budget_usd if request.HasField("budget_usd") else None,
        billing=model.Billing.HOURLY if hourly else model.Billing.PER_SECOND,
        boot_time=_seconds(request.boot_time) if request.HasField("boot_time") else model.Order.boot_time,
        quotas=tuple(_quota(quota, f"quotas[{index}]") for index, quota in enumerate(request.quotas)),
        regions=tuple(request.regions),
        spot_risk=_spot_risk(request.spot_risk) if request.HasField("spot_risk") else None,
        margin=request.margin if request.HasField("margin") else model.DEFAULT_MARGIN,
        transfer=model.TransferPrices(**{key.name: usd for key, usd in request.transfer_prices.ListFields()}),
    )


def task_of(task: planner_pb2.PlanTask) -> model.Task:
    runtimes = {gpu_type: _seconds(task.runtimes[gpu_type]) for gpu_type in sorted(task.runtimes)}
    return model.Task(
        task.name,
        runtimes,
        0 if task.no_gpu else task.gpus or 1,
        tuple(task.after),
        tuple(task.command),
        output_gb=task.output_gb if task.HasField("output_gb") else model.Task.output_gb,
    )


def vm_type_of(vm: planner_pb2.VmType) -> model.VmType:
    return model.VmType(
        vm.instance_type, vm.gpu_type, vm.gpus, vm.usd_per_hour, vm.cloud, vm.region, vm.zone, vm.spot
    )


def _quota(quota: planner_pb2.VmQuota, place: str) -> model.Quota:
    if not quota.HasField("limit"):
        raise InvalidInputError(f"{place} has no limit. Set max_vms or max_gpus.")
    return model.Quota(
        limit=quota.max_gpus or quota.max_vms,
        counts_gpus=quota.HasField("max_gpus"),
        cloud=quota.cloud,
        region=quota.region,
        instance_type=quota.instance_type,
        gpu_type=quota.gpu_type,
        place=place,
    )


def _spot_risk(risk: planner_pb2.SpotRisk) -> model.SpotRisk:
    return model.SpotRisk(**{field.name: _seconds(duration) for field, duration in risk.ListFields()})


def options_of(request: planner_pb2.PlanLeasesRequest) -> model.Options:
    if request.algorithm not in planner_pb2.PlanAlgorithm.values():
        raise InvalidInputError(f"algorithm: {request.algorithm} is no known algorithm.")
    name = planner_pb2.PlanAlgorithm.Name(request.algorithm or planner_pb2.PLAN_ALGORITHM_AUTO)
    limit = request.time_limit
    return model.Options(
        algorithm=model.Algorithm[name.removeprefix("PLAN_ALGORITHM_")],
        time_limit=limit.seconds + limit.nanos / 1e9 if request.HasField("time_limit") else None,
        iterations=request.iterations or None,
        seed=request.seed,
        front=request.include_front,
    )


def plan_message(plan: model.Plan) -> planner_pb2.LeasePlan:
    leases = [
        planner_pb2.PlannedLease(
            id=lease.id,
            vm_type=planner_pb2.VmType(**vars(lease.vm_type)),
            start=Duration(seconds=lease.start),
            end=Duration(seconds=lease.end),
            cost_usd=lease.cost,
        )
        for lease in plan.leases
    ]
    tasks = [
        planner_pb2.PlannedTask(
            name=run.task,
            lease=run.lease,
            start=Duration(seconds=run.start),
            end=Duration(seconds=run.end),
            gpu_indexes=run.gpu_indexes,
        )
        for run in plan.runs
    ]
    return planner_pb2.LeasePlan(
        cost_usd=plan.cost,
        makespan=Duration(seconds=plan.makespan),
        leases=leases,
        tasks=tasks,
        transfer_cost_usd=plan.transfer_cost,
    )


def request_message(order: model.Order, options: model.Options) -> planner_pb2.PlanLeasesRequest:
    """With only the VM types that a plan could lease, and the quotas on those."""
    vm_types = [vm for vm in order.usable_vm_types() if not isinstance(vm, model.OwnMachine)]
    request = planner_pb2.PlanLeasesRequest(
        vm_types=[planner_pb2.VmType(**vars(vm)) for vm in vm_types],
        deadline=None if order.deadline is None else Duration(seconds=order.deadline),
        budget_usd=order.budget,
        margin=order.margin,
        transfer_prices=planner_pb2.TransferPrices(**vars(order.transfer)),
        billing=planner_pb2.Billing.Value(f"BILLING_{order.billing.name}"),
        boot_time=Duration(seconds=order.boot_time),
        algorithm=planner_pb2.PlanAlgorithm.Value(f"PLAN_ALGORITHM_{options.algorithm.name}"),
    )
    for task in order.tasks:
        runtimes = {name: Duration(seconds=seconds) for name, seconds in task.runtimes.items()}
        if not task.gpus:  # the launch loop looks a runtime up by its VM's type of GPU
            named = {vm.gpu_type.casefold(): vm.gpu_type for vm in vm_types}.values()
            runtimes = {name: Duration(seconds=time) for name in named if (time := task.runtime_on(name))}
        request.tasks.add(
            name=task.name,
            gpus=task.gpus,
            no_gpu=not task.gpus,
            runtimes=runtimes,
            after=task.after,
            output_gb=task.output_gb,
        )
    for quota in order.quotas:
        if any(map(quota.matches, vm_types)):
            names = {key: getattr(quota, key) for key in ("cloud", "region", "instance_type", "gpu_type")}
            request.quotas.add(**names, **{"max_gpus" if quota.counts_gpus else "max_vms": quota.limit})
    if order.spot_risk:
        request.spot_risk.interruption_interval.seconds = order.spot_risk.interruption_interval
        request.spot_risk.checkpoint_interval.seconds = order.spot_risk.checkpoint_interval
    return request
