"""A run's checkpoints, as their manifests describe them."""

from collections.abc import Mapping, Sequence

from tpuflow.checkpoints.files import file_damage
from tpuflow.config.settings import Settings, TrainSettings
from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import DamagedManifest, Manifest
from tpuflow.models.catalogue import judged_metric
from tpuflow.models.spec import ModelSpec
from tpuflow.runs import bases
from tpuflow.runs.artifacts import Run
from tpuflow.runs.bases import Base
from tpuflow.runs.recipe import Recipe, check_same_recipe
from tpuflow.runs.registry import Model, TaskProbe, open_model


class Checkpoint(Manifest):
    FORMAT = "checkpoint"
    FORMAT_VERSION = 2

    step: int
    planned_steps: int
    recipe: Recipe
    spec: ModelSpec
    checksums: dict[str, dict[str, int]]
    files: dict[str, str] = {}
    # None for one that was saved by the clock or to leave: the best must not depend on chance.
    validation: dict[str, float] | None
    probe: tuple[float, ...] = ()
    task_probe: TaskProbe | None = None
    stale: int = 0  # validations in a row that have brought no gain
    base: Base | None = None  # LoRA's frozen weights, which are then not among its own

    def is_last(self, train: TrainSettings) -> bool:
        return self.step == train.total_steps or train.has_waited(self.stale)

    def model(self, run: Run) -> Model:
        arrays = arrays_uri(run, self.step)
        lookups = run.layout.lookups(self.spec.preprocessing.lookups)
        model = Model(spec=self.spec, checksums=self.checksums["weights"], arrays=arrays)
        if base := self.base:
            folder = bases.arrays_uri(run.layout, base.name)
            model = model.model_copy(update={"base": base.checksums, "base_arrays": folder})
        uri = run.model_uri(f"{run.run_id}-{model.identity[:8]}")
        probes = {"probe": self.probe, "task_probe": self.task_probe}
        return model.model_copy(update={"lookups": lookups, "uri": uri, **probes})


def checkpoint_uri(run: Run, step: int, *path: str) -> str:
    return run.uri("checkpoints", str(step), *path)


def arrays_uri(run: Run, step: int) -> str:
    return checkpoint_uri(run, step, "arrays")


def manifest_uri(run: Run, step: int) -> str:
    return checkpoint_uri(run, step, "manifest.json")


def damage_uri(run: Run, step: int) -> str:
    return checkpoint_uri(run, step, "damaged")


def begun_steps(run: Run) -> list[int]:
    names = storage.children(run.uri("checkpoints"))
    return sorted(int(name) for name in names if name.isascii() and name.isdigit())


def survey(run: Run) -> dict[int, Checkpoint | str]:
    """Return each that was written to the end, or what is known to be wrong with it."""
    surveyed: dict[int, Checkpoint | str] = {}
    for step in begun_steps(run):
        try:
            if storage.is_file(damage_uri(run, step)):
                surveyed[step] = storage.read(damage_uri(run, step)).decode(errors="replace")
            elif found := Checkpoint.find(manifest_uri(run, step)):
                surveyed[step] = found
        except DamagedManifest:
            surveyed[step] = f"The manifest {manifest_uri(run, step)} is damaged."
    return surveyed


def checkpoints(run: Run) -> list[Checkpoint]:
    """Return those that are not known to be damaged, oldest first."""
    return [found for found in survey(run).values() if isinstance(found, Checkpoint)]


def damage_of(run: Run, checkpoint: Checkpoint) -> str:
    """Read all of a checkpoint, and say what is wrong with it, if anything."""
    uri = arrays_uri(run, checkpoint.step)
    return file_damage(uri, checkpoint.files) or _array_damage(uri, checkpoint.checksums)


def base_damage(run: Run, base: Base) -> str:
    return _array_damage(bases.arrays_uri(run.layout, base.name), {"weights": base.checksums})


def set_aside(run: Run, step: int, damage: str) -> None:
    storage.write(damage_uri(run, step), damage.encode())
    progress.note(f"{damage} That checkpoint is set aside.")


def resumable_checkpoints(run: Run) -> list[Checkpoint]:
    """Return the checkpoints, or refuse settings or data that would make this another run."""
    if saved := checkpoints(run):
        check_same_recipe(saved[-1].recipe, run)
        if saved[-1].step > (run.settings.train.steps or saved[-1].step):
            raise InputError(
                f"train.steps: the run {run.run_id} has already reached step {saved[-1].step}. "
                "Ask for at least that many, or use a new run id."
            )
    return saved


def steps_done(run: Run) -> int:
    """A run that has stopped early has none left."""
    train, saved = run.settings.train, checkpoints(run)
    return (train.total_steps if saved[-1].is_last(train) else saved[-1].step) if saved else 0


def merit(metrics: Mapping[str, float], spec: ModelSpec, settings: Settings) -> tuple[float, float]:
    """The lower loss wins a tie."""
    name, metric = judged_metric(settings, spec.preprocessing.metric)
    return metric.sign * metrics.get(name, 0), -metrics.get("loss", 0)


def best_of(saved: Sequence[Checkpoint], settings: Settings) -> Checkpoint | None:
    """Return the best on validation, and of equals the later."""
    return max(
        (checkpoint for checkpoint in saved if checkpoint.validation is not None),
        key=lambda found: (merit(found.validation or {}, found.spec, settings), found.step),
        default=None,
    )


def best_checkpoint(run: Run) -> Checkpoint:
    if best := best_of(checkpoints(run), run.settings):
        return best
    raise InputError(
        f"{run.uri('checkpoints')} holds no whole checkpoint with a score. Run again with this id."
    )


def remove_checkpoint(run: Run, step: int) -> None:
    # The manifest first, so that half a checkpoint never looks whole.
    run.folder.remove(f"checkpoints/{step}/manifest.json")
    run.folder.remove(f"checkpoints/{step}")


def prune(run: Run) -> None:
    """Keep the latest few, and the best. One that is known to be damaged counts as neither."""
    surveyed = survey(run)
    saved = [found for found in surveyed.values() if isinstance(found, Checkpoint)]
    kept, best = saved[-run.settings.checkpoint.keep :], best_of(saved, run.settings)
    for step, found in surveyed.items():
        if kept and step < kept[0].step and found is not best:
            remove_checkpoint(run, step)


def model_damage(uri: str) -> str:
    """Read all of a stored model's weights, and say what is wrong with them, if anything."""
    try:
        folders = open_model(uri).folders.items()
        found = (_array_damage(folder, {"weights": sums}) for folder, sums in folders)
        return next(filter(None, found), "")
    except InputError as error:
        return str(error)


def _array_damage(uri: str, checksums: Mapping[str, Mapping[str, int]]) -> str:
    from tpuflow.checkpoints import chunks, damage  # which take long to import

    try:
        chunks.verify(uri, checksums)
    except damage.DamagedArrays as error:
        return str(error)
    return ""
