"""Reads the arrays of format 1 under today's names.

It had AdamW's moments in groups of their own, and a module for each of ViT's blocks, with Flax's
kernels. Now the moments are part of Optax's state, and the blocks are stacked and transposed. And
the weights of a user's model had the prefix `module.`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tpuflow.checkpoints import arrays
from tpuflow.checkpoints.arrays import Groups
from tpuflow.parallel import sharding

Checksums = Mapping[str, Mapping[str, int]]
_MOMENTS = {"state.0.mu.": "mean", "state.0.nu.": "variance"}
_STACKED = re.compile(r"(.*)layers\.(\w+?)(_bias)?")
_PREFIX = "module."
_IN_ATTENTION = ("query", "key", "value", "out")


def load(uri: str, shapes: Groups, stored: Checksums, step: int = 0) -> Groups:
    """As `arrays.load`, whichever format the arrays have. `step` is that of a checkpoint."""
    [groups] = load_in_turn(uri, [shapes], stored, step)
    return groups


def load_in_turn(
    uri: str, lots: Sequence[Groups], stored: Checksums, step: int = 0, is_partial: bool = False
) -> Iterator[Groups]:
    each = arrays.load_in_turn(uri, [_as_stored(it, stored) for it in lots], stored, is_partial)
    for loaded, shapes in zip(each, lots, strict=True):
        yield _migrated(loaded, shapes, stored, step)


def _as_stored(shapes: Groups, stored: Checksums) -> Groups:
    wanted: Groups = {}
    for group, likes in shapes.items():
        for name, like in likes.items():
            old_group, names = stored_names(group, name, stored)
            for old in names:
                each = like if _is_renamed(name, old) else _one_layer(like)
                wanted.setdefault(old_group, {})[old] = each
    return wanted


def _migrated(loaded: Groups, shapes: Groups, stored: Checksums, step: int) -> Groups:
    def migrated(group: str, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        old_group, names = stored_names(group, name, stored)
        found = [loaded[old_group].pop(old) for old in names]  # so that each is freed in turn
        if not found:
            count = np.full(like.shape, step, like.dtype)
            return jax.make_array_from_callback(like.shape, like.sharding, lambda _: count)
        if _is_renamed(name, names[0]):
            return found[0]
        return jax.jit(_stack, out_shardings=like.sharding)(found)

    return {g: {n: migrated(g, n, like) for n, like in shapes[g].items()} for g in shapes}


def holds(stored: Checksums, state: Mapping[str, jax.ShapeDtypeStruct]) -> bool:
    """Whether a checkpoint has this state of a custom optimizer, and no other."""
    sources = {name: stored_names("optimizer", name, stored)[1] for name in state}
    # What is not kept for each weight, as Adafactor's factors are, cannot be stacked.
    is_whole = all(
        _is_renamed(name, old) or ".v_row." not in name for name in state for old in sources[name]
    )
    return is_whole and set().union(*sources.values()) == set(stored.get("optimizer", ()))


def stored_names(group: str, name: str, stored: Checksums) -> tuple[str, list[str]]:
    """Return the group and the arrays that hold an array. None held AdamW's count of steps."""
    if group == "optimizer" and group not in stored:
        if name.endswith(".count") and not name.startswith(tuple(_MOMENTS)):
            return group, []
        for prefix in filter(name.startswith, _MOMENTS):
            group, name = _MOMENTS[prefix], name.removeprefix(prefix)
    held = stored.get(group, {})
    is_prefixed = all(old.startswith(_PREFIX) for old in stored["weights"])
    for old in held if is_prefixed else ():
        if old != name == old.replace(_PREFIX, "", 1):
            return group, [old]
    if name in held or not (found := _STACKED.fullmatch(name)):
        return group, [name]
    before, module, is_bias = found.groups()
    leaf = "bias" if is_bias else "scale" if module.endswith("_norm") else "kernel"
    module = f"attention.{module}" if module in _IN_ATTENTION else module
    layers = (f"{before}blocks.{layer}.{module}.{leaf}" for layer in range(len(held)))
    return group, [layer for layer in layers if layer in held] or [name]


def _is_renamed(name: str, old: str) -> bool:
    """Else `old` is one of its layers."""
    return name.endswith((old, old.replace(_PREFIX, "", 1)))


def _one_layer(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    shape = like.shape[:0:-1]
    placed = sharding.weight_sharding(like.sharding.mesh, shape)
    return jax.ShapeDtypeStruct(shape, like.dtype, sharding=placed)


def _stack(layers: list[jax.Array]) -> jax.Array:
    return jnp.stack([layer.T for layer in layers])
