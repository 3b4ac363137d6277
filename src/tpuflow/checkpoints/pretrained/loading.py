"""Puts the weights of `model.init_from` on the mesh."""

import functools

import jax

from tpuflow.checkpoints.loading import load_model
from tpuflow.checkpoints.pretrained import plain_orbax, staging
from tpuflow.checkpoints.pretrained.tensors import from_safetensors
from tpuflow.core import progress
from tpuflow.engine.network import Network, Weights, frozen_as, is_head
from tpuflow.models import catalogue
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


def given_weights(run: Run, network: Network) -> Weights:
    """Those of `model.init_from`, and of the stored models that the task calls."""
    given = inherited_weights(run, run.pretrained, network) if run.pretrained else {}
    for name, model in stored_models(run.settings).items():
        other, weights = load_model(model, network.mesh, "float32")
        given |= frozen_as(name, {weight: weights[weight] for weight in other.own_shapes})
    return given


def inherited_weights(run: Run, pretrained: Pretrained, network: Network) -> Weights:
    if pretrained.format == "tpuflow":
        return _from_model(pretrained.location, network)
    if pretrained.format == "orbax":
        weights = plain_orbax.load(pretrained.location, network)
        if any(is_head(name) and name not in weights for name in network.own_shapes):
            progress.note(_NEW_HEAD)
        return weights
    with_head = staging.keeps_head(pretrained.task, pretrained.classes, network.spec)
    if not with_head:
        progress.note(_NEW_HEAD)
    return from_safetensors(staging.weights_folder(run.layout, pretrained), network, with_head)


def _from_model(uri: str, network: Network) -> Weights:
    model = open_model(uri)
    names = staging.inherited_names(model.spec, network.spec)
    _, weights = load_model(model, network.mesh, "float32")
    if model.spec != model.spec.without_lora():
        merged = catalogue.model_class(model.spec.name).merged
        for name in names:  # one at a time, so that only one is there twice
            merge = functools.partial(merged, model.spec.make_config(), name)
            parts = {key: array for key, array in weights.items() if key.startswith(name)}
            weights[name] = jax.jit(merge, out_shardings=network.shapes[name].sharding)(parts)
    if not staging.shares_head(model.spec, network.spec):
        progress.note(_NEW_HEAD)
    return {name: weights[name] for name in names}
