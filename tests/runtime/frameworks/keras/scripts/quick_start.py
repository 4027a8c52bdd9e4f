"""Imported first, it halves what a worker costs to start. Keras would import these if they are installed."""

import gc
import sys

sys.modules.update(dict.fromkeys(["matplotlib", "pandas", "scipy", "sklearn"]))
gc.disable()
import keras  # noqa: E402, F401

gc.freeze()
gc.enable()
