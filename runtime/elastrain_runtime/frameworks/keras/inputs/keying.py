"""Gives a function of a pipeline one more argument, a key, on which all of its draws then depend.

The graph is rewritten, since tracing the Python again would miss what `tf.function` has cached, and would
see closures that have changed since the pipeline was built.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from elastrain_runtime.core.seeds import derive
from elastrain_runtime.frameworks.keras import tf_internals
from elastrain_runtime.frameworks.keras.inputs import effects, internals
from elastrain_runtime.frameworks.keras.inputs.effects import Uncuttable, callees_of
from elastrain_runtime.frameworks.keras.inputs.internals import AttrValue, FunctionDef
from elastrain_runtime.frameworks.keras.inputs.tail import PythonCalls

_KEY = "elastrain_key"
_KEY_SPEC = tf.TensorSpec([2], tf.int64)
_INT64 = tf.int64.as_datatype_enum
_CALLS = {"PartitionedCall", "StatefulPartitionedCall", "If", "StatelessIf", "Case", "StatelessCase"}
_LOOPS = {"While", "StatelessWhile"}
# The stateless twin of each op, and where the seed goes among its inputs.
_TWINS = {
    "RandomUniform": ("StatelessRandomUniform", 1),
    "RandomUniformInt": ("StatelessRandomUniformInt", 1),
    "RandomStandardNormal": ("StatelessRandomNormal", 1),
    "TruncatedNormal": ("StatelessTruncatedNormal", 1),
    "Multinomial": ("StatelessMultinomial", 2),
    "SampleDistortedBoundingBoxV2": ("StatelessSampleDistortedBoundingBox", 3),
}
_numbers = itertools.count()


class Keying:
    """One for a pipeline. Draws that the script seeded alike stay alike, as for an image and its mask."""

    def __init__(self, calls: PythonCalls | None, salt: str = "draw") -> None:
        """Without `calls`, calls to Python stay as they are."""
        self._calls = calls
        self._salts = (derive(salt, number) for number in itertools.count())
        self._uses: Counter[int] = Counter()
        self._kept_alive: list[object] = []
        self._automatic_seeds: dict[str, int] = {}

    def keyed(self, function: Any) -> Any:
        """A concrete function that takes an int64 scalar, and then what `function` takes."""
        library = {each.signature.name: each for each in function.graph.as_graph_def().library.function}
        self._automatic_seeds |= internals.automatic_seeds(function)
        name = self._copy(function.function_def, library)
        variables = {id(variable.handle): variable for variable in function.variables}
        # In the order of capture, which unlike that of `variables` is the same in every process.
        seeds = {
            key: self._seeder(variables[key]) for key in map(id, function.captured_inputs) if key in variables
        }
        arguments = effects.arguments_of(function)

        def call(key: Any, *flat: Any) -> Any:
            captured = [
                seeds[id(each)](key) if id(each) in seeds else each for each in function.captured_inputs
            ]
            return tf.raw_ops.StatefulPartitionedCall(
                args=[*flat, *captured, tf.stack([key, 0])],
                Tout=[each.dtype for each in function.outputs],
                f=name,
            )

        specs = [tf.TensorSpec((), tf.int64), *(tf.TensorSpec(each.shape, each.dtype) for each in arguments)]
        return tf.function(call, autograph=False).get_concrete_function(*specs)

    def counted(self, function: Any) -> Callable[[int], Any]:
        """From a first key to a function with the arguments of `function`, whose calls use keys in turn.

        It serves any step of a pipeline, as long as that makes its calls one after another.
        """
        keyed = self.keyed(function)
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in effects.arguments_of(function)]

        def starting_at(first_key: int) -> Any:
            counter = tf.Variable(first_key, dtype=tf.int64, trainable=False).handle

            def call(*flat: Any) -> Any:
                return internals.call_flat(keyed, [_next_of(counter), *flat])

            return tf.function(call, autograph=False).get_concrete_function(*specs)

        return starting_at

    def _seeder(self, variable: Any) -> Callable[[Any], Any]:
        """Each call gets a generator's state of its own, in place of the shared one."""
        use = self._uses[id(variable.handle)] = self._uses[id(variable.handle)] + 1
        has_own_seed = tf_internals.is_keras_seed(variable) and not internals.is_global_keras_seed(variable)
        salt = derive(int(variable.numpy()[0]), use) if has_own_seed else next(self._salts)

        def fresh(key: Any) -> Any:
            if tf_internals.is_keras_seed(variable):
                # Keras keeps 31 bits of each word, and counts its draws in the second.
                words = [key % 2**31 + salt % 2**31, key // 2**31 + salt // 2**31]
            else:
                words = [salt, 0, key][-variable.shape[0] :]
            handle = tf.raw_ops.VarHandleOp(
                dtype=variable.dtype, shape=variable.shape, shared_name=internals.ANONYMOUS
            )
            words = [tf.cast(word, variable.dtype) if tf.is_tensor(word) else word for word in words]
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.convert_to_tensor(words, variable.dtype))
            return handle

        return fresh

    def _copy(self, original: Any, library: dict[str, Any], loops: bool = False) -> str:
        """Each call site gets a copy of its own, with other salts. A loop's body also moves the key on."""
        copy = FunctionDef()
        copy.CopyFrom(original)
        copy.signature.name = f"elastrain_keyed_{next(_numbers)}"
        copy.signature.input_arg.add(name=_KEY, type=_INT64)
        copy.attr.pop("_input_shapes", None)
        seeds = effects.op_seeds(copy.node_def)
        given = Counter(seeds.values())
        automatic = self._automatic_seeds.get(original.signature.name, given.total())
        for node in list(copy.node_def):
            seed = seeds.get(node.name)
            is_automatic = seed is None or (given[seed] == 1 and seed < automatic)
            if node.op in effects.RANDOM_OPS:
                salt = next(self._salts) if is_automatic else derive("seeded", seed)
                self._make_stateless(node, _salted(copy, salt))
            elif node.op in effects.SEEDS_AT and is_automatic:
                _reseed(node, copy, _salted(copy, next(self._salts)))
            elif node.op in effects.PYTHON_OPS and self._calls:
                node.input.insert(0, _salted(copy, next(self._salts)))
                node.attr["Tin"].list.type.insert(0, _INT64)
                self._calls.take_over(node)
            elif any(self._needs_key(library[callee.name], library) for callee in callees_of(node)):
                if "Targuments" in node.attr and len(callees_of(node)) == 1:
                    self._pass_counter(node, copy, library)
                else:
                    self._pass_key(node, library)
        if loops:
            copy.signature.output_arg.add(name=f"{_KEY}_next", type=_INT64)
            copy.ret[f"{_KEY}_next"] = _salted(copy, next(self._salts))
        internals.register(copy)
        return str(copy.signature.name)

    def _pass_key(self, node: Any, library: dict[str, Any]) -> None:
        if node.op not in _CALLS | _LOOPS:
            raise Uncuttable(f"a function draws random numbers or calls Python inside {node.op}")
        body = node.attr["body"].func.name if node.op in _LOOPS else None
        for callee in callees_of(node):
            callee.name = self._copy(library[callee.name], library, loops=callee.name == body)
        _append_input(node, _KEY, "T" if body else "Tin")
        if body:
            node.attr.pop("_output_shapes", None)
            if "output_shapes" in node.attr and node.attr["output_shapes"].list.shape:
                node.attr["output_shapes"].list.shape.add().dim.add(size=2)

    def _pass_counter(self, node: Any, caller: Any, library: dict[str, Any]) -> None:
        """A dataset inside a function calls its own function for each element, and each needs another key."""
        (callee,) = callees_of(node)
        signature = library[callee.name].signature
        name = self._copy(library[callee.name], library)

        def call(*flat: Any) -> Any:
            key = tf.stack([_next_of(flat[-1]), 0])
            types = [tf.as_dtype(each.type) for each in signature.output_arg]
            return tf.raw_ops.StatefulPartitionedCall(args=[*flat[:-1], key], Tout=types, f=name)

        types = [*(tf.as_dtype(each.type) for each in signature.input_arg), tf.resource]
        counted = tf.function(call, autograph=False).get_concrete_function(
            *(tf.TensorSpec(None, each) for each in types)
        )
        start = tf.function(_counter_from_key, autograph=False).get_concrete_function(_KEY_SPEC)
        self._kept_alive += [counted, start]
        key = _salted(caller, next(self._salts))
        counter = caller.node_def.add(name=f"{node.name}_counter", op="StatefulPartitionedCall", input=[key])
        counter.attr["f"].func.name, callee.name = start.name, counted.name
        counter.attr["Tin"].list.type.append(_INT64)
        counter.attr["Tout"].list.type.append(tf.resource.as_datatype_enum)
        node.input.insert(1 + len(node.attr["Targuments"].list.type), f"{counter.name}:output:0")
        node.attr["Targuments"].list.type.append(tf.resource.as_datatype_enum)

    def _needs_key(self, function: Any, library: dict[str, Any]) -> bool:
        ops = effects.RANDOM_OPS | effects.SEEDS_AT.keys() | (effects.PYTHON_OPS if self._calls else set())
        return any(
            node.op in ops or any(self._needs_key(library[each.name], library) for each in callees_of(node))
            for node in function.node_def
        )

    def _make_stateless(self, node: Any, seed: str) -> None:
        for name in ("seed", "seed2"):
            node.attr.pop(name, None)
        if node.op in _TWINS:
            node.op, position = _TWINS[node.op]
            node.input.insert(position, seed)
            node.attr["Tseed"].type = _INT64
            if "Tout" in node.attr:
                node.attr["dtype"].type = node.attr["Tout"].type
                del node.attr["Tout"]
            return
        stand_in = _stand_in_for(node)
        self._kept_alive.append(stand_in)
        node.op = "PartitionedCall"
        node.ClearField("attr")
        node.attr["f"].func.name = stand_in.name
        node.attr["Tin"].list.type.extend(each.dtype.as_datatype_enum for each in stand_in.inputs[:-1])
        node.attr["Tout"].list.type.append(stand_in.outputs[0].dtype.as_datatype_enum)
        _append_input(node, seed, "Tin")


def _stand_in_for(node: Any) -> Any:
    """For an op whose stateless twin takes other inputs."""
    types = {name: tf.as_dtype(value.type) for name, value in node.attr.items() if value.HasField("type")}

    def shuffle(value: Any, seed: Any) -> Any:
        return tf.random.experimental.stateless_shuffle(value, seed)

    def sample(shape: Any, parameter: Any, seed: Any) -> Any:
        whole = tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)
        if node.op == "RandomGamma":
            return tf.raw_ops.StatelessRandomGammaV2(shape=whole, seed=seed, alpha=parameter)
        dtype = types.get("dtype", tf.int64)
        return tf.raw_ops.StatelessRandomPoisson(shape=whole, seed=seed, lam=parameter, dtype=dtype)

    seed = _KEY_SPEC
    if node.op == "RandomShuffle":
        return tf.function(shuffle, autograph=False).get_concrete_function(
            tf.TensorSpec(None, types["T"]), seed
        )
    parameter = tf.TensorSpec(None, types.get("T") or types.get("R", tf.float64))
    return tf.function(sample, autograph=False).get_concrete_function(
        tf.TensorSpec([None], types["S"]), parameter, seed
    )


def _counter_at(first: Any) -> Any:
    counter = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=(), shared_name=internals.ANONYMOUS)
    tf.raw_ops.AssignVariableOp(resource=counter, value=first)
    return counter


def _counter_from_key(key: Any) -> Any:
    return _counter_at(tf.random.stateless_uniform((), key, 0, 2**62, tf.int64))


def _next_of(counter: Any) -> Any:
    return tf.raw_ops.ResourceCountUpTo(resource=counter, limit=2**63 - 1, T=tf.int64)


def _reseed(node: Any, function: Any, key: str) -> None:
    """A shuffle or a dataset of random numbers, which takes its two seeds as inputs."""
    attributes = {"T": AttrValue(type=_INT64), "num": AttrValue(i=2)}
    words = function.node_def.add(name=f"{node.name}_seeds", op="Unpack", input=[key], attr=attributes)
    for number in range(2):
        node.input[effects.SEEDS_AT[node.op] + number] = f"{words.name}:output:{number}"


def _salted(function: Any, salt: int) -> str:
    """The name of a new tensor: the key, with the salt added to its second word."""
    name = f"{_KEY}_{len(function.node_def)}"
    value = AttrValue(tensor=tf.make_tensor_proto([0, salt], tf.int64))
    function.node_def.add(
        name=f"{name}_salt", op="Const", attr={"dtype": AttrValue(type=_INT64), "value": value}
    )
    function.node_def.add(
        name=name, op="AddV2", input=[_KEY, f"{name}_salt:output:0"], attr={"T": AttrValue(type=_INT64)}
    )
    return f"{name}:z:0"


def _append_input(node: Any, tensor: str, types: str) -> None:
    node.input.insert(len(node.attr[types].list.type) + (node.op.endswith(("If", "Case"))), tensor)
    node.attr[types].list.type.append(_INT64)
