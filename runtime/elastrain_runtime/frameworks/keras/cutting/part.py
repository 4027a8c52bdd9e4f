"""A part's graph: the step's own ops on some of the rows, with no variable written.

Wherever the step sums over the batch, a part puts its own sum divided by its share of the rows. The loss is
linear in those sums, so the parts' gradients, weighted by their shares, add up to the whole batch's.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from elastrain_runtime.frameworks.keras import graphs, tf_internals
from elastrain_runtime.frameworks.keras.cutting.roles import Kind, named
from elastrain_runtime.frameworks.keras.cutting.rows import Roles
from elastrain_runtime.frameworks.keras.cutting.tracing import Traced, Uncuttable
from elastrain_runtime.frameworks.keras.graphs import Op, Tensor

_LARGER_THAN_A_CACHE = 2**21
"""Numbers."""


class Replay:
    """Makes a step's ops again, and keeps what they would write to variables to itself."""

    def __init__(
        self, traced: Traced, fed: Mapping[str, Tensor], key: Any = None, skipped: Container[Op] = ()
    ) -> None:
        """`key` is added to each seed. Without one every draw is the same number, wherever its row is.

        An op that is `skipped` hands on its first input.
        """
        self._traced, self._key, self._skipped = traced, key, skipped
        self.made: dict[str, Tensor] = dict(fed)
        self._written: dict[Op, Tensor] = {}

    def needed_for(self, roots: Iterable[Op]) -> list[Op]:
        def needs(op: Op) -> list[Op]:
            if op in self._skipped:
                return [] if op.inputs[0].name in self.made else [op.inputs[0].op]
            fed = {each.op for each in op.inputs if each.name in self.made}
            unfed = {each.op for each in op.inputs if each.name not in self.made}
            return [each for each in self._traced.needs_of(op) if each in unfed or each not in fed]

        ops = graphs.ancestors(list(roots), needs)
        return [op for op in ops if not op.outputs or any(each.name not in self.made for each in op.outputs)]

    def get(self, tensors: Sequence[Tensor], also: Sequence[Op] = ()) -> list[Tensor]:
        ops = self.needed_for([*(each.op for each in tensors if each.name not in self.made), *also])
        uses = Counter(each.name for each in [*tensors, *(each for op in ops for each in op.inputs)])
        for op in ops:
            if op in self._skipped:
                self.made[op.outputs[0].name] = self.made[op.inputs[0].name]
                continue
            outputs = self._make(op, [self.made[each.name] for each in op.inputs])
            self.made |= {each.name: made for each, made in zip(op.outputs, outputs, strict=True)}
            for each in op.inputs if tf.executing_eagerly() else ():
                uses[each.name] -= 1
                if not uses[each.name] and each.dtype.is_floating:  # or a trial would hold every activation
                    del self.made[each.name]
        return [self.made[each.name] for each in tensors]

    def change_by(self, write: Op) -> Tensor:
        """How much a variable has changed, up to that op."""
        return self._written[write] - self._at_the_start(write.inputs[0].op)

    def _make(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if op in self._traced.captures:
            return [self._traced.captures[op]]
        if op.type == "ReadVariableOp" and op.inputs[0].op in self._traced.variables:
            return [self._before(op)]
        if op.type in graphs.ASSIGNMENTS:
            change = {"AssignAddVariableOp": tf.add, "AssignSubVariableOp": tf.subtract}.get(op.type)
            self._written[op] = change(self._before(op), inputs[1]) if change else inputs[1]
            return []
        outputs = graphs.made_again(op, inputs)
        if self._key is None and graphs.is_draw(op):
            # So near 1 that dropout keeps everything.
            value = inputs[-2] if "UniformInt" in op.type else 0.96875 if outputs[0].dtype.is_floating else 0
            return [tf.zeros_like(outputs[0]) + tf.cast(value, outputs[0].dtype)]
        return outputs

    def _before(self, op: Op) -> Tensor:
        writes = self._traced.earlier_writes[op]
        return self._written[writes[0]] if writes else self._at_the_start(op.inputs[0].op)

    def _at_the_start(self, handle: Op) -> Tensor:
        variable = self._traced.variables[handle]
        value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
        value.set_shape(variable.shape)
        is_keyed = handle in self._traced.seeds and self._key is not None
        return value + tf.cast(self._key, value.dtype) if is_keyed else value


@dataclass(frozen=True)
class Sums:
    """Over the rows, in what a part computes."""

    scaled: set[Op]
    own_counts: set[Op]
    """A sum that is only divided by the number of rows is a mean, and a part divides by its own number."""


def transposes_a_large_matrix(op: Op) -> bool:
    """As the backward pass of a wide dense layer does.

    On a CPU that takes longer than the product itself, and each part would do it again. With its factors
    turned around, the product transposes only the part's rows.
    """
    if op.type != "MatMul" or op.get_attr("transpose_a") or not op.get_attr("transpose_b"):
        return False
    return bool((op.inputs[1].shape.num_elements() or 0) >= _LARGER_THAN_A_CACHE)


class PartReplay(Replay):
    def __init__(
        self,
        traced: Traced,
        roles: Roles,
        sums: Sums,
        turned: Container[Op],
        fed: Mapping[str, Tensor],
        knobs: Tensor,
        draws: bool,
    ) -> None:
        """`knobs` are the part's key, the step's key, the part's rows and the batch's."""
        super().__init__(traced, fed, knobs[0:2] if draws else None)
        self._roles, self._sums, self._rows = roles, sums, (knobs[4], knobs[5])
        self._turned = turned
        self._once_a_batch = Replay(traced, {}, knobs[2:4] if draws else None)
        self._scaled_inputs = {tuple(graphs.producers(op)) for op in sums.scaled}
        self._sizes: dict[str, Tensor] = {}
        self.share = tf.cast(knobs[4], tf.float64) / tf.cast(knobs[5], tf.float64)
        self.own_sums: dict[str, Tensor] = {}
        """As they are, without the scaling."""

    def size_in_the_batch(self, tensor: Tensor) -> Tensor:
        """What a size would be on the whole batch."""
        role, op = self._roles.of(tensor), tensor.op
        if role.kind is not Kind.SIZE:
            return self.made[tensor.name]
        if tensor.name not in self._sizes:
            if op.type in ("Shape", "Size"):
                own = self.made[tensor.name]
                grown = own // tf.cast(self._rows[0], own.dtype) * tf.cast(self._rows[1], own.dtype)
                is_rows = tf.range(tf.size(own)) == self._roles.of(op.inputs[0]).axis
                outputs = [tf.where(is_rows, grown, own) if op.type == "Shape" else grown]
            elif tf_internals.bodies_of(op):
                raise Uncuttable(f"{named(op)} finds the size of the batch inside a loop or a branch")
            else:
                outputs = graphs.made_again(op, list(map(self.size_in_the_batch, op.inputs)))
            self._sizes |= {each.name: made for each, made in zip(op.outputs, outputs, strict=True)}
        return self._sizes[tensor.name]

    def _make(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if op in self._traced.starts:
            return [inputs[0] * tf.cast(self.share, inputs[0].dtype)]
        if op in self._turned:
            return [tf.transpose(tf.matmul(inputs[1], inputs[0], transpose_b=True))]
        if op in self._traced.backward:
            if self._traced.into_sums.get(op) in self._scaled_inputs:
                return [self._scaled(inputs[0])]
            return super()._make(op, inputs)
        kind = self._roles.of(op.outputs[0]).kind if op.outputs else None
        if kind is Kind.TOTAL and op not in self._sums.own_counts and not tf_internals.bodies_of(op):
            pairs = zip(op.inputs, inputs, strict=True)
            inputs = [self.size_in_the_batch(e) if self._is(e, Kind.SIZE) else made for e, made in pairs]
        if kind in (Kind.SAME, Kind.TOTAL) and graphs.is_draw(op):
            pairs = zip(op.inputs, inputs, strict=True)
            inputs = [self._once_a_batch.get([e])[0] if self._is_seed(e) else made for e, made in pairs]
        outputs = super()._make(op, inputs)
        if kind is Kind.TOTAL:
            self.own_sums[op.outputs[0].name] = outputs[0]
        return [self._scaled(outputs[0])] if op in self._sums.scaled else outputs

    def _is(self, tensor: Tensor, kind: Kind) -> bool:
        return self._roles.of(tensor).kind is kind

    def _is_seed(self, tensor: Tensor) -> bool:
        sources = set(graphs.ancestors([tensor.op], self._traced.needs_of))
        return bool(sources & self._traced.seeds) and not sources & {e.op for e in self._traced.arguments}

    def _scaled(self, tensor: Tensor) -> Tensor:
        return tensor * tf.cast(1 / self.share, tensor.dtype)
