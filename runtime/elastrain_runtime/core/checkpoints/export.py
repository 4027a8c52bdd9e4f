"""The model's weights from a checkpoint, in a file that needs only NumPy."""

import math
import zipfile
from pathlib import Path

import numpy as np

from elastrain_runtime.core.checkpoints.manifest import Entry


def write_npz(entry: Entry, variables: Path, target: Path) -> None:
    """Formats 1 and 2 do not tell weights from other variables, so all of theirs are written."""
    types = [np.dtype("uint16" if name == "bfloat16" else name) for _, name, _ in entry.layout]
    counts = [math.prod(shape) for _, _, shape in entry.layout]
    offsets = np.cumsum([0, *(dtype.itemsize * count for dtype, count in zip(types, counts, strict=True))])
    with zipfile.ZipFile(target, "w") as archive:
        for number, place in enumerate(range(len(types)) if entry.old else entry.weights):
            _, name, shape = entry.layout[place]
            values = np.fromfile(variables, types[place], counts[place], offset=offsets[place]).reshape(shape)
            if name == "bfloat16":  # the upper half of a float32
                values = (values.astype("uint32") << 16).view("float32")
            with archive.open(zipfile.ZipInfo(f"arr_{number}.npy"), "w", force_zip64=True) as file:
                np.save(file, values)
