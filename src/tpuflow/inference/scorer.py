"""Scores a model and plain guesses on the test split, for each fold and slice of its rows."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tpuflow.config.settings import Settings
from tpuflow.core.layout import Layout
from tpuflow.core.schema import IDS, LABEL, WEIGHT, input_column
from tpuflow.data.blocks import Blocks, Sample
from tpuflow.engine.network import Network, Weights
from tpuflow.engine.passes import Pass, Results
from tpuflow.inference import importance
from tpuflow.inference.evaluator import OBSERVED, collected
from tpuflow.inference.folds import FOLD, FOLDS, lots
from tpuflow.inference.predictor import rows_at_once
from tpuflow.inference.scores import Scored
from tpuflow.inference.slices import slicers_of
from tpuflow.inference.worst_rows import LOSS, WorstRows
from tpuflow.models.calling import Bound
from tpuflow.models.contracts import MASK, Arrays, Calibration, Measures
from tpuflow.models.tasks.base import Task
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.diagnosis import Diagnosis, Slice

TRAIN_ROWS = 2**20
_MODEL, _ROWS, _SLICES, _ANSWERS = "", "(rows)", "slices", "answers"


class Scorer:
    """A group is a fold or a slice. Folds come first."""

    def __init__(
        self,
        network: Network,
        settings: Settings,
        layout: Layout,
        dataset: Dataset,
        diagnoses: bool,
    ) -> None:
        task = self._task = network.task.to_score()
        self._dataset, self._test = dataset, Blocks(layout, dataset.splits["test"])
        self._guesses = {} if dataset.counts else task.guesses(_train_sample(layout, dataset))
        self._tasks = {_MODEL: task}
        self._tasks |= dict.fromkeys(self._guesses, task.calibrated(Calibration().arrays()))
        table = dataset.preprocessing.table
        self._slicers = slicers_of(settings, self._test, table) if diagnoses else []
        self._slices = [(it.name, value) for it in self._slicers for value in it.values]
        self._names_rows = diagnoses and task.has_row_outputs
        size = settings.inference_batch_size
        if not task.custom.couples_rows:  # whose results would change with it
            size = min(
                rows_at_once(settings, network), max(size, 1 << self._test.rows.bit_length())
            )
        self._pass = Pass(network, task, size, self._results, more=self._groups)

    def score(self, weights: Weights) -> tuple[Scored, dict[str, Scored], Diagnosis]:
        worst = WorstRows(self._task)

        def batches() -> Iterator[tuple[pa.Table, Results]]:
            for rows, results in self._pass.over_all(weights, self._test):
                if self._names_rows:
                    worst.look_at(rows, results.by_row[_ANSWERS])
                yield rows, results

        def measure(blocks: Blocks) -> dict[str, float]:
            passed = self._pass.over_all(weights, blocks)
            found = collected(self._task, passed, blocks.rows, "shuffling the columns of")
            return _Groups(self._task, _MODEL, *found).without(-1).metrics

        totals, observed = collected(self._task, batches(), self._test.rows)
        each = {name: _Groups(it, name, totals, observed) for name, it in self._tasks.items()}
        folds = np.flatnonzero(totals[_ROWS][:FOLDS]).tolist()
        scored = {
            name: Scored(
                measures=groups.without(-1, draws=name == _MODEL),
                without={f: groups.without(f).metrics for f in folds if len(folds) > 1},
                only_for=self._guesses[name].only_for if name else "",
            )
            for name, groups in each.items()
        }
        slices = tuple(
            Slice(column=column, value=value, rows=rows, metrics=each[_MODEL].within(group).metrics)
            for group, (column, value) in enumerate(self._slices, FOLDS)
            if (rows := int(totals[_ROWS][group]))
        )
        diagnosis = Diagnosis(slices=slices)
        if self._names_rows:
            shuffled = importance.shuffled(self._task.row, self._test, measure)
            diagnosis = Diagnosis(slices=slices, worst=worst.of_all_hosts(), shuffled=shuffled)
        return scored.pop(_MODEL), scored, diagnosis

    def _groups(self, rows: pa.Table) -> Arrays:
        found, first = lots(rows, self._dataset), FOLDS
        if self._slicers:
            found[_SLICES] = np.zeros((len(rows), len(self._slicers)), np.int32)
        for place, slicer in enumerate(self._slicers if len(rows) else ()):
            found[_SLICES][:, place] = first + slicer.numbers(rows)
            first += len(slicer.values)
        return found

    def _results(self, bind: Callable[[], Bound], batch: Arrays) -> Results:
        task, ours = self._task, self._task.outputs(bind(), batch)
        every = {name: ours._replace(main=it.outputs(batch)) for name, it in self._guesses.items()}
        every[_MODEL] = ours

        def of_group(group: jax.Array) -> Arrays:
            inside = batch | {MASK: (batch[MASK] * _is_in(batch, group).T).T}
            found = {name: self._tasks[name].totals(it, inside) for name, it in every.items()}
            return found | {_ROWS: (inside[MASK] > 0).sum()}

        by_row: Arrays = {OBSERVED: {}}
        if task.observed_values:
            seen = {name: self._tasks[name].observe(it.main, batch) for name, it in every.items()}
            by_row[OBSERVED] = seen | {n: batch[n] for n in (MASK, FOLD, _SLICES) if n in batch}
        if self._names_rows:
            losses, counted = task.loss(ours.main, batch)
            by_row[_ANSWERS] = task.predict(ours.main, batch) | {LOSS: losses * (counted > 0)}
        return Results(jax.vmap(of_group)(jnp.arange(FOLDS + len(self._slices))), by_row)


class _Groups:
    """What the model, or one guess, has come to in each group."""

    def __init__(self, task: Task, name: str, totals: Arrays, observed: Arrays) -> None:
        self._task, self._totals, self._observed = task, totals[name], observed
        self._ranker = task.ranker(observed[name]) if observed else None

    def without(self, fold: int, draws: bool = False) -> Measures:
        kept = self._observed and self._observed[FOLD] != fold
        return self._measures([f for f in range(FOLDS) if f != fold], kept, draws)

    def within(self, group: int) -> Measures:
        return self._measures([group], self._observed and _is_in(self._observed, group), False)

    def _measures(self, groups: list[int], rows: object, draws: bool) -> Measures:
        found = self._task.measures({name: it[groups].sum(0) for name, it in self._totals.items()})
        if not self._ranker:
            return found
        return found.joined(self._ranker(self._observed[MASK].astype(np.float64) * rows, draws))


def _is_in(batch: Arrays, group: jax.Array | int) -> jax.Array:
    inside = batch[FOLD] == group
    return inside | (batch[_SLICES] == group).any(1) if _SLICES in batch else inside


def _train_sample(layout: Layout, dataset: Dataset) -> pa.Table:
    train = Blocks(layout, dataset.splits["train"])
    names = [LABEL, *filter(train.has, (WEIGHT, input_column(IDS)))]
    return Sample(train, TRAIN_ROWS).whole(names)
