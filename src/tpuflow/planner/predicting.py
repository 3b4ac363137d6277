"""Plans the predict pipeline: its mesh, its memory, and an estimate of its time and cost."""

import math
from typing import NamedTuple

import pyarrow.compute as pc

from tpuflow.checkpoints.loading import lots
from tpuflow.config.settings import Settings
from tpuflow.core.schema import TEXT, Schema, input_column
from tpuflow.data.blocks import Blocks, Sample
from tpuflow.data.prediction_rows import are_prompts, generates
from tpuflow.engine.memory import usable_bytes
from tpuflow.engine.network import Network, on_one_cpu
from tpuflow.inference import layout
from tpuflow.models.spec import ModelSpec
from tpuflow.parallel import paged_attention, sharding
from tpuflow.planner import capacity
from tpuflow.planner.calibration import UNMEASURED, cautious_hours
from tpuflow.planner.estimate import hourly_usd
from tpuflow.planner.speed import BANDWIDTH_SHARE, link_bandwidth
from tpuflow.planner.text import amount, gibibytes
from tpuflow.planner.workload import Workload
from tpuflow.runs.plan import PredictPlan

SAMPLED_ROWS = 4096
CACHE_READS = 3  # for pages are gathered before they are multiplied
STEP_SECONDS, SUM_SECONDS = 2e-3, 1e-5  # for the host's turn, and for each all-reduce to meet
HOST_BYTES_PER_SECOND, HOST_ROWS_PER_SECOND = 2e8, 2e5
EARLY_ENDS = 0.25  # of the time, which is for answers that all reach their limit


class Rows(NamedTuple):
    total: int
    tokens: float = 0  # of a prompt, on average
    longest: int = 0

    @classmethod
    def of(cls, blocks: Blocks, row: Schema, times: float = 1) -> "Rows":
        """`times` says how many more there are than these."""
        count, name = round(blocks.rows * times), input_column(TEXT)
        if not are_prompts(row) or not count:
            return cls(count)
        lengths = pc.list_value_length(Sample(blocks, SAMPLED_ROWS).whole([name])[name])
        return cls(count, pc.mean(lengths).as_py() or 0, pc.max(lengths).as_py() or 0)


def plan_prediction(settings: Settings, spec: ModelSpec, row: Schema, rows: Rows) -> PredictPlan:
    slice_, predict, room = settings.hardware, settings.predict, usable_bytes(settings.hardware)
    network = on_one_cpu(spec, settings.compute_dtype, quantize=predict.quantize)
    shape = layout.shape_to_predict(settings, network, row, room) or settings.mesh_shape
    weights, new = layout.weight_bytes(network, shape), 0
    memory = {"weights": weights, "working": layout.WORKING_SHARE * room}
    flops = sum(it.flops for it in Workload(spec).cost_model.matmuls)
    if are_prompts(row):
        flops *= rows.tokens / network.task.signature.length
    peak = capacity.rates(slice_)[0] * slice_.chip.speed.efficiency
    row_bytes = 4 * rows.tokens or row.row_bytes
    reading = max(row_bytes / HOST_BYTES_PER_SECOND, 1 / HOST_ROWS_PER_SECOND) / slice_.hosts
    seconds, batch, least = rows.total * max(flops / peak / slice_.devices, reading), 0, 0.0
    if generates(predict, spec, row):
        new = predict.max_new_tokens
        batch, step, token_bytes = _decoding(settings, network, shape, rows, room)
        seconds += (
            step * new * max(bool(rows.total), rows.total * predict.samples / shape["data"] / batch)
        )
        least = token_bytes * (rows.longest + new)
        spare = layout.cache_room(network, shape, room)
        memory["kv_cache"] = max(least, min(spare, batch * least))
    loading = loading_bytes(network, shape)
    hours, price = seconds / 3600, hourly_usd(settings)
    low, high = (EARLY_ENDS if new else UNMEASURED.low) * hours, cautious_hours(hours, settings)
    needed, devices = max(loading, weights + memory["working"] + least), slice_.chip.devices
    return PredictPlan(
        accelerator=slice_.name,
        fits=needed <= room,
        refusal=_refusal(settings, needed, room, high, price),
        mesh=dict(shape),
        batch_size=batch * shape["data"],
        memory={kind: int(devices * size) for kind, size in memory.items()},
        loading_bytes=int(devices * loading),
        bytes_per_chip=int(devices * max(loading, sum(memory.values()))),
        chip_bytes=int(devices * room),
        rows=rows.total,
        new_tokens=rows.total * predict.samples * new,
        hours=hours,
        cost_usd=hours * price,
        ranges={
            "hours": (low, high),
            "cost_usd": (low * price, high * price),
        },
    )


def loading_bytes(network: Network, shape: layout.Shape) -> float:
    """The most that a device holds, with a lot of weights still as they are stored."""
    is_published = network.spec.preprocessing.is_published  # and so in 16 bits, if it is large
    stored = {
        name: like.size
        * min(like.dtype.itemsize, 2 if is_published else 4)
        / sharding.shares(shape, like.shape, network.axes[name])
        for name, like in network.shapes.items()
    }
    final, held, most = layout.bytes_by_weight(network, shape), 0.0, 0.0
    for lot in lots(stored):
        held += sum(final[name] for name in lot)
        most = max(most, held + sum(stored[name] for name in lot))
    return most


def _decoding(
    settings: Settings, network: Network, shape: layout.Shape, rows: Rows, room: float
) -> tuple[int, float, float]:
    """Return a replica's rows, the seconds of its step, and a token's cache on each device."""
    slice_, predict, heads = settings.hardware, settings.predict, layout.paged_heads(network)
    paging = paged_attention.ON_CPU if settings.on_cpu else paged_attention.ON_CHIPS
    length = rows.tokens + predict.max_new_tokens / 2
    token_bytes = layout.token_bytes(network, shape)
    asked = (
        math.ceil(predict.batch_size / shape["data"]) if predict.batch_size else paging.most_rows
    )
    fitting = layout.cache_room(network, shape, room) / (token_bytes * length or 1)
    batch = max(
        1, int(min(asked, fitting, math.ceil(rows.total * predict.samples / shape["data"])))
    )
    peak, bandwidth = capacity.rates(slice_)
    weights = layout.weight_bytes(network, shape)
    parameters = sum(it.size for it in network.shapes.values()) / shape["tensor"]
    step = STEP_SECONDS + max(
        weights / bandwidth / BANDWIDTH_SHARE,
        2 * parameters * batch / peak / slice_.chip.speed.efficiency,
    )
    step += CACHE_READS * batch * length * token_bytes / bandwidth / BANDWIDTH_SHARE
    links = link_bandwidth(slice_) / 2  # a replica lacks those that close the rings
    step += weights * (shape["fsdp"] - 1) / links
    if heads and shape["tensor"] > 1:
        summed = 2 * batch * heads.queries * heads.size * network.dtype.itemsize
        step += 2 * heads.layers * (SUM_SECONDS + summed / links)
    return batch, step, token_bytes


def _refusal(settings: Settings, needed: float, room: float, hours: float, price: float) -> str:
    slice_ = settings.hardware
    if needed > room:
        each, has = (gibibytes(slice_.chip.devices * it) for it in (needed, room))
        fix = (
            "set predict.mesh to auto"
            if not settings.predict.mesh.is_auto
            else "use predict.quantize"
        )
        return (
            f"accelerator: to predict, the model needs about {each} on each chip of {slice_.name}, "
            f"which has {has}. Choose a larger one, or {fix}."
        )
    if settings.max_cost_usd and hours * price > settings.max_cost_usd:
        return (
            f"max_cost_usd: predicting on {slice_.name} may cost up to ${amount(hours * price)} "
            f"with its start, and the limit is ${amount(settings.max_cost_usd)}. Raise it, or "
            "predict less."
        )
    return ""
