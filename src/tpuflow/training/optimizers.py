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
from tpuflow.core.errors import InputError, suggest
from tpuflow.engine.network import Network, Weights
from tpuflow.models.catalogue import task_entry
from tpuflow.models.contracts import Arrays
from tpuflow.parallel import sharding
from tpuflow.training.gradients import Gradients
from tpuflow.training.schedules import learning_rate
from tpuflow.training.sparse_tables import SparseTables

KEY = "train.optimizer"


class Optimizer:
    """One of Optax's, whose state is a flat dict of arrays that lie like their weights.

    Embedding tables are too large for that, and have `SparseTables`.
    """

    def __init__(self, network: Network, train: TrainSettings) -> None:
        self._network, self._train, self._tables = network, train, SparseTables(network)
        params = {name: network.shapes[name] for name in network.trainable}
        is_custom = user_code.is_reference(train.optimizer) and params
        train = train if params else train.model_copy(update={"optimizer_options": {}})
        adamw = functools.partial(optax.adamw, b2=task_entry(network.spec.task).adam_beta2)
        make = user_code.find(train.optimizer, KEY) if is_custom else adamw
        with user_code.blamed(KEY, f"calling {train.optimizer}"):
            options = _offered(make, network, train) | _options(make, train)
            self._optax = make(lambda step: learning_rate(train, step), **options)
        if not isinstance(self._optax, optax.GradientTransformation):
            raise InputError(
                f"{KEY}: {train.optimizer} returns a {type(self._optax).__name__}. Return an "
                "optax.GradientTransformation."
            )
        with user_code.blamed(KEY, f"a step of {train.optimizer}"):
            self._state = jax.eval_shape(self._optax.init, params)
            if (
                is_custom or train.optimizer_options
            ):  # so that its mistakes show before a chip is asked for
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


def _options(make: Callable[..., Any], train: TrainSettings) -> dict[str, Any]:
    taken = list(inspect.signature(make).parameters.values())[1:]
    names = [
        it.name for it in taken if it.name not in ("weight_decay", "mask", "weight_decay_mask")
    ]
    takes_any = any(it.kind is it.VAR_KEYWORD for it in taken)
    for name, value in train.optimizer_options.items():
        key = f"{KEY}_options.{name}"
        if name in ("learning_rate", "weight_decay"):
            raise InputError(f"{key}: is a setting of its own. Write train.{name}.")
        if name not in names and not takes_any:
            raise InputError(f"{key}: {train.optimizer} has no such option. {suggest(name, names)}")
        if name in ("b1", "b2") and not (isinstance(value, int | float) and 0 <= value < 1):
            raise InputError(f"{key}: should be at least 0 and under 1, such as 0.9.")
    return dict(train.optimizer_options)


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
