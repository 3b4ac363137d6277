"""The tier that runs on a real Kubeflow Pipelines. docs/contributing.md says how to name one."""

import os
import secrets
import shlex

import pytest

from support.cluster import KSERVE_CRD, definition
from support.command import result_of, sets
from support.contracts import contract
from support.data import csv_text, customers
from support.real_kubeflow import Project, in_time, results_of
from tpuflow.config import overrides
from tpuflow.core import storage

SETTINGS = """
name: churn
accelerator: cpu-2
data: {source: customers.csv, label: plan, id: code}
model: {name: mlp}
train: {steps: 6000, batch_size: 32, log_every: 100}
checkpoint: {every_steps: 500}
predict: {source: new.csv}
"""


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "churn.yaml").write_text(SETTINGS)
    (folder / "customers.csv").write_text(csv_text(customers(600)))
    (folder / "new.csv").write_text(csv_text(customers(50, first=600)))
    return folder


@pytest.fixture(scope="session")
def local(folder):
    """The summary and the predictions of the same run on this machine."""
    plain = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    summary = result_of("run", folder / "churn.yaml", *sets(f"storage={folder}/s"), env=plain)
    return summary, results_of(summary["predictions"])


@pytest.fixture(scope="session")
def new_project(folder):
    """Make one with a storage of its own. What it leaves there is removed at the end."""
    host, given = (os.environ.get(f"TPUFLOW_TEST_{key}", "") for key in ("KUBEFLOW", "SETTINGS"))
    assert host, "Name the server in TPUFLOW_TEST_KUBEFLOW, as docs/contributing.md says"
    bucket = dict(overrides.parse(shlex.split(given))).get("storage")
    assert bucket, "Name a storage and an image in TPUFLOW_TEST_SETTINGS"
    root = storage.join(bucket, f"test-{secrets.token_hex(4)}")
    for name in ("customers.csv", "new.csv"):
        storage.copy(str(folder / name), f"{root}/data/{name}")
    common = [f"kubeflow.host={host}", *shlex.split(given)]
    common += [f"data.source={root}/data/customers.csv", f"predict.source={root}/data/new.csv"]

    def make(*changes):
        place = f"storage={root}/{secrets.token_hex(4)}"
        return Project(folder / "churn.yaml", [*common, place, *changes])

    yield make
    for file in list(storage.walk(root)):
        storage.remove(storage.join(root, file.path))


@pytest.fixture(scope="session")
def trained(new_project):
    (project := new_project()).run("first")
    return project


@pytest.fixture(scope="session")
def kserve(new_project):
    """A cluster without KServe gets its CRD for a while, which is enough to apply a service."""
    kubectl, name = new_project().kubectl, "crd/inferenceservices.serving.kserve.io"
    if kubectl("get", name, "--ignore-not-found"):
        yield
        return
    kubectl("create", "-f", "-", given=definition("InferenceService", contract(KSERVE_CRD)))
    # `kubectl wait` fails on a CRD that has no conditions yet.
    in_time(lambda: "Established" in kubectl("get", name, "-o", "jsonpath={.status.conditions}"))
    yield
    kubectl("delete", name)
