import secrets
from importlib.util import find_spec

import pytest

from support.nodes import VertexNodes
from support.runs import settings_for, whole_run
from support.servers import eventually
from support.steps import TWO_HOSTS, TrainStep, attempt_pipeline, run_pipeline
from support.vertex_server import VertexServer
from tpuflow.core import storage

pytestmark = pytest.mark.full
ON_VERTEX = {"CLOUD_ML_JOB_ID": "1", "TPUFLOW_TARGET": "vertex"}
NEW_JOB = "POST .*/customJobs"
PREEMPTED = {
    "state": "JOB_STATE_FAILED",
    "startTime": "2026-01-01T00:00:00Z",
    "error": {"code": 8, "message": "STOCKOUT"},
}


@pytest.fixture
def server():
    with VertexServer() as started:
        yield started


def test_a_whole_run_takes_one_job_and_gives_the_local_weights(server, gs, photos, tmp_path):
    root = f"{gs}/{secrets.token_hex(4)}"
    storage.copy_folder(str(photos), f"{root}/photos")
    settings = settings_for(f"{root}/photos", f"{root}/storage", *TWO_HOSTS, *server.settings)
    server.fail(NEW_JOB, "silence", after_acting=True)
    with VertexNodes(server, tmp_path) as nodes:
        log, summary = run_pipeline(settings, "vertex", ON_VERTEX, tmp_path)
    local = dict(whole_run(settings_for(photos, tmp_path / "local", "accelerator=cpu-2x4")))
    assert (summary["weights_sha256"], summary["metrics"]) == (
        local["weights_sha256"],
        local["metrics"],
    )
    assert len(server.jobs) == 1 and len(nodes.processes) == 2
    assert "[worker 0] Step 12 on validation" in log
    assert summary["steps"]["plan"] == "ran"
    method = b"TPU compiler&#39;s own figure" if find_spec("libtpu") else b"libtpu is not installed"
    assert method in storage.read(summary["report"])
    [page] = tmp_path.glob("**/plan/plan")
    assert "## Memory on v5e-8" in page.read_text()


def test_a_run_that_cannot_fit_never_creates_a_job(server, gs, tmp_path):
    big = ("model={name: decoder, size: llama3-70b}", "data.length=16")
    settings = settings_for(
        "synthetic", f"{gs}/{secrets.token_hex(4)}", *TWO_HOSTS, *server.settings, *big
    )
    done = attempt_pipeline(settings, "vertex", ON_VERTEX, tmp_path)
    assert (
        done.returncode
        and "does not fit v5e-8" in done.stdout
        and "--set accelerator=" in done.stdout
    )
    assert not server.requests


def test_adopting_restarting_and_cancelling(server, photos, tmp_path):
    step = TrainStep(settings_for(photos, tmp_path, *TWO_HOSTS, *server.settings), tmp_path)
    with step.started(ON_VERTEX):
        eventually(lambda: "Waiting: Vertex has the job pending" in step.log)
    with step.started(ON_VERTEX) as launcher:
        eventually(lambda: "Adopting" in step.log)
        assert len(server.jobs) == 1
        server.jobs[0] |= PREEMPTED
        eventually(lambda: "Created the job" in step.log)
        launcher.terminate()
        assert launcher.wait(60) != 0
    assert [job["state"] for job in server.jobs] == ["JOB_STATE_FAILED", "JOB_STATE_CANCELLED"]


@pytest.mark.parametrize(("status", "jobs", "said"), [(1, 1, "failed"), (137, 3, "max_restarts")])
def test_a_fault_is_not_restarted_and_a_loss_only_so_often(
    server, photos, tmp_path, status, jobs, said
):
    settings = settings_for(photos, tmp_path, *TWO_HOSTS, *server.settings, "launch.max_restarts=2")
    step, error = TrainStep(settings, tmp_path), {"message": f"non-zero status of {status}"}

    def end_every_job():
        with server.lock:
            for job in server.jobs:
                job |= {"state": "JOB_STATE_FAILED", "error": error}
        return launcher.poll()

    with step.started(ON_VERTEX) as launcher:
        assert eventually(end_every_job) == 1
    assert len(server.jobs) == jobs and said in step.log and error["message"] in step.log


def test_other_settings_replace_a_job_only_once_its_launcher_is_gone(server, photos, tmp_path):
    def step(folder, *changes):
        (tmp_path / folder).mkdir()
        common = (*TWO_HOSTS, *server.settings, "launch.heartbeat_minutes=0.3")
        return TrainStep(settings_for(photos, tmp_path, *common, *changes), tmp_path / folder)

    first, second, third = step("a"), step("b", "accelerator=v5e-4"), step("c", "accelerator=v5e-4")
    with first.started(ON_VERTEX):
        eventually(lambda: "Waiting" in first.log)
        assert second.finish(ON_VERTEX) == 2 and "still going" in second.log
    with third.started(ON_VERTEX):
        eventually(lambda: "Waiting" in third.log)
    assert [job["state"] for job in server.jobs] == ["JOB_STATE_CANCELLED", "JOB_STATE_PENDING"]


@pytest.mark.long
def test_a_commands_first_host_waits_for_those_that_still_write(server, gs, tmp_path):
    line = f"test $TPUFLOW_HOST = 0 || sleep 5; touch {tmp_path}/done-$TPUFLOW_HOST"
    changes = (*TWO_HOSTS, *server.settings, f"command={line}")
    settings = settings_for("", f"{gs}/{secrets.token_hex(4)}", *changes)
    with VertexNodes(server, tmp_path):
        run_pipeline(settings, "vertex", ON_VERTEX, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("done-*")) == ["done-0", "done-1"]
