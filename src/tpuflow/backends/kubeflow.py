"""Pipelines, runs and schedules on Kubeflow."""

import datetime
import functools
import itertools
import re
import secrets
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from tpuflow.backends import cron as crons
from tpuflow.backends.contract import (
    RECENT_RUNS,
    Compiled,
    RemoteRun,
    Schedule,
    State,
    Upload,
    steps_of,
)
from tpuflow.backends.kubeflow_connection import Connection
from tpuflow.backends.kubeflow_diagnosis import Diagnosis
from tpuflow.config import run_form
from tpuflow.config.dates import zone_named
from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError

Object = dict[str, Any]
_STATES: dict[str, State] = {
    "RUNNING": "running",
    "PAUSED": "running",
    "CANCELING": "cancelling",
    "SUCCEEDED": "succeeded",
    "SKIPPED": "cancelled",
    "FAILED": "failed",
    "CANCELED": "cancelled",
}
_COPIED = (
    *("display_name", "description", "experiment_id", "pipeline_version_reference", "trigger"),
    *("runtime_config", "service_account", "no_catchup", "max_concurrency"),
)
_UNASSIGNED = "(the server assigns this)"


class Kubeflow:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._name, self._storage = (
            settings.kubeflow,
            settings.name,
            settings.storage,
        )
        self._experiment_name = settings.kubeflow.experiment or settings.name

    def run_request(self, pipeline: Compiled, run_id: str) -> Object:
        return self._request(pipeline, run_id) | {"display_name": run_id}

    def schedule_request(self, pipeline: Compiled, cron: crons.Cron) -> Object:
        zone = zone_named("kubeflow.timezone", self._settings.timezone)
        converted = crons.convert(cron, zone, datetime.datetime.now(datetime.UTC))
        return self._request(pipeline, "") | {
            "display_name": pipeline.name,
            "description": f"revision {pipeline.revision(cron)} of {self._name}",
            "trigger": {"cron_schedule": {"cron": f"0 {converted}"}},  # seconds come first
            "mode": "ENABLE",
            "no_catchup": True,
            "max_concurrency": "1",
        }

    def upload(self, pipeline: Compiled) -> Upload:
        ids = self._upload(pipeline)
        page = f"pipelines/details/{ids['pipeline_id']}/version/{ids['pipeline_version_id']}"
        return Upload(pipeline.name, pipeline.version, self._link(page))

    def submit(self, pipeline: Compiled, run_id: str) -> RemoteRun:
        body = self._placed(self.run_request(pipeline, run_id), pipeline)
        return self._run(self._create("run", body))

    def runs(self, run_id: str = "") -> Iterator[RemoteRun]:
        yield from map(self._run, self._listed("run", run_id))
        if run_id:
            # A run from the UI or a schedule has another name, and may be in any experiment.
            method, order = "run_service_list_runs", "created_at desc"
            everyones = self._api.list(
                "run", method, namespace=self._settings.namespace, sort_by=order
            )
            recent = map(self._run, itertools.islice(everyones, RECENT_RUNS))
            yield from (run for run in recent if run.run_id == run_id)

    def run(self, platform_id: str) -> RemoteRun | None:
        api = self._api
        found = api.service.find(lambda: api.send("run", "run_service_get_run", platform_id))
        return self._run(found) if found else None

    def explained(self, run: RemoteRun) -> RemoteRun:
        return Diagnosis(self._api, run).explained()

    def log(self, run: RemoteRun) -> str:
        return Diagnosis(self._api, run).log()

    def cancel(self, platform_id: str) -> None:
        self._api.call("run", "run_service_terminate_run", platform_id)

    def create_schedule(self, pipeline: Compiled, cron: crons.Cron, paused: bool) -> Schedule:
        body = self.schedule_request(pipeline, cron) | ({"mode": "DISABLE"} if paused else {})
        return self._schedule(self._create("recurring_run", self._placed(body, pipeline)))

    def schedules(self, name: str) -> list[Schedule]:
        """Look in every experiment, so that changing the experiment moves the schedule."""
        method, namespace = "recurring_run_service_list_recurring_runs", self._settings.namespace
        found = self._api.list("recurring_run", method, named=name, namespace=namespace)
        return [self._schedule(each) for each in found if self._owner(each) == self._name]

    def set_paused(self, schedule_id: str, paused: bool) -> None:
        if not paused and not self._active_run(schedule_id):
            # Enabling would start a missed firing at once, and a new schedule has missed none.
            old = self._recurring_run(schedule_id)
            self._create(
                "recurring_run", {k: old[k] for k in _COPIED if k in old} | {"mode": "ENABLE"}
            )
            self.delete_schedule(schedule_id)
            return
        method = f"recurring_run_service_{'disable' if paused else 'enable'}_recurring_run"
        self._api.call("recurring_run", method, schedule_id)

    def check_removable(self, schedule_id: str) -> None:
        """A schedule owns its runs' workflows, and servers before 2.17 delete them with it."""
        if run := self._active_run(schedule_id):
            raise InputError(
                f"The schedule has a run going, {run.id}, which Kubeflow would end with it. Wait "
                "for that run or cancel it. `tpuflow schedules pause` stops further ones."
            )

    def delete_schedule(self, schedule_id: str) -> None:
        api, method = self._api, "recurring_run_service_delete_recurring_run"
        api.service.find(
            lambda: api.send("recurring_run", method, schedule_id, propagation_policy="ORPHAN")
        )

    def _owner(self, schedule: Object) -> str:
        """The models `a_b` and `a-b` have pipelines of one name."""
        named = re.match(r"revision \w+ of (\S+)", schedule.get("description", ""))
        return named[1] if named else self._name

    def _recurring_run(self, schedule_id: str) -> Object:
        return self._api.call(
            "recurring_run", "recurring_run_service_get_recurring_run", schedule_id
        )

    def _active_run(self, schedule_id: str) -> RemoteRun | None:
        """Its runs never overlap, so only the latest can be going."""
        experiment = self._recurring_run(schedule_id)["experiment_id"]
        listed = itertools.islice(self._listed("run", "", experiment), RECENT_RUNS)
        latest = next((run for run in listed if run.get("recurring_run_id") == schedule_id), None)
        return run if latest and (run := self._run(latest)).going else None

    @functools.cached_property
    def _api(self) -> Connection:
        return Connection(self._settings)

    def _request(self, pipeline: Compiled, run_id: str) -> Object:
        reference = dict.fromkeys(("pipeline_id", "pipeline_version_id"), _UNASSIGNED)
        body = {
            "experiment_id": _UNASSIGNED,
            "pipeline_version_reference": reference,
            "runtime_config": {"parameters": pipeline.parameters | {"run_id": run_id}},
        }
        account = self._settings.service_account
        return body | ({"service_account": account} if account else {})

    def _placed(self, body: Object, pipeline: Compiled) -> Object:
        return body | {
            "pipeline_version_reference": self._upload(pipeline),
            "experiment_id": self._ensure_experiment()["experiment_id"],
        }

    def _create(self, kind: str, body: Object) -> Object:
        # KFP has no request ids, so this is how a request is recognised when its reply is lost.
        about = body.get("description", "").partition(" (")[0] or "from tpuflow"
        body = body | {"description": f"{about} (request {secrets.token_hex(8)})"}

        def look() -> Object | None:
            named = self._listed(kind, body["display_name"], body["experiment_id"])
            return next((it for it in named if it.get("description") == body["description"]), None)

        return self._api.service.create(
            lambda: self._api.send(kind, f"{kind}_service_create_{kind}", body), look
        )

    def _listed(self, kind: str, name: str, experiment_id: str = "") -> Iterator[Object]:
        if experiment_id := experiment_id or (self._experiment() or {}).get("experiment_id", ""):
            yield from self._api.list(
                kind,
                f"{kind}_service_list_{kind}s",
                named=name,
                experiment_id=experiment_id,
                namespace=self._settings.namespace,
                sort_by="created_at desc",
            )

    def _experiment(self) -> Object | None:
        method, namespace = "experiment_service_list_experiments", self._settings.namespace
        named = self._api.list(
            "experiment", method, named=self._experiment_name, namespace=namespace
        )
        return next(named, None)

    def _ensure_experiment(self) -> Object:
        body = {"display_name": self._experiment_name, "namespace": self._settings.namespace}
        method = "experiment_service_create_experiment"
        return self._experiment() or self._api.service.create(
            lambda: self._api.send("experiment", method, body), self._experiment
        )

    def _upload(self, pipeline: Compiled) -> dict[str, str]:
        api, namespace = self._api, self._settings.namespace

        def parent() -> Object | None:
            method = "pipeline_service_list_pipelines"
            return next(
                api.list("pipelines", method, named=pipeline.name, namespace=namespace), None
            )

        def version() -> Object | None:
            method = "pipeline_service_list_pipeline_versions"
            return next(api.list("pipelines", method, pipeline_id, named=pipeline.version), None)

        # Made empty, because uploading a new pipeline would name its first version after itself.
        about = next(yaml.safe_load_all(pipeline.yaml))["pipelineInfo"]["description"]
        body = {"display_name": pipeline.name, "namespace": namespace, "description": about}
        found = parent() or api.service.create(
            lambda: api.send("pipelines", "pipeline_service_create_pipeline", body), parent
        )
        pipeline_id = found["pipeline_id"]
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "pipeline.yaml")
            file.write_text(pipeline.yaml, "utf-8")
            query = {"name": pipeline.version, "pipelineid": pipeline_id}
            found = version() or api.service.create(
                lambda: api.send("upload", "upload_pipeline_version", str(file), **query), version
            )
        return {"pipeline_id": pipeline_id, "pipeline_version_id": found["pipeline_version_id"]}

    def _link(self, page: str) -> str:
        namespace = self._settings.namespace
        query = f"?{urllib.parse.urlencode({'ns': namespace})}" if namespace else ""
        return f"{self._api.host}/{query}#/{page}"

    def _run(self, found: Object) -> RemoteRun:
        tasks = found.get("run_details", {}).get("task_details", ())
        state = _STATES.get(found.get("state", ""), "pending")
        # KFP records a run that it has terminated as failed.
        if state == "failed" and any(
            s.get("state") == "CANCELING" for s in found.get("state_history", ())
        ):
            state = "cancelled"
        parameters = found.get("runtime_config", {}).get("parameters", {})
        given, name = str(parameters.get("run_id", "")), found.get("display_name", "")
        return RemoteRun(
            id=found["run_id"],
            run_id=run_form.run_id_for(given, found["run_id"], name),
            state=state,
            created=found.get("created_at", ""),
            link=self._link(f"runs/details/{found['run_id']}"),
            steps=steps_of(
                (t.get("display_name", ""), _STATES.get(t.get("state"), "pending")) for t in tasks
            ),
            storage=run_form.storage_in(parameters, self._storage),
            error=found.get("error", {}).get("message", ""),
        )

    def _schedule(self, found: Object) -> Schedule:
        six_fields = found.get("trigger", {}).get("cron_schedule", {}).get("cron", "")
        return Schedule(
            id=found["recurring_run_id"],
            name=found["display_name"],
            cron=six_fields.partition(" ")[2],
            timezone=self._settings.timezone,
            paused=found.get("status") == "DISABLED",
            revision=found.get("description", "").removeprefix("revision ").partition(" ")[0],
            storage=run_form.storage_in(
                found.get("runtime_config", {}).get("parameters"), self._storage
            ),
            link=self._link(f"recurringrun/details/{found['recurring_run_id']}"),
        )
