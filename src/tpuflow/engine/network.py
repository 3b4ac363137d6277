"""A model as pure functions over a flat dict of sharded weights."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.sharding import Mesh, NamedSharding

from tpuflow.core import user_code
from tpuflow.models.axes import Axes, axes_of, rules_of
from tpuflow.models.calling import Bound
from tpuflow.models.catalogue import model_class
from tpuflow.models.contracts import MASK, VECTORS, Arrays
from tpuflow.models.layers.embedding_table import Table
from tpuflow.models.layers.lora import SCALES, is_adapter, lora_of
from tpuflow.models.layers.transformer import quantized_layers
from tpuflow.models.runtime import OFFLOAD, Runtime
from tpuflow.models.spec import ModelSpec
from tpuflow.models.tasks.base import Task
from tpuflow.parallel import embedding_tables, int8, sharding
from tpuflow.parallel.compiler_options import options_for
from tpuflow.parallel.kernels import kernels_for

Weights = dict[str, Any]


class Network:
    def __init__(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        dtype: str,
        remat: str = "none",
        quantize: str = "none",
        runtime: Runtime | None = None,
    ) -> None:
        self.spec, self.mesh, self.task = spec, mesh, spec.make_task()
        self.runtime = runtime or Runtime(mesh, remat, quantize, kernels_for(mesh))
        self.dtype = jnp.dtype(dtype)
        self._graph, self._state, rules = _abstract(lambda: self._build(0))
        self.is_linen = issubclass(model_class(spec.name), linen.Module)
        stored = _stored(self._state)
        self.lora = lora_of(spec.make_config())
        params = [name for name, found in stored.items() if isinstance(found, nnx.Param)]
        self.base = frozenset(filter(self._is_base, params))  # which LoRA leaves as it is
        self.trainable = tuple(name for name in params if name not in self.base)
        self.tables = tuple(name for name, found in stored.items() if isinstance(found, Table))
        self.axes = {name: axes_of(found, rules) for name, found in stored.items()}
        self.shapes = {n: self._placed(it.get_value(), self.axes[n]) for n, it in stored.items()}
        packed = {n for it in self.base if it + SCALES in stored for n in (it, it + SCALES)}
        self.matrices = frozenset(
            n for n in stored.keys() - packed if _is_matrix(self.shapes[n], self.axes[n])
        )
        for name in self.base & self.matrices if self.lora and self.lora.base != "float32" else ():
            if self.axes[name]:  # as the large ones have
                self.shapes[name] = self.shapes[name].update(dtype=jnp.bfloat16)
        layered = (n for n in self.matrices if sharding.STACKED in (self.axes[n] or ()))
        self.quantized = frozenset(n for n in layered if quantize != "none" and not is_adapter(n))
        # Built-in layers take these in the compute type, so inference need not hold them in more.
        self.narrowed = frozenset(
            name
            for name in self.matrices - {*self.tables}
            if self.axes[name] and not user_code.is_reference(spec.name)
            if self.shapes[name].dtype.itemsize > self.dtype.itemsize
        )
        self.own_shapes = dict(self.shapes)  # without those of the frozen models
        plain = dataclasses.replace(self.runtime, remat="none", quantize="none")
        self._frozen = {
            name: Network(other, mesh, dtype, runtime=plain) if other else self
            for name, other in spec.frozen.items()
        }
        for name, other in self._frozen.items():
            self.shapes |= frozen_as(name, other.own_shapes)
            self.axes |= frozen_as(
                name, {weight: other.axes[weight] for weight in other.own_shapes}
            )

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit`, for every program that runs this model, with the chip's compiler options.

        Like any function with such options, the result cannot be called within another.
        """

        @functools.wraps(function)
        def in_float32(*args: Any, **kwargs: Any) -> Any:
            # By default a TPU rounds float32 operands to bfloat16, and a GPU to TensorFloat-32.
            with jax.default_matmul_precision("highest"):
                return function(*args, **kwargs)

        tuned = options_for(self.mesh, self.runtime.remat == OFFLOAD)
        options["compiler_options"] = tuned | (options.get("compiler_options") or {})
        return jax.jit(in_float32 if self.dtype == jnp.float32 else function, **options)

    def initial_weights(self, seed: int, given: Weights | None = None) -> Weights:
        """Trace this under `jax.jit`, so that each device creates only its own share."""
        made = self.weights_of(self._build(seed))
        made |= {name: made[name].astype(self.shapes[name].dtype) for name in self.base}
        weights = made | (given or {})
        for name in (name for name, other in self._frozen.items() if other is self):
            weights |= frozen_as(name, {it: jnp.copy(weights[it]) for it in self.own_shapes})
        return weights

    def unquantized(self, name: str) -> jax.ShapeDtypeStruct:
        """What a weight is like in the model that it comes from."""
        like = self.shapes[name]
        if name + SCALES not in self.base:
            return like
        shape = *like.shape[:-1], like.shape[-1] * (2 if like.dtype == jnp.uint8 else 1)
        return self._placed(jax.ShapeDtypeStruct(shape, jnp.float32), self.axes[name])

    def held(self, name: str, weight: jax.Array) -> Weights:
        """Return it as this model holds it, which may be quantised, with its scales."""
        if not self.lora or name + SCALES not in self.base:
            return {name: weight.astype(self.shapes[name].dtype)}
        names = name, name + SCALES
        placed = tuple(self.shapes[it].sharding for it in names)
        quantize = jax.jit(quantized_layers, static_argnums=1, out_shardings=placed)
        return dict(
            zip(names, jax.block_until_ready(quantize(weight, self.lora.base)), strict=True)
        )

    def shapes_to_predict(self) -> Weights:
        """Each of the `quantized` weights is a pair: its int8 values, and their scales."""
        shapes = self.shapes | {n: self.shapes[n].update(dtype=self.dtype) for n in self.narrowed}
        for name in self.quantized:
            like, axes = self.shapes[name], self.axes[name]
            pair = jax.eval_shape(int8.quantized, jax.ShapeDtypeStruct(like.shape, like.dtype))
            shapes[name] = jax.tree.map(functools.partial(self._placed, axes=axes), pair)
        return shapes

    def to_predict(self, name: str, weight: jax.Array) -> Any:
        """Return it as `shapes_to_predict` has it, from any mesh of the same devices."""
        if name in self.quantized:
            placed = shardings_of(self.shapes_to_predict()[name])
            return jax.jit(_int8_layers, out_shardings=placed)(weight)
        weight = weight.astype(self.dtype) if name in self.narrowed else weight
        return jax.device_put(weight, self.shapes[name].sharding)

    def on(self, mesh: Mesh) -> "Network":
        """The same model on another mesh, for inference."""
        return Network(self.spec, mesh, self.dtype.name, quantize=self.runtime.quantize)

    def bind(self, weights: Mapping[str, Any], key: jax.Array | None = None) -> Bound:
        """Return the model with these weights: for training if there is a random key."""
        frozen = {}
        for name, other in self._frozen.items():
            held = frozen_as(name, {weight: weight for weight in other.own_shapes})
            module = other._merged({weight: weights[it] for it, weight in held.items()}, None)
            frozen[name] = Bound(module, other.runtime, None)
        return Bound(self._merged(weights, key), self.runtime, key, frozen)

    def _merged(self, weights: Mapping[str, Any], key: jax.Array | None) -> nnx.Module:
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
        return nnx.merge(self._graph, nnx.from_flat_state(flat))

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

    def _is_base(self, name: str) -> bool:
        """A head for tokens belongs to the base. Any other is trained whole, with its pooler."""
        is_own = self.task.signature.per != "token" and (is_head(name) or is_pooler(name))
        return bool(self.lora) and not is_adapter(name) and not is_own

    def _build(self, seed: int) -> Any:
        rngs = nnx.Rngs(jax.random.key(jnp.uint32(seed)))
        return self.spec.make_model(self.dtype, self.runtime, rngs, self.task)

    def _placed(self, like: Any, axes: Any) -> jax.ShapeDtypeStruct:
        placed = sharding.weight_sharding(self.mesh, like.shape, axes)
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=placed)


def on_one_cpu(
    spec: ModelSpec, dtype: str = "float32", remat: str = "none", quantize: str = "none"
) -> Network:
    """For questions about its shapes, as they would be on any device."""
    mesh = sharding.one_cpu_mesh()
    return Network(spec, mesh, dtype, quantize=quantize, runtime=Runtime(mesh, remat))


def weight_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    return {name: like.shape for name, like in on_one_cpu(spec).own_shapes.items()}


def frozen_as(name: str, by_weight: Mapping[str, Any]) -> dict[str, Any]:
    """A frozen model's weights are stored beside the trained one's, so that a model is whole."""
    return {f"frozen.{name}.{weight}": value for weight, value in by_weight.items()}


def is_head(weight: str) -> bool:
    """Such weights belong to one task and its classes."""
    return "head" in weight.split(".")[:-1]


def is_pooler(weight: str) -> bool:
    return weight.startswith("pooler.")


def shardings_of(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)


def _abstract(build: Callable[[], Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Return a model's graph, its state as shapes, and its sharding rules."""
    graphs = []

    def state() -> Any:
        graph, found = nnx.split(module := build())
        graphs.append((graph, rules_of(module)))
        return found

    shapes = jax.eval_shape(state)
    return graphs[0][0], shapes, graphs[0][1]


def _int8_layers(stacked: jax.Array) -> Any:
    """One after another, so that only one is in float32 at a time."""
    return jax.lax.map(int8.quantized, stacked)


def _is_matrix(like: jax.ShapeDtypeStruct, axes: Axes | None) -> bool:
    """Biases and norms' scales are not, even when those of all layers are stacked."""
    return like.ndim - (axes or ()).count(sharding.STACKED) > 1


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
