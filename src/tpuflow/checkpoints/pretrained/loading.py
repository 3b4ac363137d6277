"""Puts the weights of `model.init_from` on the mesh."""

import functools
from collections.abc import Container

import jax

from tpuflow.checkpoints.loading import load_model
from tpuflow.checkpoints.pretrained import categories, plain_orbax, staging
from tpuflow.checkpoints.pretrained.tensors import from_safetensors
from tpuflow.core import progress
from tpuflow.engine.network import Network, Weights, frozen_as, is_head
from tpuflow.models.layers import lora
from tpuflow.runs.artifacts import Pretrained, Run
from tpuflow.runs.frozen_models import stored_models
from tpuflow.runs.registry import open_model

_NEW_HEAD = "model.init_from has another task, loss or classes, so the head starts anew"


def starting_weights(run: Run, network: Network) -> Weights:
    """Those that training begins with."""
    given = given_weights(run, network)
    new = {name: shape.sharding for name, shape in network.shapes.items() if name not in given}

    def create(given: Weights) -> Weights:
        weights = network.initial_weights(run.settings.train.seed, given)
        return {name: weights[name] for name in new}

    return given | jax.jit(create, out_shardings=new)(given) if new else given


def given_weights(run: Run, network: Network, wanted: Container[str] | None = None) -> Weights:
    """Those of `model.init_from`, and of the stored models that the task calls."""
    given = inherited_weights(run, run.pretrained, network, wanted) if run.pretrained else {}
    for name, model in stored_models(run.settings).items():
        other, weights = load_model(model, network.mesh, "float32")
        given |= frozen_as(name, {weight: weights[weight] for weight in other.own_shapes})
    return given


def inherited_weights(
    run: Run, pretrained: Pretrained, network: Network, wanted: Container[str] | None = None
) -> Weights:
    """All that it has for the model, or those that are `wanted`."""
    wanted = network.shapes if wanted is None else wanted
    if pretrained.format == "tpuflow":
        weights = _from_model(pretrained.location, network, wanted)
    elif pretrained.format == "orbax":
        found, weights = plain_orbax.load(pretrained.location, network, wanted), {}
        for name in list(found):
            weights |= network.held(name, found.pop(name))
    else:
        with_head = staging.keeps_head(pretrained.task, pretrained.classes, network.spec)
        folder, adapter = staging.weights_folders(run.layout, pretrained)
        weights = from_safetensors(folder, network, with_head, adapter, wanted)
    if any(is_head(name) and name in wanted and name not in weights for name in network.own_shapes):
        progress.note(_NEW_HEAD)
    return weights


def _from_model(uri: str, network: Network, wanted: Container[str]) -> Weights:
    model, weights = open_model(uri), Weights()
    if names := [n for n in staging.inherited_names(model.spec, network.spec) if n in wanted]:
        needed = {part for name in names for part in lora.parts_of(name)}
        earlier, stored = load_model(model, network.mesh, "float32", wanted=needed)
        for name in names:  # one at a time, so that only one is there twice
            parts = {part: stored.pop(part) for part in lora.parts_of(name) if part in stored}
            merge = functools.partial(lora.merged, earlier.lora, name)
            placed = network.unquantized(name).sharding
            weight = jax.jit(merge, out_shardings=placed)(parts) if len(parts) > 1 else parts[name]
            if name in categories.weights_by_category(model.spec.name):
                both = model.spec.preprocessing, network.spec.preprocessing
                grow = functools.partial(categories.with_new_rows, *both)
                weight = jax.jit(grow, out_shardings=placed)(weight)
            weights |= network.held(name, weight)
    return weights
