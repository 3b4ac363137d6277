"""Measures a model on a split, counting every row once."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from tpuflow.core.errors import TpuflowError
from tpuflow.core.mixing import splitmix
from tpuflow.core.progress import Progress
from tpuflow.core.schema import input_column
from tpuflow.data import hashing
from tpuflow.data.blocks import Blocks, Sample
from tpuflow.engine import hosts
from tpuflow.engine.network import Network, Weights
from tpuflow.engine.passes import Pass, Results
from tpuflow.models.calling import Bound
from tpuflow.models.contracts import CATALOGUE, MASK, Arrays, Calibration, Measures
from tpuflow.models.tasks.base import Task

OBSERVED = "observed"  # among the results by row, those that all hosts get
MAX_OBSERVED_VALUES = 2**24


class Evaluator:
    """For validation, where a classifier is calibrated on the rows that it is measured on."""

    def __init__(self, network: Network, batch_size: int) -> None:
        task = self._task = network.task.to_score()
        self._shapes = network.shapes
        unneeded = {CATALOGUE, *map(input_column, task.row.inputs)}

        def results(bind: Callable[[], Bound], batch: Arrays) -> Results:
            outputs, observed = task.outputs(bind(), batch), {}
            if task.calibrates:
                labels = {name: it for name, it in batch.items() if name not in unneeded}
                observed = {"outputs": outputs.main.astype("float32"), **labels}
            elif task.observed_values:
                observed = task.observe(outputs.main, batch) | {MASK: batch[MASK]}
            return Results(task.totals(outputs, batch), {OBSERVED: observed})

        def again(calibration: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
            given, outputs = task.calibrated(calibration), rows["outputs"]
            return given.tally(outputs, rows), given.observe(outputs, rows) | {MASK: rows[MASK]}

        self._pass, self._again = Pass(network, task, batch_size, results), network.jit(again)

    def traced(self) -> jax.stages.Traced:
        """With the weights as training holds them, which take the most room."""
        return self._pass.traced(self._shapes)

    def measure(
        self, weights: Weights, blocks: Blocks, limit: int | None = None
    ) -> tuple[Measures, Calibration | None]:
        task, calibration = self._task, None
        if not blocks.rows:
            none = task.encode(task.no_rows()) | {MASK: np.zeros(0)}
            outputs = np.zeros((0, task.signature.outputs))
            return Measures(metrics={}), task.calibrate(outputs, none) if task.calibrates else None
        blocks = Sample(blocks, limit) if limit and limit < blocks.rows else blocks
        totals, observed = collected(task, self._pass.over_all(weights, blocks), blocks.rows)
        if task.calibrates:
            calibration = task.calibrate(observed["outputs"], observed)
            tally, observed = jax.device_get(self._again(calibration.arrays(), observed))
            totals |= jax.tree.map(np.float64, tally)
        measures = task.measures(totals)
        if observed:
            measures = measures.joined(
                task.ranker(observed)(observed[MASK].astype(np.float64), False)
            )
        return measures, calibration


def collected(
    task: Task, batches: Iterable[tuple[pa.Table, Results]], rows: int, doing: str = "measuring"
) -> tuple[Arrays, Arrays]:
    """Return the totals, and what all hosts have observed: of too many rows, a sample."""
    progress, observed = Progress(f"{doing} rows", rows), []
    share = MAX_OBSERVED_VALUES / max(1, rows * task.observed_values)
    totals: Any = None
    for read, (counts, by_row) in batches:
        # In float64 on the host, which stays exact over billions of rows.
        counts = jax.tree.map(lambda count: np.asarray(count, np.float64), counts)
        totals = jax.tree.map(np.add, totals, counts) if totals else counts
        kept = np.ones(len(read), bool)
        if share < 1 and len(read):
            kept = splitmix(hashing.of_values(task.units(read))) / 2**64 < share
        observed.append(jax.tree.map(lambda it, kept=kept: it[kept], by_row[OBSERVED]))
        progress.advance(len(read) * jax.process_count())
    if not totals or not all(np.isfinite(total).all() for total in jax.tree.leaves(totals)):
        raise TpuflowError(
            "The model's outputs are NaN or infinite, so training diverged. Nothing was "
            "promoted. Lower train.learning_rate and start a new run."
        )
    return totals, hosts.joined(jax.tree.map(lambda *each: np.concatenate(each), *observed))
