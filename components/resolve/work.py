"""The resolve step: from the settings' text and the run form to a recorded run."""

import contextlib
import datetime
import os
from collections.abc import Mapping
from typing import Any

from tpuflow.components.as_typed import as_typed
from tpuflow.components.resolve.occasion import occasion_of, schedule_of
from tpuflow.components.resolve.upstream import Upstream
from tpuflow.components.workflow import own_workflow
from tpuflow.config import dates, overrides, run_form, targets
from tpuflow.config.pipeline_kinds import kind_of
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.config.targets import JOB_VARIABLE
from tpuflow.core import progress
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.failure import Failure
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import fingerprint
from tpuflow.launch.deployment import check_platform
from tpuflow.preflight import checks, deployment, resolution
from tpuflow.runs import claims, notices, reuse
from tpuflow.runs.artifacts import Occasion, Run
from tpuflow.runs.notices import Notice
from tpuflow.runs.recipe import changed_keys


def resolve(fields: Mapping[str, Any], data: Any) -> Run:
    checks.check_pipeline(pipeline := fields["pipeline"])
    workflow = own_workflow(
        "a $$ or $(NAME) in the run form may have been expanded, and a "
        "schedule's run takes today's date"
    )
    fields = as_typed(fields, workflow)
    job_id = os.environ.get(JOB_VARIABLE) or fields["default_run_id"]
    occasion = occasion_of(job_id, fields["scheduled_time"], workflow)
    settings = in_file = run_form.merge(fields["settings"], pipeline, {}, "")
    name = fields["run_name"] or run_form.scheduled_name()
    run_id = run_form.run_id_for(fields["run_id"], fields["default_run_id"], name)
    day = ""
    try:
        settings = run_form.merge(fields["settings"], pipeline, fields, fields["overrides"])
        if settings.notify != in_file.notify:
            settings = settings.model_copy(update={"notify": in_file.notify})
            raise InputError("notify: is fixed when compiling. Change the file, and compile again.")
        if fields["from_form"]:
            experiment = _experiment(in_file, settings, fields["overrides"])
            occasion = occasion.model_copy(update={"experiment": experiment})
        is_shared = not fields["from_form"] or _is_taken(settings, pipeline, run_id)
        if fields["default_run_id"] and not fields["run_id"].strip() and is_shared:
            # One pipeline may hold several runs.
            run_id += (
                f"-{fingerprint(settings, pipeline, fields['run_date'], data and data.uri)[:6]}"
            )
        date = _date(fields["run_date"], occasion, settings, bool(schedule_of(workflow)))
        day = date or str(
            dates.day_of(datetime.datetime.fromisoformat(occasion.time), settings.timezone)
        )
        if targets.current_target() and kind_of(pipeline).trains and settings.deploy.to:
            _check_deployment(settings)
        if not data:
            return resolution.resolve(settings, pipeline, run_id, date, occasion)
        if fields["data_source"]:
            raise InputError("data: takes the place of data_source. Give only one of them.")
        return _on_artifact(data, settings, pipeline, run_id, date, occasion)
    except Exception as error:
        said = Failure.of(error).message.encode(errors="backslashreplace").decode()
        notice = Notice(
            kind="failure",
            pipeline=pipeline,
            run_id=run_id,
            date=day,
            text=said,
            details={"step": "resolve"},
        )
        with contextlib.suppress(OSError, TpuflowError):
            notices.leave(settings, job_id, notice)
        raise


def _on_artifact(
    data: Any, settings: Settings, pipeline: str, run_id: str, date: str, occasion: Occasion
) -> Run:
    key, upstream = run_form.FIELDS[pipeline]["data_source"], Upstream(data, settings.storage)
    settings = settings_from(settings.model_dump(), [(key, upstream.source)])
    checks.check_settings(settings.for_pipeline(pipeline), pipeline)
    checks.check_writable(settings)
    upstream.store()
    occasion = occasion.model_copy(update={"artifact": data.uri})
    run = resolution.resolve(settings, pipeline, run_id, date, occasion)
    if upstream.name:
        claims.claim(run, upstream.name)
        upstream.store()  # for `tpuflow clean` may have come before the claim
    return run


def _check_deployment(settings: Settings) -> None:
    settings = settings.model_copy(
        update={"image": settings.image or os.environ[targets.IMAGE_VARIABLE]}
    )
    checks.check_compilable(settings)
    deployment.check_place(settings, targets.current_target())
    check_platform(settings)


def _experiment(in_file: Settings, merged: Settings, extra: str) -> tuple[str, ...]:
    given = dict(overrides.parse(overrides.split(run_form.unshield(extra))))
    if given.get("promote.mode") == "auto":
        return ()
    changed = changed_keys(in_file, merged)
    return tuple(key for key in changed if key != "data.source" or in_file.data.all_sources)


def _is_taken(settings: Settings, pipeline: str, run_id: str) -> bool:
    try:
        other = reuse.find(Run, Layout(settings.storage).run(run_id, "run.json"))
    except OSError:  # which the checks of the storage explain
        return False
    return bool(other and (other.pipeline, other.settings.name) != (pipeline, settings.name))


def _date(typed: str, occasion: Occasion, settings: Settings, is_scheduled: bool) -> str:
    given = str(dates.parse("run_date", typed, settings.timezone)) if typed.strip() else ""
    if not is_scheduled:
        return given
    day = str(dates.day_of(datetime.datetime.fromisoformat(occasion.time), settings.timezone))
    if given and given != day:
        progress.warn(f"run_date: a schedule's run has its scheduled date, {day}, and not {given}")
    return day
