"""Whether a cluster lets a run's steps start, and starts a lost one again."""

import yaml

from tpuflow.backends.doctor.findings import Finding
from tpuflow.backends.doctor.kubeflow.view import View
from tpuflow.config import gke
from tpuflow.config.platform_settings import KubeflowSettings
from tpuflow.config.settings import Settings
from tpuflow.launch.kubernetes.cluster import Object

SYSTEM_NAMESPACE = "kubeflow"
ARTIFACT_SECRET = "mlpipeline-minio-artifact"
# For KFP's driver, for Argo, and for `resolve` to read the run form as it was typed.
RIGHTS = (
    ("", "configmaps", "get"),
    ("", "pods", "get"),
    ("argoproj.io", "workflowtaskresults", "create"),
    ("argoproj.io", "workflowtaskresults", "patch"),
    ("argoproj.io", "workflows", "get"),
)


def rights(view: View) -> Finding:
    account, namespace = view.account_name, view.namespace
    if view.account["metadata"]["name"] != account:
        fix = f"Create it with `kubectl create serviceaccount -n {namespace} {account}`."
        return Finding("failed", f"There is no service account {account}.", fix)
    is_standalone = view.find(
        view.core.read_namespaced_service_account, "pipeline-runner", namespace
    )
    role = "--role pipeline-runner" if is_standalone else "--clusterrole kubeflow-edit"
    fix = (
        f"Bind KFP's own role too: `kubectl create rolebinding -n {namespace} {account}-pipelines "
        f"{role} --serviceaccount {namespace}:{account}`."
    )
    lacking = [f"{verb} {kind}" for group, kind, verb in RIGHTS if not view.may(group, kind, verb)]
    if lacking:
        return Finding("failed", f"{account} may not {', '.join(lacking)}, as steps must.", fix)
    if not view.may("", "secrets", "get", ARTIFACT_SECRET):
        why = f"{account} may not get the secret {ARTIFACT_SECRET}, as KFP's own store needs."
        return Finding("warning", why, fix)
    return Finding("ok", f"{account} may run steps in {namespace}.")


def retries(view: View) -> Finding:
    if (data := _system_settings(view, "workflow-controller-configmap")) is None:
        return Finding("not checked", f"Argo's settings are not in {SYSTEM_NAMESPACE}.")
    found = yaml.safe_load(data.get("config", "")) or {}
    found = found.get("workflowDefaults") or yaml.safe_load(data.get("workflowDefaults", ""))
    for key in ("spec", "templateDefaults", "retryStrategy"):
        found = (found or {}).get(key)
    strategy = found or {}
    policy = strategy.get("retryPolicy") or ("Always" if "expression" in strategy else "OnFailure")
    if policy == "Always":
        return Finding("ok", "Argo's retryPolicy is Always, so a lost step's pod is replaced.")
    return Finding(
        "warning",
        f"Argo's retryPolicy is {policy}, so a run may fail when a step's pod is lost.",
        f"Run `kubectl patch configmap -n {SYSTEM_NAMESPACE} workflow-controller-configmap "
        "--patch-file deploy/argo-retries.yaml`.",
    )


def pod_security(view: View) -> Finding:
    labels = view.ask(view.core.read_namespace, view.namespace)["metadata"].get("labels", {})
    if labels.get("pod-security.kubernetes.io/enforce") != "restricted":
        return Finding("ok", f"{view.namespace} does not enforce the restricted level.")
    key, name = "defaultSecurityContextRunAsNonRoot", "pipeline-install-config"
    if (_system_settings(view, name) or {}).get(key) == "true":
        return Finding("ok", "Steps run as non-root, as the restricted level asks.")
    return Finding(
        "warning",
        f"{view.namespace} enforces the restricted level, and may refuse the steps' pods.",
        f'Set {key} to "true" in the ConfigMap {name}, and restart the deployment ml-pipeline.',
    )


def mounts(view: View, kubeflow: KubeflowSettings) -> Finding:
    """A pod waits without end for one that is missing."""
    read, namespace = view.core.read_namespaced_persistent_volume_claim, view.namespace
    missing = [f"claim {name}" for name in kubeflow.volumes if not view.find(read, name, namespace)]
    for name in dict.fromkeys([*kubeflow.secrets, *kubeflow.secret_files]):
        if not (secret := view.find(view.core.read_namespaced_secret, name, namespace)):
            missing.append(f"secret {name}")
            continue
        keys = (key for key in kubeflow.secrets.get(name, ()) if key not in secret.get("data", {}))
        missing += [f"key {key} in the secret {name}" for key in keys]
    fix = "Create what is missing, or correct the settings under kubeflow."
    if missing:
        return Finding("failed", f"{namespace} has no {', and no '.join(missing)}.", fix)
    for name in kubeflow.image_pull_secrets:  # without which the pull is still tried
        if not view.find(view.core.read_namespaced_secret, name, namespace):
            return Finding("warning", f"{namespace} has no image pull secret {name}.", fix)
    return Finding("ok", f"{namespace} has them all.")


def loaded_image(view: View, image: str) -> Finding:
    for node in view.ask(view.core.list_node)["items"]:
        names = {
            name for held in node["status"].get("images", ()) for name in held.get("names", ())
        }
        if names & {image, f"docker.io/{image}", f"{image}:latest"}:
            return Finding("ok", f"{node['metadata']['name']} has {image}.")
    return Finding("failed", f"No node has {image}.")


def identity(view: View, settings: Settings) -> Finding:
    if settings.kubeflow.secret_files:
        return Finding("not checked", "kubeflow.secret_files may give the steps a key instead.")
    listed = view.ask(view.core.list_node, label_selector=f"{gke.GKE}/gke-nodepool")["items"]
    pools = {
        labels[f"{gke.GKE}/gke-nodepool"]
        for labels in (node["metadata"]["labels"] for node in listed)
        if labels.get("iam.gke.io/gke-metadata-server-enabled") != "true"
    }
    if pools:
        return Finding(
            "warning",
            f"It is off in the node pools {', '.join(sorted(pools))}.",
            "Run `gcloud container node-pools update POOL --workload-metadata=GKE_METADATA`.",
        )
    notes = view.account["metadata"].get("annotations", {})
    if google := notes.get("iam.gke.io/gcp-service-account"):
        return Finding("ok", f"{view.account_name} acts as {google}.")
    return Finding(
        "warning",
        f"{view.account_name} names no Google account, so it needs its own rights on the bucket.",
        "If it has none, annotate it with iam.gke.io/gcp-service-account.",
    )


def _system_settings(view: View, name: str) -> Object | None:
    for namespace in dict.fromkeys((view.namespace, SYSTEM_NAMESPACE)):
        if found := view.find(view.core.read_namespaced_config_map, name, namespace):
            return found.get("data", {})
    return None
