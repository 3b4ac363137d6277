"""Settles `train.remat: auto` and `train.accumulation: auto` on the job's own devices.

This is for CPUs and GPUs, and for a job with no plan that the TPU compiler has confirmed.
"""

from typing import NamedTuple

import jax
from jax.sharding import Mesh

from tpuflow.config.settings import Settings
from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.engine.memory import device_room
from tpuflow.engine.network import Network
from tpuflow.models.runtime import OFFLOAD
from tpuflow.models.spec import ModelSpec
from tpuflow.parallel.sharding import platform_of
from tpuflow.runs.plan import Plan
from tpuflow.training import train_step


class Fitted(NamedTuple):
    step: jax.stages.Compiled
    remat: str
    accumulation: int


def fit_step(settings: Settings, spec: ModelSpec, mesh: Mesh, plan: Plan | None = None) -> Fitted:
    """Compile the step in the fewest microbatches that fit. Every host comes to the same answer."""
    train, platform = settings.train, platform_of(mesh)
    remat: str = train.remat
    if remat == "auto" and plan:
        remat = plan.remat
    elif remat == "auto":
        remat = "full" if platform != "cpu" and spec.preprocessing.row.tokenizer else "none"
    rows = train.global_batch // (mesh.shape["data"] * mesh.shape["fsdp"])
    microbatches, room = (
        train.accumulation or (plan.accumulation if plan else 1),
        device_room(settings, mesh),
    )
    while True:
        progress.emit("progress", "compiling the training step")
        network = Network(spec, mesh, settings.compute_dtype, remat, train.quantize)
        try:
            step = train_step.compile_step(
                network, train.model_copy(update={"accumulation": microbatches})
            )
            excess, refusal = _excess(step, room), ""
        except jax.errors.JaxRuntimeError as error:
            if (train.remat, remat) == ("auto", OFFLOAD):  # the plan's guess, not the user's wish
                progress.note(f"Going on without offloading: {' '.join(str(error).split()):.200}")
                remat = "full"
                continue
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            excess, refusal = 2, str(error).partition("\n")[0]
        finer = [
            n for n in range(microbatches + 1, rows + 1) if rows % n == 0 and not train.accumulation
        ]
        if excess <= 1:
            return Fitted(step, remat, microbatches)
        if finer:
            microbatches = next(
                (count for count in finer if count >= microbatches * excess), finer[-1]
            )
        elif train.remat == "auto" and remat not in ("full", OFFLOAD):
            remat = "full"
        elif not refusal:
            return Fitted(step, remat, microbatches)  # tight, but the compiler has not refused it
        else:
            raise InputError(
                f"accelerator: the step does not fit {settings.accelerator}, with train.remat "
                f"{remat} and train.accumulation {microbatches}. Choose a larger one, leave "
                "those two on auto, or make the model or its rows smaller. "
                f"({refusal:.300})"
            )


def _excess(step: jax.stages.Compiled, room: float) -> float:
    """How many times its temporaries exceed what the state leaves of the room."""
    needs = step.memory_analysis()
    if not needs:
        return 0
    return needs.temp_size_in_bytes / max(1, room - needs.argument_size_in_bytes)
