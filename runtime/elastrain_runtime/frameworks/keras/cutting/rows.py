"""Finds the role of each tensor in a step, one op at a time.

The ops run on three small batches: two rows, three rows, and both together. The shapes show where the rows
are. Whether an op keeps rows apart is then asked of that op alone, on numbers that all differ. So the answer
depends neither on the weights, nor on how small a term is.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from elastrain_runtime.core.errors import cause_of
from elastrain_runtime.frameworks.keras import graphs, tf_internals
from elastrain_runtime.frameworks.keras.cutting import roles
from elastrain_runtime.frameworks.keras.cutting.roles import Kind, Role, mixed
from elastrain_runtime.frameworks.keras.cutting.tracing import SUMS, Traced
from elastrain_runtime.frameworks.keras.graphs import Op, Tensor

SIZES = (2, 3, 5)
_SCALING = {"AddV2", "BroadcastArgs", "Cast", "FloorDiv", "Maximum", "Mul", "Prod", "Sub"}
_TAKING_INDEXES = ("Gather", "Scatter", "Segment", "Sparse", "InTopK")
_HAS_ROWS = (Kind.ROWS, Kind.POSITIONS)


class _Seen(NamedTuple):
    role: Role
    values: Sequence[Tensor] = ()
    """For each of the three batches."""


class Roles(NamedTuple):
    by_name: dict[str, Role]
    given_with_rows: set[str]
    needless_reshapes: set[Op]
    """Of data, to the shape that it has.

    The chief skips them, since that shape would cost it a forward pass.
    """

    def of(self, tensor: Tensor) -> Role:
        return self.by_name[tensor.name]


def find_roles(traced: Traced, five_rows: Sequence[Tensor]) -> Roles:
    known = {
        op.outputs[0].name: _Seen(Role(Kind.SAME, op in traced.variables), [value] * 3)
        for op, value in traced.captures.items()
    }
    for argument, value in zip(traced.arguments, five_rows, strict=True):
        kind = Kind.GIVEN if value.dtype == tf.string else Kind.ROWS
        known[argument.name] = _Seen(Role(kind), _split(value, 0))
    walk = _Walk(known, traced)
    walk.through(traced.ops, keep=())
    return Roles(
        {name: seen.role for name, seen in known.items()}, walk.given_with_rows, walk.needless_reshapes
    )


class _Walk:
    def __init__(self, known: dict[str, _Seen], traced: Traced | None) -> None:
        """Without `traced` it is inside a loop or a branch, where nothing can be put in an op's place."""
        self._known, self._traced = known, traced
        self._written: dict[Op, Role] = {}
        self._random = np.random.default_rng(0)
        self.given_with_rows: set[str] = set()
        self.needless_reshapes: set[Op] = set()
        for name, seen in known.items():
            self._note_rows(name, seen)

    def through(self, ops: Sequence[Op], keep: Iterable[str]) -> None:
        """Values are dropped once they are used, and those of the optimizer's ops are never found."""
        backward = self._traced.backward if self._traced else set()
        wanted = self._needing_values(ops, backward) if self._traced else set(ops)
        uses = Counter([*keep, *(each.name for op in wanted for each in op.inputs)])
        for op in ops:
            if op.type == "Placeholder" and op.outputs[0].name in self._known:
                continue
            inputs = [self._known[each.name] for each in op.inputs]
            if op in backward:
                outputs = self._all(op, Role(Kind.MIXED, True, why="a gradient flows into another"))
            else:
                outputs = self._outputs(op, inputs, op in wanted)
            for tensor, seen in zip(op.outputs, outputs, strict=True):
                self._note_rows(tensor.name, seen)
                self._known[tensor.name] = seen if uses[tensor.name] else _Seen(seen.role)
            for tensor in op.inputs if op in wanted else ():
                uses[tensor.name] -= 1
                if not uses[tensor.name]:
                    self._known[tensor.name] = _Seen(self._known[tensor.name].role)

    def _needing_values(self, ops: Sequence[Op], backward: set[Op]) -> set[Op]:
        assert self._traced
        of_batch, of_gradient = {each.op for each in self._traced.arguments}, set(backward)
        for op in ops:
            for marked in (of_batch, of_gradient):
                if any(each in marked for each in self._traced.needs_of(op)):
                    marked.add(op)
        return set(graphs.ancestors(of_batch - of_gradient, graphs.producers))

    def _note_rows(self, name: str, seen: _Seen) -> None:
        if _can_be_cut(seen):
            self.given_with_rows.add(name)

    @staticmethod
    def _all(op: Op, role: Role) -> list[_Seen]:
        return [_Seen(role)] * len(op.outputs)

    def _outputs(self, op: Op, inputs: list[_Seen], needs_values: bool) -> list[_Seen]:
        writes = (
            [self._written[each] for each in self._traced.earlier_writes.get(op, [])] if self._traced else []
        )
        if effects := graphs.effects_of(op) - graphs.CHECKS:
            kinds = {each.kind for each in [*writes, *(seen.role for seen in inputs)]}
            role = mixed(op, "changes a variable that the step then reads")
            if op.type in graphs.ASSIGNMENTS and kinds <= {Kind.SAME, Kind.STATISTIC}:
                role = Role(Kind.STATISTIC if Kind.STATISTIC in kinds else Kind.SAME, True)
            self._written[op] = role
            calls_python = any("PyFunc" in each for each in effects)
            return self._all(op, mixed(op, "calls Python" if calls_python else "keeps state of its own"))
        if writes and (op.type != "ReadVariableOp" or writes[0].kind is Kind.MIXED):
            return self._all(op, mixed(op, "reads a variable that the step has just updated"))
        if writes:
            inputs = [inputs[0]._replace(role=writes[0])]
        if spoilt := next((each.role for each in inputs if each.role.kind is Kind.MIXED), None):
            return self._all(op, spoilt)
        if not needs_values or not op.outputs:
            kind = Kind.STATISTIC if any(each.role.kind is Kind.STATISTIC for each in inputs) else Kind.SAME
            return self._all(op, Role(kind, True))
        try:
            return self._judged(op, inputs)
        except (tf.errors.OpError, ValueError) as error:
            if isinstance(error, tf.errors.ResourceExhaustedError):
                raise
            return self._all(op, mixed(op, f"fails on a few rows ({cause_of(error)})"))

    def _judged(self, op: Op, inputs: list[_Seen]) -> list[_Seen]:
        run, kinds = tf_internals.runner_of(op), {each.role.kind for each in inputs}
        is_learned = self._traced is None or any(each.role.is_learned for each in inputs)

        def each_on_its_own(role: Role) -> list[_Seen]:
            return [_Seen(role, values) for values in _three(run, [each.values for each in inputs])]

        if kinds <= {Kind.SAME}:
            role = Role(Kind.SAME, is_learned)
            return [_Seen(role, [value] * 3) for value in run([each.values[2] for each in inputs])]
        if self._traced and op.type == "Reshape" and is_learned and not inputs[0].role.is_learned:
            (reshaped,) = _three(run, [each.values for each in inputs])
            if [each.shape for each in reshaped] == [each.shape for each in inputs[0].values]:
                self.needless_reshapes.add(op)
                return [inputs[0]]
        if Kind.GIVEN in kinds and not is_learned and not all(map(_is_fit_for_a_part, inputs)):
            return each_on_its_own(Role(Kind.GIVEN))
        inputs = [_as_in_a_part(each) for each in inputs]
        if self._traced and op in self._traced.statistics and not any(each.role.degree for each in inputs):
            return each_on_its_own(Role(Kind.STATISTIC, True))
        try:
            outputs = self._within_a_part(op, inputs, run, is_learned)
        except tf.errors.InvalidArgumentError:
            outputs = self._all(op, mixed(op, "needs the rows of the whole batch"))
        if is_learned or not any(each.role.kind is Kind.MIXED or each.role.degree for each in outputs):
            return outputs
        inputs = [self._known[each.name] for each in op.inputs]
        return each_on_its_own(Role(Kind.GIVEN))

    def _within_a_part(self, op: Op, inputs: list[_Seen], run: Any, is_learned: bool) -> list[_Seen]:
        kinds = {each.role.kind for each in inputs}
        with_rows = [each for each in inputs if each.role.kind in _HAS_ROWS]
        if op.type == "Identity":
            return inputs
        if with_rows and any(each.role.degree for each in inputs):
            return self._all(op, mixed(op, "puts a value of the whole batch back into its rows"))
        if with_rows and op.type.startswith("LookupTable"):
            return self._all(op, mixed(op, "looks up what the model has computed"))
        body_roles = self._of_bodies(op, inputs) if tf_internals.bodies_of(op) else None
        if body_roles and all(each.kind is Kind.MIXED for each in body_roles):
            return self._all(op, body_roles[0])
        outputs = _three(run, [each.values for each in inputs])
        if body_roles:
            pairs = zip(body_roles, outputs, strict=True)
            return [_Seen(replace(role, is_learned=is_learned), values) for role, values in pairs]
        if op.type.startswith(("TensorList", "EmptyTensorList", "Optional")):
            return [_Seen(_of_list(op, inputs, values, is_learned), values) for values in outputs]
        if with_rows and op.type in ("Shape", "Size"):
            return [_Seen(Role(Kind.SIZE, is_learned), outputs[0])]
        if not with_rows and not any(_shapes_differ(values) for values in outputs):
            return [_Seen(self._without_rows(op, inputs, each, is_learned), each) for each in outputs]
        removes_rows = op.type in SUMS | {"Mean"} and not _shapes_differ(outputs[0]) and len(with_rows) == 1
        if removes_rows and self._traced and op.outputs[0].dtype.is_floating and Kind.POSITIONS not in kinds:
            return [_Seen(Role(Kind.TOTAL, is_learned, degree=1), outputs[0])]
        axes = [_axis_of_rows(values) for values in outputs]
        if any(axis is None for axis in axes) or op.outputs[0].dtype == tf.string:
            removes = not _shapes_differ(outputs[0])
            return self._all(
                op, mixed(op, "reduces the rows of a batch" if removes else "pairs rows with rows")
            )
        kind = Kind.ROWS
        if op.type == "Range" or (Kind.POSITIONS in kinds and not op.type.startswith("Gather")):
            kind = Kind.POSITIONS
            if (
                op.type not in roles.MOVES | {"Range", "Cast", "Mul", "AddV2"}
                or op.outputs[0].dtype.is_floating
            ):
                return self._all(op, mixed(op, "depends on a row's place in the batch"))
        elif not self._keeps_rows_apart(op, inputs, run, axes):
            return self._all(op, mixed(op, "moves values between the rows of a batch"))
        return [
            _Seen(Role(kind, is_learned, axis or 0), each) for axis, each in zip(axes, outputs, strict=True)
        ]

    def _without_rows(self, op: Op, inputs: list[_Seen], values: Sequence[Tensor], is_learned: bool) -> Role:
        kinds = {each.role.kind for each in inputs} - {Kind.SAME}
        if op.type in ("Shape", "Size", "Rank"):
            return Role(Kind.STATISTIC if Kind.STATISTIC in kinds else Kind.SAME, is_learned)
        if kinds == {Kind.SIZE} and values[0].dtype.is_integer and op.type in roles.MOVES | _SCALING:
            varying = _proportional_entries(values)
            most = max(_proportional_entries(each.values) or 0 for each in inputs)
            if varying == 0 and op.type in roles.MOVES:
                return Role(Kind.SAME, is_learned)
            if varying and (op.type in roles.MOVES | {"Prod"} or varying >= most):
                return Role(Kind.SIZE, is_learned)
        if Kind.STATISTIC in kinds:
            return Role(Kind.STATISTIC, True) if len(kinds) == 1 else mixed(op, "uses BatchNorm's statistics")
        if self._traced is None:
            return mixed(op, "uses the size of the batch inside a loop or a branch")
        degree = roles.degree_of(op, [each.role.degree for each in inputs])
        why = next((each.role.why for each in inputs if each.role.why), "")
        if degree == 2 and not why:
            why = f"{roles.named(op)} is not linear in a sum over the whole batch"
        return Role(Kind.TOTAL, is_learned, degree=degree, why=why)

    def _keeps_rows_apart(self, op: Op, inputs: list[_Seen], run: Any, axes: Sequence[Any]) -> bool:
        if graphs.is_draw(op) and any(
            each.role.kind is Kind.SAME and each.role.is_learned for each in inputs
        ):
            return True  # its seed is a variable, which each part has a key for
        if op.type in roles.ELEMENTWISE and all(each.role.kind is not Kind.SIZE for each in inputs):
            return True
        if op.type in ("Slice", "StridedSlice") and inputs[0].role.kind is Kind.ROWS:
            bounds = [[each.values[at].numpy().tolist() for each in inputs[1:]] for at in (0, 1)]
            if roles.slices_rows(op, inputs[0].role.axis, inputs[0].values[0].shape.rank, bounds):
                return False
        takes_indexes = any(word in op.type for word in _TAKING_INDEXES)  # a failing op would warn in the log
        try:
            outputs = _three(run, [self._scrambled(each, not takes_indexes) for each in inputs])
        except tf.errors.InvalidArgumentError:  # they are indexes or labels
            outputs = _three(run, [self._scrambled(each, any_integers=False) for each in inputs])
        return all(_are_joined(values, axis) for values, axis in zip(outputs, axes, strict=True))

    def _scrambled(self, seen: _Seen, any_integers: bool) -> Sequence[Tensor]:
        """Weights too, since one that starts as zero would hide what it multiplies."""
        whole, has_rows = seen.values[2], seen.role.kind is Kind.ROWS
        if whole.dtype.is_floating and (has_rows or seen.role.is_learned):
            whole = tf.cast(self._random.random(whole.shape.as_list(), np.float32) + 0.25, whole.dtype)
        elif has_rows and whole.dtype == tf.bool:
            whole = tf.constant(self._random.random(whole.shape.as_list()) < 0.5)
        elif has_rows and whole.dtype.is_integer:
            low, high = (1, 120) if any_integers else (0, whole.numpy().max(initial=0) + 1)
            whole = tf.cast(self._random.integers(low, high, whole.shape.as_list()), whole.dtype)
        elif not has_rows:
            return seen.values
        return _split(whole, seen.role.axis) if has_rows else [whole] * 3

    def _of_bodies(self, op: Op, inputs: list[_Seen]) -> list[Role]:
        """A loop is followed until no role changes, and a branch whether or not it is taken."""
        bodies = tf_internals.bodies_of(op)
        if any(each.role.degree or each.role.kind is Kind.STATISTIC for each in inputs):
            return [mixed(op, "depends on a value of the whole batch")]
        as_constants = [
            e._replace(role=Role(Kind.SAME, True)) if e.role.kind is Kind.TOTAL else e for e in inputs
        ]
        varies = [mixed(op, "takes its course by the rows of the batch")]
        if "f" in bodies:
            found = [each.role for each in _through_body(bodies["f"], as_constants)]
        elif "body" in bodies:
            state, is_settled = as_constants, False
            while not is_settled:
                pairs = zip(state, _through_body(bodies["body"], state), strict=True)
                following = [new if _is_wider(new.role.kind, old.role.kind) else old for old, new in pairs]
                is_settled = all(a.role.kind is b.role.kind for a, b in zip(state, following, strict=True))
                state = following
            if _through_body(bodies["cond"], state)[0].role.kind is not Kind.SAME:
                return varies
            found = [each.role for each in state]
        else:
            if as_constants[0].role.kind is not Kind.SAME:
                return varies
            branches = zip(*(_through_body(each, as_constants[1:]) for each in bodies.values()), strict=True)
            found = [max(one.role, other.role, key=lambda role: role.kind.value) for one, other in branches]
        # What depends on a total is not the same for every batch, which a commit has to know.
        is_total = any(each.role.kind is Kind.TOTAL for each in inputs)
        return [Role(Kind.TOTAL) if is_total and each.kind is Kind.SAME else each for each in found]


def _is_wider(new: Kind, old: Kind) -> bool:
    return new is not old and (old is Kind.SAME or new is Kind.MIXED)


def _through_body(body: Any, arguments: Sequence[_Seen]) -> list[_Seen]:
    known = {each.name: seen for each, seen in zip(body.inputs, arguments, strict=True)}
    names = [each.name for each in body.outputs]
    _Walk(known, None).through(graphs.ancestors([each.op for each in body.outputs], graphs.producers), names)
    return [known[name] for name in names]


def _of_list(op: Op, inputs: list[_Seen], values: Sequence[Tensor], is_learned: bool) -> Role:
    """A list has rows if its items have. One whose items are the rows would be walked by a loop over them."""
    kinds = [each.role.kind for each in inputs]
    unpacks_rows = op.type == "TensorListFromTensor" and kinds[0] is Kind.ROWS and inputs[0].role.axis == 0
    counts = [e for e in inputs if e.role.kind is not Kind.SAME and e.values[0].dtype == tf.int32]
    is_counted_by_rows = op.type != "TensorListPushBack" and any(e.values[0].shape.rank == 0 for e in counts)
    if unpacks_rows or is_counted_by_rows or op.type in ("TensorListGather", "TensorListConcatV2"):
        return mixed(op, "goes through the rows of the batch one by one")
    if not {Kind.ROWS, Kind.SIZE, Kind.POSITIONS} & set(kinds):
        return Role(Kind.SAME, True)
    if values[0].dtype == tf.variant:
        return Role(Kind.ROWS, True)
    axis = _axis_of_rows(values)
    return mixed(op, "has lost track of the rows") if axis is None else Role(Kind.ROWS, True, axis)


def _as_in_a_part(seen: _Seen) -> _Seen:
    if _can_be_cut(seen):
        return _Seen(Role(Kind.ROWS), _split(seen.values[2], 0))
    if seen.role.kind in (Kind.GIVEN, Kind.TOTAL):
        return _Seen(replace(seen.role, kind=Kind.TOTAL), [seen.values[2]] * 3)
    return seen


def _is_fit_for_a_part(seen: _Seen) -> bool:
    """Text and tables stay with the chief."""
    if seen.values[0].dtype in (tf.string, tf.resource):
        return False
    return seen.role.kind is not Kind.GIVEN or _can_be_cut(seen)


def _can_be_cut(seen: _Seen) -> bool:
    if seen.role.kind is not Kind.GIVEN or not seen.values or seen.values[0].dtype == tf.variant:
        return False
    return tuple(each.shape[0] if each.shape.rank else 0 for each in seen.values) == SIZES


def _three(run: Any, inputs: Sequence[Sequence[Tensor]]) -> list[Sequence[Tensor]]:
    """By output, and then by batch."""
    return list(zip(*(run([each[at] for each in inputs]) for at in range(3)), strict=True))


def _split(whole: Tensor, axis: int) -> list[Tensor]:
    unit = whole.shape[axis] // SIZES[2]
    return [*tf.split(whole, [SIZES[0] * unit, SIZES[1] * unit], axis), whole]


def _shapes_differ(values: Sequence[Tensor]) -> bool:
    return not values[0].shape == values[1].shape == values[2].shape


def _axis_of_rows(values: Sequence[Tensor]) -> int | None:
    shapes = [each.shape.as_list() for each in values]
    if len({len(shape) for shape in shapes}) > 1 or _proportional_entries(shapes) != 1:
        return None
    return int(np.flatnonzero(np.not_equal(shapes[0], shapes[1]))[0])


def _proportional_entries(values: Sequence[Any]) -> int | None:
    """None if any entry differs between the batches in another way."""
    a, b, both = (np.asarray(each, np.int64) for each in values)
    varies = (a != b) | (a != both)
    is_proportional = (a * SIZES[1] == b * SIZES[0]) & (a + b == both)
    return int(varies.sum()) if np.all(is_proportional | ~varies) else None


def _are_joined(values: Sequence[Tensor], axis: int) -> bool:
    if _axis_of_rows(values) != axis:
        return False
    dtype = values[2].dtype
    joined, whole = tf.concat(list(values[:2]), axis).numpy(), values[2].numpy()
    if not (dtype.is_floating or dtype.is_complex):
        return bool(np.array_equal(joined, whole))
    if dtype.size == 2:
        joined, whole = joined.astype(np.float32), whole.astype(np.float32)
    tolerance = 2e-2 if dtype.size == 2 else 2e-3  # a kernel may differ by size, and a GPU may use TF32
    scale = float(np.abs(whole[np.isfinite(whole)]).max(initial=0.0))
    return bool(np.allclose(joined, whole, tolerance, tolerance * scale / 10, equal_nan=True))
