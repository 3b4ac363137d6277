"""Measures a run's weights on validation, and counts for how long they have not got better."""

from typing import Any

from tpuflow.checkpoints.catalogue import Checkpoint, best_of, checkpoints, merit
from tpuflow.core import progress
from tpuflow.data.blocks import Blocks
from tpuflow.engine import hosts
from tpuflow.engine.network import Network, Weights
from tpuflow.inference.evaluator import Evaluator
from tpuflow.runs.artifacts import Run
from tpuflow.runs.dataset import Dataset

# So that a huge validation split cannot dwarf the training.
MAX_ROWS, MAX_TOKENS, MAX_SCORES = 50_000, 2**22, 2**24


class Validator:
    def __init__(
        self, run: Run, dataset: Dataset, network: Network, last: Checkpoint | None
    ) -> None:
        self._settings, self._spec = run.settings, network.spec
        self._blocks = Blocks(run.layout, dataset.splits.get("validation", ()))
        self._evaluator = Evaluator(network, run.settings.train.rows_at_once)
        length, scores = dataset.preprocessing.row.length, network.task.observed_values
        self._limit = min(MAX_ROWS, MAX_TOKENS // (length or 1), MAX_SCORES // (scores or 1))
        best = best_of(checkpoints(run), run.settings) if last else None
        self._best = best and merit(best.validation or {}, best.spec, run.settings)
        self.stale = last.stale if last else 0

    @property
    def is_out_of_patience(self) -> bool:
        return 0 < (self._settings.train.patience or 0) <= self.stale

    def __call__(self, step: int, weights: Weights) -> dict[str, Any]:
        """Return the fields of the step's checkpoint that follow."""
        measures, calibration = self._evaluator.measure(weights, self._blocks, self._limit)
        if metrics := measures.metrics:
            shown = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
            progress.note(f"Step {step:,} on validation: {shown}")
            now = merit(metrics, self._spec, self._settings)
            self.stale = 0 if not self._best or now > self._best else self.stale + 1
            self._best = max(now, self._best or now)
            if self._settings.train.patience:  # hosts may round otherwise, and must stop together
                self.stale = hosts.from_leader(self.stale)
        spec = self._spec.model_copy(update={"calibration": calibration})
        return {"validation": metrics, "spec": spec, "stale": self.stale}
