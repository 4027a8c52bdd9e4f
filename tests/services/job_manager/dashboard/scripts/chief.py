"""Speaks to the job manager as a training chief does, at a hundredth of the cost of TensorFlow."""

import os
from pathlib import Path

from elastrain_runtime.core.node import Node, patiently


def call(name, **fields):
    return patiently(lambda: Node(Path(os.environ["ELASTRAIN_WORKER_DIR"])).call(name, **fields))
