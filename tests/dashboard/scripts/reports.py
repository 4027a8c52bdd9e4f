"""Reports to the job manager as a training chief does, at a hundredth of the cost of TensorFlow."""

import itertools
import os
import time
from pathlib import Path

from elastrain.rpc.connection import Connection
from elastrain.v1.worker_service_pb2 import ReportProgressRequest
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub
from elastrain.worker_settings import WorkerSettings

settings = WorkerSettings.load(Path(os.environ["ELASTRAIN_WORKER_DIR"]))
if not settings.is_chief:
    time.sleep(600)  # it never finishes warming up
stub = WorkerServiceStub(Connection(settings.job_manager, settings.token).channel)
for step in itertools.count(10, 10):
    metrics = {"loss": 10 / step, "val_loss": 20 / step, "<b>odd</b>": float("nan")}
    report = ReportProgressRequest(step=step, last_step=10**6, metrics=metrics)
    report.resizes.add(from_workers=2, to_workers=1, step=10)
    report.input.wait_fraction = 0.25
    stub.ReportProgress(report)
    time.sleep(0.25)
