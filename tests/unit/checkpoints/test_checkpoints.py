import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.command import ROOT, logged_losses
from support.runs import mesh_of, prepared_run, stop_at, train
from tpuflow.checkpoints import arrays, catalogue
from tpuflow.checkpoints.export import export_best
from tpuflow.checkpoints.loading import load_model
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.outages import is_loss
from tpuflow.launch.launcher import launch
from tpuflow.models.catalogue import MODELS, ModelEntry
from tpuflow.runs.job import Job
from tpuflow.runs.registry import open_model
from tpuflow.training import record, train_step


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    storage = tmp_path_factory.mktemp("unbroken")
    return storage, train(photos, storage)[1]


@pytest.fixture
def storage(unbroken, tmp_path):
    return shutil.copytree(unbroken[0], tmp_path / "storage")


def test_every_kind_of_state_resumes_across_an_epoch(photos, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "stateful", ModelEntry("support.stateful:Stateful"))
    _, expected = train(photos, tmp_path, "model.name=stateful", run_id="unbroken")
    stop_at(5, photos, tmp_path, "model.name=stateful")
    monkeypatch.delattr(train_step, "initial_state")  # no state may be made only to be replaced
    run, resumed = train(photos, tmp_path, "model.name=stateful")
    assert (resumed.resumed_from_step, resumed.weights_sha256) == (5, expected.weights_sha256)
    assert logged_losses(tmp_path, "one") == logged_losses(tmp_path, "unbroken")
    last = catalogue.checkpoints(run)[-1].model(run)
    _, weights = load_model(last, mesh_of(run.settings), "float32")
    assert weights["calls"] == 12 and jnp.abs(weights["norm.mean"]).max() > 0


def test_a_run_resumes_on_another_slice(photos, tmp_path, unbroken):
    stop_at(6, photos, tmp_path, "accelerator=cpu-8")
    assert train(photos, tmp_path, "accelerator=cpu-2")[1].resumed_from_step == 6
    expected = logged_losses(unbroken[0], "one")
    assert logged_losses(tmp_path, "one") == pytest.approx(expected, abs=1e-4)


def test_a_half_written_checkpoint_is_passed_over(photos, storage, unbroken, capsys):
    shutil.rmtree(storage / "runs/one/checkpoints/12")
    (storage / "runs/one/checkpoints/8/manifest.json").unlink()
    run, resumed = train(photos, storage)
    assert "Resuming from step 4" in capsys.readouterr().err
    assert resumed.weights_sha256 == unbroken[1].weights_sha256
    assert [found.step for found in catalogue.checkpoints(run)] == [4, 8, 12]


def test_a_flipped_bit_is_noticed(photos, storage, unbroken, capsys):
    files = (storage / "runs/one/checkpoints/12/arrays/weights").rglob("*")
    largest = max(filter(Path.is_file, files), key=lambda file: file.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    _, resumed = train(photos, storage)
    assert (resumed.resumed_from_step, resumed.weights_sha256) == (8, unbroken[1].weights_sha256)
    assert "Going back" in capsys.readouterr().err


def test_more_steps_announce_the_new_schedule(photos, tmp_path, capsys):
    stop_at(10, photos, tmp_path, "train.steps=20")
    train(photos, tmp_path, "train.steps=40")
    assert "from 0.00218 to 0.00358" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [("train.seed=1", "train.seed: .* with 0, not 1"), ("train.steps=8", "reached step 12")],
)
def test_a_change_that_would_make_another_run_is_refused(photos, storage, change, message):
    with pytest.raises(InputError, match=message):
        prepared_run(photos, storage, change)


def test_changed_data_cannot_be_resumed(photos, storage, tmp_path):
    changed = shutil.copytree(photos, tmp_path / "photos")
    (changed / "red/0.png").unlink()
    with pytest.raises(InputError, match="the data has changed"):
        prepared_run(changed, storage)


def test_a_last_save_that_fails_in_the_background_fails_the_run(photos, tmp_path, monkeypatch):
    def full_disk():
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(arrays, "save_in_background", lambda *_: full_disk)
    with pytest.raises(TpuflowError, match=r"checkpoints/3: .*No space left"):
        train(photos, tmp_path, "train.steps=3")
    assert not list(tmp_path.glob("runs/one/checkpoints/*/manifest.json"))


def test_the_best_on_validation_is_kept_and_exported_whole(photos, storage, tmp_path):
    run, _ = prepared_run(photos, storage, "checkpoint.keep=1")
    for found, accuracy in zip(catalogue.checkpoints(run), (0.9, 0.5, 0.7), strict=True):
        changed = found.model_copy(update={"validation": {"accuracy": accuracy}})
        changed.write(catalogue.manifest_uri(run, found.step))
    catalogue.prune(run)
    assert catalogue.begun_steps(run) == [4, 12]
    _, expected = load_model(catalogue.checkpoints(run)[0].model(run), mesh_of(run.settings), "f4")
    moved = shutil.move(export_best(run).uri, tmp_path / "moved")
    shutil.rmtree(storage)
    eight = run.settings.model_copy(update={"accelerator": "cpu-8"})
    _, weights = load_model(open_model(str(moved)), mesh_of(eight), "float32")
    np.testing.assert_equal(jax.device_get(weights), jax.device_get(expected))
    assert not (moved / "arrays/optimizer").exists()
    [with_orbax_alone] = re.findall(
        "```python(.*?)```", (ROOT / "docs/formats.md").read_text(), re.DOTALL
    )
    exec(with_orbax_alone, names := {"folder": str(moved / "arrays")})
    np.testing.assert_equal(names["weights"], jax.device_get(expected))


def test_a_checksum_sees_swapped_elements():
    values = jnp.arange(12.0).reshape(3, 4)
    sums = arrays.checksums({"x": {"a": values, "b": values[::-1], "c": values.T}})["x"]
    assert len(set(sums.values())) == 3


def test_an_outage_is_not_taken_for_damage(photos, storage, monkeypatch):
    def unavailable(*_):
        raise KeyError("no handler could load it") from ValueError("UNAVAILABLE: 503")

    monkeypatch.setattr(arrays.ocp, "load_checkpointables", unavailable)
    with pytest.raises(KeyError) as raised:
        train(photos, storage)
    assert is_loss(raised.value)
    assert len(list(storage.glob("runs/one/checkpoints/*/manifest.json"))) == 3


def test_a_run_can_end_at_the_step_where_it_was_stopped(photos, tmp_path):
    stop_at(3, photos, tmp_path)
    run, _ = train(photos, tmp_path, "train.steps=3")
    assert export_best(run).step == 3


def test_a_run_is_not_finished_once_its_last_checkpoint_is_gone(photos, storage, unbroken):
    run, _ = prepared_run(photos, storage)
    record.record(run, unbroken[1])
    assert record.finished(run)
    catalogue.remove_checkpoint(run, 12)
    assert not record.finished(run)


def test_a_start_with_other_settings_cannot_take_over_a_run(photos, tmp_path):
    late, _ = prepared_run(photos, tmp_path, "train.seed=1")
    train(photos, tmp_path)
    with pytest.raises(InputError, match=r"train\.seed"):
        record.finished(late)


def test_a_stop_at_a_due_step_saves_first_and_measures_on_resuming(photos, tmp_path):
    run = stop_at(4, photos, tmp_path)
    assert catalogue.checkpoints(run)[0].validation is None
    with open(run.uri("metrics.jsonl"), "a") as log:
        log.write('{"step": 5, "lo')
    train(photos, tmp_path)
    assert all(found.validation for found in catalogue.checkpoints(run))
    assert list(logged_losses(tmp_path, "one")) == list(range(1, 13))


def test_of_two_starts_with_other_settings_only_the_later_trains(photos, tmp_path):
    first, _ = prepared_run(photos, tmp_path, "train.seed=1")
    prepared_run(photos, tmp_path)
    with pytest.raises(InputError, match="still going"):
        launch(Job(kind="train", run=first, dataset="unread"))
