"""The projects in examples/custom, which use nothing but what the manual names."""

import ast
import shutil

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

from support import programs
from support.command import ROOT, logged_losses, result_of, sets
from support.runs import mesh_of, stopping_at, whole_run
from tpuflow.checkpoints.loading import load_model
from tpuflow.config.settings_file import load_settings
from tpuflow.runs.registry import open_model

NAMES = ["diffusion", "language", "two_tower"]
SHORT = ("train.steps=8", "train.log_every=1", "checkpoint.every_steps=4")


def project(name, folder):
    return shutil.copytree(ROOT / "examples/custom" / name, folder / name) / "settings.yaml"


@pytest.mark.parametrize("name", NAMES)
def test_it_is_short_and_imports_nothing_of_tpuflow(name):
    files = [file for file in (ROOT / "examples/custom" / name).iterdir() if file.is_file()]
    assert sum(len(file.read_text().splitlines()) for file in files) < 120
    [code] = (file for file in files if file.suffix == ".py")
    assert "tpuflow" not in ast.dump(ast.parse(code.read_text()))


@pytest.mark.full
@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[pytest.mark.long] * (it != "two_tower")) for it in NAMES]
)
def test_it_is_the_same_on_two_hosts_resumes_and_lowers_for_a_slice(name, tmp_path):
    def settings(storage, *changes):
        config = ROOT / "examples/custom" / name / "settings.yaml"
        return load_settings(config, [f"storage={tmp_path / storage}", *SHORT, *changes])

    one = whole_run(settings("one"))
    two = whole_run(settings("two", "accelerator=cpu-2x2"))
    losses = [logged_losses(tmp_path / storage, "one") for storage in ("one", "two")]
    assert len(losses[0]) == 8 and losses[1] == pytest.approx(losses[0], 1e-4)
    assert two.metrics == pytest.approx(one.metrics, 1e-3)
    with stopping_at(3):
        whole_run(settings("broken"))
    resumed = whole_run(settings("broken"))
    assert (resumed.resumed_from_step, resumed.weights_sha256) == (3, one.weights_sha256)
    spec = open_model(one.model).spec
    for program in ("train", "evaluate", "predict"):
        on_chips = settings("one", "accelerator=v5e-16", "train.remat=full")
        chips = 1 if (name, program) == ("language", "predict") else 16  # each has a replica
        text = programs.lowered(program, on_chips, spec).as_text()
        assert f"mhlo.num_partitions = {chips} " in text


@pytest.mark.full
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.long) for n in NAMES[:2]] + NAMES[2:]
)
@pytest.mark.long
def test_it_plans_and_compiles_for_both_targets(name, tmp_path):
    config, chips = project(name, tmp_path), ("accelerator=v5e-16", "image=flow:1")
    assert result_of("plan", config, *sets(*chips))["fits"]
    for target in ("kubeflow", "vertex"):
        where = sets(*chips, "storage=gs://bucket/s", "vertex={project: p, region: us-west4}")
        made = result_of("compile", config, "--target", target, "--out", tmp_path / target, *where)
        [path] = (path for path in made["pipelines"] if path.endswith("train.yaml"))
        with open(path) as file:
            assert load_settings(config).model.name in file.read()


@pytest.mark.full
def test_the_language_model_generates_what_its_whole_pass_finds_likeliest(tmp_path):
    config = ROOT / "examples/custom/language/settings.yaml"
    settings = load_settings(config, [f"storage={tmp_path}", "train.steps=60"])
    result = whole_run(settings)
    network, weights = load_model(open_model(result.model), mesh_of(settings), "float32")
    written = pq.read_table(result.predictions)["token_ids"].to_pylist()
    for prompt, new in zip(("2+3=", "17+25=", "30+9="), written, strict=True):
        tokens = np.array([[256, *prompt.encode(), *new]])
        places = np.arange(tokens.shape[1])[None]
        logits = jax.jit(lambda *given: network.bind(weights)(*given))(
            tokens, 0 * places + 1, places
        )
        assert len(new) > 1 and logits[0, len(prompt) : -1].argmax(-1).tolist() == new
