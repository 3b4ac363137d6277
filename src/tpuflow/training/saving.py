"""Saves checkpoints while training goes on, and restores the latest that is whole."""

import collections
import contextlib
import time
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
from tpuflow.engine.interruption import SPOT_NOTICE_SECONDS
from tpuflow.engine.network import Weights
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.artifacts import Run
from tpuflow.runs.bases import Base
from tpuflow.runs.recipe import recipe_of
from tpuflow.runs.warnings import keep_warnings

# A CPU's devices lie in host memory, where saving in the background would hold the state twice.
MAX_CPU_BACKGROUND_BYTES = 128 * 2**20


class Saver:
    """A checkpoint is whole without its validation and its probe, which `amend` adds afterwards.
    So a preemption never finds a save waiting behind those."""

    def __init__(self, run: Run, spec: ModelSpec, mesh: Mesh, base: Base | None) -> None:
        self._run, self._spec, self._probe, self._base = run, spec, Probe(spec, mesh), base
        self._pool = ThreadPoolExecutor(1, "checkpoint")
        self._pending = collections.deque[Future[Any]]()
        self._saving: Future[Checkpoint] | None = None
        self._checksums: Callable[[arrays.Groups], dict[str, dict[str, int]]] = arrays.checksums
        self._has_warned = False
        self.step = 0  # of the latest save

    def warm_up(self, state: arrays.Groups) -> None:
        """Compile what a save needs, since the first may be in a hurry."""
        self._checksums = arrays.compile_checksums(_without(self._base, state))

    def save(self, step: int, state: arrays.Groups, stale: int) -> None:
        """Return once the state is off the devices. `amend` must follow."""
        if self._saving:
            self._saving.result()
        progress.emit("progress", f"saving step {step:,}")
        self.step, state, began = step, _without(self._base, state), time.monotonic()
        manifest = Checkpoint(
            step=step,
            planned_steps=self._run.settings.train.total_steps,
            recipe=recipe_of(self._run),
            spec=self._spec,
            checksums=self._checksums(state),
            validation=None,
            stale=stale,
            base=self._base,
        )
        with self._explained(step):
            writing = arrays.save_in_background(catalogue.arrays_uri(self._run, step), state)
        self._saving = self._pool.submit(self._commit, writing, manifest, began)
        self._pending.append(self._saving)
        size = sum(array.nbytes for array in jax.tree.leaves(state))
        if jax.default_backend() == "cpu" and size > MAX_CPU_BACKGROUND_BYTES:
            self.wait()

    def amend(
        self, weights: Weights, measured: Mapping[str, Any], saved: Checkpoint | None = None
    ) -> None:
        """Give the latest save, or else `saved`, the fields that follow from validation and its
        probe. Only then can it push out an older checkpoint."""
        run, saving, fields = self._run, self._saving, {**measured, **self._probe.fields(weights)}

        def write() -> None:
            manifest = saved or (saving and saving.result())
            assert manifest
            if (amended := manifest.model_copy(update=fields)) != manifest:
                amended.write(catalogue.manifest_uri(run, manifest.step))
            catalogue.prune(run)

        if hosts.is_leader():
            self._pending.append(self._pool.submit(write))

    def check(self) -> None:
        """Raise the failure of a save that has ended, without waiting for one that has not."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def _commit(
        self, writing: Callable[[], None], manifest: Checkpoint, began: float
    ) -> Checkpoint:
        run, step = self._run, manifest.step
        with self._explained(step):
            writing()
            if not hosts.is_leader():
                return manifest
            files = describe_files(catalogue.arrays_uri(run, step))
            manifest = manifest.model_copy(update={"files": files})
            manifest.write(catalogue.manifest_uri(run, step))
        seconds, is_spot = time.monotonic() - began, run.settings.launch.capacity == "spot"
        if is_spot and seconds > SPOT_NOTICE_SECONDS and not self._has_warned:
            self._has_warned = True
            progress.warn(
                f"A save took {seconds:,.0f} s, and a Spot host may get only {SPOT_NOTICE_SECONDS} "
                "s of notice. A preemption will then lose the steps since the last periodic "
                "checkpoint. To lose fewer, lower checkpoint.every_minutes."
            )
            with contextlib.suppress(OSError):  # the log has it too
                keep_warnings(run)
        return manifest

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
