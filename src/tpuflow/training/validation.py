"""Measures a run's weights on validation, and counts for how long they have not got better."""

from typing import Any

from tpuflow.checkpoints.catalogue import Checkpoint, best_of, checkpoints, merit
from tpuflow.config.sources import short_names
from tpuflow.core import progress
from tpuflow.data.blocks import Blocks
from tpuflow.engine import hosts
from tpuflow.engine.network import Network, Weights
from tpuflow.inference.answering import AnswerScorer
from tpuflow.inference.evaluator import Evaluator
from tpuflow.models import answer_metrics
from tpuflow.models.catalogue import judged_metric
from tpuflow.runs.artifacts import Run
from tpuflow.runs.dataset import Dataset

# So that a huge validation split cannot dwarf the training.
MAX_ROWS, MAX_TOKENS, MAX_SCORES = 50_000, 2**22, 2**24
MAX_ANSWERED = 256


class Validator:
    def __init__(
        self, run: Run, dataset: Dataset, network: Network, last: Checkpoint | None
    ) -> None:
        self._settings, self._spec = run.settings, network.spec
        self._blocks = Blocks(run.layout, dataset.splits.get("validation", ()))
        self._evaluator = Evaluator(network, run.settings.train.rows_at_once)
        length, scores = dataset.preprocessing.row.length, network.task.observed_values
        self._limit = min(MAX_ROWS, MAX_TOKENS // (length or 1), MAX_SCORES // (scores or 1))
        mixed = [it.source for it in run.settings.data.mixture]
        each = zip(
            short_names(mixed) if mixed else (),
            dataset.by_source("validation", len(mixed)),
            strict=True,
        )
        self._sources = {name: Blocks(run.layout, shards) for name, shards in each if shards}
        # Generating takes far longer than the loss, so it is done only to pick the best by it.
        is_judged = judged_metric(run.settings)[0] in answer_metrics.asked(run.settings)
        self._answerer = None
        if is_judged and self._blocks.rows:
            documents = min(MAX_ANSWERED, run.settings.evaluate.max_documents)
            self._answerer = AnswerScorer(run, network, dataset, "validation", documents)
        best = best_of(checkpoints(run), run.settings) if last else None
        self._best = best and merit(best.validation or {}, best.spec, run.settings)
        self.stale = last.stale if last else 0

    @property
    def is_out_of_patience(self) -> bool:
        return self._settings.train.has_waited(self.stale)

    def __call__(self, step: int, weights: Weights) -> dict[str, Any]:
        """Return the fields of the step's checkpoint that follow."""
        measures, calibration = self._evaluator.measure(weights, self._blocks, self._limit)
        metrics = dict(measures.metrics)
        for name, blocks in self._sources.items():
            found = self._evaluator.measure(weights, blocks, self._limit // len(self._sources) or 1)
            own = found[0].metrics
            shown = "loss" if "loss" in own else judged_metric(self._settings)[0]
            metrics |= {f"{shown}/{name}": own[shown]} if shown in own else {}
        if self._answerer:
            metrics |= self._answerer.answered(weights, may_replace=False).metrics()
        if metrics:
            listed = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
            progress.note(f"Step {step:,} on validation: {listed}")
            now = merit(metrics, self._spec, self._settings)
            self.stale = 0 if not self._best or now > self._best else self.stale + 1
            self._best = max(now, self._best or now)
            if self._settings.train.patience:  # hosts may round otherwise, and must stop together
                self.stale = hosts.from_leader(self.stale)
        spec = self._spec.model_copy(update={"calibration": calibration})
        return {"validation": metrics, "spec": spec, "stale": self.stale}
