"""A failed run says which step failed, why and what to do, and a waiting one what for.

The messages are those that Argo 4.0.5 gave under Kubeflow Pipelines 2.17.0.
"""

import subprocess

import pytest

from support.command import COMMAND, result_of, sets
from support.servers import eventually
from tpuflow.core.failure import Explanation

on_kubeflow = pytest.mark.parametrize("target", ["kubeflow"])
on_vertex = pytest.mark.parametrize("target", ["vertex"])
NO_LABEL = Explanation("prepare", "data.label: there is no column 'nope'.", may_pass=False)
NO_CHIPS = Explanation("train", "Gave up waiting for v5e-16 after 24 hours.", may_pass=True)
EXITED = "main: Error (exit code 1)"
DRIVER_LOG = """\
I1229 10:00:00.000000      19 main.go:200] input ComponentSpec:{
  "executorLabel": "exec-resolve"
}
F1229 10:00:00.100000      19 main.go:110] KFP driver: configmaps "kfp-launcher" is forbidden: \
User "system:serviceaccount:team:mine" cannot get resource "configmaps"
time="2026-12-29T10:00:01Z" level=info msg="sub-process exited" argo=true
"""


@pytest.fixture
def client(connect):
    (client := connect()).submit(run_id="one", skip_checks=True)
    return client


def fail_with(server, why):
    server.finish("FAILED")
    if hasattr(server, "add_pod"):
        server.add_pod(f"{why.step}(0).executor(0)", "Failed", f"{EXITED}: {why.text()}")
    else:
        task = {"taskName": why.step, "state": "FAILED", "error": {"message": why.text()}}
        server.runs[-1]["jobDetail"]["taskDetails"] = [task]


@pytest.mark.parametrize("why", [NO_LABEL, NO_CHIPS])
def test_a_steps_own_message_is_the_runs_error(client, server, why):
    fail_with(server, why)
    run = client.wait("one")
    assert run.error == f"The step {why.step} failed.\n{why.cause}"
    assert ("--run-id one" in run.advice) == ("Submit again" in run.advice) == why.may_pass


@on_kubeflow
@pytest.mark.full
def test_the_terminal_shows_the_wait_and_then_the_cause(config, server, tmp_path):
    options = (config, *sets(*server.settings))
    command = [*COMMAND, "submit", *options, "--run-id=one", "--skip-checks", "--wait"]
    with (log := tmp_path / "log").open("w") as file:
        waiting = subprocess.Popen(command, stdout=file, stderr=file)
    with waiting:
        eventually(lambda: server.runs)
        server.add_pod("prepare(0).executor(0)", "Pending", "Unschedulable: Insufficient cpu.")
        eventually(lambda: "Waiting: prepare: Unschedulable" in log.read_text())
        with server.lock:
            fail_with(server, NO_LABEL)
    assert waiting.returncode == 1 and NO_LABEL.cause in log.read_text()
    assert "ubmit again" not in log.read_text()
    assert NO_LABEL.cause in result_of("runs", "show", config, "one", *options[1:])["error"]


@on_kubeflow
@pytest.mark.parametrize(
    ("pod", "message", "log", "said", "may_pass"),
    [
        ("resolve-driver(0)", EXITED, DRIVER_LOG, ["step resolve", "mine", "the roles"], False),
        ("train(0).executor(0)", "pod deleted", "", ["step train", "deleted or evicted"], True),
        ("train(0).executor(0)", "OOMKilled (exit code 137)", "", ["out of memory"], False),
        ("mine(0).executor(0)", EXITED, "Only 3 rows\n", ["step mine", "Only 3 rows"], False),
        ("prepare(0).executor(0)", EXITED, NO_LABEL.text(), [NO_LABEL.cause], False),
    ],
)
def test_other_failures_come_from_the_pod(client, server, pod, message, log, said, may_pass):
    server.finish("FAILED")
    server.add_pod("plan(0).executor(0)", "Failed", "pod deleted")  # but its retry succeeded
    server.add_pod("plan(0).executor(1)", "Succeeded")
    server.add_pod(pod, "Failed", message, log)
    run = client.run("one")
    assert all(words in run.error for words in said), run.error
    assert "executorLabel" not in run.error and "sub-process" not in run.error
    assert ("Submit again" in run.advice) == may_pass


@on_kubeflow
def test_a_failure_whose_cause_cannot_be_read_still_names_its_step(client, server):
    server.finish("FAILED")
    server.fail("GET .*/v1beta1/.*", 403)
    run = client.run("one")
    assert run.error.startswith("The step train failed.") and "Submit again" not in run.advice


@on_kubeflow
@pytest.mark.parametrize(
    ("phase", "message", "log", "awaited"),
    [
        ("Pending", 'ImagePullBackOff: Back-off pulling image "flow:1"', "", "`tpuflow image`"),
        ("Pending", 'CreateContainerConfigError: secret "s3" not found', "", "kubeflow.secrets"),
        ("Running", "", "Created the job\nWaiting: 3 Insufficient tpu\n", "train: 3 Insufficient"),
        ("Running", "", "Waiting: 3 Insufficient tpu\nThe workers are running\n", ""),
    ],
)
def test_a_run_says_what_it_waits_for(client, server, phase, message, log, awaited):
    server.add_pod("train(0).executor(0)", phase, message, log)
    found = client.run("one").waiting_for
    assert awaited in found and bool(found) == bool(awaited)


@on_vertex
def test_a_run_on_vertex_says_that_its_job_waits_for_quota(client, server):
    assert not client.run("one").waiting_for
    job = client.preview(run_id="one")["job"]
    server.jobs.append(job | {"state": "JOB_STATE_QUEUED", "createTime": "2026-01-01T00:00:00Z"})
    assert "quota" in client.run("one").waiting_for
