import json

import pytest

import tpuflow
from support.cluster import Namespace, api_server
from support.command import ROOT, result_of, sets
from support.kfp_server import KfpServer
from support.launcher import expanded
from support.nodes import Kubelet
from support.runs import settings_for, whole_run
from support.servers import eventually
from support.steps import TWO_HOSTS, TrainStep, run_pipeline
from tpuflow.backends.doctor import diagnose
from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.components.as_typed import as_typed
from tpuflow.components.workflow import own_workflow
from tpuflow.config import hardware
from tpuflow.config.gke import node_selector
from tpuflow.config.settings_file import load_settings
from tpuflow.launch.kubernetes import manifests
from tpuflow.runs.artifacts import Run
from tpuflow.runs.job import Job

pytestmark = pytest.mark.full
STEPS = ("train.steps=120", "checkpoint.every_steps=20", "model.options.depth=1")
RESTRICTED = "pod-security.kubernetes.io/enforce=restricted"
RUNNER = manifests.Identity("pipeline-runner")
without_job_sets = pytest.mark.parametrize("namespace", ["plain"], indirect=True)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("plain"), job_sets=False) as server:
        yield server


@pytest.fixture(scope="module")
def with_job_sets(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("job-sets"), job_sets=True) as server:
        yield server


@pytest.fixture
def namespace(request):
    return Namespace(request.getfixturevalue(getattr(request, "param", "with_job_sets")))


@pytest.fixture
def settings(photos, tmp_path, namespace):
    volumes = f"kubeflow.volumes={{data: {photos}, work: {tmp_path}}}"
    place = (volumes, f"kubeflow.namespace={namespace.name}")
    return lambda *more: settings_for(
        photos, tmp_path / "storage", *TWO_HOSTS, *STEPS, *place, *more
    )


@pytest.fixture(scope="module")
def expected(photos, tmp_path_factory):
    storage = tmp_path_factory.mktemp("local")
    return whole_run(settings_for(photos, storage, *STEPS, "accelerator=cpu-2x4")).weights_sha256


def test_the_job_for_every_slice_is_accepted_under_the_shipped_rbac(namespace, settings):
    cases = [[f"accelerator={name}"] for name in hardware.tpu_names() if not name.startswith("v2")]
    cases += [[f"accelerator={name}"] for name in ("256xv6e-256", "2xv5p-128", "l4-1", "h100-16")]
    cases += [
        [
            "launch.capacity=spot",
            "kubeflow.tolerations=[{key: team, value: ml, effect: NoSchedule}]",
        ],
        ["launch.capacity=flex-start", "kubeflow.queue=tpuflow-flex"],
        ["launch.reservation=mine", "kubeflow.secrets={s3: [A, B]}", "kubeflow.secret_files.k=/k"],
    ]
    assert len(cases) > 50

    namespace.kubectl("label", "namespace", namespace.name, RESTRICTED)

    def create(plural, body, query="&dryRun=All"):
        reply = namespace.request(
            "POST", plural, f"?fieldValidation=Strict{query}", body, namespace.token
        )
        assert reply.status_code == 201, reply.text

    for index, changes in enumerate(cases):
        chosen = settings("gpu_image=flow:gpu", "launch.chips_per_host=", *changes)
        run = Run(
            run_id=f"{index}_A.Long" + "x" * 90, execution="e", pipeline="train", settings=chosen
        )
        job = Job(kind="evaluate", run=run, dataset="")
        job_set, slice_ = manifests.job_set(job, RUNNER), chosen.hardware
        create("jobsets", job_set, "")
        [replicated] = job_set["spec"]["replicatedJobs"]
        spec = replicated["template"]["spec"]
        create("jobs", {"metadata": {"name": job.child_name}, "spec": spec})
        create("jobs", manifests.indexed_job(job, RUNNER))
        create("pods", {"metadata": {"name": "worker"}, "spec": spec["template"]["spec"]})
        [chips] = spec["template"]["spec"]["containers"][0]["resources"]["limits"].values()
        assert replicated["replicas"] * spec["parallelism"] * int(chips) == slice_.chips
        assert len(f"{job.child_name}-w-{slice_.slices}-{spec['parallelism']}-abcde") <= 63
    assert namespace.request("GET", "secrets", token=namespace.token).status_code == 403


@without_job_sets
def test_a_whole_run_takes_one_job_and_gives_the_local_weights(
    namespace, settings, tmp_path, expected
):
    namespace.kubectl("create", "secret", "generic", "keys", "--from-literal=API_KEY=s3cret")
    chosen = settings("kubeflow.secrets.keys=API_KEY")
    with Kubelet(namespace, tmp_path) as kubelet:
        log, summary = run_pipeline(
            chosen, "kubeflow", namespace.step_environment("step"), tmp_path
        )
    assert summary["weights_sha256"] == expected and summary["promoted"]
    assert len(kubelet.jobs) == 1
    assert [(e["API_KEY"], e["account"]) for e in kubelet.environments] == [
        ("s3cret", "pipeline-runner")
    ] * 2
    assert "[worker 0] Step 120 on validation" in log and "s3cret" not in log
    assert not namespace.list("jobs") + namespace.list("services") + namespace.workers()


@pytest.mark.long
def test_a_new_project_gives_on_four_hosts_what_its_rehearsal_gave(
    namespace, tmp_path, monkeypatch
):
    result_of("init", project := tmp_path / "my-project")
    changes = ["accelerator=v5e-16", "train.precision=float32", "train.steps=60"]
    rehearsed = result_of("run", project / "settings.yaml", "--rehearse", *sets(*changes))
    changes += ["image=flow:1", f"storage={tmp_path}/s", f"kubeflow.volumes.work={tmp_path}"]
    changes += [f"kubeflow.namespace={namespace.name}"]
    monkeypatch.setenv("TPUFLOW_CODE_PATH", str(project))
    with KfpServer() as server:
        sent = sets(*server.settings, *changes)
        result_of("submit", project / "settings.yaml", "--skip-checks", *sent)
        assert len(server.runs) == 1
    chosen = load_settings(project / "settings.yaml", changes)
    with Kubelet(namespace, tmp_path, plays_job_sets=True) as kubelet:
        _, summary = run_pipeline(chosen, "kubeflow", namespace.step_environment("step"), tmp_path)
    assert len(kubelet.environments) == 4 and summary["metrics"]["accuracy"] > 0.8
    assert summary["weights_sha256"] == rehearsed["weights_sha256"]


def test_a_new_launcher_adopts_the_job_and_restarts_it_after_preemption(
    namespace, settings, tmp_path, expected
):
    step = TrainStep(settings(), tmp_path)
    with step.started(namespace.step_environment("first-pod")):
        [first] = eventually(lambda: namespace.list("jobsets"))
    with step.started(namespace.step_environment("second-pod")) as launcher:
        eventually(lambda: "Adopting" in step.log)
        assert namespace.list("jobsets") == [first]
        with Kubelet(namespace, tmp_path, plays_job_sets=True) as kubelet:
            eventually(lambda: checkpoints(step.run))
            kubelet.preempt(namespace.workers()[-1])
            assert launcher.wait(300) == 0, step.log
    assert "Restarting the job" in step.log and len(kubelet.jobs) == 2
    assert step.result["resumed_from_step"] >= 20 and step.result["weights_sha256"] == expected


@without_job_sets
@pytest.mark.long
def test_a_run_killed_in_the_ui_frees_its_chips_and_its_id_goes_on(namespace, settings, tmp_path):
    endless = (
        "train.steps=100000",
        "checkpoint.every_steps=100000",
        "launch.heartbeat_minutes=0.1",
    )
    step = TrainStep(settings(*endless), tmp_path)
    with Kubelet(namespace, tmp_path) as kubelet:
        with step.started(namespace.step_environment("step")):
            eventually(lambda: "[worker 0] step " in step.log)
        eventually(lambda: not kubelet.alive())
        eventually(lambda: "Failed" in str(namespace.list("jobs")[0]["status"]))
        [saved] = checkpoints(step.run)
        assert len(kubelet.processes) == 2

        again = TrainStep(settings(f"train.steps={saved.step + 5}"), tmp_path)
        assert again.finish(namespace.step_environment("later")) == 0, again.log
    assert again.result["resumed_from_step"] == saved.step


def test_the_cancel_command_removes_the_job_and_none_takes_its_place(
    namespace, settings, tmp_path, monkeypatch
):
    step, environment = TrainStep(settings(), tmp_path), namespace.step_environment("step")
    (tmp_path / "settings.json").write_text(settings().model_dump_json())
    monkeypatch.setenv("KUBECONFIG", namespace.kubeconfig)
    with KfpServer() as server, step.started(environment) as launcher:
        client = tpuflow.Client(tmp_path / "settings.json", "kubeflow", server.settings[:1])
        client.submit(run_id="one")
        eventually(lambda: "Waiting" in step.log)
        assert client.cancel("one").state == "cancelled"
        assert not namespace.list("jobsets")
        assert launcher.wait(60) == 1 and "deleted or cancelled" in step.log
    assert step.finish(environment) == 1 and not namespace.list("jobsets")


@without_job_sets
def test_a_fault_fails_at_once_with_the_workers_error(namespace, settings, tmp_path):
    step, environment = (
        TrainStep(settings("train.learning_rate=1e30"), tmp_path),
        namespace.step_environment("step"),
    )
    with Kubelet(namespace, tmp_path) as kubelet:
        for _ in ("the first attempt", "KFP's retry"):
            assert step.finish(environment) == 1
            assert "The step train failed.\nTraining diverged" in step.log
        assert len(kubelet.jobs) == 1 and not kubelet.alive()


@without_job_sets
@pytest.mark.parametrize(
    ("change", "why"),
    [
        ("launch.capacity=spot", "Insufficient google.com/tpu"),
        ("kubeflow.queue=tpus", "queue tpus"),
    ],
)
def test_a_job_that_waits_says_why_and_gives_up(namespace, settings, tmp_path, change, why):
    step = TrainStep(settings(change, "launch.wait_hours=0.002"), tmp_path)
    no_node = {
        "type": "PodScheduled",
        "status": "False",
        "message": "3 Insufficient google.com/tpu",
    }
    with step.started(namespace.step_environment("step")) as launcher:
        if "spot" in change:
            for pod in eventually(namespace.workers):
                namespace.set_status("pods", pod, {"conditions": [no_node]})
        assert launcher.wait(60) == 1
    assert why in step.log.partition("Gave up")[0] and why in step.log.partition("Gave up")[2]
    assert not namespace.list("jobs") + namespace.workers()


@without_job_sets
@pytest.mark.long
def test_workers_that_never_start_expire_with_their_launcher(namespace, settings, tmp_path):
    step = TrainStep(settings("launch.heartbeat_minutes=0.02"), tmp_path)

    def deadline():
        return namespace.list("jobs")[0]["spec"]["activeDeadlineSeconds"]

    with step.started(namespace.step_environment("step")):
        eventually(namespace.workers)
        first = deadline()
        eventually(lambda: deadline() > first)
    eventually(lambda: not namespace.workers())
    assert "DeadlineExceeded" in str(namespace.list("jobs")[0]["status"])


@without_job_sets
def test_a_command_runs_in_each_pod_and_again_when_it_asks_to(namespace, settings, tmp_path):
    line = "cd $TPUFLOW_OUTPUT; [ -e asked ] || { touch asked; exit 42; }; echo as $TPUFLOW_HOST"
    with Kubelet(namespace, tmp_path) as kubelet:
        step = namespace.step_environment("step")
        log, summary = run_pipeline(settings(f"command={line}"), "kubeflow", step, tmp_path)
    assert "[worker 0] as 0" in log and "[worker 1] as 1" in log and len(kubelet.jobs) == 2
    assert summary["output"].endswith("runs/one/output") and not namespace.workers()


def test_the_doctor_finds_what_a_cluster_lacks(namespace, settings, plain, monkeypatch):
    def found(*changes, kubeconfig=namespace.server.admin):
        monkeypatch.setenv("KUBECONFIG", kubeconfig)
        with KfpServer() as server:
            findings = diagnose(settings(server.settings[0], *changes), "train", "kubeflow")
        assert all(finding.fix for finding in findings.values() if finding.state == "failed")
        return findings

    def failed(*changes, **options):
        return {name for name, f in found(*changes, **options).items() if f.state == "failed"}

    def add_node(name, **taint):
        labels = node_selector(settings()) | {"cloud.google.com/gke-nodepool": "tpus"}
        node = {
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": [{"key": "google.com/tpu", "effect": "NoSchedule"} | taint]},
            "status": {"allocatable": {"google.com/tpu": "4"}},
        }
        assert namespace.server.request("POST", "api/v1/nodes", node).ok

    assert failed() == {"nodes", "volumes and secrets"}
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    for name in ("data", "work"):
        body = {"metadata": {"name": name}, "spec": claim}
        assert namespace.request("POST", "persistentvolumeclaims", body=body).ok
    assert failed() == {"nodes"} and found()["RBAC"].state == found()["JobSet"].state == "ok"
    add_node("first")
    add_node("second", key="team", value="ml")
    assert "the taint team" in found()["nodes"].detail
    fitting = "kubeflow.tolerations=[{key: team, value: ml}]"
    assert not failed(fitting)
    assert "chips_per_host to 4" in found(fitting, "launch.chips_per_host=")["nodes"].fix
    assert failed(fitting, "launch.capacity=spot", "kubeflow.queue=tpus") == {"nodes", "queue"}
    assert "pools tpus" in found("predict.source=gs://bucket/new")["Workload Identity"].detail

    namespace.kubectl("create", "quota", "chips", "--hard=requests.google.com/tpu=4")
    namespace.kubectl("delete", "rolebinding", "tpuflow-launcher")
    eventually(lambda: failed(fitting) == {"RBAC", "quota"})
    assert not failed(kubeconfig=namespace.kubeconfig)  # an account that may look at none of it
    assert not failed(kubeconfig=plain.admin)  # another cluster
    namespace.kubectl("-n", "kube-system", "create", "configmap", "cluster-autoscaler-status")
    assert found("accelerator=v6e-16")["nodes"].state == "not checked"

    other = Namespace(plain)
    joined = ("accelerator=2xv5e-16", "train.batch_size=32", f"kubeflow.namespace={other.name}")
    assert failed(*joined, kubeconfig=plain.admin) == {"JobSet", "nodes", "volumes and secrets"}


@without_job_sets
def test_a_pod_that_the_cluster_refuses_fails_the_step_at_once(namespace, settings, tmp_path):
    step, environment = TrainStep(settings(), tmp_path), namespace.step_environment("step")
    limits = {"limits": [{"type": "Container", "max": {"google.com/tpu": "1"}}]}
    rule = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "few"}, "spec": limits}
    namespace.server.kubectl("-n", namespace.name, "create", "-f", "-", given=json.dumps(rule))
    assert step.finish(environment) == 2 and not namespace.list("jobs")
    assert "refuses the workers' pods" in step.log and "maximum google.com/tpu usage" in step.log


def test_the_doctor_checks_what_steps_need(namespace, settings, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", namespace.server.admin)

    def found(name, *changes):
        with KfpServer() as server:
            return diagnose(settings(server.settings[0], *changes), "train", "kubeflow")[name]

    own = ("service account", "kubeflow.service_account=mine")
    assert "no service account mine" in found(*own).detail
    namespace.kubectl("create", "serviceaccount", "mine")
    lacking = found(*own)
    assert lacking.state == "failed" and "--role pipeline-runner" in lacking.fix
    assert "get configmaps" in lacking.detail and "create workflowtaskresults" in lacking.detail
    argos = ("create,patch workflowtaskresults.argoproj.io", "get workflows.argoproj.io")
    namespace.grant("mine", "get configmaps", "get pods", *argos)
    eventually(lambda: "may not get the secret" in found(*own).detail)
    namespace.grant("mine", "get secrets")
    eventually(lambda: found(*own).state == "ok")

    stock = "workflowDefaults={spec: {templateDefaults: {retryStrategy: {retryPolicy: OnError}}}}"
    argo = ("configmap", "workflow-controller-configmap")
    namespace.kubectl("create", *argo, f"--from-literal={stock}")
    assert found("retries").state == "warning" and "argo-retries.yaml" in found("retries").fix
    namespace.kubectl("patch", *argo, f"--patch-file={ROOT}/deploy/argo-retries.yaml")
    assert found("retries").state == found("Pod Security").state == "ok"
    namespace.kubectl("label", "namespace", namespace.name, RESTRICTED)
    assert "defaultSecurityContextRunAsNonRoot" in found("Pod Security").fix
    absent = found("volumes and secrets", "kubeflow.secrets.s3=KEY")
    assert absent.state == "failed" and "claim data" in absent.detail and "s3" in absent.detail


def test_what_is_typed_into_the_run_form_is_recovered(plain, monkeypatch):
    namespace = Namespace(plain, "kubeflow")
    typed = {"data_source": "a$$b$(HOME).csv", "storage": "/s/{{workflow.name}}", "model": "$$x"}
    argument = {"name": "runtime-config", "value": json.dumps({"parameterValues": typed})}
    spec = {"templates": [{"dag": {"tasks": [{"arguments": {"parameters": [argument]}}]}}]}
    workflow = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "spec": spec}
    namespace.server.install("Workflow")
    assert namespace.request("POST", "workflows", body=workflow | {"metadata": {"name": "w"}}).ok
    namespace.grant("pipeline-runner", "get workflows.argoproj.io")
    for name, value in namespace.step_environment("step").items():
        monkeypatch.setenv(name, value)
    namespace.kubectl("label", "pod", "step", "workflows.argoproj.io/workflow=w")
    # A pipeline of the user's own has passed another model than its form's.
    received = {"data_source": expanded(typed["data_source"]), "storage": "/s/w", "model": "cnn"}
    assert received["data_source"] == "a$b/.csv"
    eventually(lambda: as_typed(received, own_workflow("")) == typed | {"model": "cnn"}, 10)
