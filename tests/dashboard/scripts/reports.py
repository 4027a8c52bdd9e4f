"""Acts as a chief that trains."""

import itertools
import time

from chief import stub

from elastrain.v1.worker_service_pb2 import ReportProgressRequest

for step in itertools.count(10, 10):
    metrics = {"loss": 10 / step, "val_loss": 20 / step, "<b>odd</b>": float("nan")}
    report = ReportProgressRequest(step=step, last_step=10**6, metrics=metrics)
    report.resizes.add(from_workers=2, to_workers=1, step=10)
    report.input.wait_fraction = 0.25
    stub.ReportProgress(report)
    time.sleep(0.25)
