"""Keeps an InferenceService at the champion, by server-side apply."""

import os

from tpuflow.config.settings import Settings
from tpuflow.core import progress
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.service_calls import ServiceError
from tpuflow.launch.deployment import inference_service as described
from tpuflow.launch.deployment.inference_service import STOP_NOTE, VERSION_NOTE
from tpuflow.launch.deployment.server import ownership_fault, service_name
from tpuflow.launch.kubernetes.cluster import Cluster, Object
from tpuflow.runs.registry import Registry

PLURAL, ATTEMPTS = "inferenceservices", 20
NOT_INSTALLED = "KServe is not installed in the cluster. Install it, or remove deploy.to."
_RETIRED = "retired"  # the version's note while tpuflow has the service stopped
_ABSENT = "1"  # no object has this resourceVersion, so with it an apply can only create


def follow_champion(settings: Settings, refresh: bool) -> None:
    registry, cluster = Registry.of(settings), Cluster(settings.kubeflow.namespace)
    name = service_name(settings)
    where = f"The InferenceService {name} in {cluster.namespace}, at {cluster.host},"
    for _ in range(ATTEMPTS):
        found = existing(settings, cluster)
        version = champion.version if (champion := registry.champion()) else ""
        try:
            if version_in(found) == version and not (refresh and version):
                return
            if version:
                _serve(settings, cluster, found, version)
            elif found:
                notes = {STOP_NOTE: "true", VERSION_NOTE: _RETIRED}
                cluster.patch(PLURAL, name, _change(found, notes))
        except ServiceError as error:
            if error.status != 409:
                raise
            continue
        refresh = False
        wait = f"kubectl get -n {cluster.namespace} {PLURAL} {name}"
        state = f"is to serve {version}. `{wait}` shows the rollout" if version else "is stopped"
        progress.note(f"{where} {state}")
    raise TpuflowError(f"{where} keeps being changed by something else.")


def check(settings: Settings) -> None:
    cluster = Cluster(settings.kubeflow.namespace)
    found = existing(settings, cluster)
    trial = described.trial_service(settings, cluster.namespace, _account(settings, cluster, found))
    _apply(cluster, trial, dry_run=True)


def existing(settings: Settings, cluster: Cluster) -> Object | None:
    found = cluster.get(PLURAL, service_name(settings))
    labels = found["metadata"].get("labels", {}) if found else {}
    what = f"the InferenceService {service_name(settings)}"
    if found and (fault := ownership_fault(settings, what, labels)):
        raise InputError(fault)
    return found


def version_in(service: Object | None) -> str:
    version = service["metadata"].get("annotations", {}).get(VERSION_NOTE, "") if service else ""
    return "" if version == _RETIRED else version


def _serve(settings: Settings, cluster: Cluster, found: Object | None, version: str) -> None:
    account = _account(settings, cluster, found)
    service = described.inference_service(settings, version, cluster.namespace, account)
    service["metadata"]["resourceVersion"] = (
        found["metadata"]["resourceVersion"] if found else _ABSENT
    )
    # In the same request, so that the retired model never starts again. An admin's stop stays.
    if found and not version_in(found):
        service["metadata"]["annotations"][STOP_NOTE] = "false"
    _apply(cluster, service)


def _apply(cluster: Cluster, service: Object, dry_run: bool = False) -> None:
    try:
        cluster.apply(PLURAL, service, dry_run)
    except ServiceError as error:
        if error.status == 404 and "namespaces" not in str(error):
            raise InputError(f"deploy.to: {NOT_INSTALLED}") from None
        raise


def _change(found: Object, notes: dict[str, str]) -> Object:
    read = found["metadata"]["resourceVersion"]
    return {"metadata": {"resourceVersion": read, "annotations": notes}}


def _account(settings: Settings, cluster: Cluster, found: Object | None) -> str:
    """The steps', so that the server can reach what they can."""
    if named := settings.kubeflow.service_account:
        return named
    pod = cluster.own_pod() if "KFP_POD_NAME" in os.environ else None
    spec = pod["spec"] if pod else found["spec"]["predictor"] if found else {}
    return spec.get("serviceAccountName") or described.usual_account(settings)
