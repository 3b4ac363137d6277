"""Checks new data against what a model was trained on, before any chip is asked for."""

from collections.abc import Iterable, Sequence

from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.data.drift.comparing import shifts_in
from tpuflow.data.drift.profiling import statistics_of
from tpuflow.data.drift.sampling import sample_of
from tpuflow.preflight.orders import dataset_for
from tpuflow.runs import notices
from tpuflow.runs.artifacts import Run
from tpuflow.runs.dataset import UNSPLIT, Dataset
from tpuflow.runs.registry import ModelManifest, Registry, open_model
from tpuflow.runs.statistics import Shift, Statistics, measures
from tpuflow.runs.warnings import keep_warnings

SHOWN = 10


def of_training(run: Run, dataset: str) -> list[Shift]:
    """Against the champion's training data."""
    registry = Registry.of(run.settings)
    if run.settings.data.drift == "ignore" or not (champion := registry.champion()):
        return []
    manifest = _manifest(uri := registry.uri(champion.version))
    if not manifest.statistics or manifest.lineage.dataset == dataset.split("/")[-2]:
        return []
    try:
        rows = Dataset.read(dataset_for(run, dataset, open_model(uri)))
    except InputError:
        if not run.kind.has_trials:  # each of which says for itself that the two cannot meet
            raise
        return []
    if manifest.lineage.data == run.data_snapshot and not rows.span and not manifest.lineage.span:
        return []
    # Under `data.time`, the newest rows are held out.
    samples = (sample_of(run.layout, rows, split) for split in rows.splits)
    return _worst(
        shift for each in samples for shift in shifts_in(each, manifest.statistics, "data.source")
    )


def of_incoming(run: Run, incoming: Dataset, model: str, dataset: str = "") -> list[Shift]:
    """Against a stored model's training data, or else the `dataset` to be trained on."""
    if run.settings.data.drift == "ignore":
        return []
    sample = sample_of(run.layout, incoming, UNSPLIT)
    if not (sample.numbers or sample.categories):
        return []
    known: Statistics = (
        _manifest(model).statistics
        if model
        else statistics_of(sample_of(run.layout, Dataset.read(dataset), "train"))
    )
    if not known:
        progress.note("The model has no statistics of its training data, so this is not checked")
    return _worst(shifts_in(sample, known, "predict.source"))


def act_on(run: Run, shifts: Sequence[Shift]) -> None:
    """Report them, and stop the run where `data.drift` says so."""
    if not shifts or run.kind.is_trial:
        return
    mode, lines = run.settings.data.drift, [str(shift) for shift in shifts[:SHOWN]]
    lines += [f"and {len(shifts) - SHOWN:,} more columns"] * (len(shifts) > SHOWN)
    notices.post(run, "drift", "\n".join(lines), drift=dict(measures(shifts)))
    stopping = [it for it in shifts if mode == "stop" or (mode == "auto" and it.is_gross)]
    if not stopping:
        for line in lines:
            progress.warn(line)
        return
    fix = "Mend or remove that data. If it is right, set data.drift to warn"
    if any(shift.source == "data.source" for shift in stopping):
        fix += ", or retire the champion with `tpuflow models retire`"
    keep_warnings(run)
    raise InputError("".join(f"{shift}.\n" for shift in stopping[:SHOWN]) + f"{fix}.")


def _manifest(uri: str) -> ModelManifest:
    return ModelManifest.of(uri)


def _worst(shifts: Iterable[Shift]) -> list[Shift]:
    """One for each column, the gross ones first."""
    found = dict[str, Shift]()
    for shift in sorted(shifts, key=lambda it: (it.is_gross, it.measure), reverse=True):
        found.setdefault(shift.column, shift)
    return list(found.values())
