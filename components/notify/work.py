"""The exit handler: one message for each run that has something to say."""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from tpuflow.components.as_typed import as_typed
from tpuflow.components.notify import webhook
from tpuflow.components.workflow import own_node, own_workflow
from tpuflow.config import run_form
from tpuflow.config.settings import Settings
from tpuflow.core import progress
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.failure import Explanation
from tpuflow.runs import notices
from tpuflow.runs.notices import Kind, Notice

MAX_TEXT = 1500  # of one notice
_EVENTS = {"candidate": "promotion"}  # that a kind of notice belongs to, where that is another
_HEADINGS = {
    "failure": "Failed",
    "drift": "Drift",
    "candidate": "Waits for approval",
    "promotion": "Promoted",
    "success": "Succeeded",
}
_UNKNOWN = "A step ended without saying why. Its log is in the UI."


def handle_exit(fields: Mapping[str, Any]) -> None:
    workflow = own_workflow("the cause of a failure may be missing")
    fields, pipeline = as_typed(fields, workflow), fields["pipeline"]
    settings = in_file = run_form.merge(fields["settings"], pipeline, {}, "")
    with contextlib.suppress(InputError):  # which then is why the run has failed
        settings = run_form.merge(fields["settings"], pipeline, fields, fields["overrides"])
    if not in_file.notify.webhook:
        raise InputError("notify.webhook: is needed. Name the variable that holds its URL.")
    if not fields["job_id"]:
        raise InputError("job_id: is needed. Give it dsl.PIPELINE_JOB_ID_PLACEHOLDER.")
    settings, status = settings.model_copy(update={"notify": in_file.notify}), fields["status"]
    if (has_failed := _has_failed(workflow)) is None and status.get("state"):
        has_failed = status["state"] not in ("SUCCEEDED", "COMPLETE", "SKIPPED")
    cause = _cause_in(workflow) or Explanation(
        "", (status.get("error") or {}).get("message", ""), False
    )
    send_all(settings, pipeline, fields["job_id"], has_failed, cause)


def send_all(
    settings: Settings,
    pipeline: str,
    job_id: str,
    has_failed: bool | None,
    cause: Explanation,
    run_id: str = "",
) -> None:
    """`cause` stands in where no step has left one. `has_failed` is None if that is unknown."""
    try:
        left = notices.left_by(settings, job_id)
    except (OSError, TpuflowError) as error:
        left, cause = [], cause._replace(cause=cause.cause or str(error))
    stored, finished = list(left), {notice.run_id for notice in left if notice.kind == "success"}
    has_failed = not finished if has_failed is None else has_failed
    # A step may have failed, and then have succeeded when it was tried again.
    left = [it for it in left if it.kind != "failure" or (has_failed and it.run_id not in finished)]
    if has_failed and not any(notice.kind == "failure" for notice in left):
        unknown = Notice(kind="start", pipeline=pipeline, run_id=run_id or job_id)
        about = min(left, key=lambda notice: notice.run_id in finished, default=unknown)
        found = {
            "kind": "failure",
            "text": cause.cause or _UNKNOWN,
            "details": {"step": cause.step},
        }
        left.append(about.model_copy(update=found | {"is_sent": False}))
    left.sort(key=lambda notice: (notice.run_id, get_args(Kind).index(notice.kind)))
    for _, of_run in itertools.groupby(left, lambda notice: notice.run_id):
        _send(settings, job_id, list(of_run), stored)


def _send(
    settings: Settings, job_id: str, left: Sequence[Notice], stored: Sequence[Notice]
) -> None:
    """Each is sent once. But a failure that no step has stored may be a new one each time."""
    if any(notice.kind == "failure" for notice in left):  # in a later step of the user's own
        left = [notice for notice in left if notice.kind != "success"]
    due = [
        it
        for it in left
        if _EVENTS.get(it.kind, it.kind) in settings.notify.events and not it.is_sent
    ]
    if not due:
        return progress.note("There is nothing to notify of")
    first, date = due[0], max(notice.date for notice in left)
    message: dict[str, Any] = {"name": settings.name, "pipeline": first.pipeline}
    message |= {
        "run_id": first.run_id,
        "date": date,
        "events": list(dict.fromkeys(it.kind for it in due)),
    }
    for notice in left:
        drift = message.get("drift", {}) | (notice.details.get("drift") or {})
        message |= notice.details | ({"drift": drift} if drift else {})
    lines = [f"{settings.name}: {first.pipeline} run {first.run_id}" + f" of {date}" * bool(date)]
    for notice in due:
        where = f" in {step}" if (step := notice.details.get("step")) else ""
        lines.append(
            f"{_HEADINGS[notice.kind]}{where}: {notice.text[:MAX_TEXT]}".removesuffix(": ")
        )
        message |= {"error": notice.text} if notice.kind == "failure" else {}
    webhook.send(settings.notify.webhook, "\n".join(lines), message)
    progress.note(f"Notified of: {', '.join(message['events'])}")
    for notice in (notice for notice in due if notice.kind != "failure" or notice in stored):
        notices.leave(settings, job_id, notice.model_copy(update={"is_sent": True}))


def _has_failed(workflow: Mapping[str, Any]) -> bool | None:
    """Argo knows how the steps ended that this one waited for. KFP's own status may lag."""
    if not workflow:
        return None
    awaited = re.split(r"\.(?:onExit|hooks\.exit)", own_node())[0]
    phases = {
        it["name"]: it["phase"] for it in workflow.get("status", {}).get("nodes", {}).values()
    }
    return {"Succeeded": False, "Failed": True, "Error": True}.get(phases.get(awaited, ""))


def _cause_in(workflow: Mapping[str, Any]) -> Explanation | None:
    nodes = workflow.get("status", {}).get("nodes", {}).values()
    failed = [it for it in nodes if it["type"] == "Pod" and it["phase"] in ("Failed", "Error")]
    if not (pod := max(failed, key=lambda node: node.get("finishedAt") or "", default=None)):
        return None
    tasks = re.sub(r"\([^)]*\)", "", pod["name"]).removesuffix(".executor").split(".")
    message = pod.get("message", "")
    return Explanation.within(message) or Explanation(
        tasks[-1], f"{message}. Its log is in the UI.", False
    )
