"""The prepare step."""

from dataclasses import replace

from tpuflow.components.checkpoint.catalogue import checkpoints
from tpuflow.components.clean import claims
from tpuflow.components.evaluate.scores import score_uri
from tpuflow.components.handoffs import Prepared, Run, status
from tpuflow.components.predict.ledger import seen_files
from tpuflow.components.predict.reading import row_to_predict
from tpuflow.components.prepare.dataset import Order, prepare_dataset
from tpuflow.components.prepare.sources.contract import Request
from tpuflow.components.registry import Model, Registry, open_model
from tpuflow.core import progress, storage
from tpuflow.core.dataset import UNSPLIT, Card, Dataset
from tpuflow.core.errors import InputError
from tpuflow.core.schema import TARGET, Schema
from tpuflow.core.settings import SPLITS
from tpuflow.models.catalogue import TABLE
from tpuflow.models.spec import ModelSpec


def prepare(run: Run) -> Prepared:
    dataset = to_predict = ""
    spec = open_model(run.model).spec if run.model else None
    rows, made = dict[str, int](), False
    if run.data_snapshot:
        order = main_order(run)
        dataset, made = order.uri, prepare_dataset(order)
        found = Dataset.read(dataset)
        rows = {split: found.source_rows(split) for split in SPLITS} | {"rejected": found.rejected}
        if run.pipeline == "sweep" and not found.rows("validation"):
            raise InputError(
                "data.validation_share: a sweep picks on validation, which has no rows. Raise it."
            )
        if run.pipeline not in ("predict", "sweep"):  # whose trials check themselves
            trained = _check_training(run, dataset, found)
            spec = spec or trained
    # In a train run, the predict step finds the new files, for they depend on the promotion.
    is_later = run.pipeline != "predict" and run.settings.predict.incremental
    if spec and run.predict_snapshot and not is_later:
        order = main_order(run) if run.pipeline == "predict" else incoming_order(run, spec, "")
        to_predict, made = order.uri, prepare_dataset(order) or made
        incoming = Dataset.read(to_predict)
        rows["predict"] = predicted_rows(incoming, UNSPLIT)
        rows.setdefault("rejected", incoming.rejected)
    main = Dataset.read(dataset or to_predict)
    _tell_of(main.card)
    if main.ignored:
        progress.note(
            f"Passed over {main.ignored:,} files that are hidden, of another kind or in no split"
        )
    if truncated := sum(counts.get("truncated", 0) for counts in main.counts.values()):
        keys = "data.length" + " or data.target_length" * (TARGET in main.preprocessing.row.inputs)
        progress.note(f"Warning: {truncated:,} responses do not fit {keys}, and are cut short")
    return Prepared(
        status=status(made),
        dataset=dataset,
        to_predict=to_predict,
        rows=rows,
        ignored_files=main.ignored,
        inputs=main.preprocessing.row.describe(),
        tokens={split: counts["tokens"] for split, counts in main.counts.items()},
        card=main.card,
    )


def main_order(run: Run) -> Order:
    """The data to train on, or in the predict pipeline the data to predict."""
    model = open_model(run.model) if run.pipeline == "predict" else None
    if model and run.predict_snapshot:
        return incoming_order(run, model.spec, seen_files(run, model))
    wanted = model.spec.preprocessing.row if model else _inherited_row(run)
    return _claimed(run, Request.to_train(run.settings, run.tokenizer), run.data_snapshot, wanted)


def incoming_order(run: Run, spec: ModelSpec, seen: str) -> Order:
    _check_reads(run, spec)
    request = replace(Request.to_predict(run.settings, run.tokenizer), task=spec.task, seen=seen)
    return _claimed(run, request, run.predict_snapshot, row_to_predict(run.settings.predict, spec))


def dataset_for(run: Run, dataset: str, model: Model) -> str:
    """Return `dataset`, or the same rows prepared again if the model reads other inputs."""
    wanted = model.spec.preprocessing.row
    if Dataset.read(dataset).preprocessing.row == wanted:
        return dataset
    _check_reads(run, model.spec)
    order = _claimed(run, Request.to_train(run.settings, run.tokenizer), run.data_snapshot, wanted)
    prepare_dataset(order)
    return order.uri


def predicted_rows(dataset: Dataset, split: str) -> int:
    return dataset.source_rows(split) + (
        dataset.rejected if dataset.counts and split == UNSPLIT else 0
    )


def _claimed(run: Run, request: Request, snapshot: str, wanted: Schema | None) -> Order:
    order = Order(request, snapshot, wanted)
    claims.claim(run, order.name)
    return order


def _check_reads(run: Run, spec: ModelSpec) -> None:
    if spec.form != Request.to_train(run.settings).form:
        shown = spec.preprocessing.row.describe()
        raise InputError(f"The model reads {shown}, which this task's data is not.")


def _tell_of(card: Card) -> None:
    left_out = [f"{name} ({why})" for name, why in card.left_out.items()]
    if left_out:
        progress.note(f"Not learnt from, unless data.input says so: {', '.join(left_out):.1000}")
    if card.repeated_id:
        progress.note(
            f"Warning: data.id: several rows have the id {card.repeated_id!r:.80}, so their "
            "predictions cannot be told apart"
        )
    if copies := card.copies.get("test"):
        progress.note(f"Warning: {copies:,} test rows have the same inputs as a row in train")


def _inherited_row(run: Run) -> Schema | None:
    """Text and molecules may come in rows of any length, but other inputs must keep their shape."""
    if (
        run.origin
        and run.origin.format == "tpuflow"
        and Request.to_train(run.settings).form == TABLE
    ):
        return open_model(run.origin.location).spec.preprocessing.row
    return None


def _check_training(run: Run, uri: str, dataset: Dataset) -> ModelSpec:
    from tpuflow.components.origin import staging  # which imports JAX
    from tpuflow.components.train.checks import check_trainable

    spec = staging.spec_of(run, dataset.preprocessing)  # refuses a model that does not suit
    check_trainable(run, spec)
    _check_champion(run, uri)
    if run.origin and not checkpoints(run):
        staging.stage(run.layout, run.origin, spec)
    if not dataset.rows("validation"):
        progress.note("There are no validation rows, so the last checkpoint is the model")
    return spec


def _check_champion(run: Run, dataset: str) -> None:
    """Learn now, and not after training, if the two cannot be compared."""
    from tpuflow.components.engine.network import weight_shapes  # which imports JAX

    registry = Registry.of(run.settings)
    if champion := registry.champion():
        model = open_model(registry.uri(champion.version))
        try:
            if (model.spec.task, model.spec.preprocessing.row.tokenizer) != (
                run.settings.task,
                run.tokenizer,
            ):
                raise InputError("It has another tokenizer, or another task.")
            if run.settings.promote.metric in model.spec.make_task().lacks:
                raise InputError(f"It has no {run.settings.promote.metric}.")
            rows = Dataset.read(dataset_for(run, dataset, model))
            if not storage.is_file(score_uri(run, model, rows)):
                weight_shapes(model.spec)  # a class of the user's own may have changed since
        except InputError as error:
            raise InputError(
                f"name: the champion of {registry.name!r} cannot read this data, so no new model "
                f"could be compared with it. Choose another name. ({error})"
            ) from None
