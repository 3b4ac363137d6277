import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

import tpuflow
from support.language import DECODER, network_for, sums, write_jsonl
from support.programs import lowered
from support.runs import settings_for, whole_run
from tpuflow.parallel import cpu, int8
from tpuflow.preflight.checks import check_settings


def value_and_gradients(product, rows, outputs):
    draw = np.random.default_rng(0)
    shapes = (2, rows, 48), (outputs, 48), (2, rows, outputs)
    x, weight, change = (draw.normal(size=shape).astype("f4") for shape in shapes)
    x[0] *= 1000  # which one scale for all rows would not survive
    y, back = jax.vjp(product, x, weight)
    exact = x @ weight.T, change @ weight, np.einsum("rlo,rli->oi", change, x)
    return zip((y, *back(change)), exact, strict=True)


def error(found, exact):
    return (np.linalg.norm(found - exact, axis=-1) / np.linalg.norm(exact, axis=-1)).max()


@pytest.mark.parametrize(("rows", "outputs"), [(3, 96), (40, 16)])
def test_the_cpus_own_product_is_exact_and_int8_is_near(rows, outputs):
    assert max(error(*pair) for pair in value_and_gradients(cpu.multiply, rows, outputs)) < 1e-5
    errors = [error(*pair) for pair in value_and_gradients(int8.in_training, rows, outputs)]
    assert min(errors[:2]) > 1e-3 and max(errors) < 0.03


def test_a_tpu_is_given_matmuls_of_int8():
    settings = settings_for(
        "synthetic", "unused", *DECODER, "accelerator=v5e-4", "train.remat=full"
    )
    spec = network_for()[0].spec
    quantized = settings.model_copy(
        update={"train": settings.train.model_copy(update={"quantize": "int8"})}
    )

    def count(settings):
        lines = lowered("train", settings, spec).as_text().splitlines()
        return sum("dot_general" in line and line.count("xi8>") == 2 for line in lines)

    assert count(settings) == 0 and count(quantized) >= 2 * 7


def test_a_model_that_cannot_is_refused():
    with pytest.raises(tpuflow.InputError, match=r"train.quantize: cnn cannot use int8; decoder"):
        check_settings(settings_for("a", "b", "model.name=cnn", "train.quantize=int8"), "train")


@pytest.mark.full
def test_a_sharded_run_learns_in_int8_and_its_int8_weights_say_the_same(tmp_path):
    pairs = [{"prompt": f"{n}:{c}", "response": c.upper() * 3} for n in range(99) for c in "abc"]
    asked = write_jsonl(tmp_path / "in.jsonl", [{"prompt": f"7:{c}"} for c in "abc"])
    changes = (*DECODER, "train.steps=120", "train.learning_rate=0.01", "train.batch_size=32")
    changes += ("train.quantize=int8", "predict.quantize=int8", "predict.max_new_tokens=6")
    changes += (f"predict.source={asked}", "accelerator=cpu-4", "train.mesh.tensor=2")
    result = whole_run(settings_for(write_jsonl(tmp_path / "a.jsonl", pairs), tmp_path, *changes))
    assert pq.read_table(result.predictions)["prediction"].to_pylist() == ["AAA", "BBB", "CCC"]

    def losses(how):
        given = {"predict.quantize": how, "predict.output": "score"}
        return tpuflow.load_model(result.model, given).predict(sums(9))["prediction"].to_numpy()

    assert 1e-6 < np.abs(losses("int8") / losses("none") - 1).max() < 0.02
