"""Runs as real processes, which are stopped, frozen and moved."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.command import (
    COMMAND,
    benchmark,
    logged_losses,
    sets,
    tpuflow,
    write_config,
)
from support.language import DECODER, sums, write_jsonl
from support.runs import prepared_run, settings_for, train, whole_run
from support.servers import eventually
from tpuflow.preflight.preparation import prepare
from tpuflow.runs.job import WORKER_MODULE, Job

pytestmark = pytest.mark.full


def started(config, *changes):
    command = [*COMMAND, "run", config, "--run-id", "one", *sets(*changes)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def workers_of(running):
    children = psutil.Process(running.pid).children(recursive=True)
    return [child for child in children if "launch.worker" in " ".join(child.cmdline())]


def saved_steps(folder):
    manifests = folder.glob("storage/runs/one/checkpoints/*/manifest.json")
    return sorted(int(manifest.parent.name) for manifest in manifests)


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one():
    figures = benchmark("kills.py", "3")
    assert figures["last_resumed_from"] > 0 and figures["left_half_a_checkpoint"] > 0


@pytest.mark.long
def test_a_stopped_run_moves_from_two_hosts_to_four_devices_to_eight(tmp_path):
    source = write_jsonl(tmp_path / "sums.jsonl", sums(900))
    changes = (*DECODER, "train.steps=60", "checkpoint.every_steps=5", "checkpoint.keep=99")
    config, stops = write_config(tmp_path, source, *changes), [0]
    train(source, tmp_path / "storage", *changes, run_id="unbroken")
    for accelerator, number in (("cpu-2x4", signal.SIGTERM), ("cpu-4", signal.SIGINT)):
        with started(config, f"accelerator={accelerator}") as running:
            while max(saved_steps(tmp_path), default=0) <= stops[-1] and running.poll() is None:
                time.sleep(0.01)
            running.send_signal(number)
            said = running.communicate()[0]
        stops.append(int(re.search(r"Saved step (\d+)", said)[1]))
        assert (
            stops[-1]
            == saved_steps(tmp_path)[-1]
            == max(logged_losses(tmp_path / "storage", "one"))
        )
    result = dict(
        whole_run(settings_for(source, tmp_path / "storage", *changes, "accelerator=cpu-8"))
    )
    assert result["resumed_from_step"] == stops[2] > stops[1] > 0
    expected = logged_losses(tmp_path / "storage", "unbroken")
    assert logged_losses(tmp_path / "storage", "one") == pytest.approx(expected, abs=1e-3)
    assert all(word in Path(result["report"]).read_text() for word in ("MFU", "goodput", "stall"))


@pytest.mark.long
def test_a_frozen_host_ends_the_attempt_and_an_early_sigterm_stops_the_next(photos, tmp_path):
    changes = ("accelerator=cpu-2x1", "train.steps=1e6", "checkpoint.every_steps=1e6")
    changes += ("checkpoint.every_minutes=0.02", "launch.stall_minutes=0.5")
    config = write_config(tmp_path, photos, *changes)
    with started(config) as running:
        eventually(lambda: len(saved_steps(tmp_path)) > 1, 200)  # by the clock, on both hosts
        second = tpuflow("run", config, "--run-id", "one")
        workers = workers_of(running)
        workers[-1].suspend()
        said = running.communicate(timeout=60)[0]
    assert second.returncode == 2 and "still going" in second.stderr
    assert running.returncode == 1 and "dead or stuck" in said
    assert not any(worker.is_running() for worker in workers)

    last, log = saved_steps(tmp_path)[-1], tmp_path / "log"
    job = tmp_path / "storage/runs/one/jobs/train/job.json"
    code = "import sys; from tpuflow.launch import processes; from tpuflow.runs import job; "
    code += "processes.launch(job.Job.read(sys.argv[1]))"
    with (
        log.open("w") as file,
        subprocess.Popen([sys.executable, "-c", code, job], stderr=file) as running,
    ):
        eventually(lambda: "Resuming" in log.read_text(), 200)
        workers_of(running)[1].terminate()  # before the first step
        running.wait(100)
    assert last < saved_steps(tmp_path)[-1] < last + 20
    assert f"saved step {saved_steps(tmp_path)[-1]:,}" in log.read_text()


@pytest.mark.long
def test_a_restart_compiles_neither_the_step_nor_validation(tmp_path):
    run, _ = prepared_run("synthetic", tmp_path, *DECODER, "accelerator=cpu-2")
    job = Job(kind="train", run=run, dataset=prepare(run).dataset, scores_start=True).store()
    command, telling = [sys.executable, "-m", WORKER_MODULE, job], {"JAX_LOG_COMPILES": "1"}
    hits = []
    for _ in range(2):
        done = subprocess.run(command, env=os.environ | telling, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        hits.append(
            set(re.findall(r"cache hit for '(\w+)'", done.stderr.split("on validation")[0]))
        )
        shutil.rmtree(run.uri("checkpoints", "12"))
    assert hits == [set(), {"jit_train_step", "jit__checksums", "jit_results"}]
