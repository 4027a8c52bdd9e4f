"""1,000 generated tasks against whole price lists: the time, and the cost beside greedy's and the bound.

python -m benchmarks.planner_scale DATA/prices/*.csv
"""

import argparse
import time
from dataclasses import replace

import numpy as np

from elastrain_planner.files.prices import read_prices
from elastrain_planner.model import Algorithm, Billing, Options, Order, Quota, SpotRisk, Task, TransferPrices
from elastrain_planner.planning import make_plan


def generate_tasks(
    count: int, gpu_prices: dict[str, float], widths: list[int], linked: bool
) -> tuple[Task, ...]:
    """Dearer GPUs are faster, by a factor that differs from task to task. Links form a shallow graph."""
    rng = np.random.default_rng(0)
    tasks = []
    for index in range(count):
        work = min(rng.lognormal(np.log(3000), 1), 15_000)
        runtimes = {
            gpu: int(60 + work / price**0.8 * rng.lognormal(0, 0.3)) for gpu, price in gpu_prices.items()
        }
        earlier = rng.integers(index // 3, size=rng.integers(3)) if linked and index >= 3 else []
        tasks.append(Task(f"t{index}", runtimes, int(rng.choice(widths)), tuple(f"t{i}" for i in earlier)))
    return tuple(tasks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prices", nargs="+")
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--algorithms", type=Algorithm, nargs="+", default=["auto", "gaacoa", "annealing"])
    args = parser.parse_args()
    algorithms = [Algorithm.GREEDY, *map(Algorithm, args.algorithms)]

    vm_types = tuple(vm for source in args.prices for vm in read_prices(source).vm_types)
    on_demand = sorted((vm.usd_per_hour / vm.gpus, vm.gpu_type) for vm in vm_types if not vm.spot)
    gpu_prices = {gpu_type: price for price, gpu_type in reversed(on_demand)}

    def order(widths: list[int], linked: bool = False) -> Order:
        return Order(generate_tasks(args.tasks, gpu_prices, widths, linked), vm_types, deadline=8 * 3600)

    quotas = tuple(Quota(32, counts_gpus=True, gpu_type=gpu_type) for gpu_type in gpu_prices)
    linked = replace(order([1, 1, 2], linked=True), billing=Billing.HOURLY)
    cases = {
        "one GPU each": order([1]),
        "1 to 8 GPUs, hourly, spot": replace(
            order([1, 1, 2, 4, 8]), billing=Billing.HOURLY, spot_risk=SpotRisk()
        ),
        "1 or 2 GPUs, quotas": replace(order([1, 1, 2]), quotas=quotas),
        "`after`, hourly": replace(linked, transfer=TransferPrices(0, 0)),
        "The same, paying to move data": linked,
    }
    print(f"{args.tasks} tasks, {len(vm_types)} offers, {len(gpu_prices)} GPU types, {args.seconds:g} s.\n")
    print(f"| case | one VM a task | {' | '.join(a.value for a in algorithms)} | bound | most CPU seconds |")
    print("| --- " * (4 + len(algorithms)) + "|")
    for name, case in cases.items():
        make_plan(replace(case, tasks=case.tasks[:20]), Options(Algorithm.GREEDY, 1))  # compiles
        answers, seconds = [], []
        for algorithm in algorithms:
            started = time.process_time()
            answers.append(make_plan(case, Options(algorithm, args.seconds), clock=time.process_time))
            seconds.append(time.process_time() - started)
        costs = [f"${answer.plan.cost:.0f}{' (late)' if answer.shortfall else ''}" for answer in answers]
        bound = max(answer.lower_bound for answer in answers)
        row = [name, f"${answers[-1].per_task_cost:.0f}", *costs, f"${bound:.0f}", f"{max(seconds):.1f}"]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
