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
from tpuflow.components.run_warnings import keep_warnings
from tpuflow.core import progress, storage
from tpuflow.core.dataset import UNSPLIT, Blocks, Card, Dataset
from tpuflow.core.errors import InputError
from tpuflow.core.schema import KEPT, MOLECULE, TARGET, Preprocessing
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
    for text in Dataset.read(to_predict).card.warnings if dataset and to_predict else ():
        progress.warn(text)
    if main.ignored:
        progress.note(
            f"Passed over {main.ignored:,} files that are hidden, of another kind or in no split"
        )
    if truncated := sum(counts.get("truncated", 0) for counts in main.counts.values()):
        keys = "data.length" + " or data.target_length" * (TARGET in main.preprocessing.row.inputs)
        progress.warn(f"{truncated:,} responses do not fit {keys}, and are cut short")
    if run.pipeline != "trial":  # whose warnings are the sweep's
        keep_warnings(run)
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
    wanted = model.spec.preprocessing if model else _inherited(run)
    request = replace(Request.to_train(run.settings, run.tokenizer), layout=run.layout)
    return _claimed(run, _as_begun(run, Order(request, run.data_snapshot, wanted)))


def incoming_order(run: Run, spec: ModelSpec, seen: str) -> Order:
    _check_reads(run, spec)
    request = replace(Request.to_predict(run.settings, run.tokenizer), task=spec.task, seen=seen)
    wanted = spec.preprocessing.model_copy(
        update={"row": row_to_predict(run.settings.predict, spec)}
    )
    return _claimed(run, Order(replace(request, layout=run.layout), run.predict_snapshot, wanted))


def dataset_for(run: Run, dataset: str, model: Model) -> str:
    """Return `dataset`, or the same rows prepared again if the model reads other inputs."""
    if (wanted := model.spec.preprocessing).reads(Dataset.read(dataset).preprocessing):
        return dataset
    _check_reads(run, model.spec)
    request = replace(Request.to_train(run.settings, run.tokenizer), layout=run.layout)
    prepare_dataset(order := _claimed(run, Order(request, run.data_snapshot, wanted)))
    return order.uri


def predicted_rows(dataset: Dataset, split: str) -> int:
    return dataset.source_rows(split) + (
        dataset.rejected if dataset.counts and split == UNSPLIT else 0
    )


def _as_begun(run: Run, order: Order) -> Order:
    """A run that another version began keeps its rows and splits, which this one might change."""
    claimed = storage.children(run.uri(claims.CLAIMS_FOLDER)) if run.run_id else []
    if not claimed or order.name in claimed or not (saved := checkpoints(run)):
        return order
    from tpuflow.components.origin.staging import spec_of  # which imports JAX

    learnt, kept = saved[-1].spec.preprocessing, [KEPT + name for name in order.request.kept]
    for begun in (replace(order, begun_on=name) for name in claimed):
        found = begun.found()
        if not found or "train" not in found.splits or found.preprocessing.row != learnt.row:
            continue
        if spec_of(run, found.preprocessing).preprocessing == learnt and begun.is_done():
            columns = Blocks(run.layout, found.splits["test"]).read(0).column_names
            if [name for name in columns if name.startswith(KEPT)] == kept:
                return begun
    return order


def _claimed(run: Run, order: Order) -> Order:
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
    for text in card.warnings:
        progress.warn(text)
    if card.repeated_id:
        progress.warn(
            f"data.id: several rows have the id {card.repeated_id!r:.80}, so their "
            "predictions cannot be told apart"
        )
    if copies := card.copies.get("test"):
        progress.warn(f"{copies:,} test rows have the same inputs as a row in train")


def _inherited(run: Run) -> Preprocessing | None:
    """Text and molecules may come in rows of any length, but other inputs must keep their shape."""
    if not run.origin or run.origin.format != "tpuflow":
        return None
    earlier = open_model(run.origin.location).spec.preprocessing
    if (molecule := earlier.row.inputs.get(MOLECULE)) and not molecule.vocabulary:  # no stereo
        return earlier
    return earlier if Request.to_train(run.settings).form == TABLE else None


def _check_training(run: Run, uri: str, dataset: Dataset) -> ModelSpec:
    from tpuflow.components.origin import staging  # which imports JAX
    from tpuflow.components.train.checks import check_trainable

    spec = staging.spec_of(run, dataset.preprocessing)  # refuses a model that does not suit
    check_trainable(run, spec)
    _check_champion(run, uri)
    if saved := checkpoints(run):
        _check_same_data(run, saved[-1].spec.preprocessing, spec.preprocessing)
    elif run.origin:
        staging.stage(run.layout, run.origin, spec)
    if not dataset.rows("validation"):
        progress.note("There are no validation rows, so the last checkpoint is the model")
    return spec


def _check_same_data(run: Run, then: Preprocessing, now: Preprocessing) -> None:
    if then.model_dump(exclude={"table", "lookups"}) != now.model_dump(
        exclude={"table", "lookups"}
    ):
        raise InputError(
            f"run id: the data that {run.run_id} began on is no longer prepared, and this version "
            "of tpuflow reads it otherwise. Use a new run id."
        )


def _check_champion(run: Run, dataset: str) -> None:
    """Learn now, and not after training, if the two cannot be compared."""
    import jax

    from tpuflow.components.engine.loading import load_model
    from tpuflow.components.engine.probing import has_other_code
    from tpuflow.core.sharding import make_mesh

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
            if not storage.is_file(score_uri(run, model, rows)) and has_other_code(model.spec):
                load_model(
                    model,
                    make_mesh({"data": 1, "fsdp": 1, "tensor": 1}, jax.local_devices()[:1]),
                    "float32",
                )
        except InputError as error:
            raise InputError(
                f"name: the champion of {registry.name!r} cannot read this data, so no new model "
                f"could be compared with it. Choose another name. ({error})"
            ) from None
