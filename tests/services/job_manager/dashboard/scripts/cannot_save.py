"""Acts as a chief that fails to save each checkpoint that a pause asks for."""

import time

from chief import call

report = {"step": 40, "resumable": True, "failed_checkpoints": 0}
while True:
    if call("ReportProgress", **report)["pause_requested"]:
        report["checkpoint_error"] = "The disk is full."
        report["failed_checkpoints"] += 1
    time.sleep(0.25)
