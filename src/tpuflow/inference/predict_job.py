"""The job that predicts every row of a split."""

import functools

import jax
from jax.sharding import Mesh

from tpuflow.config.settings import Settings
from tpuflow.core import progress
from tpuflow.core.schema import Schema
from tpuflow.data.blocks import Blocks
from tpuflow.data.prediction_rows import are_prompts
from tpuflow.engine import hosts
from tpuflow.inference import units
from tpuflow.inference.predictor import Predictor
from tpuflow.inference.units import PredictionPlan, predictions_uri
from tpuflow.inference.waiting import at_own_pace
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
        suffix="parquet" if run.settings.predict.format == "parquet" else "jsonl",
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
    spans = [range(*plan.span(unit)) for unit in missing]
    meter = progress.Progress("predicting rows", plan.rows, plan.rows - sum(map(len, spans)))
    with at_own_pace(run):
        for number, results in predictor.results(blocks, spans, meter.advance):
            note = functools.partial(units.note_stored, run, missing[number], run.execution)
            store_unit(predictions_uri(run, plan.file(missing[number])), results, model.uri, note)
    if summary := predictor.answerer.summary():
        progress.note(summary)
    hosts.barrier("units stored")


def unit_rows(settings: Settings, row: Schema) -> int:
    """Few enough that little is lost with a host, and enough to fill its batches."""
    if settings.predict.shard_rows:
        return settings.predict.shard_rows
    if are_prompts(row):
        each = max(UNIT_PROMPTS, 8 * settings.inference_batch_size // jax.process_count())
        return max(1, each // settings.predict.samples)
    return max(1, min(UNIT_ROWS, UNIT_BYTES // row.row_bytes, UNIT_TOKENS // (row.length or 1)))
