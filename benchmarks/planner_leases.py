"""The planner's algorithms on the lease cases, with equal CPU time, against the best plans known.

python -m benchmarks.planner_leases DATA/lease [--plot leases.png]
"""

import argparse
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

from benchmarks.planner_cases import lease_order, mean_and_error, read_rows
from benchmarks.planner_plots import plot_convergence
from elastrain_planner.model import Algorithm, Answer, Options, Order
from elastrain_planner.planning import Watcher, make_plan

PLOTTED = ("bag100-single-hour", "bag100-big-second", "short100-big-second")
ROUNDING = 1e-4  # of the reference costs


@dataclass
class Recorder(Watcher):
    time_limit: float
    curve: list[tuple[float, float]] = field(default_factory=list)

    def searching(self, share_of_time: float, least_cost: float | None) -> None:
        if least_cost is not None:
            self.curve.append((share_of_time * self.time_limit, least_cost))


def run(order: Order, algorithm: Algorithm, seconds: float, seed: int) -> tuple[Answer, Recorder]:
    recorder = Recorder(seconds)
    answer = make_plan(order, Options(algorithm, seconds, seed=seed), recorder, time.process_time)
    assert not answer.shortfall, answer.shortfall
    return answer, recorder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="task lists, vm_types.csv and reference.csv")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--algorithms", type=Algorithm, nargs="+", default=["auto", "gaacoa", "annealing"])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    algorithms = list(map(Algorithm, args.algorithms))

    print(f"Mean % above the best known, at most {args.seconds:g} s each, {args.seeds} seeds.\n")
    print(f"| case | best known | greedy | {' | '.join(a.value for a in algorithms)} | our bound |")
    print("| --- " * (4 + len(algorithms)) + "|")
    means: dict[Algorithm, list[float]] = {algorithm: [] for algorithm in algorithms}
    worse_than_greedy, panels = [], {}
    for case in read_rows(args.folder / "reference.csv"):
        if not any(part in case["case"] for part in args.only):
            continue
        order, known = lease_order(args.folder, case), float(case["best_known_usd"])
        greedy = min(float(case["greedy_insert_usd"]), float(case["greedy_pack_usd"]))

        def above(cost: float, known: float = known) -> float:
            return round(100 * (cost / known - 1), 3) + 0.0

        cells, bounds = [], []
        # In turns, so that a change in the machine's speed falls on all alike.
        turns = [[run(order, each, args.seconds, seed) for each in algorithms] for seed in range(args.seeds)]
        for algorithm, runs in zip(algorithms, zip(*turns, strict=True), strict=True):
            costs = [answer.plan.cost for answer, _ in runs]
            bounds += [answer.lower_bound for answer, _ in runs]
            means[algorithm].append(above(mean(costs)))
            cells.append(mean_and_error(list(map(above, costs))))
            if max(costs) > greedy + ROUNDING:
                worse_than_greedy.append(f"{algorithm.value} on {case['case']}")
            if case["case"] in PLOTTED:
                curves = [[(at, above(cost)) for at, cost in recorder.curve] for _, recorder in runs]
                panels.setdefault(case["case"], {})[algorithm.value] = curves
        assert max(bounds) <= known + ROUNDING, "the bound is above a known plan"
        row = [case["case"], f"${known:.2f}", f"{above(greedy):.2f}", *cells, f"{above(min(bounds)):.2f}"]
        print(f"| {' | '.join(row)} |", flush=True)
    print(f"| mean | | | {' | '.join(f'{mean(means[algorithm]):.3f}' for algorithm in algorithms)} | |")
    print(f"\nWorse than greedy: {', '.join(worse_than_greedy) or 'none'}.")
    if args.plot:
        plot_convergence(args.plot, panels, "CPU seconds", "% above the best known")

    for case in read_rows(args.folder / "reference_dag.csv"):
        if any(part in case["tasks"] for part in args.only):
            order = lease_order(args.folder, case)
            answers = {algorithm: run(order, algorithm, args.seconds, 0)[0] for algorithm in algorithms}
            costs = ", ".join(f"{name.value} ${answer.plan.cost:.2f}" for name, answer in answers.items())
            bound = min(answer.lower_bound for answer in answers.values())
            print(f"{case['tasks']}: best unpacked ${case['optimum_usd']}; {costs}; bound ${bound:.2f}.")


if __name__ == "__main__":
    main()
