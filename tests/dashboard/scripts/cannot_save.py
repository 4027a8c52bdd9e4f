"""Acts as a chief that fails to save each checkpoint that a pause asks for."""

import time

from chief import stub

from elastrain.v1.worker_service_pb2 import ReportProgressRequest

report = ReportProgressRequest(step=40, resumable=True)
while True:
    if stub.ReportProgress(report).pause_requested:
        report.checkpoint_error = "The disk is full."
        report.failed_checkpoints += 1
    time.sleep(0.25)
