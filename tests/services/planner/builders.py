"""Small orders for the planner's tests."""

from dataclasses import replace

import numpy as np

from elastrain_planner.model import Billing, Order, Quota, SpotRisk, Task, VmType, own_machine

HOUR = 3600
T4 = VmType("t4-1", "T4", 1, 1.0, region="east")
V100 = VmType("v100-1", "V100", 1, 3.0, region="east")
V100_X4 = VmType("v100-4", "V100", 4, 10.0, region="east")


def task(name: str, gpus: int = 1, after: str = "", **hours: float) -> Task:
    return Task(name, {gpu: round(time * HOUR) for gpu, time in hours.items()}, gpus, tuple(after.split()))


def order(*tasks: Task, vm_types=(T4, V100), boot_time: int = 0, **terms) -> Order:
    return Order(tasks, tuple(vm_types), boot_time=boot_time, **terms)


def random_order(seed: int, most_tasks: int = 12) -> Order:
    """Any mix of widths, `after`, billing, quotas, spot prices and limits. Some cannot be met."""
    rng = np.random.default_rng(seed)
    vm_types = [
        VmType(
            f"{gpu}-{gpus}",
            gpu,
            gpus,
            price * gpus * rng.uniform(0.7, 1.3) / (1 + spot),
            "",
            region,
            "",
            spot,
        )
        for gpu, price in (("a", 0.5), ("b", 2.0))
        for gpus in (1, 4)
        for region, spot in (("east", False), ("west", False), ("east", True))
    ]
    widths = [[1], [1, 2, 4], [1, 2, 3]][rng.integers(3)]
    link_odds, longest = rng.choice([0, 0, 0.3]), rng.choice([40, 6000])
    tasks = [
        Task(
            f"t{index}",
            {gpu: int(rng.integers(1, longest)) for gpu in ["a", "b", "ab", "ab"][rng.integers(4)]},
            int(rng.choice(widths)),
            tuple(f"t{earlier}" for earlier in range(index) if rng.random() < link_odds),
        )
        for index in range(rng.integers(1, most_tasks + 1))
    ]
    quotas = [Quota(1), Quota(5, True, gpu_type="b"), Quota(2, region="east"), Quota(1, instance_type="a-4")]
    return Order(
        tuple(tasks[index] for index in rng.permutation(len(tasks))),
        tuple(vm_types),
        deadline=int(rng.uniform(0.5, 5) * longest) if rng.random() < 0.7 else None,
        budget=rng.uniform(0.2, 3) * len(tasks) * longest / HOUR if rng.random() < 0.4 else None,
        billing=Billing.HOURLY if rng.random() < 0.5 else Billing.PER_SECOND,
        boot_time=int(rng.choice([0, 20, 200])),
        quotas=tuple(quota for quota in quotas if rng.random() < 0.2),
        spot_risk=SpotRisk(2 * HOUR, 900) if rng.random() < 0.3 else None,
    )


def with_own_machines(drawn: Order, seed: int) -> Order:
    """Also with a free VM, a task without a GPU, a margin, and outputs small enough to be worth moving."""
    rng = np.random.default_rng(seed)
    longest = max(max(each.runtimes.values()) for each in drawn.tasks)
    own = [
        own_machine(f"own-{n}", "ab"[n % 2], rng.integers(0, longest, rng.integers(1, 5)).tolist())
        for n in range(rng.integers(0, 4))
    ]
    first, *others = (replace(each, output_gb=rng.uniform(0, 5)) for each in drawn.tasks)
    return replace(
        drawn,
        tasks=(replace(first, gpus=0, runtimes={"CPU": longest}), *others),
        vm_types=(
            *drawn.vm_types,
            VmType("free", "a", 1, 0.0, region="east"),
            VmType("plain", "CPU", 0, 0.1),
        ),
        own=tuple(own),
        margin=0.1,
    )
