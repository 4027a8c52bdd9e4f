"""Simulation: how much of a cluster's GPUs our placement fills, on Alibaba's 2023 trace.

python -m benchmarks.packing DATA/alibaba

The protocol is that of Weng et al. (ATC 2023): the pods and random copies of them, up to 130% of the GPUs,
arrive one at a time in random order. Nothing leaves, and what does not fit is dropped.
"""

import argparse
import csv
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from elastrain_gpu_expander.model.free_capacity import FreeCapacity
from elastrain_gpu_expander.model.occupancy import Occupancy
from elastrain_gpu_expander.model.snapshot import Device, Job, Node

# The trace counts thousandths of a GPU and of a CPU. Here they stand for bytes and for CPUs.
CARD = 1000
LOAD = 1.3
ARRIVALS_A_SNAPSHOT = 500

Placer = Callable[[Sequence[Node], Sequence[Job]], Iterator[Job]]
"""Yields the pods that it places."""


def read_trace(folder: Path) -> tuple[list[Node], list[Job]]:
    with (folder / "openb_node_list_gpu_node.csv").open(newline="") as file:
        nodes = [
            Node(
                row["sn"],
                int(row["cpu_milli"]),
                tuple(Device(f"{row['sn']}/{n}", row["model"], CARD) for n in range(int(row["gpu"]))),
                memory_bytes=int(row["memory_mib"]),
            )
            for row in csv.DictReader(file)
        ]
    with (folder / "openb_pod_list_default.csv").open(newline="") as file:
        pods = [
            Job(
                row["name"],
                "",
                gpus=int(row["num_gpu"]),
                cpus=max(int(row["cpu_milli"]), 1),
                memory_bytes=int(row["memory_mib"]),
                needed_bytes=int(row["gpu_milli"]) % CARD,
            )
            for row in csv.DictReader(file)
        ]
    return nodes, pods


def gpus_of(pod: Job) -> float:
    return pod.gpus * (pod.needed_bytes or CARD) / CARD


def arrivals(pods: Sequence[Job], capacity: int, seed: int) -> list[Job]:
    rng, asked = random.Random(seed), sum(map(gpus_of, pods))
    stream = rng.sample(pods, len(pods))
    while (asked := asked + gpus_of(copy := rng.choice(pods))) <= LOAD * capacity:
        stream.append(replace(copy, id=f"copy-{len(stream)}"))
    return stream


def ours(nodes: Sequence[Node], pods: Sequence[Job], *, pack: bool, jobs_per_card: int) -> Iterator[Job]:
    """The expander's search. All that it knows of the trace is the pods placed before its last snapshot."""
    types, placed = {device.type for node in nodes for device in node.devices}, list[Job]()
    for first in range(0, len(pods), ARRIVALS_A_SNAPSHOT):
        room = FreeCapacity(nodes, placed, Occupancy(placed, jobs_per_card), pack=pack)
        for pod in pods[first : first + ARRIVALS_A_SNAPSHOT]:
            if layout := room.find(pod, 1, types):
                placed.append(replace(pod, workers=tuple(room.take(pod, layout, types))))
                yield placed[-1]
    check(nodes, placed)


def check(nodes: Sequence[Node], placed: Sequence[Job]) -> None:
    """Independently of the search's own books."""
    left = {(node.name, "cpus"): node.cpus for node in nodes}
    left |= {(node.name, "memory"): node.memory_bytes for node in nodes}
    left |= {(node.name, device.id): CARD for node in nodes for device in node.devices}
    for pod in placed:
        (worker,) = pod.workers
        if len(set(worker.device_ids)) != pod.gpus:
            raise SystemExit(f"{pod.id} asked for {pod.gpus} GPUs, and got {worker.device_ids}.")
        left[worker.node, "cpus"] -= pod.cpus
        left[worker.node, "memory"] -= pod.memory_bytes
        for device_id in worker.device_ids:
            left[worker.node, device_id] -= pod.needed_bytes or CARD
    if over := [key for key, amount in left.items() if amount < 0]:
        raise SystemExit(f"More was placed than there is: {over[:3]}")


def best_fit(nodes: Sequence[Node], pods: Sequence[Job], *, whole_cards: bool = False) -> Iterator[Job]:
    """The node with the least left, where CPUs and GPUs count half each, and there the fullest cards."""
    cpus, memory = np.array([[node.cpus, node.memory_bytes] for node in nodes]).T
    widest, most_cpus = max(len(node.devices) for node in nodes), cpus.max()
    cards = np.array([[CARD * (n < len(node.devices)) for node in nodes] for n in range(widest)])
    for pod in pods:
        need = CARD if whole_cards else pod.needed_bytes or CARD
        fits = (cpus >= pod.cpus) & (memory >= pod.memory_bytes) & ((cards >= need).sum(axis=0) >= pod.gpus)
        if fits.any():
            best = np.where(fits, cpus / most_cpus + cards.sum(axis=0) / (widest * CARD), np.inf).argmin()
            usable = [n for n in cards[:, best].argsort() if cards[n, best] >= need]
            cards[usable[: pod.gpus], best] -= need
            cpus[best] -= pod.cpus
            memory[best] -= pod.memory_bytes
            yield pod


ROWS: dict[str, Placer] = {
    "whole cards, by best fit": partial(best_fit, whole_cards=True),
    "best fit": best_fit,
    "elastrain, spread": partial(ours, pack=False, jobs_per_card=CARD),
    "elastrain, pack": partial(ours, pack=True, jobs_per_card=CARD),
    "elastrain, pack, 4 jobs a card": partial(ours, pack=True, jobs_per_card=4),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the trace's lists of nodes and of pods")
    parser.add_argument("--seeds", type=int, default=10, choices=range(2, 101), metavar="2..100")
    arguments = parser.parse_args()
    try:
        nodes, pods = read_trace(arguments.folder)
    except (OSError, KeyError, TypeError, ValueError) as error:
        parser.error(f"{arguments.folder} does not hold the trace: {error!r}")
    capacity = sum(len(node.devices) for node in nodes)
    streams = [arrivals(pods, capacity, seed) for seed in range(arguments.seeds)]

    print("| placement | GPUs allocated | standard deviation | CPU time for a pod |\n" + "| --- " * 4 + "|")
    for label, place in ROWS.items():
        began = time.process_time()
        filled = [100 * sum(map(gpus_of, place(nodes, stream))) / capacity for stream in streams]
        each = (time.process_time() - began) / sum(map(len, streams))
        print(f"| {label} | {fmean(filled):.2f}% | {stdev(filled):.2f} | {each * 1000:.2f} ms |", flush=True)


if __name__ == "__main__":
    main()
