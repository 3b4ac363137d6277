"""What surrounds a step's work in its container: restarts, the version, and the last word."""

import subprocess

import pytest

import tpuflow
import tpuflow.components
from support.launcher import expanded
from tpuflow.components.step import step
from tpuflow.core.errors import GaveUp, InputError
from tpuflow.core.failure import Explanation
from tpuflow.core.service_calls import ServiceError
from tpuflow.launch import kubernetes

IN_A_POD = {"KFP_POD_NAME": "step"}


@pytest.fixture
def record(tmp_path):
    (tmp_path / "termination-log").touch()
    return tmp_path / "termination-log"


@pytest.fixture
def start(tmp_path, record):
    """Start the train step's own command, in an image whose Python runs `body`."""

    def started(body, variables, version=tpuflow.__version__, image="flow:1"):
        answer = f"echo {version}" if version else "false"
        programs = {"python3": f'[ "$1" = -c ] && {{ {answer}; exit; }}\n{body}', "sleep": ":"}
        for name, text in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{text}")
            (tmp_path / name).chmod(0o700)
        spec = tpuflow.components.load(image).train.component_spec
        command = [
            expanded(word).replace(kubernetes.TERMINATION_LOG, str(record))
            for word in spec.implementation.container.command
        ]
        variables = variables | {"PATH": f"{tmp_path}:/usr/bin:/bin", "TMPDIR": str(tmp_path)}
        return subprocess.Popen(
            command, env=variables, cwd=tmp_path, stdout=subprocess.PIPE, text=True
        )

    return started


def test_off_kubeflow_python_is_the_process_that_gets_the_signals(start):
    with start("echo $$ $_KFP_RUNTIME $TPUFLOW_IMAGE", {}, image="a';id;'") as shell:
        assert shell.stdout.read().split() == [str(shell.pid), "true", "a';id;'"]


@pytest.mark.parametrize(
    ("ending", "starts", "status"),
    [
        ("[ -e again ] || { touch again; kill -9 $$; }", 2, 0),
        ("[ -e again ] || { touch again; exit 42; }", 2, 0),
        ("exit 1", 1, 1),
        ("exit 2", 1, 2),
        ("kill -9 $$", 4, 137),
    ],
)
def test_on_kubeflow_a_step_restarts_a_python_that_is_killed(start, record, ending, starts, status):
    with start(f"echo started; {ending}", IN_A_POD) as shell:
        assert shell.stdout.read().split() == ["started"] * starts
    assert shell.returncode == status
    if status == 137:
        assert "with status 137" in Explanation.within(record.read_text()).cause


@pytest.mark.parametrize(("version", "held"), [("0.1.0", "0.1.0"), ("", "(none)")])
def test_an_image_of_another_version_is_refused(start, record, version, held):
    with start("echo started", IN_A_POD, version) as shell:
        assert not shell.stdout.read()
    why = Explanation.within(record.read_text())
    assert (shell.returncode, why.step, why.may_pass) == (2, "train", False)
    assert f"holds tpuflow {held}, but tpuflow {tpuflow.__version__} compiled" in why.cause


@pytest.mark.parametrize(
    ("error", "status", "may_pass"),
    [
        (InputError("data.label: there is no nope"), 2, False),
        (ZeroDivisionError("a fault of the user's model"), 1, False),
        (GaveUp("Gave up waiting for v5e-16"), 1, True),
        (ServiceError("The Kubernetes API answered 503", 503), 42, True),
        (ServiceError("The Kubernetes API answered 403", 403), 1, False),
        (InputError(f"begins \N{ROCKET}{'ü' * 9000} ends"), 2, False),
    ],
)
def test_a_failing_step_leaves_its_cause_for_argo(record, monkeypatch, error, status, may_pass):
    monkeypatch.setattr(kubernetes, "TERMINATION_LOG", str(record))
    monkeypatch.setenv("KFP_POD_NAME", "step")
    monkeypatch.setenv("TPUFLOW_TARGET", "kubeflow")
    with pytest.raises(SystemExit) as ended, step("prepare"):
        raise error
    why = Explanation.within(said := record.read_text())
    assert (ended.value.code, why.step, why.may_pass) == (status, "prepare", may_pass)
    assert str(error)[:7] in why.cause and str(error)[-5:] in why.cause
    assert ("Submit again" in said) == may_pass
    # The kubelet cuts a longer one, and Kubeflow's database refuses an emoji.
    assert len(said.encode()) <= 4096 and max(said) <= "\uffff"
