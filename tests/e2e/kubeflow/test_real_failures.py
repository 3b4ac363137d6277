"""What is killed goes on by itself, and what fails or waits says why."""

import pytest

from support.real_kubeflow import in_time
from tpuflow.core import storage
from tpuflow.core.labels import RUN_LABEL, label
from tpuflow.runs.job import WORKER_MODULE

pytestmark = pytest.mark.kubeflow


@pytest.mark.parametrize("victim", [WORKER_MODULE, "kfp.dsl.executor_main", "the pod"])
def test_training_that_is_killed_ends_with_the_unbroken_weights(new_project, trained, victim):
    project = new_project()
    run, saved = project.client.submit(run_id="one"), "runs/one/checkpoints"
    in_time(lambda: "1000" in storage.children(storage.join(project.settings.storage, saved)))
    [pod] = project.pods_of(run, "train")
    if victim == "the pod":
        project.kubectl("delete", "pod", pod, "--wait=false")
    else:
        project.kill_in(pod, victim)
    run = project.client.wait(run.id)
    assert run.state == "succeeded", run.error
    summary = project.summary("one")
    assert 0 < summary["resumed_from_step"] < 6000
    assert summary["weights_sha256"] == trained.summary("first")["weights_sha256"]


def test_a_launcher_whose_pod_is_deleted_adopts_its_waiting_job(new_project):
    project = new_project("accelerator=v5e-4", "kubeflow.node_selector.no-such-node=x")
    client = project.client
    run = client.submit(skip_checks=True)
    selector = f"{RUN_LABEL}={label(run.run_id)}"
    try:
        in_time(lambda: "didn't match" in client.run(run.id).waiting_for)
        [job], [first] = project.list("jobs", selector), project.pods_of(run, "train")
        project.kubectl("delete", "pod", first)
        [second] = in_time(lambda: set(project.pods_of(run, "train")) - {first})
        in_time(lambda: "Adopting" in project.log_of(second))
        [adopted] = project.list("jobs", selector)
        assert adopted["metadata"]["uid"] == job["metadata"]["uid"]
    finally:
        client.cancel(run.id)
    in_time(lambda: not project.list("jobs", selector))


def test_a_wrong_label_is_explained_in_the_terminal_and_not_retried(new_project):
    project = new_project("data.label=nope")
    done = project.submit("--run-id=wrong")
    assert done.returncode == 1 and "data.label" in done.stdout and "'nope'" in done.stdout
    assert "Submit again" not in done.stdout + done.stderr
    run = project.client.run("wrong")
    [step] = [name for name, state in run.steps.items() if state == "failed"]
    assert run.error.startswith(f"The step {step} failed.") and len(project.pods_of(run, step)) == 1


def test_a_run_whose_image_cannot_be_pulled_says_so(new_project):
    name = new_project().settings.image.partition("@")[0].rpartition(":")[0]
    client = new_project(f"image={name}:missing").client
    run = client.submit(skip_checks=True)
    try:
        in_time(lambda: "`tpuflow image`" in client.run(run.id).waiting_for)
        assert client.run(run.id).waiting_for.startswith("resolve: ")
    finally:
        client.cancel(run.id)
