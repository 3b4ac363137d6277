"""The example that composes tpuflow with steps of one's own."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from support.command import ROOT, result_of
from support.webhook import Webhook


@pytest.fixture
def project(tmp_path):
    folder = shutil.copytree(ROOT / "examples/composed", tmp_path / "project")
    (folder / "here.yaml").write_text(
        "extends: settings.yaml\nimage: flow:1\nkubeflow: {secrets: {alerts: ALERTS_URL}}\n"
        "model: {options: {width: 16, depth: 1}}\ntrain: {steps: 60, learning_rate: 0.02}"
    )
    return folder


def run_example(folder, *arguments, **environment):
    command = [sys.executable, "pipeline.py", "here.yaml", *arguments]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env=os.environ | environment
    )


@pytest.mark.full
def test_it_compiles_from_python_and_from_the_files_for_both_targets(project):
    result_of("compile", "here.yaml", cwd=project)
    for target in ("kubeflow", "vertex"):
        for parts in ((), ("--yaml", "compiled")):
            done = run_example(project, "--target", target, *parts)
            assert done.returncode == 0, done.stderr
            spec, *platform = yaml.safe_load_all((project / f"{target}.yaml").read_text())
            steps = spec["deploymentSpec"]["executors"].keys()
            assert {"exec-extract", "exec-resolve", "exec-try-out", "exec-notify"} <= steps
            with_secrets = (
                platform[0]["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
                if platform
                else {}
            )
            assert with_secrets.keys() == (
                steps - {"exec-extract"} if target == "kubeflow" else set()
            )


@pytest.mark.full
@pytest.mark.parametrize(
    "parts", [(), pytest.param(("--yaml", "compiled"), marks=pytest.mark.long)]
)
def test_it_runs_locally(project, parts):
    if parts:
        result_of("compile", "here.yaml", "--target=vertex", cwd=project)
    with Webhook() as hook:
        done = run_example(project, *parts, ALERTS_URL=hook.url)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr
    champion = json.loads((project / "tpuflow-storage/models/renewals/champion.json").read_text())
    assert re.search(rf"{champion['version']} answers \['yes', 'no'\]", done.stdout)
    [message] = hook.messages
    assert message["events"] == ["promotion"] and message["metrics"] == champion["metrics"]
    [version] = result_of("models", "list", "here.yaml", cwd=project)["versions"]
    assert version["artifact"].endswith("extract/rows")
