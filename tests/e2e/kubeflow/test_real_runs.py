"""Each way to start each pipeline gives what a local run gives."""

import json
import secrets
import shutil
import subprocess
import sys

import pytest
import yaml

from support.command import ROOT
from support.launcher import as_launched
from support.real_kubeflow import assert_same_results, in_time
from tpuflow.core import storage

pytestmark = pytest.mark.kubeflow
ODD_NAME = "new a$$b$(HOME) {{workflow.name}}"


def copy_of_the_new_rows(project, name):
    source = project.settings.predict.source
    storage.copy(source, copy := f"{source.rpartition('/')[0]}/{name}.csv")
    return copy


def test_train_on_a_bucket(trained, local):
    summary = trained.summary("first")
    assert summary["promoted"] and summary["metrics"] == pytest.approx(
        local[0]["metrics"], abs=1e-3
    )
    assert_same_results(summary["predictions"], local[1])


def test_the_launcher_of_the_other_tiers_gives_inputs_as_this_one_does(trained):
    [pod] = trained.pods_of(trained.client.run("first"), "predict")
    logged = trained.log_of(pod).partition("Got executor_input:")[2].lstrip()
    real, _ = json.JSONDecoder().raw_decode(logged)
    ports = {name: {"artifacts": [{"uri": "/a"}]} for name in real["inputs"]["artifacts"]}
    ours = as_launched({"inputs": {"artifacts": ports}, "outputs": {"outputFile": "/b"}})
    for name in ("run", "verdict"):
        [expected], [found] = (it["inputs"]["artifacts"][name]["artifacts"] for it in (real, ours))
        assert found.keys() == expected.keys() and found["type"] == expected["type"]
        assert found["metadata"].keys() <= expected["metadata"].keys()
    assert ours["outputs"]["artifacts"].keys() <= real["outputs"]["artifacts"].keys()


def test_predict_with_a_name_that_kubeflow_would_rewrite(trained, local):
    source = copy_of_the_new_rows(trained, f"{ODD_NAME} \N{ROCKET}")
    trained.changed(f"predict.source={source}").run("odd", "predict")
    assert_same_results(trained.summary("odd")["predictions"], local[1])


def test_a_run_as_the_uis_form_sends_it(trained, local):
    *_, pipeline, _, version = trained.client.upload("predict").link.split("/")
    sdk, form = trained.sdk(), {"data_source": copy_of_the_new_rows(trained, ODD_NAME)}
    experiment = sdk.create_experiment("from the form").experiment_id
    started = sdk.run_pipeline(experiment, "New rows", None, form, pipeline, version)
    run = trained.client.wait(started.run_id)
    assert run.state == "succeeded" and run.run_id.startswith("new-rows-"), run.error
    assert_same_results(trained.summary(run.run_id)["predictions"], local[1])


def test_a_schedule_fires_twice(trained, local):
    client = trained.client
    before = {run.id for run in client.runs()}

    def fired():
        return [run for run in client.runs() if run.id not in before]

    client.schedule("* * * * *", pipeline="predict")
    try:
        in_time(lambda: len(fired()) >= 2)
    finally:
        client.pause_schedule("predict")
        runs = [client.wait(run.id) for run in fired()]
        client.delete_schedule("predict")
    assert len({run.run_id for run in runs}) == len(runs) >= 2
    for run in runs:
        assert run.state == "succeeded", run.error
        assert_same_results(trained.summary(run.run_id)["predictions"], local[1])


def test_train_on_a_volume_between_two_commands(new_project, local, kserve):
    name, bucket = f"tpuflow-test-{secrets.token_hex(4)}", new_project()
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}}
    project = bucket.changed(
        f"kubeflow.volumes.{name}=/data",
        *("storage=/data/tpuflow", "data.source=/data/in/customers.csv"),
        *("predict.source=/data/in/new.csv", "deploy.to=kserve", f"deploy.name={name}"),
    )

    def copy(source, target):
        code = "import sys; from tpuflow.core import storage; storage.copy_folder(*sys.argv[1:])"
        line = json.dumps(["python", "-c", code, source, target])
        copying = project.changed(f"command={line}", "data.source=")
        copying.run(f"copy-{secrets.token_hex(4)}", "command")

    project.kubectl("create", "-f", "-", given=json.dumps(claim | {"spec": spec}))
    try:
        copy(bucket.settings.data.source.rpartition("/")[0], "/data/in")
        project.run(name)
        service = json.loads(project.kubectl("get", "inferenceservice", name, "-o", "json"))
        copy(f"/data/tpuflow/predictions/{name}", bucket.settings.storage)
    finally:
        project.kubectl("delete", "inferenceservice", name, "--ignore-not-found")
        project.kubectl("delete", "pvc", name, "--wait=false")
    assert_same_results(bucket.settings.storage, local[1])
    predictor = service["spec"]["predictor"]
    assert predictor["containers"][0]["command"][4].startswith(f"/data/tpuflow/models/churn/{name}")
    assert predictor["volumes"][0]["persistentVolumeClaim"]["claimName"] == name


def test_a_sweep_picks_the_trial_that_learns(new_project, local):
    project = new_project("sweep.space={train.learning_rate: [1e-9, 0.004]}")
    project.run("sweep", "sweep")
    project.run("after", "predict")
    assert project.summary("sweep")["promoted"] and len(project.summary("sweep")["trials"]) == 2
    assert_same_results(project.summary("after")["predictions"], local[1])


def test_the_example_of_a_pipeline_of_ones_own(new_project, local, tmp_path):
    project = new_project()
    document = project.settings.model_dump(mode="json", exclude_unset=True)
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump(document))
    script = shutil.copy(ROOT / "examples/own_pipeline.py", tmp_path)
    subprocess.run([sys.executable, script, "settings.yaml", "kubeflow"], cwd=tmp_path, check=True)
    started = project.sdk().create_run_from_pipeline_package(
        str(tmp_path / "kubeflow.yaml"), {"run_id": "own"}
    )
    run = project.client.wait(started.run_id)
    assert run.state == "succeeded", run.error
    [version] = storage.children(f"{project.settings.storage}/models/churn")
    project.changed(f"predict.model={version}").run("new", "predict")
    assert_same_results(project.summary("new")["predictions"], local[1])
