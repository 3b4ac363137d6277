"""The device mesh, and the one table that decides how arrays lie on it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

BATCH_AXES = ("data", "fsdp")
# Logical names, which a model may give to a weight's dimensions, and their mesh axes.
AXIS_RULES = {"embed": "fsdp", "mlp": "tensor", "heads": "tensor", "vocab": "tensor"}
# It may name the mesh's axes too, also as they are usually called in a mesh of two.
AXIS_RULES |= {"fsdp": "fsdp", "tensor": "tensor", "data": "fsdp", "model": "tensor"}
WHOLE_AXES = ("kv", "head_dim", "norm")  # usual names that ask for nothing
STACKED = "layers"  # the axis that a model scans over, which is never split
ROWS = "rows"  # of an embedding table, which are spread over all devices and never gathered

# Gathering an array smaller than this costs more than keeping a copy on each device.
MIN_SHARDED_ELEMENTS = 1024


def make_mesh(shape: Mapping[str, int], devices: Sequence[Any], slices: int = 1) -> Mesh:
    """Lay the axes on the physical topology. Only `data` crosses the slow link between slices."""
    sizes = tuple(shape.values())
    if devices[0].platform == "cpu":
        grid = np.array(devices).reshape(sizes)
    elif slices > 1:
        within = (sizes[0] // slices, *sizes[1:])
        grid = mesh_utils.create_hybrid_device_mesh(
            within, (slices, 1, 1), devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(shape), axis_types=(AxisType.Auto,) * len(sizes))


def one_cpu_mesh() -> Mesh:
    return make_mesh({"data": 1, "fsdp": 1, "tensor": 1}, jax.devices("cpu")[:1])


def platform_of(mesh: Mesh) -> str:
    """Also of an abstract mesh, which has no devices to ask."""
    device = mesh.abstract_mesh.abstract_device
    assert device
    return device.platform


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def by_row_sharding(mesh: Mesh, shape: Sequence[int]) -> NamedSharding | None:
    if shape[0] % math.prod(mesh.shape[axis] for axis in BATCH_AXES):
        return None
    rest = [PartitionSpec.UNCONSTRAINED] * (len(shape) - 1)
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES, *rest))


def distinct_rows_sharding(mesh: Mesh) -> NamedSharding:
    """Give every device rows of its own, so that each row is read and written by one host."""
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def weight_sharding(
    mesh: Mesh, shape: Sequence[int], axes: Sequence[str | None] | None = None
) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*weight_axes(mesh.shape, shape, axes)))


def weight_axes(
    mesh: Mapping[str, int], shape: Sequence[int], axes: Sequence[str | None] | None
) -> list[Any]:
    """Follow the logical axes where they divide; else split the largest dimension that does."""
    if math.prod(shape) < MIN_SHARDED_ELEMENTS:
        return []
    if axes and axes[0] == ROWS:
        choices = tuple(mesh), ("fsdp", "tensor"), ("fsdp",), ("data",)
        return [
            next((c for c in choices if shape[0] % math.prod(map(mesh.__getitem__, c)) == 0), None)
        ]
    spec: list[str | None] = [None] * len(shape)
    for dimension, name in enumerate(axes or ()):
        axis = AXIS_RULES.get(name or "")
        if axis and axis not in spec and shape[dimension] % mesh[axis] == 0:
            spec[dimension] = axis
    if "fsdp" not in spec:
        free = [d for d, size in enumerate(shape) if not spec[d] and size % mesh["fsdp"] == 0]
        free = [d for d in free if not axes or axes[d] != STACKED]
        if free:
            spec[max(free, key=lambda d: shape[d])] = "fsdp"
    return spec


def shares(mesh: Mapping[str, int], shape: Sequence[int], axes: Sequence[str | None] | None) -> int:
    """Return into how many parts a weight is split."""
    used = (entry for entry in weight_axes(mesh, shape, axes) if entry)
    return math.prod(mesh[a] for entry in used for a in ([entry] if entry in mesh else entry))


def shard_bytes(array: Any) -> int:
    """What one device holds of an array, or of a shape that has a sharding."""
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def activation_sharding(
    mesh: Mesh, shape: Sequence[int], axes: Sequence[str | None]
) -> NamedSharding:
    """`batch` takes the axis `fsdp` here, so only the rules for `tensor` are left to follow."""
    spec: list[Any] = []
    for name, size in zip(axes, shape, strict=False):
        is_split = AXIS_RULES.get(name or "") == "tensor" and size % mesh.shape["tensor"] == 0
        spec.append(BATCH_AXES if name == "batch" else "tensor" if is_split else None)
    return NamedSharding(mesh, PartitionSpec(*spec))
