"""Measures a model on a split, counting every row once."""

import jax
import numpy as np

from tpuflow.components.engine.network import Network, Weights
from tpuflow.components.engine.passes import Pass
from tpuflow.core.dataset import Blocks, Sample
from tpuflow.core.errors import TpuflowError
from tpuflow.core.progress import Progress
from tpuflow.models.contracts import Measures


class Measurer:
    def __init__(self, network: Network, batch_size: int) -> None:
        self._task = network.task.to_score()
        self._pass = Pass(network, self._task, batch_size, self._task.tally, per_row=False)

    def lowered(self) -> jax.stages.Lowered:
        return self._pass.lowered()

    def measure(self, weights: Weights, blocks: Blocks, limit: int | None = None) -> Measures:
        blocks = Sample(blocks, limit) if limit and limit < blocks.rows else blocks
        rows = blocks.rows
        share = -(-rows // jax.process_count())
        start = min(rows, share * jax.process_index())
        progress = Progress("measuring rows", rows)
        totals: dict[str, np.ndarray] = {}
        for read, counts in self._pass.over(
            weights, blocks, start, min(rows, start + share), share
        ):
            # In float64 on the host, which stays exact over billions of rows.
            totals = {k: totals.get(k, 0) + np.asarray(v, np.float64) for k, v in counts.items()}
            progress.advance(len(read) * jax.process_count())
        if not all(np.isfinite(total).all() for total in totals.values()):
            raise TpuflowError(
                "The model's outputs are NaN or infinite, so training diverged. Nothing was "
                "promoted. Lower train.learning_rate and start a new run."
            )
        return self._task.summarize(totals)
