"""tpuflow's Python API: what the commands do on a platform."""

import dataclasses
import datetime
import itertools
import os
import pkgutil
import shlex
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tpuflow.backends import cron as crons
from tpuflow.backends import doctor
from tpuflow.backends.contract import (
    BACKENDS,
    Backend,
    Compiled,
    RemoteRun,
    Schedule,
    Upload,
    resuming,
)
from tpuflow.backends.doctor import images
from tpuflow.config import dates, run_form, targets
from tpuflow.config.pipeline_kinds import PIPELINES, kind_of
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import load_settings
from tpuflow.core import identity, progress
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.service_calls import ServiceError
from tpuflow.launch import platforms
from tpuflow.pipelines import compiler
from tpuflow.pipelines.assembly import pipeline_name
from tpuflow.preflight import checks
from tpuflow.runs.artifacts import Run
from tpuflow.runs.job import Job

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 1, 30
OUTAGE_SECONDS = 600


class Client:
    """One settings file on one platform. `overrides` are `KEY=VALUE` strings, as for `--set`."""

    def __init__(
        self, config: str | os.PathLike[str], target: str = "", overrides: Iterable[str] = ()
    ) -> None:
        self._settings = load_settings(config, overrides)
        if not (target := target or targets.implied_target(self._settings)):
            raise InputError(
                "--target: is needed, unless the settings name just one of kubeflow.host and "
                "vertex.project. Write kubeflow or vertex."
            )
        targets.check_target(target)
        self._target = target
        checks.check_given(self._settings, trains=False)
        self._backend: Backend = pkgutil.resolve_name(BACKENDS[target])(self._settings)

    def upload(self, pipeline: str = "train") -> Upload:
        """Make the pipeline available in the platform's UI, without starting it."""
        return self._backend.upload(self._compile(self._pinned(pipeline), pipeline))

    def submit(
        self,
        pipeline: str = "train",
        run_id: str = "",
        *,
        date: str | datetime.date = "",
        skip_checks: bool = False,
    ) -> RemoteRun:
        """Start a run, after the doctor's quick checks. The id of an earlier run resumes it."""
        compiled = self._filled(self._compile(self._pinned(pipeline, skip_checks), pipeline), date)
        if run_id:
            checks.check_name("run id", run_id)
            if going := self._going(run_id):
                raise InputError(
                    f"run id: {run_id} is still {going.state}. Wait for it, cancel it, or use a "
                    f"new run id. {going.link}"
                )
        if not skip_checks:
            doctor.before_submitting(self._settings, pipeline, self._target)
        return self._backend.submit(compiled, run_id or run_form.new_run_id())

    def preview(
        self, pipeline: str = "train", run_id: str = "", *, date: str | datetime.date = ""
    ) -> dict[str, Any]:
        """Return the `request` that `submit` would send and the child `job`, contacting nothing."""
        settings, job = self._checked(pipeline), None
        compiled, run_id = self._compile(settings, pipeline), run_id or run_form.new_run_id()
        checks.check_name("run id", run_id)
        if not settings.on_cpu and not settings.is_open:  # else there is none, or none as yet
            run = Run(run_id=run_id, execution="dry-run", pipeline=pipeline, settings=settings)
            planned = Job(kind=kind_of(pipeline).jobs[0], run=run, dataset="")
            job = platforms.platform(self._target).describe(planned)
        return {
            "request": self._backend.run_request(self._filled(compiled, date), run_id),
            "job": job,
        }

    def runs(self, limit: int = 20) -> list[RemoteRun]:
        """Return the latest runs, newest first."""
        return list(itertools.islice(self._own_runs(), limit))

    def run(self, run_id: str) -> RemoteRun:
        """Find the latest run with this run id, or the one with this id on the platform."""
        return self._explained(self._find(run_id))

    def logs(self, run_id: str) -> str:
        """Return the end of what each step has printed."""
        return self._backend.log(self._find(run_id))

    def find(self, run_id: str) -> RemoteRun | None:
        """As `run`, but with None where there is none, and without the cause of a failure."""
        checks.check_name("run id", run_id)
        found = self._backend.run(run_id)
        if not found and (same := list(self._own_runs(run_id))):
            listed = next((run for run in same if run.going), same[0])
            found = self._backend.run(listed.id)  # a list leaves out the steps
        return found

    def _find(self, run_id: str) -> RemoteRun:
        if not (found := self.find(run_id)):
            raise InputError(f"There is no run {run_id!r}. `tpuflow runs list` shows the ids.")
        return found

    def wait(self, run_id: str) -> RemoteRun:
        """Follow a run until it ends, and return it."""
        run, said = self.run(run_id), ""
        delay, answered = float(FIRST_POLL_SECONDS), time.monotonic()
        while not run.ended:
            going = [name for name, state in run.steps.items() if state == "running"]
            text = f"{run.state}: {', '.join(going)}".removesuffix(": ")
            text += f"\nWaiting: {run.waiting_for}" if run.waiting_for else ""
            if text != said:
                progress.note(progress.printable(said := text))
            time.sleep(delay)
            delay = min(LAST_POLL_SECONDS, delay * 1.2)
            try:
                found = self._backend.run(run.id)
            except ServiceError as error:
                if not error.may_pass or time.monotonic() - answered > OUTAGE_SECONDS:
                    raise TpuflowError(f"{error} The run itself goes on: {run.link}") from None
                continue
            if not found:
                raise TpuflowError(f"The run {run.run_id} has been deleted.")
            run, answered = self._explained(found), time.monotonic()
        return run

    def cancel(self, run_id: str) -> RemoteRun:
        """Stop a run, and free the chips of its child jobs."""
        run = self._find(run_id)
        try:
            if run.going:
                self._backend.cancel(run.id)
        except ServiceError:
            if self._find(run.id).going:  # else it ended, or our first request got through
                raise
        going = self._going(run.run_id, run.storage)
        # If the run id has been used again, the jobs are that run's.
        if going and going.id != run.id:
            return self.run(run.id)
        try:
            settings = self._settings.model_copy(update={"storage": run.storage})
            count = platforms.platform(self._target).cancel_children(settings, run.run_id)
        except TpuflowError as error:
            count = 0
            progress.note(f"Cannot look for its jobs. {error}")
        minutes = self._settings.launch.heartbeat_minutes
        progress.note(
            f"Removed {count} child job{'s' * (count > 1)}"
            if count
            else f"Any workers that it has will save and leave within about {minutes:g} minutes"
        )
        return self.run(run.id)

    def schedule(self, cron: str, timezone: str = "", pipeline: str = "train") -> Schedule:
        """Create the pipeline's one schedule, or replace it. A paused one stays paused."""
        timing = _timing(cron, timezone or self._settings.timezone)
        compiled = self._to_repeat(self._pinned(pipeline), pipeline, timing)
        self._backend.schedule_request(compiled, timing)  # refuses before anything is sent
        old = self._own_schedules(pipeline)
        if [schedule.revision for schedule in old] == [compiled.revision(timing)]:
            return old[0]
        for schedule in old:
            self._backend.check_removable(schedule.id)
        # Neither platform can change a schedule's pipeline. The new comes first, so none is lost.
        new = self._backend.create_schedule(compiled, timing, bool(old) and old[0].paused)
        for schedule in old:
            self._backend.delete_schedule(schedule.id)
        return new

    def preview_schedule(
        self, cron: str, timezone: str = "", pipeline: str = "train"
    ) -> dict[str, Any]:
        """Return the `request` that `schedule` would send, contacting nothing."""
        timing = _timing(cron, timezone or self._settings.timezone)
        compiled = self._to_repeat(self._checked(pipeline), pipeline, timing)
        return {"request": self._backend.schedule_request(compiled, timing)}

    def schedules(self) -> list[Schedule]:
        return [found for pipeline in PIPELINES for found in self._own_schedules(pipeline)]

    def pause_schedule(self, pipeline: str = "train") -> Schedule:
        return self._set_paused(pipeline, True)

    def resume_schedule(self, pipeline: str = "train") -> Schedule:
        """Firings that were missed meanwhile are not made up."""
        return self._set_paused(pipeline, False)

    def delete_schedule(self, pipeline: str = "train") -> Schedule:
        for schedule in self._schedules_of(pipeline):
            self._backend.check_removable(schedule.id)
            self._backend.delete_schedule(schedule.id)
        return schedule

    def _own_runs(self, run_id: str = "", storage: str = "") -> Iterator[RemoteRun]:
        """Staging and production may share a name and a run id, but not a storage."""
        wanted = storage or self._settings.storage
        return (run for run in self._backend.runs(run_id) if run.storage == wanted)

    def _going(self, run_id: str, storage: str = "") -> RemoteRun | None:
        return next((run for run in self._own_runs(run_id, storage) if run.going), None)

    def _explained(self, run: RemoteRun) -> RemoteRun:
        if run.state == "cancelled":
            return dataclasses.replace(run, advice=resuming(run))
        try:
            return self._backend.explained(run) if run.going or run.state == "failed" else run
        except TpuflowError as error:
            if run.going:
                return run
            steps = ", ".join(name for name, state in run.steps.items() if state == "failed")
            said = f"The step {steps} failed." if steps else "The run failed."
            said = f"{said} {run.error or f'Its cause cannot be read. {error}'}"
            return dataclasses.replace(run, error=said, advice="Read the step's log in the UI.")

    def _own_schedules(self, pipeline: str) -> list[Schedule]:
        found = self._backend.schedules(pipeline_name(self._settings, pipeline))
        for other in (each for each in found if each.storage != self._settings.storage):
            progress.note(f"Another {other.name}, for the storage {other.storage}, is left alone")
        return [each for each in found if each.storage == self._settings.storage]

    def _set_paused(self, pipeline: str, paused: bool) -> Schedule:
        for schedule in self._schedules_of(pipeline):
            if schedule.paused != paused:
                self._backend.set_paused(schedule.id, paused)
        return self._schedules_of(pipeline)[0]

    def _schedules_of(self, pipeline: str) -> list[Schedule]:
        checks.check_pipeline(pipeline)
        if not (found := self._own_schedules(pipeline)):
            name = pipeline_name(self._settings, pipeline)
            raise InputError(
                f"There is no schedule {name}. Name another with --pipeline, or make one "
                "with `tpuflow schedule`."
            )
        return found

    def _filled(self, compiled: Compiled, date: str | datetime.date) -> Compiled:
        """With the form as one submission has it."""
        form = (
            {"run_date": str(dates.parse("--date", str(date), self._settings.timezone))}
            if date
            else {}
        )
        if not self._settings.promote.by:
            form["overrides"] = run_form.shield(shlex.quote(f"promote.by={identity.user()}"))
        return dataclasses.replace(compiled, parameters=compiled.parameters | form)

    def _to_repeat(self, settings: Settings, pipeline: str, timing: crons.Cron) -> Compiled:
        if settings.timezone == "UTC":  # so that a run at 01:00 in Tokyo has that day's date
            settings = settings.model_copy(update={"timezone": str(timing.zone)})
        if kind_of(pipeline).jobs == ("predict",) and not self._settings.predict.source:
            progress.warn(
                "there is no predict.source, so each run predicts the test split of "
                "data.source. Set it, with predict.incremental for only the new files."
            )
        return self._compile(settings, pipeline)

    def _checked(self, pipeline: str) -> Settings:
        settings = self._settings.for_pipeline(pipeline)
        checks.check_settings(settings, pipeline)
        images.check_image_named(settings)
        checks.check_for_target(settings, pipeline, self._target)
        doctor.check_model(settings, pipeline)
        return settings

    def _pinned(self, pipeline: str, skip_checks: bool = False) -> Settings:
        return images.pinned(self._checked(pipeline), pipeline, self._target, skip_checks)

    def _compile(self, settings: Settings, pipeline: str) -> Compiled:
        with tempfile.TemporaryDirectory() as folder:
            compiler.compile_pipeline(
                settings, pipeline, self._target, Path(folder, "p.yaml"), is_sent=True
            )
            text = Path(folder, "p.yaml").read_text("utf-8")
        name = pipeline_name(settings, pipeline)
        return Compiled(name, text, run_form.defaults(settings, pipeline))


def _timing(text: str, timezone: str) -> crons.Cron:
    cron = crons.parse(text, timezone)
    if cron.meets_a_clock_change(datetime.datetime.now(datetime.UTC)):
        progress.warn(
            f"clocks in {cron.zone} change at that hour. On those days the platform may "
            "skip the run or start it twice."
        )
    return cron
