"""The datasets that a run asks for: to train on, to predict, and to score another model on."""

from dataclasses import replace

import numpy as np

from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.schema import KEPT, Preprocessing
from tpuflow.data.blocks import Blocks
from tpuflow.data.history import met_before, seen_by
from tpuflow.data.prediction_rows import row_to_predict
from tpuflow.data.preparing import DatasetOrder, NoTestRows, prepare_dataset
from tpuflow.data.sources.contract import Request
from tpuflow.data.splitting.rule import Moves
from tpuflow.inference.ledger import seen_files
from tpuflow.models.spec import ModelSpec
from tpuflow.runs import claims
from tpuflow.runs.artifacts import Run
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.frozen_models import stored_models
from tpuflow.runs.registry import Model, open_model


def main_order(run: Run) -> DatasetOrder:
    """The data to train on, or in the predict pipeline the data to predict."""
    model = None if run.kind.trains else open_model(run.model)
    if model and run.predict_snapshot:
        return incoming_order(run, model.spec, seen_files(run, model))
    wanted = model.spec.preprocessing if model else _inherited(run)
    return _claimed(run, _as_begun(run, DatasetOrder(_to_train(run), run.data_snapshot, wanted)))


def unseen_order(run: Run) -> tuple[DatasetOrder, bool]:
    """Prepare the main order, without the held-out rows that `model.init_from` or a frozen model,
    such as a teacher, was trained on. Return it, and whether it had to be made."""
    order = main_order(run)
    made = prepare_dataset(order)
    barred, blamed = np.zeros(0, np.uint64), ""
    for key, uri in _trained_before(run).items():
        if not (seen := seen_by(uri)).is_complete:
            progress.warn(
                f"{key} has no record of all that it was trained on. If test rows are among "
                "that, the metrics are too good, and so is the baseline"
            )
        met = met_before(seen, run.layout, Dataset.read(order.uri), "validation", "test")
        barred, blamed = np.union1d(barred, met), key if len(met) else blamed
    if not len(barred):
        return order, made
    order = _claimed(run, replace(order, barred=Moves(barred=barred)))
    try:
        return order, prepare_dataset(order) or made
    except NoTestRows:
        raise InputError(
            f"{blamed}: it was trained on every test row, or on its copy or group, so no "
            "score could be believed. Remove it to train anew, or add new rows."
        ) from None


def _trained_before(run: Run) -> dict[str, str]:
    frozen = stored_models(run.settings) if run.kind.trains else {}
    uris = {f"the frozen model {name}": model.uri for name, model in frozen.items()}
    if run.pretrained and run.pretrained.format == "tpuflow":
        uris["model.init_from"] = run.pretrained.location
    return uris


def incoming_order(run: Run, spec: ModelSpec, seen: str) -> DatasetOrder:
    _check_reads(run, spec)
    request = replace(Request.to_predict(run.settings, run.tokenizer), task=spec.task, seen=seen)
    wanted = spec.preprocessing.model_copy(
        update={"row": row_to_predict(run.settings.predict, spec)}
    )
    return _claimed(
        run, DatasetOrder(replace(request, layout=run.layout), run.predict_snapshot, wanted)
    )


def dataset_for(run: Run, dataset: str, model: Model) -> str:
    """Return `dataset`, or the same rows prepared again if the model reads other inputs."""
    if model.spec.preprocessing.reads(Dataset.read(dataset).preprocessing):
        return dataset
    _check_reads(run, model.spec)
    return dataset_without(run, dataset, np.zeros(0, np.uint64), model)


def dataset_without(run: Run, dataset: str, barred: np.ndarray, model: Model | None = None) -> str:
    """Prepare it again with fewer held-out rows, perhaps as another model reads it."""
    order = unseen_order(run)[0]
    order = replace(order, barred=Moves(barred=np.union1d(order.barred.barred, barred)))
    if model:
        request = replace(order.request, like=Dataset.read(dataset).splitting)
        order = replace(order, request=request, model=model.spec.preprocessing, begun_on="")
    prepare_dataset(_claimed(run, order))
    return order.uri


def _to_train(run: Run) -> Request:
    return replace(
        Request.to_train(run.settings, run.tokenizer),
        layout=run.layout,
        window=run.window,
        longest=run.longest,
        liked_above=run.settings.task_options.liked_above,
        framing=run.pretrained.framing if run.pretrained else None,
    )


def _as_begun(run: Run, order: DatasetOrder) -> DatasetOrder:
    """A run that another version began keeps its rows and splits, which this one might change."""
    claimed = storage.children(run.uri(claims.CLAIMS_FOLDER)) if run.run_id else []
    if not claimed or order.name in claimed or not (saved := checkpoints(run)):
        return order
    from tpuflow.checkpoints.pretrained.staging import spec_of  # which imports JAX

    learnt, kept = saved[-1].spec.preprocessing, [KEPT + name for name in order.request.carried]
    for begun in (replace(order, begun_on=name) for name in claimed):
        found = begun.found()
        if not found or "train" not in found.splits or found.preprocessing.row != learnt.row:
            continue
        if spec_of(run, found.preprocessing).preprocessing == learnt and begun.is_done():
            columns = Blocks(run.layout, found.splits["test"]).read(0).column_names
            if [name for name in columns if name.startswith(KEPT)] == kept:
                return begun
    return order


def _claimed(run: Run, order: DatasetOrder) -> DatasetOrder:
    claims.claim(run, order.name)
    return order


def _check_reads(run: Run, spec: ModelSpec) -> None:
    if spec.processor != Request.to_train(run.settings).processor.name:
        shown = spec.preprocessing.row.describe()
        raise InputError(f"The model reads {shown}, which this task's data is not.")


def _inherited(run: Run) -> Preprocessing | None:
    if not run.pretrained or run.pretrained.format != "tpuflow":
        return None
    earlier = open_model(run.pretrained.location).spec.preprocessing
    return Request.to_train(run.settings).processor.inherited(earlier)
