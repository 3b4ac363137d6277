"""The predict step."""

from tpuflow.components.handoffs import Exported, Predicted, Prepared, Run, status
from tpuflow.components.launch.job import Job
from tpuflow.components.launch.launcher import launch
from tpuflow.components.predict import units
from tpuflow.components.prepare.work import dataset_for
from tpuflow.components.registry import Registry, open_model
from tpuflow.core.dataset import UNSPLIT, Dataset


def predict(run: Run, prepared: Prepared, exported: Exported | None) -> Predicted:
    model_uri = _choose_model(run, prepared, exported)
    model, predicting = open_model(model_uri), bool(prepared.to_predict)
    dataset_uri = dataset_for(run, prepared.to_predict or prepared.dataset, model, predicting)
    split = UNSPLIT if predicting else "test"
    subject = units.subject(model, Dataset.read(dataset_uri), split)
    if not units.finished(run, subject):
        launch(Job(kind="predict", run=run, dataset=dataset_uri, split=split, model=model))
    done = units.Plan.read(units.predictions_uri(run, units.DONE_FILE))
    return Predicted(
        status=status(done.execution == run.execution),
        uri=units.predictions_uri(run),
        model=model_uri,
        rows=done.rows,
    )


def _choose_model(run: Run, prepared: Prepared, exported: Exported | None) -> str:
    if run.model:
        return run.model
    registry = Registry.of(run.settings)
    if exported and not (prepared.to_predict and registry.champion()):
        return exported.uri
    return registry.locate("champion")
