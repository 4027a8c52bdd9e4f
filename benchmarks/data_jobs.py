"""Jobs whose input is JPEG files: what a data worker gains, what more trainers cost, and what a resume takes.

    python benchmarks/data_jobs.py [speed] [cpu] [resume] [--batch 128]

Run it on two idle cores.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import await_size, wait_for
from benchmarks.data_bench import Run, cluster, images
from elastrain import Client

SECONDS = 6


def speed(client: Client, folder: str, batch: int) -> None:
    arguments = "jpegs", "--images", folder, "--batch", batch, "--pin"
    plain = Run(*arguments).plain_steps_per_second(SECONDS, 1)
    run = Run(*arguments).submit(client)
    alone, alone_cores = _rate_and_cores(run)
    run.job.cancel()
    run = Run(*arguments).submit(client, data_workers=1)
    run.await_data_workers(1)
    for thread in psutil.Process(run.job.status().data_workers[0].pid).threads():
        os.sched_setaffinity(thread.id, [sorted(os.sched_getaffinity(0))[1]])
    helped, helped_cores = _rate_and_cores(run)
    run.job.cancel()
    print(f"Steps of {batch} rows a second, with each process pinned to one core")
    print(f"  plain fit {plain:.1f}, a trainer alone {alone:.1f}, with a data worker {helped:.1f}")
    print(f"  with a data worker / alone = {helped / alone:.2f}; / plain fit = {helped / plain:.2f}")
    print(f"  the job got {alone_cores:.2f} cores alone, and {helped_cores:.2f} with the data worker")


def cpu(client: Client, folder: str, batch: int) -> None:
    """The input's CPU is the trainers' CPU for a step, less that for a step on arrays."""
    inputs, per_step = ("arrays", "jpegs", "mixup"), {}
    for trainers in (1, 4):
        run = Run(*inputs, "--images", folder, "--batch", batch).submit(
            client, workers=trainers, logical_workers=4
        )
        for number, name in enumerate(inputs):
            run.set("next", number)
            run.commits.await_more(run.job, 5)
            await_size(run.job, trainers)
            run.commits.await_more(run.job, 15)
            processes = [psutil.Process(worker.pid) for worker in run.job.status().workers]
            steps, seconds = len(run.commits.times()), _cpu_seconds(processes)
            run.commits.await_more(run.job, 10_000 // batch)
            per_step[name, trainers] = (_cpu_seconds(processes) - seconds) / (
                len(run.commits.times()) - steps
            )
        run.job.cancel()
    print(f"CPU for the input of one step of {batch} rows")
    for name, how in [("jpegs", "maps of rows"), ("mixup", "with a map of batches")]:
        one, four = (per_step[name, trainers] - per_step["arrays", trainers] for trainers in (1, 4))
        print(f"  {how:<32} 4 trainers / 1 = {four * 1000:.1f} / {one * 1000:.1f} ms = {four / one:.2f}")


def resume(client: Client, folder: str, batch: int) -> None:
    run, seconds = Run("jpegs", "--images", folder, "--batch", batch), {}
    run.set("hold", 10)
    run.submit(client)
    for step, next_hold in [(10, 1000), (1000, 0)]:
        wait_for(run.job, lambda step=step: len(run.commits.times()) >= step)
        run.job.pause(wait=False)
        time.sleep(1)  # for the signal to arrive, so that no further step is taken
        run.set("hold", next_hold)
        wait_for(run.job, lambda: run.job.status().state == "paused" and not run.job.status().workers)
        stopped_at, began = len(run.commits.times()), time.time()
        run.job.resume()
        run.commits.await_more(run.job, 1)
        seconds[stopped_at] = run.commits.times()[stopped_at] - began
    run.job.cancel()
    (early, first), (late, second) = seconds.items()
    print("From `resume` to the next step")
    print(f"  at step {late} / at step {early} = {second:.2f} / {first:.2f} s = {second / first:.2f}")


def _rate_and_cores(run: Run) -> tuple[float, float]:
    run.commits.await_more(run.job, 20)
    status = run.job.status()
    processes = [psutil.Process(worker.pid) for worker in status.workers + status.data_workers]
    seconds = _cpu_seconds(processes)
    return run.steps_per_second(SECONDS, 0), (_cpu_seconds(processes) - seconds) / SECONDS


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main() -> None:
    parts = {each.__name__: each for each in (speed, cpu, resume)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=[*parts, []], metavar="PART")
    parser.add_argument("--batch", type=int, default=128)
    args = parser.parse_args()
    with images() as folder, cluster(slots=4, cpus=8) as client:
        for name in args.parts or parts:
            parts[name](client, folder, args.batch)


if __name__ == "__main__":
    main()
