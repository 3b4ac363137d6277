"""Makes the champion the default version of a model in the Vertex AI Model Registry."""

import functools
from typing import Any

from tpuflow.config.settings import Settings
from tpuflow.core import progress
from tpuflow.core.manifests import fingerprint
from tpuflow.launch.vertex.connection import API, Connection, message
from tpuflow.runs.registry import Registry

UPLOAD_SECONDS = 3600


def register_champion(settings: Settings) -> None:
    """Safe to repeat: a version is known again by its alias."""
    registry, vertex = Registry.of(settings), settings.vertex
    models = Connection(vertex, "Model")
    name, registered = f"{models.parent}/models/{vertex.model_id}", None
    while (champion := registry.champion()) and champion != registered:
        uri, alias = registry.uri(champion.version), f"tpuflow-{fingerprint(champion.version)[:16]}"
        if not (known := _version(models, name, alias)):
            described = {
                "displayName": settings.name,
                "versionDescription": uri,
                "labels": vertex.labels,
            }
            body: dict[str, Any] = {**described, "versionAliases": [alias, "default"]}
            if vertex.serving_image:  # without which Vertex takes no files
                body |= {"artifactUri": uri, "containerSpec": {"imageUri": vertex.serving_image}}
            if vertex.encryption_key:
                body["encryptionSpec"] = {"kmsKeyName": vertex.encryption_key}
            place = (
                {"parent_model": name}
                if _version(models, name, "default")
                else {"model_id": vertex.model_id}
            )
            send = functools.partial(_upload, models, message("Model", body), place)
            API.create(send, functools.partial(_version, models, name, alias))
            progress.note(f"Registered {champion.version} as the default version of {name}")
        elif "default" not in known.version_aliases:
            version = f"{name}@{known.version_id}"
            models.call("merge_version_aliases", name=version, version_aliases=["default"])
        registered = champion


def _upload(models: Connection, model: Any, place: dict[str, str]) -> Any:
    operation = models.send("upload_model", parent=models.parent, model=model, **place)
    return operation.result(UPLOAD_SECONDS)


def _version(models: Connection, name: str, alias: str) -> Any:
    return API.find(lambda: models.send("get_model", name=f"{name}@{alias}"))
