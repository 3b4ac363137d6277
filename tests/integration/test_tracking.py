"""Against a real MLflow server."""

import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest
import requests

from support.data import customers, write_csv
from support.real_kubeflow import in_time
from support.runs import LEARNER, settings_for, whole_run
from support.webhook import Webhook
from tpuflow.core.errors import InputError


@pytest.fixture
def mlflow(tmp_path):
    with Webhook() as free:
        port = free.server_port
    command = ["mlflow", "server", f"--port={port}", "--workers=1"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = psutil.Popen(command, cwd=tmp_path, env=os.environ | quiet, stdout=subprocess.DEVNULL)

    def is_up():
        assert server.poll() is None
        return any(
            it.laddr.port == port and it.status == "LISTEN" for it in psutil.net_connections()
        )

    try:
        in_time(is_up)
        yield f"http://127.0.0.1:{port}"
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()


@pytest.mark.full
def test_a_run_its_resumption_and_a_failure_are_tracked(mlflow, tmp_path):
    def get(path, **query):
        return requests.get(f"{mlflow}/api/2.0/{path}", query, timeout=60)

    def run(run_id, *changes):
        common = (
            *LEARNER,
            "data.label=plan",
            f"mlflow.uri={mlflow}",
            "mlflow.experiment=it's ours",
        )
        return whole_run(settings_for(source, tmp_path / "s", *common, *changes), run_id=run_id)

    source = write_csv(tmp_path / "a.csv", customers(300))
    assert not run("good").warnings
    result = run("good", "train.steps=40")
    with pytest.raises(InputError):
        run("bad", "data.label=nope")
    experiment = get("mlflow/experiments/get-by-name", experiment_name="it's ours").json()[
        "experiment"
    ]
    query = {"experiment_ids": [experiment["experiment_id"]]}
    bad, good = requests.post(
        f"{mlflow}/api/2.0/mlflow/runs/search", json=query, timeout=60
    ).json()["runs"]
    assert [(it["info"]["run_name"], it["info"]["status"]) for it in (good, bad)] == [
        ("good", "FINISHED"),
        ("bad", "FAILED"),
    ]
    data = {kind: {it["key"]: it["value"] for it in found} for kind, found in good["data"].items()}
    assert {name: data["metrics"][f"test/{name}"] for name in result.metrics} == result.metrics
    assert (data["params"]["train.steps"], data["tags"]["tpuflow.train.steps"]) == ("30", "40")
    assert data["tags"]["tpuflow.model"] == result.model and "'nope'" in str(bad["data"]["tags"])
    curve = get(
        "mlflow/metrics/get-history",
        run_id=good["info"]["run_id"],
        metric_key="loss",
        max_results=99,
    )
    lines = map(json.loads, (tmp_path / "s/runs/good/metrics.jsonl").read_text().splitlines())
    assert sorted((it["step"], it["value"]) for it in curve.json()["metrics"]) == [
        (it["step"], it["loss"]) for it in lines
    ]
    stored = good["info"]["artifact_uri"].partition(":")[2]
    assert (
        get(f"mlflow-artifacts/artifacts{stored}/report.html").content
        == Path(result.report).read_bytes()
    )


def test_a_server_that_refuses_fails_no_run(tmp_path):
    source = write_csv(tmp_path / "a.csv", customers(300))
    with Webhook([403] * 9) as server:
        result = whole_run(
            settings_for(
                source, tmp_path, *LEARNER, "data.label=plan", f"mlflow.uri={server.address}"
            )
        )
    assert result.promoted and "MLFLOW_TRACKING_TOKEN" in result.warnings[0]
