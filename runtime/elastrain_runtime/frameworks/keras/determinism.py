"""The operations that TensorFlow refuses to run on a GPU while it is asked for deterministic results."""

from collections.abc import Iterable

# Read from the kernels of the version that we allow. Each adds floats in whatever order its threads arrive.
_REFUSED = {
    "AdjustContrastv2", "Bincount", "CropAndResizeGradBoxes", "CropAndResizeGradImage", "DenseBincount",
    "Dilation2DBackpropFilter", "Dilation2DBackpropInput", "FakeQuantWithMinMaxVarsGradient",
    "FakeQuantWithMinMaxVarsPerChannelGradient", "MaxPoolGradWithArgmax", "ResizeNearestNeighborGrad",
    "SparseTensorDenseMatMul",
}  # fmt: skip


def obstacle_among(op_types: Iterable[str]) -> str:
    """A clause, if a step with these cannot be exact on a GPU."""
    refused = sorted(_REFUSED.intersection(op_types))
    return f"its step uses {refused[0]}, which has no deterministic kernel on a GPU" if refused else ""
