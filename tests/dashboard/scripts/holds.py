"""Acts as a chief whose checkpoint was written under other libraries."""

import os
import time
from pathlib import Path

from elastrain.rpc.connection import Connection
from elastrain.v1.worker_service_pb2 import HoldJobRequest, ReportProgressRequest
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub
from elastrain.worker_settings import WorkerSettings

settings = WorkerSettings.load(Path(os.environ["ELASTRAIN_WORKER_DIR"]))
stub = WorkerServiceStub(Connection(settings.job_manager, settings.token).channel)
if stub.ReportProgress(ReportProgressRequest(step=40, resumable=True)).may_resume_inexact:
    stub.ReportProgress(ReportProgressRequest(step=41, resumable=True, inexact_since_step=40))
else:
    stub.HoldJob(HoldJobRequest(reason="NumPy has changed since its checkpoint."))
time.sleep(600)
