"""A traced program as a TensorFlow function of any number of rows."""

from typing import Any

import numpy as np
import tensorflow as tf

from tpuflow.checkpoints.savedmodel.operations import RULES, Unsupported
from tpuflow.checkpoints.savedmodel.program import Program, Value

MAX_INLINE = 4096  # elements. Larger constants are variables, since a graph is at most 2 GB


class Graph:
    def __init__(self, program: Program) -> None:
        self._program = program
        if lacking := sorted({step.primitive for step in program.steps} - RULES.keys()):
            raise Unsupported(", ".join(lacking))
        operands = {id(it): it for step in program.steps for it in step.operands}
        self.variables = {
            key: tf.Variable(np.asarray(it)[None], trainable=False)
            for key, it in operands.items()
            if not isinstance(it, Value) and np.size(it) > MAX_INLINE
        }

    def __call__(self, batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        inputs, steps, outputs = self._program
        rows = tf.shape(next(iter(batch.values())))[0]
        tensors = {id(value): batch[name][:, None] for name, value in inputs.items()}
        tensors |= {key: tf.convert_to_tensor(it) for key, it in self.variables.items()}

        def read(it: Any) -> tf.Tensor:
            return tensors[id(it)] if id(it) in tensors else tf.constant(np.asarray(it)[None])

        for step in steps:
            found = RULES[step.primitive](step, *map(read, step.operands))
            for value, tensor in zip(step.results, tf.nest.flatten(found), strict=True):
                tensor.set_shape([None, *value.shape])
                tensors[id(value)] = tensor
        return {
            name: tf.broadcast_to(read(it)[:, 0], [rows, *it.shape[1:]])
            for name, it in outputs.items()
        }
