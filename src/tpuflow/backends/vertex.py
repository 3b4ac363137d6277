"""Pipelines, runs and schedules on Vertex AI."""

import dataclasses
import functools
import itertools
import re
import secrets
from collections.abc import Iterator
from typing import Any

import yaml

from tpuflow.backends.contract import (
    RECENT_RUNS,
    Compiled,
    RemoteRun,
    Schedule,
    State,
    Upload,
    failed_as,
    steps_of,
)
from tpuflow.backends.cron import Cron
from tpuflow.config import run_form
from tpuflow.config.settings import Settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.failure import Explanation
from tpuflow.core.labels import NAME_LABEL, label, run_labels
from tpuflow.launch.vertex.child_job import awaited_by
from tpuflow.launch.vertex.connection import API, Connection, label_filter, message, parent_of
from tpuflow.launch.vertex.manifests import encryption, identity

Object = dict[str, Any]
_STATES: dict[str, State] = {
    "RUNNING": "running",
    "PAUSED": "running",
    "CANCELLING": "cancelling",
    "SUCCEEDED": "succeeded",
    "FAILED": "failed",
    "CANCELLED": "cancelled",
}
_PASSING = re.compile(r"internal error|insufficient|unavailable|status of 42\b", re.I)
_REVISION_LABEL = "tpuflow-schedule"
# Vertex labels each run with the number that its steps are given as the job's id.
_JOB_ID_LABEL = "vertex-ai-pipelines-run-billing-id"


class Vertex:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._name, self._vertex = settings, settings.name, settings.vertex
        self._root = storage.join(settings.storage, "pipelines")
        if not (self._vertex.project and self._vertex.region):
            raise InputError(
                "vertex.project and vertex.region: are needed, as in "
                "vertex: {project: my-project, region: us-central1}."
            )

    def run_request(self, pipeline: Compiled, run_id: str) -> Object:
        return {
            "displayName": pipeline.name,
            "pipelineSpec": yaml.safe_load(pipeline.yaml),
            "runtimeConfig": {
                "gcsOutputDirectory": self._root,
                "parameterValues": pipeline.parameters | {"run_id": run_id},
            },
            "labels": self._vertex.labels | self._labels(run_id),
            **identity(self._vertex),
            **encryption(self._vertex),
        }

    def schedule_request(self, pipeline: Compiled, cron: Cron) -> Object:
        job = self.run_request(pipeline, "")
        job["labels"][_REVISION_LABEL] = pipeline.revision(cron)
        return {
            "displayName": pipeline.name,
            "cron": f"TZ={cron.zone} {cron}",
            "maxConcurrentRunCount": "1",
            "maxConcurrentActiveRunCount": "1",  # it is this one that stops runs from overlapping
            "allowQueueing": False,
            "createPipelineJobRequest": {"parent": parent_of(self._vertex), "pipelineJob": job},
        }

    def upload(self, pipeline: Compiled) -> Upload:
        """The console's run form takes a pipeline from Cloud Storage."""
        uri = storage.join(self._root, "templates", f"{pipeline.version}.yaml")
        try:
            storage.write(uri, pipeline.yaml.encode())
        except OSError as error:
            raise TpuflowError(f"Cannot write {uri}: {error.strerror}") from None
        return Upload(pipeline.name, pipeline.version, uri)

    def submit(self, pipeline: Compiled, run_id: str) -> RemoteRun:
        jobs, body = self._jobs, message("PipelineJob", self.run_request(pipeline, run_id))
        job_id = f"{pipeline.name[:50]}-{label(run_id)}-{secrets.token_hex(3)}"
        request = {"parent": jobs.parent, "pipeline_job": body, "pipeline_job_id": job_id}
        return API.create(
            lambda: self._run(jobs.send("create_pipeline_job", **request)), lambda: self.run(job_id)
        )

    def runs(self, run_id: str = "") -> Iterator[RemoteRun]:
        query = {"filter": label_filter(self._labels(run_id)), "order_by": "create_time desc"}
        yield from map(self._run, self._jobs.list("pipeline_jobs", **query))
        if run_id:  # a run from the console or a schedule has no label for it
            recent = itertools.islice(self.runs(), RECENT_RUNS)
            yield from (run for run in recent if run.run_id == run_id)

    def run(self, platform_id: str) -> RemoteRun | None:
        if not re.fullmatch(r"[a-z][-a-z0-9]{0,127}", platform_id):
            return None
        found = API.find(lambda: self._jobs.send("get_pipeline_job", name=self._job(platform_id)))
        return self._run(found) if found else None

    def explained(self, run: RemoteRun) -> RemoteRun:
        if run.going:
            settings = self._settings.model_copy(update={"storage": run.storage})
            return dataclasses.replace(run, waiting_for=awaited_by(settings, run.run_id))
        found = self._jobs.call("get_pipeline_job", name=self._job(run.id))
        failed = [task for task in found.job_detail.task_details if task.state.name == "FAILED"]
        for task in failed:
            if explanation := Explanation.within(task.error.message):
                return failed_as(run, explanation)
        # A loop, and the pipeline itself, are tasks too, and fail after their step.
        task = max(failed, key=lambda task: task.task_name in run.steps, default=None)
        step, said = (task.task_name, task.error.message) if task else ("", "")
        cause = said or run.error or "Its log in the console says why."
        return failed_as(run, Explanation(step, cause, bool(_PASSING.search(cause))))

    def log(self, run: RemoteRun) -> str:
        raise InputError(f"Vertex keeps the steps' logs in Cloud Logging. Read them at {run.link}")

    def cancel(self, platform_id: str) -> None:
        self._jobs.call("cancel_pipeline_job", name=self._job(platform_id))

    def create_schedule(self, pipeline: Compiled, cron: Cron, paused: bool) -> Schedule:
        timers, body = self._timers, message("Schedule", self.schedule_request(pipeline, cron))
        earlier = {found.id for found in self.schedules(pipeline.name)}
        created = API.create(
            lambda: self._schedule(
                timers.send("create_schedule", parent=timers.parent, schedule=body)
            ),
            lambda: next((s for s in self.schedules(pipeline.name) if s.id not in earlier), None),
        )
        if paused:
            self.set_paused(created.id, True)
        return dataclasses.replace(created, paused=paused)

    def schedules(self, name: str) -> list[Schedule]:
        found = self._timers.list("schedules", filter=f'display_name="{name}"')
        ours = label(self._name)  # the models `a_b` and `a-b` have pipelines of one name
        return [
            self._schedule(each)
            for each in found
            if each.create_pipeline_job_request.pipeline_job.labels.get(NAME_LABEL, ours) == ours
        ]

    def set_paused(self, schedule_id: str, paused: bool) -> None:
        name = f"{self._timers.parent}/schedules/{schedule_id}"
        if paused:
            self._timers.call("pause_schedule", name=name)
        else:
            self._timers.call("resume_schedule", name=name, catch_up=False)

    def check_removable(self, schedule_id: str) -> None:
        """Runs here outlive their schedule."""

    def delete_schedule(self, schedule_id: str) -> None:
        name = f"{self._timers.parent}/schedules/{schedule_id}"
        API.find(lambda: self._timers.send("delete_schedule", name=name))

    @functools.cached_property
    def _jobs(self) -> Connection:
        return Connection(self._vertex, "Pipeline")

    @functools.cached_property
    def _timers(self) -> Connection:
        return Connection(self._vertex, "Schedule")

    def _job(self, platform_id: str) -> str:
        return f"{self._jobs.parent}/pipelineJobs/{platform_id}"

    def _labels(self, run_id: str) -> dict[str, str]:
        return run_labels(self._name, run_id) if run_id else {NAME_LABEL: label(self._name)}

    def _link(self, page: str) -> str:
        return (
            f"https://console.cloud.google.com/vertex-ai/locations/{self._vertex.region}"
            f"/pipelines/{page}?project={self._vertex.project}"
        )

    def _run(self, found: Any) -> RemoteRun:
        job_id, values = found.name.rpartition("/")[2], found.runtime_config.parameter_values
        tasks = found.job_detail.task_details
        return RemoteRun(
            id=job_id,
            run_id=(values and values.get("run_id")) or found.labels.get(_JOB_ID_LABEL, job_id),
            state=_STATES.get(found.state.name.removeprefix("PIPELINE_STATE_"), "pending"),
            created=f"{found.create_time:%Y-%m-%dT%H:%M:%SZ}" if found.create_time else "",
            link=self._link(f"runs/{job_id}"),
            steps=steps_of((t.task_name, _STATES.get(t.state.name, "pending")) for t in tasks),
            storage=run_form.storage_in(values, self._settings.storage),
            error=found.error.message,
        )

    def _schedule(self, found: Any) -> Schedule:
        schedule_id = found.name.rpartition("/")[2]
        zoned = re.fullmatch(r"(?:CRON_)?TZ=(\S+) (.*)", found.cron)
        job = found.create_pipeline_job_request.pipeline_job
        return Schedule(
            id=schedule_id,
            name=found.display_name,
            cron=zoned[2] if zoned else found.cron,
            timezone=zoned[1] if zoned else "UTC",
            paused=found.state.name == "PAUSED",
            link=self._link(f"schedules/{schedule_id}"),
            revision=job.labels.get(_REVISION_LABEL, ""),
            storage=run_form.storage_in(
                job.runtime_config.parameter_values, self._settings.storage
            ),
        )
