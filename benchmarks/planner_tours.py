"""GAACOA against plain GA and plain ACO on TSPLIB, with equal CPU time, and against the optimum.

python -m benchmarks.planner_tours DATA/tsplib [--plot tours.png]
"""

import argparse
import math
import time
from pathlib import Path
from statistics import mean, median

import numpy as np

from benchmarks.planner_cases import Cities, mean_and_error, read_tsplib
from benchmarks.planner_plots import plot_convergence
from elastrain_planner.search.algorithms import Search, ant_colony, gaacoa, genetic
from elastrain_planner.search.race import Race
from elastrain_planner.tours.problem import TourProblem

SEARCHES = {"GAACOA": gaacoa, "GA": genetic, "ACO": ant_colony}
PLOTTED = ("kroA100", "lin318", "pr1002")


def run(search: Search, problem: TourProblem, cities: Cities, seconds: float, seed: int) -> Race:
    race = Race(seconds, good_enough=cities.optimum, clock=time.process_time)
    search(problem, race, np.random.default_rng(seed), ())
    tour = race.best.genes
    assert sorted(tour) == list(range(len(cities.distance)))
    assert cities.distance[tour, np.roll(tour, 1)].sum() == race.best.cost
    return race


def excess(cost: float, cities: Cities) -> float:
    return 100 * (cost / cities.optimum - 1)


def iterations_to(races: list[Race], length: float) -> float:
    return median(
        next((m.iteration for m in race.milestones if m.cost <= length), math.inf) for race in races
    )


def compare(instances: list[Cities], local_search: bool, seconds: float, seeds: int) -> dict:
    """Prints the table, and returns the curves to plot."""
    print(f"\n{'With' if local_search else 'Without'} local search, {seconds:g} s each, {seeds} seeds.")
    print("Mean % above the optimum, and median iterations to reach the baseline's median tour.\n")
    print("| instance | GAACOA | GA | ACO | iterations: GAACOA / GA | GAACOA / ACO | GAACOA loses on |")
    print("| --- " * 7 + "|")
    panels = {}
    for cities in instances:
        problem = TourProblem(cities.distance, local_search)
        races: dict[str, list[Race]] = {name: [] for name in SEARCHES}
        for seed in range(seeds):  # in turns, so that a change in the machine's speed falls on all alike
            for name, search in SEARCHES.items():
                races[name].append(run(search, problem, cities, seconds, seed))
        above = {name: [excess(race.best.cost, cities) for race in races[name]] for name in races}
        means = {name: mean(values) for name, values in above.items()}
        cells, losses = list(map(mean_and_error, above.values())), []
        for baseline in ("GA", "ACO"):
            length = median(race.best.cost for race in races[baseline])
            ours, theirs = iterations_to(races["GAACOA"], length), iterations_to(races[baseline], length)
            cells.append(f"{ours:g} / {theirs:g}".replace("inf", "never"))
            if means["GAACOA"] > means[baseline]:
                losses.append(f"length to {baseline}")
            elif ours > theirs:
                losses.append(f"iterations to {baseline}")
        print(f"| {cities.name} | {' | '.join(cells)} | {', '.join(losses)} |", flush=True)
        if cities.name in PLOTTED:
            panels[f"{cities.name}, {'with' if local_search else 'no'} local search"] = {
                name: [
                    [(m.iteration, excess(m.cost, cities)) for m in race.milestones] for race in races[name]
                ]
                for name in races
            }
    return panels


def against_the_optimum(instances: list[Cities], seconds: float, seeds: int) -> None:
    print(f"\nGAACOA with local search, at most {seconds:g} s, {seeds} seeds.\n")
    print("| instance | mean % above the optimum | worst | mean seconds to its best |\n" + "| --- " * 4 + "|")
    for cities in instances:
        problem = TourProblem(cities.distance)
        races = [run(gaacoa, problem, cities, seconds, seed) for seed in range(seeds)]
        above = [excess(race.best.cost, cities) for race in races]
        found_at = mean(race.milestones[-1].seconds for race in races)
        print(f"| {cities.name} | {mean(above):.2f} | {max(above):.2f} | {found_at:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="TSPLIB files, and optima.csv")
    parser.add_argument("--seeds", type=int, default=10, help="with local search")
    parser.add_argument("--other-seeds", type=int, default=3, help="without it, and against the optimum")
    parser.add_argument("--compare-seconds", type=float, default=1)
    parser.add_argument("--seconds", type=float, default=10, help="against the optimum")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--compare-only", action="store_true", help="only the first table")
    parser.add_argument("--least-cities", type=int, default=0)
    args = parser.parse_args()

    instances = [each for each in read_tsplib(args.folder) if len(each.distance) >= args.least_cities]
    gaacoa(
        TourProblem(instances[0].distance), Race(math.inf, iterations=10), np.random.default_rng(0)
    )  # compiles
    panels = compare(instances, True, args.compare_seconds, args.seeds)
    if args.compare_only:
        return
    panels |= compare(instances, False, args.compare_seconds, args.other_seeds)
    if args.plot:
        plot_convergence(args.plot, panels, "iteration", "% above the optimum")
    against_the_optimum(instances, args.seconds, args.other_seeds)


if __name__ == "__main__":
    main()
