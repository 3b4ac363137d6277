"""Whether a run could deploy its champion, and whether the present one is being served."""

from typing import TYPE_CHECKING

from tpuflow.backends.doctor.findings import Finding
from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError
from tpuflow.launch.deployment.server import service_name
from tpuflow.runs.registry import Registry

if TYPE_CHECKING:
    from tpuflow.backends.doctor.kubeflow.view import View

KSERVE = "serving.kserve.io"
RIGHTS = {(KSERVE, "inferenceservices"): ("create", "get", "patch")}  # as in deploy/rbac.yaml


def check_deployment(settings: Settings) -> Finding:
    if settings.deploy.to == "kserve":
        from tpuflow.backends.doctor.kubeflow.view import looking

        return looking(settings, _of_kserve, settings)()
    from tpuflow.launch.deployment import vertex_endpoint
    from tpuflow.launch.vertex.connection import Connection

    endpoints = Connection(settings.vertex, "Endpoint")
    try:
        found = vertex_endpoint.existing(settings, endpoints)
    except InputError as error:
        return Finding.of_refusal(error)
    return _compared(settings, vertex_endpoint.version_in(found))


def _of_kserve(view: "View", settings: Settings) -> Finding:
    from tpuflow.launch.deployment import kserve
    from tpuflow.launch.kubernetes.cluster import Cluster

    if not view.version_of(KSERVE):
        return Finding.of_refusal(InputError(kserve.NOT_INSTALLED))
    for (group, resource), verbs in RIGHTS.items():
        if lacking := [verb for verb in verbs if not view.may(group, resource, verb)]:
            fix = f"Run `kubectl apply -n {view.namespace} -f deploy/rbac.yaml`."
            why = f"{view.account_name} may not {', '.join(lacking)} {resource}."
            return Finding("failed", why, fix)
    try:
        found = kserve.existing(settings, Cluster(settings.kubeflow.namespace))
    except InputError as error:
        return Finding.of_refusal(error)
    compared = _compared(settings, version := kserve.version_in(found))
    if compared.state != "ok" or not (found and version):
        return compared
    conditions = found.get("status", {}).get("conditions", ())
    ready: dict[str, str] = next((it for it in conditions if it["type"] == "Ready"), {})
    if ready.get("status") == "True":
        return compared
    why = f"{service_name(settings)} is to serve {version}, and is not ready."
    return Finding("warning", why, ready.get("message", ""))


def _compared(settings: Settings, served: str) -> Finding:
    champion, name = Registry.of(settings).champion(), service_name(settings)
    if served != (wanted := champion.version if champion else ""):
        why = f"{name} has {served or 'no model'}, and the champion is {wanted or 'retired'}."
        return Finding("warning", why, "Run `tpuflow models deploy`.")
    return Finding("ok", f"{name} has the champion, {served}." if served else f"{name} is free.")
