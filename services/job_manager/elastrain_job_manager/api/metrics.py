"""The cluster's state in Prometheus's text format."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from elastrain_job_manager.domain import views
from elastrain_job_manager.domain.records import State
from elastrain_job_manager.domain.samples import Samples
from elastrain_job_manager.store.transaction import Transaction


class _Collected(Collector):
    def __init__(self, metrics: Iterator[Metric]) -> None:
        self._metrics = list(metrics)

    def collect(self) -> list[Metric]:
        return self._metrics


def exposition(
    tx: Transaction, samples: Samples, folder: Path, scheduled_at: float, calls: Mapping[tuple[str, str], int]
) -> bytes:
    answered = CounterMetricFamily(
        "elastrain_calls", "gRPC calls that have ended.", labels=["method", "code"]
    )
    for labels, count in calls.items():
        answered.add_metric(labels, count)
    disk = shutil.disk_usage(folder)
    own = [
        answered,
        _gauge("disk_free_ratio", "Of the job manager's disk.", "", {(): disk.free / disk.total}),
        _gauge("unpublished_events", "Events that wait for NATS.", "", {(): tx.count_unpublished_events()}),
        _gauge(
            "scheduler_silence_seconds", "Since a service read the queue.", "", {(): tx.now - scheduled_at}
        ),
    ]
    registry = CollectorRegistry()
    registry.register(_Collected(iter([*own, *_cluster(tx, samples)])))
    return generate_latest(registry)


def _cluster(tx: Transaction, samples: Samples) -> Iterator[Metric]:
    holding, counts = tx.holding_jobs(), tx.count_jobs_by_state()
    nodes = views.nodes_with_grants(tx.nodes(), holding, samples)
    devices = [device for node in nodes if node.online for device in node.devices]
    held: defaultdict[tuple[str], float] = defaultdict(float)
    for job in holding:
        held[job.user,] += sum(worker.devices_held for worker in job.workers)
    memory: dict[tuple[str, ...], float] = {}
    for device in devices:
        memory[device.id, "granted"] = sum(grant.memory_bytes for grant in device.grants)
        if device.HasField("memory_bytes"):
            memory[device.id, "total"] = device.memory_bytes
        for field, size in device.sample.ListFields():
            if field.name.endswith("_bytes"):
                memory[device.id, field.name.removesuffix("_bytes")] = size
    busy = [device for device in devices if device.sample.HasField("utilization")]
    yield _gauge("jobs", "Jobs.", "state", {(state,): counts.get(state, 0) for state in State})
    yield _gauge(
        "idle_jobs", "Jobs that hold unused devices.", "", {(): sum(bool(j.idle_since) for j in holding)}
    )
    yield _gauge("held_devices", "A share counts as its fraction.", "user", held)
    own_nodes = {(node.id,): node.online for node in nodes if not (node.leased or node.draining)}
    yield _gauge("node_online", "Leased and drained nodes are left out.", "node", own_nodes)
    yield _gauge("device_lost", "The driver cannot reach it.", "device", {(d.id,): d.lost for d in devices})
    yield _gauge("device_memory_bytes", "Device memory.", "device kind", memory)
    yield _gauge(
        "device_utilization_ratio", "From 0 to 1.", "device", {(d.id,): d.sample.utilization for d in busy}
    )


def _gauge(name: str, about: str, labels: str, values: Mapping[Any, float]) -> Metric:
    gauge = GaugeMetricFamily(f"elastrain_{name}", about, labels=labels.split())
    for label_values, value in values.items():
        gauge.add_metric(label_values, value)
    return gauge
