"""Runs a script as a job's chief, and lets the stand-in node act after each step."""

import os
import runpy
import sys
from pathlib import Path

from elastrain_runtime.core.coordinator import Coordinator
from elastrain_runtime.core.node import Node


def _note_step(coordinator: Coordinator, step: int) -> None:
    vars(coordinator)["step_number"] = step
    if str(step) in os.environ["GATED_STEPS"].split():
        Node(Path(os.environ["ELASTRAIN_WORKER_DIR"])).call("Gate", step=step)


if __name__ == "__main__":
    Coordinator.step_number = property(lambda each: vars(each)["step_number"], _note_step)  # type: ignore[assignment]
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")
