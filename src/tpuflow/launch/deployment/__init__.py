"""Keeps an InferenceService, or Vertex's Model Registry and an endpoint, at the last promotion.

Each reads what is deployed, and only then the last promotion, and changes the first on condition
that it is still as read. So of two that race, the later promotion stands.
"""

from typing import Any

from tpuflow.config.settings import Settings


def follow_champion(settings: Settings, deploys: bool, refresh: bool = False) -> None:
    """Safe to repeat. A deployment that has the champion stays as it is, unless it is to `refresh`
    with today's settings and image."""
    to = settings.deploy.to if deploys else ""
    if to == "kserve":
        from tpuflow.launch.deployment import kserve

        kserve.follow_champion(settings, refresh)
    if settings.vertex.model_id:
        from tpuflow.launch.deployment.vertex_registry import register_champion

        register_champion(settings, refresh)
    if to == "vertex":
        from tpuflow.launch.deployment import vertex_endpoint

        vertex_endpoint.follow_champion(settings, refresh)


def describe(settings: Settings, version: str) -> dict[str, Any]:
    if settings.deploy.to == "kserve":
        from tpuflow.launch.deployment.inference_service import inference_service, usual_account

        namespace = settings.kubeflow.namespace or "kubeflow"
        return inference_service(settings, version, namespace, usual_account(settings))
    from tpuflow.launch.deployment.vertex_endpoint import deployed_model
    from tpuflow.launch.deployment.vertex_registry import vertex_model

    deployed = {"deployedModel": deployed_model(settings, version)} if settings.deploy.to else {}
    return {"model": vertex_model(settings, version), **deployed}


def check_platform(settings: Settings) -> None:
    """Refuse, before training, what would fail after it. This changes nothing."""
    if settings.deploy.to == "kserve":
        from tpuflow.launch.deployment import kserve

        kserve.check(settings)
    elif settings.deploy.to == "vertex":
        from tpuflow.launch.deployment import vertex_endpoint, vertex_registry

        vertex_endpoint.check(settings)
        vertex_registry.check(settings)
