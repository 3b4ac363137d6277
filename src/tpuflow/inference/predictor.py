"""A model on a mesh, which gives the results for spans of prepared rows."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import pyarrow as pa
from jax.sharding import Mesh

from tpuflow.checkpoints.loading import load_model
from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError
from tpuflow.core.schema import KEPT, Schema
from tpuflow.data.blocks import Blocks
from tpuflow.data.prediction_rows import are_prompts
from tpuflow.engine.network import Network, Weights
from tpuflow.engine.passes import Pass, Results
from tpuflow.inference.prompting import Prompted
from tpuflow.models.contracts import Arrays, embeddings, with_nan_errors
from tpuflow.runs.registry import Model

TABLE_ROWS, TABLE_BYTES = 2048, 2**19  # for each device
Advance = Callable[[int], None]


class Answerer(Protocol):
    def traced(self) -> jax.stages.Traced:
        """The program, from shapes alone."""

    def take(self, weights: Weights) -> None: ...

    def answer(
        self, blocks: Blocks, start: int, stop: int, longest: int, advance: Advance
    ) -> Iterator[tuple[pa.Table, pa.Table]]:
        """Yield this host's rows with their results. `longest` is the most that any host has."""


def answerer(settings: Settings, network: Network, row: Schema) -> Answerer:
    return Prompted(settings, network) if are_prompts(row) else _Fixed(settings, network, row)


class Predictor:
    def __init__(self, settings: Settings, model: Model, row: Schema, mesh: Mesh) -> None:
        network, weights = load_model(
            model, mesh, settings.compute_dtype, settings.predict.quantize
        )
        self._answerer = answerer(settings, network, row)
        self._answerer.take(weights)

    def results(
        self, blocks: Blocks, start: int, stop: int, longest: int, advance: Advance
    ) -> Iterator[pa.Table]:
        """Every host must take this to its end, even with no rows of its own."""
        for rows, results in self._answerer.answer(blocks, start, stop, longest, advance):
            for name in (name for name in rows.column_names if name.startswith(KEPT)):
                column_name = name.removeprefix(KEPT)
                column_name = (
                    f"input_{column_name}" if column_name in results.column_names else column_name
                )
                results = results.append_column(column_name, rows[name])
            yield results


class _Fixed:
    """For rows of one shape."""

    def __init__(self, settings: Settings, network: Network, row: Schema) -> None:
        self._task = network.task.to_predict(row, settings.predict)
        self._embeds = settings.predict.output == "embedding"
        compute = self._embed if self._embeds else self._task.answers
        size = rows_at_once(settings, network)
        self._pass = Pass(
            network,
            self._task,
            size,
            lambda bind, batch: Results({}, compute(bind(), batch)),
            seed=settings.predict.seed,
        )

    def traced(self) -> jax.stages.Traced:
        return self._pass.traced()

    def take(self, weights: Weights) -> None:
        self._weights = weights

    def answer(
        self, blocks: Blocks, start: int, stop: int, longest: int, advance: Advance
    ) -> Iterator[tuple[pa.Table, pa.Table]]:
        for rows, (_, outputs) in self._pass.over(self._weights, blocks, start, stop, longest):
            advance(len(rows))
            if len(rows):
                if not self._task.row.is_packed:  # whose documents each have a result
                    rows = with_nan_errors(rows, outputs)
                yield (
                    rows,
                    embeddings(rows, outputs) if self._embeds else self._task.decode(rows, outputs),
                )

    def _embed(self, model: Any, batch: Arrays) -> Arrays:
        if not hasattr(model, "embedding"):
            raise InputError("predict.output: the model has no method `embedding`. Add one.")
        return {"vector": self._task.embedded(model, batch).astype(jnp.float32)}


def rows_at_once(settings: Settings, network: Network) -> int:
    """A table's rows are so light that a training batch of them would be mostly overhead."""
    columns = network.spec.preprocessing.row.inputs.values()
    is_light = all(c.names and c.kind in ("numbers", "categories") for c in columns)
    if settings.predict.batch_size or not is_light:
        return settings.inference_batch_size
    each = min(TABLE_ROWS, TABLE_BYTES // sum(column.row_bytes for column in columns))
    return max(settings.train.global_batch, each * network.mesh.size)
