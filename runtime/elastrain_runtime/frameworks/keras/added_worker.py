"""What an added worker imports. TensorFlow would load Keras too, which a step's graph does not need."""

import importlib
import sys

if "keras" not in sys.modules:
    sys.modules["keras"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tensorflow")
    finally:
        del sys.modules["keras"]

from elastrain_runtime.frameworks.keras.program import load

__all__ = ["load"]
