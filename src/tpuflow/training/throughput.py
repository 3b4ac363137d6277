"""Where a training job's time goes."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from tpuflow.config.settings import Settings
from tpuflow.core import progress
from tpuflow.models.spec import ModelSpec

Item = TypeVar("Item")
INPUT, CHECKPOINT = "input_wait_seconds", "checkpoint_stall_seconds"
VALIDATION = "validation_seconds"


class Throughput:
    def __init__(
        self, settings: Settings, spec: ModelSpec, earlier: Sequence[Mapping[str, Any]], step: int
    ) -> None:
        """`earlier` are the lines of past attempts. Those after `step` are time that was lost."""
        kept = [line for line in earlier if line["step"] <= step]
        self._useful = kept[-1].get("goodput", 0) * kept[-1].get("job_seconds", 0) if kept else 0
        self._before = earlier[-1].get("job_seconds", 0) if earlier else 0
        self._rows = settings.train.global_batch
        self._flops = spec.make_config().flops_per_token(spec.make_task().signature)
        self._peak = _peak_flops(settings) if self._flops else 0
        self._begin(step)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._spent[name] += time.monotonic() - began

    def waiting_for(self, batches: Iterable[Item]) -> Iterator[Item]:
        source = iter(batches)
        while True:
            with self.timing(INPUT):
                batch = next(source, None)
            if batch is None:
                return
            yield batch

    def count(self, tokens: float) -> None:
        self._tokens += tokens

    def since_last(self, step: int) -> dict[str, float]:
        now, spent = time.monotonic(), self._spent
        seconds = now - self._time - spent[CHECKPOINT] - spent[VALIDATION]
        self._useful += seconds - spent[INPUT]
        job_seconds, steps = self._before + now - progress.STARTED, step - self._step
        figures = {"throughput": self._rows * steps / seconds, "step_seconds": seconds / steps}
        if self._tokens:
            figures["tokens_per_second"] = self._tokens / seconds
        if self._flops:
            figures["mfu"] = self._flops * self._tokens / seconds / self._peak
        self._begin(step)
        return figures | spent | {"goodput": self._useful / job_seconds, "job_seconds": job_seconds}

    def _begin(self, step: int) -> None:
        self._step, self._time, self._tokens = step, time.monotonic(), 0.0
        self._spent = dict.fromkeys((INPUT, CHECKPOINT, VALIDATION), 0.0)


def _peak_flops(settings: Settings) -> float:
    """The maker's figure. A CPU has none, so there it is the rate of a large matrix product."""
    if jax.default_backend() != "cpu":
        return settings.hardware.peak_tflops * 1e12
    square, times = jax.device_put(np.ones((1024, 1024), np.float32), jax.local_devices()[0]), []
    for _ in range(4):
        began = time.perf_counter()
        (square @ square).block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * 1024**3 / min(times)
