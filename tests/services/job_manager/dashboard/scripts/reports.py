"""Acts as a chief that trains."""

import itertools
import time

from chief import call

for step in itertools.count(10, 10):
    call(
        "ReportProgress",
        step=step,
        last_step=10**6,
        metrics={"loss": 10 / step, "val_loss": 20 / step, "<b>odd</b>": float("nan")},
        resizes=[{"from_workers": 2, "to_workers": 1, "step": 10}],
        input={"wait_fraction": 0.25},
    )
    time.sleep(0.25)
