"""What a tensor is to the rows of a batch, and the rules that need no values to tell."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from elastrain_runtime.frameworks.keras.graphs import Op


class Kind(enum.Enum):
    SAME = enum.auto()
    """Whichever rows a part has: weights, constants, a sequence's length."""
    SIZE = enum.auto()
    """Integers, each the same or in proportion to the rows. A part uses its own for its own shapes."""
    ROWS = enum.auto()
    """The whole batch's is that of its parts, joined along one axis."""
    POSITIONS = enum.auto()
    """Rows' own numbers, which are good only for picking from the same rows."""
    STATISTIC = enum.auto()
    """BatchNorm's, of which each part has its own."""
    TOTAL = enum.auto()
    """Of the whole batch: a sum or a mean over its rows, their number, or a function of such."""
    GIVEN = enum.auto()
    """It mixes rows, or is text, but depends on the data alone. The chief finds it on the whole batch."""
    MIXED = enum.auto()
    """It needs the weights and the whole batch at once."""


@dataclass(frozen=True)
class Role:
    kind: Kind
    is_learned: bool = False
    """Whether it depends on a variable."""
    axis: int = 0
    """Of its rows."""
    degree: int = 0
    """Of a total, in the learned sums. 0: a part knows it. 1: the parts' estimates average to it. 2:
    neither."""
    why: str = ""
    """What mixed it, or gave it degree 2, as a clause."""


ELEMENTWISE = {
    "Abs", "AddN", "AddV2", "BiasAdd", "Cast", "DivNoNan", "Elu", "Equal", "Erf", "Exp", "Greater",
    "GreaterEqual", "Identity", "IdentityN", "LeakyRelu", "Less", "LessEqual", "Log", "LogicalAnd",
    "LogicalNot", "Maximum", "Minimum", "Mul", "MulNoNan", "Neg", "NotEqual", "OnesLike", "Pow", "RealDiv",
    "Relu", "Relu6", "Round", "Rsqrt", "SelectV2", "Sigmoid", "Sign", "Softplus", "Sqrt", "Square",
    "SquaredDifference", "StopGradient", "Sub", "Tanh", "ZerosLike",
}  # fmt: skip
MOVES = {
    "BroadcastTo", "ConcatV2", "ExpandDims", "GatherV2", "Identity", "Pack", "Reshape", "Slice", "Split",
    "SplitV", "Squeeze", "StopGradient", "StridedSlice", "Tile", "Transpose", "Unpack",
}  # fmt: skip
_ADDITIVE = MOVES | {"AddN", "AddV2", "Mean", "Neg", "Sub", "Sum", "CheckNumerics", "EnsureShape"}


def degree_of(op: Op, degrees: Sequence[int]) -> int:
    """From those of its inputs."""
    if not any(degrees):
        return 0
    if op.type in ("Mul", "MulNoNan"):
        return min(sum(degrees), 2)
    if op.type in ("RealDiv", "DivNoNan"):
        return 2 if degrees[1] else degrees[0]
    if op.type in ("Select", "SelectV2"):
        return 2 if degrees[0] else max(degrees)
    is_linear = op.type in _ADDITIVE or (op.type == "Cast" and op.outputs[0].dtype.is_floating)
    return max(degrees) if is_linear else 2


def slices_rows(op: Op, axis: int, rank: int, bounds: Sequence[Sequence[Sequence[int]]]) -> bool:
    """Whether a slice has a bound along that axis, which a few rows might not reach.

    `bounds` are its other inputs, for two batches of different sizes.
    """
    if op.type == "Slice":
        return bounds[0][1][axis] == bounds[1][1][axis] != -1
    ellipsis, new_axes = op.get_attr("ellipsis_mask"), op.get_attr("new_axis_mask")
    entries = [at for at in range(len(bounds[0][0])) if not new_axes >> at & 1]
    by_axis: list[int | None] = []
    for at in entries:
        by_axis += [None] * (rank - len(entries) + 1) if ellipsis >> at & 1 else [at]
    entry = by_axis[axis] if axis < len(by_axis) else None
    if entry is None or op.get_attr("end_mask") >> entry & 1:
        return False
    return bounds[0][1][entry] == bounds[1][1][entry]


def mixed(op: Op, what: str) -> Role:
    return Role(Kind.MIXED, True, why=f"{named(op)} {what}")


def named(op: Op) -> str:
    return f"its {op.type} ({op.name})"
