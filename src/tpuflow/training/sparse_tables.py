"""Trains embedding tables with Adagrad, at the rows of a batch alone."""

import jax
import jax.numpy as jnp

from tpuflow.checkpoints.arrays import Groups
from tpuflow.engine.network import Network, Weights
from tpuflow.models.contracts import Arrays
from tpuflow.parallel import embedding_tables

FIRST_SQUARES = 0.1  # that the sums of squared gradients start from


class SparseTables:
    def __init__(self, network: Network) -> None:
        self._network, self._peak_rate = network, network.spec.make_config().adagrad_rate

    def shapes(self) -> Groups:
        return {"squares": {name: self._network.shapes[name] for name in self._network.tables}}

    def initial(self, weights: Weights) -> Groups:
        tables = self._network.tables
        return {"squares": {name: jnp.full_like(weights[name], FIRST_SQUARES) for name in tables}}

    def apply(
        self, state: Groups, batch: Arrays, gradients: list[jax.Array], rate_share: jax.Array
    ) -> tuple[Weights, Groups]:
        """`rate_share` is that of the peak which the schedule has reached."""
        network, tables, squares = self._network, {}, {}
        wanted = network.task.lookups(batch)
        for name, rows, of_vectors in zip(network.tables, wanted, gradients, strict=True):
            before = state["weights"][name], state["squares"][name]
            tables[name], squares[name] = embedding_tables.adagrad(
                network.mesh, *before, rows, of_vectors, rate_share * self._peak_rate
            )
        return tables, {"squares": squares}
