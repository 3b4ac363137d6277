"""A model as pure functions over a flat dict of sharded weights."""

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from tpuflow.models.contracts import MASK, VECTORS, Arrays, Task
from tpuflow.models.layers.embedding_table import Table
from tpuflow.models.layers.transformer import LORA_IN, LORA_OUT
from tpuflow.models.runtime import Runtime
from tpuflow.models.spec import ModelSpec
from tpuflow.parallel import embedding_tables, int8, sharding
from tpuflow.parallel.kernels import kernels_for

Weights = dict[str, Any]


class Network:
    def __init__(
        self, spec: ModelSpec, mesh: Mesh, dtype: str, remat: str = "none", quantize: str = "none"
    ) -> None:
        self.spec, self.mesh, self.task = spec, mesh, spec.make_task()
        self.runtime = Runtime(mesh, remat, quantize, kernels_for(mesh))
        self._dtype = jnp.dtype(dtype)
        self._graph, self._state = _abstract(lambda: self._build(0))
        stored = _stored(self._state)
        self.trainable = tuple(n for n, found in stored.items() if isinstance(found, nnx.Param))
        self.tables = tuple(name for name, found in stored.items() if isinstance(found, Table))
        self.shapes = {name: self._shape(variable) for name, variable in stored.items()}
        self.axes = {name: found.get_metadata().get("axes") for name, found in stored.items()}
        self.matrices = frozenset(name for name, found in stored.items() if _is_matrix(found))
        layered = (n for n in self.matrices if sharding.STACKED in (self.axes[n] or ()))
        self.quantized = frozenset(
            n for n in layered if quantize != "none" and not n.endswith((LORA_IN, LORA_OUT))
        )

    def initial_weights(self, seed: int) -> Weights:
        """Trace this under `jax.jit`, so that each device creates only its own share."""
        return self.weights_of(self._build(seed))

    def shapes_to_predict(self) -> Weights:
        """Each of the `quantized` weights is a pair: its int8 values, and their scales."""
        pairs = {}
        for name in self.quantized:
            like, axes = self.shapes[name], self.axes[name]
            pair = jax.eval_shape(int8.quantized, jax.ShapeDtypeStruct(like.shape, like.dtype))
            pairs[name] = jax.tree.map(functools.partial(self._placed, axes=axes), pair)
        return self.shapes | pairs

    def bind(self, weights: Mapping[str, Any], key: jax.Array | None = None) -> Any:
        """Return the model with these weights: for training if there is a random key."""
        flat = []
        for path, variable in nnx.to_flat_state(self._state):
            if not isinstance(variable, nnx.Variable):
                flat.append((path, weights[_name(path)]))
                continue
            name, like = _name(path), variable.get_value()
            if isinstance(variable, nnx.RngKey):
                base = jax.random.key(0) if key is None else key
                value = jax.random.split(
                    jax.random.fold_in(base, zlib.crc32(name.encode())), like.shape
                )
            elif isinstance(variable, nnx.RngCount):
                value = jnp.zeros(like.shape, like.dtype)
            else:
                value = weights[name]
            flat.append((path, jax.tree.unflatten(jax.tree.structure(variable), [value])))
        model = nnx.merge(self._graph, nnx.from_flat_state(flat))
        if hasattr(model, "runtime"):
            model.runtime = self.runtime
        if key is None:
            model.eval()
        else:
            model.train()
        return model

    def with_vectors(self, weights: Weights, batch: Arrays) -> Arrays:
        """Add what the batch needs of the model's tables."""
        if not self.tables:
            return batch
        wanted = zip(self.tables, self.task.lookups(batch), strict=False)  # perhaps not of all
        return batch | {
            VECTORS: [embedding_tables.look_up(self.mesh, weights[n], rows) for n, rows in wanted]
        }

    def batch_shapes(self, rows: int, placed: NamedSharding, task: Task | None = None) -> Arrays:
        task = task or self.task
        return {
            name: jax.ShapeDtypeStruct((rows, *like.shape[1:]), like.dtype, sharding=placed)
            for name, like in (task.encode(task.no_rows()) | {MASK: np.ones(0, np.float32)}).items()
        }

    def weights_of(self, model: Any) -> Weights:
        return {name: found.get_value() for name, found in _stored(nnx.state(model)).items()}

    def _build(self, seed: int) -> Any:
        return self.spec.make_model(self._dtype, nnx.Rngs(jax.random.key(jnp.uint32(seed))))

    def _shape(self, variable: Any) -> jax.ShapeDtypeStruct:
        return self._placed(variable.get_value(), variable.get_metadata().get("axes"))

    def _placed(self, like: Any, axes: Any) -> jax.ShapeDtypeStruct:
        placed = sharding.weight_sharding(self.mesh, like.shape, axes)
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=placed)


def on_one_cpu(spec: ModelSpec, dtype: str = "float32", remat: str = "none") -> Network:
    """For questions about its shapes, as they would be on any device."""
    sizes = {"data": 1, "fsdp": 1, "tensor": 1}
    network = Network(spec, sharding.make_mesh(sizes, jax.devices("cpu")[:1]), dtype, remat)
    network.runtime = Runtime(network.mesh, remat)
    return network


def weight_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    _, state = _abstract(lambda: spec.make_model(jnp.float32, nnx.Rngs(0)))
    return {name: found.get_value().shape for name, found in _stored(state).items()}


def shardings_of(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)


def _abstract(build: Callable[[], Any]) -> tuple[Any, Any]:
    """Return a model's graph, and its state as shapes."""
    graphs = []

    def state() -> Any:
        graph, found = nnx.split(build())
        graphs.append(graph)
        return found

    shapes = jax.eval_shape(state)
    return graphs[0], shapes


def _is_matrix(variable: Any) -> bool:
    """Biases and norms' scales are not, even when those of all layers are stacked."""
    axes = variable.get_metadata().get("axes") or ()
    return variable.get_value().ndim - axes.count(sharding.STACKED) > 1


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _stored(state: Any) -> dict[str, Any]:
    """Every variable but the random keys, which follow from the seed and the step."""
    flat = nnx.to_flat_state(state)
    return {
        _name(path): found if isinstance(found, nnx.Variable) else nnx.Variable(found)
        for path, found in flat
        if not isinstance(found, nnx.RngState)
    }
