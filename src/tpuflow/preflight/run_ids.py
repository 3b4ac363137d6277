"""Whether a run may take an id that has been used before. Nothing here writes."""

import posixpath
from typing import Any

from tpuflow.checkpoints.catalogue import resumable_checkpoints
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.data.preparing import UNREAD_BY_NAME
from tpuflow.inference import units
from tpuflow.runs import sweep_space
from tpuflow.runs.artifacts import Run
from tpuflow.runs.recipe import check_same_recipe, recipe_of
from tpuflow.runs.registry import Registry

NEW_ID = "Use a new run id."
# These say how predictions are made or stored meanwhile, and not what they hold.
_FREE = {"source", "model", "batch_size", "accelerator", "shard_rows", "mesh"}
_READING = {"id", "text", "label", "encoding", "columns", "missing", "sheet"}


def check_id(run: Run) -> Run | None:
    """Return the run that had this id. This much is known before any data is looked at."""
    run.folder.check_free("run id", NEW_ID)
    if not (before := Run.find(run.uri("run.json"))):
        return None
    if before.pipeline != run.pipeline:
        what = f"a run of the {before.pipeline} pipeline"
    elif before.settings.name != run.settings.name:
        what = f"a run of {before.settings.name}, which shares this storage"
    elif before.is_rehearsal != run.is_rehearsal:
        what = "a rehearsal" if before.is_rehearsal else "a real run"
    else:
        return before
    raise InputError(f"run id: {run.run_id} is {what}. {NEW_ID}")


def going_on(run: Run) -> Run:
    """Return the run, with the folder that its predictions go to."""
    before = check_id(run)
    resumable_checkpoints(run)
    if before and storage.children(run.uri("trials")):
        check_same_recipe(recipe_of(before), run)
        if (
            sweep_space.trials(run.settings)[: len(done := sweep_space.trials(before.settings))]
            != done
        ):
            raise InputError(f"sweep.space: the sweep {run.run_id} had other trials. {NEW_ID}")
    Registry.of(run.settings).check_free()
    if not run.kind.predicts:
        return run
    run = run.model_copy(update={"edition": before.edition if before else ""})
    if before and run.kind.trains and units.finished(run):
        check_same_recipe(recipe_of(before), run)
        if (steps := run.settings.train.steps) and steps != before.settings.train.steps:
            run = run.model_copy(update={"edition": f"@{steps}"})
        elif (epochs := run.settings.train.epochs) and epochs != before.settings.train.epochs:
            run = run.model_copy(update={"edition": f"@{epochs:g}-epochs"})
        elif run.settings.train.patience != before.settings.train.patience:
            raise units.finished_otherwise(run, "with another train.patience")
    run.predictions.check_free("run id", NEW_ID)
    if units.finished(run):
        if not before:
            raise units.finished_otherwise(run, "by a run that has been removed")
        then, now = _asked(before), _asked(run)
        if differing := next((key for key in now if now[key] != then[key]), ""):
            raise units.finished_otherwise(run, f"with another {differing}")
    return run


def _asked(run: Run) -> dict[str, Any]:
    """All that decides what a run's predictions hold."""
    predict, data = run.settings.predict, run.settings.data
    asked: dict[str, Any] = {
        "model": posixpath.basename(run.model),
        # The files of a finished incremental run may since have left, and others come.
        "predict.source": predict.source if predict.incremental else run.predict_snapshot,
        "data.source": "" if predict.source else run.data_snapshot,
    }
    reading = _READING if predict.source else {key for key, _ in data} - UNREAD_BY_NAME
    asked |= {f"predict.{key}": value for key, value in predict if key not in _FREE}
    asked["predict.top_k"] = predict.top_k if predict.temperature else predict.listed_items
    return asked | {f"data.{key}": value for key, value in data if key in reading}
