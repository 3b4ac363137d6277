"""Builds the decoder's training step with the real TPU compiler, for slices that are not there.

    python benchmarks/tpu_compile.py [CASE ...] [KEY=VALUE ...] [--stand-in [--dump=FOLDER]]

With --stand-in, the CPU's compiler builds it for as many virtual devices, and leaves attention out.
That figure is not a TPU's. It only shows whether a change to the step makes it hold more.
With --dump, the step is lowered for a TPU, and FOLDER gets its text after SPMD partitioning.
"""

import argparse
import json
import os
import time

from tpuflow.core.offline import offline_environment
from tpuflow.parallel.kernels import KERNELS, Kernels
from tpuflow.parallel.tuning import TUNING

os.environ.update(offline_environment(), JAX_PLATFORMS="cpu", ALLOW_MULTIPLE_LIBTPU_LOAD="1")

import jax

from tpuflow.config import overrides
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.core.schema import TEXT, Column, Preprocessing, Schema
from tpuflow.engine.network import Network
from tpuflow.models.spec import specify
from tpuflow.parallel.sharding import make_mesh
from tpuflow.planner.compiling import absent_mesh
from tpuflow.training.fitting import fit_step
from tpuflow.training.train_step import traced_step

W1 = {"width": 2048, "depth": 22, "heads": 32, "kv_heads": 4, "head_size": 64, "hidden": 5632}
W1 |= {"vocabulary": 32_000, "tied": False}
# The size or the options, the accelerator, the length, and the rows on each chip.
CASES = {
    "w1": (W1, "v5e-16", 2048, 4),
    "1b": ("llama3-1b", "v5e-16", 2048, 4),
    "8b": ("llama3-8b", "v6e-16", 8192, 2),
    "70b": ("llama3-70b", "v5p-128", 8192, 2),
    "two-slices": ("llama3-1b", "2xv5e-16", 2048, 4),
}


def compile_case(
    name: str, changes: list[str], stands_in: bool = False, dump: str = ""
) -> dict[str, object]:
    size, accelerator, length, rows = CASES[name]
    document = {
        "name": name,
        "accelerator": accelerator,
        "data": {"length": length},
        "model": {"name": "decoder", "size" if isinstance(size, str) else "options": size},
    }
    chips = settings_from(document, overrides.parse(changes)).hardware.chips
    document["train"] = {"batch_size": rows * chips}
    settings = settings_from(document, overrides.parse(changes))
    slice_ = settings.hardware
    column = Column(kind="tokens", shape=(3, settings.data.length or length), vocabulary=258)
    spec = specify(settings, Preprocessing(row=Schema(inputs={TEXT: column}), classes=()))
    mesh = _virtual_mesh(settings) if stands_in else absent_mesh(settings)
    began = time.monotonic()
    if stands_in:
        network, remat, accumulation = Network(spec, mesh, "bfloat16", "full"), "full", 1
        traced = traced_step(network, settings.train)
        step = _dumped(traced, dump) if dump else traced.lower().compile()
    else:
        step, remat, accumulation = fit_step(settings, spec, mesh)
    needs = step.memory_analysis()
    return {
        "model": settings.model.size or name,
        "options": {key: spec.options[key] for key in W1},
        "accelerator": slice_.name,
        "tokens": f"{settings.train.global_batch} x {column.shape[1]}",
        "mesh": dict(mesh.shape),
        "remat": remat,
        "accumulation": accumulation,
        "splash": all(f"splash_mha_{part}" in step.as_text() for part in ("fwd", "dkv")),
        "peak_gib": round(needs.peak_memory_in_bytes / 2**30, 3),
        "held_gib": round((needs.argument_size_in_bytes + needs.temp_size_in_bytes) / 2**30, 3),
        "chip_gib": slice_.bytes_per_device / 2**30,
        "compile_seconds": round(time.monotonic() - began),
    }


def _dumped(traced: jax.stages.Traced, folder: str) -> jax.stages.Compiled:
    """Lowered for a CPU, it would gather bfloat16 weights as float32."""
    dump = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
    lowered = traced.lower(lowering_platforms=("tpu",))
    return lowered.compile(dump | {"xla_backend_optimization_level": 0})


def _virtual_mesh(settings: Settings) -> jax.sharding.Mesh:
    def mixed(
        query: jax.Array, key: jax.Array, value: jax.Array, *_: object, **__: object
    ) -> jax.Array:
        return query * (key * value).repeat(query.shape[2] // key.shape[2], 2)

    # Attention's scores, which a TPU never holds, would hide the rest.
    KERNELS["cpu"] = Kernels(mixed, scatters=TUNING[settings.hardware.chip.name].scatters)
    jax.config.update("jax_num_cpu_devices", settings.hardware.devices)
    return make_mesh(settings.mesh_shape, jax.devices())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--stand-in", action="store_true")
    parser.add_argument("--dump", default="")
    asked = parser.parse_intermixed_args()
    if asked.dump and not asked.stand_in:
        parser.error("--dump needs --stand-in")
    assignments = [word for word in asked.words if "=" in word]
    for case in [word for word in asked.words if "=" not in word] or CASES:
        print(json.dumps(compile_case(case, assignments, asked.stand_in, asked.dump)), flush=True)
