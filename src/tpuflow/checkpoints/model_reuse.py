"""Lets a run use the model of an earlier one with the same data, settings and code."""

from tpuflow.checkpoints.catalogue import begun_steps, model_damage
from tpuflow.core import progress, storage
from tpuflow.core.manifests import Manifest
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Exported, Run, Trained
from tpuflow.runs.metrics_log import METRICS_FILE, VALIDATION_FILE
from tpuflow.runs.recipe import recipe_of
from tpuflow.runs.registry import open_model

_BEGUN = "begun-as"
# Settings outside the recipe. They move the weights a little, or say what the run is to measure.
_SETTINGS = {
    "name": True,
    "accelerator": True,
    "train": True,
    "checkpoint": {"every_steps"},
    "promote": {"metric"},
}


class Training(Manifest):
    FORMAT = "training"

    run_id: str
    version: str
    step: int
    validation: dict[str, float]
    weights_sha256: str
    last_step: int = 0


def offer(run: Run, trained: Trained, exported: Exported) -> None:
    """Not a run that has gone on with other settings or code, for a fresh one would differ."""
    name = _name(run, trained.span)
    if not storage.is_file(run.uri(_BEGUN)) or storage.read(run.uri(_BEGUN)) != name.encode():
        return
    training = Training(
        run_id=run.run_id,
        version=exported.uri.rpartition("/")[2],
        step=exported.step,
        validation=exported.validation,
        weights_sha256=trained.weights_sha256,
        last_step=trained.steps,
    )
    training.write(run.result("trainings", name))
    if run.settings.model.init_from == "champion":  # which this model may be by the next run
        name = _name(run, trained.span, open_model(exported.uri).identity)
        training.write(run.result("trainings", name))


def earlier_training(run: Run, span: str) -> Trained | None:
    """A run that has begun to train goes on with that."""
    if begun_steps(run):
        return None
    storage.write(run.uri(_BEGUN), (name := _name(run, span)).encode())
    if not (earlier := reuse.find(Training, run.result("trainings", name))):
        return None
    if model_damage(uri := run.model_uri(earlier.version)):
        return None
    progress.note(
        f"The run {earlier.run_id} had the same data, settings and code: its model is used"
    )
    take_metrics(run, earlier.run_id)
    return Trained(
        status="reused",
        execution=run.execution,
        steps=earlier.last_step or run.settings.train.total_steps,
        resumed_from_step=0,
        weights_sha256=earlier.weights_sha256,
        model=Exported(status="reused", uri=uri, step=earlier.step, validation=earlier.validation),
    )


def take_metrics(run: Run, run_id: str) -> None:
    for name in (METRICS_FILE, VALIDATION_FILE) if run_id != run.run_id else ():
        if storage.is_file(log := run.layout.run(run_id, name)):
            storage.copy(log, run.uri(name))


def _name(run: Run, span: str, pretrained: str = "") -> str:
    # As they were given: the plan may choose otherwise, at other prices or with no compiler.
    chosen = (run.unplanned or run.settings).model_dump(include=_SETTINGS)  # type: ignore[arg-type]
    pretrained = pretrained or (run.pretrained.identity if run.pretrained else "")
    recipe = recipe_of(run) | {"data.window_days": None}  # whose effect is in the rest
    return reuse.key(run.code, run.own_code, recipe, chosen, pretrained, span)
