"""The routes, and the limits that each request is held to."""

import asyncio
import contextlib
import os
import time
import traceback
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import prometheus_client
import pyarrow as pa
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

import tpuflow
from tpuflow.core.errors import InputError
from tpuflow.core.schema import ERROR
from tpuflow.inference.predictor import with_kept
from tpuflow.serving import instances, open_inference
from tpuflow.serving.batcher import Batcher
from tpuflow.serving.champion import Follower
from tpuflow.serving.metrics import Metrics
from tpuflow.serving.protocol import Call, Protocol, Received, json_reply
from tpuflow.serving.refusal import Refusal
from tpuflow.serving.version import Version

MAX_BODY_BYTES, BODY_SECONDS = 2**25, 60
MAX_REQUESTS, MAX_HELD_BYTES = 1024, 2**29  # of all that are being answered
READERS = 4  # threads. More would only contend for the GIL
VERSION_HEADER = "Model-Version"
Handler = Callable[[Request], Awaitable[Response]]


class Server:
    def __init__(self, name: str, follower: Follower, metrics: Metrics) -> None:
        self._name, self._follower, self._metrics = name, follower, metrics
        self._batcher, self._readers = Batcher(metrics), ThreadPoolExecutor(READERS, "reader")
        self._requests = self._held_bytes = 0

    def app(self) -> Starlette:
        name, v2 = self._name, ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        server = {"name": "tpuflow", "version": tpuflow.__version__}

        def ready(version: Version) -> dict[str, Any]:
            return {"name": name, "ready": True, "model_version": version.name}

        described: dict[str, Callable[[Version], Any]] = {
            os.environ.get("AIP_HEALTH_ROUTE", ""): ready,
            **dict.fromkeys(["/v1/models/{name}", "/v2/health/ready"], ready),
            **{f"{path}/ready": ready for path in v2},
            **dict.fromkeys(v2, lambda version: open_inference.metadata(name, version)),
        }
        fixed = {
            "/": {"status": "alive"},
            "/v1/models": {"models": [name]},
            "/v2": server | {"extensions": ["binary_tensor_data"]},
            "/v2/models": {"models": [name]},
            "/v2/health/live": {"live": True},
        }
        predicting: list[tuple[str, str, Protocol]] = [
            (os.environ.get("AIP_PREDICT_ROUTE", ""), "vertex", instances.vertex),
            ("/v1/models/{name}:predict", "v1", instances.kserve_v1),
            *((f"{path}/infer", "v2", open_inference.call) for path in v2),
        ]
        routes = [
            *(Route(p, self._predicts(*how), methods=["POST"]) for p, *how in predicting if p),  # type: ignore[arg-type]
            *(Route(path, self._describes(it)) for path, it in described.items() if path),
            *(Route(path, self._says(it)) for path, it in fixed.items()),
            Route("/metrics", self._prometheus),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: self._no_route})

    def _predicts(self, label: str, protocol: Protocol) -> Handler:
        async def handle(request: Request) -> Response:
            began, version = time.perf_counter(), None
            try:
                async with self._admitted(request) as (body, hold):
                    version = self._version(request)
                    received = Received(body, request.headers, self._name, version)
                    response = await self._answer(protocol, received, hold)
            except Exception as error:
                response = _refused(error)
            self._metrics.requests.labels(label, response.status_code).inc()
            self._metrics.seconds.labels(label).observe(time.perf_counter() - began)
            return self._named(response, version)

        return handle

    async def _answer(
        self, protocol: Protocol, received: Received, hold: Callable[[int], None]
    ) -> Response:
        version, in_thread = received.version, asyncio.get_running_loop().run_in_executor

        def read() -> tuple[Callable[[pa.Table], Response], pa.Table, pa.Table]:
            call: Call = protocol(received)
            rows, kept = version.read(call.instances)
            for column, count in version.unusual.counts(rows):
                self._metrics.unusual.labels(column).inc(count)
            return call.reply, rows, kept

        reply, rows, kept = await in_thread(self._readers, read)
        hold(rows.nbytes)
        results = with_kept(kept, await self._batcher.results(version, rows))
        self._metrics.rows.labels("predicted").inc(good := results[ERROR].null_count)
        self._metrics.rows.labels("error").inc(len(results) - good)
        # A small reply is written sooner than another thread would take it up.
        is_small = results.nbytes < 2**12
        return reply(results) if is_small else await in_thread(self._readers, reply, results)

    @contextlib.asynccontextmanager
    async def _admitted(
        self, request: Request
    ) -> AsyncIterator[tuple[bytes, Callable[[int], None]]]:
        """Yield the body, and what counts further bytes that the request holds."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            held, self._held_bytes = held + size, self._held_bytes + size
            if self._requests > MAX_REQUESTS or self._held_bytes > MAX_HELD_BYTES:
                raise Refusal(429, "The server is full. Try again later, or add replicas.")

        self._requests += 1
        try:
            yield await _body(request, hold), hold
        finally:
            self._requests, self._held_bytes = self._requests - 1, self._held_bytes - held

    def _version(self, request: Request) -> Version:
        if (name := request.path_params.get("name", self._name)) != self._name:
            raise Refusal(404, f"There is no model {name!r:.80}. This server has {self._name!r}.")
        version = self._follower.version()
        if (asked := request.path_params.get("version", version.name)) != version.name:
            raise Refusal(404, f"The version {asked!r:.80} is not served. {version.name!r} is.")
        return version

    def _describes(self, describe: Callable[[Version], Any]) -> Handler:
        async def handle(request: Request) -> Response:
            try:
                return self._named(json_reply(describe(it := self._version(request))), it)
            except InputError as error:
                return self._named(_refused(error))

        return handle

    def _says(self, document: Any) -> Handler:
        async def handle(_: Request) -> Response:
            return self._named(json_reply(document))

        return handle

    async def _prometheus(self, _: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _no_route(self, request: Request, error: Any) -> Response:
        routes = f"/v1/models/{self._name}:predict or /v2/models/{self._name}/infer"
        said = f"There is no {request.method} {request.url.path:.200}. POST to {routes}."
        return self._named(_refused(Refusal(error.status_code, said)))

    def _named(self, response: Response, version: Version | None = None) -> Response:
        name = version.name if version else self._follower.name
        response.headers[VERSION_HEADER] = urllib.parse.quote(name, safe="/:@")
        return response


async def _body(request: Request, hold: Callable[[int], None]) -> bytes:
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Refusal(415, "The body is compressed. Send it with no Content-Encoding.")
    pieces, size = list[bytes](), 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            if int(request.headers.get("content-length", 0)) <= MAX_BODY_BYTES:
                async for piece in request.stream():
                    if (size := size + len(piece)) > MAX_BODY_BYTES:
                        break
                    hold(len(piece))
                    pieces.append(piece)
                else:
                    return b"".join(pieces)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The whole body has not come within {BODY_SECONDS} s.") from None
    raise Refusal(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send fewer rows at once.")


def _refused(error: Exception) -> Response:
    if isinstance(error, RecursionError):
        error = InputError("The JSON is nested too deeply.")
    if isinstance(error, InputError):
        return json_reply({"error": str(error)}, getattr(error, "status", 400))
    traceback.print_exception(error)
    return json_reply({"error": "The model has failed. The server's log says why."}, 500)
