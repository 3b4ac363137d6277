import os
import shutil
import signal
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import accuracy_score

import tpuflow
from support.command import ROOT, result_of, sets

OPTIMISED = os.environ | {"XLA_FLAGS": ""}


@pytest.fixture(scope="module")
def quick_start(tmp_path_factory):
    """Run in a folder whose name KFP would rewrite, beside modules that could hide others."""
    folder = tmp_path_factory.mktemp("home") / "python3.11" / "my {{work}}"
    for name in ("models/__init__.py", "components/__init__.py", "kfp.py", "jax.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("raise SystemExit('the wrong module')")
    config = shutil.copy(ROOT / "examples/digits.yaml", folder)
    return config, result_of("run", config, "--run-id", "first", cwd=folder, env=OPTIMISED)


def test_it_learns_and_scikit_learn_agrees(quick_start):
    config, result = quick_start
    table = pq.read_table(result["predictions"]).to_pydict()
    assert len(set(table["id"])) == len(table["id"]) == result["rows"]["test"] == 360
    assert result["metrics"]["accuracy"] == accuracy_score(table["label"], table["prediction"])
    assert result["metrics"]["accuracy"] >= 0.97
    assert result["promoted"] and result["resumed_from_step"] == 0
    assert [name for name, status in result["steps"].items() if status != "ran"] == ["plan"]
    assert Path(result["report"]).is_relative_to(Path(config).parent / "tpuflow-storage")


def test_the_same_run_id_does_nothing_twice(quick_start):
    config, first = quick_start
    handler = signal.getsignal(signal.SIGINT)
    again = tpuflow.run(config, run_id="first", overrides=["promote.threshold=0.9"])
    assert {name for name, how in again.steps.items() if how == "ran"} == {"resolve", "report"}
    assert signal.getsignal(signal.SIGINT) is handler  # which a notebook needs back
    for field in ("metrics", "weights_sha256", "model", "promoted"):
        assert getattr(again, field) == first[field]


def test_the_predict_pipeline_uses_the_champion_on_any_slice(quick_start):
    config, first = quick_start
    changes = sets("accelerator=cpu-1", "predict.source=tfds:tpuflow.datasets.digits:Digits")
    result = result_of("run", config, "--pipeline", "predict", *changes)
    assert result["model"] == first["model"]
    found, expected = (
        pq.read_table(r["predictions"], columns=["id", "prediction"]) for r in (result, first)
    )
    assert found.equals(expected)
