"""The predict step."""

from tpuflow.components.handoffs import Exported, Predicted, Prepared, Run, status
from tpuflow.components.launch.job import Job
from tpuflow.components.launch.launcher import launch
from tpuflow.components.launch.run_lock import hold_run_lock
from tpuflow.components.predict import ledger, units
from tpuflow.components.predict.units import Plan
from tpuflow.components.prepare.dataset import prepare_dataset
from tpuflow.components.prepare.work import dataset_for, incoming_order, predicted_rows
from tpuflow.components.registry import Registry, open_model
from tpuflow.core import progress, storage
from tpuflow.core.dataset import UNSPLIT, Dataset
from tpuflow.core.manifests import Manifest, fingerprint


class Stored(Manifest):
    """Says which run has predicted these rows with this model."""

    FORMAT = "predictor"

    run_id: str


def predict(run: Run, prepared: Prepared, exported: Exported | None) -> Predicted:
    model_uri = _choose_model(run, exported)
    model, seen = open_model(model_uri), ""
    if ledger.is_settled(run, model):
        rows = Plan.read(units.predictions_uri(run, units.DONE_FILE)).rows
        return Predicted(
            status="reused", uri=units.predictions_uri(run), model=model_uri, rows=rows
        )
    if run.predict_snapshot:
        order = incoming_order(run, model.spec, seen := ledger.seen_files(run, model))
        prepare_dataset(order)
        dataset_uri, split = order.uri, UNSPLIT
    else:
        dataset_uri, split = dataset_for(run, prepared.dataset, model), "test"
    dataset = Dataset.read(dataset_uri)
    subject = units.subject(run, model, dataset, split)
    precision = run.settings.for_job("predict").compute_dtype
    known = run.layout.result("predictions", f"{fingerprint(subject, run.code, precision)}.json")
    if seen:
        ledger.record(run, model, seen, subject, is_settled=False)
    if not dataset.rows(split):
        progress.note("This model has predicted every file already")
        _take_over(run, Plan(subject=subject, rows=0, unit_rows=1, suffix="", execution=""), run)
    elif not units.finished(run, subject) and (stored := Stored.find(known)):
        other = run.model_copy(update={"run_id": stored.run_id})
        if plan := units.finished(other, subject):
            _take_over(run, plan, other)
    if not units.finished(run, subject):
        launch(Job(kind="predict", run=run, dataset=dataset_uri, split=split, model=model))
    done = Plan.read(units.predictions_uri(run, units.DONE_FILE))
    Stored(run_id=run.run_id).write(known)
    if seen:
        ledger.record(run, model, seen, subject, is_settled=True)
    return Predicted(
        status=status(done.execution == run.execution) if done.rows else "skipped",
        uri=units.predictions_uri(run),
        model=model_uri,
        rows=predicted_rows(dataset, split),
    )


def _take_over(run: Run, plan: Plan, other: Run) -> None:
    """Copy what another run has stored, which takes no chip."""
    with hold_run_lock(run):
        storage.remove(units.predictions_uri(run, units.PLAN_FILE))  # its units may be other ones
        units.begin(run, plan)
        storage.copy_folder(
            units.predictions_uri(other),
            units.predictions_uri(run),
            lambda path: path.startswith("part-"),
        )
        units.finish(run, plan)


def _choose_model(run: Run, exported: Exported | None) -> str:
    if run.model:
        return run.model
    registry = Registry.of(run.settings)
    if exported and not (run.predict_snapshot and registry.champion()):
        return exported.uri
    return registry.locate("champion")
