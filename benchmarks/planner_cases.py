"""Reads the planner's benchmark data: TSPLIB instances, and lease cases with their reference costs."""

import csv
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from elastrain_planner.model import Billing, Order, Quota, Task, VmType


@dataclass(frozen=True)
class Cities:
    name: str
    distance: np.ndarray
    optimum: int


def mean_and_error(values: list[float]) -> str:
    """With the standard error, which shows whether a difference is more than the luck of the seeds."""
    error = f" ± {statistics.stdev(values) / len(values) ** 0.5:.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{error}"


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_tsplib(folder: Path) -> list[Cities]:
    instances = []
    for row in read_rows(folder / "optima.csv"):
        distance = parse_distances((folder / f"{row['name']}.tsp").read_text())
        cities = np.arange(len(distance))
        if distance[cities, np.roll(cities, 1)].sum() != int(row["file_order_tour_length"]):
            raise ValueError(f"{row['name']} was misread: the tour 1, 2, ..., n has another length.")
        instances.append(Cities(row["name"], distance, int(row["optimum"])))
    return instances


def parse_distances(text: str) -> np.ndarray:
    header = dict(re.findall(r"(\w+) *: *(\S+)", text))
    count, kind = int(header["DIMENSION"]), header["EDGE_WEIGHT_TYPE"]
    section = re.search(r"(?:NODE_COORD|EDGE_WEIGHT)_SECTION([-+.\de\s]+)", text)[1]
    numbers = np.array(section.split(), float)
    if kind == "EXPLICIT":
        upper = np.zeros((count, count))
        skipped_diagonals = {"UPPER_ROW": 1, "UPPER_DIAG_ROW": 0}[header["EDGE_WEIGHT_FORMAT"]]
        upper[np.triu_indices(count, skipped_diagonals)] = numbers
        return (upper + upper.T).astype(np.int32)
    points = numbers.reshape(count, 3)[:, 1:]
    if kind == "GEO":
        latitude, longitude = (3.141592 * (np.trunc(points) + (points - np.trunc(points)) * 5 / 3) / 180).T
        across = np.cos(np.subtract.outer(longitude, longitude))
        apart, together = (
            np.cos(np.subtract.outer(latitude, latitude)),
            np.cos(np.add.outer(latitude, latitude)),
        )
        angle = np.arccos(np.clip(((1 + across) * apart - (1 - across) * together) / 2, -1, 1))
        return ((6378.388 * angle + 1) * (1 - np.eye(count))).astype(np.int32)
    squares = ((points[:, None] - points[None]) ** 2).sum(axis=2)
    rounded = {"EUC_2D": np.floor(np.sqrt(squares) + 0.5), "ATT": np.ceil(np.sqrt(squares / 10))}
    return rounded[kind].astype(np.int32)


def lease_order(folder: Path, case: dict[str, str]) -> Order:
    """The order for a row of reference.csv or reference_dag.csv."""
    names = case.get("vm_types", "k80x1 p100x1 v100x1").split()
    rows = [row for row in read_rows(folder / "vm_types.csv") if row["vm_type"] in names]
    vm_types = [
        VmType(row["vm_type"], row["gpu"], int(row["gpus"]), float(row["usd_per_hour"])) for row in rows
    ]
    tasks = [
        Task(
            row["task"],
            {
                key.removeprefix("seconds_"): int(row[key])
                for key in row
                if key.startswith("seconds_") and row[key]
            },
            after=tuple(row["after"].split()),
        )
        for row in read_rows(folder / f"{case['tasks']}.csv")
    ]
    most = case.get("max_vms_per_type")
    return Order(
        tuple(tasks),
        tuple(vm_types),
        deadline=int(case["deadline_seconds"]),
        billing=Billing.HOURLY if case.get("billing_seconds") == "3600" else Billing.PER_SECOND,
        boot_time=int(rows[0]["boot_seconds"]),
        quotas=tuple(Quota(int(most), instance_type=name) for name in names) if most else (),
    )
