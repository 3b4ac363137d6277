"""A model on a mesh, which gives the results for spans of prepared rows."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import pyarrow as pa
from jax.sharding import Mesh

from tpuflow.checkpoints.loading import load_model
from tpuflow.checkpoints.probing import check_same_task
from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError
from tpuflow.core.schema import KEPT, Schema
from tpuflow.data.blocks import Blocks
from tpuflow.data.prediction_rows import are_prompts, generates
from tpuflow.engine.network import Network, Weights
from tpuflow.engine.passes import Pass, Results
from tpuflow.inference.answerer import Advance, Answerer, Answers, InTurns
from tpuflow.inference.embedding import Embedder
from tpuflow.inference.layout import mesh_to_predict
from tpuflow.inference.prompting import Prompted
from tpuflow.models.contracts import Arrays, embeddings, with_nan_errors
from tpuflow.runs.registry import Model

TABLE_ROWS, TABLE_BYTES = 2048, 2**19  # for each device
ONLINE_SIZES = (1, 4, 16, 64)  # of a server's batches. Each costs a compile


def answerer(settings: Settings, network: Network, row: Schema, model: str = "") -> Answerer:
    if generates(settings.predict, network.spec, row):
        return Prompted(settings, network, row, model)
    return Embedder(settings, network) if are_prompts(row) else _Fixed(settings, network, row)


class Predictor:
    def __init__(self, settings: Settings, model: Model, row: Schema, mesh: Mesh) -> None:
        mesh = mesh_to_predict(settings, model.spec, row, mesh)
        network, self._weights = load_model(
            model, mesh, settings.compute_dtype, settings.predict.quantize
        )
        check_same_task(model, network, self._weights)
        self.answerer = answerer(settings, network, row, model.uri)

    def results(
        self, blocks: Blocks, spans: list[range], advance: Advance
    ) -> Iterator[tuple[int, Iterator[pa.Table]]]:
        """Yield the spans that this host is to store, by number. Every host must get to the end."""
        for number, answers in self.answerer.answer(self._weights, blocks, spans, advance):
            yield number, (with_kept(*each) for each in answers)

    def warm_up(self) -> int:
        return self.answerer.warm_up(self._weights)

    def results_now(self, rows: pa.Table) -> pa.Table:
        return self.answerer.answer_now(self._weights, rows)


def with_kept(rows: pa.Table, results: pa.Table) -> pa.Table:
    for kept in (name for name in rows.column_names if name.startswith(KEPT)):
        name = kept.removeprefix(KEPT)
        results = results.append_column(
            "input_" * (name in results.column_names) + name, rows[kept]
        )
    return results


class _Fixed(InTurns):
    """For rows of one shape."""

    def __init__(self, settings: Settings, network: Network, row: Schema) -> None:
        self._network, self._task = network, network.task.to_predict(row, settings.predict)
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
        return self._pass.traced(self._network.shapes_to_predict())

    def answer_span(
        self, weights: Weights, blocks: Blocks, span: range, longest: int, advance: Advance
    ) -> Answers:
        for rows, (_, outputs) in self._pass.over(weights, blocks, span.start, span.stop, longest):
            advance(len(rows))
            if len(rows):
                yield rows, self._decoded(rows, outputs)

    def warm_up(self, weights: Weights) -> int:
        for size in self._online_sizes:
            self._pass.once(weights, self._task.no_rows(), size)
        return self._online_sizes[-1]

    def answer_now(self, weights: Weights, rows: pa.Table) -> pa.Table:
        answers = []
        while len(rows):
            # Two small batches are quicker than one that is mostly padding.
            size = max(it for it in self._online_sizes if it <= 2 * len(rows))
            some, rows = rows[:size], rows[size:]
            answers.append(self._decoded(some, self._pass.once(weights, some, size).by_row))
        return pa.concat_tables(answers)

    @functools.cached_property
    def _online_sizes(self) -> list[int]:
        return sorted({min(size, self._pass.size) for size in ONLINE_SIZES})

    def _decoded(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        if not self._task.row.is_packed:  # whose documents each have a result
            rows = with_nan_errors(rows, outputs)
        return embeddings(rows, outputs) if self._embeds else self._task.decode(rows, outputs)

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
