"""Keeps an endpoint of Vertex AI at the champion, one step at a time, so that any may be the last.

A model is deployed with no traffic, then gets that of tpuflow's others, and then those go.
"""

import time
from collections.abc import Mapping
from typing import Any

from tpuflow.config.settings import Settings
from tpuflow.config.vertex import serving_machine
from tpuflow.core import progress
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.manifests import fingerprint
from tpuflow.core.service_calls import ServiceError
from tpuflow.launch.deployment import server
from tpuflow.launch.deployment.vertex_registry import registered, version_name
from tpuflow.launch.vertex.connection import API, Connection, message
from tpuflow.launch.vertex.manifests import encryption
from tpuflow.preflight.deployment import check_server
from tpuflow.runs.registry import Promotion, Registry, open_model

DEPLOY_SECONDS, POLL_SECONDS, OUTAGES = 2 * 3600, 10, 4
PREFIX = "tpuflow "  # of the display names of the models that tpuflow has deployed


def follow_champion(settings: Settings, refresh: bool) -> None:
    endpoints, deadline = Connection(settings.vertex, "Endpoint"), time.monotonic() + DEPLOY_SECONDS
    outages = 0
    while True:
        endpoint = existing(settings, endpoints)
        try:
            if not _step(settings, endpoints, endpoint, Registry.of(settings).champion(), refresh):
                return
        except ServiceError as error:
            # Another process is at the same work, or one that was killed has left it under way.
            is_busy = error.status == 409 or existing(settings, endpoints) != endpoint
            outages += not is_busy
            if time.monotonic() > deadline or outages > OUTAGES or not (is_busy or error.may_pass):
                raise
            progress.note(f"Waiting: {error}")
            time.sleep(POLL_SECONDS)


def check(settings: Settings) -> None:
    existing(settings, Connection(settings.vertex, "Endpoint"))


def existing(settings: Settings, endpoints: Connection) -> Any:
    name = f"{endpoints.parent}/endpoints/{server.service_name(settings)}"
    found = API.find(lambda: endpoints.send("get_endpoint", name=name))
    if found and (fault := server.ownership_fault(settings, f"the endpoint {name}", found.labels)):
        raise InputError(fault)
    return found


def version_in(endpoint: Any) -> str:
    """Of tpuflow's model that has traffic."""
    serving = (it for it in _ours(endpoint) if endpoint.traffic_split.get(it.id))
    return next((it.display_name.removeprefix(PREFIX) for it in serving), "")


def deployed_model(settings: Settings, version: str, before: Any = None) -> dict[str, Any]:
    """The DeployedModel, as the REST API spells it. It scales as the one `before` was set to."""
    uri = Registry.of(settings).uri(version)
    spec = open_model(uri).spec
    check_server(settings, spec.name, spec.task)
    scaling = {"minReplicaCount": 1}
    if before:
        held = before.dedicated_resources
        fields = type(held).to_dict(held, preserving_proto_field_name=False)
        kept = ("minReplicaCount", "maxReplicaCount", "autoscalingMetricSpecs")
        scaling |= {key: fields[key] for key in kept if fields.get(key)}
    machine = {"machineType": serving_machine(*server.resources(settings, uri))}
    body = {
        "displayName": PREFIX + version,
        "dedicatedResources": {"machineSpec": machine, **scaling},
    }
    account = settings.vertex.service_account
    return body | ({"serviceAccount": account} if account else {})


def _step(
    settings: Settings,
    endpoints: Connection,
    endpoint: Any,
    champion: Promotion | None,
    refresh: bool,
) -> bool:
    """Return whether there was anything to do."""
    ours, chosen = _ours(endpoint), None
    if champion:
        body = deployed_model(settings, champion.version, next(iter(ours), None))
        if not endpoint:
            _create(settings, endpoints)
            return True
        model = registered(settings, champion.version)
        machine = body["dedicatedResources"]["machineSpec"]["machineType"]
        wanted = body["displayName"], model.version_id, machine, settings.vertex.service_account
        compared = len(wanted) if refresh else 2
        chosen = next((it for it in ours if _traits(it)[:compared] == wanted[:compared]), None)
        if not chosen:
            # Vertex takes an id once, so a repeated request cannot deploy a second copy.
            number = int(fingerprint(champion.number, wanted), 16) % (9 * 10**8) + 10**8
            body |= {"id": str(number), "model": version_name(settings, model)}
            progress.note(f"Deploying {champion.version} to {endpoint.name}, which takes minutes")
            request = {"endpoint": endpoint.name, "deployed_model": message("DeployedModel", body)}
            _finish(endpoints, "deploy_model", **request)
            return True
    if not endpoint:
        return False
    split = {key: share for key, share in endpoint.traffic_split.items() if share}
    if (moved := _moved(split, {it.id for it in ours}, chosen and chosen.id)) != split:
        change = {"name": endpoint.name, "etag": endpoint.etag, "trafficSplit": moved}
        mask = {"paths": ["traffic_split"]}
        changed = message("Endpoint", change)
        API.once(lambda: endpoints.send("update_endpoint", endpoint=changed, update_mask=mask))
        state = f"serves {champion.version}" if champion else "has no model of tpuflow's"
        progress.note(f"{endpoint.name} {state}")
        return True
    if stale := next((it for it in ours if not chosen or it.id != chosen.id), None):
        _finish(endpoints, "undeploy_model", endpoint=endpoint.name, deployed_model_id=stale.id)
        return True
    if chosen and chosen.id not in split:
        progress.warn(f"Models that tpuflow did not deploy have all traffic of {endpoint.name}")
    return False


def _moved(split: Mapping[str, int], ours: set[str], chosen: str | None) -> dict[str, int]:
    """Others' models keep their shares, and divide tpuflow's only where it has no model left."""
    others = {key: share for key, share in split.items() if key not in ours}
    total = sum(others.values())
    if chosen:
        return others | ({chosen: 100 - total} if total < 100 else {})
    scaled = {key: 100 * share // total for key, share in others.items()}
    if scaled:
        scaled[min(scaled)] += 100 - sum(scaled.values())
    return scaled


def _ours(endpoint: Any) -> list[Any]:
    """The one with the most traffic first."""
    models = endpoint.deployed_models if endpoint else ()
    ours = (it for it in models if it.display_name.startswith(PREFIX))
    return sorted(ours, key=lambda it: (-endpoint.traffic_split.get(it.id, 0), it.id))


def _traits(deployed: Any) -> tuple[str, str, str, str]:
    machine = deployed.dedicated_resources.machine_spec.machine_type
    return deployed.display_name, deployed.model_version_id, machine, deployed.service_account


def _create(settings: Settings, endpoints: Connection) -> None:
    name, labels = server.service_name(settings), server.owner_labels(settings)
    body = {"displayName": name, "labels": settings.vertex.labels | labels}
    endpoint = message("Endpoint", body | encryption(settings.vertex))
    request = {"parent": endpoints.parent, "endpoint": endpoint, "endpoint_id": name}
    _finish(endpoints, "create_endpoint", **request)


def _finish(endpoints: Connection, method: str, **request: Any) -> None:
    operation = API.once(lambda: endpoints.send(method, **request))
    try:
        error = API.call(lambda: operation.exception(DEPLOY_SECONDS))
    except TimeoutError:
        raise TpuflowError(f"Vertex AI has not ended {operation.operation.name} in time.") from None
    if error:  # as when the container does not start, which another try would not mend
        raise TpuflowError(f"Vertex AI could not {method.replace('_', ' ')}: {error.message}")
