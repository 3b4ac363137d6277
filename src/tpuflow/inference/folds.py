"""Scores a model and plain guesses fold by fold, which tells how certain a difference is."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tpuflow.core.layout import Layout
from tpuflow.core.mixing import splitmix
from tpuflow.core.schema import CONTENT, ID, IDS, KEY, LABEL, TEXT, WEIGHT, input_column
from tpuflow.data import hashing
from tpuflow.data.blocks import Blocks, Sample
from tpuflow.engine.network import Network, Weights
from tpuflow.engine.passes import Pass
from tpuflow.inference.evaluator import totals_of
from tpuflow.inference.scores import Scored
from tpuflow.models.calling import Bound
from tpuflow.models.contracts import LOT, MASK, Arrays
from tpuflow.models.tasks.base import Guess, Task
from tpuflow.runs.dataset import Dataset

FOLDS, TRAIN_ROWS = 32, 2**20
_FOLD, _MODEL, _ROWS = "fold", "", "(rows)"


def score_by_fold(
    network: Network, weights: Weights, layout: Layout, dataset: Dataset, batch_size: int
) -> tuple[Scored, dict[str, Scored]]:
    task = network.task.to_score()
    guesses = {} if dataset.counts else task.guesses(_train_sample(layout, dataset))

    def tallies(bind: Callable[[], Bound], batch: Arrays) -> Arrays:
        ours = task.outputs(bind(), batch)
        every = {_MODEL: ours} | {
            n: ours._replace(main=it.outputs(batch)) for n, it in guesses.items()
        }

        def of_fold(fold: jax.Array) -> Arrays:
            inside = batch[_FOLD] == fold
            in_fold = batch | {MASK: (batch[MASK] * inside.T).T}
            found = {name: task.totals(outputs, in_fold) for name, outputs in every.items()}
            return found | {_ROWS: in_fold[MASK].sum()}

        return jax.vmap(of_fold)(jnp.arange(FOLDS))

    def lots(rows: pa.Table) -> Arrays:
        return _lots(rows, dataset)

    each = Pass(network, task, batch_size, tallies, per_row=False, more=lots)
    totals = totals_of(each, weights, Blocks(layout, dataset.splits["test"]))
    folds = np.flatnonzero(totals[_ROWS]).tolist()
    return _scored(task, totals[_MODEL], folds), {
        name: _scored(task, totals[name], folds, guess) for name, guess in guesses.items()
    }


def _scored(
    task: Task, totals: Mapping[str, np.ndarray], folds: list[int], guess: Guess | None = None
) -> Scored:
    def without(fold: int) -> dict[str, np.ndarray]:
        return {name: np.delete(total, fold, 0).sum(0) for name, total in totals.items()}

    return Scored(
        measures=task.measures({name: total.sum(0) for name, total in totals.items()}),
        without={f: task.measures(without(f)).metrics for f in folds if len(folds) > 1},
        only_for=guess.only_for if guess else "",
    )


def _lots(rows: pa.Table, dataset: Dataset) -> Arrays:
    """Each row's fold, which its copies and its group share. A packed row has one for each
    document, by its number there."""
    is_packed = bool(dataset.counts) and KEY in rows.column_names
    if KEY not in rows.column_names:  # in shards of 0.1.0
        units = hashing.of_values(rows[ID].combine_chunks())
    else:
        arrays = (rows[name].combine_chunks() for name in (KEY, CONTENT))
        keys, contents = ((array.flatten() if is_packed else array).to_numpy() for array in arrays)
        are_groups = bool(dataset.splitting and dataset.splitting.keys_are_groups)
        units = np.where((contents == 0) | are_groups, keys, contents)
    mixed = splitmix(units)
    folds = (mixed % FOLDS).astype(np.int8)
    if not (dataset.counts and dataset.splitting):
        return {_FOLD: folds, LOT: ((mixed >> 40) / 2**24).astype(np.float32)}
    by_number = np.full((len(rows), dataset.preprocessing.row.inputs[TEXT].shape[-1] + 1), -1, "i1")
    if is_packed:
        counts = rows[KEY].combine_chunks().value_lengths().to_numpy()
        by_number[:, 1:][np.arange(by_number.shape[1] - 1) < counts[:, None]] = folds
    return {_FOLD: by_number}


def _train_sample(layout: Layout, dataset: Dataset) -> pa.Table:
    train = Blocks(layout, dataset.splits["train"])
    names = [LABEL, *filter(train.has, (WEIGHT, input_column(IDS)))]
    return Sample(train, TRAIN_ROWS).whole(names)
