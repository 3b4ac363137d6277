"""Posts a message to a webhook. Its URL is a secret, so no error or log line holds it."""

import base64
import html
import os
import re
from collections.abc import Mapping
from typing import Any

import requests

from tpuflow.config.operations import SECRET_VERSION
from tpuflow.core.errors import InputError
from tpuflow.core.plain_http import may_carry_secrets
from tpuflow.core.service_calls import NO_REPLY, UNREACHABLE, Service, ServiceError

SECRET_MANAGER = "https://secretmanager.googleapis.com"
TIMEOUT_SECONDS = 20
_CHECK = "Check the URL that notify.webhook names."
_WEBHOOK = Service("The webhook", lambda _: None, {})
_SECRETS = Service(
    "Secret Manager",
    lambda error: (
        None if (reply := getattr(error, "response", None)) is None else (reply.status_code, "")
    ),
    {
        403: "Give the run's account roles/secretmanager.secretAccessor.",
        404: "Check notify.webhook.",
    },
)


def send(name: str, text: str, fields: Mapping[str, Any]) -> None:
    """Slack and its like show `text`, in which a column's name must not become a mention."""
    url, body = _url(name), {"text": html.escape(text, quote=False), **fields}

    def post() -> None:
        try:
            reply = requests.post(url, json=body, timeout=TIMEOUT_SECONDS, allow_redirects=False)
        except requests.RequestException as error:
            status = NO_REPLY if isinstance(error, requests.ReadTimeout) else UNREACHABLE
            said = f"The webhook cannot be reached ({type(error).__name__}). {_CHECK}"
            raise ServiceError(said, status) from None
        if reply.status_code >= 300:
            raise ServiceError(
                f"The webhook answered {reply.status_code}. {_CHECK}", reply.status_code
            )

    _WEBHOOK.call(post)


def _url(name: str) -> str:
    is_managed = re.fullmatch(SECRET_VERSION, name)
    url = (_managed_secret(name) if is_managed else os.environ.get(name, "")).strip()
    try:
        if url.startswith(("https://", "http://")) and may_carry_secrets(url):
            return url
    except ValueError:
        pass
    raise InputError(
        f"notify.webhook: {name} holds no URL that is safe to use. Give it one that starts with "
        "https://, or with http:// for this machine or a service of the cluster."
    )


def _managed_secret(name: str) -> str:
    import google.auth
    from google.auth.exceptions import GoogleAuthError
    from google.auth.transport.requests import AuthorizedSession

    version = name if "/versions/" in name else f"{name}/versions/latest"

    def access() -> str:
        credentials, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
        reply = AuthorizedSession(credentials).get(
            f"{SECRET_MANAGER}/v1/{version}:access", timeout=TIMEOUT_SECONDS
        )
        reply.raise_for_status()
        return base64.b64decode(reply.json()["payload"]["data"]).decode(errors="replace")

    try:
        return _SECRETS.call(access)
    except GoogleAuthError as error:
        raise InputError(f"notify.webhook: cannot read {name}: {error}") from None
