"""The prepare step."""

from tpuflow.components.handoffs import Prepared, Run, status
from tpuflow.components.prepare.dataset import prepare_dataset
from tpuflow.components.prepare.sources.contract import Request
from tpuflow.components.registry import Model, Registry, open_model
from tpuflow.core import progress
from tpuflow.core.dataset import UNSPLIT, Dataset
from tpuflow.core.errors import InputError
from tpuflow.core.schema import Schema
from tpuflow.core.settings import SPLITS
from tpuflow.models.spec import specify


def prepare(run: Run) -> Prepared:
    settings, training = run.settings, run.pipeline != "predict"
    wanted = open_model(run.model).spec.preprocessing.row if run.model else None
    dataset = to_predict = ""
    rows, made = dict[str, int](), False
    if run.data_snapshot:
        dataset, made = _prepare(run, None if training else wanted, predicting=False)
        found = Dataset.read(dataset)
        rows = {split: found.rows(split) for split in SPLITS} | {"rejected": found.rejected}
        wanted = wanted or found.preprocessing.row
        if training:
            specify(settings, found.preprocessing)  # refuses a model that does not suit the data
            _check_champion(run, dataset)
            if not rows["validation"]:
                progress.note("There are no validation rows, so the last checkpoint is the model")
    if run.predict_snapshot:
        to_predict, made_too = _prepare(run, wanted, predicting=True)
        incoming, made = Dataset.read(to_predict), made or made_too
        rows["predict"] = incoming.rows(UNSPLIT)
        rows.setdefault("rejected", incoming.rejected)
    main = Dataset.read(dataset or to_predict)
    if main.ignored:
        progress.note(
            f"Passed over {main.ignored:,} files that are hidden, not images or in no split"
        )
    return Prepared(
        status=status(made),
        dataset=dataset,
        to_predict=to_predict,
        rows=rows,
        ignored_files=main.ignored,
        inputs=main.preprocessing.row.describe(),
    )


def dataset_for(run: Run, dataset: str, model: Model, predicting: bool) -> str:
    """Return `dataset`, or the same rows prepared again if the model reads another shape."""
    wanted = model.spec.preprocessing.row
    if Dataset.read(dataset).preprocessing.row == wanted:
        return dataset
    return _prepare(run, wanted, predicting)[0]


def _prepare(run: Run, wanted: Schema | None, predicting: bool) -> tuple[str, bool]:
    if predicting:
        return prepare_dataset(Request.to_predict(run.settings), run.predict_snapshot, wanted)
    return prepare_dataset(Request.to_train(run.settings), run.data_snapshot, wanted)


def _check_champion(run: Run, dataset: str) -> None:
    """Learn now, and not after training, if the two cannot be compared."""
    registry = Registry.of(run.settings)
    if champion := registry.champion():
        model = open_model(registry.uri(champion.version))
        try:
            dataset_for(run, dataset, model, predicting=False)
        except InputError as error:
            raise InputError(
                f"name: the champion of {registry.name!r} cannot read this data, so no new model "
                f"could be compared with it. Choose another name. ({error})"
            ) from None
