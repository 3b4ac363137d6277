"""Runs the server until it is told to stop."""

import contextlib
import signal
import socket
import sys

import uvicorn

from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.core.periodic import Periodic
from tpuflow.serving.app import Server
from tpuflow.serving.champion import POLL_SECONDS, Follower
from tpuflow.serving.metrics import Metrics
from tpuflow.serving.resident import Place

# Longer than any load balancer keeps a connection, or its next request could meet the closing.
KEEP_ALIVE_SECONDS, DRAIN_SECONDS = 620, 25


def serve(place: Place, name: str, host: str, port: int) -> None:
    # uvicorn raises the signal again once it has drained, which would skip all cleaning up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with _bound(host, port) as listener:
        follower = Follower(place, metrics := Metrics())
        config = uvicorn.Config(
            Server(name, follower, metrics).app(),
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        listener.listen(config.backlog)
        shown = f"[{host}]" if ":" in host else host
        progress.note(f"Listening on http://{shown}:{listener.getsockname()[1]}/v1/models/{name}")
        following = Periodic(POLL_SECONDS, follower.follow) if follower.models else None
        with following or contextlib.nullcontext():
            uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """It is bound before the model loads, to fail early, and listens only once that is ready."""
    # asyncio turns Nagle's algorithm off only where the protocol is named.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
        ) from None
    return listener
