"""The step that runs the user's own command."""

import json
import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from support.command import COMMAND, ROOT, result_of, sets, tpuflow
from support.runs import settings_for
from support.servers import eventually
from tpuflow.components.command.work import command
from tpuflow.config.settings_file import settings_from
from tpuflow.core.errors import InputError, Interrupted, TpuflowError
from tpuflow.launch.command.environment import environment_for
from tpuflow.launch.command.rendezvous import Host, Meeting
from tpuflow.preflight.resolution import resolve

FRAMEWORKS = {
    "jax": """
import os, jax
jax.distributed.initialize(
    num_processes=int(os.environ["TPUFLOW_HOSTS"]), process_id=int(os.environ["TPUFLOW_HOST"]))
from jax.experimental import multihost_utils
print("sum", multihost_utils.process_allgather(1 + jax.process_index()).sum())
""",
    "accelerate": """
import torch, accelerate
helper = accelerate.Accelerator()
print("sum", helper.reduce(torch.tensor(1 + helper.process_index), "sum").item())
helper.end_training()
""",
    "torchrun": """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(1 + dist.get_rank()))
print("sum", total.item())
dist.destroy_process_group()
""",
    "tensorflow": """
import tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
own = strategy.run(lambda: tf.constant(1 + strategy.cluster_resolver.task_id))
print("sum", int(strategy.reduce("SUM", own, axis=None)))
""",
}


def run_for(storage, line, *changes):
    settings = settings_for("", storage, "accelerator=cpu-2x1", *changes)
    return resolve(settings_from(settings.model_dump(), [("command", line)]), "command", "one")


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_every_host_runs_it_and_words_of_a_list_stay_words(tmp_path):
    script = "import os, sys; e = os.environ; open(e['TPUFLOW_OUTPUT'] + '/' + e['RANK'], 'w')"
    script += ".write(e['WORLD_SIZE'] + sys.argv[1])"
    done = command(run_for(tmp_path / "a b", ["python", "-c", script, " $(id) ;'"]))
    assert done.output == f"{tmp_path}/a b/runs/one/output"
    written = {file.name: file.read_text() for file in (tmp_path / "a b/runs/one/output").iterdir()}
    assert written == {"0": "2 $(id) ;'", "1": "2 $(id) ;'"}


@pytest.mark.parametrize(
    ("ending", "kind", "message"),
    [
        ("echo no such file; exit 3", TpuflowError, "exited with 3 on host 1.\nno such file"),
        ("kill -KILL $$", TpuflowError, r"ended by signal 9 \(Killed\) on host 1"),
        ("exit 42", Interrupted, "Run again with the run id one"),
    ],
)
def test_one_hosts_end_ends_the_others_and_all_they_have_started(tmp_path, ending, kind, message):
    stray = f"setsid sleep 600 & echo $! > {tmp_path}/next; mv {tmp_path}/next {tmp_path}/pid; wait"
    wait = f"until [ -e {tmp_path}/pid ]; do sleep 0.1; done"
    with pytest.raises(kind, match=message):
        command(run_for(tmp_path, f"if [ $RANK = 0 ]; then {stray}; fi; {wait}; {ending}"))
    eventually(lambda: not is_running(int((tmp_path / "pid").read_text())), 10)


def test_on_a_tpu_the_frameworks_are_left_to_rank_their_own_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu,cpu")
    meeting = Meeting([Host(address=f"127.0.0.{n}", ports=(1, 2, 3)) for n in range(1, 5)], 2)
    found = environment_for(run_for(tmp_path, "true", "accelerator=v5e-16"), meeting)
    assert (found["PJRT_DEVICE"], found["TPUFLOW_HOST"], found["TPUFLOW_HOSTS"]) == (
        "TPU",
        "2",
        "4",
    )
    assert not found.keys() & {"RANK", "WORLD_SIZE", "JAX_COORDINATOR_ADDRESS", "TF_CONFIG"}


@pytest.mark.parametrize(
    ("line", "change", "message"),
    [(" ", "name=x", "command: is needed"), ("true", "accelerator=auto", "has no plan")],
)
def test_what_cannot_run_is_refused(tmp_path, line, change, message):
    with pytest.raises(InputError, match=message):
        run_for(tmp_path, line, change)


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=pytest.mark.long if n in ("torchrun", "tensorflow") else ())
        for n in FRAMEWORKS
    ],
)
def test_each_framework_finds_its_peers(tmp_path, capfd, name):
    (tmp_path / "sum.py").write_text(FRAMEWORKS[name])
    program = "torchrun" if name == "torchrun" else "python"
    command(run_for(tmp_path, f"{program} {tmp_path}/sum.py"))
    assert sorted(re.findall(r"\[host (\d)\] sum 3", capfd.readouterr().err)) == ["0", "1"]


@pytest.mark.full
@pytest.mark.long
def test_the_pytorch_example_learns_the_same_in_two_processes_as_in_one(tmp_path):
    import torch

    config = shutil.copytree(ROOT / "examples/pytorch", tmp_path / "mine") / "settings.yaml"
    short = sets("command=python train.py --steps 50")
    two = tpuflow("run", config, "--pipeline=command", "--run-id=two", "--json", *short)
    assert two.returncode == 0 and len(re.findall(r"of 2: accuracy 0\.[89]", two.stderr)) == 2
    one = result_of("run", config, "--pipeline=command", *short, *sets("accelerator=cpu-1"))
    both = (
        torch.load(f"{r['output']}/checkpoint.pt")["model"] for r in (json.loads(two.stdout), one)
    )
    torch.testing.assert_close(*both, atol=1e-3, rtol=0)
    assert "add --pipeline command" in tpuflow("run", config).stderr


@pytest.mark.full
def test_ctrl_c_lets_the_one_host_that_saves_finish(tmp_path):
    (tmp_path / "neighbour.py").write_text("SECONDS = 2")
    (tmp_path / "slow.py").write_text(
        "import os, signal, time, neighbour\n"
        "def save(*_): time.sleep(neighbour.SECONDS); open('saved', 'w'); os._exit(0)\n"
        "if os.environ['RANK'] == '0': signal.signal(signal.SIGTERM, save)\n"
        "open('ready' + os.environ['RANK'], 'w'); time.sleep(600)"
    )
    line = "timeout 1h python slow.py; echo never > after"
    (tmp_path / "a.yaml").write_text(f"name: a\naccelerator: cpu-2x1\ncommand: {line}")
    with subprocess.Popen([*COMMAND, "run", tmp_path / "a.yaml", "--pipeline=command"]) as running:
        eventually(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        os.kill(running.pid, signal.SIGINT)
        assert running.wait(60) == 1
    assert (tmp_path / "saved").exists() and not (tmp_path / "after").exists()


def test_a_detached_process_is_seen_to_end(tmp_path):
    line = "pid=$(sleep 0.2 >/dev/null & echo $!); "
    line += 'timeout 30 sh -c "while kill -0 $pid; do sleep 0.1; done"'
    assert command(run_for(tmp_path, line, "accelerator=cpu-1")).steps["command"] == "ran"
