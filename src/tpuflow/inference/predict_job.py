"""The job that predicts every row of a split. Hosts take a unit each, turn by turn."""

import collections
import functools

import jax
from jax.sharding import Mesh

from tpuflow.config.settings import Settings
from tpuflow.core.progress import Progress
from tpuflow.core.schema import Schema
from tpuflow.data.blocks import Blocks
from tpuflow.data.prediction_rows import are_prompts
from tpuflow.engine import hosts
from tpuflow.inference import units
from tpuflow.inference.predictor import Predictor
from tpuflow.inference.units import PredictionPlan, predictions_uri
from tpuflow.inference.writing import store_unit
from tpuflow.runs.artifacts import Run
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.job import Job
from tpuflow.runs.registry import Model

UNIT_ROWS, UNIT_BYTES, UNIT_TOKENS, UNIT_PROMPTS = 2**17, 2**31, 2**23, 2**10


def work(job: Job, mesh: Mesh) -> None:
    assert job.model
    predict_rows(job.run, job.model, Dataset.read(job.dataset), job.split, mesh)


def predict_rows(run: Run, model: Model, dataset: Dataset, split: str, mesh: Mesh) -> None:
    subject, row = units.subject(run, model, dataset, split), dataset.preprocessing.row
    if units.finished(run):
        return
    blocks, count = Blocks(run.layout, dataset.splits[split]), jax.process_count()
    fresh = PredictionPlan(
        subject=subject,
        rows=blocks.rows,
        unit_rows=min(unit_rows(run.settings, row), -(-blocks.rows // count)),
        suffix=run.settings.predict.format,
        execution=run.execution,
        model=model.uri,
    )

    def begin() -> None:
        if not units.resumed(run, subject):
            units.begin(run, fresh)

    hosts.on_leader("planning", begin)
    plan = PredictionPlan.read(predictions_uri(run, units.PLAN_FILE))
    missing = units.missing_units(run, plan)
    hosts.barrier("units listed")
    if not missing:
        return
    predictor = Predictor(run.settings, model, row, mesh)
    left = sum(stop - start for start, stop in map(plan.span, missing))
    progress = Progress("predicting rows", plan.rows, plan.rows - left)

    def advance(rows: int) -> None:
        progress.advance(rows * len(turn))

    for first in range(0, len(missing), count):
        turn = missing[first : first + count]
        longest = max(stop - start for start, stop in map(plan.span, turn))
        unit = turn[jax.process_index()] if jax.process_index() < len(turn) else None
        span = (0, 0) if unit is None else plan.span(unit)
        results = predictor.results(blocks, *span, longest, advance)
        if unit is None:
            collections.deque(results, 0)
        else:
            note = functools.partial(units.note_stored, run, unit, run.execution)
            store_unit(predictions_uri(run, plan.file(unit)), results, model.uri, note)
    hosts.barrier("units stored")


def unit_rows(settings: Settings, row: Schema) -> int:
    """Few enough that little is lost with a host, and enough to fill its batches."""
    if settings.predict.shard_rows:
        return settings.predict.shard_rows
    if are_prompts(row):
        return max(UNIT_PROMPTS, 8 * settings.inference_batch_size // jax.process_count())
    row_bytes = sum(column.row_bytes for column in row.inputs.values())
    return max(1, min(UNIT_ROWS, UNIT_BYTES // row_bytes, UNIT_TOKENS // (row.length or 1)))
