"""Chooses the mesh that a model predicts on. To generate, `data` counts its replicas."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from tpuflow.config.hardware import Accelerator
from tpuflow.config.settings import Settings
from tpuflow.core.schema import Schema
from tpuflow.data.prediction_rows import are_prompts, generates
from tpuflow.engine.memory import device_room
from tpuflow.engine.network import Network, on_one_cpu
from tpuflow.models.spec import ModelSpec
from tpuflow.parallel import sharding
from tpuflow.parallel.paged_attention import Heads

Shape = Mapping[str, int]
WORKING_SHARE = 0.1  # of a device's memory, for activations and logits
COPIED_SHARE = 0.4  # that a whole model may take on each device, where it only embeds
ENOUGH_CACHE = 0.7  # of the most that any mesh has, with which a smaller replica is preferred


class Team(NamedTuple):
    """The hosts that share a replica, or one host with all of its own."""

    number: int
    among: int
    is_first: bool  # of its hosts, which stores the results


def mesh_to_predict(settings: Settings, spec: ModelSpec, row: Schema, mesh: Mesh) -> Mesh:
    """Arrange the devices of a job's mesh."""
    predict, room = settings.predict, device_room(settings, mesh)
    if predict.mesh.is_auto and (not are_prompts(row) or mesh.size == 1):
        return mesh
    network = on_one_cpu(spec, settings.compute_dtype, quantize=predict.quantize)
    return arranged(mesh, shape_to_predict(settings, network, row, room) or mesh.shape)


def shape_to_predict(
    settings: Settings, network: Network, row: Schema, room: float
) -> Shape | None:
    """Return nothing where FSDP serves as well. `network` may be on any mesh."""
    slice_, mesh = settings.hardware, settings.predict.mesh
    is_generating = generates(settings.predict, network.spec, row)
    if not mesh.is_auto:
        return mesh.shape_on(slice_, "predict.mesh", "data" if is_generating else "fsdp")
    if is_generating:
        return shape_to_generate(network, slice_, room)
    copies = {"data": slice_.devices, "fsdp": 1, "tensor": 1}
    is_small = weight_bytes(network, copies) < COPIED_SHARE * room
    return copies if is_small and are_prompts(row) else None


def shape_to_generate(network: Network, slice_: Accelerator, room: float) -> Shape:
    """The smallest replicas that leave most of the room there could be for the KV cache.

    They are tensor-parallel, so that no weight moves. FSDP is the last resort.
    """
    within, host = slice_.devices // slice_.slices, slice_.devices_per_host
    sizes = [n for n in range(1, within + 1) if within % n == 0 and not (host % n and n % host)]
    split = [{"data": slice_.devices // n, "fsdp": 1, "tensor": n} for n in sizes]
    gathered = [
        it | {"data": slice_.slices, "fsdp": within // it["tensor"]} for it in reversed(split)
    ]
    # Between GPUs' hosts, the sums of each layer would cross the network.
    near = [it for it in split if slice_.platform == "tpu" or it["tensor"] <= host]
    for shapes in (near, split, gathered):
        cached = [shape["data"] * cache_tokens(network, shape, room) for shape in shapes]
        if max(cached) > 0:
            return next(
                shape
                for shape, tokens in zip(shapes, cached, strict=True)
                if tokens >= ENOUGH_CACHE * max(cached)
            )
    return min(split + gathered, key=lambda shape: weight_bytes(network, shape))


def weight_bytes(network: Network, shape: Shape) -> float:
    """On each device."""
    return sum(bytes_by_weight(network, shape).values())


def bytes_by_weight(network: Network, shape: Shape) -> dict[str, float]:
    def size(name: str, like: jax.ShapeDtypeStruct) -> float:
        ways = sharding.shares(shape, like.shape, network.axes[name])
        return math.prod(like.shape) * like.dtype.itemsize / ways

    held = network.shapes_to_predict()
    return {name: sum(size(name, it) for it in jax.tree.leaves(held[name])) for name in held}


def cache_room(network: Network, shape: Shape, room: float) -> float:
    return (1 - WORKING_SHARE) * room - weight_bytes(network, shape)


def cache_tokens(network: Network, shape: Shape, room: float) -> float:
    """That one replica has room for. For a model with a cache of its own, bytes stand in."""
    return cache_room(network, shape, room) / (token_bytes(network, shape) or 1)


def token_bytes(network: Network, shape: Shape) -> int:
    """What a token takes of a paged KV cache on each device, or 0 for a model with none."""
    heads = paged_heads(network)
    return heads.values_on_a_device(shape["tensor"]) * network.dtype.itemsize if heads else 0


def paged_heads(network: Network) -> Heads | None:
    return getattr(network.spec.make_config(), "paged_heads", None)


def arranged(mesh: Mesh, shape: Shape) -> Any:
    """Put each host's devices together, so that a replica has as few hosts as can be."""
    if isinstance(mesh, AbstractMesh):
        return _abstract(mesh, shape)
    firsts: dict[int, int] = {}
    for device in sorted(mesh.devices.flat, key=lambda it: it.id):
        firsts.setdefault(device.process_index, device.id)
    devices = sorted(mesh.devices.flat, key=lambda it: (firsts[it.process_index], it.id))
    grid = np.array(devices).reshape(tuple(shape.values()))
    return Mesh(grid, tuple(shape), axis_types=mesh.axis_types)


def replicas(mesh: Mesh) -> list[Any]:
    """Where they would cut across hosts unevenly, the whole mesh works as one."""
    if isinstance(mesh, AbstractMesh):
        return [_abstract(mesh, {**mesh.shape, "data": 1})] * mesh.shape["data"]
    each = [Mesh(it[None], mesh.axis_names, axis_types=mesh.axis_types) for it in mesh.devices]
    hosts = list(map(_hosts, each))
    is_even = max(map(len, hosts)) == 1 or sum(map(len, hosts)) == len(_hosts(mesh))
    return each if is_even else [mesh]


def team_of(meshes: list[Mesh]) -> Team:
    teams, own = sorted(set(map(_hosts, meshes))), jax.process_index()
    number = next(at for at, hosts in enumerate(teams) if own in hosts)
    return Team(number, len(teams), teams[number][0] == own)


def _hosts(mesh: Mesh) -> tuple[int, ...]:
    return tuple(sorted({device.process_index for device in mesh.devices.flat}))


def _abstract(mesh: AbstractMesh, shape: Shape) -> AbstractMesh:
    sizes, device = tuple(shape.values()), mesh.abstract_device
    return AbstractMesh(sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)
