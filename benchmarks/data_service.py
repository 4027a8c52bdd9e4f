"""Batches a second, and CPU for each, against tf.data service with as many workers.

    python benchmarks/data_service.py [--workers 2]

The consumer only takes batches of decoded and augmented JPEG files. CPU is that of all processes. The service
runs with dynamic sharding, which gives each element once, and at its cheapest: unsharded and uncompressed.
Each figure is the median of three rounds. TensorFlow's servers listen on all interfaces meanwhile.
"""

import argparse
import contextlib
import itertools
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
sys.path.insert(0, str(Path(__file__).parent / "workload"))

os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"

import data_pipelines
import keras
import tensorflow as tf

from benchmarks.bench import WORKLOAD
from benchmarks.data_bench import images
from elastrain_runtime.core.link import Link
from elastrain_runtime.data.makers import Makers
from elastrain_runtime.frameworks.keras.inputs.batches import Input, Place
from elastrain_runtime.frameworks.keras.inputs.opening import Inputs

BATCHES = 120
service = tf.data.experimental.service


def ours(folder: str, makers: Makers) -> Iterator[object]:
    keras.utils.set_random_seed(0)
    given = Input(data_pipelines.jpegs(folder), None, None, None, None)
    with contextlib.closing(Inputs(given, None, 0, 1, True, makers)) as inputs:
        for index in itertools.count():
            yield inputs.training.batch(Place(0, index, 0, index))


def theirs(folder: str, target: str, policy: object, compression: str | None) -> Iterator[object]:
    distribute = service.distribute(policy, target, compression=compression)
    yield from data_pipelines.jpegs(folder).apply(distribute).prefetch(tf.data.AUTOTUNE)


def measure(batches: Iterator[object], processes: list[psutil.Process]) -> tuple[float, float]:
    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    with contextlib.closing(batches):
        for _ in range(40):
            next(batches)
        began, cpu = time.monotonic(), cpu_seconds()
        for _ in range(BATCHES):
            next(batches)
        result = BATCHES / (time.monotonic() - began), (cpu_seconds() - cpu) / BATCHES
    while are_busy(processes):  # the service's workers go on prefetching for a moment
        pass
    return result


def are_busy(processes: list[psutil.Process]) -> bool:
    return any(process.cpu_percent(0.1) > 20 for process in processes[1:])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=2)
    count = parser.parse_args().workers

    dispatcher = service.DispatchServer()
    with images() as folder, contextlib.ExitStack() as stack:
        makers, workers = Makers(), []
        for near, far in (socket.socketpair() for _ in range(count)):
            target = dispatcher.target.removeprefix("grpc://")
            command = [sys.executable, "data_serve.py", str(far.fileno()), target]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "pass_fds": [far.fileno()]}
            workers.append(subprocess.Popen(command, cwd=WORKLOAD, **pipes))
            stack.callback(workers[-1].kill)
            workers[-1].stdout.readline()
            makers.add(Link(near), is_data_worker=True)
        processes = [psutil.Process(), *(psutil.Process(worker.pid) for worker in workers)]
        readers = {
            "data workers": lambda: ours(folder, makers),
            "service, dynamic": lambda: theirs(
                folder, dispatcher.target, service.ShardingPolicy.DYNAMIC, "AUTO"
            ),
            "service, unsharded": lambda: theirs(folder, dispatcher.target, service.ShardingPolicy.OFF, None),
        }
        rounds = [[measure(read(), processes) for read in readers.values()] for _ in range(3)]

    print(f"With {count} workers")
    for name, results in zip(readers, zip(*rounds, strict=True), strict=True):
        rate, cpu = map(statistics.median, zip(*results, strict=True))
        print(f"  {name:<24} {rate:5.1f} batches a second, {cpu * 1000:5.1f} ms of CPU each")


if __name__ == "__main__":
    main()
