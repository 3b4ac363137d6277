"""Predictions are stored a unit of rows at a time, so that each row is there exactly once."""

from tpuflow.components.handoffs import Run
from tpuflow.components.registry import Model
from tpuflow.core import storage
from tpuflow.core.dataset import Dataset
from tpuflow.core.manifests import Manifest, fingerprint

MAX_UNIT_ROWS = 131_072
# Readers of a Parquet folder pass over names that start with an underscore.
PLAN_FILE, DONE_FILE = "_plan.json", "_manifest.json"


class Plan(Manifest):
    """Fixes the units, so that a job on another slice can finish what this one began."""

    FORMAT = "predictions"

    subject: str
    rows: int
    unit_rows: int
    execution: str

    def span(self, unit: int) -> tuple[int, int]:
        return unit * self.unit_rows, min(self.rows, (unit + 1) * self.unit_rows)

    def units(self) -> range:
        return range(-(-self.rows // self.unit_rows))


def subject(model: Model, dataset: Dataset, split: str) -> str:
    return fingerprint(model.identity, dataset.identity(split))


def unit_file(unit: int) -> str:
    return f"part-{unit:06}.parquet"


def predictions_uri(run: Run, *path: str) -> str:
    return storage.join(run.layout.predictions(run.run_id), *path)


def missing_units(run: Run, plan: Plan) -> list[int]:
    stored = set(storage.children(predictions_uri(run)))
    return [unit for unit in plan.units() if unit_file(unit) not in stored]


def finished(run: Run, wanted: str) -> Plan | None:
    done = Plan.find(predictions_uri(run, DONE_FILE))
    return done if done and done.subject == wanted and not missing_units(run, done) else None
