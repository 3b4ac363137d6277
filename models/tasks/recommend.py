"""The task `recommend`: which items a user takes to, and the label that the two would have."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tpuflow.config.settings import PredictSettings
from tpuflow.core import columns
from tpuflow.core.mixing import scramble
from tpuflow.core.schema import IDS, LABEL, Preprocessing, Schema
from tpuflow.models.calling import Bound, call
from tpuflow.models.contracts import (
    MASK,
    SALT,
    VECTORS,
    Arrays,
    Measures,
    Signature,
    results,
    weights_of,
)
from tpuflow.models.tasks.base import Guess, Outputs, Task, share
from tpuflow.models.tasks.id_index import ITEM, UNKNOWN, USER, IdIndex
from tpuflow.parallel.embedding_tables import Ranking

RANKED = 10  # the length of the list that the metrics judge
GROUP = 256  # rows whose items serve each other as those that were not chosen
FORGOTTEN_EVERY = 64  # so many rows, an id is hidden: that trains the row for unknown ids


@dataclasses.dataclass
class _Popularity:
    """Stands in for a model: it offers everyone the same items, and gives the mean label."""

    items: np.ndarray  # the most liked first
    label: float

    def __call__(self, vectors: list[jax.Array]) -> jax.Array:
        return jnp.full((len(vectors[USER]), 1), self.label)

    def embedding(self, vectors: list[jax.Array]) -> jax.Array:
        return jnp.zeros(1)

    def best_items(self, vectors: Any, count: int, known: range, barred: jax.Array) -> Ranking:
        items = np.pad(self.items, (0, count), constant_values=UNKNOWN)
        is_barred = jax.vmap(
            lambda barred_items: jnp.isin(items, barred_items, method="binary_search")
        )(barred)
        is_barred |= items == UNKNOWN
        scores, best = jax.lax.top_k(jnp.where(is_barred, -jnp.inf, -jnp.arange(len(items))), count)
        return Ranking(jnp.asarray(items)[best], scores, scores[:, 0])


class Recommend(Task):
    """A row is a choice of its item, unless its label says that the user did not like it."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self._target = preprocessing.target
        self._known = range(1, 1 + preprocessing.id_counts[ITEM])
        self._index: Any = None
        self._listed = 0  # how many items it names for each user
        self._needs_seen = False
        self.lacks = () if self._target else ("rmse",)
        self.signature = Signature(
            preprocessing.row.inputs,
            int(bool(self._target)),
            self.inputs.features,
            id_counts=preprocessing.id_counts,
        )

    def open(self, read: Callable[[str], pa.Table]) -> None:
        self._index = IdIndex(read, len(self.preprocessing.id_counts))

    def to_score(self) -> "Recommend":
        task = copy.copy(self)
        task._needs_seen = True
        return task

    def to_predict(self, row: Schema, predict: PredictSettings) -> "Recommend":
        if row == self.row:
            return self
        task = self.to_score()
        task.row, task._listed = row, predict.top_k
        return task

    def encode(self, rows: pa.Table) -> Arrays:
        hashes, count = columns.to_numpy(rows, IDS, self.row.inputs[IDS]), len(rows)
        ids = self._index.rows(hashes) if count else np.zeros(hashes.shape, np.int32)
        arrays, most = {IDS: ids}, max(1, self.preprocessing.most_seen)
        if self._needs_seen:
            seen = self._index.seen(ids[:, USER], most) if count else np.zeros((0, most))
            arrays["seen"] = seen.astype(np.int32)
        if self._listed and (more := self.preprocessing.most_held_out):
            later = self._index.held_out(hashes[:, USER], more) if count else np.zeros((0, more))
            arrays["seen"] = np.concatenate([arrays["seen"], later.astype(np.int32)], 1)
        if self._listed:
            return arrays
        shares = self._index.shares(ids[:, ITEM]) if count else np.zeros(0)
        labels = columns.numeric_labels(rows)
        arrays |= {
            "share": shares.astype(np.float32),
            "chosen": ~(labels <= self.preprocessing.liked_above),
        }
        if self._target:
            standard = (labels - self._target.mean[0]) / self._target.deviation[0]
            arrays[LABEL] = standard.astype(np.float32)
        return arrays | self.inputs.encode(rows)

    def lookups(self, batch: Arrays) -> Sequence[Any]:
        """In training, each row also brings an item that is drawn at random."""
        ids = [batch[IDS][:, n, None] for n in range(batch[IDS].shape[1])]
        if SALT not in batch:
            return ids
        ids = [
            column_ids * self._is_remembered(batch, n)[:, None] for n, column_ids in enumerate(ids)
        ]
        drawn = 1 + scramble(batch[SALT], len(ids)) % np.uint32(len(self._known))
        ids[ITEM] = jnp.concatenate([ids[ITEM], drawn.astype(jnp.int32)[:, None]], 1)
        return ids

    def model_inputs(self, batch: Arrays) -> Arrays:
        inputs: Arrays = {VECTORS: [vectors[:, 0] for vectors in batch[VECTORS]]}
        if self.inputs.features and not self._listed:
            inputs["numbers"] = self.inputs.named(batch)["numbers"]
        return inputs

    def outputs(self, model: Bound, batch: Arrays) -> Outputs:
        """The model itself, since the loss, the metrics and the lists each ask it otherwise."""
        return Outputs(model)

    def loss(self, model: Any, batch: Arrays) -> tuple[jax.Array, jax.Array]:
        inputs = self.model_inputs(batch)
        is_choice = batch["chosen"] & self._is_remembered(batch, ITEM)
        losses = is_choice * self._surprise(
            model.embedding(inputs[VECTORS]), batch
        ) + model.penalty(inputs[VECTORS])
        if self._target:
            # What a user disliked must rank below an item that is drawn at random.
            appeals = (model.embedding(inputs[VECTORS])[:, None] * batch[VECTORS][ITEM]).sum(-1)
            is_disliked = ~batch["chosen"] & (self.preprocessing.liked_above > 0)
            losses += is_disliked * jax.nn.softplus(appeals[:, 0] - appeals[:, 1])
            losses += (self._labels(model, inputs) - batch[LABEL]) ** 2
        return losses, batch[MASK]

    def tally(self, model: Any, batch: Arrays) -> Arrays:
        inputs, items = self.model_inputs(batch), batch[IDS][:, ITEM, None]
        best = model.best_items(inputs[VECTORS], RANKED, self._known, batch["seen"])
        is_repeat = ((batch["seen"] == items) & (items != UNKNOWN)).any(1)  # which is never offered
        choices = batch[MASK] * batch["chosen"] * ~is_repeat
        hits = choices[:, None] * ((best.rows == items) & jnp.isfinite(best.scores))
        totals = {
            "choices": choices,
            "hit_rate": hits,
            "ndcg": hits / np.log2(2 + np.arange(RANKED)),
        }
        totals["finite"] = 0 * model.embedding(inputs[VECTORS])  # a NaN would else pass for a miss
        if self._target:
            counts = batch[MASK] * jnp.isfinite(batch[LABEL])
            errors = jnp.where(counts > 0, self._labels(model, inputs) - batch[LABEL], 0)
            totals |= {"labels": counts, "squared": counts * errors**2}
        return {name: values.sum() for name, values in totals.items()}

    def guesses(self, train: pa.Table) -> dict[str, Guess]:
        items = self._index.rows(columns.to_numpy(train, IDS, self.row.inputs[IDS]))[:, ITEM]
        labels, weights = columns.numeric_labels(train), weights_of(train)
        is_liked = ~(labels <= self.preprocessing.liked_above) & (items != UNKNOWN)
        liked, which = np.unique(items[is_liked], return_inverse=True)
        order = np.argsort(-np.bincount(which, weights[is_liked]), kind="stable")
        popular, mean = liked[order[: RANKED + self.preprocessing.most_seen]], 0.0
        if target := self._target:
            mean = (np.average(labels, weights=weights) - target.mean[0]) / target.deviation[0]
        return {"the most liked items": Guess(lambda _: _Popularity(popular, float(mean)))}

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures:
        metrics = {n: share(totals[n], totals["choices"]) for n in ("hit_rate", "ndcg")}
        if self._target:
            mean = share(totals["squared"], totals["labels"])
            metrics["rmse"] = self._target.deviation[0] * math.sqrt(mean)
        return Measures(metrics=metrics)

    def predict(self, model: Any, batch: Arrays) -> Arrays:
        inputs = self.model_inputs(batch)
        if self._listed:
            best = model.best_items(inputs[VECTORS], self._listed, self._known, batch["seen"])
            return best._asdict() | {"known": batch[IDS][:, USER] != UNKNOWN}
        appeal = (model.embedding(inputs[VECTORS]) * inputs[VECTORS][ITEM]).sum(-1)
        return {
            "appeal": appeal,
            "value": self._labels(model, inputs) if self._target else appeal,
        }

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        if self._listed:
            return self._lists(rows, outputs)
        values, labels = outputs["value"].astype(np.float64), np.full(len(rows), np.nan)
        if self._target:
            values = self._target.mean[0] + self._target.deviation[0] * values
            labels = columns.numeric_labels(rows)
        answers = {"prediction": pa.array(values), "score": pa.array(outputs["appeal"])}
        return results(rows, answers, pa.array(labels, from_pandas=True))

    def _lists(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        is_item = np.isfinite(outputs["scores"])
        with np.errstate(invalid="ignore"):  # for a user who has seen every item
            probabilities = np.exp(outputs["scores"] - outputs["log_total"][:, None])
        ends = np.append(0, is_item.sum(1).cumsum()).astype(np.int32)
        answers = {
            "prediction": pa.ListArray.from_arrays(
                ends, self._index.names(outputs["rows"][is_item])
            ),
            "score": pa.array(probabilities[:, 0], from_pandas=True),
            "scores": pa.ListArray.from_arrays(ends, probabilities[is_item]),
            "known_user": pa.array(outputs["known"]),
        }
        return results(rows, answers, pa.nulls(len(rows), pa.float64()))

    def _surprise(self, queries: jax.Array, batch: Arrays) -> jax.Array:
        """Estimate the loss of a softmax over all items (Yang et al., 2020).

        The others are half drawn evenly and half as often as they are chosen. Each is weighed by
        how many items it stands for.
        """
        size = max(n for n in range(1, GROUP + 1) if len(queries) % n == 0)

        def grouped(values: jax.Array) -> jax.Array:
            return values.reshape(-1, size, *values.shape[1:])

        items, ids = grouped(batch[VECTORS][ITEM]), grouped(self.lookups(batch)[ITEM])
        scores = jnp.einsum("gqw,gikw->gqik", grouped(queries), items)
        shares = jnp.stack([batch["share"], jnp.full(len(queries), 1 / len(self._known))], 1)
        is_other = (ids[:, None] != ids[:, :, None, :1]) & (ids[:, None] != UNKNOWN)
        others = jnp.where(
            is_other, scores - jnp.log(2 * size * grouped(shares))[:, None], -jnp.inf
        )
        chosen = (queries * batch[VECTORS][ITEM][:, 0]).sum(-1)
        every = jnp.concatenate([chosen[:, None], others.reshape(len(chosen), -1)], 1)
        return jax.nn.logsumexp(every, 1) - chosen

    def _is_remembered(self, batch: Arrays, column: int) -> jax.Array:
        return scramble(batch[SALT], column) % FORGOTTEN_EVERY > 0

    def _labels(self, model: Any, inputs: Arrays) -> jax.Array:
        return call(model, inputs)[:, 0].astype(jnp.float32)
