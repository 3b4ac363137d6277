import json
import threading

import botocore.session
import pytest
import yaml

import tpuflow
from support import command
from support.kfp_server import KfpServer
from support.quota_server import QuotaServer
from support.vertex_server import VertexServer
from tpuflow.backends.doctor import deployment, diagnose, kubeflow
from tpuflow.backends.doctor.findings import Finding, examine
from tpuflow.backends.doctor.kubeflow.view import USUAL_ACCOUNTS
from tpuflow.backends.doctor.kubeflow.workers import RIGHTS
from tpuflow.backends.doctor.vertex import ENDPOINT_VARIABLE
from tpuflow.config.settings_file import load_settings
from tpuflow.core import service_calls

CONFIG = """
name: flowers
storage: gs://bucket/tpuflow
accelerator: v5e-16
data: {source: "gs://bucket/photos"}
model: {name: vit}
image: flow:1
gpu_image: flow:gpu
"""
LIMITS = {
    "nvidia_l4_gpus": {"": 1},
    "preemptible_nvidia_a100_80gb_gpus": {"us-central1": -1},
    "tpu_v3": {"us-central1": 16},
    "tpu_v5e": {"us-central1": 16, "": 0},
}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-cluster"))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    (tmp_path / "flowers.yaml").write_text(CONFIG)
    return tmp_path / "flowers.yaml"


@pytest.fixture
def quotas(monkeypatch):
    with QuotaServer(LIMITS) as server:
        monkeypatch.setenv(ENDPOINT_VARIABLE, server.url)
        yield server


@pytest.fixture
def vertex():
    with VertexServer() as server:
        yield server


@pytest.mark.parametrize(
    ("changes", "state", "said"),
    [
        ("accelerator=v5e-16", "ok", "needs 16 of"),
        ("accelerator=v5e-32", "failed", "us-central1 has 16"),
        ("accelerator=v3-32", "failed", "needs 32 of"),  # its quota counts cores
        ("accelerator=a100-80gb-8 launch.capacity=spot", "ok", "no limit"),
        ("accelerator=v6e-8", "not checked", "lists no quota"),
    ],
)
def test_the_quota_is_that_of_the_chip_and_the_capacity(
    config, quotas, vertex, changes, state, said
):
    found = diagnose(load_settings(config, [*vertex.settings, *changes.split()]), "train", "vertex")
    assert found["quota"].state == state and said in found["quota"].detail
    assert bool(found["quota"].fix) == (state == "failed") and found["credentials"].state == "ok"


def test_a_failed_check_stops_submit_and_one_that_cannot_be_made_does_not(config, quotas, vertex):
    client = tpuflow.Client(config, "vertex", [*vertex.settings, "accelerator=v5e-32"])
    with pytest.raises(tpuflow.InputError, match=r"quota: v5e-32 needs 32(.|\n)*--skip-checks"):
        client.submit()
    assert not vertex.runs
    client.submit(skip_checks=True)
    quotas.fail("GET .*", 403)
    client.submit()
    assert len(vertex.runs) == 2


def test_the_command_gives_each_failure_with_its_fix(config, quotas, vertex):
    vertex.fail("GET .*", 401)
    changes = (*vertex.settings, "vertex.region=asia-east1", "image=")
    done = command.tpuflow("doctor", config, *command.sets(*changes), "--json")
    found = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    failed = {name for name, check in found.items() if check["state"] == "failed" and check["fix"]}
    assert done.returncode == 2 and failed == {"credentials", "image", "quota"}
    assert (
        found["accelerator"]["state"] == "warning" and "us-west4" in found["accelerator"]["detail"]
    )


def test_with_no_way_into_the_cluster_nothing_fails(config):
    with KfpServer() as server:
        found = diagnose(load_settings(config, server.settings), "train", "kubeflow")
    assert found["credentials"].state == "ok" and "failed" not in {f.state for f in found.values()}
    assert {found[name].state for name in ("RBAC", "JobSet", "nodes", "quota")} == {"not checked"}


def test_a_platform_that_is_down_is_not_checked(config, monkeypatch):
    monkeypatch.setattr(service_calls, "DELAYS", ())
    with KfpServer() as server:
        settings = load_settings(config, server.settings)
    assert diagnose(settings, "train", "kubeflow")["credentials"].state == "not checked"


def test_a_check_that_hangs_is_left_behind():
    release = threading.Event()
    found = examine({"slow": release.wait, "quick": lambda: Finding("ok", "")}, 0.2)
    release.set()
    assert [finding.state for finding in found.values()] == ["not checked", "ok"]


def test_the_rights_that_are_checked_are_those_that_are_shipped():
    role, binding = yaml.safe_load_all((command.ROOT / "deploy/rbac.yaml").read_text())
    shipped = {(r["apiGroups"][0], r["resources"][0]): tuple(r["verbs"]) for r in role["rules"]}
    assert shipped == RIGHTS | deployment.RIGHTS
    assert {subject["name"] for subject in binding["subjects"]} == set(USUAL_ACCOUNTS)


@pytest.mark.full
def test_storage_is_tried(config, gs):
    def state(place):
        return diagnose(load_settings(config, [f"storage={place}"]), "train", "")["storage"].state

    assert (state(f"{gs}/doctor"), state("gs://absent/x")) == ("ok", "failed")
    assert (state(config.parent / "new"), state(config / "under-a-file")) == ("ok", "failed")


@pytest.mark.full
def test_a_bucket_that_keeps_deleted_checkpoints_is_named(config, gs, s3):
    def found(place):
        settings = load_settings(config, [f"storage={place}/a", "accelerator=cpu-1"])
        return diagnose(settings, "train", "")["deleted files"]

    # The emulator's buckets have Google's default policy.
    assert "soft delete for 7 days" in found(gs).detail and "--clear-soft-delete" in found(gs).fix
    assert found(s3).state == "ok"
    client = botocore.session.get_session().create_client("s3")
    client.create_bucket(Bucket="versioned")
    client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    assert found("s3://versioned").state == "warning"


def test_a_job_that_may_outlast_vertexs_seven_days_is_warned_of(config, quotas, vertex, capsys):
    for hours, is_warned in ((168, False), (169, True)):
        tpuflow.Client(config, "vertex", [*vertex.settings, f"launch.max_hours={hours}"]).submit()
        assert ("cancels a step after 168" in capsys.readouterr().err) == is_warned


def test_steps_that_are_given_no_keys_for_s3_are_warned_of(config):
    def names(*changes):
        return kubeflow.checks(load_settings(config, ["data.source=s3://bucket/a", *changes]), [])

    assert "kubeflow.secrets" in names()["S3 credentials"]().fix
    assert "S3 credentials" not in names("kubeflow.secrets.s3=AWS_ACCESS_KEY_ID")
