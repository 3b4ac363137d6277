import json
import random
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from support.command import COMMAND, result_of, tpuflow, write_config
from support.language import DECODER
from support.runs import mesh_of, prepared_run, train
from tpuflow.checkpoints import arrays, catalogue
from tpuflow.checkpoints.export import export_best
from tpuflow.core.errors import TpuflowError
from tpuflow.engine.network import Network
from tpuflow.training import saving, train_step

# Wide enough for data files that are not hashed, and whose values alone show the damage.
CHANGES = (*DECODER, "model.options.vocabulary=20000", "train.steps=8", "accelerator=cpu-2")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    storage = tmp_path_factory.mktemp("trained")
    run, _ = train("synthetic", storage, *CHANGES)
    fourth = catalogue.checkpoints(run)[0]
    shapes = train_step.state_shapes(Network(fourth.spec, mesh_of(run.settings), "float32"))
    state = arrays.load(catalogue.arrays_uri(run, 4), shapes, fourth.checksums)
    return storage, run, shapes, jax.device_get(state)


@pytest.fixture
def run(trained, tmp_path):
    storage = str(shutil.copytree(trained[0], tmp_path / "storage"))
    settings = trained[1].settings.model_copy(update={"storage": storage})
    return trained[1].model_copy(update={"settings": settings})


def files_of(run, step, folder=""):
    found = Path(catalogue.checkpoint_uri(run, step, folder)).rglob("*")
    return sorted((f for f in found if f.is_file() and f.stat().st_size), key=size_of)


def size_of(file):
    return file.stat().st_size


def flip(file, draw):
    content = bytearray(file.read_bytes())
    content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
    file.write_bytes(content)


SPOILERS = [
    flip,
    lambda file, draw: file.write_bytes(file.read_bytes()[: draw.randrange(size_of(file) - 1)]),
    lambda file, draw: file.unlink(),
]


@pytest.mark.parametrize("case", range(30))
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(trained, run, case, capsys):
    draw, files = random.Random(case), files_of(run, 8)
    manifest = Path(catalogue.manifest_uri(run, 8))
    victim = manifest if case < 3 else draw.choice(files[-3:] if case < 18 else files)
    SPOILERS[case % 3](victim, draw)
    found = catalogue.survey(run).get(8, "unfinished")
    assert isinstance(found, str) or catalogue.damage_of(run, found)
    checkpoint, state = saving.restore(run, trained[2])
    said = capsys.readouterr().err
    assert checkpoint.step == 4 and ("checkpoints/8" in said or "step 8 is unfinished" in said)
    np.testing.assert_equal(jax.device_get(state), trained[3])


def test_a_changed_digit_in_a_manifest_is_damage(run):
    manifest = Path(catalogue.manifest_uri(run, 8))
    manifest.write_text(manifest.read_text().replace('"depth": 2', '"depth": 3'))
    assert "is damaged" in catalogue.survey(run)[8]


def test_a_damaged_best_checkpoint_never_becomes_the_model(run, capsys):
    assert catalogue.best_checkpoint(run).step == 8
    flip(files_of(run, 8, "arrays/weights")[-1], random.Random(0))
    assert export_best(run).step == 4
    assert "checkpoints/8" in capsys.readouterr().err
    assert len(list(Path(run.layout.models("colours")).iterdir())) == 1


def test_the_commands_list_verify_and_refuse_to_export_damage(run, tmp_path):
    config = write_config(tmp_path, "synthetic")
    listed = result_of("checkpoints", "list", config, "one")["checkpoints"]
    assert [(found["step"], found["best"]) for found in listed] == [(4, False), (8, True)]
    assert listed[1]["bytes"] == sum(map(size_of, files_of(run, 8, "arrays")))
    flip(files_of(run, 8, "arrays/weights")[-1], random.Random(0))
    verified = tpuflow("checkpoints", "verify", config, "one", "--json")
    damage = [bool(found["damage"]) for found in json.loads(verified.stdout)["checkpoints"]]
    assert (verified.returncode, damage) == (1, [False, True])
    refused = tpuflow("checkpoints", "export", config, "one", tmp_path / "out")
    assert refused.returncode == 1 and "checkpoints/8" in refused.stderr
    assert not list(tmp_path.glob("out/*")) and "Traceback" not in refused.stderr
    unknown = tpuflow("checkpoints", "list", config, "on")
    assert unknown.returncode == 2 and "Did you mean 'one'" in unknown.stderr


@pytest.mark.full
@pytest.mark.long
def test_a_full_disk_fails_clearly_and_leaves_the_last_checkpoint_whole(tmp_path):
    """The disk is a small tmpfs in a mount namespace of its own, and is copied out afterwards."""
    config = write_config(tmp_path, "synthetic", *CHANGES)
    (tmp_path / "storage").mkdir()
    script = (
        "mount -t tmpfs -o size=12m tmpfs storage || exit 99; "
        '"$@"; status=$?; cp -a storage after; exit $status'
    )
    command = ["unshare", "-rm", "sh", "-c", script, "sh", *COMMAND, "run", config, "--run-id=one"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "checkpoints/8: No space left on the disk" in done.stderr
    (tmp_path / "after").replace(tmp_path / "storage")
    run, _ = prepared_run("synthetic", tmp_path / "storage", *CHANGES)
    [whole] = catalogue.checkpoints(run)
    assert whole.step == 4 and not catalogue.damage_of(run, whole)
    assert train("synthetic", tmp_path / "storage", *CHANGES)[1].resumed_from_step == 4


@pytest.mark.parametrize(
    "error", [OSError(116, "Stale file handle"), ValueError("UNAUTHENTICATED")]
)
def test_a_failure_to_read_is_not_damage(trained, run, monkeypatch, error):
    def failing(*_):
        raise error

    monkeypatch.setattr(arrays.ocp, "load_checkpointables", failing)
    with pytest.raises(TpuflowError, match="checkpoints/8/arrays cannot be read"):
        saving.restore(run, trained[2])
    assert [found.step for found in catalogue.checkpoints(run)] == [4, 8]
