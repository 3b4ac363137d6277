"""The predict step."""

import posixpath

from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Manifest
from tpuflow.data.preparing import prepare_dataset
from tpuflow.inference import ledger, units
from tpuflow.inference.units import PredictionPlan
from tpuflow.launch.launcher import launch
from tpuflow.preflight import drift
from tpuflow.preflight.orders import dataset_for, incoming_order
from tpuflow.preflight.preparation import predicted_rows
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Exported, Predicted, Prepared, Run, Verdict, status
from tpuflow.runs.dataset import UNSPLIT, Dataset
from tpuflow.runs.job import Job
from tpuflow.runs.lock import hold_run_lock
from tpuflow.runs.registry import Model, Registry, open_model
from tpuflow.runs.warnings import keep_warnings


class Stored(Manifest):
    """Says which run has predicted these rows with this model."""

    FORMAT = "predictor"

    run_id: str  # with its edition


def predict(
    run: Run, prepared: Prepared, exported: Exported | None, verdict: Verdict | None = None
) -> Predicted:
    run = run.with_defaults(prepared.chosen)
    if not (uri := _choose_model(run, exported, verdict)):
        progress.warn(
            "Nothing of predict.source is predicted: the model was not promoted, and there is no "
            "champion"
        )
        keep_warnings(run)
        return Predicted(status="skipped", uri="", model="", rows=0)
    model = open_model(uri)
    if done := units.finished(run):
        if run.settings.predict.incremental and prepared.rows.get("predict", 0) > done.rows:
            progress.warn(f"{run.run_id} had finished, so new files wait for a run with a new id")
            keep_warnings(run)
        return _as_finished(run, done, model)
    with ledger.taking_turns(run, model):
        predicted = _predict(run, prepared, model)
    keep_warnings(run)
    return predicted


def _predict(run: Run, prepared: Prepared, model: Model) -> Predicted:
    seen = ""
    if run.predict_snapshot:
        order = incoming_order(run, model.spec, seen := ledger.seen_files(run, model))
        prepare_dataset(order)
        dataset_uri, split = order.uri, UNSPLIT
    else:
        dataset_uri, split = dataset_for(run, prepared.dataset, model), "test"
    dataset = Dataset.read(dataset_uri)
    shifts = []
    if run.predict_snapshot and dataset_uri != prepared.to_predict:
        for text in dataset.card.warnings:
            progress.warn(text)
    if run.predict_snapshot and not prepared.to_predict:
        drift.act_on(run, shifts := drift.of_incoming(run, dataset, model.uri))
    subject = units.subject(run, model, dataset, split)
    precision = run.settings.for_job("predict").compute_dtype
    known = run.result("predictions", reuse.key(run.code, subject, precision))
    ledger.record(run, model, seen, subject, is_settled=False)
    begun = units.resumed(run, subject)
    if not dataset.rows(split):
        progress.note("This model has predicted every file already")
        with hold_run_lock(run):
            units.begin(
                run, PredictionPlan(subject=subject, rows=0, unit_rows=1, suffix="", execution="")
            )
    elif (not begun or units.missing_units(run, begun)) and not _take_over(run, known, subject):
        launch(Job(kind="predict", run=run, dataset=dataset_uri, split=split, model=model))
    with hold_run_lock(run):
        done = units.finished(run) or units.finish(run, model.uri)
    Stored(run_id=run.run_id + run.edition).write(known)
    ledger.record(run, model, seen, subject, is_settled=True)
    return Predicted(
        status=status(done.execution == run.execution) if done.rows else "skipped",
        uri=units.predictions_uri(run),
        model=model.uri,
        rows=predicted_rows(dataset, split),
        drift=tuple(shifts),
    )


def _as_finished(run: Run, done: PredictionPlan, model: Model) -> Predicted:
    """The resolve step has found that the same is asked. The champion may have moved on since."""
    folder = units.predictions_uri(run)
    is_other = done.model and posixpath.basename(done.model) != posixpath.basename(model.uri)
    if is_other and not run.predict_snapshot:
        raise units.finished_otherwise(run, f"by {done.model}")
    if changed := units.changed_parts(folder, done):
        raise InputError(
            f"run id: {changed[0]} was changed or removed after this run had finished. Use a new "
            "run id, which predicts those rows again."
        )
    return Predicted(
        status=status(done.execution == run.execution),
        uri=folder,
        model=done.model if is_other else model.uri,
        rows=done.rows,
    )


def _take_over(run: Run, known: str, subject: str) -> bool:
    """Copy what another run has stored, if that is whole, which takes no chip."""
    if not (stored := reuse.find(Stored, known)):
        return False
    folder = run.layout.predictions(stored.run_id)
    plan = reuse.find(PredictionPlan, storage.join(folder, units.DONE_FILE))
    if not plan or plan.subject != subject or units.changed_parts(folder, plan):
        return False
    with hold_run_lock(run):
        units.begin(run, plan)
        files = set(map(plan.file, plan.units()))
        for unit, stamp in enumerate(plan.stamps):
            units.note_stored(run, unit, plan.execution, stamp)
        storage.copy_folder(folder, units.predictions_uri(run), files.__contains__)
    return True


def _choose_model(run: Run, exported: Exported | None, verdict: Verdict | None) -> str:
    """A model that was rejected predicts only its test split, to show where it went wrong."""
    if run.model:
        return run.model
    registry = Registry.of(run.settings)
    if exported and (run.is_rehearsal or not run.predict_snapshot):
        return exported.uri
    if exported and not registry.champion():
        return "" if verdict else exported.uri
    return registry.locate("champion")
