"""Whether a project has the quota for a job on Vertex AI, by the Cloud Quotas API."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from google.auth.credentials import AnonymousCredentials
from google.cloud import cloudquotas_v1

from tpuflow.backends.doctor.findings import Checks, Finding
from tpuflow.config.settings import Settings
from tpuflow.core.service_calls import TIMEOUT_SECONDS, Service
from tpuflow.launch.vertex.connection import API

ENDPOINT_VARIABLE = "CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDQUOTAS"  # as gcloud reads it
SERVICE = "aiplatform.googleapis.com"
UNLIMITED = -1
_QUOTAS = Service(
    "The Cloud Quotas API",
    API.reply_of,
    {403: "It needs cloudquotas.googleapis.com enabled, and roles/cloudquotas.viewer."},
)


def checks(settings: Settings, jobs: Sequence[Settings]) -> Checks:
    return {}


def job_checks(job: Settings) -> Checks:
    return {"quota": functools.partial(_quota, job)}


def _quota(job: Settings) -> Finding:
    vertex, slice_ = job.vertex, job.hardware
    if job.launch.reservation:
        return Finding("not checked", "The job takes its chips from a reservation.")
    if not (endpoint := os.environ.get(ENDPOINT_VARIABLE, "")) and vertex.endpoint:
        return Finding("not checked", f"vertex.endpoint is set, and {ENDPOINT_VARIABLE} is not.")
    metric = _metric(job)
    limits = [_limit(info, vertex.region) for info in _infos(vertex.project, endpoint, metric)]
    if not (known := [limit for limit in limits if limit is not None]):
        return Finding("not checked", f"The project lists no quota {metric} in {vertex.region}.")
    needed = slice_.chips * (slice_.chip.cores if slice_.chip.name in ("v2", "v3") else 1)
    limit = min((limit for limit in known if limit != UNLIMITED), default=None)
    has = "no limit" if limit is None else f"{limit:,}"
    detail = f"{slice_.name} needs {needed:,} of {metric}, and {vertex.region} has {has}."
    if limit is None or limit >= needed:
        return Finding("ok", f"{detail} Other jobs may be using some.")
    page = f"https://console.cloud.google.com/iam-admin/quotas?project={vertex.project}"
    return Finding("failed", detail, f"Choose a smaller accelerator, or ask for more at {page}")


def _metric(job: Settings) -> str:
    chip, may_end = job.hardware.chip, job.launch.capacity != "on-demand"
    kind = f"nvidia_{chip.name.replace('-', '_')}_gpus"
    if chip.platform == "tpu":
        kind = f"tpu_{chip.name.removeprefix('tpu')}"
    return f"{SERVICE}/custom_model_training_{'preemptible_' * may_end}{kind}"


def _infos(project: str, endpoint: str, metric: str) -> list[Any]:
    def listed() -> list[Any]:
        client = cloudquotas_v1.CloudQuotasClient(
            # Credentials never travel unencrypted.
            credentials=AnonymousCredentials() if endpoint.startswith("http:") else None,
            transport="rest",
            client_options={"api_endpoint": endpoint.rstrip("/") or None},
        )
        parent = f"projects/{project}/locations/global/services/{SERVICE}"
        request = {"parent": parent, "page_size": 1000}
        pages = client.list_quota_infos(request, retry=None, timeout=TIMEOUT_SECONDS)
        return [info for info in pages if info.metric == metric]

    return _QUOTAS.once(listed)


def _limit(info: Any, region: str) -> int | None:
    """The values come ordered from the most specific to the least."""
    for found in info.dimensions_infos:
        if region == found.dimensions.get("region") or region in found.applicable_locations:
            return int(found.details.value)
    return None
