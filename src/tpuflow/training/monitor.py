"""Watches every step's loss, a little behind the devices so that they never wait for the host."""

import collections
import math
import time

import jax

from tpuflow.config.settings import TrainSettings
from tpuflow.core.errors import TpuflowError
from tpuflow.core.progress import Progress
from tpuflow.models.contracts import Arrays
from tpuflow.runs.metrics_log import MetricsLog
from tpuflow.training.throughput import Throughput

LAG = 2
# Steps that are queued on the devices cannot be called back, and a save must wait for them. Those
# that take longer than this are dispatched one by one, which idles the devices for only a moment.
MAX_QUEUED_STEP_SECONDS = 0.25


class Monitor:
    def __init__(
        self, train: TrainSettings, log: MetricsLog, pace: Throughput, resumed_from: int
    ) -> None:
        self._train, self._log, self._throughput = train, log, pace
        self._progress = Progress("step", train.total_steps, resumed_from)
        self._pending: collections.deque[tuple[int, Arrays]] = collections.deque()
        self._queues = False  # until a step has proved short

    def add(self, step: int, metrics: Arrays) -> None:
        self._pending.append((step, metrics))
        if len(self._pending) > (LAG if self._queues else 1):
            self._read_next()

    def wait_if_long(self, dispatched: float) -> None:
        """Wait for the step just added, which was dispatched then, by `time.monotonic`."""
        if not self._queues:
            jax.block_until_ready(self._pending[-1])
            self._queues = time.monotonic() - dispatched < MAX_QUEUED_STEP_SECONDS

    def catch_up(self) -> None:
        while self._pending:
            self._read_next()

    def _read_next(self) -> None:
        step, on_device = self._pending.popleft()
        metrics = {name: float(value) for name, value in jax.device_get(on_device).items()}
        for name in ("loss", "gradient_norm"):
            if not math.isfinite(metrics[name]):
                self._log.flush()
                raise TpuflowError(
                    f"Training diverged: the {name.replace('_', ' ')} is "
                    f"{'NaN' if math.isnan(metrics[name]) else 'infinite'} at step {step}. "
                    f"Nothing was promoted. Lower train.learning_rate (it is "
                    f"{self._train.peak_rate:g}) and start a new run."
                )
        self._throughput.count(metrics.pop("tokens"))
        if step in (1, self._train.total_steps) or step % self._train.log_every == 0:
            metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
            self._log.add(step, metrics | self._throughput.since_last(step))
        self._progress.advance(detail=f"loss {metrics['loss']:.4f}")
