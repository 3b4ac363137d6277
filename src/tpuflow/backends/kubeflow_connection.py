"""The way into a Kubeflow Pipelines API server, through the `kfp` client and its logins."""

import contextlib
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import kfp
import kfp_server_api
from kfp.client import KF_PIPELINES_SA_TOKEN_ENV, KF_PIPELINES_SA_TOKEN_PATH
from kfp.client.set_volume_credentials import ServiceAccountTokenVolumeCredentials

from tpuflow.config.platform_settings import KubeflowSettings
from tpuflow.core import service_calls
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.plain_http import may_carry_secrets
from tpuflow.core.service_calls import Service

TOKEN_VARIABLE, COOKIE_VARIABLE = "TPUFLOW_KUBEFLOW_TOKEN", "TPUFLOW_KUBEFLOW_COOKIE"
PAGE_SIZE = 100
TAIL_SECONDS = 15

_SIGN_IN = (
    f"Put a fresh bearer token in {TOKEN_VARIABLE} or a session cookie in {COOKIE_VARIABLE}, or "
    "set kubeflow.iap_client_id."
)
_HOST = "Check kubeflow.host, which usually ends in /pipeline."
_FIXES = {
    401: _SIGN_IN,
    403: f"Check kubeflow.namespace, and that your account may use it. {_SIGN_IN}",
    404: _HOST,
    429: "Try later.",
    503: "Try later.",
    service_calls.UNREACHABLE: _HOST,
    service_calls.BAD_CERTIFICATE: "Name the file of its authority in kubeflow.ca_cert.",
}


class _Client(kfp.Client):
    def get_kfp_healthz(self, sleep_duration: int = 5) -> Any:
        """Skip the call that `kfp.Client` makes as it starts, which has no time limit."""
        return kfp_server_api.V2beta1GetHealthzResponse(multi_user=False)


def _reply_of(error: Exception) -> tuple[int, str] | None:
    if not isinstance(error, kfp_server_api.ApiException):
        return None
    try:
        reply = json.loads(error.body)
        return error.status, reply.get("message") or reply["error_message"]
    except (TypeError, ValueError, KeyError, AttributeError):
        return error.status, str(error.reason)


class Connection:
    """Calls the generated API, whose requests can have a time limit, and gives plain dicts."""

    def __init__(self, kubeflow: KubeflowSettings) -> None:
        self._kubeflow, self._client = kubeflow, _connect(kubeflow)
        self.host = self._client._existing_config.host.rstrip("/")
        self.service = Service(f"Kubeflow at {self.host}", _reply_of, _FIXES)

    def send(self, api: str, method: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        given = {name: value for name, value in options.items() if value} | service_calls.UNPARSED

        def request() -> Any:
            return getattr(getattr(self._client, f"_{api}_api"), method)(*arguments, **given)

        return self._parsed(self._signed_in(request))

    def get(self, path: str) -> dict[str, Any]:
        """Read from a path that the generated API lacks."""
        return self.service.once(lambda: self._parsed(self._open(path)))

    def tail(self, path: str, size: int) -> str:
        """Return the end of a text, which the server can only send whole."""

        def read() -> str:
            reply, end, deadline = self._open(path), b"", time.monotonic() + TAIL_SECONDS
            for chunk in reply.stream(size):
                end = (end + chunk)[-size:]
                if time.monotonic() > deadline:
                    reply.close()
                    raise TpuflowError(f"{path} is too long to read.")
            return end.decode(errors="replace")

        return self.service.once(read)

    def _open(self, path: str) -> Any:
        def request() -> Any:
            call = self._client._run_api.api_client.call_api
            return call(f"/{path}", "GET", auth_settings=["Bearer"], **service_calls.UNPARSED)

        return self._signed_in(request)

    def _signed_in(self, request: Callable[[], Any]) -> Any:
        try:
            return request()
        except kfp_server_api.ApiException as error:
            if error.status != 401 or not self._kubeflow.iap_client_id:
                raise
        self._client = _connect(self._kubeflow)  # IAP's tokens last an hour
        return request()

    def _parsed(self, reply: Any) -> dict[str, Any]:
        content = reply.data
        try:
            return json.loads(content)
        except ValueError:  # a gateway sends its login page, with status 200
            raise InputError(
                f"Kubeflow at {self.host} sent a web page in place of data. {_SIGN_IN} {_HOST}"
            ) from None

    def call(self, api: str, method: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        return self.service.call(lambda: self.send(api, method, *arguments, **options))

    def list(
        self, api: str, method: str, *arguments: Any, named: str = "", **options: Any
    ) -> Iterator[dict[str, Any]]:
        if named:
            predicate = {"key": "display_name", "operation": "EQUALS", "stringValue": named}
            options["filter"] = json.dumps({"predicates": [predicate]})
        token = ""
        while True:
            page = self.call(
                api, method, *arguments, page_size=PAGE_SIZE, page_token=token, **options
            )
            yield from next((value for value in page.values() if isinstance(value, list)), ())
            if not (token := page.get("next_page_token", "")):
                return


def _connect(kubeflow: KubeflowSettings) -> kfp.Client:
    host = kubeflow.host or os.environ.get("KF_PIPELINES_ENDPOINT", "")
    if not host and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise InputError("kubeflow.host: is needed, as in https://kubeflow.example.com/pipeline.")
    if kubeflow.ca_cert and not os.path.isfile(kubeflow.ca_cert):
        raise InputError(f"kubeflow.ca_cert: there is no file {kubeflow.ca_cert}.")
    token, cookie = _secret(TOKEN_VARIABLE).removeprefix("Bearer "), _secret(COOKIE_VARIABLE)
    token_file = os.environ.get(KF_PIPELINES_SA_TOKEN_ENV) or KF_PIPELINES_SA_TOKEN_PATH
    in_cluster = not cookie and os.path.isfile(token_file)
    signs_in = token or cookie or in_cluster or kubeflow.iap_client_id
    if signs_in and host.startswith("http://") and not may_carry_secrets(host):
        raise InputError(
            f"kubeflow.host: {host} is plain HTTP, so your token or cookie would travel in clear. "
            "Use https://, or localhost through `kubectl port-forward`."
        )
    # Else the client takes a host such as httpd.example.com for one with a scheme.
    host = f"https://{host}" if host and "://" not in host else host
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        try:
            return _Client(
                host=host or None,
                existing_token=token or None,
                cookies=cookie or None,
                client_id=kubeflow.iap_client_id or None,
                credentials=ServiceAccountTokenVolumeCredentials() if in_cluster else None,
                ssl_ca_cert=kubeflow.ca_cert or None,
            )
        except Exception as error:
            if not kubeflow.iap_client_id:
                raise
            raise InputError(
                f"kubeflow.iap_client_id: cannot get a token: {error}. Point "
                "GOOGLE_APPLICATION_CREDENTIALS at a service account that IAP lets in."
            ) from None


def _secret(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    # Else the HTTP library would refuse it, with the secret in its message.
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{variable}: must be one line of plain characters. Copy it again.")
    return value
