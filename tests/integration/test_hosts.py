import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pyarrow.parquet as pq
import pytest

from support.command import COMMAND, logged_losses, result_of, tpuflow, write_config
from support.data import write_photos
from support.runs import prepared_run, settings_for, whole_run
from support.servers import eventually
from tpuflow.launch import peers
from tpuflow.runs import job as protocol


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.full
def test_one_device_eight_devices_and_two_processes_agree(tmp_path):
    tmp_path /= "Zoë's [old] 100% #1"  # which Orbax would take for a glob
    write_photos(tmp_path / "data/train", 100)
    write_photos(tmp_path / "data/test", 22, seed=1)
    changes = ("model.name=cnn", "train.steps=20", "checkpoint.every_steps=20")
    settings = settings_for(
        tmp_path / "data", tmp_path / "storage", *changes, "predict.batch_size=8"
    )
    results = {
        name: dict(whole_run(settings.model_copy(update={"accelerator": name}), run_id=name))
        for name in ("cpu-1", "cpu-8", "cpu-2x4")
    }
    losses = logged_losses(tmp_path / "storage", "cpu-1")
    expected = pq.read_table(results["cpu-1"]["predictions"]).to_pydict()
    assert len(losses) == 20 and len(set(expected["id"])) == 22
    for name in ("cpu-8", "cpu-2x4"):
        assert logged_losses(tmp_path / "storage", name) == pytest.approx(losses, abs=1e-4)
        assert results[name]["metrics"] == pytest.approx(results["cpu-1"]["metrics"], abs=1e-4)
        found = pq.read_table(results[name]["predictions"]).to_pydict()
        close = {"score": pytest.approx(expected["score"], abs=1e-4)}
        close["scores"] = [pytest.approx(it, abs=1e-4) for it in expected["scores"]]
        assert found == expected | close


@pytest.mark.full
@pytest.mark.long
def test_a_killed_run_leaves_no_worker_and_resumes_to_the_same_weights(photos, tmp_path):
    changes = ("accelerator=cpu-2x1", "train.steps=60", "checkpoint.every_steps=20")
    config = write_config(tmp_path, photos, *changes)
    settings = settings_for(photos, tmp_path / "storage", *changes)
    expected = dict(whole_run(settings_for(photos, tmp_path / "other", *changes)))
    with subprocess.Popen([*COMMAND, "run", config, "--run-id", "killed"]) as running:
        while not list(tmp_path.glob("storage/runs/killed/checkpoints/*/manifest.json")):
            assert running.poll() is None
            time.sleep(0.01)
        steps = psutil.Process(running.pid).children(recursive=True)
        running.kill()
    eventually(lambda: all(map(has_ended, steps)), 20)
    resumed = dict(whole_run(settings, run_id="killed"))
    assert 0 < resumed["resumed_from_step"] < 60
    assert resumed["weights_sha256"] == expected["weights_sha256"]

    # Damage that only the second host meets.
    (tmp_path / "storage/runs/killed/trained.json").unlink()
    own = tmp_path / "storage/runs/killed/checkpoints/60/arrays/weights/ocdbt.process_1/d"
    max(own.iterdir(), key=lambda file: file.stat().st_size).write_bytes(b"")
    mended = dict(whole_run(settings, run_id="killed"))
    assert (mended["resumed_from_step"], mended["weights_sha256"]) == (
        40,
        expected["weights_sha256"],
    )


@pytest.mark.full
@pytest.mark.long
def test_a_missing_tpu_is_refused_and_can_be_rehearsed(photos, tmp_path):
    config = write_config(tmp_path, photos, "accelerator=v4-16")
    refused = tpuflow("run", config)
    assert refused.returncode == 2 and "--rehearse" in refused.stderr
    assert "error" in json.loads(tpuflow("run", config, "--json").stdout)
    assert result_of("run", config, "--rehearse")["metrics"]["accuracy"] > 0.9


def test_a_host_whose_peer_never_starts_says_how_many_it_expected(photos, tmp_path):
    run, _ = prepared_run(photos, tmp_path, "accelerator=cpu-2x1")
    job = protocol.Job(kind="train", run=run, dataset="unread")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {
        peers.COORDINATOR_VARIABLE: address,
        peers.HOST_VARIABLE: "0",
        protocol.JOIN_SECONDS_VARIABLE: "2",
    }
    command = [sys.executable, "-m", protocol.WORKER_MODULE, job.store()]
    done = subprocess.run(command, env=environment, timeout=50, capture_output=True, text=True)
    assert done.returncode != 0
    assert "has 2 hosts, but they had not all started after 2 s" in done.stderr
