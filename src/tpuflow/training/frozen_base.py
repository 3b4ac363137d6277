"""Puts LoRA's frozen weights on the mesh, and stores them once for every run and checkpoint."""

import jax

from tpuflow.checkpoints import arrays
from tpuflow.checkpoints.damage import DamagedArrays, UnreadableArrays
from tpuflow.checkpoints.files import describe_files, file_damage
from tpuflow.checkpoints.pretrained.loading import inherited_weights
from tpuflow.core import progress, storage
from tpuflow.core.errors import StartAgain, TpuflowError
from tpuflow.core.manifests import fingerprint
from tpuflow.engine import hosts
from tpuflow.engine.network import Network, Weights
from tpuflow.runs import bases, claims
from tpuflow.runs.artifacts import Run
from tpuflow.runs.bases import Base, StoredBase


def frozen_base(run: Run, network: Network, expected: Base | None) -> tuple[Base, Weights]:
    """`expected` is that of the checkpoint which the run goes on from."""
    assert run.pretrained
    shapes = {n: (it.shape, str(it.dtype)) for n, it in network.shapes.items() if n in network.base}
    name = expected.name if expected else fingerprint(run.code, run.pretrained.content, shapes)
    hosts.on_leader("claiming the base", lambda: claims.claim(run, name))
    while not (found := _loaded(run, network, name)):
        weights = inherited_weights(run, run.pretrained, network, network.base)
        checksums = arrays.checksums({"weights": weights})["weights"]
        _check(run, expected, checksums)
        if _store(run, name, weights, checksums):
            return Base(name=name, checksums=checksums), weights
        del weights  # another run was quicker, and its chips may have rounded otherwise
    _check(run, expected, found[0])
    return Base(name=name, checksums=found[0]), found[1]


def _check(run: Run, expected: Base | None, checksums: dict[str, int]) -> None:
    if expected and checksums != expected.checksums:
        raise TpuflowError(
            f"The frozen weights of the run {run.run_id} are no longer in "
            f"{run.layout.bases(expected.name)}, and model.init_from now gives others. Restore "
            "either, or use a new run id."
        )


def _loaded(run: Run, network: Network, name: str) -> tuple[dict[str, int], Weights] | None:
    if not hosts.from_leader(storage.is_file(bases.manifest_uri(run.layout, name))):
        return None
    stored, uri = bases.find_base(run.layout, name), bases.arrays_uri(run.layout, name)
    try:
        damage = file_damage(uri, stored.files) if stored and hosts.is_leader() else ""
        if hosts.from_leader(bool(damage)) or not stored:
            raise DamagedArrays(damage or f"The arrays in {uri} are damaged.")
        progress.emit("progress", "reading the frozen weights")
        shapes = {"weights": {weight: network.shapes[weight] for weight in network.base}}
        return stored.checksums, arrays.load(uri, shapes, {"weights": stored.checksums})["weights"]
    except DamagedArrays as error:
        if isinstance(error, UnreadableArrays) and jax.process_count() > 1:
            bases.discard(run.layout, name)  # the other hosts wait inside Orbax
            raise StartAgain(str(error)) from None
        progress.note(f"{error} They are taken from model.init_from again.")
    hosts.on_leader("discarding the base", lambda: bases.discard(run.layout, name))
    return None


def _store(run: Run, name: str, weights: Weights, checksums: dict[str, int]) -> bool:
    """Return whether these are the ones that all runs will use."""
    folder = f"arrays-{fingerprint(run.run_id, run.execution)[:16]}"
    progress.emit("progress", "storing the frozen weights")
    arrays.save_in_background(uri := run.layout.bases(name, folder), {"weights": weights})()
    is_first = False
    if hosts.is_leader():
        stored = StoredBase(folder=folder, checksums=checksums, files=describe_files(uri))
        is_first = storage.create(bases.manifest_uri(run.layout, name), stored.to_bytes())
        if not is_first and bases.arrays_uri(run.layout, name) != uri:
            bases.folder_of(run.layout, name).remove(folder)
    return bool(hosts.from_leader(is_first))
