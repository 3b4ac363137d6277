"""Dates, notifications and a composed pipeline.

The webhook is on this machine's loopback, so the steps must share its network.
"""

import datetime
import json
import secrets
import shutil
import subprocess
import sys

import pytest
import yaml

from support.command import ROOT, result_of
from support.real_kubeflow import in_time
from support.webhook import Webhook
from tpuflow.core import storage

pytestmark = pytest.mark.kubeflow


@pytest.fixture
def notified(new_project):
    name, project = f"alerts-{secrets.token_hex(4)}", new_project()
    with Webhook() as hook:
        project.kubectl(
            "create", "secret", "generic", name, f"--from-literal=ALERTS_URL={hook.url}"
        )
        yield (
            project.changed(f"kubeflow.secrets.{name}=ALERTS_URL", "notify.webhook=ALERTS_URL"),
            hook,
        )
        project.kubectl("delete", "secret", name)


def test_a_schedules_run_has_its_date_and_its_failure_is_sent(notified):
    project, hook = notified
    client = project.changed(f"data.source={project.settings.storage}-days/dt={{date}}").client
    storage.write(f"{project.settings.storage}-days/dt=2020-01-01/a.csv", b"a,b\n")
    # In one of these two zones it is always another day than in UTC.
    hours = 14 if datetime.datetime.now(datetime.UTC).hour >= 11 else -12
    client.schedule("* * * * *", f"Etc/GMT{-hours:+}")
    try:
        run, *_ = in_time(client.runs)
    finally:
        client.pause_schedule()
        runs = [client.wait(it.id) for it in client.runs()]
        client.delete_schedule()
    scheduled = project.sdk().get_run(run.id).scheduled_at + datetime.timedelta(hours=hours)
    [message] = [it for it in hook.messages if it["run_id"] == run.run_id]
    assert (message["events"], message["step"]) == (["failure"], "resolve")
    assert f"dt={scheduled:%Y-%m-%d} does not exist" in message["error"]
    assert runs[-1].state == "failed" and message["error"] in runs[-1].error
    assert message["error"] in client.logs(run.id) and "s3cr3t" not in client.logs(run.id)


@pytest.mark.parametrize("parts", [(), ("--yaml", "compiled")], ids=["python", "yaml"])
def test_the_composed_example(notified, tmp_path, parts):
    (project, hook), folder = notified, shutil.copytree(ROOT / "examples/composed", tmp_path / "it")
    places = project.settings.model_dump(mode="json", include={"storage", "image", "kubeflow"})
    (folder / "there.yaml").write_text(yaml.safe_dump({"extends": "settings.yaml", **places}))
    result_of("compile", "there.yaml", "--target=kubeflow", cwd=folder)
    command = [sys.executable, "pipeline.py", "there.yaml", "--target=kubeflow", *parts]
    subprocess.run(command, cwd=folder, check=True)

    def run(**form):
        started = project.sdk().create_run_from_pipeline_package(
            str(folder / "kubeflow.yaml"), form
        )
        return project.client.wait(started.run_id)

    good = run(run_date="2026-01-02")
    assert good.state == "succeeded", good.error
    models = f"{project.settings.storage}/models/renewals"
    version = json.loads(storage.read(f"{models}/champion.json"))["version"]
    assert f"{version} answers ['yes', 'no']" in project.log_of(*project.pods_of(good, "try-out"))
    lineage = json.loads(storage.read(f"{models}/{version}/model.json"))["lineage"]
    assert lineage["date"] == "2026-01-02" and lineage["artifact"].endswith("/rows")
    assert [message["events"] for message in hook.taken()] == [["promotion"]]
    if not parts:
        assert run(query="select nothing").state == "failed"
        assert [(it["events"], it["step"]) for it in hook.messages] == [(["failure"], "extract")]
