"""Clients of the Vertex AI SDK. These are its lower layer, which creates no buckets on the side."""

import json
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from google.api_core.exceptions import GoogleAPICallError
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.cloud import aiplatform_v1

from tpuflow.config.platform_settings import VertexSettings
from tpuflow.core import service_calls
from tpuflow.core.errors import InputError
from tpuflow.core.service_calls import Service

PAGE_SIZE = 100


def _reply_of(error: Exception) -> tuple[int, str] | None:
    if isinstance(error, GoogleAuthError):
        return 401, str(error)
    if isinstance(error, GoogleAPICallError) and error.code:
        return int(error.code), str(error.message).split(": ", 1)[-1]
    return None


API = Service(
    "Vertex AI",
    _reply_of,
    {
        401: "Sign in with `gcloud auth application-default login`.",
        403: "The account needs roles/aiplatform.user, and roles/iam.serviceAccountUser on "
        "vertex.service_account, in a project with the Vertex AI API enabled.",
        429: "Try later, or ask for more quota.",
        503: "Try later.",
        service_calls.UNREACHABLE: "Check vertex.region and the network.",
    },
)


class Connection:
    def __init__(self, vertex: VertexSettings, service: str) -> None:
        self.parent = parent_of(vertex)
        endpoint = vertex.endpoint or f"{vertex.region}-aiplatform.googleapis.com"
        # Credentials never travel unencrypted.
        is_plain = urllib.parse.urlsplit(endpoint).scheme == "http"
        try:
            self._client = getattr(aiplatform_v1, f"{service}ServiceClient")(
                credentials=AnonymousCredentials() if is_plain else None,
                transport="rest",
                client_options={"api_endpoint": endpoint},
            )
        except GoogleAuthError:
            raise InputError(f"There are no Google credentials. {API.fixes[401]}") from None

    def send(self, method: str, **request: Any) -> Any:
        call = getattr(self._client, method)
        return call(request=request, retry=None, timeout=service_calls.TIMEOUT_SECONDS)

    def call(self, method: str, **request: Any) -> Any:
        return API.call(lambda: self.send(method, **request))

    def list(self, things: str, **query: str) -> Iterator[Any]:
        """Page by hand, so that each page is retried."""
        token = ""
        while True:
            page = self.call(
                f"list_{things}", parent=self.parent, page_size=PAGE_SIZE, page_token=token, **query
            )
            yield from getattr(page, things)
            if not (token := page.next_page_token):
                return


def parent_of(vertex: VertexSettings) -> str:
    return f"projects/{vertex.project}/locations/{vertex.region}"


def message(kind: str, body: Mapping[str, Any]) -> Any:
    return getattr(aiplatform_v1, kind).from_json(json.dumps(body))


def label_filter(labels: Mapping[str, str]) -> str:
    return " AND ".join(f'labels.{key}="{value}"' for key, value in labels.items())
