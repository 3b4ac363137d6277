"""Mirrors a run in MLflow, through its REST API. A server that is down fails no run."""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import fingerprint
from tpuflow.core.plain_http import may_carry_secrets
from tpuflow.core.service_calls import TIMEOUT_SECONDS, Service, ServiceError
from tpuflow.runs.artifacts import Run
from tpuflow.runs.metrics_log import read_metrics
from tpuflow.runs.recipe import FIXED_SECTIONS, flat
from tpuflow.runs.sweep_space import sweep_of

TOKEN, USER, PASSWORD = (f"MLFLOW_TRACKING_{name}" for name in ("TOKEN", "USERNAME", "PASSWORD"))
_SIGN_IN = f"Set {TOKEN}, or {USER} and {PASSWORD}."
_BATCH = {"metrics": 1000, "params": 100, "tags": 100}  # the server's limits
MAX_TEXT = 5000
Object = dict[str, Any]


def begin(run: Run) -> None:
    with _tracked(run) as server:
        if server:
            server.set_state("RUNNING")


def log_results(run: Run, metrics: Mapping[str, Mapping[str, float]]) -> None:
    """`metrics` are by what they were measured on, such as `test`."""
    with _tracked(run) as server:
        if server:
            server.log_results(metrics)


def finish(run: Run, summary: Mapping[str, Any]) -> None:
    with _tracked(run) as server:
        if not server:
            return
        groups = {"test": "metrics", "validation": "validation", "baseline": "baseline"}
        groups |= {"drift": "drift", "rows": "rows"}
        server.log_results({name: summary.get(key, {}) for name, key in groups.items()})
        shown = ("model", "predictions", "promoted", "candidate", "reason", "report", "output")
        server.tag({key: summary[key] for key in shown if summary.get(key, "") != ""})
        server.set_state("FINISHED")
        if report := summary.get("report"):
            server.attach("report.html", storage.read(report))


def fail(run: Run, message: str, is_cancelled: bool = False) -> None:
    with _tracked(run) as server:
        if server:
            server.log_results({})
            server.tag({"error": message})
            server.set_state("KILLED" if is_cancelled else "FAILED")


@contextlib.contextmanager
def _tracked(run: Run) -> Iterator["_Tracked | None"]:
    try:
        yield _Tracked(run) if run.settings.mlflow.uri and not run.is_rehearsal else None
    except ServiceError as error:
        progress.warn(f"The run is not wholly tracked. {error}")


class _Tracked:
    """The MLflow run that stands for one of ours. It is found again by a tag."""

    def __init__(self, run: Run) -> None:
        import requests  # which only a tracked run needs

        uri = run.settings.mlflow.uri.rstrip("/")
        self._run, self._uri = run, uri if "://" in uri else f"https://{uri}"
        self._session, self._found = requests.Session(), Object()
        self._service = Service(f"MLflow at {self._uri}", _reply_of, {401: _SIGN_IN, 403: _SIGN_IN})
        token, user = os.environ.get(TOKEN, "").strip(), os.environ.get(USER)
        if (token or user) and not may_carry_secrets(self._uri):
            raise InputError(
                "mlflow.uri: is plain HTTP, so your login would travel in clear. Use https://."
            )
        if not (token.isascii() and token.isprintable()):
            raise InputError(f"{TOKEN}: must be one line of plain characters. Copy it again.")
        if user:
            self._session.auth = user, os.environ.get(PASSWORD, "")
        elif token:
            self._session.headers["Authorization"] = f"Bearer {token}"

    def set_state(self, state: str) -> None:
        ending = {} if state == "RUNNING" else {"end_time": _milliseconds()}
        self._post("runs/update", run_id=self._info["run_id"], status=state, **ending)

    def tag(self, tags: Mapping[str, object]) -> None:
        self._log("tags", _pairs({f"tpuflow.{key}": value for key, value in tags.items()}))

    def log_results(self, groups: Mapping[str, Mapping[str, float]]) -> None:
        start, settings = int(self._info["start_time"]), self._run.settings
        logged = self._found.get("data", {})
        known = {it["key"]: it.get("value", "") for it in logged.get("params", ())}
        chosen = settings.model_dump(mode="json", include={*FIXED_SECTIONS, "accelerator"})
        params = _pairs({key: it for key, it in flat(chosen) if it not in (None, "", [])})
        self._log("params", [it for it in params if it["key"] not in known])
        # MLflow lets no parameter change, as train.steps may when a run goes on.
        self.tag(
            {
                it["key"]: it["value"]
                for it in params
                if known.get(it["key"], it["value"]) != it["value"]
            }
        )
        steps = [it.get("step", 0) for it in logged.get("metrics", ()) if it["key"] == "loss"]
        lines = read_metrics(self._run)
        points = [
            (key, value, line["step"])
            for line in lines
            for key, value in line.items()
            if key != "step" and line["step"] > int(max(steps, default=-1))
        ]
        last = lines[-1]["step"] if lines else 0
        points += [
            (f"{g}/{key}", it, last) for g, found in groups.items() for key, it in found.items()
        ]
        metrics = [
            {"key": _name(key), "value": value, "step": step, "timestamp": start + step}
            for key, value, step in points
            if math.isfinite(value)
        ]
        self._log("metrics", metrics)

    def attach(self, name: str, content: bytes) -> None:
        """Only a server that serves its artifacts takes one without a bucket's credentials."""
        scheme, _, path = self._info.get("artifact_uri", "").partition(":")
        if scheme == "mlflow-artifacts" and not path.startswith("//"):
            self._send("PUT", f"mlflow-artifacts/artifacts{path}/{name}", data=content)

    @property
    def _info(self) -> Object:
        self._found = self._found or self._find_or_create()
        return self._found["info"]

    def _find_or_create(self) -> Object:
        run, experiment = self._run, self._experiment()

        def key_of(run_id: str) -> str:
            return fingerprint(run.settings.storage, run.settings.name, run_id)

        def look(run_id: str = run.run_id) -> Object | None:
            query = f"tags.`tpuflow.key` = '{key_of(run_id)}'"
            found = self._post("runs/search", experiment_ids=[experiment], filter=query)
            return next(iter(found.get("runs", ())), None)

        if found := look():
            return found
        tags = {"tpuflow.key": key_of(run.run_id), "tpuflow.pipeline": run.pipeline}
        tags |= {
            "tpuflow.date": str(run.date),
            "tpuflow.folder": run.uri(),
            "mlflow.user": run.occasion.by,
        }
        if run.kind.is_trial and (sweep := look(sweep_of(run.run_id))):
            tags["mlflow.parentRunId"] = sweep["info"]["run_id"]
        body = {"experiment_id": experiment, "run_name": run.run_id, "tags": _pairs(tags)}
        body["start_time"] = str(_milliseconds())
        return self._service.create(
            lambda: self._once("POST", "mlflow/runs/create", json=body)["run"], look
        )

    def _experiment(self) -> str:
        name = self._run.settings.mlflow.experiment or self._run.settings.name
        path, query = "mlflow/experiments/get-by-name", {"experiment_name": name}
        if not (found := self._service.find(lambda: self._once("GET", path, params=query))):
            try:
                return self._post("experiments/create", name=name)["experiment_id"]
            except ServiceError as error:
                if "RESOURCE_ALREADY_EXISTS" not in str(error):  # as when two runs start at once
                    raise
            found = self._send("GET", path, params=query)
        return found["experiment"]["experiment_id"]

    def _log(self, kind: str, items: list[Object]) -> None:
        for start in range(0, len(items), size := _BATCH[kind]):
            self._post(
                "runs/log-batch", run_id=self._info["run_id"], **{kind: items[start:][:size]}
            )

    def _post(self, path: str, **body: Any) -> Object:
        return self._send("POST", f"mlflow/{path}", json=body)

    def _send(self, method: str, path: str, **more: Any) -> Object:
        return self._service.call(lambda: self._once(method, path, **more))

    def _once(self, method: str, path: str, **more: Any) -> Object:
        url = f"{self._uri}/api/2.0/{path}"
        reply = self._session.request(method, url, timeout=TIMEOUT_SECONDS, **more)
        reply.raise_for_status()
        try:
            return reply.json()
        except ValueError:  # a gateway sends its login page, with status 200
            raise ServiceError(f"{self._service.name} sent a web page. {_SIGN_IN}", 401) from None


def _reply_of(error: Exception) -> tuple[int, str] | None:
    reply = getattr(error, "response", None)
    return None if reply is None else (reply.status_code, reply.text)


def _pairs(values: Mapping[str, object]) -> list[Object]:
    return [{"key": _name(key), "value": str(it)[:MAX_TEXT]} for key, it in values.items()]


def _name(key: str) -> str:
    """A column's name may hold signs that MLflow refuses."""
    return re.sub(r"[^\w ./-]|(?<=/)[./]|/$", "_", key)[:250]


def _milliseconds() -> int:
    return int(time.time() * 1000)
