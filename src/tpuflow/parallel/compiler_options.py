"""Settles which of a chip's tuned options its compiler is given.

They go with each program and not into `LIBTPU_INIT_ARGS`, where an unknown one ends the process.
"""

import functools
import os
import re
import threading

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpuflow.core import progress
from tpuflow.parallel import sharding
from tpuflow.parallel.tuning import DEFAULT_VMEM_KIB, LANE, VMEM_OPTION, tuning_for

FLAG_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
refusals: dict[str, str] = {}  # a note for each option that this process has dropped
_lock = threading.Lock()


def options_for(mesh: Mesh, offloading: bool = False) -> dict[str, str]:
    """Leave out those that the compiler refuses, and those that would override the user's flags."""
    tuned = tuning_for(mesh).compiler_options(mesh.size, offloading and _is_tpu(mesh))
    flags = _flags()
    wanted = {name: value for name, value in tuned.items() if name not in flags}
    if not isinstance(mesh, Mesh):  # an abstract one has no compiler to ask
        return wanted
    with _lock:
        return dict(_accepted(mesh, tuple(wanted.items())))


def vmem_kib(mesh: Mesh) -> int:
    """What a kernel may take, with the options that are in force."""
    limit = int((options_for(mesh) | _flags()).get(VMEM_OPTION) or 0)
    return limit if limit > 0 else DEFAULT_VMEM_KIB


def _is_tpu(mesh: Mesh) -> bool:
    return sharding.platform_of(mesh) == "tpu"


def _flags() -> dict[str, str]:
    words = " ".join(os.environ.get(name, "") for name in FLAG_VARIABLES)
    return dict(re.findall(r"--(?:no)?(\w+)=?(\S*)", words))


@functools.cache
def _accepted(mesh: Mesh, options: tuple[tuple[str, str], ...]) -> dict[str, str]:
    if not options or not _refusal(mesh, dict(options)):
        return dict(options)
    accepted: dict[str, str] = {}
    for name, value in options:
        if not (why := _refusal(mesh, accepted | {name: value})):
            accepted[name] = value
        elif name not in refusals:
            refusals[name] = f"Going on without {name}={value}, which the compiler refuses: {why}"
            progress.note(refusals[name])
    return accepted


def _refusal(mesh: Mesh, options: dict[str, str]) -> str:
    """Compile a small program with a matmul, an all-reduce and an all-gather. It is never run."""
    rows = sharding.distinct_rows_sharding(mesh)
    like = jax.ShapeDtypeStruct((8 * mesh.size, LANE), jnp.float32, sharding=rows)
    probe = jax.jit(lambda x: (x.T @ x, x), out_shardings=sharding.replicated(mesh))
    try:
        probe.lower(like).compile({**options})
    except jax.errors.JaxRuntimeError as error:
        return " ".join(str(error).split())[:200]
    return ""
