"""Saves checkpoints while training goes on, and restores the latest that is whole."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from tpuflow.components.checkpoint import catalogue
from tpuflow.components.checkpoint.catalogue import Checkpoint
from tpuflow.components.checkpoint.recipe import recipe_of
from tpuflow.components.engine import arrays, hosts
from tpuflow.components.handoffs import Run
from tpuflow.core import progress, storage
from tpuflow.core.errors import StartAgain, TpuflowError
from tpuflow.models.spec import ModelSpec


class Saver:
    def __init__(self, run: Run, spec: ModelSpec) -> None:
        self._run, self._spec = run, spec
        self._pool = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def save(self, step: int, state: arrays.Groups, validation: dict[str, float] | None) -> None:
        self.wait()
        manifest = Checkpoint(
            step=step,
            planned_steps=self._run.settings.train.steps,
            recipe=recipe_of(self._run),
            spec=self._spec,
            checksums=arrays.checksums(state),
            validation=validation,
        )
        writing = arrays.save_in_background(catalogue.arrays_uri(self._run, step), state)
        self._pending = self._pool.submit(self._commit, writing, manifest)

    def check(self) -> None:
        """Raise the failure of a save that has ended, without waiting for one that has not."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _commit(self, writing: Callable[[], None], manifest: Checkpoint) -> None:
        try:
            writing()
        except Exception as error:
            folder = catalogue.checkpoint_uri(self._run, manifest.step)
            raise TpuflowError(f"Cannot save the checkpoint {folder}: {error}") from error
        if hosts.is_leader():
            manifest.write(catalogue.manifest_uri(self._run, manifest.step))
            catalogue.prune(self._run)


def restore(run: Run, shapes: arrays.Groups) -> tuple[Checkpoint, arrays.Groups] | None:
    """Load the latest whole checkpoint, and clear away whatever was begun after it."""
    saved, restored = catalogue.resumable_checkpoints(run), None
    # Read by all before any loads, so that all hosts try the same checkpoints.
    markers = {found.step: catalogue.checkpoint_uri(run, found.step, "damaged") for found in saved}
    known = {
        step: storage.read(uri).decode() for step, uri in markers.items() if storage.is_file(uri)
    }
    hosts.barrier("checkpoints listed")
    for checkpoint in reversed(saved):
        uri, damage = catalogue.arrays_uri(run, checkpoint.step), known.get(checkpoint.step)
        try:
            if not damage:
                restored = checkpoint, arrays.load(uri, shapes, checkpoint.checksums)
                break
        except arrays.DamagedArrays as error:
            damage = str(error)
            if isinstance(error, arrays.UnreadableArrays) and jax.process_count() > 1:
                # The other hosts are waiting inside Orbax, where nothing can reach them.
                storage.write(markers[checkpoint.step], damage.encode())
                raise StartAgain(damage) from None
        if checkpoint is saved[0]:
            raise TpuflowError(
                f"{damage}\nNo checkpoint of this run is whole. Start one under a new run id."
            )
        progress.note(f"{damage} Going back to the checkpoint before it.")
    whole = {found.step for found in saved if restored and found.step <= restored[0].step}

    def clear() -> None:
        for step in set(catalogue.begun_steps(run)) - whole:
            catalogue.remove_checkpoint(run, step)

    hosts.on_leader("clearing checkpoints", clear)
    return restored
