import math

import jax
import numpy as np
import optax
import pytest

from support.language import DECODER, network_for, sums, write_jsonl
from support.runs import prepared_run
from tpuflow.config.settings import TrainSettings
from tpuflow.training.gradients import Gradients
from tpuflow.training.optimizers import Optimizer
from tpuflow.training.schedules import learning_rate


@pytest.mark.full
@pytest.mark.parametrize("name", ["cosine", "linear", "constant", "wsd"])
def test_after_the_warm_up_a_schedule_is_that_of_transformers(name):
    import torch
    import transformers

    given = {"schedule": name, "final_rate_share": None if name == "constant" else 0}
    train = TrainSettings(steps=100, learning_rate=2, warmup_share=0.1, **given)
    theirs = transformers.get_scheduler(
        {"wsd": "warmup_stable_decay", "constant": "constant_with_warmup"}.get(name, name),
        torch.optim.SGD([torch.zeros(1)], 2),
        num_warmup_steps=10,
        num_training_steps=100,
        scheduler_specific_kwargs={"num_decay_steps": 20, "decay_type": "linear"}
        if name == "wsd"
        else {},
    )
    ours = np.broadcast_to(learning_rate(train, np.arange(100)), 100)
    np.testing.assert_allclose(
        ours[10:], [2 * theirs.lr_lambdas[0](n) for n in range(10, 100)], atol=1e-6
    )
    np.testing.assert_allclose(ours[:10], 2 * np.arange(1, 11) / 11, atol=1e-6)


def test_epochs_become_the_steps_that_read_every_row_so_often(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", sums(200))
    run, dataset = prepared_run(source, tmp_path, *DECODER, "train.steps=", "train.epochs=2.5")
    assert run.settings.train.steps == math.ceil(2.5 * dataset.rows("train") / 16)


def test_the_optimizer_gets_its_options():
    changes = ("train.schedule=constant", "train.warmup_share=0", "train.weight_decay=0")
    network, train = network_for(*changes, "train.optimizer_options={b1: 0.5, eps: 1e-2}")
    shapes = {name: network.shapes[name].shape for name in network.trainable}
    weights = expected = {name: np.ones(shape, "f4") for name, shape in shapes.items()}
    ours, theirs = Optimizer(network, train), optax.adam(train.peak_rate, 0.5, 0.95, 1e-2)
    state, moments = ours.initial(weights) | {"weights": weights}, theirs.init(weights)
    for step, size in enumerate((1e-3, -3e-3)):
        gradients = {name: np.full(shape, size, "f4") for name, shape in shapes.items()}
        state, _ = jax.jit(ours.apply)(state, {}, Gradients(gradients, []), step)
        updates, moments = jax.jit(theirs.update)(gradients, moments)
        expected = jax.jit(optax.apply_updates)(expected, updates)
    np.testing.assert_allclose(state["weights"]["norm"], expected["norm"], atol=2e-7, rtol=0)
