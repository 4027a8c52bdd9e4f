"""Decides what the chief, the parts and the commit of a step each compute, and what passes between them.

The commit is the step's own graph, with the whole batch's sums and gradients in place of the ops that would
compute them. So the optimizer, the metrics and all else in `train_step` run once, as they were written.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tensorflow as tf

from elastrain_runtime.core.exchange import LONG
from elastrain_runtime.frameworks.keras import graphs
from elastrain_runtime.frameworks.keras.cutting.part import (
    PartReplay,
    Replay,
    Sums,
    transposes_a_large_matrix,
)
from elastrain_runtime.frameworks.keras.cutting.roles import ELEMENTWISE, Kind, degree_of, named
from elastrain_runtime.frameworks.keras.cutting.rows import Roles
from elastrain_runtime.frameworks.keras.cutting.tracing import SUMS, Traced, Uncuttable
from elastrain_runtime.frameworks.keras.graphs import Op, Tensor

Way = Literal["add", "average", "join", "weigh and join", "shape", "first", "change"]
"""How the parts' values make the batch's."""


@dataclass(frozen=True)
class Crossing:
    """A tensor that passes from the parts to the commit."""

    tensor: Tensor
    way: Way
    axis: int = 0
    write: Op = None
    """For a change: the last op that writes its variable."""

    @property
    def length(self) -> int | None:
        """If it can be part of the sum."""
        is_added = self.way in ("add", "average", "change") and self.tensor.shape.is_fully_defined()
        return math.prod(self.tensor.shape) if is_added else None


class Cut:
    def __init__(self, traced: Traced, roles: Roles, is_on_the_host: bool) -> None:
        """Raises Uncuttable."""
        self.traced, self._roles = traced, roles
        self._require_linear_losses()
        self._averaged = self._averaged_variables()
        self._crossings: dict[str, Crossing] = {}
        self._sparse_pieces: set[Op] = set()
        for gradient in traced.gradients:
            self._cross_gradient(gradient)
        self._checks = [op for op in traced.ops if op.type in graphs.CHECKS and self._has_rows(op)]
        self.commit_inputs: list[Tensor] = []
        """What the chief finds on the whole batch for the commit.

        So is any of `part_inputs` that is not data.
        """
        self._commit_ops = self._plan_commit()
        changes = [Crossing(write.inputs[1], "change", write=write) for write in self._averaged.values()]
        self.crossings = [*self._crossings.values(), *changes]
        self.part_inputs: list[Tensor] = []
        self._sums = self._sums_among(self._plan_part())
        self._turned = set(filter(transposes_a_large_matrix, traced.backward if is_on_the_host else ()))

        added = [each for each in self.crossings if each.length is not None]
        self._dtype = tf.float64 if any(each.tensor.dtype == tf.float64 for each in added) else tf.float32
        # On the host, a pass over a long gradient costs more than a call, so none is copied or multiplied.
        # On a device it is the other way round.
        self._long = [each for each in added if is_on_the_host and (each.length or 0) >= LONG]
        self._groups = [
            *([each] for each in self._long),
            [each for each in added if all(each is not e for e in self._long)],
        ]
        self._weighed_late = [
            each for each in self._long if each.way == "average" and not self._has_its_weight(each)
        ]
        self._joined = [each for each in self.crossings if each.length is None]
        self.sums = [(sum(each.length or 0 for each in group), self._dtype.name) for group in self._groups]
        """The length and the type of each."""

    def is_cut_into_rows(self, part_input: Tensor) -> bool:
        return self._roles.of(part_input).kind is Kind.ROWS or part_input.name in self._roles.given_with_rows

    @property
    def has_statistics(self) -> bool:
        return any(role.kind is Kind.STATISTIC for role in self._roles.by_name.values())

    @property
    def is_a_plain_mean(self) -> bool:
        """Whether a part is just the step on its own rows."""
        is_sparse = any(isinstance(each, tf.IndexedSlices) for each in self.traced.gradients)
        is_given = any(self._roles.of(each).kind is Kind.GIVEN for each in self.part_inputs)
        return not (self._sums.scaled or self.traced.starts or is_sparse or is_given or self._turned)

    def _has_its_weight(self, crossing: Crossing) -> bool:
        """A gradient that passes through float16 is weighed where it starts."""
        return bool(self.traced.starts) and crossing.tensor.op in self.traced.backward

    # Planning

    def _require_linear_losses(self) -> None:
        if self.traced.starts and len(self.traced.starts) != len(self.traced.targets):
            raise Uncuttable("only some of its gradients pass through float16")
        if not self.traced.targets:
            raise Uncuttable("its train_step takes no gradient of the weights with a tf.GradientTape")
        for role in map(self._roles.of, self.traced.targets):
            if role.kind in (Kind.MIXED, Kind.STATISTIC) or role.degree == 2:
                raise Uncuttable(role.why or "its loss depends on BatchNorm's statistics")

    def _averaged_variables(self) -> dict[Op, Op]:
        """BatchNorm's moving statistics, each with the last op that writes it."""
        writes = [op for op in self.traced.ops if op.type in graphs.ASSIGNMENTS]
        handles = {op.inputs[0].op for op in writes if self._roles.of(op.inputs[1]).kind is Kind.STATISTIC}
        return {op.inputs[0].op: op for op in writes if op.inputs[0].op in handles}

    def _cross_gradient(self, gradient: Any) -> None:
        """A table's stays sparse, since optimizers square and clip each lookup's slice by itself."""
        if not isinstance(gradient, tf.IndexedSlices):
            self._cross(gradient, "average")
            return
        indexes, values = gradient.indices, gradient.values
        if gradient.dense_shape is not None and gradient.dense_shape.op in self.traced.backward:
            self._cross(gradient.dense_shape, "first")
        self._cross_slices(indexes, values)

    def _cross_slices(self, indexes: Tensor, values: Tensor) -> None:
        if indexes.op.type == values.op.type == "ConcatV2" and indexes.op in self.traced.backward:
            self._sparse_pieces |= {indexes.op, values.op}
            for pair in zip(indexes.op.inputs[:-1], values.op.inputs[:-1], strict=True):
                self._cross_slices(*pair)
            return
        looked_up = indexes
        while looked_up.op in self.traced.backward and looked_up.op.type in ("Reshape", "Cast", "Identity"):
            looked_up = looked_up.op.inputs[0]
        if looked_up.op in self.traced.backward:
            raise Uncuttable("it looks up a table inside a loop or a branch")
        is_for_each_row = self.is_cut_into_rows(looked_up)
        self._cross(indexes, "join" if is_for_each_row else "first")
        self._cross(values, "weigh and join" if is_for_each_row else "average")

    def _cross(self, tensor: Tensor, way: Way, axis: int = 0) -> None:
        self._crossings.setdefault(tensor.name, Crossing(tensor, way, axis))

    def _has_rows(self, op: Op) -> bool:
        return bool(op.outputs) and self._roles.of(op.outputs[0]).kind is Kind.ROWS

    def _plan_commit(self) -> list[Op]:
        def needs(op: Op) -> list[Op]:
            return [each.op for each in op.inputs if not self._reaches_the_commit_otherwise(each)]

        def is_left_to_the_parts(op: Op) -> bool:
            handle = op.inputs[0].op if op.type in graphs.ASSIGNMENTS else None
            return handle in self._averaged or op in self._checks or op in self.traced.backward

        # A seed moves on within the step, as a part's does, and is then put back.
        effects = [op for op in self.traced.ops if graphs.effects_of(op) and not is_left_to_the_parts(op)]
        effects = [op for op in effects if not (op.inputs and op.inputs[0].op in self.traced.seeds)]
        outputs = [
            each.op for each in self.traced.function.outputs if not self._reaches_the_commit_otherwise(each)
        ]
        ops = graphs.ancestors(effects + outputs, needs)
        for op in ops:
            if op.type != "ReadVariableOp" and any(each.op in self.traced.seeds for each in op.inputs):
                raise Uncuttable(f"{named(op)} draws random numbers inside a loop or a branch")
        return ops

    def _reaches_the_commit_otherwise(self, tensor: Tensor) -> bool:
        """If so, it is noted."""
        role, op = self._roles.of(tensor), tensor.op
        if tensor.name in self._crossings:
            return True
        if op in self.traced.backward:
            if op.inputs and op not in self._sparse_pieces:
                raise Uncuttable(f"{named(op)} is needed both for a gradient and after it")
            return False
        from_rows = any(self._roles.of(each).kind in (Kind.ROWS, Kind.POSITIONS) for each in op.inputs)
        if role.kind is Kind.STATISTIC and op.type != "ReadVariableOp":
            raise Uncuttable("it uses BatchNorm's statistics outside BatchNorm")
        if role.kind is Kind.GIVEN or (role.kind is Kind.ROWS and not role.is_learned):
            if all(each is not tensor for each in self.commit_inputs):
                self.commit_inputs.append(tensor)
        elif role.kind is Kind.ROWS:
            if tensor.dtype == tf.variant:
                raise Uncuttable(f"{named(op)} makes a list that is needed for the whole batch")
            self._cross(tensor, "join", role.axis)
        elif op.type in ("Shape", "Size") and role.kind is Kind.SIZE:
            self._cross(tensor, "shape")
        elif role.degree == 1 and self._is_reduction(op):
            self._cross(tensor, "average" if op.type == "Mean" else "add")
        elif from_rows and role.kind in (Kind.SAME, Kind.TOTAL):
            self._cross(tensor, "first")
        else:
            return False
        return True

    def _is_reduction(self, op: Op) -> bool:
        return op.type in SUMS | {"Mean"} and self._roles.of(op.inputs[0]).kind is Kind.ROWS

    def _plan_part(self) -> list[Op]:
        def needs(op: Op) -> list[Op]:
            fed = [each for each in op.inputs if self._is_fed(each)]
            self.part_inputs += [e for e in fed if all(e is not known for known in self.part_inputs)]
            made = [each.op for each in op.inputs if not self._is_fed(each)]
            return made + self.traced.earlier_writes.get(op, [])

        roots = [each.write or each.tensor.op for each in self.crossings]
        ops = graphs.ancestors([*roots, *self._checks, *(each.op for each in self.traced.targets)], needs)
        self.part_inputs.sort(key=lambda each: each.name)
        for op in ops:
            role = self._roles.of(op.outputs[0]) if op.outputs and op not in self.traced.backward else None
            if role and (role.kind is Kind.MIXED or role.degree == 2):
                raise Uncuttable(role.why)
            if op.type not in graphs.ASSIGNMENTS and graphs.effects_of(op) - graphs.CHECKS:
                raise Uncuttable(f"{named(op)} keeps state of its own")
        for incoming, own_ops in self.traced.by_hand:
            self._require_plain_gradient(incoming, [op for op in ops if op in own_ops])
        return ops

    def _is_fed(self, tensor: Tensor) -> bool:
        return self._roles.of(tensor).kind is Kind.GIVEN or (
            tensor.op.type == "Placeholder" and tensor.op not in self.traced.captures
        )

    def _require_plain_gradient(self, incoming: Sequence[Tensor], ops: Sequence[Op]) -> None:
        """A part's gradient is scaled, so a custom one has to be linear in it, and to keep rows apart."""
        degrees = {each.name: 1 for each in incoming}
        for op in ops:
            degree = degree_of(op, [degrees.get(each.name, 0) for each in op.inputs])
            if degree == 2 or op.type not in ELEMENTWISE | {"Const", "Shape", "Fill"}:
                raise Uncuttable(f"a custom gradient uses {op.type}, which parts might compute otherwise")
            degrees |= {each.name: degree for each in op.outputs}

    def _sums_among(self, part_ops: Sequence[Op]) -> Sums:
        differentiated = set(graphs.ancestors([each.op for each in self.traced.targets], graphs.producers))

        def only_user(tensor: Tensor) -> Op | None:
            users = [op for op in tensor.consumers() if op not in self.traced.backward]
            return users[0] if len(users) == 1 else None

        sums = Sums(set(), set())
        for op in part_ops:
            if op not in differentiated or op.type not in SUMS or not self._is_reduction(op):
                continue
            if self._roles.of(op.outputs[0]).degree != 1:
                continue
            user = only_user(op.outputs[0])
            count = user.inputs[1] if user and user.type in ("RealDiv", "DivNoNan") else None
            if (
                count is not None
                and count.op.type == "Cast"
                and count.shape.rank == 0
                and self._roles.of(count.op.inputs[0]).kind is Kind.SIZE
                and only_user(count) is user
            ):
                sums.own_counts.add(count.op)
            else:
                sums.scaled.add(op)
        return sums

    # The three graphs

    def found_by_the_chief(self, batch: Sequence[Tensor], wanted: Sequence[Tensor]) -> list[Tensor]:
        fed = {each.name: value for each, value in zip(self.traced.arguments, batch, strict=True)}
        return Replay(self.traced, fed, skipped=self._roles.needless_reshapes).get(wanted)

    def part(self, knobs: Tensor, inputs: Sequence[Tensor], draws: bool = True) -> list[Tensor]:
        """The sums, and then what is joined.

        The last knob is a power of two near the number of parts. Long gradients are that many times too large
        until the commit, which changes none of their digits, and spares equal parts a multiplication.
        """
        fed = {each.name: value for each, value in zip(self.part_inputs, inputs, strict=True)}
        replay = PartReplay(self.traced, self._roles, self._sums, self._turned, fed, knobs, draws)
        writes = [each.write for each in self.crossings if each.write]
        tensors = [each.tensor for each in self.crossings]
        made = dict(
            zip((t.name for t in tensors), replay.get(tensors, [*writes, *self._checks]), strict=True)
        )
        share = tf.cast(replay.share, self._dtype)
        late = [tf.cast(made[each.tensor.name], self._dtype) for each in self._weighed_late]
        weight = share * tf.cast(knobs[6], self._dtype)
        late = tf.cond(weight == 1, lambda: late, lambda: [each * weight for each in late]) if late else []
        weighed = dict(zip(map(id, self._weighed_late), late, strict=True))

        def value_of(crossing: Crossing) -> Tensor:
            value = made[crossing.tensor.name]
            if id(crossing) in weighed:
                return weighed[id(crossing)]
            match crossing.way:
                case "add":
                    return tf.cast(replay.own_sums[crossing.tensor.name], self._dtype)
                case "average" | "weigh and join" if self._has_its_weight(crossing):
                    return tf.cast(value, self._dtype)
                case "average" | "weigh and join":
                    return tf.cast(value, self._dtype) * share
                case "change":
                    return tf.cast(replay.change_by(crossing.write), self._dtype) * share
                case "shape":
                    return replay.size_in_the_batch(crossing.tensor)
            return value

        def joinable(crossing: Crossing) -> Tensor:
            value = value_of(crossing)
            return _swapped(value, crossing.axis) if "join" in crossing.way else value[tf.newaxis]

        flat = [[tf.reshape(value_of(each), [-1]) for each in group] for group in self._groups]
        sums = [tf.concat(each or [tf.zeros(0, self._dtype)], 0) for each in flat]
        return sums + list(map(joinable, self._joined))

    def of_the_batch(self, total: Sequence[Tensor], excess: Tensor) -> dict[str, Tensor]:
        """From the total of the parts, by the name of each tensor, or of each op that writes a change."""
        found = {}

        def note(crossing: Crossing, value: Tensor) -> None:
            found[(crossing.write or crossing.tensor).name] = tf.cast(value, crossing.tensor.dtype)

        for group, flat in zip(self._groups, total, strict=False):
            pieces = tf.split(flat, [each.length for each in group]) if group else []
            for crossing, piece in zip(group, pieces, strict=True):
                is_too_large = any(crossing is each for each in self._weighed_late)
                value = piece * (1 / tf.cast(excess, self._dtype)) if is_too_large else piece
                note(crossing, tf.reshape(value, crossing.tensor.shape))
        for crossing, rows in zip(self._joined, total[len(self._groups) :], strict=True):
            if "join" in crossing.way:
                note(crossing, _swapped(rows, crossing.axis))
            else:
                note(crossing, rows[0] if crossing.way in ("shape", "first") else tf.reduce_sum(rows, 0))
        return found

    def gradients_from(self, total: Sequence[Tensor]) -> list[Any]:
        return _gradients_by(Replay(self.traced, self.of_the_batch(total, 1)).get, self.traced)

    def commit(self, total: Sequence[Tensor], knobs: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """`knobs` are the step's key, and the last of a part's."""
        made = self.of_the_batch(total, knobs[2])
        made |= {each.name: value for each, value in zip(self.commit_inputs, inputs, strict=True)}
        seeds = Replay(self.traced, {}, knobs[0:2])
        for op in self._commit_ops:
            if op in self.traced.captures:
                outputs = [self.traced.captures[op]]
            elif op.type == "ReadVariableOp" and op.inputs[0].op in self.traced.seeds:
                outputs = seeds.get(op.outputs)
            else:
                outputs = graphs.made_again(op, [made[each.name] for each in op.inputs])
            for each, value in zip(op.outputs, outputs, strict=True):
                made.setdefault(each.name, value)
        for handle, write in self._averaged.items():
            self.traced.variables[handle].assign_add(made[write.name], read_value=False)
        sparse = {op.inputs[0].op for op in self._commit_ops if op.type.startswith("ResourceScatter")}
        for handle in [each for each in self.traced.variables if each in sparse]:
            # After a sparse update, each part would otherwise copy the whole table to look up its rows.
            tf.raw_ops.DisableCopyOnRead(resource=self.traced.captures[handle])
        return [made[each.name] for each in self.traced.function.outputs]


def whole_gradients(traced: Traced, batch: Sequence[Tensor]) -> list[Any]:
    """As the step would compute them, though with no variable written and every draw the same."""
    fed = {each.name: value for each, value in zip(traced.arguments, batch, strict=True)}
    return _gradients_by(Replay(traced, fed).get, traced)


def _gradients_by(get: Callable[[list[Tensor]], list[Tensor]], traced: Traced) -> list[Any]:
    flat = get(tf.nest.flatten(traced.gradients, expand_composites=True))
    return list(tf.nest.pack_sequence_as(traced.gradients, flat, expand_composites=True))


def _swapped(tensor: Tensor, axis: int) -> Tensor:
    """That axis and the first."""
    return tf.experimental.numpy.swapaxes(tensor, 0, axis) if axis else tensor
