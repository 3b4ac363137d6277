"""Saves checkpoints while training goes on, and restores the latest that is whole."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Mesh

from tpuflow.checkpoints import arrays, catalogue, migration
from tpuflow.checkpoints.catalogue import Checkpoint
from tpuflow.checkpoints.damage import DamagedArrays, UnreadableArrays
from tpuflow.checkpoints.files import describe_files, file_damage
from tpuflow.checkpoints.probing import Probe
from tpuflow.core import progress, storage
from tpuflow.core.errors import StartAgain, TpuflowError, causes
from tpuflow.engine import hosts
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.artifacts import Run
from tpuflow.runs.bases import Base
from tpuflow.runs.recipe import recipe_of

# A CPU's devices lie in host memory, where saving in the background would hold the state twice.
MAX_CPU_BACKGROUND_BYTES = 128 * 2**20


class Saver:
    def __init__(self, run: Run, spec: ModelSpec, mesh: Mesh, base: Base | None) -> None:
        self._run, self._spec, self._probe, self._base = run, spec, Probe(spec, mesh), base
        self._pool = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def save(self, step: int, state: arrays.Groups, measured: Mapping[str, Any]) -> None:
        """`measured` are the manifest's fields that follow from validation."""
        self.wait()
        progress.emit("progress", f"saving step {step:,}")
        probe, state = self._probe(state["weights"]), _without(self._base, state)
        manifest = Checkpoint(
            step=step,
            planned_steps=self._run.settings.train.total_steps,
            recipe=recipe_of(self._run),
            spec=self._spec,
            checksums=arrays.checksums(state),
            validation=None,
            probe=probe,
            base=self._base,
        ).model_copy(update=measured)
        with self._explained(step):
            writing = arrays.save_in_background(catalogue.arrays_uri(self._run, step), state)
        self._pending = self._pool.submit(self._commit, writing, manifest)
        size = sum(array.nbytes for array in jax.tree.leaves(state))
        if jax.default_backend() == "cpu" and size > MAX_CPU_BACKGROUND_BYTES:
            self.wait()

    def check(self) -> None:
        """Raise the failure of a save that has ended, without waiting for one that has not."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _commit(self, writing: Callable[[], None], manifest: Checkpoint) -> None:
        run, step = self._run, manifest.step
        with self._explained(step):
            writing()
            if not hosts.is_leader():
                return
            files = describe_files(catalogue.arrays_uri(run, step))
            manifest.model_copy(update={"files": files}).write(catalogue.manifest_uri(run, step))
        catalogue.prune(run)

    @contextlib.contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with contextlib.suppress(OSError):  # which makes room to say what went wrong
                if hosts.is_leader():  # which alone knows that it is not about to be committed
                    catalogue.remove_checkpoint(self._run, step)
            why = f"{error!s:.500}"
            if any("No space left" in str(cause) for cause in causes(error)):
                why = "No space left on the disk. Make room, or lower checkpoint.keep."
            raise TpuflowError(
                f"Cannot save the checkpoint {catalogue.checkpoint_uri(self._run, step)}: {why}\n"
                "Earlier checkpoints are whole, and the same run id goes on from the last."
            ) from error


def restore(run: Run, shapes: arrays.Groups) -> tuple[Checkpoint, arrays.Groups] | None:
    """Load the latest whole checkpoint, and clear away whatever was begun after it."""
    catalogue.resumable_checkpoints(run)
    surveyed, restored = catalogue.survey(run), None
    hosts.barrier("checkpoints listed")  # so that all hosts try the same ones
    for step, found in reversed(surveyed.items()):
        try:
            if isinstance(found, str):
                raise DamagedArrays(found)
            restored = found, _load(run, found, shapes)
            break
        except DamagedArrays as error:
            if step == min(surveyed):
                raise TpuflowError(
                    f"{error}\nNo checkpoint of this run is whole. Start one under a new run id."
                ) from None
            progress.note(f"{error} Going back to the checkpoint before it.")
    whole = {step for step in surveyed if restored and step <= restored[0].step}

    def clear() -> None:
        for step in sorted(set(catalogue.begun_steps(run)) - whole):
            if step not in surveyed:
                progress.note(f"The checkpoint of step {step:,} is unfinished, and is removed")
            catalogue.remove_checkpoint(run, step)

    hosts.on_leader("clearing checkpoints", clear)
    return restored


def _load(run: Run, checkpoint: Checkpoint, shapes: arrays.Groups) -> arrays.Groups:
    uri = catalogue.arrays_uri(run, checkpoint.step)
    progress.emit("progress", f"restoring step {checkpoint.step:,}")
    damage = file_damage(uri, checkpoint.files) if hosts.is_leader() else ""
    if hosts.from_leader(bool(damage)):
        raise DamagedArrays(damage or file_damage(uri, checkpoint.files))
    with reading_checkpoint(run, checkpoint.step):
        return migration.load(
            uri, _without(checkpoint.base, shapes), checkpoint.checksums, checkpoint.step
        )


def _without(base: Base | None, state: arrays.Groups) -> arrays.Groups:
    frozen = base.checksums if base else {}
    return state | {"weights": {n: it for n, it in state["weights"].items() if n not in frozen}}


@contextlib.contextmanager
def reading_checkpoint(run: Run, step: int) -> Iterator[None]:
    """Where one host meets damage, the others wait inside Orbax, and nothing can reach them."""
    try:
        yield
    except UnreadableArrays as error:
        if jax.process_count() == 1:
            raise
        storage.write(catalogue.damage_uri(run, step), str(error).encode())
        raise StartAgain(str(error)) from None
