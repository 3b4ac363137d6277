"""Makes the champion the default version of a model in the Vertex AI Model Registry."""

import functools
from typing import Any

from tpuflow.config.settings import Settings
from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.labels import NAME_LABEL
from tpuflow.core.manifests import fingerprint
from tpuflow.launch.deployment import server
from tpuflow.launch.vertex.connection import API, Connection, message, parent_of
from tpuflow.launch.vertex.manifests import encryption
from tpuflow.preflight.deployment import is_in_google_registry, serving_fault
from tpuflow.runs.registry import Registry, open_model

UPLOAD_SECONDS = 3600
_KEY = "vertex.model_id"


def register_champion(settings: Settings, refresh: bool = False) -> None:
    check(settings)
    registry, done = Registry.of(settings), None
    while (champion := registry.champion()) and champion != done:
        found = registered(settings, champion.version, refresh)
        _name_also(settings, found, "default")
        done = champion


def check(settings: Settings) -> None:
    """A model with no owner's label is one that the settings name on purpose, and is taken on."""
    found = _version(Connection(settings.vertex, "Model"), name := _model_name(settings), "default")
    is_owned = found and NAME_LABEL in found.labels
    what = f"the model {name}"
    if is_owned and (fault := server.ownership_fault(settings, what, found.labels, _KEY)):
        raise InputError(fault)


def registered(settings: Settings, version: str, refresh: bool = False) -> Any:
    """Return Vertex's version for one of ours. Safe to repeat: it is known again by its alias.

    Vertex never changes a version's container, so another container takes a new version.
    """
    models, name = Connection(settings.vertex, "Model"), _model_name(settings)
    known = _version(models, name, alias := _alias(version))
    image = known.container_spec.image_uri if known else ""
    # A local run registers a tag, which gives way to the digest that a platform's run has.
    if image and ("@" in image or "@" not in settings.image) and not refresh:
        return known
    body = vertex_model(settings, version)
    if known and "containerSpec" not in body:
        return known
    exact = _alias(version, body.get("containerSpec"))
    if not (found := _version(models, name, exact)):
        is_first = not _version(models, name, "default")
        place = {"model_id": settings.vertex.model_id} if is_first else {"parent_model": name}
        model = message("Model", body | {"versionAliases": [exact]})
        send = functools.partial(_upload, models, model, place)
        API.create(send, functools.partial(_version, models, name, exact))
        progress.note(f"Registered {version} as a version of {name}")
        if "containerSpec" not in body:
            progress.note(f"Vertex cannot deploy it, because {_unservable(settings, version)}")
        found = models.call("get_model", name=f"{name}@{exact}")
    _name_also(settings, found, alias)
    return found


def vertex_model(settings: Settings, version: str) -> dict[str, Any]:
    """The Model, as the REST API spells it. Vertex takes files only with a container."""
    uri, vertex = Registry.of(settings).uri(version), settings.vertex
    labels = vertex.labels | server.owner_labels(settings)
    body = {"displayName": settings.name, "versionDescription": uri, "labels": labels}
    if vertex.serving_image:
        body |= {"artifactUri": uri, "containerSpec": {"imageUri": vertex.serving_image}}
    elif not _unservable(settings, version):
        container = {
            "imageUri": server.image_for(settings, version),
            "command": server.serve_command(settings),  # which reads Vertex's copy of the folder
            "ports": [{"containerPort": server.PORT}],
            "healthRoute": server.READY_ROUTE,
            "predictRoute": "/predict",
        }
        body |= {"artifactUri": uri, "containerSpec": container}
    return body | encryption(vertex)


def version_name(settings: Settings, model: Any) -> str:
    return f"{_model_name(settings)}@{model.version_id}"


def _unservable(settings: Settings, version: str) -> str:
    if storage.scheme(settings.storage) != "gs":
        return "the storage is not on gs://"
    if not is_in_google_registry(settings.image):
        return "`image` names none in Artifact Registry"
    spec = open_model(Registry.of(settings).uri(version)).spec
    return serving_fault(settings, spec.name, spec.task)


def _model_name(settings: Settings) -> str:
    return f"{parent_of(settings.vertex)}/models/{settings.vertex.model_id}"


def _alias(*subject: Any) -> str:
    return f"tpuflow-{fingerprint(*subject)[:16]}"


def _name_also(settings: Settings, model: Any, alias: str) -> None:
    if alias not in model.version_aliases:
        models, name = Connection(settings.vertex, "Model"), version_name(settings, model)
        models.call("merge_version_aliases", name=name, version_aliases=[alias])


def _upload(models: Connection, model: Any, place: dict[str, str]) -> Any:
    operation = models.send("upload_model", parent=models.parent, model=model, **place)
    return operation.result(UPLOAD_SECONDS)


def _version(models: Connection, name: str, alias: str) -> Any:
    return API.find(lambda: models.send("get_model", name=f"{name}@{alias}"))
