import json
import os

import pytest

from support.runs import settings_for
from support.vertex_server import check_custom_job
from tpuflow.config import hardware
from tpuflow.config.targets import offering
from tpuflow.core.errors import InputError
from tpuflow.launch import peers
from tpuflow.launch.kubernetes import manifests
from tpuflow.launch.kubernetes.diagnosis import diagnose
from tpuflow.launch.platforms import platform
from tpuflow.preflight.resolution import resolve
from tpuflow.runs.artifacts import Run
from tpuflow.runs.job import Job

GKE = "cloud.google.com/"
PLACE = ("vertex.project=p", "vertex.region=r", "image=flow:1", "gpu_image=flow:gpu")


def child_job(target, *changes, kind="train"):
    settings = settings_for("gs://b/photos", "gs://b/$(HOME)", *PLACE, *changes)
    run = Run(run_id="one", execution="e", pipeline="train", settings=settings)
    job = Job(kind=kind, run=run, dataset="").on_its_accelerator()
    offering(target).check(job.run.settings)
    return platform(target).describe(job)


@pytest.mark.parametrize(
    ("changes", "slices", "hosts", "chips", "labels"),
    [
        (
            "accelerator=v5p-128",
            1,
            16,
            "4",
            {"gke-tpu-accelerator": "tpu-v5p-slice", "gke-tpu-topology": "4x4x4"},
        ),
        (
            "accelerator=v6e-8",
            1,
            1,
            "8",
            {"gke-tpu-accelerator": "tpu-v6e-slice", "gke-tpu-topology": "2x4"},
        ),
        (
            "accelerator=3xv4-32",
            3,
            4,
            "4",
            {"gke-tpu-accelerator": "tpu-v4-podslice", "gke-tpu-topology": "2x2x4"},
        ),
        (
            "accelerator=h100-16 launch.capacity=spot",
            1,
            2,
            "8",
            {"gke-accelerator": "nvidia-h100-80gb", "gke-spot": "true"},
        ),
        (
            "accelerator=l4-1 launch.reservation=r",
            1,
            1,
            "1",
            {"gke-accelerator": "nvidia-l4", "reservation-name": "r"},
        ),
        (
            "accelerator=l4-2 launch.capacity=flex-start kubeflow.queue=q",
            1,
            1,
            "2",
            {"gke-accelerator": "nvidia-l4", "gke-queued": "true"},
        ),
    ],
)
def test_a_name_gives_the_right_gke_nodes(changes, slices, hosts, chips, labels):
    [replicated] = child_job("kubeflow", *changes.split())["spec"]["replicatedJobs"]
    pod = replicated["template"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert (replicated["replicas"], replicated["template"]["spec"]["parallelism"]) == (
        slices,
        hosts,
    )
    assert list(container["resources"]["limits"].values()) == [chips]
    assert pod["nodeSelector"] == {GKE + key: value for key, value in labels.items()}
    assert container["image"] == ("flow:gpu" if "gke-accelerator" in labels else "flow:1")
    assert container["command"][3].startswith("gs://b/$$(HOME)/")


def test_vertex_takes_each_slice_or_offers_one_that_it_takes():
    taken = 0
    for name in [*hardware.tpu_names(), "2xv5e-16", "l4-2", "a100-16", "h200-1", "b200-8"]:
        try:
            body, taken = child_job("vertex", f"accelerator={name}"), taken + 1
        except InputError as refusal:
            body = child_job("vertex", f"accelerator={str(refusal).split()[-1].rstrip('.')}")
        check_custom_job(body)
    assert taken > 30


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        (
            "vertex",
            "accelerator=v5p-128",
            "does not offer v5p-128. The nearest that it does is v6e-32",
        ),
        ("vertex", "accelerator=2xv5e-16", "v5e-32"),
        ("vertex", "accelerator=v5e-16 launch.capacity=spot", "no spot TPUs of several hosts"),
        ("vertex", "accelerator=v5e-4 launch.capacity=flex-start", "GPUs only"),
        ("kubeflow", "accelerator=v2-8", "v3-8"),
        ("kubeflow", "accelerator=2xv5e-4", "several hosts"),
    ],
)
def test_what_a_platform_lacks_is_refused(target, changes, message):
    with pytest.raises(InputError, match=message):
        child_job(target, *changes.split())


def test_predicting_may_take_a_smaller_slice():
    changes = ("accelerator=v5e-64", "train.mesh.data=8", "predict.accelerator=v5e-4")
    for kind, topology in (("train", "8x8"), ("evaluate", "8x8"), ("predict", "2x2")):
        [pool] = child_job("vertex", *changes, kind=kind)["jobSpec"]["workerPoolSpecs"]
        assert pool["machineSpec"]["tpuTopology"] == topology


def test_the_first_step_on_a_cluster_refuses_a_local_path(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("TPUFLOW_TARGET", "kubeflow")
    monkeypatch.setenv("KFP_POD_NAME", "resolve")
    with pytest.raises(InputError, match=r"storage: .* no volume holds"):
        resolve(settings_for(photos, tmp_path, *PLACE), "train", "one")
    assert not os.listdir(tmp_path)


def test_each_host_of_each_slice_or_pool_has_its_own_number(monkeypatch):
    pools = {
        "cluster": {"workerpool0": ["first:2222"]},
        "task": {"type": "workerpool1", "index": 2},
    }
    monkeypatch.setenv("CLUSTER_SPEC", json.dumps(pools))
    assert peers.find_peers(hardware.accelerator("h100-32")) == ("first:2222", 3)
    for name, value in (("COORDINATOR", "a:1"), ("SLICE", "2"), ("HOST", "1")):
        monkeypatch.setenv(f"TPUFLOW_{name}", value)
    assert peers.find_peers(hardware.accelerator("3xv5e-16")) == ("a:1", 9)


@pytest.mark.parametrize(
    ("state", "disrupted", "phase", "detail"),
    [
        ({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}, False, "failed", "memory"),
        ({"terminated": {"exitCode": 1, "message": "ImportError"}}, False, "failed", "ImportError"),
        ({"terminated": {"exitCode": 1}}, True, "lost", "Evicted"),
        ({"terminated": {"exitCode": 134}}, False, "lost", "134"),
        ({"waiting": {"reason": "ContainerCreating"}}, False, "failed", "ReadWriteMany"),
        ({"waiting": {"reason": "ImagePullBackOff"}}, False, "failed", "ImagePullBackOff"),
    ],
)
def test_a_fault_is_told_from_a_loss(state, disrupted, phase, detail):
    job = {"spec": {}, "status": {"conditions": [{"type": "Failed", "status": "True"}]}}
    condition = {"type": "DisruptionTarget", "status": str(disrupted), "reason": "Evicted"}
    status = {"conditions": [condition], "containerStatuses": [{"name": "worker", "state": state}]}
    pod = {"metadata": {"name": "p", "creationTimestamp": "2020-01-01T00:00:00Z"}, "status": status}
    seen = diagnose(job, [pod], 1)
    assert seen.phase == phase and detail in seen.detail


def test_two_indexed_jobs_cannot_each_take_a_part_of_one_node_pool():
    def pod_of(run_id, accelerator="v5e-16"):
        settings = settings_for("gs://b/photos", "gs://b/s", *PLACE, f"accelerator={accelerator}")
        run = Run(run_id=run_id, execution="e", pipeline="train", settings=settings)
        job = Job(kind="train", run=run, dataset="")
        return manifests.indexed_job(job, manifests.Identity("a"))["spec"]["template"]

    def selects(kind, pod, labels):
        def holds(key, operator, values=()):
            is_in = labels.get(key) in values
            return {"In": is_in, "NotIn": not is_in, "Exists": key in labels}[operator]

        terms = pod["spec"]["affinity"][kind]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert {term["topologyKey"] for term in terms} == {f"{GKE}gke-nodepool"}
        expressions = (term["labelSelector"]["matchExpressions"] for term in terms)
        return any(all(holds(**each) for each in these) for these in expressions)

    first = pod_of("one")
    own, other = first["metadata"]["labels"], pod_of("two")["metadata"]["labels"]
    neighbours = [own, other, {"jobset.sigs.k8s.io/job-key": "x"}, {"app": "a-daemon"}]
    assert [selects("podAffinity", first, it) for it in neighbours] == [True, False, False, False]
    assert [selects("podAntiAffinity", first, it) for it in neighbours] == [
        False,
        True,
        True,
        False,
    ]
    assert "affinity" not in pod_of("one", "v5e-4")["spec"]  # whose pool has room for many jobs
