"""Speaks to the job manager as a training chief does, at a hundredth of the cost of TensorFlow."""

import os
import time
from pathlib import Path

from elastrain.rpc.connection import Connection
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub
from elastrain.worker_settings import WorkerSettings

settings = WorkerSettings.load(Path(os.environ["ELASTRAIN_WORKER_DIR"]))
if not settings.is_chief:
    time.sleep(600)  # it never finishes warming up
stub = WorkerServiceStub(Connection(settings.job_manager, settings.token).channel)
