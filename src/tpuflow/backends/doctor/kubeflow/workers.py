"""Whether a cluster lets a run start its workers, and has nodes for them."""

from typing import Any

from kubernetes.utils import parse_quantity

from tpuflow.backends.doctor.findings import Finding
from tpuflow.backends.doctor.kubeflow.view import USUAL_ACCOUNTS, View
from tpuflow.config import gke
from tpuflow.config.settings import Settings
from tpuflow.launch.kubernetes.cluster import GROUPS, Object

JOB_SETS = "jobset.x-k8s.io"
# What deploy/rbac.yaml grants.
RIGHTS = {
    (JOB_SETS, "jobsets"): ("create", "get", "list", "delete"),
    ("batch", "jobs"): ("create", "get", "list", "patch", "delete"),
    ("", "services"): ("create", "get"),
    ("", "pods"): ("create", "get", "list"),
}


def rights(view: View, joins_slices: bool) -> Finding:
    account, namespace = view.account_name, view.namespace
    has_job_sets = bool(view.version_of(JOB_SETS))
    lacking = [
        f"{verb} {resource}"
        for (group, resource), verbs in RIGHTS.items()
        for verb in verbs
        if (has_job_sets or group != JOB_SETS) and not view.may(group, resource, verb)
    ]
    if not lacking:
        return Finding("ok", f"{account} may start and watch workers in {namespace}.")
    # A step that cannot list JobSets makes plain Jobs, and it creates a pod only in a dry run.
    needed = set(lacking) - {"create pods"}
    if "list jobsets" in lacking and not joins_slices:
        needed = {right for right in needed if not right.endswith(" jobsets")}
    fix = f"Run `kubectl apply -n {namespace} -f deploy/rbac.yaml`"
    if account not in USUAL_ACCOUNTS:
        fix += (
            f", and `kubectl create rolebinding -n {namespace} {account}-launcher --role "
            f"tpuflow-launcher --serviceaccount {namespace}:{account}`"
        )
    state: Any = "failed" if needed else "warning"
    return Finding(state, f"{account} may not {', '.join(lacking)}.", f"{fix}.")


def job_sets(view: View, joins_slices: bool) -> Finding:
    if view.version_of(JOB_SETS):
        return Finding("ok", f"{'/'.join(GROUPS['jobsets'])} is installed.")
    if not joins_slices:
        return Finding("ok", "It is not installed, and one slice does with an Indexed Job.")
    fix = "Install it from https://jobset.sigs.k8s.io, or use one slice."
    return Finding("failed", "Several slices need JobSet, which is not installed.", fix)


def queue(view: View, name: str) -> Finding:
    group, fix = "kueue.x-k8s.io", "Apply deploy/kueue.yaml, or remove kubeflow.queue."
    if not (version := view.version_of(group)):
        return Finding("failed", "Kueue is not installed.", f"Install it. {fix}")
    read = view.objects.get_namespaced_custom_object
    if not view.find(read, group, version, view.namespace, "localqueues", name):
        return Finding("failed", f"{view.namespace} has no LocalQueue {name}.", fix)
    return Finding("ok", f"{view.namespace} has the LocalQueue {name}.")


def nodes_for(view: View, job: Settings) -> Finding:
    slice_, resource = job.hardware, gke.RESOURCES[job.hardware.platform]
    selector = ",".join(map("=".join, gke.node_selector(job).items()))
    labelled = view.ask(view.core.list_node, label_selector=selector)["items"]
    chips = [int(node["status"].get("allocatable", {}).get(resource, 0)) for node in labelled]
    # A TPU's pod takes its whole host.
    suits = (
        slice_.chips_per_host.__eq__ if slice_.platform == "tpu" else slice_.chips_per_host.__le__
    )
    suited = [node for node, count in zip(labelled, chips, strict=True) if suits(count)]
    barred = [taint for node in suited if (taint := _barring_taint(node, job))]
    detail = (
        f"{slice_.name} needs {slice_.hosts} with {slice_.chips_per_host} of {resource} and the "
        f"labels {selector}, and there are {len(suited)}."
    )
    if len(suited) - len(barred) >= slice_.hosts:
        return Finding("ok", detail)
    scales = job.launch.capacity == "flex-start" or view.find(
        view.core.read_namespaced_config_map, "cluster-autoscaler-status", "kube-system"
    )
    if scales:
        return Finding("not checked", f"{detail} The cluster's autoscaler may add them.")
    if len(suited) >= slice_.hosts:
        fix = "Add it to kubeflow.tolerations."
        return Finding("failed", f"The nodes for {slice_.name} have the taint {barred[0]}.", fix)
    fix = "Create such a node pool, or name the accelerator and launch.capacity of one that exists."
    if slice_.platform == "tpu" and slice_.chips == 8 and set(chips) & {4, 8} and not suited:
        fix = f"Set launch.chips_per_host to {max(chips)}, as the nodes have."
    return Finding("failed", detail, fix)


def _barring_taint(node: Object, job: Settings) -> str:
    """Kubernetes' own taints, of a node that is starting or being repaired, pass."""

    def tolerates(given: dict[str, str], taint: dict[str, str]) -> bool:
        names_it = all(given.get(k, taint[k]) == taint[k] for k in ("key", "effect"))
        return names_it and (
            given.get("operator") == "Exists" or given.get("value") == taint.get("value")
        )

    for taint in node["spec"].get("taints", ()):
        passes = taint["effect"] == "PreferNoSchedule" or "kubernetes.io/" in taint["key"]
        if not passes and not any(tolerates(given, taint) for given in gke.tolerations(job)):
            return taint["key"]
    return ""


def quota(view: View, job: Settings) -> Finding:
    slice_, key = job.hardware, f"requests.{gke.RESOURCES[job.hardware.platform]}"
    quotas = view.ask(view.core.list_namespaced_resource_quota, view.namespace)["items"]
    finding = Finding("ok", f"No quota of {view.namespace} stands in the way of {slice_.name}.")
    for quota in quotas:
        spec = quota["spec"]
        if key not in spec.get("hard", {}) or spec.get("scopes") or spec.get("scopeSelector"):
            continue
        limit = int(parse_quantity(spec["hard"][key]))
        used = int(parse_quantity(quota.get("status", {}).get("used", {}).get(key, 0)))
        detail = (
            f"{slice_.name} needs {slice_.chips} of {key}, and the ResourceQuota "
            f"{quota['metadata']['name']} allows {limit}, of which {used} are in use."
        )
        if limit < slice_.chips:
            return Finding("failed", detail, "Raise it, or choose a smaller accelerator.")
        if limit - used < slice_.chips:
            finding = Finding("warning", detail, "The job will wait until others end.")
    return finding
