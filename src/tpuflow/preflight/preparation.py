"""The prepare step."""

from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.config import sources
from tpuflow.config.settings import SPLITS
from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.schema import TARGET, TEXT, Preprocessing
from tpuflow.data.preparing import prepare_dataset
from tpuflow.inference.scores import score_uri
from tpuflow.models.catalogue import judged_metric, task_entry
from tpuflow.models.spec import ModelSpec
from tpuflow.preflight import drift
from tpuflow.preflight.contest import contest_with
from tpuflow.preflight.defaults import chosen_for
from tpuflow.preflight.orders import incoming_order, main_order, unseen_order
from tpuflow.runs.artifacts import Prepared, Run, status
from tpuflow.runs.dataset import UNSPLIT, Card, Dataset
from tpuflow.runs.registry import Registry, open_model
from tpuflow.runs.statistics import Shift
from tpuflow.runs.warnings import keep_warnings


def prepare(run: Run) -> Prepared:
    dataset = to_predict = ""
    spec = open_model(run.model).spec if run.model else None
    rows, made = dict[str, int](), False
    chosen, defaults, epochs, scores_start = dict[str, int](), dict[str, str](), 0.0, False
    shifts, span = list[Shift](), ""
    if run.data_snapshot:
        order, made = unseen_order(run)
        found = Dataset.read(dataset := order.uri)
        rows = {split: found.source_rows(split) for split in SPLITS} | {"rejected": found.rejected}
        rows |= {"unlearnt": found.unlearnt} if found.unlearnt else {}
        if run.kind.has_trials and not found.rows("validation"):
            raise InputError(
                "data.validation_share: a sweep picks on validation, which has no rows. Raise it."
            )
        if run.kind.trains and not run.kind.has_trials:  # trials check themselves
            chosen = chosen_for(run, found.rows("train"))
            trained = _check_training(run.with_defaults(chosen), dataset, found)
            spec, scores_start = spec or trained, _scores_start(run, trained)
            epochs, defaults = _tell_of_defaults(run, chosen, found, trained)
        if run.kind.trains:
            shifts, span = drift.of_training(run, dataset), found.span
    # In a train run, the predict step finds the new files, for they depend on the promotion.
    is_later = run.kind.trains and run.settings.predict.incremental
    if spec and run.predict_snapshot and not is_later:
        order = incoming_order(run, spec, "") if run.kind.trains else main_order(run)
        to_predict, made = order.uri, prepare_dataset(order) or made
        incoming = Dataset.read(to_predict)
        rows["predict"] = predicted_rows(incoming, UNSPLIT)
        rows.setdefault("rejected", incoming.rejected)
        shifts += drift.of_incoming(run, incoming, run.model, dataset)
    drift.act_on(run, shifts)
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
    if not run.kind.is_trial:  # whose warnings are the sweep's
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
        chosen=chosen,
        defaults=defaults,
        epochs=epochs,
        scores_start=scores_start,
        span=span,
        drift=tuple(shifts),
    )


def predicted_rows(dataset: Dataset, split: str) -> int:
    return dataset.source_rows(split) + (
        dataset.rejected if dataset.counts and split == UNSPLIT else 0
    )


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
    if card.splits:
        progress.note(card.splits)
    if copies := card.copies.get("test"):
        progress.warn(f"{copies:,} test rows have the same inputs as a row in train")


def _tell_of_defaults(
    run: Run, chosen: dict[str, int], dataset: Dataset, spec: ModelSpec
) -> tuple[float, dict[str, str]]:
    """Return the epochs, and all that has followed from the data."""
    train, learnt = run.with_defaults(chosen).settings.train, spec.preprocessing
    options, inputs = run.settings.task_options, learnt.row.inputs
    shown: dict[str, object] = dict(chosen)
    if run.longest:
        shown["data.length"] = inputs[TEXT].shape[-1]
    if TARGET in inputs and not run.settings.data.target_length:
        shown["data.target_length"] = inputs[TARGET].shape[-1]
    if spec.task == "regress" and options.loss == "auto":
        shown["task_options.loss"] = learnt.loss
    if spec.task == "recommend" and learnt.target and options.liked_above is None:
        shown["task_options.liked_above"] = f"{learnt.liked_above:g}"
    if learnt.metric and not run.settings.promote.metric:
        shown["promote.metric"] = learnt.metric
    if learnt.positive and not options.positive:
        shown["task_options.positive"] = learnt.positive
    epochs = train.total_steps * train.global_batch / dataset.rows("train")
    listed = ", ".join(f"{key} {value}" for key, value in shown.items())
    progress.note(
        f"Training takes {epochs:,.3g} epochs" + f". From the data: {listed}" * bool(shown)
    )
    weights = [it.weight for it in run.settings.data.mixture]
    names = sources.short_names([it.source for it in run.settings.data.mixture]) if weights else []
    for name, weight, shards in zip(
        names, weights, dataset.by_source("train", len(weights)), strict=True
    ):
        share, rows = weight / sum(weights), sum(shard.rows for shard in shards)
        own = share * train.total_steps * train.global_batch / rows
        progress.note(
            f"{name} gives {share:.1%} of the rows of a batch, which is {own:,.3g} epochs"
        )
    return epochs, {key: str(value) for key, value in shown.items()}


def _scores_start(run: Run, spec: ModelSpec) -> bool:
    from tpuflow.checkpoints.pretrained.staging import starts_whole

    return starts_whole(run, spec) or not task_entry(spec.task).has_guess


def _check_training(run: Run, uri: str, dataset: Dataset) -> ModelSpec:
    from tpuflow.checkpoints.pretrained import categories, staging  # which imports JAX
    from tpuflow.preflight.trainable import check_trainable

    spec = staging.spec_of(run, dataset.preprocessing)  # refuses a model that does not suit
    check_trainable(run, spec)
    if unlearnt := categories.unlearnt(spec.preprocessing, dataset.preprocessing):
        progress.warn(
            f"model.init_from has no place for the new categories of {', '.join(unlearnt):.500}, "
            "so they add nothing. To learn them, train anew"
        )
    _check_champion(run, uri, spec)
    if saved := checkpoints(run):
        _check_same_data(run, saved[-1].spec.preprocessing, spec.preprocessing)
    elif run.pretrained:
        is_of_tokens = spec.make_task().signature.per == "token"
        if run.settings.model.lora.rank and is_of_tokens and not staging.starts_whole(run, spec):
            raise InputError(
                f"model.lora: model.init_from has no head for the task {spec.task}, and LoRA "
                "trains none for tokens. Remove model.lora."
            )
        staging.stage(run.layout, run.pretrained, spec)
    if not dataset.rows("validation"):
        if run.settings.train.patience:
            raise InputError("train.patience: needs validation rows. Raise data.validation_share.")
        progress.note("There are no validation rows, so the last checkpoint is the model")
    return spec


def _check_same_data(run: Run, then: Preprocessing, now: Preprocessing) -> None:
    free = {"table", "lookups", "generation", "largest", "has_answers", "most_held_out"}
    free |= {"metric", "shares", "positive", "category_counts"}
    if then.model_dump(exclude=free) != now.model_dump(exclude=free):
        raise InputError(
            f"run id: the data that {run.run_id} began on is no longer prepared, and this version "
            "of tpuflow reads it otherwise. Use a new run id."
        )


def _check_champion(run: Run, dataset: str, spec: ModelSpec) -> None:
    """Learn now, and not after training, if the two cannot be compared."""

    from tpuflow.checkpoints.loading import load_model
    from tpuflow.checkpoints.probing import has_other_code
    from tpuflow.parallel.sharding import one_cpu_mesh

    registry = Registry.of(run.settings)
    if champion := registry.champion():
        model = open_model(registry.uri(champion.version))
        ours, theirs = spec.preprocessing, model.spec.preprocessing
        metric = run.settings.promote.metric or ours.metric
        is_other = ours.targets != theirs.targets or ours.levels not in ((), theirs.levels)
        if is_other or metric in model.spec.make_task().lacks:
            what = "learns other targets or quantiles" if is_other else f"has no {metric}"
            raise InputError(
                f"name: the champion of {registry.name!r} {what}, so no new model could be "
                "compared with it. Retire it with `tpuflow models retire`, or choose another name."
            )
        if not run.settings.promote.metric and theirs.shares and ours.metric != theirs.metric:
            before, now = (judged_metric(run.settings, it.metric)[0] for it in (theirs, ours))
            progress.warn(
                f"This model is judged by {now}, and the champion was by {before}, so it may "
                "decide otherwise. To prevent that, set promote.metric and task_options.threshold"
            )
        try:
            if (model.spec.task, model.spec.preprocessing.row.tokenizer) != (
                run.settings.task,
                run.tokenizer,
            ):
                raise InputError("It has another tokenizer, or another task.")
            rows = Dataset.read(contest_with(run, dataset, champion).theirs or dataset)
            if not storage.is_file(score_uri(run, model, rows)) and has_other_code(model.spec):
                load_model(model, one_cpu_mesh(), "float32")
        except InputError as error:
            raise InputError(
                f"name: the champion of {registry.name!r} cannot read this data, so no new model "
                f"could be compared with it. Retire it with `tpuflow models retire`, or choose "
                f"another name. ({error})"
            ) from None
