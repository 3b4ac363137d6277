"""Chips that the user already holds: this machine's, and hosts behind a real sshd on loopback."""

import contextlib
import getpass
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.command import COMMAND, ROOT, logged_losses, write_config
from support.runs import settings_for, train
from support.servers import eventually, free_port, running
from tpuflow.components.command.work import command
from tpuflow.config import attached
from tpuflow.config.settings_file import load_settings
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.preflight.resolution import resolve

LONG = ("train.steps=400", "checkpoint.every_steps=400", "train.log_every=1")


@pytest.mark.parametrize(
    ("device", "subsystem", "count", "name"),
    [
        ("0x0027", "0x004e", 4, "v2-8"),
        ("0x0063", "0x0", 1, "v5e-1"),
        ("0x0062", "0x0", 4, "v5p-8"),
        ("0x0042", "0x0", 1, ""),
    ],
)
def test_this_machines_chips_are_named(tmp_path, monkeypatch, device, subsystem, count, name):
    for number in range(count):
        (folder := tmp_path / f"0000:00:0{number}.0").mkdir()
        for file, value in {
            "vendor": "0x1ae0",
            "device": device,
            "subsystem_device": subsystem,
        }.items():
            (folder / file).write_text(f"{value}\n")
    monkeypatch.setattr(attached, "PCI_DEVICES", tmp_path)
    assert attached.attached_tpu() == name


@pytest.mark.parametrize(
    ("named", "taken"),
    [("", "v6e-4"), ("auto", "v6e-4"), ("v5e-auto", "v5e-auto"), ("cpu-1", "cpu-1")],
)
def test_they_are_used_unless_the_settings_name_others(tmp_path, named, taken):
    (tmp_path / "a.yaml").write_text(f"name: a\naccelerator: {named}")
    assert load_settings(tmp_path / "a.yaml", (), "v6e-4").accelerator == taken


@pytest.mark.parametrize(
    ("hosts", "message"),
    [("a;b", "names 2, which are not the hosts"), ("-oProxyCommand=x", "a name or address")],
)
def test_hosts_that_cannot_be_right_are_refused(photos, tmp_path, hosts, message):
    with pytest.raises(InputError, match=message):
        resolve(settings_for(photos, tmp_path, f"launch.hosts={hosts}"), "train", "one")


@pytest.mark.full
@pytest.mark.long
def test_the_notebooks_cells_run(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/colab.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    shown = [
        out.data for cell in notebook.cells for out in cell.get("outputs", ()) if "data" in out
    ]
    assert "'accuracy': 0.9" in shown[0]["text/plain"] and "'prediction'" in shown[1]["text/plain"]
    assert "<svg" in shown[2]["text/html"]


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    """Give the server, and the settings that reach it as two hosts."""
    folder, port = tmp_path_factory.mktemp("ssh"), free_port()
    for key in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
        )
    with contextlib.suppress(PermissionError):
        Path("/run/sshd").mkdir(exist_ok=True)
    (folder / "sshd").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nPasswordAuthentication no\nUsePAM yes\n"
        f"SetEnv XLA_FLAGS={os.environ['XLA_FLAGS']}\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "ssh").write_text(
        f"Host closed\nPort {free_port()}\nHost *\nHostName 127.0.0.1\nPort {port}\n"
        f"User {getpass.getuser()}\nIdentityFile {folder}/user\nIdentitiesOnly yes\n"
        f"UserKnownHostsFile {folder}/known\n"
    )
    program = shutil.which("sshd") or "/usr/sbin/sshd"
    with running(folder, program, "-D", "-e", "-f", folder / "sshd") as server:
        eventually(lambda: "Server listening" in (folder / "sshd.log").read_text())
        reach = f"launch.ssh=ssh -F {folder}/ssh", f"launch.python={sys.executable}"
        yield psutil.Process(server.pid), ("accelerator=cpu-2x1", "launch.hosts=one,two", *reach)


def named(parent, word):
    found = []
    for process in parent.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if word in " ".join(process.cmdline()) else []
    return found


def are_gone(processes):
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


@contextlib.contextmanager
def started(config, *arguments):
    words = [*COMMAND, "run", config, "--run-id=one", "--json", *arguments]
    with open(config.with_name("log"), "a") as log:
        run = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log, text=True)
    with run:
        try:
            yield run
        finally:
            run.kill()


@pytest.mark.full
@pytest.mark.long
def test_two_hosts_train_through_a_cancel_and_a_lost_connection(sshd, photos, tmp_path):
    (server, reach), storage = sshd, tmp_path / "storage"
    config = write_config(
        tmp_path, photos, *reach, *LONG, "checkpoint.every_steps=20", "checkpoint.keep=99"
    )

    def saved():
        return {int(m.parent.name) for m in storage.glob("runs/one/checkpoints/*/manifest.json")}

    with started(config) as run:
        eventually(saved)
        workers = named(server, "tpuflow.launch")
        run.send_signal(signal.SIGINT)
        assert run.wait(120) == 1
    assert len(workers) == 4 and are_gone(workers)
    before = saved()
    assert f"Saved step {max(before)}" in (tmp_path / "log").read_text()

    with started(config) as run:
        eventually(lambda: saved() - before)
        workers = named(server, "tpuflow.launch")
        named(psutil.Process(run.pid), "-- two")[0].kill()
        result = json.loads(run.communicate(timeout=300)[0])
    assert "lost: The connection to two has ended" in (tmp_path / "log").read_text()
    assert are_gone(workers) and not named(server, "tpuflow")
    assert result["resumed_from_step"] > max(before) and result["metrics"]["accuracy"] > 0.9
    train(photos, storage, *LONG, run_id="here")
    ours, expected = logged_losses(storage, "one"), logged_losses(storage, "here")
    assert ours == pytest.approx(expected, abs=1e-3)


@pytest.mark.full
def test_a_fault_on_one_host_ends_the_run_and_the_other_host(sshd, tmp_path):
    server, reach = sshd
    line = "command=if [ $RANK = 1 ]; then sleep 1; echo broken; exit 7; fi; sleep 600"
    with pytest.raises(TpuflowError, match=r"exited with 7 on host 1.\nbroken"):
        command(resolve(settings_for("", tmp_path, *reach, line), "command", "one"))
    eventually(lambda: not server.children(recursive=True), 10)


@pytest.mark.full
@pytest.mark.parametrize("how", ["killed", "silent"])
def test_workers_leave_when_their_launcher_does(sshd, tmp_path, how):
    server, reach = sshd
    line = "command=touch $TPUFLOW_OUTPUT/$RANK; sleep 600"
    minutes = f"launch.heartbeat_minutes={0.1 if how == 'silent' else 10}"
    with started(write_config(tmp_path, "", *reach, line, minutes), "--pipeline=command") as run:
        eventually(lambda: len(list(tmp_path.glob("storage/runs/one/output/*"))) == 2)
        workers, clients = (
            named(server, "tpuflow.") + named(server, "sleep"),
            named(psutil.Process(run.pid), " -T "),
        )
        assert len(workers) >= 8 and len(clients) == 2
        if how == "killed":
            run.kill()
        for client in clients if how == "silent" else ():
            client.suspend()
        try:
            eventually(lambda: are_gone(workers), 30)
        finally:
            for client in clients:
                with contextlib.suppress(psutil.NoSuchProcess):
                    client.kill()


@pytest.mark.full
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("launch.hosts=one,closed", "cannot reach closed"),
        ("launch.python=/no/python", "does not run tpuflow"),
    ],
)
def test_a_host_that_is_not_ready_is_named(sshd, tmp_path, change, message):
    server, reach = sshd
    with pytest.raises(InputError, match=message):
        command(
            resolve(settings_for("", tmp_path, *reach, "command=true", change), "command", "one")
        )
    eventually(lambda: not server.children(recursive=True), 10)
