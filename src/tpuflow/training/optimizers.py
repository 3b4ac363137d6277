"""What turns gradients into new weights. Its state is groups of arrays, as they are stored."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from tpuflow.checkpoints.arrays import Groups
from tpuflow.config.settings import TrainSettings
from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.engine.network import Network, Weights
from tpuflow.models.catalogue import task_entry
from tpuflow.models.contracts import Arrays
from tpuflow.parallel import sharding
from tpuflow.training.gradients import Gradients
from tpuflow.training.sparse_tables import SparseTables

FINAL_RATE_SHARE = 0.01
KEY = "train.optimizer"


def learning_rate(train: TrainSettings, step: Any) -> jax.Array:
    """A linear warm-up, then a cosine. Steps count from 0, and the first already learns."""
    warmup = int(train.warmup_share * train.total_steps)
    decay = optax.cosine_decay_schedule(
        train.peak_rate, train.total_steps - warmup, FINAL_RATE_SHARE
    )
    rising = train.peak_rate * (step + 1) / (warmup + 1)
    return jnp.where(step < warmup, rising, decay(jnp.maximum(step - warmup, 0)))


class Optimizer:
    """One of Optax's, whose state is a flat dict of arrays that lie like their weights.

    Embedding tables are too large for that, and have `SparseTables`.
    """

    def __init__(self, network: Network, train: TrainSettings) -> None:
        self._network, self._train, self._tables = network, train, SparseTables(network)
        params = {name: network.shapes[name] for name in network.trainable}
        is_custom = user_code.is_reference(train.optimizer) and params
        adamw = functools.partial(optax.adamw, b2=task_entry(network.spec.task).adam_beta2)
        make = user_code.find(train.optimizer, KEY) if is_custom else adamw
        with user_code.blamed(KEY, f"calling {train.optimizer}"):
            self._optax = make(
                lambda step: learning_rate(train, step), **_offered(make, network, train)
            )
        if not isinstance(self._optax, optax.GradientTransformation):
            raise InputError(
                f"{KEY}: {train.optimizer} returns a {type(self._optax).__name__}. Return an "
                "optax.GradientTransformation."
            )
        with user_code.blamed(KEY, f"a step of {train.optimizer}"):
            self._state = jax.eval_shape(self._optax.init, params)
            if is_custom:  # so that its mistakes show before a chip is asked for
                jax.eval_shape(self._optax.update, params, self._state, params)

    def shapes(self) -> Groups:
        flat = jax.eval_shape(_flat, self._state)
        dense = {name: self._placed(name, like) for name, like in flat.items()}
        return _filled({"optimizer": dense} | self._tables.shapes())

    def initial(self, weights: Weights) -> Groups:
        dense = self._optax.init({name: weights[name] for name in self._network.trainable})
        return _filled({"optimizer": _flat(dense)} | self._tables.initial(weights))

    def apply(
        self, state: Groups, batch: Arrays, gradients: Gradients, step: jax.Array
    ) -> tuple[Groups, Arrays]:
        """Return the next state, and figures to log."""
        train = self._train
        rate, norm = learning_rate(train, step), jnp.float32(optax.tree.norm(gradients.dense))
        scale = train.clip_norm / jnp.maximum(norm, train.clip_norm)
        params, dense = self._apply_dense(state, optax.tree.scale(scale, gradients.dense))
        tables, sparse = self._tables.apply(state, batch, gradients.vectors, rate / train.peak_rate)
        after = {"weights": state["weights"] | params | tables} | dense | sparse
        return _filled(after), {"learning_rate": rate, "gradient_norm": norm}

    def _apply_dense(self, state: Groups, gradients: Weights) -> tuple[Weights, Groups]:
        def stored(path: Any, like: Any) -> Any:
            if not like.size:
                return jnp.zeros(like.shape, like.dtype)
            array = state["optimizer"][_name(path)]
            return jax.random.wrap_key_data(array) if _is_key(like) else array

        params = {name: state["weights"][name] for name in gradients}
        before = jax.tree.map_with_path(stored, self._state)
        updates, after = self._optax.update(gradients, before, params)
        return optax.apply_updates(params, updates), {"optimizer": _flat(after)}

    def _placed(self, name: str, like: Any) -> jax.ShapeDtypeStruct:
        """What has a weight's name and shape lies as that does."""
        network = self._network
        owners = (n for n in network.trainable if name.endswith(f".{n}"))
        alike = max(
            (n for n in owners if network.shapes[n].shape == like.shape), key=len, default=""
        )
        placed = sharding.weight_sharding(network.mesh, like.shape, network.axes.get(alike))
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=placed)


def _filled(groups: Groups) -> Groups:
    return {name: arrays for name, arrays in groups.items() if arrays}


def _offered(make: Callable[..., Any], network: Network, train: TrainSettings) -> dict[str, Any]:
    names = inspect.signature(make).parameters
    if "weight_decay" not in names:
        return {}
    mask = {name: name in network.matrices for name in network.trainable}
    masks = {name: mask for name in ("weight_decay_mask", "mask") if name in names}
    return {"weight_decay": train.weight_decay, **masks}


def _flat(state: Any) -> Weights:
    return {
        _name(path): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(state)
        if leaf.size  # Orbax stores no empty array
    }


def _name(path: Any) -> str:
    return f"state.{jax.tree_util.keystr(path, simple=True, separator='.')}"


def _is_key(like: Any) -> bool:
    return jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)
