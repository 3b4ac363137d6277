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
from tpuflow.core.schema import IDS, LABEL, NUMBERS, Preprocessing, Schema
from tpuflow.models.calling import Bound, call
from tpuflow.models.contracts import (
    CATALOGUE,
    MASK,
    SALT,
    VECTORS,
    Arrays,
    Measures,
    Signature,
    results,
    weights_of,
)
from tpuflow.models.layers.embedding_table import padded
from tpuflow.models.tasks.base import Guess, Outputs, Ranker, Task, share
from tpuflow.models.tasks.id_index import ITEM, UNKNOWN, USER, IdIndex
from tpuflow.models.tasks.list_metrics import ListMetrics
from tpuflow.models.tasks.sides import Side
from tpuflow.parallel.embedding_tables import Ranking

GROUP = 256  # rows whose items serve each other as those that were not chosen
FORGOTTEN_EVERY = 64  # so many rows, an id is hidden: that trains the row for unknown ids
DESCRIBED_EVERY = 4  # and so often where features must learn to stand in for it
_OF_USER = "user's "


@dataclasses.dataclass
class _Popularity:
    """Stands in for a model: it offers everyone the same items, and gives the mean label."""

    items: np.ndarray  # the most liked first
    label: float

    def __call__(self, vectors: list[jax.Array]) -> jax.Array:
        return jnp.full((len(vectors[USER]), 1), self.label)

    def embedding(self, vectors: list[jax.Array]) -> jax.Array:
        return jnp.zeros(1)

    def described(self, *_: Any) -> int:
        return 0

    def best_items(
        self, _: Any, count: int, known: range, barred: jax.Array, *more: Any
    ) -> Ranking:
        items = np.pad(self.items, (0, count), constant_values=UNKNOWN)
        is_barred = jax.vmap(
            lambda barred_items: jnp.isin(items, barred_items, method="binary_search")
        )(barred)
        is_barred |= items == UNKNOWN
        scores, best = jax.lax.top_k(jnp.where(is_barred, -jnp.inf, -jnp.arange(len(items))), count)
        return Ranking(jnp.asarray(items)[best], scores, scores[:, 0])


class Recommend(Task):
    """A row is a choice of its item, unless its label says that the user did not like it."""

    observed_values = 8

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self._target = preprocessing.target
        self._known = range(1, 1 + preprocessing.id_counts[ITEM])
        self._sides = [Side(side, preprocessing, self.inputs) for side in (USER, ITEM)]
        self._new = preprocessing.new_items * bool(self._sides[ITEM])
        self._offered = range(1, self._known.stop + self._new)
        self._index: Any = None
        self._listed = 0  # how many items it names for each user
        self._needs_seen = False
        self.lacks = () if self._target else ("rmse",)
        self.signature = Signature(
            preprocessing.row.inputs,
            int(bool(self._target)),
            self.inputs.features,
            id_counts=preprocessing.id_counts,
            sides=tuple(side.sizes for side in self._sides if any(self._sides)),
        )

    def open(self, read: Callable[[str], pa.Table]) -> None:
        self._index = IdIndex(read, len(self.preprocessing.id_counts), bool(self._new))

    def to_score(self) -> "Recommend":
        task = copy.copy(self)
        task._needs_seen = True
        return task

    def to_predict(self, row: Schema, predict: PredictSettings) -> "Recommend":
        if row == self.row:
            return self
        task = self.to_score()
        task.row, task._listed = row, predict.listed_items
        return task

    def catalogue(self) -> Arrays:
        size = padded(self._offered.stop)
        return self._sides[ITEM].stored(self._index, slice(None), size) if self._needs_seen else {}

    def encode(self, rows: pa.Table) -> Arrays:
        hashes, count = columns.to_numpy(rows, IDS, self.row.inputs[IDS]), len(rows)
        places = [USER, *self._sides[USER].categories.values()] if self._listed else ()
        ids = self._index.rows(hashes, places) if count else np.zeros(hashes.shape, np.int32)
        arrays, most = {IDS: ids}, max(1, self.preprocessing.most_seen)
        if self._needs_seen:
            seen = self._index.seen(ids[:, USER], most) if count else np.zeros((0, most))
            arrays["seen"] = seen.astype(np.int32)
        if self._listed and (more := self.preprocessing.most_held_out):
            later = self._index.held_out(hashes[:, USER], more) if count else np.zeros((0, more))
            arrays["seen"] = np.concatenate([arrays["seen"], later.astype(np.int32)], 1)
        if self._listed:
            return arrays | {IDS: ids[:, :1]} | self._of_users(rows, hashes, ids)
        if self._needs_seen:
            items = self._index.in_catalogue(hashes[:, ITEM]) if count else ids[:, ITEM]
            arrays |= {"offered as": items, "hashes": hashes[:, :2].copy().view(np.uint32)}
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

    def _of_users(self, rows: pa.Table, hashes: np.ndarray, ids: np.ndarray) -> Arrays:
        """What a row does not say of a known user is as it was in training."""
        users = ids[:, USER]
        found = self._sides[USER].stored(self._index if len(rows) else None, users, len(rows))
        if "categories" in found:
            is_given = (hashes[:, 1:] != 0) | (users == UNKNOWN)[:, None]
            found["categories"] = np.where(is_given, ids[:, 1:], found["categories"])
        if "numbers" in found:
            given = columns.to_numpy(rows, NUMBERS, self.row.inputs[NUMBERS])
            is_given = np.isfinite(given) | (users == UNKNOWN)[:, None]
            found["numbers"] = np.where(is_given, given, found["numbers"])
        return {_OF_USER + name: values for name, values in found.items()}

    def lookups(self, batch: Arrays) -> Sequence[Any]:
        """In training, each row also brings an item that is drawn at random."""
        ids = [batch[IDS][:, n, None] for n in range(batch[IDS].shape[1])]
        if SALT not in batch:
            return ids
        ids = [
            column_ids * self._is_remembered(batch, n)[:, None] for n, column_ids in enumerate(ids)
        ]
        if self._sides[ITEM]:  # whose features a drawn item would lack
            return ids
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
        inputs, (user, items) = self.model_inputs(batch), self._both(model, batch)
        queries = model.embedding([user])
        is_choice = batch["chosen"] & (self._is_remembered(batch, ITEM) | bool(self._sides[ITEM]))
        losses = is_choice * self._surprise(queries, items, batch) + model.penalty(inputs[VECTORS])
        if self._target:
            # What a user disliked must rank below an item that is drawn at random.
            other = jnp.roll(items[:, 0], 1, 0) if self._sides[ITEM] else items[:, 1]
            is_disliked = ~batch["chosen"] & (self.preprocessing.liked_above > 0)
            losses += is_disliked * jax.nn.softplus((queries * (items[:, 0] - other)).sum(-1))
            losses += (self._labels(model, inputs) - batch[LABEL]) ** 2
        return losses, batch[MASK]

    def tally(self, model: Any, batch: Arrays) -> Arrays:
        # A NaN would else pass for a miss.
        totals = {"finite": 0 * model.embedding([self._user(model, batch)])}
        if self._target:
            counts, said = batch[MASK] * jnp.isfinite(batch[LABEL]), self.model_inputs(batch)
            errors = jnp.where(counts > 0, self._labels(model, said) - batch[LABEL], 0)
            totals |= {"labels": counts, "squared": counts * errors**2}
        return {name: values.sum() for name, values in totals.items()}

    def observe(self, model: Any, batch: Arrays) -> Arrays:
        k, items = self.preprocessing.k, batch["offered as"][:, None]
        best = self._best(model, batch, k)
        hits = (best.rows == items) & jnp.isfinite(best.scores)
        is_repeat = ((batch["seen"] == items) & (items != UNKNOWN)).any(1)  # which is never offered
        return {
            "place": jnp.where(hits.any(1), hits.argmax(1), k),
            "choice": batch["chosen"] & ~is_repeat,
            "user": batch["hashes"][:, :2],
            "item": batch["hashes"][:, 2:],
            "new user": batch[IDS][:, USER] == UNKNOWN,
            "new item": batch[IDS][:, ITEM] == UNKNOWN,
        }

    def ranker(self, observed: Arrays) -> Ranker:
        return ListMetrics(observed, self.preprocessing.k)

    def units(self, rows: pa.Table) -> pa.Array:
        return pa.array(columns.to_numpy(rows, IDS, self.row.inputs[IDS])[:, USER].astype(str))

    def guesses(self, train: pa.Table) -> dict[str, Guess]:
        items = self._index.rows(columns.to_numpy(train, IDS, self.row.inputs[IDS]))[:, ITEM]
        labels, weights = columns.numeric_labels(train), weights_of(train)
        is_liked = ~(labels <= self.preprocessing.liked_above) & (items != UNKNOWN)
        liked, which = np.unique(items[is_liked], return_inverse=True)
        order = np.argsort(-np.bincount(which, weights[is_liked]), kind="stable")
        popular, mean = liked[order[: self.preprocessing.k + self.preprocessing.most_seen]], 0.0
        if target := self._target:
            mean = (np.average(labels, weights=weights) - target.mean[0]) / target.deviation[0]
        return {"the most liked items": Guess(lambda _: _Popularity(popular, float(mean)))}

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures:
        metrics = {}
        if self._target:
            mean = share(totals["squared"], totals["labels"])
            metrics["rmse"] = self._target.deviation[0] * math.sqrt(mean)
        return Measures(metrics=metrics)

    def predict(self, model: Any, batch: Arrays) -> Arrays:
        inputs = self.model_inputs(batch)
        if self._listed:
            best = self._best(model, batch, self._listed)
            return best._asdict() | {"known": batch[IDS][:, USER] != UNKNOWN}
        user, items = self._both(model, batch)
        appeal = (model.embedding([user]) * items[:, 0]).sum(-1)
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

    def embedded(self, model: Bound, batch: Arrays) -> jax.Array:
        return model.embedding([self._user(model, batch)])

    def _user(self, model: Any, batch: Arrays) -> jax.Array:
        side, own = self._sides[USER], batch[VECTORS][USER][:, 0]
        if not side:
            return own
        given = {n.removeprefix(_OF_USER): it for n, it in batch.items() if n.startswith(_OF_USER)}
        return own + side.vectors(model, given or side.of_rows(batch))

    def _both(self, model: Any, batch: Arrays) -> tuple[jax.Array, jax.Array]:
        """The user's vector, and those of the row's item and of any that is drawn."""
        side, items = self._sides[ITEM], batch[VECTORS][ITEM]
        added = side.vectors(model, side.of_rows(batch))[:, None] if side else 0
        return self._user(model, batch), items + added

    def _best(self, model: Any, batch: Arrays, count: int) -> Ranking:
        side = self._sides[ITEM]
        more = [(len(self._known), side.vectors(model, batch[CATALOGUE]))] if side else []
        user = self._user(model, batch)
        return model.best_items([user], count, self._offered, batch["seen"], *more)

    def _surprise(self, queries: jax.Array, items: jax.Array, batch: Arrays) -> jax.Array:
        """Estimate the loss of a softmax over all items (Yang et al., 2020).

        The others are those of other rows, and any that were drawn evenly. Each is weighed by how
        many items it stands for.
        """
        size = max(n for n in range(1, GROUP + 1) if len(queries) % n == 0)

        def grouped(values: jax.Array) -> jax.Array:
            return values.reshape(-1, size, *values.shape[1:])

        kinds = items.shape[1]
        ids = grouped(batch[IDS][:, ITEM, None] if self._sides[ITEM] else self.lookups(batch)[ITEM])
        scores = jnp.einsum("gqw,gikw->gqik", grouped(queries), grouped(items))
        evenly = jnp.full(len(queries), 1 / len(self._known))
        logs = jnp.log(kinds * size * grouped(jnp.stack([batch["share"], evenly][:kinds], 1)))
        is_other = (ids[:, None] != ids[:, :, None, :1]) & (ids[:, None] != UNKNOWN)
        others = jnp.where(is_other, scores - logs[:, None], -jnp.inf)
        chosen = (queries * items[:, 0]).sum(-1)
        every = jnp.concatenate([chosen[:, None], others.reshape(len(chosen), -1)], 1)
        return jax.nn.logsumexp(every, 1) - chosen

    def _is_remembered(self, batch: Arrays, column: int) -> jax.Array:
        is_described = column <= ITEM and self._sides[column]
        every = DESCRIBED_EVERY if is_described else FORGOTTEN_EVERY
        return scramble(batch[SALT], column) % every > 0

    def _labels(self, model: Any, inputs: Arrays) -> jax.Array:
        return call(model, inputs)[:, 0].astype(jnp.float32)
