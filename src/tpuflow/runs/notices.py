"""What steps leave for the exit handler to send, since that can take no step's output."""

from typing import Any, Literal

from pydantic import JsonValue

from tpuflow.config.settings import Settings
from tpuflow.core import storage
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest, fingerprint
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Run
from tpuflow.runs.sweep_space import sweep_of

Kind = Literal["start", "failure", "drift", "candidate", "promotion", "success"]


class Notice(Manifest):
    FORMAT = "notice"

    kind: Kind
    pipeline: str
    run_id: str
    date: str = ""
    text: str = ""
    details: dict[str, JsonValue] = {}
    is_sent: bool = False


def post(run: Run, kind: Kind, text: str = "", **details: Any) -> None:
    if run.is_rehearsal:
        return
    is_trial = run.kind.is_trial
    notice = Notice(
        kind=kind,
        pipeline="sweep" if is_trial else run.pipeline,
        run_id=sweep_of(run.run_id) if is_trial else run.run_id,
        date=str(run.date or ""),
        text=text,
        details=details,
    )
    leave(run.settings, run.occasion.job_id, notice)


def leave(settings: Settings, job_id: str, notice: Notice) -> None:
    if settings.notify.webhook and job_id:
        # A later failure takes an earlier one's place. Drift may be found twice.
        name = fingerprint(notice.run_id, notice.kind, notice.text * (notice.kind == "drift"))
        notice.write(storage.join(_folder(settings, job_id), f"{name}.json"))


def left_by(settings: Settings, job_id: str) -> list[Notice]:
    names = storage.children(folder := _folder(settings, job_id))
    found = (reuse.find(Notice, storage.join(folder, n)) for n in names if n.endswith(".json"))
    return [notice for notice in found if notice]


def _folder(settings: Settings, job_id: str) -> str:
    return Layout(settings.storage).result("notices", fingerprint(job_id, settings.name))
