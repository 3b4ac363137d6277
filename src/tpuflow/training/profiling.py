"""Records the steps of `train.profile` on the first host, for TensorBoard's profile page."""

import tempfile
from typing import Any

import jax

from tpuflow.core import progress, storage
from tpuflow.engine import hosts
from tpuflow.runs.artifacts import Run
from tpuflow.runs.tensorboard import FOLDER


class Profiler:
    def __init__(self, run: Run) -> None:
        self._steps = run.settings.train.profiled_steps if hosts.is_leader() else range(0)
        self._uri = run.uri(FOLDER)
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def before(self, step: int, state: Any) -> None:
        if step in self._steps and not self._folder:
            jax.block_until_ready(state)
            self._folder = tempfile.TemporaryDirectory()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # which would slow what it measures
            jax.profiler.start_trace(self._folder.name, profiler_options=options)

    def after(self, step: int, state: Any, is_last: bool) -> None:
        if self._folder and (is_last or step == self._steps[-1]):
            jax.block_until_ready(state)
            jax.profiler.stop_trace()
            with self._folder as folder:
                storage.copy_folder(folder, self._uri)
            self._folder = None
            progress.note(f"The profile is in {self._uri}")
