"""Promotions that reach a real API server with KServe's own CRD, or a stand-in for Vertex AI."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import requests
import yaml
from typer.testing import CliRunner

from support.cluster import KSERVE_CRD, Namespace, api_server
from support.command import ROOT
from support.contracts import contract
from support.data import customers, write_csv
from support.runs import LEARNER, launched, settings_for, whole_run
from support.servers import eventually, free_port, running
from support.vertex_server import PARENT, VertexServer
from tpuflow.backends.doctor.deployment import check_deployment
from tpuflow.cli import models as command
from tpuflow.components.promote import by_hand, work
from tpuflow.config import overrides
from tpuflow.config.settings_file import settings_from
from tpuflow.core import storage
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.launch.deployment import check_platform, inference_service, vertex_endpoint
from tpuflow.launch.kubernetes.cluster import Cluster
from tpuflow.preflight import checks, deployment
from tpuflow.runs.artifacts import Run
from tpuflow.runs.registry import Promotion, Registry

SAMPLES = ROOT / "tests/samples/2/storage"
FIRST, SECOND, THIRD = "table-a128608c", "second-00000002", "third-00000003"
LORA = "adapted-403fc7f4"
IMAGE = f"us-docker.pkg.dev/my-project/ml/flow@sha256:{'0' * 64}"
VLLM = ("name=text", "deploy.accelerator=l4-1", "deploy.vllm_image=vllm/vllm-openai:v1")
ACCESS = (
    "kubeflow.secrets.s3=[A]",
    "kubeflow.secret_files.k=/k",
    "kubeflow.image_pull_secrets=pull",
)
ODD = "a$(HOME) $$ {{.Name}} \N{ROCKET}"
KSERVE = "inferenceservices"


@pytest.fixture
def store(tmp_path):
    """Three versions of a table's model and two of a decoder, of which none is promoted."""
    ignored = shutil.ignore_patterns("promotions", "champion.json", "ratings")
    models = shutil.copytree(SAMPLES / "models", tmp_path / "storage/models", ignore=ignored)
    for name in (SECOND, THIRD):
        shutil.copytree(models / "table" / FIRST, models / "table" / name)
    return tmp_path / "storage"


def deploying(place, *changes):
    given = ("name=table", f"storage={place}", f"image={IMAGE}", "deploy.to=kserve", *changes)
    volumes = {
        "kubeflow": {"volumes": {"work": str(place)} if storage.is_local(str(place)) else {}}
    }
    return settings_from(volumes, overrides.parse(given))


def record(settings, version):
    """A promotion whose process was killed before it told anyone."""
    registry = Registry.of(settings)
    number = len(registry.promotions()) + 1
    registry.add(Promotion(number=number, version=version, run_id="", metrics={}, reason=""))


def expanded(words):
    """As the kubelet and Vertex do it."""
    return [re.sub(r"\$(\$)|\$\(HOME\)", lambda found: found[1] or "/home", it) for it in words]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kserve"), job_sets=False) as server:
        bare = Namespace(server)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KUBECONFIG", bare.kubeconfig)
            with pytest.raises(InputError, match="KServe is not installed"):
                check_platform(deploying("gs://b", f"kubeflow.namespace={bare.name}"))
        server.install("InferenceService", contract(KSERVE_CRD))
        yield server


@pytest.fixture
def team(cluster, monkeypatch):
    """It enforces the restricted level, and tpuflow has only the rights in deploy/rbac.yaml."""
    namespace = Namespace(cluster)
    namespace.step = namespace.step_environment("promote")
    level = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    cluster.request("PATCH", f"api/v1/namespaces/{namespace.name}", level)
    monkeypatch.setenv("KUBECONFIG", namespace.kubeconfig)
    namespace.settings = lambda place, *more: deploying(
        place, f"kubeflow.namespace={namespace.name}", *more
    )
    return namespace


def served(team):
    """The one service, whose pod the cluster must admit too."""
    [service] = team.list(KSERVE)
    spec = {key: it for key, it in service["spec"]["predictor"].items() if key != "maxReplicas"}
    pod = {"metadata": {"name": "predictor"}, "spec": spec}
    admitted = team.request("POST", "pods", "?dryRun=All&fieldValidation=Strict", pod)
    assert admitted.ok, admitted.text
    return service["metadata"]["annotations"], service["spec"]["predictor"]


def folder_served(team):
    return served(team)[1]["containers"][0]["command"][4].rpartition("/")[2]


@pytest.mark.full
def test_a_service_follows_promotions_rollbacks_and_a_retirement(team, store, monkeypatch):
    settings = team.settings(store, *ACCESS, f"data.id={ODD}", "predict.columns=null")
    check_platform(settings)
    assert not team.list(KSERVE)
    by_hand.promote_version(settings, FIRST)
    predictor = served(team)[1]
    [container] = predictor["containers"]
    words = expanded(container["command"])
    assert words[3:7] == ["serve", f"{store}/models/table/{FIRST}", "--name", "table"]
    assert overrides.parse(words[-1:]) == [("data", {"id": ODD})]
    assert container["image"] == IMAGE and predictor["imagePullSecrets"] == [{"name": "pull"}]
    assert container["env"][0]["valueFrom"] == {"secretKeyRef": {"name": "s3", "key": "A"}}
    assert {it["mountPath"] for it in container["volumeMounts"]} == {str(store), "/k"}

    admins = {"metadata": {"annotations": {"team": "a"}}, "spec": {"predictor": {"maxReplicas": 7}}}
    assert team.request("PATCH", KSERVE, "/table", admins).ok
    by_hand.promote_version(settings := team.settings(store), SECOND)
    notes, predictor = served(team)
    assert folder_served(team) == SECOND and "imagePullSecrets" not in predictor
    assert (notes["team"], predictor["maxReplicas"]) == ("a", 7)

    if contract(KSERVE_CRD):
        monkeypatch.setattr("tpuflow.core.service_calls.DELAYS", ())  # the server answers 500
        misspelt = by_hand.manifest(settings) | {"spec": {"predictor": {"maxReplica": 1}}}
        with pytest.raises(TpuflowError, match="maxReplica"):
            Cluster(team.name).apply(KSERVE, misspelt)
    before = team.list(KSERVE)
    work.announce(team.settings(store, "image=other:1"))
    assert team.list(KSERVE) == before
    by_hand.deploy(team.settings(store, "image=other:1"))
    assert served(team)[1]["containers"][0]["image"] == "other:1"

    by_hand.roll_back(settings)
    assert folder_served(team) == FIRST
    by_hand.retire(settings)
    assert served(team)[0]["serving.kserve.io/stop"] == "true"
    by_hand.roll_back(settings)
    notes, predictor = served(team)
    assert (notes["serving.kserve.io/stop"], predictor["maxReplicas"]) == ("false", 7)


@pytest.mark.full
def test_the_last_promotion_stands_when_two_race(team, store, monkeypatch):
    """The slower has read its champion when the faster overtakes it, and dies after one try."""
    settings, describe = team.settings(store), inference_service.inference_service
    for slower, faster in ((FIRST, SECOND), (THIRD, FIRST)):  # with no service yet, and with one

        def overtaken(*arguments, faster=faster):
            monkeypatch.setattr(inference_service, "inference_service", describe)
            by_hand.promote_version(settings, faster)
            patch.setattr(Registry, "champion", lambda _: sys.exit())
            return describe(*arguments)

        monkeypatch.setattr(inference_service, "inference_service", overtaken)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
            by_hand.promote_version(settings, slower)
        assert folder_served(team) == faster


@pytest.mark.full
def test_only_a_run_on_a_platform_deploys_and_it_checks_first(team, tmp_path, monkeypatch):
    source, place = write_csv(tmp_path / "data/a.csv", customers(300)), tmp_path / "storage"
    given = (*LEARNER, "data.label=plan", "data.id=code", "deploy.to=kserve", f"image={IMAGE}")
    given += (f"kubeflow.namespace={team.name}", f"kubeflow.volumes.work={tmp_path}")
    local = whole_run(settings := settings_for(source, place, *given))
    assert local.promoted and not team.list(KSERVE) and "not deploy" in local.warnings[0]

    for name, value in team.step.items():
        monkeypatch.setenv(name, value)
    assert not whole_run(settings, run_id="two").promoted
    assert local.model.endswith(folder_served(team))
    assert served(team)[1]["serviceAccountName"] == "pipeline-runner"
    with pytest.raises(TpuflowError, match="follows another storage"):
        whole_run(settings_for(source, tmp_path / "staging", *given))
    assert not launched


@pytest.mark.full
def test_what_is_not_ours_stays_and_the_doctor_says_so(team, store, monkeypatch):
    theirs = {"apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService"}
    theirs |= {"metadata": {"name": "theirs"}, "spec": {"predictor": {"sklearn": {}}}}
    assert team.request("POST", KSERVE, body=theirs).ok
    by_hand.promote_version(settings := team.settings(store), FIRST)
    before, taken = team.list(KSERVE), team.settings(store, "deploy.name=theirs")
    with pytest.raises(InputError, match=f"did not make it.*The champion is {SECOND} all the same"):
        by_hand.promote_version(taken, SECOND)
    with pytest.raises(InputError, match="follows another storage"):
        check_platform(team.settings("gs://staging"))
    assert team.list(KSERVE) == before

    monkeypatch.setenv("KUBECONFIG", team.server.admin)
    assert check_deployment(taken).state == "failed"
    assert f"has {FIRST}, and the champion is {SECOND}" in check_deployment(settings).detail
    by_hand.deploy(settings)
    assert "is not ready" in check_deployment(settings).detail
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    team.set_status(KSERVE, {"metadata": {"name": "table"}}, ready)
    assert check_deployment(settings).state == "ok"
    team.kubectl("delete", "rolebinding", "tpuflow-launcher")
    assert "may not create, get, patch" in check_deployment(settings).detail


@pytest.mark.full
def test_vllm_serves_the_merged_export_from_a_volume_or_a_bucket(team, store, gs, tmp_path):
    settings = team.settings(store, *VLLM, "deploy.vllm_args=--seed 3", "predict.top_p=0.5")
    by_hand.promote_version(settings, LORA)
    predictor, export = served(team)[1], store / f"models/text/{LORA}/huggingface"
    words = predictor["containers"][0]["command"]
    assert words[:6] == ["vllm", "serve", str(export), "--served-model-name", LORA, "text"]
    assert words[-3:] == ['{"temperature": 0, "top_p": 0.5}', "--seed", "3"]
    assert predictor["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert predictor["nodeSelector"] == {"cloud.google.com/gke-accelerator": "nvidia-l4"}
    assert (export / "README.md").read_text().startswith(f"# `{LORA}`")
    assert b"lora" not in (export / "model.safetensors").read_bytes()
    made = {file: file.stat().st_mtime_ns for file in export.iterdir()}
    by_hand.deploy(settings)
    assert made == {file: file.stat().st_mtime_ns for file in export.iterdir()}

    team.request("DELETE", KSERVE, "/text")
    storage.copy_folder(str(store / "models/text"), f"{gs}/vllm/models/text")
    by_hand.deploy(team.settings(f"{gs}/vllm", *VLLM, *ACCESS, "deploy.accelerator=v6e-1"))
    predictor = served(team)[1]
    [copier], [container] = predictor["initContainers"], predictor["containers"]
    assert container["resources"]["limits"]["google.com/tpu"] == "1"
    assert container["command"][2] == copier["command"][-1] and copier["env"][0]["name"] == "A"
    subprocess.run([sys.executable, *copier["command"][1:-1], tmp_path / "pod"], check=True)
    assert {it.name for it in (tmp_path / "pod").iterdir()} == {it.name for it in made}


@pytest.fixture
def vertex(store, gs, monkeypatch, request):
    monkeypatch.setattr(vertex_endpoint, "POLL_SECONDS", 0)
    place = f"{gs}/{request.node.name[:30]}"
    storage.copy_folder(str(store / "models/table"), f"{place}/models/table")
    with VertexServer() as server:
        given = (*server.settings, "vertex.model_id=churn", "deploy.to=vertex")
        server.given = lambda *more: deploying(place, *given, *more)
        yield server


def deployed(vertex):
    return [it["displayName"].removeprefix("tpuflow ") for it in vertex.endpoint["deployedModels"]]


@pytest.mark.full
def test_an_endpoint_follows_with_no_gap(vertex):
    settings = vertex.given("vertex.service_account=me@my-project.iam.gserviceaccount.com")
    by_hand.promote_version(settings, FIRST)
    [model], [first] = vertex.models, vertex.endpoint["deployedModels"]
    container = model["containerSpec"]
    assert model["artifactUri"].endswith(FIRST) and container["imageUri"] == IMAGE
    assert container["command"][3:5] == ["serve", "--name"] and container["healthRoute"]
    assert first["model"] == f"{PARENT}/models/churn@1" and first["serviceAccount"]

    first["dedicatedResources"]["maxReplicaCount"] = 5  # as an admin may
    vertex.fail("POST .*:deployModel", 503, after_acting=True)
    by_hand.promote_version(settings, SECOND)
    assert vertex.endpoint["deployedModels"][0]["dedicatedResources"]["maxReplicaCount"] == 5
    by_hand.roll_back(settings)
    work.announce(vertex.given("deploy.cpus=8", "data.id=code"))
    assert vertex.splits == [{f"tpuflow {it}": 100} for it in (FIRST, SECOND, FIRST)]
    assert deployed(vertex) == [FIRST] and len(vertex.models) == 2

    by_hand.deploy(vertex.given("deploy.cpus=8", "data.id=code"))
    [again] = vertex.endpoint["deployedModels"]
    assert again["dedicatedResources"]["machineSpec"]["machineType"] == "n1-standard-8"
    assert again["modelVersionId"] == "3" and "default" in vertex.models[2]["versionAliases"]
    account = "you@my-project.iam.gserviceaccount.com"
    by_hand.deploy(
        vertex.given("deploy.cpus=8", "data.id=code", f"vertex.service_account={account}")
    )
    assert [it["serviceAccount"] for it in vertex.endpoint["deployedModels"]] == [account]
    by_hand.retire(settings)
    assert not deployed(vertex) and not vertex.endpoint["trafficSplit"]


@pytest.mark.full
def test_the_tag_that_a_local_run_has_registered_is_not_deployed(vertex):
    record(settings := vertex.given(f"image={IMAGE.partition('@')[0]}:1"), FIRST)
    work.announce(settings, deploys=False)
    work.announce(vertex.given())
    [serving] = vertex.endpoint["deployedModels"]
    assert vertex.models[int(serving["modelVersionId"]) - 1]["containerSpec"]["imageUri"] == IMAGE


@pytest.mark.full
def test_others_models_keep_their_traffic_and_a_broken_move_is_completed(vertex):
    by_hand.promote_version(settings := vertex.given(), FIRST)
    [ours] = vertex.endpoint["trafficSplit"]
    vertex.endpoint["deployedModels"].append({"id": "7", "displayName": "theirs"})
    vertex.endpoint["trafficSplit"] = {ours: 70, "7": 30}
    for version, broken in ((SECOND, "PATCH .*"), (THIRD, "POST .*:undeployModel")):
        vertex.fail(broken, 403)
        with pytest.raises(TpuflowError, match="tpuflow models deploy"):
            by_hand.promote_version(settings, version)
        assert check_deployment(settings).state == ("warning" if version == SECOND else "ok")
    by_hand.deploy(settings)
    assert deployed(vertex) == ["theirs", THIRD]
    by_hand.retire(settings)
    assert vertex.splits[1:] == [{"theirs": 30, f"tpuflow {THIRD}": 70}, {"theirs": 100}]
    vertex.endpoint["labels"] = {}
    with pytest.raises(InputError, match="did not make it"):
        check_platform(settings)


@pytest.mark.full
def test_the_command_in_the_manifest_serves_the_version(store, tmp_path):
    settings = deploying(store, f"data.id={ODD}", "deploy.name=churn")
    record(settings, FIRST)
    [container] = by_hand.manifest(settings)["spec"]["predictor"]["containers"]
    words, port = expanded(container["command"])[1:], free_port()
    words[words.index("--host") + 1], words[words.index("--port") + 1] = "127.0.0.1", port
    url = f"http://127.0.0.1:{port}"
    with running(tmp_path, sys.executable, *words):
        ready = url + container["readinessProbe"]["httpGet"]["path"]
        eventually(lambda: requests.get(ready).ok, ignoring=[OSError])
        inputs = requests.get(f"{url}/v2/models/churn").json()["inputs"]
        row = {it["name"]: 1 for it in inputs} | {ODD: "mine"}
        reply = requests.post(f"{url}/v1/models/churn:predict", json={"instances": [row]}).json()
    assert (reply["model_version"], reply["predictions"][0]["id"]) == (FIRST, "mine")


def test_the_manifest_is_printed_with_no_cluster(store, monkeypatch):
    monkeypatch.setattr("os.environ", {"KUBECONFIG": str(store / "none")})
    record(settings := deploying(store, "deploy.memory_gb=9"), FIRST)
    config = store / "settings.yaml"
    config.write_text(json.dumps(settings.model_dump(mode="json", exclude_defaults=True)))
    done = CliRunner().invoke(command.app, ["deploy", str(config), "--dry-run"])
    [container] = yaml.safe_load(done.stdout)["spec"]["predictor"]["containers"]
    assert container["resources"]["limits"] == {"cpu": "2", "memory": "9Gi"}
    with pytest.raises(InputError, match="no volume holds"):
        by_hand.promote_version(deploying(store, "kubeflow.volumes="), SECOND)
    assert Registry.of(settings).champion().version == FIRST


@pytest.mark.parametrize(("own_code", "image"), [({}, IMAGE), ({"task": "0"}, "then:1")])
def test_a_users_own_code_comes_from_the_image_that_trained_it(store, own_code, image):
    record(settings := deploying(store), FIRST)
    then = {"settings": deploying(store, "image=then:1"), "occasion": {"platform": "kubeflow"}}
    run = Run(run_id="table", execution="0", pipeline="train", own_code=own_code, **then)
    run.write(run.uri("run.json"))
    assert by_hand.manifest(settings)["spec"]["predictor"]["containers"][0]["image"] == image


DECODER = ("model.name=decoder", "task=language", *VLLM)
ON_VERTEX = ("deploy.to=vertex", "vertex.model_id=m", "vertex.project=p", "vertex.region=r")


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        (["image="], "image: is needed to deploy"),
        (["deploy.to=vertex"], "Set vertex.model_id"),
        ([*ON_VERTEX, "image=flow:1"], "Artifact Registry"),
        ([*ON_VERTEX, "deploy.cpus=64"], "no n1 machine"),
        ([*DECODER, *ON_VERTEX], "deployed to kserve"),
        (["deploy.accelerator=l4-1"], "is for vLLM"),
        (["model.name=t5", "task=seq2seq"], "only a decoder"),
        (["model.name=bert", "task=contacts"], "no server takes"),
        ([*DECODER, "predict.output=score"], "scores documents"),
        ([*DECODER, "deploy.vllm_image="], "are needed"),
        ([*DECODER, "predict.quantize=int8"], "would ignore it"),
        ([*DECODER, "deploy.accelerator=v6e-16"], "one host"),
        ([*DECODER, "deploy.accelerator=l4-8"], "cannot split 4 heads"),
        ([*DECODER, "model.size=llama3-70b"], "131.4 GiB of weights"),
        ([*DECODER, "model.options={qk_norm: true, mlp_bias: true}"], "Hugging Face export"),
    ],
)
def test_what_cannot_be_served_is_refused_before_training(changes, refusal):
    given = ("deploy.to=kserve", f"image={IMAGE}", "task=classify", *changes)
    settings = settings_for("gs://b/data", "gs://b/storage", *given)
    with pytest.raises(InputError, match=refusal):
        checks.check_settings(settings, "train")
        checks.check_for_target(settings, "train", "kubeflow")
        deployment.check_trained(settings, None)


def test_the_context_is_what_the_kv_cache_has_room_for():
    """Llama 3.1 8B has 8.03 billion weights, and its cache 128 KiB for each token."""
    config = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 14336}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config |= {"vocab_size": 128256, "tie_word_embeddings": False}
    config |= {"max_position_embeddings": 131072}
    small, large = (
        deployment.context_length(deploying("gs://b", f"deploy.accelerator={it}").deploy, config)
        for it in ("l4-1", "v6e-4")
    )
    room = ((0.9 * 24 - 2) * 2**30 - 2 * 8.03e9) / 2**17
    assert room - 1024 < small <= room and large == 131072
