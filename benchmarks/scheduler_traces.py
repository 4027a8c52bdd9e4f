"""Simulation: every policy on a folder of Pollux's workloads, on 16 nodes of 4 GPUs.

python -m benchmarks.scheduler_traces DATA/pollux workloads [--load 2] [--only tiresias 'lengths known']

`--against COMMIT` adds that commit's policy on the same workloads. Release 0.2 is 9126b95.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks import earlier
from elastrain_gpu_expander.simulation.policies import replay_with
from elastrain_gpu_expander.simulation.report import summarise
from elastrain_gpu_expander.simulation.rules import LIVE, PUBLISHED
from elastrain_gpu_expander.simulation.run import Run
from elastrain_gpu_expander.simulation.trace import TraceJob, read_profiles, read_workload, uniform_nodes

ROWS = [(name, name, PUBLISHED) for name in ("fifo", "optimus", "tiresias")] + [
    (
        f"elastrain: {label}, speeds {'given' if given else 'learnt'}",
        "elastrain",
        rules.knowing(speeds=given, lengths=known),
    )
    for given in (True, False)
    for label, rules, known in [
        ("lengths unknown", PUBLISHED, False),
        ("lengths known", PUBLISHED, True),
        ("live rules", LIVE, True),
    ]
]


def overlaid(workloads: list[list[TraceJob]], load: int) -> list[list[TraceJob]]:
    """Each `load` workloads in a row, submitted over the same hours."""
    return [
        [replace(job, name=f"{n}/{job.name}") for n in range(load) for job in workloads[first + n]]
        for first in range(0, len(workloads) - load + 1, load)
    ]


def slowdown(run: Run) -> float:
    """Against its fastest size on the whole cluster. It is reckoned here, since 0.2's reports lack it."""
    profile = run.trace.profile
    fastest = min(seconds for shape, seconds in profile.step_seconds.items() if shape.workers <= 64)
    return (run.end_seconds - run.trace.submit_seconds) / (profile.total_steps * fastest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds step_times.csv and the sets of workloads")
    parser.add_argument("workloads", help="the set's folder, such as workloads or workloads-realistic")
    parser.add_argument("--load", type=int, default=1, help="how many workloads run at once")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the policies' labels")
    parser.add_argument("--against", metavar="COMMIT")
    arguments = parser.parse_args()
    profiles, nodes = read_profiles(arguments.folder), uniform_nodes(16, 4)
    paths = sorted((arguments.folder / arguments.workloads).glob("*.csv"))
    if not paths:
        parser.error(f"{arguments.folder / arguments.workloads} holds no CSV file")
    if not 1 <= arguments.load <= len(paths):
        parser.error(f"--load must be from 1 to {len(paths)}")
    workloads = overlaid([read_workload(path, profiles) for path in paths], arguments.load)

    columns = "mean (s) | p99 (s) | makespan (s) | resizes a job | fairness | worst slowdown | each mean"
    print(f"| policy | {columns} |\n" + "| --- " * 8 + "|")
    means = {}
    for label, policy, rules in (row for row in ROWS if any(part in row[0] for part in arguments.only)):
        replays = [replay_with(policy, jobs, nodes, rules) for jobs in workloads]
        reports = [summarise(policy, runs, nodes) for runs in replays]
        means[label] = fmean(each.mean_jct_seconds for each in reports)
        cells = [
            label,
            f"{fmean(each.mean_jct_seconds for each in reports):.0f}",
            f"{fmean(each.p99_jct_seconds for each in reports):.0f}",
            f"{fmean(each.makespan_seconds for each in reports):.0f}",
            f"{fmean(each.resizes / len(each.jobs) for each in reports):.1f}",
            f"{fmean(each.fairness for each in reports):.2f}",
            " ".join(f"{max(map(slowdown, runs)):.1f}" for runs in replays),
            " ".join(f"{each.mean_jct_seconds:.0f}" for each in reports),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    if arguments.against:
        same = [str(arguments.folder.resolve()), arguments.workloads, f"--load={arguments.load}"]
        table = earlier.output_at(arguments.against, Path(__file__).resolve(), *same, "--only", *means)
        print(f"\nAt {arguments.against}:\n\n{table}")
        for label, cells in earlier.rows_of(table).items():
            print(f"{label}: {means[label] / float(cells[0]):.3f} of the mean at {arguments.against}")


if __name__ == "__main__":
    main()
