"""A job bound by slow reads, at fixed numbers of data workers and scaling by itself from 0.

    python benchmarks/data_scaling.py [--times 12]

A read is a sleep, and so is most of a step, as if it ran on a GPU. That lets two cores stand in for a dozen.
Every process reads one element at a time, and a batch takes as long to read as TIMES steps.
"""

import argparse
import itertools
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import wait_for
from benchmarks.data_bench import Run, cluster
from elastrain import Client

BATCH = 32
DEVICE_SECONDS = 0.04
STEADY_SECONDS = 12


def fixed(client: Client, options: tuple[object, ...], counts: list[int]) -> dict[int, float]:
    rates = {}
    for count in counts:
        run = Run("delayed", *options).submit(client, data_workers=count)
        run.await_data_workers(count)
        rates[count] = run.steps_per_second(3, warm_up_steps=max(6 * count, 1))
        run.job.cancel()
    return rates


def scaling(client: Client, run: Run, most: int) -> tuple[float, list[int], float]:
    """Its speed once the number has held for a while, each number on the way, and when it got there."""
    run.submit(client, data_workers=f"0..{most}")
    run.commits.await_more(run.job, 1)
    began = changed = time.time()
    counts = [0]

    def is_steady() -> bool:
        nonlocal changed
        status = run.job.status()
        counts.append(len(status.data_workers) + len(status.standby_data_workers))
        if counts[-1] != counts[-2] or status.standby_data_workers:
            changed = time.time()
        return time.time() - changed > STEADY_SECONDS

    wait_for(run.job, is_steady)
    times = run.commits.times(time.time() - STEADY_SECONDS / 2)
    run.job.cancel()
    return (
        (len(times) - 1) / (times[-1] - times[0]),
        [n for n, _ in itertools.groupby(counts)],
        changed - began,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--times", type=int, default=12)
    times = parser.parse_args().times

    with cluster(slots=1, cpus=times + 8) as client:
        run = Run("cached", "--device-seconds", DEVICE_SECONDS).submit(client)
        cached = run.steps_per_second(3)
        run.job.cancel()
        delay = times / cached / BATCH
        options = "--delay", delay, "--device-seconds", DEVICE_SECONDS
        plain = Run("autotuned", *options).plain_steps_per_second(3, warm_up_seconds=2)
        print(f"Steps a second, with a delay of {delay * 1000:.1f} ms for each element")
        print(f"  on cached input {cached:.1f}; plain tf.data with AUTOTUNE {plain:.1f}", flush=True)

        counts = sorted({1, times // 2, times})
        rates = fixed(client, options, counts)
        for count, rate in rates.items():
            gain = rate * BATCH * delay
            print(
                f"  {count:2} data workers {rate:5.1f}, {gain:4.1f} times what one process can read",
                flush=True,
            )
        best = min(count for count, rate in rates.items() if rate >= 0.97 * max(rates.values()))

        rate, numbers, seconds = scaling(client, Run("delayed", *options), times + 4)
        print(f"  scaling by itself {rate:.1f}, {rate / cached:.0%} of the speed on cached input")
        print(f"  it went through {numbers} in {seconds:.0f} s; the best fixed number is {best}")


if __name__ == "__main__":
    main()
