"""A step over the whole batch, exactly as the model wrote it. It runs on one worker, with checkpoints."""

from typing import Any

from elastrain.training import graphs, internals, randomness
from elastrain.training.batches import Batch, Layout
from elastrain.training.fit_call import NotElastic


class WholeStep:
    parts = 1

    def __init__(self, model: Any, layout: Layout, jit_compile: bool) -> None:
        def step(leaves: Any) -> Any:
            with randomness.through_generator():
                return model.train_step(layout.pack(leaves))

        self._step = graphs.trace_step(model, step, [layout.specs], jit_compile)
        self.functions = [self._step]
        for node in graphs.nodes_of(self._step):
            if node.op in randomness.STATEFUL_RANDOM_OPS:
                raise NotElastic(f"its step uses {node.op}, whose state cannot be saved")

    def run(self, batch: Batch) -> Any:
        return internals.call_flat(self._step, batch.tensors())
