"""The runs of one name, as their folders in storage tell of them."""

import datetime
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tpuflow.config.settings import Settings
from tpuflow.config.yaml_text import typed
from tpuflow.core import storage
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.layout import Layout
from tpuflow.runs import failures, reuse
from tpuflow.runs.artifacts import Run
from tpuflow.runs.claims import ACTIVITY_FILE, Activity
from tpuflow.runs.lock import is_held
from tpuflow.runs.log_book import attempt_of
from tpuflow.runs.recipe import flat
from tpuflow.runs.summary import Summary

_KILLED = "It ended without saying why, as when its process is killed."
_RESULTS = ("metrics", "baseline", "rows", "drift", "epochs", "promoted", "candidate", "model")


class StoredRun(NamedTuple):
    run: Run
    state: str  # as on a platform, or `unfinished` where only the platform knows
    started: str
    error: str = ""
    summary: Summary | None = None

    def fields(self) -> dict[str, Any]:
        run = self.run
        found = {"run_id": run.run_id, "pipeline": run.pipeline, "date": str(run.date or "")}
        found |= {"state": self.state, "created": self.started, "storage": run.settings.storage}
        results = self.summary.model_dump(mode="json") if self.summary else {}
        return results | found | ({"error": self.error} if self.error else {})


def stored_runs(settings: Settings) -> list[StoredRun]:
    """Newest first, and without the trials of sweeps."""
    with ThreadPoolExecutor(16) as pool:
        found = pool.map(lambda name: find(settings, name), _names(settings))
    runs = [it for it in found if it and not it.run.kind.is_trial]
    return sorted(runs, key=lambda it: (it.started, it.run.run_id), reverse=True)


def stored_run(settings: Settings, run_id: str) -> StoredRun:
    if run_id not in (names := _names(settings)) or not (found := find(settings, run_id)):
        others = [name for name in names if name != run_id][-20:]
        raise InputError(f"{settings.name} has no run {run_id!r:.80}. {suggest(run_id, others)}")
    return found


def find(settings: Settings, run_id: str) -> StoredRun | None:
    layout = Layout(settings.storage)
    try:
        run = reuse.find(Run, layout.run(run_id, "run.json"))
    except NotADirectoryError:  # a file of somebody else's
        return None
    if not run or run.settings.name != settings.name:
        return None
    moved = run.settings.model_copy(update={"storage": settings.storage})
    run = run.model_copy(update={"settings": moved})
    activity, attempt = reuse.find(Activity, run.uri(ACTIVITY_FILE)), attempt_of(run)
    began = attempt.started if attempt else activity.time if activity else 0
    started = f"{datetime.datetime.fromtimestamp(began, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"
    if activity and activity.is_finished:
        return StoredRun(
            run, "succeeded", started, summary=reuse.find(Summary, run.uri("summary.json"))
        )
    if is_held(layout, run_id):
        return StoredRun(run, "running", started)
    if error := failures.error_of(run):
        if error.is_cancelled:
            return StoredRun(run, "cancelled", started)
        return StoredRun(run, "failed", started, f"The step {error.step} failed.\n{error.message}")
    if not attempt:
        return StoredRun(run, "unfinished", started)
    return (
        StoredRun(run, "running", started)
        if attempt.is_going
        else StoredRun(run, "failed", started, _KILLED)
    )


def comparison(runs: Sequence[StoredRun]) -> dict[str, dict[str, list[Any]]]:
    """Return their results, and the settings in which they differ, each with a value for a run."""

    def side_by_side(documents: list[dict[str, Any]]) -> dict[str, list[Any]]:
        values = [dict(flat(document)) for document in documents]
        return {key: [it.get(key) for it in values] for each in values for key in each}

    shown = ("state", "date", *_RESULTS)
    results = side_by_side([{k: v for k, v in it.fields().items() if k in shown} for it in runs])
    settings = side_by_side([_as_it_ran(it) for it in runs])
    differing = {key: row for key, row in settings.items() if any(it != row[0] for it in row)}
    return {"results": results, "settings": differing}


def _as_it_ran(stored: StoredRun) -> dict[str, Any]:
    run, defaults = stored.run, stored.summary.defaults if stored.summary else {}
    document = dict(flat(run.settings.model_dump(mode="json")))
    derived = {key: typed(value) for key, value in defaults.items()}
    return document | derived | {"(data)": run.data_snapshot[:8], "(code)": run.code[:8]}


def _names(settings: Settings) -> list[str]:
    return [name for name in storage.children(Layout(settings.storage).runs()) if name[0] != "."]
