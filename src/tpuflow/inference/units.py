"""Predictions are stored a unit of rows at a time, so that each row is there exactly once.

A worker leaves a receipt for each unit. The step then joins those in the manifest, after which the
folder never changes.
"""

from concurrent.futures import ThreadPoolExecutor

from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Manifest
from tpuflow.data.prediction_rows import ANSWERING
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Run
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.registry import Model
from tpuflow.runs.reuse import Stamp

# Readers of a Parquet folder pass over names that start with an underscore.
PLAN_FILE, DONE_FILE, RECEIPTS = "_plan.json", "_manifest.json", "_receipts"


class PredictionPlan(Manifest):
    """Fixes the units, so that a job on another slice can finish what this one began."""

    FORMAT = "predictions"

    subject: str
    rows: int
    unit_rows: int
    suffix: str
    execution: str
    model: str = ""
    stamps: tuple[Stamp, ...] = ()  # of each unit, once all are stored

    def span(self, unit: int) -> tuple[int, int]:
        return unit * self.unit_rows, min(self.rows, (unit + 1) * self.unit_rows)

    def units(self) -> range:
        return range(-(-self.rows // self.unit_rows))

    def file(self, unit: int) -> str:
        return f"part-{unit:06}.{self.suffix}"


class Receipt(Manifest):
    FORMAT = "receipt"

    stamp: Stamp
    execution: str


def subject(run: Run, model: Model, dataset: Dataset, split: str) -> str:
    asked = run.settings.predict.model_dump(include={*ANSWERING, "format"})
    user_code = [run.own_code.get(key) for key in ("model.name", "task")]
    return reuse.key(run.code, user_code, model.identity, dataset.identity(split), asked)


def predictions_uri(run: Run, *path: str) -> str:
    return storage.join(run.predictions.uri, *path)


def finished(run: Run) -> PredictionPlan | None:
    return PredictionPlan.find(predictions_uri(run, DONE_FILE))


def finished_otherwise(run: Run, how: str) -> InputError:
    return InputError(
        f"run id: {predictions_uri(run)} holds finished predictions, made {how}. They are never "
        "changed. Use a new run id."
    )


def changed_parts(folder: str, done: PredictionPlan) -> list[str]:
    files = (storage.join(folder, done.file(unit)) for unit in done.units())
    stamps = done.stamps or [None] * len(done.units())
    return reuse.changed(dict(zip(files, stamps, strict=True)))


def resumed(run: Run, wanted: str) -> PredictionPlan | None:
    """Return the plan that was begun for this subject, and forget its units that are damaged."""
    plan = reuse.find(PredictionPlan, predictions_uri(run, PLAN_FILE))
    if not plan or plan.subject != wanted:
        return None
    receipts = _receipts(run, plan)
    earlier = {
        predictions_uri(run, plan.file(unit)): receipt.stamp
        for unit, receipt in receipts.items()
        if receipt and receipt.execution != run.execution
    }
    damaged = set(reuse.changed(earlier))
    stored = set(storage.children(predictions_uri(run)))
    lost = [
        name
        for unit in plan.units()
        if (name := plan.file(unit)) in stored
        if not receipts.get(unit) or predictions_uri(run, name) in damaged
    ]
    if lost:
        run.predictions.remove(*lost)
    return plan


def begin(run: Run, plan: PredictionPlan) -> None:
    """Begin anew. What an attempt that did not finish has stored goes."""
    run.predictions.check_free("run id", "Use a new run id.")
    if finished(run):
        raise finished_otherwise(run, "meanwhile")
    parts = [file.path for file in run.predictions.files() if file.path.startswith("part-")]
    run.predictions.remove(RECEIPTS, *parts)
    plan.write(predictions_uri(run, PLAN_FILE))


def missing_units(run: Run, plan: PredictionPlan) -> list[int]:
    noted, stored = (set(storage.children(predictions_uri(run, *at))) for at in ([RECEIPTS], []))
    return [u for u in plan.units() if str(u) not in noted or plan.file(u) not in stored]


def note_stored(run: Run, unit: int, execution: str, stamp: Stamp) -> None:
    Receipt(stamp=stamp, execution=execution).write(predictions_uri(run, RECEIPTS, str(unit)))


def finish(run: Run, model: str) -> PredictionPlan:
    plan = PredictionPlan.read(predictions_uri(run, PLAN_FILE))
    receipts = [receipt for receipt in _receipts(run, plan).values() if receipt]
    assert len(receipts) == len(plan.units())
    executions = {receipt.execution for receipt in receipts}
    known = {"model": model, "stamps": tuple(receipt.stamp for receipt in receipts)}
    known["execution"] = run.execution if run.execution in executions else plan.execution
    (done := plan.model_copy(update=known)).write(predictions_uri(run, DONE_FILE))
    # A hidden file is one that a killed worker left half written.
    hidden = [name for name in storage.children(predictions_uri(run)) if name[0] == "."]
    run.predictions.remove(RECEIPTS, *hidden)
    return done


def _receipts(run: Run, plan: PredictionPlan) -> dict[int, Receipt | None]:
    there = set(storage.children(predictions_uri(run, RECEIPTS)))
    noted = [unit for unit in plan.units() if str(unit) in there]
    uris = (predictions_uri(run, RECEIPTS, str(unit)) for unit in noted)
    with ThreadPoolExecutor(16) as pool:
        return dict(zip(noted, pool.map(lambda uri: reuse.find(Receipt, uri), uris), strict=True))
