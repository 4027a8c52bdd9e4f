"""A pipeline's tail as a graph that makes one batch from one element of the head, in any process."""

import itertools
import queue
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain_runtime.core.link import Array, Header
from elastrain_runtime.core.seeds import derive
from elastrain_runtime.data.code import Copy, Original
from elastrain_runtime.data.recipe import Make, Order
from elastrain_runtime.frameworks.keras.inputs import effects, internals
from elastrain_runtime.frameworks.keras.inputs.internals import FunctionDefLibrary
from elastrain_runtime.frameworks.keras.inputs.pickling import rule
from elastrain_runtime.frameworks.keras.tensors import array_of

_loads = itertools.count()


class PythonCalls:
    """The Python ops of a tail. Each calls its function in `code`, under the key that it is given."""

    def __init__(self) -> None:
        self.functions: list[Any] = []
        """The script's own."""
        self.code: Original | Copy | None = None
        """Whose root stands for `functions`."""
        self.numbers: dict[bytes, int] = {}
        """Of the function behind each token."""
        self._kept_alive: list[object] = []

    def take_over(self, node: Any) -> None:
        self.functions.append(internals.python_function(node.attr["token"].s.decode()))
        self.bind(node, len(self.functions) - 1)

    def bind(self, node: Any, number: int) -> None:
        def call(key: Any, *arguments: Any) -> Any:
            assert self.code
            return self.code.call(derive(*map(int, key)), self.code.root[number], *arguments)

        self._kept_alive.append(internals.register_python(node, call))
        self.numbers[node.attr["token"].s] = number


class Tail:
    def __init__(self, function: str, captures: list[Any], settings: Header) -> None:
        """The function takes a key, an element and the captures, and returns a dataset of one batch."""
        self._function, self._captures, self._settings = function, captures, settings
        self._idle_lanes: queue.LifoQueue[_Lane] = queue.LifoQueue()

    def run(self, key: int, element: list[Any]) -> list[Array]:
        with tf.device("CPU"):
            try:
                lane = self._idle_lanes.get_nowait()
            except queue.Empty:
                lane = _Lane(self._settings["types"], self._settings["threads"])
            tensors = [tf.constant(key, tf.int64), *element, *self._captures]
            made = lane.first_of(internals.call_by_name(self._function, tensors))
        self._idle_lanes.put(lane)  # not after an error, which leaves it inside the batch that failed
        return [array_of(made[index]) for index in self._settings["leaf_order"]]

    def export(self, calls: PythonCalls) -> tuple[Header, dict[str, Array]]:
        """The settings and parts from which `load` makes it again."""
        library, pending = FunctionDefLibrary(), [self._function]
        for name in pending:
            library.function.append(internals.definition_of(name))
            for node in library.function[-1].node_def:
                pending += dict.fromkeys(c.name for c in effects.callees_of(node) if c.name not in pending)
                if node.op in effects.PYTHON_OPS:
                    node.attr["token"].s = b"%d" % calls.numbers[node.attr["token"].s]
        parts = {"graph": np.frombuffer(library.SerializeToString(), np.uint8)}
        captures = []
        for number, tensor in enumerate(self._captures):
            contents = _content_of_table(tensor, library) if tensor.dtype == tf.resource else [tensor]
            captures.append([(f"capture {number} {n}", each.dtype.name) for n, each in enumerate(contents)])
            parts |= {name: _packed(each) for (name, _), each in zip(captures[-1], contents, strict=True)}
        return self._settings | {"captures": captures}, parts


def load(settings: Header, parts: dict[str, Array]) -> Make:
    """What another worker runs."""
    calls, prefix = PythonCalls(), f"elastrain_tail_{next(_loads)}_"  # this process has names of its own
    copy = calls.code = Copy(settings, parts, rule) if "code" in settings else None
    library = FunctionDefLibrary.FromString(parts["graph"].tobytes())
    for function in library.function:
        function.signature.name = prefix + function.signature.name
        for node in function.node_def:
            for callee in effects.callees_of(node):
                callee.name = prefix + callee.name
            if node.op in effects.PYTHON_OPS:
                calls.bind(node, int(node.attr["token"].s))
        internals.register(function)
    with tf.device("CPU"):
        captures = [[_unpacked(parts[name], kind) for name, kind in each] for each in settings["captures"]]
        tensors = [each[0] if len(each) == 1 else _table_of(*each) for each in captures]
    tail = Tail(library.function[0].signature.name, tensors, settings)

    def make(order: Order) -> list[Array]:
        assert calls.code is copy  # this also keeps the Python ops registered
        with tf.device("CPU"):
            element = list(map(_unpacked, order.element, settings["element"]))
        batch = tail.run(order.settings["key"], element)
        if copy:
            copy.require_unchanged(surely=order.settings["is_at_an_end"])
        return batch

    return make


def kinds_of(element_spec: Any) -> list[str]:
    """For each flat tensor of an element: its type, or that it is a window of rows."""
    return [
        "window" if isinstance(spec, tf.data.DatasetSpec) else flat.dtype.name
        for spec in internals.nest.flatten(element_spec)
        for flat in internals.flat_specs(spec)
    ]


def packed_element(element: list[Any], kinds: list[str]) -> list[Array]:
    with tf.device("CPU"):
        return [
            np.frombuffer(tf.raw_ops.DatasetToGraphV2(input_dataset=tensor).numpy(), np.uint8)
            if kind == "window"
            else _packed(tensor)
            for tensor, kind in zip(element, kinds, strict=True)
        ]


def _packed(tensor: Any) -> Array:
    return np.frombuffer(tf.io.serialize_tensor(tensor).numpy(), np.uint8)


def _unpacked(content: Array, kind: str) -> Any:
    if kind == "window":
        return tf.raw_ops.DatasetFromGraph(graph_def=content.tobytes())
    return tf.io.parse_tensor(content.tobytes(), tf.as_dtype(kind))


def _content_of_table(handle: Any, library: Any) -> list[Any]:
    """A handle does not tell its table's types, but the ops that look things up do."""
    nodes = (node for function in library.function for node in function.node_def)
    finds = {(n.attr["Tin"].type, n.attr["Tout"].type) for n in nodes if n.op == "LookupTableFindV2"}
    failure: Exception = TypeError("a map uses a resource that is not a table")
    for keys, values in finds:
        try:
            return list(tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values))
        except tf.errors.OpError as error:
            failure = error
    raise failure


def _table_of(keys: Any, values: Any) -> Any:
    table = tf.raw_ops.AnonymousHashTable(key_dtype=keys.dtype, value_dtype=values.dtype)
    tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=values)
    return table


class _Lane:
    """A lasting iterator over whatever dataset is put in its slot.

    A new iterator would optimize the script's functions again. And for deterministic kernels TensorFlow would
    make each map sequential that reads files, since it cannot know that nothing here depends on their order.
    """

    def __init__(self, types: list[str], threads: int) -> None:
        spec = tuple(tf.TensorSpec(None, each) for each in types)
        self._slot = slot = tf.raw_ops.VarHandleOp(
            dtype=tf.variant, shape=(), shared_name=internals.ANONYMOUS
        )

        def content(_: Any) -> Any:
            variant = tf.raw_ops.ReadVariableOp(resource=slot, dtype=tf.variant)
            return tf.data.experimental.from_variant(variant, spec)

        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False
        options.experimental_warm_start = False
        options.threading.private_threadpool_size = threads  # a slow read must not hold a thread of the step
        endless = tf.data.Dataset.from_tensors(0).repeat()
        self._iterator = iter(endless.flat_map(as_is(content)).with_options(options))

    def first_of(self, variant: Any) -> list[Any]:
        tf.raw_ops.AssignVariableOp(resource=self._slot, value=variant)
        flat = internals.next_flat(self._iterator)
        assert flat is not None
        return flat


def as_is(function: Callable[..., Any]) -> Any:
    return tf.autograph.experimental.do_not_convert(function)
