"""Measures a model on a split, counting every row once."""

from collections.abc import Callable

import jax
import numpy as np

from tpuflow.core.errors import TpuflowError
from tpuflow.core.progress import Progress
from tpuflow.data.blocks import Blocks, Sample
from tpuflow.engine.network import Network, Weights
from tpuflow.engine.passes import Pass
from tpuflow.models.calling import Bound
from tpuflow.models.contracts import Arrays, Measures


class Evaluator:
    def __init__(self, network: Network, batch_size: int) -> None:
        self._task = network.task.to_score()

        def tally(bind: Callable[[], Bound], batch: Arrays) -> Arrays:
            return self._task.totals(self._task.outputs(bind(), batch), batch)

        self._pass = Pass(network, self._task, batch_size, tally, per_row=False)

    def traced(self) -> jax.stages.Traced:
        return self._pass.traced()

    def measure(self, weights: Weights, blocks: Blocks, limit: int | None = None) -> Measures:
        blocks = Sample(blocks, limit) if limit and limit < blocks.rows else blocks
        return self._task.measures(totals_of(self._pass, weights, blocks))


def totals_of(each: Pass, weights: Weights, blocks: Blocks) -> Arrays:
    progress, totals = Progress("measuring rows", blocks.rows), None
    for read, counts in each.over_all(weights, blocks):
        # In float64 on the host, which stays exact over billions of rows.
        counts = jax.tree.map(lambda count: np.asarray(count, np.float64), counts)
        totals = jax.tree.map(np.add, totals, counts) if totals else counts
        progress.advance(len(read) * jax.process_count())
    if not totals or not all(np.isfinite(total).all() for total in jax.tree.leaves(totals)):
        raise TpuflowError(
            "The model's outputs are NaN or infinite, so training diverged. Nothing was "
            "promoted. Lower train.learning_rate and start a new run."
        )
    return totals
