"""Acts as a chief whose checkpoint was written under other libraries."""

import time

from chief import stub

from elastrain.v1.worker_service_pb2 import HoldJobRequest, ReportProgressRequest

if stub.ReportProgress(ReportProgressRequest(step=40, resumable=True)).may_resume_inexact:
    stub.ReportProgress(ReportProgressRequest(step=41, resumable=True, inexact_since_step=40))
else:
    stub.HoldJob(HoldJobRequest(reason="NumPy has changed since its checkpoint."))
time.sleep(600)
