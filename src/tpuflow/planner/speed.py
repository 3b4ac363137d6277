"""Estimates a training step's time from the rates of matrix units, memory and links."""

import math
from typing import NamedTuple

from tpuflow.config.hardware import Accelerator
from tpuflow.models.cost import Matmul
from tpuflow.planner.capacity import rates
from tpuflow.planner.memory import offloaded_bytes, policy
from tpuflow.planner.workload import Choice, Workload
from tpuflow.runs.plan import Bound

ATTENTION_SHARE = 0.6  # of the speed of plain products
BANDWIDTH_SHARE = 0.8
OVERLAP = 3  # the three times add up by this power: nearly as their maximum, but not quite
EXPOSED_SHARE = 0.5  # of the tensor axis' sums, which the next product has to wait for
UPDATE_BYTES = 32  # that AdamW moves for each weight
MICROBATCH_SECONDS = 1e-3  # to start a program, and for its collectives to meet
SUBLANES = 8
FORWARD_SHARE = 0.3  # of a step with some rematerialisation


class Speed(NamedTuple):
    seconds: float
    bound: Bound
    mfu: float
    padding: float  # the share of the matrix units' work that is done on nothing


def step_speed(
    workload: Workload, slice_: Accelerator, batch_size: int, size: int, choice: Choice
) -> Speed:
    """`size` is that of a value in the compute type."""
    traits, (peak, bandwidth) = slice_.chip.speed, rates(slice_)
    mesh, microbatches, rows = choice.mesh, choice.accumulation, choice.rows(batch_size)
    remat = policy(workload, choice.remat)
    useful = done = padded = matrix = moved = 0.0
    for whole in workload.cost_model.matmuls:
        local, passes = _on_device(whole, rows, mesh.tensor), 1 + whole.backward
        useful += microbatches * passes * local.flops
        passes = microbatches * (passes + (remat in local.redone))
        tiled = passes * _tiled(local, traits.tile).flops
        done, padded = done + passes * local.flops, padded + tiled
        matrix += tiled / (ATTENTION_SHARE if local.is_fused else 1)
        moved += passes * size * _values_moved(local)
    moved += UPDATE_BYTES * workload.share(mesh).trained
    moved += UPDATE_BYTES * batch_size * workload.cost_model.looked_up
    beside, exposed = _link_seconds(workload, slice_, rows, size, choice)
    if slice_.devices > 1:  # vectors come in float32, and their gradients go back
        exposed += 8 * batch_size * workload.cost_model.looked_up / _bandwidths(slice_, 1)[1]
    times: dict[Bound, float] = {
        "matrix units": matrix / (peak * traits.efficiency),
        "memory bandwidth": moved / (bandwidth * BANDWIDTH_SHARE),
        "interconnect": beside,
    }
    seconds = sum(time**OVERLAP for time in times.values()) ** (1 / OVERLAP)
    # Copies to the host can hide behind the forward pass, and those back behind the backward pass.
    host_link = BANDWIDTH_SHARE * slice_.chip.host_link_gb_per_s * 1e9 / slice_.chip.devices
    copying = microbatches * offloaded_bytes(workload, batch_size, size, choice) / host_link
    waiting = sum(max(0, copying - share * seconds) for share in (FORWARD_SHARE, 1 - FORWARD_SHARE))
    seconds += exposed + waiting + microbatches * MICROBATCH_SECONDS
    times["memory bandwidth"] += waiting
    times["interconnect"] += exposed
    bound = max(times, key=times.__getitem__)
    return Speed(seconds, bound, useful / peak / seconds, 1 - done / padded if padded else 0)


def link_bandwidth(slice_: Accelerator) -> float:
    """Bytes a second that a device receives over all its links, where the rings are closed."""
    return BANDWIDTH_SHARE * slice_.chip.speed.link_gb_per_s * 1e9 / 2 / slice_.chip.devices


def _on_device(matmul: Matmul, rows: int, ways: int) -> Matmul:
    if not matmul.with_weights:
        return matmul._replace(times=matmul.times * rows / ways)
    side = "width" if matmul.width >= matmul.depth else "depth"
    cut = {side: math.ceil(getattr(matmul, side) / ways)}
    return matmul._replace(height=matmul.height * rows, **cut)


def _tiled(matmul: Matmul, tile: int) -> Matmul:
    height, depth, width = matmul[:3]
    return matmul._replace(
        height=SUBLANES * math.ceil(height / SUBLANES),
        depth=tile * math.ceil(depth / tile),
        width=tile * math.ceil(width / tile),
    )


def _values_moved(matmul: Matmul) -> float:
    height, depth, width = matmul[:3]
    if matmul.is_fused:
        return matmul.times * (height + max(depth, width)) * min(depth, width)
    return matmul.times * (height * depth + depth * width + height * width)


def _link_seconds(
    workload: Workload, slice_: Accelerator, rows: int, size: int, choice: Choice
) -> tuple[float, float]:
    """Return the time of the traffic that can go on beside the products, and of the rest."""
    mesh, (trained, frozen, *_) = choice.mesh, workload.share(choice.mesh)
    near, far, network = _bandwidths(slice_, mesh.tensor)
    # Weights are gathered for each pass, and their gradients scattered.
    gathered = (mesh.fsdp - 1) * (2 * (trained + frozen) + trained)
    copies = mesh.data // slice_.slices
    seconds = (gathered + _summed(trained, copies)) / far + _summed(
        trained, slice_.slices
    ) / network
    passes = 2 if choice.remat in ("none", "projections") else 2.5
    exchange = _summed(passes * rows * workload.cost_model.exchanged, mesh.tensor) / near
    each = size * choice.accumulation
    return each * (seconds + (1 - EXPOSED_SHARE) * exchange), each * EXPOSED_SHARE * exchange


def _summed(values: float, ways: int) -> float:
    """What each device receives in an all-reduce."""
    return 2 * values * (ways - 1) / ways


def _bandwidths(slice_: Accelerator, tensor: int) -> tuple[float, float, float]:
    """Bytes a second that a device receives along `tensor`, along the other axes, and from afar."""
    chip, traits = slice_.chip, slice_.chip.speed
    links = link_bandwidth(slice_)
    network = BANDWIDTH_SHARE * traits.network_gbit_per_s * 1e9 / 8 / chip.devices
    if slice_.platform != "tpu":
        across = network * max(1, slice_.chips_per_host / tensor)
        return links, min(links, across) if slice_.hosts > 1 else links, network
    if slice_.chips // slice_.slices < (64 if chip.torus == 3 else 256):
        links /= 2  # a small slice lacks the links that close its rings
    near = links / chip.torus
    return near, links - near if tensor > 1 else links, network
