"""Asks a container registry which digest a tag stands for, with the login of Docker or Podman."""

import base64
import hashlib
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import requests

from tpuflow.core.errors import InputError, TpuflowError, causes
from tpuflow.core.plain_http import is_loopback, may_carry_secrets

TIMEOUT_SECONDS = 5
_REFERENCE = re.compile(
    r"(?P<name>(?:(?P<host>localhost(?::\d+)?|[\w-]+(?:\.[\w-]+)+(?::\d+)?|[\w-]+:\d+)/)?"
    r"(?P<repository>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*))"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha(?:256|512):[0-9a-f]{64,128}))?",
    re.ASCII,
)
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_ABSENT = {"MANIFEST_UNKNOWN", "NAME_UNKNOWN", "NOT_FOUND"}
_HUB, _HUB_API, _HUB_LOGIN = "docker.io", "registry-1.docker.io", "https://index.docker.io/v1/"


class NoAnswer(TpuflowError):
    """The registry has not said whether it holds the image."""


class Image(NamedTuple):
    name: str
    host: str
    repository: str
    version: str  # a digest or a tag

    @classmethod
    def named(cls, key: str, reference: str) -> "Image":
        if not (found := _REFERENCE.fullmatch(reference)):
            raise InputError(
                f"{key}: {reference!r:.200} is no image's name. Write it in lower case, as in "
                "registry.example.com/tpuflow:1."
            )
        version = found["digest"] or found["tag"] or "latest"
        return cls(found["name"], found["host"] or _HUB, found["repository"], version)


def digest_of(image: Image) -> str | None:
    """Return None only if the registry says that it has no such image."""
    # Podman calls its local images localhost/NAME, and a bare name on Docker Hub is Docker's own.
    is_official = "/" not in image.repository.removeprefix("library/")
    if image.host == "localhost" or (image.host == _HUB and is_official):
        raise NoAnswer("It names no registry.")
    try:
        reply = _manifest(image)
        if reply.status_code == 404 and _ABSENT & {e["code"] for e in reply.json()["errors"]}:
            return None
        if reply.ok and reply.json()["schemaVersion"] == 2:
            digest = f"sha256:{hashlib.sha256(reply.content).hexdigest()}"
            return image.version if ":" in image.version else digest
    except (requests.JSONDecodeError, KeyError, TypeError):
        raise NoAnswer(f"{image.host} does not answer as a registry does.") from None
    except requests.RequestException as error:
        root = list(causes(error))[-1]
        why = getattr(root, "strerror", None) or type(root).__name__
        raise NoAnswer(f"{image.host} cannot be reached: {why}.") from None
    hint = " Sign in with `docker login`." if reply.status_code in (401, 403) else ""
    raise NoAnswer(f"{image.host} answered {reply.status_code}.{hint}")


def _manifest(image: Image) -> requests.Response:
    host = _HUB_API if image.host == _HUB else image.host
    url = f"https://{host}/v2/{image.repository}/manifests/{image.version}"
    accepted = {"Accept": ", ".join(_MANIFESTS)}
    try:
        reply = _get(url, headers=accepted)
    except requests.exceptions.SSLError:
        if not is_loopback(host.partition(":")[0]):  # where Docker takes plain HTTP too
            raise
        reply = _get(url := url.replace("https", "http", 1), headers=accepted)
    if reply.status_code != 401:
        return reply
    kind, _, fields = reply.headers.get("WWW-Authenticate", "").partition(" ")
    if kind.lower() != "bearer":
        return _get(url, headers=accepted, auth=_login(image.host))
    challenge = dict(re.findall(r'(\w+)="([^"]*)"', fields))
    query = {"service": challenge.get("service"), "scope": f"repository:{image.repository}:pull"}
    login = _login(image.host) if may_carry_secrets(challenge["realm"]) else None
    if not (granted := _get(challenge["realm"], params=query, auth=login)).ok:
        return reply
    token = granted.json().get("token") or granted.json()["access_token"]
    return _get(url, headers=accepted | {"Authorization": f"Bearer {token}"})


def _get(url: str, **options: Any) -> requests.Response:
    return requests.get(url, timeout=TIMEOUT_SECONDS, **options)


def _login(host: str) -> tuple[str, str] | None:
    """The user and password that `docker login`, `podman login` or `gcloud` have left."""
    variables, server = os.environ, _HUB_LOGIN if host == _HUB else host
    runtime = variables.get("XDG_RUNTIME_DIR")
    files = (
        variables.get("REGISTRY_AUTH_FILE", ""),
        f"{variables.get('DOCKER_CONFIG', '~/.docker')}/config.json",
        f"{runtime}/containers/auth.json"
        if runtime
        else f"/run/containers/{os.getuid()}/auth.json",
        "~/.config/containers/auth.json",
    )
    for file in filter(None, files):
        try:
            config = json.loads(Path(file).expanduser().read_text())
            if helper := config.get("credHelpers", {}).get(host) or config.get("credsStore"):
                command = [f"docker-credential-{helper}", "get"]
                done = subprocess.run(
                    command, input=server.encode(), capture_output=True, timeout=8
                )
                found = json.loads(done.stdout)
                return found["Username"], found["Secret"]
            stored = config["auths"].get(server) or config["auths"][host]
            user, _, password = base64.b64decode(stored["auth"]).decode().partition(":")
            return user, password
        except (OSError, ValueError, KeyError, subprocess.TimeoutExpired):
            continue  # it holds no login for this host
    return None
