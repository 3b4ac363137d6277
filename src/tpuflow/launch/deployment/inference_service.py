"""The InferenceService that serves one version. It leaves scaling and routing to others."""

import math
import os
from typing import Any

from tpuflow.config import gke
from tpuflow.config.settings import Settings
from tpuflow.core import storage
from tpuflow.core.labels import label
from tpuflow.launch.deployment import server, vllm
from tpuflow.launch.kubernetes import manifests
from tpuflow.launch.kubernetes.manifests import IMAGE_USER, Manifest
from tpuflow.preflight.deployment import check_server, chips_of
from tpuflow.runs.registry import Registry, open_model

GROUP = "serving.kserve.io"
VERSION_LABEL, VERSION_NOTE, STOP_NOTE = "tpuflow-version", "tpuflow/version", f"{GROUP}/stop"
CONTAINER, MODEL_PATH = "kserve-container", "/mnt/models"
VLLM_USER = 2000  # with the group 0, the one that vLLM's image is prepared for
LOADING_SECONDS = 3600
_COPY = "import sys; from tpuflow.core import storage; storage.copy_folder(*sys.argv[1:])"


def inference_service(settings: Settings, version: str, namespace: str, account: str) -> Manifest:
    """For a decoder, this first makes the export that the service reads."""
    uri = Registry.of(settings).uri(version)
    spec, notes = open_model(uri).spec, {VERSION_NOTE: version}
    if check_server(settings, spec.name, spec.task):
        predictor = _vllm(settings, version, vllm.exported(uri))
        # Knative would give up on a model that loads for over ten minutes. Every KServe knows
        # this older name of the mode Standard.
        notes[f"{GROUP}/deploymentMode"] = "RawDeployment"
    else:
        image = server.image_for(settings, version)
        predictor = _tpuflow(settings, image, uri, *server.resources(settings, uri))
    service = _service(settings, namespace, account, predictor, notes)
    service["metadata"]["labels"][VERSION_LABEL] = label(version)
    return service


def trial_service(settings: Settings, namespace: str, account: str) -> Manifest:
    """One to put before the cluster's admission in a dry run, while there is no model."""
    predictor = _tpuflow(settings, settings.image, settings.storage, server.CPUS, server.BASE_GB)
    service = _service(settings, namespace, account, predictor, {})
    service["metadata"]["name"] = "tpuflow-trial"
    return service


def usual_account(settings: Settings) -> str:
    """That of the steps, where no step is there to ask."""
    is_standalone = settings.kubeflow.namespace in ("", "kubeflow")
    usual = "pipeline-runner" if is_standalone else "default-editor"
    return settings.kubeflow.service_account or usual


def _service(
    settings: Settings, namespace: str, account: str, predictor: Manifest, notes: dict[str, str]
) -> Manifest:
    predictor |= {
        "serviceAccountName": account,
        "automountServiceAccountToken": False,  # the account may start pods, and a server must not
        "enableServiceLinks": False,  # or a Service called vllm would set VLLM_PORT
        "imagePullSecrets": [{"name": name} for name in settings.kubeflow.image_pull_secrets],
    }
    metrics = {
        "prometheus.kserve.io/port": str(server.PORT),
        "prometheus.kserve.io/path": "/metrics",
    }
    return {
        "apiVersion": f"{GROUP}/v1beta1",
        "kind": "InferenceService",
        "metadata": {
            "name": server.service_name(settings),
            "namespace": namespace,
            "labels": server.owner_labels(settings),
            "annotations": notes | metrics,
        },
        "spec": {"predictor": _without_empty(predictor)},
    }


def _tpuflow(settings: Settings, image: str, uri: str, cpus: int, memory_gb: int) -> Manifest:
    volumes, size = _volumes(settings), {"cpu": str(cpus), "memory": f"{memory_gb}Gi"}
    container = _container(settings, image, server.serve_command(settings, uri), volumes) | {
        "ports": [{"containerPort": server.PORT, "protocol": "TCP"}],
        "resources": {"requests": size, "limits": size},
        "readinessProbe": _probe(server.READY_ROUTE),
    }
    return {"containers": [container], "volumes": [volume for _, volume in volumes]}


def _vllm(settings: Settings, version: str, export: str) -> Manifest:
    deploy, chips, volumes = settings.deploy, chips_of(settings.deploy), _volumes(settings)
    volumes.append(("/dev/shm", {"name": "shm", "emptyDir": {"medium": "Memory"}}))
    path, copiers, extras = export, [], {gke.RESOURCES[chips.platform]: str(chips.chips)}
    disk = {}
    if not storage.is_local(export):
        # KServe's own initializer would get none of the steps' secrets, and by default does not
        # pass the restricted level.
        volumes.append((path := MODEL_PATH, {"name": "model", "emptyDir": {}}))
        command = server.as_text(["python3", "-c", _COPY, export, path])
        copier = _container(settings, settings.image, command, volumes)
        small = {"cpu": "1", "memory": "2Gi"}
        copiers = [copier | {"name": "copy", "resources": {"requests": small, "limits": small}}]
        size = sum(file.size for file in storage.walk(export))
        disk = {"ephemeral-storage": f"{math.ceil(size / 2**30) + 1}Gi"}

    def per_chip(cpus: int, memory_gb: int) -> dict[str, str]:
        memory = f"{deploy.memory_gb or memory_gb * chips.chips}Gi"
        return {"cpu": str(deploy.cpus or cpus * chips.chips), "memory": memory, **extras}

    command = vllm.vllm_command(settings, version, export, path)
    container = _container(settings, deploy.vllm_image, command, volumes)
    container["securityContext"] |= {"runAsUser": VLLM_USER, "runAsGroup": 0}
    # Its caches need a home, and PyTorch a user's name, in an image that may have only root.
    home = [{"name": "HOME", "value": "/tmp"}, {"name": "USER", "value": "vllm"}]
    container |= {
        "env": home + container.get("env", []),
        "ports": [{"containerPort": server.PORT, "protocol": "TCP"}],
        # KServe would fill in a limit of one CPU and 2 GiB.
        "resources": {"requests": per_chip(2, 8) | disk, "limits": per_chip(8, chips.chip.host_gb)},
        "startupProbe": _probe("/health") | {"failureThreshold": LOADING_SECONDS // 10},
        "readinessProbe": _probe("/health"),
        "livenessProbe": _probe("/health") | {"failureThreshold": 6},
    }
    # The workers' kind of capacity and their node selector are those of training.
    on_chips = Settings(name=settings.name, accelerator=chips.name)
    given = [it.model_dump(exclude_defaults=True) for it in settings.kubeflow.tolerations]
    selector = gke.node_selector(on_chips)
    removed = {key for key, value in settings.kubeflow.node_selector.items() if not value}
    return {
        "initContainers": copiers,
        "containers": [container],
        "volumes": [volume for _, volume in volumes],
        "nodeSelector": {key: value for key, value in selector.items() if key not in removed},
        "tolerations": gke.tolerations(on_chips) + given,
    }


def _container(
    settings: Settings, image: str, command: list[str], volumes: list[tuple[str, Manifest]]
) -> Manifest:
    # A step's own user can read what it has written on a volume.
    is_step = "KFP_POD_NAME" in os.environ and os.getuid()
    user, group = (os.getuid(), os.getgid()) if is_step else (IMAGE_USER, IMAGE_USER)
    mounts = [
        {"name": it["name"], "mountPath": path} | ({} if "emptyDir" in it else {"readOnly": True})
        for path, it in volumes
    ]
    container = {
        "name": CONTAINER,
        "image": image,
        "command": command,
        "env": manifests.secret_variables(settings),
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        # What the `restricted` level asks for. Knative takes it here, and not for the whole pod.
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "runAsNonRoot": True,
            "runAsUser": user,
            "runAsGroup": group,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return _without_empty(container)


def _volumes(settings: Settings) -> list[tuple[str, Manifest]]:
    """Claims only where the model lies on one, since a claim can tie all replicas to one node."""
    found = []
    for path, volume in manifests.named_volumes(settings):
        if claim := volume.get("persistentVolumeClaim"):
            if not storage.is_local(settings.storage) or not gke.holds(path, settings.storage):
                continue
            claim["readOnly"] = True
        found.append((path, volume))
    return found


def _probe(route: str) -> Manifest:
    request = {"path": route, "port": server.PORT}
    return {"httpGet": request, "periodSeconds": 10, "timeoutSeconds": 5}


def _without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    """Those that tpuflow does not send stay free for others to set."""
    return {key: value for key, value in fields.items() if value not in ([], {})}
