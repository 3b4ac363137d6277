"""Where a secret may be sent without TLS."""

import ipaddress
import os
import socket
import urllib.parse


def may_carry_secrets(url: str) -> bool:
    """Over TLS, within this machine, or to one of a cluster's own services."""
    parts = urllib.parse.urlsplit(url)
    host = (parts.hostname or "").rstrip(".")
    return parts.scheme == "https" or is_loopback(host) or _is_service(host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_service(host: str) -> bool:
    if host.endswith((".svc", ".svc.cluster.local")):
        return True
    if "KUBERNETES_SERVICE_HOST" not in os.environ or host.count(".") > 1 or ":" in host:
        return False
    # In a pod, NAME and NAME.NAMESPACE are short forms. Only DNS can tell one from example.com.
    try:
        short = socket.gethostbyname(host)
        whole = f"{host}.svc" if "." in host else f"{host}.{_own_namespace()}.svc"
        return short == socket.gethostbyname(whole)
    except OSError:
        return False


def _own_namespace() -> str:
    with open("/var/run/secrets/kubernetes.io/serviceaccount/namespace") as file:
        return file.read().strip()
