"""A search's time to its end when its survivors grow, against when they keep one worker.

python benchmarks/search_growth.py slots
python benchmarks/search_growth.py simulated

On slots, a real cluster runs trials that sleep through their epochs, since slots share the machine's cores.
The simulation has 16 GPUs and the real scheduler. In both, a tenth of a step does not get faster.
"""

import argparse
import random
import shutil
import statistics
import tempfile
import time

from bench import WORKLOAD, cluster

from elastrain import Client
from elastrain.base import search_space
from elastrain.v1.search_pb2 import Search
from elastrain_gpu_expander.model.throughput import Shape
from elastrain_gpu_expander.simulation.policies import replay_with
from elastrain_gpu_expander.simulation.rules import LIVE
from elastrain_gpu_expander.simulation.trace import DEVICE_TYPE, Profile, TraceJob, uniform_nodes
from elastrain_job_manager.domain.tuner import Tuner

TRIALS, EPOCHS, SERIAL_SHARE = 32, 50, 0.1
SIMULATED_STEPS_AN_EPOCH = 60  # of a second each, on one GPU


def on_slots(client: Client, workdir: str, workers: str) -> float:
    began = time.monotonic()
    search = client.submit_search(
        {"quality": "0.0..1.0"},
        "python paced_trial.py",
        trials=16,
        at_once=8,
        stop_early="val_loss",
        workers=workers,
        resize="restart",
        seed=1,
        workdir=workdir,
    )
    jobs, best = search.wait(), search.ranking().best
    seconds, survivors = time.monotonic() - began, [job for job in jobs if job.state == "succeeded"]
    sizes = [max((each.to_workers for each in job.resizes), default=1) for job in survivors]
    print(f"workers {workers}: {seconds:.0f} s; survivors reached {sizes}; best {best.metrics}", flush=True)
    return seconds


def epochs_of_trials(seed: int) -> list[int]:
    """How far the real early stopping lets each trial get, when 16 at a time report in step."""
    search = Search(axes=[search_space.read_axis("quality", "0.0..1.0")], min_reports=2)
    tuner, noise, epochs, running = Tuner(search, seed), random.Random(seed), {}, {}
    while running or len(epochs) < TRIALS:
        while len(running) < 16 and len(epochs) < TRIALS:
            number, values = tuner.propose()
            running[number], epochs[number] = float(values["quality"]), 0
        for number, quality in list(running.items()):
            epochs[number] += 1
            loss = quality + 1 / epochs[number] + noise.gauss(0, 0.02)
            if epochs[number] == EPOCHS:
                tuner.finish(number, loss)
            elif tuner.should_stop(number, epochs[number], loss):
                tuner.abandon(number, was_stopped_early=True)
            else:
                continue
            del running[number]
    return list(epochs.values())


def simulated(epochs: list[int], sizes: list[int]) -> float:
    speeds = {
        Shape(DEVICE_TYPE, size, nodes): SERIAL_SHARE + (1 - SERIAL_SHARE) / size
        for size in sizes
        for nodes in range(1, size + 1)
    }
    jobs = [
        TraceJob(f"{number:02}", 0, 1, Profile(count * SIMULATED_STEPS_AN_EPOCH, speeds), "searcher")
        for number, count in enumerate(epochs)
    ]
    runs = replay_with("elastrain", jobs, uniform_nodes(4, 4), LIVE.knowing(speeds=False, lengths=False))
    return max(run.end_seconds for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("where", choices=["slots", "simulated"])
    if parser.parse_args().where == "slots":
        with tempfile.TemporaryDirectory() as workdir, cluster(8) as client:
            shutil.copy(WORKLOAD / "paced_trial.py", workdir)
            fixed, growing = (on_slots(client, workdir, workers) for workers in ("1", "1..4"))
        return print(f"ratio {growing / fixed:.2f}")
    ratios = []
    for seed in range(10):
        epochs = epochs_of_trials(seed)
        ratios.append(simulated(epochs, [1, 2, 4]) / simulated(epochs, [1]))
    return print(
        f"ratio, of 10: median {statistics.median(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}"
    )


if __name__ == "__main__":
    main()
