import jax
import numpy as np
import optax
import pytest
from flax import nnx

from support.runs import mesh_of, prepared_run, rows_of, train
from tpuflow.config.settings import TrainSettings
from tpuflow.engine.network import Network
from tpuflow.engine.placement import Placement
from tpuflow.models import Runtime
from tpuflow.models.spec import specify
from tpuflow.parallel import sharding
from tpuflow.runs.metrics_log import read_metrics
from tpuflow.training import train_step
from tpuflow.training.schedules import learning_rate


def setup(photos, storage, *changes):
    run, dataset = prepared_run(photos, storage, *changes)
    settings = run.settings
    spec = specify(settings, dataset.preprocessing)
    network = Network(spec, mesh_of(settings), settings.compute_dtype)
    batch = network.task.encode(rows_of(run, dataset, "train")[:16]) | {"mask": np.ones(16, "f4")}
    placed = Placement(sharding.batch_sharding(network.mesh), 16).put(batch)
    return settings.train, network, batch, placed


def test_the_step_is_optax_adamw_with_clipping_on_a_plain_model(photos, tmp_path):
    changes = ("accelerator=cpu-8", "model.options.dropout=0", "train.clip_norm=0.5")
    settings, network, batch, placed = setup(
        photos,
        tmp_path,
        *changes,
        "train.warmup_share=0.25",
        "train.augment=none",
        "train.learning_rate=1e-3",
    )
    state, step = train_step.initial_state(network, 0), train_step.compile_step(network, settings)
    model = network.spec.make_model("float32", Runtime(), nnx.Rngs(jax.random.key(0)))
    rates = optax.warmup_cosine_decay_schedule(1e-3 / 4, 1e-3, 3, 12, 1e-5)
    adamw = optax.adamw(
        rates, weight_decay=0.05, mask=lambda tree: jax.tree.map(lambda p: p.ndim > 1, tree)
    )
    chain = optax.chain(optax.clip_by_global_norm(0.5), adamw)
    optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)

    @nnx.value_and_grad
    def reference(model):
        logits = model(numbers=batch["input.image"].reshape(16, -1) / 127.5 - 1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    for index in range(8):
        state, metrics = step(state, placed, np.int32(index))
        loss, gradients = reference(model)
        optimizer.update(model, gradients)
        np.testing.assert_allclose(metrics["loss"], loss, rtol=1e-4)
    for name, expected in network.weights_of(model).items():
        np.testing.assert_allclose(state["weights"][name], expected, atol=5e-6, err_msg=name)


@pytest.mark.parametrize("model", ["mlp", "cnn", pytest.param("vit", marks=pytest.mark.full)])
def test_each_of_8_devices_holds_an_eighth_and_the_step_reuses_it(photos, tmp_path, model):
    settings, network, _, batch = setup(
        photos, tmp_path, "accelerator=cpu-8", f"model.name={model}"
    )
    before = train_step.initial_state(network, 0)
    state, _ = train_step.compile_step(network, settings)(before, batch, np.int32(0))
    assert all(array.is_deleted() for array in jax.tree.leaves(before))
    for group in state.values():
        held = np.sum([[s.data.nbytes for s in a.addressable_shards] for a in group.values()], 0)
        shares = held / sum(array.nbytes for array in group.values())
        assert len(shares) == 8 and shares.max() < 0.15


def test_bfloat16_computes_on_float32_weights(photos, tmp_path):
    _, network, batch, _ = setup(photos, tmp_path, "train.precision=bfloat16", "model.name=vit")
    images = batch["input.image"].astype("f4")
    outputs = jax.eval_shape(lambda weights: network.bind(weights)(images), network.shapes)
    assert outputs.dtype == "bfloat16"
    assert {str(shape.dtype) for shape in network.shapes.values()} == {"float32"}


@pytest.mark.parametrize("model", ["cnn", "vit"])
def test_an_image_of_any_size_fits(photos, tmp_path, model):
    _, network, batch, _ = setup(photos, tmp_path, f"model.name={model}", "data.image_size=37")
    images = batch["input.image"].astype("f4")
    assert jax.eval_shape(lambda w: network.bind(w)(images), network.shapes).shape == (16, 3)


@pytest.mark.parametrize("steps", [1, 2, 19, 20, 1000])
def test_any_number_of_steps_has_a_schedule_that_learns(steps):
    rates = np.array(learning_rate(TrainSettings(steps=steps), np.arange(steps)))
    assert rates.min() > 0 and rates.max() == pytest.approx(1e-3)


def test_the_first_and_last_steps_are_always_logged(photos, tmp_path):
    run, _ = train(photos, tmp_path, "train.log_every=5")
    lines = read_metrics(run)
    assert [line["step"] for line in lines] == [1, 5, 10, 12]
    assert all(line["throughput"] > 0 and line["learning_rate"] > 0 for line in lines)
