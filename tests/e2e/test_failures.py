import json
import shutil

import pytest

from support import builders
from support.command import sets, tpuflow, write_config
from support.runs import prepared_run
from tpuflow.cli.main import main
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.outages import is_loss
from tpuflow.preflight.orders import main_order
from tpuflow.runs.lock import hold_run_lock


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.stpes=5", "Did you mean 'steps'"),
        ("accelerator=v5e-17", "accelerator"),
        ("model.name=resnett", "unknown model"),
        ("data.source=nowhere", "does not exist"),
        ("data.source=empty", "there is no data"),
        ("accelerator=cpu-3", "does not divide"),
        ("model={name: vit, options: {heads: 5}}", "model.options.heads"),
    ],
)
def test_bad_input_is_exit_2_and_one_message_before_training(photos, tmp_path, change, message):
    (tmp_path / "empty").mkdir()
    done = tpuflow("run", write_config(tmp_path, photos), *sets(change))
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("Error") == 1 and message in done.stderr.splitlines()[-1]
    assert not list(tmp_path.glob("storage/runs/*/jobs"))


def test_a_failing_step_shows_its_own_error(tmp_path):
    done = tpuflow("run", write_config(tmp_path, f"tfds:{builders.__file__}:Broken"))
    assert done.returncode == 1
    assert "the builder's own mistake" in done.stderr and "builders.py" in done.stderr
    assert "FAILURE" not in done.stderr


@pytest.mark.full
def test_a_loss_that_goes_nan_stops_the_run_and_promotes_nothing(photos, tmp_path):
    changes = ("train.learning_rate=1e30", "train.steps=100000", "accelerator=cpu-2x1")
    done = tpuflow("run", write_config(tmp_path, photos, *changes))
    assert done.returncode == 1
    assert "the loss is NaN at step 2" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "storage/models").exists()


def test_a_run_that_is_going_cannot_be_started_again(photos, tmp_path):
    run, _ = prepared_run(photos, tmp_path / "storage")
    with hold_run_lock(run):
        done = tpuflow("run", write_config(tmp_path, photos), "--run-id", run.run_id)
    assert done.returncode == 2 and "still going" in done.stderr


def test_a_run_id_of_another_name_is_refused(photos, tmp_path):
    prepared_run(photos, tmp_path)
    with pytest.raises(InputError, match="one is a run of colours"):
        prepared_run(photos, tmp_path, "name=other")


def test_what_a_users_command_prints_is_no_preemption():
    assert is_loss(RuntimeError("UNAVAILABLE: the coordinator"))
    assert not is_loss(TpuflowError("The command exited with 1.\nUNAVAILABLE: my database"))


def test_a_mistake_in_the_arguments_is_one_json_object_too(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "a.yaml", "--pipline", "train", "--json"])
    assert "--pipline" in json.loads(capsys.readouterr().out)["error"]


def test_shards_that_are_begun_again_do_not_pass_for_a_dataset(photos, tmp_path):
    run, dataset = prepared_run(photos, tmp_path)
    shutil.rmtree(folder := tmp_path / "shards" / min(dataset.shard_folders()))
    assert not main_order(run).is_done()
    folder.mkdir()
    assert not main_order(run).is_done()
