"""Finds the test rows on which a new model and the champion can meet: those neither has seen."""

from tpuflow.data.history import met_before, seen_by
from tpuflow.data.preparing import NoTestRows
from tpuflow.preflight.orders import dataset_for, dataset_without
from tpuflow.runs.artifacts import Contest, Run
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.registry import Promotion, Registry, open_model


def contest_with(run: Run, dataset: str, promotion: Promotion) -> Contest:
    """`dataset` already lacks what the new model's own ancestors have seen."""
    champion = Registry.of(run.settings).uri(promotion.version)
    model, seen = open_model(champion), seen_by(champion)
    theirs = dataset_for(run, dataset, model)
    read = Dataset.read(theirs)
    is_known = seen.is_complete and bool(read.splitting)
    if len(barred := met_before(seen, run.layout, read, "test")):
        try:
            ours = dataset_without(run, dataset, barred)
            theirs = ours if theirs == dataset else dataset_without(run, dataset, barred, model)
        except NoTestRows:
            return Contest(champion=champion, seen_rows=read.source_rows("test"))
    else:
        ours = dataset
    rows = Dataset.read(theirs).source_rows("test")
    return Contest(
        champion=champion,
        ours=ours,
        theirs=theirs,
        rows=rows,
        seen_rows=read.source_rows("test") - rows,
        other_columns=tuple(sorted(_columns(read) - _columns(Dataset.read(dataset)))),
        is_known=is_known,
    )


def _columns(dataset: Dataset) -> set[str]:
    return {name for column in dataset.preprocessing.row.inputs.values() for name in column.sources}
